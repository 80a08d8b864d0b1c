#!/usr/bin/env python3
"""Fails if a crate's files import each other in a large circle, or if a crate of the daemon is too long.

A file imports another if a `use` or an inline path names something that the other defines. Re-exports are
followed to the definition, a glob imports the module that it names, and `mod x;` imports nothing. A circle is
a strongly connected component of that graph. The source is scanned, not compiled, so method calls and what
macros generate are not seen.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

MAX_CIRCLE_FILES = 15
MAX_DAEMON_CRATE_LINES = 12_000
CIRCLES_SHOWN = 3

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | r(\#+)".*?"\1 | \b[bc]?r"[^"]*" | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'""",
    re.VERBOSE | re.DOTALL,
)
TOKEN = re.compile(
    r"""(?P<open>\{) | (?P<close>\}) | \b(?:
          pub\(in\s[^)]*\)
        | use\s+(?P<use>[^;]+);
        | mod\s+(?P<file_module>\w+)\s*;
        | mod\s+(?P<inline_module>\w+)\s*\{
        | (?:(?:const\s+)?fn|struct|enum|union|trait|type|const|(?<!')static|macro_rules!)\s+(?P<item>\w+)
        | (?<!::)(?P<path>[a-z_]\w*(?:::\w+)+)
    )""",
    re.VERBOSE,
)

RustPath = tuple[str, ...]
Graph = dict[Path, set[Path]]


@dataclass(eq=False)
class Module:
    """The names that a module defines and uses. Those of its functions' bodies count as its own."""

    file: Path
    children_directory: Path
    parent: Module | None
    children: dict[str, Module] = field(default_factory=dict)
    items: set[str] = field(default_factory=set)
    aliases: dict[str, RustPath] = field(default_factory=dict)
    globs: list[RustPath] = field(default_factory=list)
    paths: set[RustPath] = field(default_factory=set)

    def root(self) -> Module:
        return self.parent.root() if self.parent else self

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()


@dataclass
class Definition:
    """What a path names: `module` itself, or an item in it."""

    module: Module
    is_item: bool = False


def flatten_use(tree: str) -> Iterator[tuple[RustPath, str]]:
    """Yields each path of a `use` tree with the name that it binds, which is `*` for a glob."""
    prefixes: list[RustPath] = [()]
    path: RustPath = ()
    name = ""
    for token in [*re.findall(r"as\s+\w+|\w+|[{},*]", tree.replace("r#", "")), ","]:
        if token == "{":
            prefixes.append(path)
            name = ""
        elif token in ("}", ","):
            if name:
                yield path, name
            if token == "}":
                prefixes.pop()
            path = prefixes[-1]
            name = ""
        elif token == "*" or token.split()[0] == "as":
            name = token.split()[-1]
        elif token == "self" and path:
            name = path[-1]
        else:
            path += (token,)
            name = token


def scan(module: Module) -> Module:
    """Fills in a module from its file, and its children from theirs."""
    code = COMMENT_OR_LITERAL.sub(" ", module.file.read_text(encoding="utf-8"))
    # One entry for each open brace: the module that it is in, and whether it is that module's own.
    scopes = [(module, True)]
    for token in TOKEN.finditer(code):
        current, at_top = scopes[-1]
        text = token[token.lastgroup or 0]
        match token.lastgroup:
            case "open":
                scopes.append((current, False))
            case "close" if len(scopes) > 1:
                scopes.pop()
            case "use":
                for path, name in flatten_use(text):
                    current.paths.add(path)
                    if name == "*":
                        current.globs.append(path)
                    elif at_top or name not in current.aliases:
                        current.aliases[name] = path
            case "file_module":
                directory = current.children_directory / text
                for file in (directory.with_suffix(".rs"), directory / "mod.rs"):
                    if file.is_file():
                        current.children[text] = scan(Module(file, directory, current))
            case "inline_module":
                current.children[text] = Module(current.file, current.children_directory / text, current)
                scopes.append((current.children[text], True))
            case "item" if at_top:
                current.items.add(text)
            case "path":
                current.paths.add(tuple(text.split("::")))
    return module


