"""Hides modules that were loaded before the snapshot, until a program imports them."""

from __future__ import annotations

import builtins
import os
import sys
from posix import listdir, stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import FrameType, ModuleType
    from typing import Any

    from import_conditions import Conditions
    from import_recorder import Recorder
    from lazy_imports import LazyImports

bootstrap: Any = sys.modules["_frozen_importlib"]
STANDARD_LIBRARY = f"{os.path.dirname(os.__file__)}/"
RUNNER_DIRECTORY = f"{os.path.dirname(sys._getframe().f_code.co_filename)}/"
# Every Cython extension looks for these in sys.modules, and they hold nothing of a package's.
NEVER_HIDDEN = ("_cython_", "cython_runtime")
# Code with only these instructions changes nothing but its own globals.
IMPORT_INSTRUCTIONS = """
    CACHE RESUME EXTENDED_ARG NOP LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT IMPORT_NAME
    IMPORT_FROM IMPORT_STAR CALL_INTRINSIC_1 STORE_NAME POP_TOP SWAP SETUP_ANNOTATIONS MAKE_CELL
    BUILD_SET MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE
""".split()


class Entry:
    """One module. A set of modules is a bit mask, which a job can test without touching entries."""

    __slots__ = "name", "module", "bit", "names", "imports", "changes", "hooks"

    def __init__(self, name: str, bit: int) -> None:
        self.name, self.bit = name, bit
        # None if its import failed.
        self.module: ModuleType | None = None
        # What it tried to import, and the entries among those.
        self.names = [name.rpartition(".")[0]]
        self.imports: list[Entry] = []
        # The side effects of its import. Hooks run only when the program imports it.
        self.changes: list[Callable[[], object]] = []
        self.hooks: list[Callable[[], object]] = []


class Import:
    """Everything that importing one module loads, in the order of sys.modules."""

    def __init__(self) -> None:
        self.mask = 0
        self.modules: dict[str, ModuleType] = {}
        self.with_actions: list[Entry] = []
        # The modules whose import fails, and those that must already be in sys.modules.
        self.failing = 0
        self.expected: dict[str, ModuleType] = {}

    def fits(self, taken: int) -> bool:
        """Whether the program has left alone the modules of these names in sys.modules."""
        present = self.modules.keys() & sys.modules.keys()
        return (
            len(present) == (self.mask & taken & ~self.failing).bit_count()
            and all(sys.modules[it] is self.modules[it] for it in present)
            and all(sys.modules.get(name) is it for name, it in self.expected.items())
        )


