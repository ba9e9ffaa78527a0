"""Records what the early imports read, to check that a program's import would read the same."""

from __future__ import annotations

import os
import sys
from posix import listdir, stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from preloaded import PreloadedModules

    Probe = Callable[[Any], object]

ABSENT = object()
CONTAINERS = dict, list, set
IS_HEAP_TYPE = 1 << 9
# Python adds these to a class when it is first asked for them.
CACHED_IN_CLASSES = "__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__"
# The interpreter's own state and caches, and names that are checked in another way.
UNCHECKED = {
    "_warnings": {"filters"},
    "builtins": {"_", "display"},
    "linecache": {"cache"},
    "sys": {*"argv lazy_modules meta_path modules orig_argv path path_importer_cache".split()},
    "warnings": {"filters", "_showwarnmsg_impl", "showwarning"},
}


class Conditions:
    """When preloaded modules are valid. Each condition has a mask of the modules that need it."""

    def __init__(self, preloaded: PreloadedModules, is_standard: Callable[[object], bool]) -> None:
        self.preloaded, self.is_standard = preloaded, is_standard
        self.environ: dict[bytes, bytes] = vars(os.environ)["_data"]
        self.environment = dict(self.environ)
        self.variables: dict[bytes, int] = {}
        self.readers_of_all_variables = 0
        # Values that one import set and another then read.
        self.accepted: dict[tuple[bytes, bytes | None], int] = {}
        self.probes: dict[tuple[Probe, object], int] = {}
        self.attributes: dict[int, tuple[dict[str, Any], dict[str, int]]] = {}
        # Maps the id of each value that the runner patched in to that value and the original.
        self.originals: dict[int, tuple[object, object]] = {}
        # Objects whose content matters when a module is used, and not when it is imported.
        self.settings: list[object] = []
        self.expected_results: list[tuple[int, Probe, object, object]] = []
        # The inner tuples are read only if needed, since reference counting dirties their pages.
        self.expected_values: list[tuple[int, int, list[tuple[int, Any]]]] = []

    def add_variable(self, readers: int, name: bytes) -> None:
        self.variables[name] = self.variables.get(name, 0) | readers
        if (value := self.environ.get(name)) != self.environment.get(name):
            self.accepted[name, value] = self.accepted.get((name, value), 0) | readers

    def add_probe(self, readers: int, probe: Probe, argument: object = None) -> None:
        """Requires `probe(argument)` to return the same in the job as before the snapshot."""
        self.probes[probe, argument] = self.probes.get((probe, argument), 0) | readers

    def add_file(self, readers: int, path: str) -> None:
        self.add_probe(readers, describe_file, path)

    def add_directory(self, readers: int, path: str, suffix: str = "") -> None:
        self.add_probe(readers, list_directory, (path, suffix))

    def add_attribute(self, readers: int, scope: dict[str, Any], name: str) -> None:
        names = self.attributes.setdefault(id(scope), (scope, {}))[1]
        names[name] = names.get(name, 0) | readers

    def finish(self) -> None:
        """Records the expected values. Call it when all modules are loaded and hidden."""
        self.expected_results = [
            (readers, probe, argument, probe(argument))
            for (probe, argument), readers in self.probes.items()
        ]
        for entry in self.preloaded.entries.values():
            scope = getattr(entry.module, "__dict__", None)
            scope, names = self.attributes.pop(id(scope), ({}, {}))
            # No program code can run between a module and the modules that it imports.
            later = ~self.preloaded.closure(entry.name) if names else 0
            is_standard = self.is_standard(entry.module)
            values, all_readers = [], 0
            for name, readers in names.items():
                if readers & later and self.is_checked(scope, name, is_standard):
                    value = scope.get(name, ABSENT)
                    content = self.content(value, of_instances=not is_standard)
                    values.append((readers & later, (scope, name, value, content)))
                    all_readers |= readers & later
            if values:
                self.expected_values.append((entry.bit, all_readers, values))
        self.probes, self.attributes = {}, {}

    def is_checked(self, scope: dict[str, Any], name: str, is_standard: bool) -> bool:
        if name in UNCHECKED.get(scope.get("__name__", ""), ()) or name == "__warningregistry__":
            return False
        # The standard library keeps its caches under private names.
        return not is_standard or not name.startswith("_") or callable(scope.get(name))

    def content(self, value: Any, of_instances: bool = True) -> list[object] | None:
        """The objects that a container, a class or an instance holds."""
        kind = type(value)
        if any(value is it for it in self.settings) or issubclass(kind, type(sys)):
            return None
        if issubclass(kind, dict):
            return [*dict.keys(value), *dict.values(value)]
        if kind in CONTAINERS:
            return [*value]
        if issubclass(kind, type):
            if not value.__flags__ & IS_HEAP_TYPE:
                return None
            return [it for name, it in vars(value).items() if name not in CACHED_IN_CLASSES]
        if not of_instances or not kind.__flags__ & IS_HEAP_TYPE:
            return None
        try:
            fields = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return None
        public = [it for name, it in fields.items() if not name.startswith("_")]
        nested = [self.content(it) or [] for it in public if type(it) in CONTAINERS]
        return public + [it for each in nested for it in each]

    def are_met(self, mask: int, hidden: int) -> bool:
        """Whether the modules of `mask` would read the same now. `hidden` ones are unchanged."""
        if self.environ != self.environment:
            if self.readers_of_all_variables & mask:
                return False
            for name, _ in self.environ.items() ^ self.environment.items():
                accepting = self.accepted.get((name, self.environ.get(name)), 0)
                if self.variables.get(name, 0) & mask & ~accepting:
                    return False
        for readers, probe, argument, result in self.expected_results:
            if readers & mask and probe(argument) != result:
                return False
        for owner, all_readers, values in self.expected_values if ~hidden else ():
            if all_readers & mask and not owner & hidden:
                for readers, expected in values:
                    if readers & mask:
                        scope, name, value, content = expected
                        if not self.is_same(scope.get(name, ABSENT), value, content):
                            return False
        return True

    def is_same(self, new: object, old: object, old_content: list[object] | None) -> bool:
        if not self.is_identical(new, old):
            if (lazy := self.preloaded.lazy_imports) and lazy.resolves_to(old, new):
                return True
            # Importing a submodule adds it to its package. Modules are checked separately.
            return old is ABSENT and isinstance(new, type(sys))
        if old_content is None:
            return True
        content = self.content(old) or []
        return len(content) == len(old_content) and all(
            map(self.is_identical, content, old_content)
        )

    def is_identical(self, new: object, old: object) -> bool:
        if new is old or self.originals.get(id(new), (None, self))[1] is old:
            return True
        if type(new) is tuple and type(old) is tuple:
            return len(new) == len(old) and all(map(self.is_identical, new, old))
        return type(new) is type(old) and type(new) in (int, str, bytes) and new == old


def describe_file(path: str) -> object:
    try:
        found = stat(path)
    except (OSError, ValueError):
        return None
    is_directory = found.st_mode & 0o170000 == 0o040000
    return found.st_mode if is_directory else (found.st_mode, found.st_size, found.st_ctime_ns)


def list_directory(what: tuple[str, str]) -> object:
    try:
        return sorted(it for it in listdir(what[0]) if it.endswith(what[1]))
    except (OSError, ValueError):
        return None
