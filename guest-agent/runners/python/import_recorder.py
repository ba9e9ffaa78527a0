"""Traces the early imports, to learn what each module reads and changes as it loads."""

from __future__ import annotations

import atexit
import builtins
import io
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    from import_conditions import Conditions
    from preloaded import Entry, PreloadedModules

    Reads = list[tuple[dict[str, Any], str]]

warnings: Any = sys.modules["_warnings"]

# C functions whose result differs on each call, or whose effect cannot be replayed later.
UNREPEATABLE = {
    "time": """time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time
        process_time_ns thread_time thread_time_ns clock_gettime clock_gettime_ns""",
    "posix": "urandom getrandom times fork system posix_spawn",
    "_posixsubprocess": "fork_exec",
    "_ssl": "RAND_bytes",
    "_uuid": "generate_time_safe",
    "_codecs": "register",
    "builtins": "input",
    "sys": "addaudithook",
}
# These read the clock if they get fewer arguments.
DATE_FUNCTIONS = {"localtime": 1, "gmtime": 1, "ctime": 1, "asctime": 1, "strftime": 2}
DATE_METHODS = {"now", "today", "utcnow"}
DRAWS = {"random", "getrandbits"}
READS = {"read", "readline", "readlines"}
PROBED = {"getcwd", "getcwdb", "getpid", "getrecursionlimit", "setlocale"}
WATCHED = {*" ".join(UNREPEATABLE.values()).split(), *DATE_METHODS, *DRAWS, *READS, *PROBED, "warn"}
FILE_FUNCTIONS = "open", "stat", "lstat", "access", "readlink"
RANDOM_FILES = "/dev/random", "/dev/urandom", "/proc/sys/kernel/random/", "/proc/uptime"
READ_ONLY_PATHS = "/usr/", "/opt/packages/", "/proc/", "/sys/", "/dev/null"


