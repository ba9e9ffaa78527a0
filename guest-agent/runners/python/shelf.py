"""Keeps the modules that were loaded early out of a program's sight."""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import ModuleType
    from typing import Any

bootstrap: Any = sys.modules["_frozen_importlib"]


class Shelf:
    """Modules that are loaded but not in sys.modules, until a program imports them."""

    def __init__(self, script_folder: str) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.imports: dict[str, list[str]] = {}
        self.taken: set[str] = set()
        self.real_import = bootstrap._find_and_load_unlocked
        self.standard_path = sys.path[:]
        self.standard_finders = sys.meta_path[:]
        self.script_folder = script_folder
        self.script_folder_changed = os.stat(script_folder).st_mtime_ns
        # In a frozen cycle, what was never imported costs nothing when the interpreter ends.
        self.keep = self

    def load(self, names: Iterable[str]) -> None:
        """Imports `names`, and records what each module imports as it loads."""
        loading: list[str] = []
        real_import, real_load = builtins.__import__, bootstrap._load_unlocked

        def load(spec: Any) -> Any:
            self.imports[spec.name] = [spec.parent]
            loading.append(spec.name)
            try:
                return real_load(spec)
            finally:
                loading.pop()

        def record(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = real_import(name, globals, locals, fromlist, level)
            if loading:
                full = name
                if level:
                    full = bootstrap._resolve_name(name, globals["__package__"], level)
                self.imports[loading[-1]] += [full, *(f"{full}.{item}" for item in fromlist or ())]
            return module

        builtins.__import__, bootstrap._load_unlocked = record, load
        try:
            for name in names:
                real_import(name)
        finally:
            builtins.__import__, bootstrap._load_unlocked = real_import, real_load

    def hide(self, visible: set[str]) -> None:
        self.modules = {name: sys.modules[name] for name in sys.modules if name not in visible}
        for name, module in self.modules.items():
            parent, _, child = name.rpartition(".")
            if name in self.imports:
                if getattr(sys.modules.get(parent), child, None) is module:
                    delattr(sys.modules[parent], child)
            elif parent:
                # Its parent put it into sys.modules by hand, as `typing` does with `typing.io`.
                self.imports[parent].append(name)
        for name in self.modules:
            del sys.modules[name]

        real = self.real_import

        def _find_and_load_unlocked(name: str, import_: Any) -> Any:
            return self.take(name) or real(name, import_)

        # Tracebacks and warnings leave out the frames that have importlib's file name.
        code = _find_and_load_unlocked.__code__
        _find_and_load_unlocked.__code__ = code.replace(co_filename=real.__code__.co_filename)
        bootstrap._find_and_load_unlocked = _find_and_load_unlocked

    def close(self) -> None:
        """Lets the interpreter collect the modules, and what the program left in them."""
        bootstrap._find_and_load_unlocked = self.real_import

    def take(self, name: str) -> ModuleType | None:
        """Does what importing `name` would, unless that could load other code than we did."""
        if name not in self.modules:
            return None
        needed: dict[str, ModuleType] = {}
        # A thread holds only the lock of the module that it asked for.
        with bootstrap._ImportLockContext():
            if not self.gather(name, needed) or self.is_shadowed(needed):
                return None
            for each, module in needed.items():
                parent, _, child = each.rpartition(".")
                if parent:
                    setattr(needed.get(parent) or sys.modules[parent], child, module)
            sys.modules.update(needed)
            self.taken.update(needed)
        return self.modules[name]

    def gather(self, name: str, needed: dict[str, ModuleType]) -> bool:
        if name in self.taken:
            # A program that removes it from sys.modules gets a new one from its next import.
            return sys.modules.get(name) is self.modules[name]
        if name in needed or name not in self.modules:
            return True
        needed[name] = self.modules[name]
        if name in sys.modules:
            return False
        is_complete = all(self.gather(other, needed) for other in self.imports.get(name, ()))
        # As in sys.modules, a module comes after those that it imports.
        needed[name] = needed.pop(name)
        return is_complete

    def is_shadowed(self, names: Iterable[str]) -> bool:
        standard = [entry for entry in sys.path if entry in self.standard_path]
        if sys.meta_path != self.standard_finders or standard != self.standard_path:
            return True
        for folder in sys.path[: sys.path.index(standard[-1])]:
            try:
                if folder in standard or (
                    folder == self.script_folder
                    and os.stat(folder).st_mtime_ns == self.script_folder_changed
                ):
                    continue
                if any(entry.partition(".")[0] in names for entry in os.listdir(folder or ".")):
                    return True
            except FileNotFoundError:
                continue
            except (OSError, TypeError, ValueError):
                return True
        return False
