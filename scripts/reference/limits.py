"""limits.md, from the constants in common/protocol/src/limits."""

import ast
import operator
import re
from collections.abc import Callable
from pathlib import Path

from .markdown import doc_comment, page, table, unwrap

DIRECTORY = "common/protocol/src/limits"
INTRODUCTION = """
These are Ramet's built-in limits, defaults and timeouts. The guide to each feature explains its limits in
context, and [vmm.md](vmm.md#limits) and [security.md](security.md) do so for a VM's process and its agent. A
row with no description is covered by its name, or by the row above it.

On an [emulated host](../guides/emulation.md#limits), the daemon waits ten times as long for a guest and for
an SSH login, and three times as long for a lease. A timeout that you give is not scaled.
"""

CONSTANT = re.compile(r"((?:^///.*\n)*)^pub const (\w+): ([^=]+?) =\s+([^;]+);", re.MULTILINE)
BYTE_UNITS = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "bytes": 1}
TIME_UNITS = {"days": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000, "ms": 1}
OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.LShift: operator.lshift,
}
# What a number is multiplied by in each constructor. A Duration is in milliseconds here.
CONSTRUCTORS = {"Size": 1, "from_millis": 1, "from_secs": 1000}


def evaluate(expression: str, constants: dict[str, str]) -> int:
    """Computes a Rust expression. Without its paths, the arithmetic of the limits is also Python."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in constants:
                return evaluate(constants[name], constants)
            case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
                return OPERATORS[type(operation)](value(left), value(right))
            case ast.Call(ast.Name(name), [argument]) if name in CONSTRUCTORS:
                return CONSTRUCTORS[name] * value(argument)
        raise ValueError(f"{__file__} cannot compute the limit `{expression}`")

    return value(ast.parse("(" + re.sub(r"\w+::", "", expression) + ")", mode="eval").body)


def in_largest_unit(number: int, units: dict[str, int]) -> str:
    unit = next(unit for unit, size in units.items() if number % size == 0)
    count = number // units[unit]
    return "1 day" if (count, unit) == (1, "days") else f"{count:,} {unit}"


def show(name: str, rust_type: str, expression: str, constants: dict[str, str]) -> str:
    """A limit's value, in the unit that its type or its name gives."""
    if rust_type == "Rate":
        rate = {
            field: evaluate(text, constants) for field, text in re.findall(r"(\w+): ([^,}]+)", expression)
        }
        return f"{rate['per_second']:,} a second, after a burst of {rate['burst']:,}"
    if "..=" in expression:
        return " to ".join(show(name, "", end, constants) for end in expression.split("..="))
    number = evaluate(expression, constants)
    if rust_type.endswith("Size") or name.endswith("_BYTES"):
        return in_largest_unit(number, BYTE_UNITS)
    if rust_type.endswith("Duration") or name.endswith(("_MILLIS", "_MS")):
        return in_largest_unit(number, TIME_UNITS)
    if name.endswith("_SECONDS"):
        return in_largest_unit(number * 1000, TIME_UNITS)
    return f"{number}%" if name.endswith("_PERCENT") else f"{number:,}"


def render(root: Path) -> str:
    files = sorted((root / DIRECTORY).glob("*.rs"), key=lambda file: (file.stem != "mod", file))
    sources = {file.stem: file.read_text(encoding="utf-8") for file in files}
    constants = {unit.upper(): str(size) for unit, size in BYTE_UNITS.items()}
    for source in sources.values():
        constants |= {name: expression for _, name, _, expression in CONSTANT.findall(source)}

    blocks = [unwrap(INTRODUCTION)]
    for module, source in sources.items():
        rows = [
            (f"`{name}`", show(name, rust_type, expression, constants), doc_comment(comment))
            for comment, name, rust_type, expression in CONSTANT.findall(source)
        ]
        if not rows:
            continue
        if module == "mod":
            blocks.append("## General")
        else:
            blocks += [f"## `{module}`", unwrap("\n".join(re.findall(r"^//! ?(.*)", source, re.MULTILINE)))]
        blocks.append(table(("constant", "value", "description"), rows))
    return page("Limits", f"the constants in `{DIRECTORY}/`", blocks)