class Spy:
    """Wraps a C function to observe its arguments, which a profiler cannot see."""

    def __init__(self, real: Any, observe: Callable[..., object]) -> None:
        self.real, self.observe = real, observe

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """If the observer returns a value, the real function is not called."""
        return self.observe(self.real, *arguments, **keywords) or self.real(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    # For sets such as `os.supports_fd`.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self.real

    def __hash__(self) -> int:
        return hash(self.real)


class Executed:
    """A piece of code that ran while one module loaded."""

    def __init__(self, frame: FrameType, handler: Callable[[FrameType], None] | None) -> None:
        self.code: CodeType = frame.f_code
        self.scope, self.handler = frame.f_globals, handler
        name = self.scope.get("__name__")
        self.is_machinery = name == "oncevm" or self.code.co_filename.startswith(
            "<frozen importlib"
        )
        # Line tracing is slow, so it is used only where untaken branches would add false reads.
        is_exact = self.code.co_name == "<module>" or "sys" in self.code.co_names
        self.lines: set[int] | None = set() if is_exact and not self.is_machinery else None

    def on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if self.lines is not None:
            self.lines.add(frame.f_lineno)
        return self.on_line


class Recorder:
    def __init__(
        self,
        preloaded: PreloadedModules,
        conditions: Conditions,
        find_reads: Callable[..., Any],
        is_standard: Callable[[object], bool],
    ) -> None:
        self.preloaded, self.conditions = preloaded, conditions
        self.find_reads, self.is_standard = find_reads, is_standard
        # pip installs into this one.
        self.user_site: str = sys.modules["site"].USER_SITE
        libraries = [f"{it}/" for it in sys.path if it != self.user_site]
        self.read_only_paths = (*READ_ONLY_PATHS, *libraries)
        self.stack: list[tuple[Entry, dict[int, Executed]]] = []
        self.executed: dict[int, Executed] = {}
        self.reads_of_functions: dict[int, tuple[CodeType, Reads]] = {}
        self.unrepeatable = 0
        # Each `random.Random` that the system seeded and the module that made it, keyed by its id.
        self.generators: dict[int, tuple[Any, Entry]] = {}
        # The names that a module's `__getattr__` was asked for, with the id of its namespace.
        self.computed: set[tuple[int, str]] = set()
        self.after_starting: Callable[[], None] | None = None
        self.after_loading: Callable[[Entry, Reads], None] | None = None
        self.filters, self.finders = warnings.filters[:], sys.meta_path[:]
        self.environment = dict(conditions.environ)
        self.handlers: dict[tuple[object, str], Callable[[FrameType], None]] = {
            ("oncevm", "Recorder.enter"): self.on_enter,
            ("oncevm", "Recorder.leave"): self.on_leave,
            ("os", "_Environ.__getitem__"): self.on_variable,
            ("os", "_Environ.__iter__"): self.on_all_variables,
            ("random", "Random.seed"): self.on_seed,
            ("logging", "Logger.isEnabledFor"): self.on_log,
            ("logging", "Logger.setLevel"): self.on_log_level,
            ("logging", "Logger.addHandler"): self.on_log_handler,
            # It draws keys for its session tickets.
            ("ssl", "SSLContext.__new__"): lambda _: self.mark_unrepeatable(),
        }
        for name in "_frozen_importlib", "importlib._bootstrap":
            self.handlers[name, "_find_and_load"] = self.on_import
            self.handlers[name, "_find_spec"] = self.on_search
        self.spies = [(os, it, Spy(getattr(os, it), self.on_file)) for it in FILE_FUNCTIONS]
        groups: list[tuple[Any, Any, Callable[..., object]]] = [
            (builtins, ["open"], self.on_file),
            (io, ["open"], self.on_file),
            (os, ["listdir", "scandir"], self.on_directory),
            (time, DATE_FUNCTIONS, self.on_date),
            (atexit, ["register"], self.on_exit_hook),
        ]
        for owner, names, observe in groups:
            self.spies += [(owner, it, Spy(getattr(owner, it), observe)) for it in names]

    @property
    def bit(self) -> int:
        return self.stack[-1][0].bit if self.stack else 0

    def start(self) -> None:
        self.first_bit = self.preloaded.next_bit
        self.filters, self.finders = warnings.filters[:], sys.meta_path[:]
        self.environment = dict(self.conditions.environ)
        for owner, name, spy in self.spies:
            setattr(owner, name, spy)
        if self.after_starting:
            self.after_starting()
        sys.settrace(self.on_call)
        sys.setprofile(self.on_event)

    def stop(self) -> None:
        if sys.gettrace() != self.on_call or sys.getprofile() != self.on_event:
            # A module replaced our hooks, so the trace is incomplete.
            self.preloaded.unusable |= self.preloaded.next_bit - self.first_bit
        sys.setprofile(None)
        sys.settrace(None)
        self.stack, self.executed = [], {}
        for owner, name, spy in self.spies:
            setattr(owner, name, spy.real)
        for entry in self.preloaded.entries.values():
            if entry.bit >= self.first_bit and isinstance(entry.module, type(sys)):
                scope = vars(entry.module)
                scope.update({name: it.real for name, it in scope.items() if type(it) is Spy})
        self.reads_of_functions.clear()

    def enter(self, entry: Entry) -> None:
        """The work is done in `on_enter`, as part of tracing this call, and so is not traced."""

    def leave(self, entry: Entry) -> None:
        """Likewise in `on_leave`."""

    def on_enter(self, frame: FrameType) -> None:
        if self.stack:
            self.record_changes(self.stack[-1][0])
        self.executed = {}
        self.stack.append((frame.f_locals["entry"], self.executed))

    def on_leave(self, frame: FrameType) -> None:
        entry = frame.f_locals["entry"]
        self.record_changes(entry)
        reads = [it for each in self.executed.values() for it in self.reads_of(each)]
        for scope, name in reads:
            self.record_read(entry.bit, scope, name)
        if not self.is_standard(entry.module):
            # An extension can import a module that is already loaded without a call that we see.
            held = getattr(entry.module, "__dict__", {}).values()
            is_extension = str(getattr(entry.module, "__file__", "")).endswith(".so")
            entry.names += [it.__name__ for it in held if is_extension and type(it) is type(sys)]
        self.stack.pop()
        if self.after_loading:
            self.after_loading(entry, reads)
        self.executed = self.stack[-1][1] if self.stack else {}

    def record_read(self, bit: int, scope: dict[str, Any], name: str) -> None:
        if scope is sys.modules:
            if name not in sys.modules and name not in sys.stdlib_module_names:
                self.preloaded.absent[name] = self.preloaded.absent.get(name, 0) | bit
        elif scope is vars(sys) and name in ("argv", "orig_argv", "path"):
            self.conditions.add_probe(bit, self.read_list, name)
        elif scope is vars(sys) and name.endswith(".encoding"):
            self.conditions.add_probe(bit, read_encoding, name.partition(".")[0])
        else:
            self.conditions.add_attribute(bit, scope, name)

    def reads_of(self, executed: Executed) -> Reads:
        code = executed.code
        if executed.is_machinery:
            return []
        if id(code) in self.reads_of_functions:
            return self.reads_of_functions[id(code)][1]
        opnames = self.preloaded.module("opcode").opname
        reads = list(self.find_reads(code, executed.scope, executed.lines, opnames))
        if executed.lines is None:
            self.reads_of_functions[id(code)] = code, reads
        return reads

    def read_list(self, name: str) -> list[object]:
        return [
            it for it in getattr(sys, name) if name != "path" or it != self.preloaded.script_dir
        ]

    def record_changes(self, entry: Entry) -> None:
        """Records changes to warning filters, finders and the environment as replayable actions."""
        if warnings.filters != self.filters:
            kept = [at for at, it in enumerate(warnings.filters) if it in self.filters]
            first = kept[0] if kept else len(warnings.filters)
            added = [(it, False) for it in warnings.filters[:first][::-1]]
            added += [(it, True) for it in warnings.filters[first:] if it not in self.filters]
            entry.changes += [bind(add_filter, it, at_end) for it, at_end in added]
            self.filters = warnings.filters[:]
        if sys.meta_path != self.finders:
            if sys.meta_path[: len(self.finders)] != self.finders:
                self.preloaded.unusable |= entry.bit
            for finder in sys.meta_path[len(self.finders) :]:
                entry.changes.append(bind(add_finder, finder))
                self.preloaded.added_finders.append(finder)
            self.finders = sys.meta_path[:]
        if (environ := self.conditions.environ) != self.environment:
            for name in {name for name, _ in environ.items() ^ self.environment.items()}:
                entry.changes.append(bind(self.set_variable, name, environ.get(name)))
            self.environment = dict(environ)

    def set_variable(self, name: bytes, value: bytes | None) -> None:
        self.preloaded.has_job_changes |= self.preloaded.has_started
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value

    def mark_unrepeatable(self) -> None:
        self.unrepeatable |= self.bit

    def on_call(self, frame: FrameType, event: str, _: object) -> Any:
        executed = self.executed.get(id(frame.f_code))
        if not executed:
            handler = self.handlers.get((frame.f_globals.get("__name__"), frame.f_code.co_qualname))
            if frame.f_code.co_qualname == "__getattr__" and frame.f_code.co_argcount == 1:
                handler = self.on_computed_attribute
            executed = self.executed[id(frame.f_code)] = Executed(frame, handler)
        if executed.handler and (self.stack or executed.handler == self.on_enter):
            executed.handler(frame)
        return None if executed.lines is None else executed.on_line

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in WATCHED:
            if self.stack and frame.f_globals.get("__name__") != "oncevm":
                self.on_c_call(frame, function.__name__, function)

    def on_c_call(self, frame: FrameType, name: str, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        module = owner.__name__ if isinstance(owner, type(sys)) else ""
        if name in UNREPEATABLE.get(module, "").split():
            if not describes_machine(frame):
                self.mark_unrepeatable()
        elif name in DATE_METHODS and hasattr(owner, "fromordinal"):
            self.mark_unrepeatable()
        elif name in DRAWS and id(owner) in self.generators:
            self.mark_unrepeatable()
        elif name in READS and (owner is sys.stdin or owner is getattr(sys.stdin, "buffer", sys)):
            self.mark_unrepeatable()
        elif module == "_locale":
            # The parsers of dates look at the locale again whenever they are used.
            if not self.stack[-1][0].name.endswith("strptime"):
                self.conditions.add_probe(self.bit, function, owner and owner.LC_ALL)
        elif name in PROBED and module in ("posix", "sys"):
            # `inspect` only bounds a loop by the recursion limit.
            if frame.f_code.co_name != "unwrap":
                self.conditions.add_probe(self.bit, call, function)
        elif module == "_warnings":
            # Whether it is shown depends on the filters, and on who imports the module.
            if frame.f_code.co_name == "<module>" and "DeprecationWarning" in frame.f_code.co_names:
                self.mark_unrepeatable()
            self.conditions.add_probe(self.bit, self.find_strict_filters)

    def find_strict_filters(self, _: None) -> object:
        filters = getattr(sys.modules.get("warnings"), "filters", warnings.filters)
        return [it for it in filters if it[0] != "ignore" and it[2].__module__ == "builtins"]

    def on_import(self, frame: FrameType) -> None:
        self.stack[-1][0].names.append(frame.f_locals["name"])

    def on_search(self, frame: FrameType) -> None:
        # Imports are recorded elsewhere. This handles `importlib.util.find_spec`.
        name, caller = frame.f_locals["name"], frame.f_back
        if caller and caller.f_code.co_name == "find_spec" and "." not in name:
            self.preloaded.missing[name] = self.preloaded.missing.get(name, 0) | self.bit

    def on_computed_attribute(self, frame: FrameType) -> None:
        if isinstance(name := frame.f_locals[frame.f_code.co_varnames[0]], str):
            self.computed.add((id(frame.f_globals), name))

    def on_variable(self, frame: FrameType) -> None:
        if isinstance(key := frame.f_locals["key"], str | bytes) and not describes_machine(frame):
            self.conditions.add_variable(self.bit, os.fsencode(key))

    def on_all_variables(self, _: FrameType) -> None:
        self.conditions.readers_of_all_variables |= self.bit

    def on_seed(self, frame: FrameType) -> None:
        generator, entry = frame.f_locals["self"], self.stack[-1][0]
        creator = self.generators.pop(id(generator), (None, entry))[1]
        if creator is not entry:
            self.mark_unrepeatable()
        if frame.f_locals["a"] is None or creator is not entry:
            self.generators[id(generator)] = generator, creator

    def on_log(self, frame: FrameType) -> None:
        names = frame.f_locals
        self.conditions.add_probe(self.bit, names["self"].isEnabledFor, names["level"])

    def on_log_level(self, frame: FrameType) -> None:
        names = frame.f_locals
        self.stack[-1][0].hooks.append(bind(names["self"].setLevel, names["level"]))

    def on_log_handler(self, frame: FrameType) -> None:
        if type(frame.f_locals["hdlr"]).__name__ != "NullHandler":
            self.mark_unrepeatable()

    def on_file(self, _: object, /, *arguments: Any, **keywords: Any) -> None:
        path = self.changeable(arguments[0] if arguments else keywords.get("file"))
        if path:
            self.conditions.add_file(self.bit, path)

    def on_directory(self, _: object, /, path: object = ".") -> None:
        if changeable := self.changeable(path or "."):
            caller = sys._getframe(2).f_globals.get("__name__")
            wants_metadata = caller in ("importlib.metadata", "importlib_metadata")
            self.conditions.add_directory(self.bit, changeable, "-info" if wants_metadata else "")

    def changeable(self, path: object) -> str | None:
        """Returns the path if a program could change what is there."""
        if not self.stack or not isinstance(path, str | bytes | os.PathLike):
            return None
        text = os.fsdecode(path)
        if text.startswith(RANDOM_FILES) or text in (
            "main.py",
            f"{self.preloaded.script_dir}/main.py",
        ):
            self.mark_unrepeatable()
        return None if f"{text}/".startswith(self.read_only_paths) else text

    def on_date(self, real: Any, /, *arguments: Any) -> None:
        if len([it for it in arguments if it is not None]) < DATE_FUNCTIONS[real.__name__]:
            self.mark_unrepeatable()

    def on_exit_hook(self, real: Any, hook: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # `weakref.finalize` registers once, for all its callers.
        if not self.stack or getattr(hook, "__module__", None) == "weakref":
            return None
        self.stack[-1][0].hooks.append(lambda: real(hook, *arguments, **keywords))
        return hook


def bind(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
    return lambda: function(*arguments)


def call(function: Callable[[], object]) -> object:
    return function()


def describes_machine(frame: FrameType | None) -> bool:
    """Whether the frame runs `uname` or `ldconfig`, whose output is the same for every job."""
    while frame and frame.f_code.co_name != "<module>":
        if frame.f_globals.get("__name__") in ("platform", "ctypes.util"):
            return True
        frame = frame.f_back
    return False


def read_encoding(stream: str) -> object:
    return str(getattr(getattr(sys, stream), "encoding", None)).lower()


def add_filter(item: object, at_end: bool) -> None:
    filters = getattr(sys.modules.get("warnings"), "filters", warnings.filters)
    others = [it for it in filters if it != item]
    filters[:] = [*others, item] if at_end else [item, *others]
    if sys.version_info < (3, 14):
        warnings._filters_mutated()
    else:
        warnings._acquire_lock()
        warnings._filters_mutated_lock_held()
        warnings._release_lock()


def add_finder(finder: Any) -> None:
    if finder not in sys.meta_path:
        sys.meta_path.append(finder)