def look_up(module: Module, name: str, seen: set[tuple[Module, str]]) -> Definition | None:
    """Finds a name in a module's scope. `seen` has the searches under way, since globs can form a circle."""
    if name == "crate":
        return Definition(module.root())
    if name == "self":
        return Definition(module)
    if name == "super":
        return Definition(module.parent) if module.parent else None
    if name in module.children:
        return Definition(module.children[name])
    if name in module.items:
        return Definition(module, is_item=True)
    if (module, name) in seen:
        return None
    seen = seen | {(module, name)}
    if name in module.aliases:
        return resolve(module, module.aliases[name], seen)
    for glob in module.globs:
        # A glob is not searched for the first segment of its own path.
        source = resolve(module, glob, seen) if glob[0] != name else None
        if source and not source.is_item and (found := look_up(source.module, name, seen)):
            return found
    return None


def resolve(module: Module, path: RustPath, seen: set[tuple[Module, str]]) -> Definition | None:
    """Follows a path to its definition. One that is in another crate has none."""
    found = look_up(module, path[0], seen)
    for name in path[1:]:
        if not found or found.is_item:
            break
        holder = found.module
        found = look_up(holder, name, seen)
        if not found and name not in holder.aliases:
            # A macro must have defined it.
            found = Definition(holder, is_item=True)
    return found


def import_graph(files: list[Path]) -> Graph:
    """Maps each file of a crate to those that it imports. A file that no `mod` declares is a target's root."""
    graph: Graph = {}
    for file in sorted(files, key=lambda file: (len(file.parts), file.name not in ("lib.rs", "main.rs"))):
        if file in graph:
            continue
        for module in scan(Module(file, file.parent, None)).walk():
            definitions = (resolve(module, path, set()) for path in module.paths)
            imported = {found.module.file for found in definitions if found}
            graph.setdefault(module.file, set()).update(imported - {module.file})
    return graph


def circles(graph: Graph) -> list[set[Path]]:
    """The strongly connected components of more than one file, largest first."""
    reachable: Graph = {}
    for start in graph:
        reachable[start] = frontier = {start}
        while frontier:
            frontier = set().union(*(graph[file] for file in frontier)) - reachable[start]
            reachable[start] |= frontier
    components = {
        frozenset(end for end in ends if start in reachable[end]) for start, ends in reachable.items()
    }
    found = [set(component) for component in components if len(component) > 1]
    return sorted(found, key=lambda circle: (-len(circle), min(circle)))


def crates() -> dict[Path, list[Path]]:
    """Maps the directory of each Cargo.toml to the Rust files that have no nearer one."""
    found = defaultdict(list)
    owners: dict[Path, Path] = {}
    for name, subdirectories, files in os.walk("."):
        subdirectories[:] = [sub for sub in subdirectories if sub not in ("target", "node_modules", ".git")]
        directory = Path(name)
        owners[directory] = directory if "Cargo.toml" in files else owners.get(directory.parent, directory)
        for file in files:
            if file.endswith(".rs"):
                found[owners[directory]].append(directory / file)
    return dict(sorted(found.items()))


def check(crate: Path, files: list[Path], verbose: bool) -> Iterator[str]:
    """Yields the crate's faults."""
    lines = sum(file.read_bytes().count(b"\n") for file in files)
    graph = import_graph(files)
    found = circles(graph)
    if verbose:
        print(f"{crate}: {lines:,} lines in {len(files)} files")
        for circle in found[:CIRCLES_SHOWN]:
            print(f"  a circle of {len(circle)} files")
            for file in sorted(circle):
                imported = (str(other.relative_to(crate)) for other in sorted(graph[file] & circle))
                print(f"    {file.relative_to(crate)} -> {', '.join(imported)}")
    if crate.is_relative_to("daemon") and lines > MAX_DAEMON_CRATE_LINES:
        yield f"{crate} has {lines:,} lines of Rust, and may have {MAX_DAEMON_CRATE_LINES:,}"
    for circle in found:
        if len(circle) > MAX_CIRCLE_FILES:
            names = "".join(f"\n  {file}" for file in sorted(circle))
            yield f"{len(circle)} files of {crate} import each other, and {MAX_CIRCLE_FILES} may:{names}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", default=Path(__file__).resolve().parent.parent, help="a workspace")
    parser.add_argument("--verbose", action="store_true", help="print each crate's lines and largest circles")
    arguments = parser.parse_args()
    os.chdir(arguments.root)
    faults = [fault for crate, files in crates().items() for fault in check(crate, files, arguments.verbose)]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