class PreloadedModules:
    """Modules that are loaded but not in sys.modules, until a program imports them."""

    def __init__(self, script_dir: str, is_empty: bool) -> None:
        self.entries: dict[str, Entry] = {}
        self.next_bit = 1
        self.loading: list[Entry] = []
        self.is_loading = False
        # For each top-level name, the modules that have it, and those that did not find it.
        self.found: dict[str, int] = {}
        self.missing: dict[str, int] = {}
        # For each name, the modules that looked for it in sys.modules and did not find it.
        self.absent: dict[str, int] = {}
        self.unusable = 0
        self.prepared: dict[str, Import] = {}
        self.callbacks: dict[str, list[Callable[[Any], object]]] = {}
        # Without conditions, modules are used only while the program has done nothing but import.
        self.conditions: Conditions | None = None
        self.lazy_imports: LazyImports | None = None
        self.before_loading_again: Callable[[], None] | None = None
        self.has_started = self.has_job_changes = self.has_code_run = False
        self.has_loaded_other = self.has_refused = False
        self.added_count = 0
        self.import_instructions = b""
        self.real_import = bootstrap._find_and_load_unlocked
        self.standard_path = sys.path[:]
        self.standard_finders = sys.meta_path[:]
        self.added_finders: list[object] = []
        self.script_dir = script_dir
        self.script_dir_mtime = stat(script_dir).st_mtime_ns if is_empty else None
        self.add_unknown_modules()
        self.taken = self.visible = self.next_bit - 1
        # In a frozen reference cycle, unused modules are never finalized at exit.
        self.keep = self
        self.intercept_imports()

    def module(self, name: str) -> Any:
        """Returns a module for the runner's own use, and leaves it hidden."""
        entry = self.entries.get(name)
        return entry and entry.module

    def move_to(self, directory: str) -> None:
        """The project's files are in this directory, and not in the one that was empty."""
        if directory != self.script_dir:
            self.script_dir, self.script_dir_mtime = directory, None
            self.has_job_changes = True

    def add_entry(self, name: str) -> Entry:
        entry = self.entries[name] = Entry(name, self.next_bit)
        self.next_bit <<= 1
        return entry

    def add_unknown_modules(self) -> None:
        """Adds modules that were put into sys.modules directly, such as `typing.io`."""
        self.known_count = len(sys.modules)
        unknown = sys.modules.keys() - self.entries.keys() - {"__main__", "usercustomize"}
        for name in [it for it in sys.modules if it in unknown] if unknown else ():
            entry = self.add_entry(name)
            entry.module = sys.modules[name]
            if self.loading and name.startswith(NEVER_HIDDEN):
                self.visible |= entry.bit
            elif self.loading:
                entry.names = [self.loading[-1].name]
                self.loading[-1].names.append(name)

    def load(self, names: Iterable[str], recorder: Recorder | None = None) -> None:
        """Imports `names`, and records what each module imports as it loads."""
        real_import, real_load = builtins.__import__, bootstrap._load_unlocked

        def load(spec: Any) -> Any:
            self.add_unknown_modules()
            entry = self.entries.get(spec.name) or self.add_entry(spec.name)
            if entry.module:
                # A package has reloaded it, so there are now two copies.
                self.unusable |= entry.bit
            if self.loading:
                self.loading[-1].names.append(spec.name)
            self.loading.append(entry)
            try:
                if recorder:
                    recorder.enter(entry)
                module = real_load(spec)
                entry.module = entry.module or module
                if self.lazy_imports:
                    self.lazy_imports.note_loaded(module)
                return module
            finally:
                self.add_unknown_modules()
                if recorder:
                    recorder.leave(entry)
                self.loading.pop()

        def record(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if len(sys.modules) != self.known_count:
                self.add_unknown_modules()
            try:
                return real_import(name, globals, locals, fromlist, level)
            finally:
                if self.loading:
                    if level and (package := globals.get("__package__")):
                        name = bootstrap._resolve_name(name, package, level)
                    self.loading[-1].names += [name, *(f"{name}.{it}" for it in fromlist or ())]

        builtins.__import__, bootstrap._load_unlocked = record, load
        self.is_loading = True
        try:
            if recorder:
                recorder.start()
            for name in names:
                real_import(name)
                if self.lazy_imports:
                    self.lazy_imports.reset()
        finally:
            if recorder:
                recorder.stop()
            self.is_loading = False
            builtins.__import__, bootstrap._load_unlocked = real_import, real_load

    def hide(self) -> None:
        """Takes out of sys.modules all that was loaded or imported since the start."""
        if self.lazy_imports:
            self.lazy_imports.reset()
        hidden = [it for it in self.entries.values() if not it.bit & self.visible]
        for entry in hidden:
            self.link(entry)
        self.taken = self.visible
        closures: dict[str, int] = {}
        for entry in hidden:
            sys.modules.pop(entry.name, None)
        for entry in hidden:
            parent, _, child = entry.name.rpartition(".")
            scope = getattr(self.module(parent), "__dict__", {})
            if entry.module and scope.get(child) is entry.module:
                if parent not in closures:
                    closures[parent] = self.closure(parent)
                if not closures[parent] & entry.bit:
                    del scope[child]
                    entry.changes.append(binder(scope, child, entry.module))
        codes = self.module("opcode").opmap
        self.import_instructions = bytes(codes[it] for it in IMPORT_INSTRUCTIONS if it in codes)

    def link(self, entry: Entry) -> None:
        if entry.module and "." not in entry.name:
            self.found[entry.name] = entry.bit
        for name in dict.fromkeys(entry.names):
            if other := self.entries.get(name):
                entry.imports.append(other)
            if name and "." not in name and name != "__main__" and not (other and other.module):
                self.missing[name] = self.missing.get(name, 0) | entry.bit
        entry.names = []

    def closure(self, *names: str) -> int:
        """The hidden modules that importing `names` brings in."""
        needed = Import()
        for name in names:
            self.gather(self.entries[name], needed)
        return needed.mask

    def prepare(self, names: Iterable[str]) -> None:
        """Precomputes the imports of `names`. This is the last step before the snapshot."""
        if self.conditions:
            self.conditions.finish()
        for name in names:
            needed = Import()
            if self.module(name) and self.gather(self.entries[name], needed):
                # Copy the names, so that they are adjacent in memory.
                needed.modules = {f" {key}"[1:]: it for key, it in needed.modules.items()}
                self.prepared[name] = needed

    def intercept_imports(self) -> None:
        real = self.real_import

        def _find_and_load_unlocked(name: str, *args: object, **options: object) -> Any:
            return self.try_import(name) or self.on_loaded(name, real(name, *args, **options))

        # Tracebacks and warnings leave out the frames that have importlib's file name.
        code = _find_and_load_unlocked.__code__
        _find_and_load_unlocked.__code__ = code.replace(co_filename=real.__code__.co_filename)
        bootstrap._find_and_load_unlocked = _find_and_load_unlocked

    def close(self) -> None:
        """Lets the interpreter collect the modules, and what the program left in them."""
        bootstrap._find_and_load_unlocked = self.real_import

    def on_import(self, name: str, callback: Callable[[Any], object]) -> None:
        """Calls `callback` whenever the module is imported, and now if it already has been."""
        self.callbacks.setdefault(name, []).append(callback)
        if name in sys.modules:
            callback(sys.modules[name])

    def patch(self, owner: object, name: str, value: object) -> None:
        """Sets an attribute for the runner, which does not count as a change by the program."""
        if self.conditions:
            old, originals = getattr(owner, name), self.conditions.originals
            originals[id(value)] = value, originals.pop(id(old), (None, old))[1]
        setattr(owner, name, value)

    def on_loaded(self, name: str, module: Any) -> Any:
        # The search for a lazy submodule may find nothing.
        if not self.is_loading and module is not None:
            self.has_loaded_other = True
            self.has_code_run = self.has_code_run or not is_standard(module)
            # A project may have a `random.py` of its own.
            if name not in sys.stdlib_module_names or is_standard(module):
                for callback in self.callbacks.get(name, ()):
                    callback(module)
        return module

    def try_import(self, name: str) -> ModuleType | None:
        """Reveals the module `name`, unless a real import could give a different result."""
        entry = self.entries.get(name)
        # A program that removes a module from sys.modules gets a new one from its next import.
        if not entry or not entry.module or entry.bit & self.taken:
            return None
        if self.has_started and not self.has_code_run:
            self.has_code_run = not self.has_only_imported(sys._getframe(1))
        # A thread holds only the lock of the module that it asked for.
        with bootstrap._ImportLockContext():
            needed = self.find_needed(entry)
            if not needed or not (self.is_loading or self.is_valid(needed.mask & ~self.taken)):
                self.has_refused = self.has_started
                if self.before_loading_again and not is_standard(entry.module):
                    self.before_loading_again()
                return None
            self.reveal(needed)
        return entry.module

    def find_needed(self, entry: Entry) -> Import | None:
        parent = entry.name.rpartition(".")[0]
        if parent and not self.module(parent):
            return None
        if prepared := self.prepared.get(entry.name):
            if not (self.has_code_run or self.has_refused) or prepared.fits(self.taken):
                return prepared
        needed = Import()
        return needed if self.gather(entry, needed) else None

    def gather(self, entry: Entry, needed: Import) -> bool:
        if entry.bit & self.taken:
            if entry.module:
                needed.expected[entry.name] = entry.module
            return entry.module is None or sys.modules.get(entry.name) is entry.module
        if entry.bit & needed.mask:
            return True
        if entry.name in sys.modules:
            return False
        needed.mask |= entry.bit
        for other in entry.imports:
            if not self.gather(other, needed):
                return False
        if entry.module:
            needed.modules[entry.name] = entry.module
        else:
            needed.failing |= entry.bit
        if entry.changes or entry.hooks:
            needed.with_actions.append(entry)
        return True

    def reveal(self, needed: Import) -> None:
        new = needed.mask & ~self.taken
        self.taken |= new
        for name, callbacks in self.callbacks.items():
            if name in needed.modules and self.entries[name].bit & new:
                for callback in callbacks:
                    callback(needed.modules[name])
        for entry in needed.with_actions:
            if entry.bit & new:
                for action in entry.changes if self.is_loading else entry.changes + entry.hooks:
                    action()
        count = len(sys.modules)
        sys.modules.update(needed.modules)
        self.added_count += len(sys.modules) - count
        if self.lazy_imports:
            self.lazy_imports.note_revealed(needed.modules)

    def has_only_imported(self, frame: FrameType | None) -> bool:
        """Whether the program has only imported so far, and so can have changed nothing."""
        is_program_code = False
        while frame:
            code = frame.f_code
            if not is_ours(code.co_filename):
                is_program_code = True
                executed = code.co_code[: frame.f_lasti + 1 : 2]
                if code.co_name != "<module>" or executed.strip(self.import_instructions):
                    return False
            frame = frame.f_back
        return is_program_code

    def is_valid(self, mask: int) -> bool:
        if mask & self.unusable:
            return False
        if not self.has_code_run and not self.has_job_changes:
            return True
        try:
            if self.is_shadowed(mask):
                return False
            if self.lazy_imports and not self.lazy_imports.has_default_mode():
                return False
            if not self.conditions:
                return not self.has_code_run
            hidden = ~self.taken if self.has_code_run else -1
            return self.conditions.are_met(mask, hidden)
        except Exception:
            # For example, sys.path holds a number. Leave that to the real import.
            return False

    def is_shadowed(self, mask: int) -> bool:
        """Whether a search for the modules could find other files, or some where it found none."""
        standard = [entry for entry in sys.path if entry in self.standard_path]
        finders = self.standard_finders
        if sys.meta_path[: len(finders)] != finders or standard != self.standard_path:
            return True
        missing = {name for name, importers in self.missing.items() if importers & mask}
        absent = [name for name, importers in self.absent.items() if importers & mask]
        if any(sys.modules.get(name) for name in (*missing, *absent)):
            return True
        for finder in sys.meta_path[len(finders) :]:
            if finder not in self.added_finders and any(
                finder.find_spec(it, None) for it in missing
            ):
                return True
        last = sys.path.index(standard[-1])
        for index, directory in enumerate(sys.path):
            if directory not in standard:
                names = self.list_modules(directory)
                if not missing.isdisjoint(names):
                    return True
                if index < last and any(self.found.get(it, 0) & mask for it in names):
                    return True
        return False

    def list_modules(self, directory: str) -> list[str]:
        try:
            if directory == self.script_dir:
                if stat(directory).st_mtime_ns == self.script_dir_mtime:
                    return []
            files = [it.partition(".") for it in listdir(directory or ".")]
        except FileNotFoundError:
            return []
        return [name for name, _, end in files if end in ("", "py", "pyc") or end.endswith("so")]


def binder(scope: dict[str, Any], name: str, value: object) -> Callable[[], None]:
    return lambda: scope.update({name: value})


def is_ours(file: str) -> bool:
    """Whether its code is the runner's or the standard library's."""
    return file.startswith(("<frozen ", RUNNER_DIRECTORY)) or is_standard_file(file)


def is_standard_file(file: str) -> bool:
    return file.startswith(STANDARD_LIBRARY) and "-packages/" not in file


def is_standard(module: object) -> bool:
    origin = getattr(getattr(module, "__spec__", None), "origin", None)
    return isinstance(origin, str) and (
        origin in ("built-in", "frozen") or is_standard_file(origin)
    )
