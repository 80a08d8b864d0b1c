"""The Markdown that the pages share."""

from collections.abc import Iterable, Sequence


def one_line(text: str) -> str:
    return " ".join(text.split())


def doc_comment(source: str) -> str:
    """The text of Rust's `///` lines, with links to items as plain code."""
    return one_line(source.replace("///", "")).replace("[`", "`").replace("`]", "`")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table, or nothing if there are no rows."""
    lines = [
        "| " + " | ".join(one_line(cell).replace("|", "\\|") for cell in row) + " |"
        for row in [header, *rows]
    ]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def page(title: str, source: str, blocks: Iterable[str]) -> str:
    notice = f"`make docs` writes this page from {source}. Do not edit it by hand."
    return "\n\n".join(block.strip() for block in [f"# {title}", notice, *blocks] if block) + "\n"


def unwrap(text: str) -> str:
    """Puts each paragraph on one line, as the manual does."""
    return "\n\n".join(one_line(paragraph) for paragraph in text.split("\n\n"))
