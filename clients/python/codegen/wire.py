"""Makes the wire types from the OpenAPI file, with their fields in snake_case.

Replies become pydantic models that take what a newer daemon may add. Requests become TypedDicts, so
that callers write plain dictionaries and a type checker still reads them.
"""

import copy
import json
import keyword
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datamodel_code_generator as generator
from datamodel_code_generator.enums import DataModelType

Schemas = dict[str, Any]
HEADER = '"""{}"""\n\n# Generated from openapi.json by codegen/wire.py.'


def write(openapi: Path, package: Path) -> None:
    description = json.loads(openapi.read_text(encoding="utf-8"))
    operations = [operation for route in description["paths"].values() for operation in route.values()]
    schemas = description["components"]["schemas"]
    _name_variants(schemas)
    _write_replies(_used_by([each.get("responses") for each in operations], schemas), package / "replies.py")
    _write_options(
        _used_by([each.get("requestBody") for each in operations], schemas), package / "options.py"
    )


def _name_variants(schemas: Schemas) -> None:
    """The generator would number them: this gives `PersistenceSticky` for `Persistence1`."""
    for name, schema in list(schemas.items()):
        for index, variant in enumerate(schema.get("oneOf", [])):
            tags = [node.get("properties", {}).get("type", {}).get("enum") for node in _nodes([variant])]
            if tag := next((tag[0] for tag in tags if tag), None):
                own_name = name + tag[0].upper() + tag[1:]
                if schemas.setdefault(own_name, variant) is variant:
                    schema["oneOf"][index] = {"$ref": f"#/components/schemas/{own_name}"}


def _write_replies(schemas: Schemas, file: Path) -> None:
    for name, schema in schemas.items():
        if "enum" in schema:
            schemas[name] = {"anyOf": [schema, {"type": "string"}]}
    for node in _nodes(schemas):
        if node.get("additionalProperties") is False:
            del node["additionalProperties"]
        # A table that is left out when it is empty then needs no test for None.
        if "properties" in node:
            for name, field in node["properties"].items():
                if name not in node.get("required", []) and field.get("type") in ("array", "object"):
                    field.setdefault("default", [] if field["type"] == "array" else {})
    _generate(
        schemas,
        file,
        "What the daemon answers.",
        output_model_type=DataModelType.PydanticV2BaseModel,
        base_class="ramet._reply.Reply",
        snake_case_field=True,
        strict_nullable=True,
        use_default_kwarg=True,
    )


def _write_options(schemas: Schemas, file: Path) -> None:
    wire_names: dict[str, str] = {}
    maps: set[str] = set()
    others: set[str] = set()
    for node in _nodes(schemas):
        fields = node.get("properties", {})
        for name, field in fields.items():
            wire_names[_snake_case(name)] = name
            (maps if "additionalProperties" in field and "properties" not in field else others).add(name)
        if fields:
            node["properties"] = {_snake_case(name): field for name, field in fields.items()}
            node["required"] = [_snake_case(name) for name in node.get("required", [])]
            node.pop("additionalProperties", None)
    if maps & others:
        raise ValueError(f"the SDK tells a map by its name, and these are not always maps: {maps & others}")
    _generate(schemas, file, "What requests take.", output_model_type=DataModelType.TypingTypedDict)
    renamed = {ours: theirs for ours, theirs in sorted(wire_names.items()) if ours != theirs}
    with file.open("a", encoding="utf-8") as text:
        text.write(f"\n\nWIRE_NAMES = {renamed!r}\nMAPS = {sorted(maps)!r}\n")


def _generate(schemas: Schemas, file: Path, title: str, **options: Any) -> None:
    for node in _nodes(schemas):
        # The daemon does the checking, and the generator would wrap each such field in a class.
        for limit in ("minimum", "maximum", "minLength", "maxLength", "pattern", "format", "propertyNames"):
            node.pop(limit, None)
    generator.generate(
        json.dumps({"openapi": "3.1.0", "paths": {}, "components": {"schemas": schemas}}),
        input_file_type=generator.InputFileType.OpenAPI,
        output=file,
        custom_file_header=HEADER.format(title),
        target_python_version=generator.PythonVersion.PY_310,
        enum_field_as_literal=generator.LiteralType.All,
        use_type_alias=True,
        use_schema_description=True,
        use_field_description=True,
        formatters=[generator.Formatter.BUILTIN],
        **options,
    )


def _used_by(roots: list[Any], schemas: Schemas) -> Schemas:
    used: Schemas = {}
    while roots:
        for node in _nodes([roots.pop()]):
            name = node.get("$ref", "").partition("#/components/schemas/")[2]
            if name and name not in used:
                used[name] = copy.deepcopy(schemas[name])
                roots.append(used[name])
    return dict(sorted(used.items()))


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """Each object below this one, but for tables of fields, whose keys are no keywords."""
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        if isinstance(child, dict):
            yield child
            yield from _nodes([value for key, value in child.items() if key != "properties"])
            yield from _nodes(child.get("properties"))
        else:
            yield from _nodes(child)


def _snake_case(name: str) -> str:
    name = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)
    return name + "_" if keyword.iskeyword(name) else name
