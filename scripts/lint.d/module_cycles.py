#!/usr/bin/env python3
"""Fails if sibling modules of a crate depend on each other in a cycle.

Usage: module_cycles.py [SRC_DIRECTORY...], by default every crate of the workspace.

A module depends on a sibling if it, or a module inside it, names a path into that sibling.
Re-exports are followed to the module that defines the item. Unit tests do not count.
"""

import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

RustPath = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
# rustfmt puts the brace that closes a top-level module at the start of a line.
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\n[^\n]*mod \w+ \{$.*?^\}", re.MULTILINE | re.DOTALL)
USE = re.compile(r"^([ \t]*)(?:pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)
QUALIFIED = re.compile(r"\b\w+(?:::\w+)+")


def expand(tree: str) -> Iterator[tuple[str, RustPath]]:
    """Yields each name that a `use` tree binds, with its path."""
    prefixes: list[RustPath] = [()]
    path: RustPath = ()
    alias = None
    for token in re.findall(r"\bas \w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                whole = prefixes[-1] + (() if path == ("self",) else path)
                yield alias or whole[-1], whole
            path, alias = (), None
            if token == "}":
                prefixes.pop()
        elif token.startswith("as "):
            alias = token.removeprefix("as ")
        else:
            path += (token,)


class Crate:
    """The modules in one source directory, and the paths that each names."""

    def __init__(self, directory: Path) -> None:
        self.imports: dict[RustPath, dict[str, RustPath]] = defaultdict(dict)
        self.paths: dict[RustPath, set[RustPath]] = defaultdict(set)
        for file in sorted(directory.rglob("*.rs")):
            module = file.relative_to(directory).with_suffix("").parts
            if "tests" in module:
                continue
            if module[-1] == "mod" or module in (("lib",), ("main",)):
                module = module[:-1]
            code = TEST_MODULE.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
            for indent, tree in USE.findall(code):
                for name, path in expand(tree):
                    self.paths[module].add(path)
                    if not indent:
                        self.imports[module][name] = path
            qualified = QUALIFIED.findall(USE.sub("", code))
            self.paths[module].update(tuple(path.split("::")) for path in qualified)

    def resolve(self, module: RustPath, path: RustPath) -> RustPath:
        """The module that defines what `path` names in `module`, or `module` if none does."""
        for name in path:
            imported = self.imports[module].get(name)
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.paths:
                module = (*module, name)
            elif imported and imported[0] != name:
                return self.resolve(module, imported)
            elif name != "self":
                break
        return module

    def cycles(self) -> Iterator[list[str]]:
        """Yields one cycle for each group of siblings that has any, as a list of its edges."""
        # By parent, then by user and by used sibling: an example of that use.
        graphs: dict[RustPath, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for module, paths in self.paths.items():
            for path in sorted(paths):
                for depth, (user, used) in enumerate(
                    zip(module, self.resolve(module, path), strict=False)
                ):
                    if user != used:
                        example = f"{'::'.join(module)} uses {'::'.join(path)}"
                        graphs[module[:depth]][user][used] = f"{user} -> {used}: {example}"
                        break
        for graph in graphs.values():
            try:
                TopologicalSorter(graph).prepare()
            except CycleError as error:
                yield [graph[user][used] for user, used in pairwise(reversed(error.args[1]))]


def workspace_sources() -> list[Path]:
    root = Path(__file__).resolve().parents[2]
    members = tomllib.loads((root / "Cargo.toml").read_text())["workspace"]["members"]
    return [root / member / "src" for member in (".", *members)]


def main() -> int:
    status = 0
    for directory in [Path(argument) for argument in sys.argv[1:]] or workspace_sources():
        for edges in Crate(directory).cycles():
            print(f"{directory} has a cycle of modules:", *edges, sep="\n  ", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
