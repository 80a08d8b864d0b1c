"""errors.md, from the enum `Code` and its `http_status`."""

import re
from pathlib import Path

from .markdown import doc_comment, page, table, unwrap

INTRODUCTION = """
A request that fails is answered with an HTTP status and a body of `{"code", "message"}`. Programs should test
the code; the message is one line for a person to read. A fault in a guest never gives a 5xx status.

Freestyle's client also gets the message as `description`, which it shows for a code that it does not know.
"""

# What the page says of a code after its doc comment, if it has one.
NOTES = {
    "BAD_REQUEST": "The request is malformed, or a value in it is not valid.",
    "UNSUPPORTED_OPTION": "The body or the query has an option that Ramet does not support.",
    "UNAUTHORIZED": "The API key or token is missing or not valid.",
    "BUDGET_EXCEEDED": "See [budgets](../guides/budgets.md).",
    "FORBIDDEN": "The token, the web page's origin or the guest's user lacks the permission.",
    "NOT_FOUND": "Something other than a VM or a snapshot does not exist, such as a route or a file.",
    "VM_NOT_FOUND": "No VM has this id or name.",
    "SNAPSHOT_NOT_FOUND": "No snapshot has this id or name.",
    "METHOD_NOT_ALLOWED": "The route does not take this HTTP method.",
    "NAME_TAKEN": "The name is already in use.",
    "PORT_IN_USE": "The host's port is already in use.",
    "WRONG_STATE": "The VM's state does not allow this, or another daemon holds its "
    "[lease](../guides/buckets.md#the-lease).",
    "KEY_CONFLICT": "See [repeating a request](api.md#repeating-a-request-safely).",
    "TOO_LARGE": "The request or a file is over a [limit](limits.md).",
    "DAMAGED": "The same goes for imported data, and for data in a newer format.",
    "GUEST_FAILED": "A full disk in the guest gives this code too.",
    "BUCKET_FAILED": "See [buckets](../guides/buckets.md).",
    "INTERNAL": "When this release sends it, the daemon or its host has failed.",
    "SHUTTING_DOWN": "The daemon is shutting down.",
    "VMM_STALLED": "See [a VMM that hangs](../guides/operation.md#a-vmm-that-hangs).",
    "NO_SPACE": "The host's [disk is full](../guides/life.md#a-full-disk).",
}


def render(root: Path) -> str:
    sources = (file.read_text(encoding="utf-8") for file in root.glob("common/protocol/src/**/*.rs"))
    (source,) = (source for source in sources if "pub enum Code {" in source)
    variants = source.split("pub enum Code {")[1].split("\n}")[0]
    arms = source.split("fn http_status")[1].split("\n    }")[0]
    statuses = {
        variant: status
        for pattern, status in re.findall(r"([^=]+)=> (\d+),", arms)
        for variant in re.findall(r"Self::(\w+)", pattern)
    }
    rows = []
    for comment, variant in re.findall(r"((?: *///.*\n)*)(?: *#.*\n)* +(\w+),", variants):
        code = re.sub(r"(?<=.)(?=[A-Z])", "_", variant).upper()
        meaning = f"{doc_comment(comment)} {NOTES.get(code, '')}".strip()
        if not meaning:
            raise ValueError(f"Code::{variant} needs a doc comment")
        rows.append((statuses[variant], f"`{code}`", meaning))
    codes = table(("status", "code", "meaning"), sorted(rows))
    return page("Errors", "the enum `Code` in `common/protocol`", [unwrap(INTRODUCTION), codes])
