"""Tries an import in a child process, since it may crash, hang or have irreversible effects."""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from early_imports import Packages
    from import_recorder import Reads
    from preloaded import Entry

    # For each module, the fingerprints of its globals.
    Usable = dict[str, dict[str, int]]

IMPORT_TIMEOUT_SECONDS = 600
WRITING = os.O_WRONLY | os.O_RDWR
CHANGES_TO_FILES = {"os.mkdir", "os.remove", "os.rmdir", "os.chmod", "os.truncate", "os.utime"}
CHANGES_TO_TARGETS = {"os.rename", "os.link", "os.symlink"}


class Trial:
    def __init__(self, packages: Packages) -> None:
        self.packages, self.preloaded, self.recorder = (
            packages,
            packages.preloaded,
            packages.recorder,
        )
        self.conditions = packages.recorder.conditions
        self.json = self.preloaded.module("json")
        # For each module's namespace, its names with their values and what those hold.
        self.before: dict[int, dict[str, tuple[object, Any]]] = {}
        self.loaded: list[str] = []
        self.has_filled_cache = self.is_native = False
        self.fingerprints = packages.helper("import_values")["fingerprints"]

    def load(self, name: str) -> None:
        """Preloads those of the modules that `name` imports that passed the trial."""
        usable = self.find_usable(name)
        self.packages.load_quietly([*usable][::-1])
        for each, before in usable.items():
            now = self.fingerprints(self.preloaded.module(each))
            has_changed = any(now.get(key, value) != value for key, value in before.items())
            if has_changed and each not in self.packages.renewals:
                self.preloaded.unusable |= self.preloaded.entries[each].bit

    def find_usable(self, name: str) -> Usable:
        # Garbage from an earlier import may hold `__main__`, whose references the trial counts.
        self.preloaded.module("gc").collect()
        usable, has_filled_cache = self.run(name)
        # The second import finds the cache, as a program's would.
        return self.run(name)[0] if has_filled_cache and name not in usable else usable

    def run(self, name: str) -> tuple[Usable, bool]:
        with open(self.packages.open_memory_file(), "w+") as findings:
            if (child := os.fork()) == 0:
                try:
                    self.json.dump([self.observe(name), self.has_filled_cache], findings)
                    findings.flush()
                    if self.is_native:
                        self.finalize()
                finally:
                    os._exit(0)
            if os.waitpid(child, 0)[1] != 0:
                return {}, False
            findings.seek(0)
            try:
                usable, has_filled_cache = self.json.load(findings)
            except ValueError:
                return {}, False
        return usable, has_filled_cache

    def finalize(self) -> None:
        """Exits as a job does, where preloaded modules are never torn down.

        Native code that relies on their teardown, as DuckDB's does, crashes here instead.
        """
        self.preloaded.module("atexit")._clear()
        self.preloaded.module("gc").freeze()
        self.preloaded.module("ctypes").PyDLL(None).Py_Exit(0)

    def observe(self, name: str) -> Usable:
        output = self.packages.redirect_streams()
        self.preloaded.module("_signal").alarm(IMPORT_TIMEOUT_SECONDS)
        self.recorder.after_starting = lambda: self.remember("")
        self.recorder.after_loading = self.check_module
        sys.addaudithook(self.on_audit)
        before = self.state()
        self.packages.import_recorded([name])
        sys.stdout.flush()
        # Its copy of sys.modules holds `__main__`.
        self.before.clear()
        if self.state() != before or os.fstat(output).st_size or is_memory_scarce():
            return {}
        self.is_native = any(is_native(*it) for it in list(sys.modules.items()))
        if self.is_native:
            # Wait for the next second, so that even a coarse clock differs in the real import.
            time.sleep(1 - time.time() % 1)
        self.packages.hide()
        usable = [
            it for it in self.loaded if not self.preloaded.closure(it) & self.preloaded.unusable
        ]
        own = {it for it in usable if it.partition(".")[0] not in sys.stdlib_module_names}
        return {
            it: self.fingerprints(self.preloaded.module(it)) if it in own else {} for it in usable
        }

    def state(self) -> object:
        module = self.preloaded.module
        socket, gc = sys.modules.get("_socket"), module("gc")
        os.umask(mask := os.umask(0))
        visible = [it for it in self.preloaded.entries.values() if it.bit & self.preloaded.visible]
        return (
            (sys.stdin, sys.stdout, sys.stderr, os.getcwd(), mask, len(sys._current_frames())),
            (sys.getrefcount(sys.modules["__main__"]), sys.getrecursionlimit()),
            (socket and socket.getdefaulttimeout(), gc.isenabled(), gc.get_threshold()),
            [module("_signal").getsignal(it) for it in range(1, 32)],
            [it.name for it in visible if sys.modules.get(it.name) is not it.module],
            module("_locale").setlocale(module("_locale").LC_ALL),
        )

    def on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Ends the trial before it writes, since the files of a child would be in the snapshot."""
        if event in CHANGES_TO_TARGETS:
            path = arguments[1]
        elif event in CHANGES_TO_FILES or (event == "open" and arguments[2] & WRITING):
            path = arguments[0]
        else:
            return
        if not (path := self.recorder.changeable(path)):
            return
        home = os.path.expanduser("~")
        if event == "os.mkdir" and (os.path.isdir(path) or path.startswith(f"{home}/.config")):
            return
        if not path.startswith(f"{home}/.cache"):
            os._exit(0)
        self.has_filled_cache = True

    def check_module(self, entry: Entry, reads: Reads) -> None:
        """Rules out a module that has changed another package, or the standard library."""
        if entry.module:
            self.loaded.append(entry.name)
        package = entry.name.partition(".")[0]
        loading = {it.name.partition(".")[0] for it in self.preloaded.loading[:-1]}
        if package not in sys.stdlib_module_names:
            ours = {package, *loading}
            if self.packages.has_used_numpy_random() and "numpy" not in ours:
                self.preloaded.unusable |= entry.bit
            for scope, name in {(id(scope), name): (scope, name) for scope, name in reads}.values():
                owner = str(scope.get("__name__")).partition(".")[0]
                if owner not in ours and self.has_changed(scope, name):
                    self.preloaded.unusable |= entry.bit
        if package not in loading:
            self.remember(package)

    def has_changed(self, scope: dict[str, Any], name: str) -> bool:
        known = self.before.get(id(scope))
        is_standard = str(scope.get("__name__")).partition(".")[0] in sys.stdlib_module_names
        if scope is vars(sys) and name in ("argv", "path"):
            return self.recorder.read_list(name) != self.lists[name]
        if known is None or not self.conditions.is_checked(scope, name, is_standard):
            return False
        if name not in known:
            # A module may keep what it computed when it was first asked, as `typing` does.
            is_own = (id(scope), name) in self.recorder.computed
            return name in scope and not is_own and not isinstance(scope[name], type(sys))
        return name not in scope or not self.conditions.is_same(scope[name], *known[name])

    def remember(self, package: str) -> None:
        """Records the state of the package's modules, or of all modules if `package` is empty."""
        if not package:
            self.lists = {it: self.recorder.read_list(it) for it in ("argv", "path")}
        for entry in self.preloaded.entries.values():
            if isinstance(entry.module, type(sys)) and package in ("", entry.name.split(".")[0]):
                scope, content = vars(entry.module), self.conditions.content
                self.before[id(scope)] = {name: (it, content(it)) for name, it in scope.items()}


def is_native(name: str, module: object) -> bool:
    """Whether the module lets a package run native code from outside the standard library."""
    if name.partition(".")[0] in sys.stdlib_module_names:
        return name == "_ctypes"
    return str(getattr(module, "__dict__", {}).get("__file__")).endswith(".so")


def is_memory_scarce() -> bool:
    with open("/proc/meminfo") as lines:
        sizes = {line.split()[0]: int(line.split()[1]) for line in lines}
    return sizes["MemAvailable:"] < sizes["MemTotal:"] // 2
