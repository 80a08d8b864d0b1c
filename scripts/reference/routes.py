"""routes.md, from docs/openapi.json."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .markdown import page, table, unwrap

Json = dict[str, Any]

INTRODUCTION = """
This page lists every route of the HTTP API, and then the [types](#types) of their bodies. [api.md](api.md)
explains how to connect and what the routes have in common, and [errors.md](errors.md) lists the failures.
`{id}` is the id or the name of a VM or snapshot.
"""

# The sections, in order. A path belongs to the first whose pattern matches its start.
SECTIONS = {
    "VMs": r"/v1/vms(/\{id\}(/(?!exec|commands|pty|terminals|systemd|watch-files|.*\{path\}).*)?)?$",
    "Commands and terminals": r"/v1/vms/\{id\}/(exec|commands|pty|terminals)",
    "Services": r"/v1/vms/\{id\}/systemd",
    "Files": r"/v1/vms/\{id\}/",
    "Snapshots and buckets": r"/v1/(vms/snapshots|snapshots|bucket)",
    "Images and secrets": r"/v1/(images|secrets)",
    "Events and webhooks": r"/v1/(events|webhooks)",
    "Access": r"/(identity|v1/(tokens|ssh-keys|page-ticket))",
    "The daemon": r"/",
}
METHODS = ("get", "post", "put", "patch", "delete")


def link(heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading}](#{anchor})"


def type_of(schema: Json) -> str:
    """A schema's type in words. It leaves out null, which `required` accounts for."""
    if "$ref" in schema:
        return link(schema["$ref"].split("/")[-1])
    if "oneOf" in schema:
        return " or ".join(filter(None, map(type_of, schema["oneOf"])))
    if "enum" in schema:
        return " or ".join(f"`{json.dumps(value)}`" for value in schema["enum"])
    if "items" in schema:
        most = f"up to {schema['maxItems']:,} " if "maxItems" in schema else ""
        return f"array of {most}{type_of(schema['items'])}"
    if schema.get("additionalProperties"):
        return f"map of string to {type_of(schema['additionalProperties'])}"
    names = schema.get("type", "any")
    words = " or ".join(name for name in ([names] if isinstance(names, str) else names) if name != "null")
    return f"{words}, {schema.get('minimum', 0):,} to {schema['maximum']:,}" if "maximum" in schema else words


def field_row(name: str, schema: Json, required: bool) -> tuple[str, str, str]:
    # An optional reference has its description beside the reference.
    descriptions = (part.get("description", "") for part in [schema, *schema.get("oneOf", [])])
    return f"`{name}`", type_of(schema) + (" (required)" if required else ""), " ".join(descriptions)


def contents(message: Json) -> str:
    """What a request or a reply carries."""
    forms = []
    for media_type, content in message.get("content", {}).items():
        kind = type_of(content["schema"]) if "$ref" in content.get("schema", {}) else ""
        if kind and media_type == "application/json":
            forms.append(kind)
        else:
            forms.append(f"`{media_type}` of {kind}" if kind else f"`{media_type}`")
    return ", or ".join(forms)


def describe_route(operation: Json) -> Iterator[str]:
    yield unwrap(operation["summary"]).rstrip(".") + "."
    yield unwrap(operation.get("description", ""))
    responses = operation["responses"]
    body = contents(operation.get("requestBody", {}))
    reply = "a WebSocket" if "101" in responses else contents(responses["200"])
    yield f"Body: {body}. Reply: {reply}." if body else f"Reply: {reply}."
    rows = [
        field_row(parameter["name"], parameter["schema"] | parameter, parameter["required"])
        for parameter in operation.get("parameters", [])
        if parameter["in"] == "query"
    ]
    yield table(("query", "type", "description"), rows)


def describe_type(schema: Json) -> Iterator[str]:
    yield unwrap(schema.get("description", ""))
    if "allOf" in schema:
        for part in schema["allOf"]:
            if "$ref" in part:
                yield f"It has the fields of {type_of(part)}. {unwrap(part.get('description', ''))}"
            else:
                yield from describe_type(part)
    elif "oneOf" in schema:
        for index, form in enumerate(schema["oneOf"]):
            first, *rest = filter(None, describe_type(form))
            lead = "**Or:**" if index else "**Either:**"
            yield from [lead, first] if first.startswith("|") else [f"{lead} {first}"]
            yield from rest
    elif "properties" in schema:
        required = schema.get("required", [])
        rows = (field_row(name, field, name in required) for name, field in schema["properties"].items())
        yield table(("field", "type", "description"), rows)
    else:
        yield f"Type: {type_of(schema)}."


def render(root: Path) -> str:
    description = json.loads((root / "docs/openapi.json").read_text(encoding="utf-8"))
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for path, item in description["paths"].items():
        title = next(title for title, pattern in SECTIONS.items() if re.match(pattern, path))
        for method in sorted(item, key=METHODS.index):
            sections[title] += [f"### `{method.upper()} {path}`", *describe_route(item[method])]

    blocks = [unwrap(INTRODUCTION), "\n".join(f"- {link(title)}" for title in [*SECTIONS, "Types"])]
    for title, routes in sections.items():
        blocks += [f"## {title}", *routes]
    blocks.append("## Types")
    for name, schema in description["components"]["schemas"].items():
        blocks += [f"### {name}", *describe_type(schema)]
    return page("Routes", "[openapi.json](../openapi.json), which comes from the daemon's code", blocks)
