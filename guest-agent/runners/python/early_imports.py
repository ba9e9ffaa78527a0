"""The packages of a volume or an image, imported before the snapshot."""

from __future__ import annotations

import os
import sys
import time
from posix import urandom

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from import_recorder import Recorder
    from preloaded import Entry, PreloadedModules

bootstrap: Any = sys.modules["_frozen_importlib"]
warnings: Any = sys.modules["_warnings"]

# The python-data image's own module. It is known to be safe, and a trial import would double a
# build that takes minutes.
TRUSTED = "_oncevm_data"
COMMON_IMPORTS = ["numpy", "pandas", "matplotlib", "matplotlib.pyplot"]


class InstalledPackages:
    """Finds what pip has installed in place of a preloaded module, or of one that was missing."""

    def __init__(self, preloaded: PreloadedModules) -> None:
        self.preloaded = preloaded
        self.mtime: int | None = None
        self.names: set[str] = set()

    def __call__(self, directory: str) -> set[str]:
        if (mtime := mtime_of(directory)) != self.mtime:
            known = self.preloaded.found.keys() | self.preloaded.missing.keys()
            self.names, self.mtime = known & {*self.preloaded.list_modules(directory)}, mtime
        return self.names


class Packages:
    """Preloads packages. A program gets one only if its own import would give the same result."""

    def __init__(
        self,
        recorder: Recorder,
        helper: Callable[[str], dict[str, Any]],
        open_memory_file: Callable[[], int],
    ) -> None:
        self.open_memory_file = open_memory_file
        self.recorder, self.preloaded, self.helper = recorder, recorder.preloaded, helper
        self.preloaded.load(["_sha3", "_locale", "mmap"], recorder)
        self.preloaded.hide()
        self.expand = self.preloaded.module("_sha3").shake_128
        self.filters = warnings.filters[:]
        self.spare_modules: list[Any] = []
        self.numpy_state: object = None
        # For modules that read the clock or random bytes on import, how to refresh those values.
        self.renewals: dict[str, Callable[[Any], Callable[[], object]]] = {
            "dateutil.parser._parser": renew_year,
            "logging": renew_start_time,
            "multiprocessing.process": renew_authentication_key,
            "numpy.random.mtrand": self.renew_numpy_generator,
        }

    def load(self, names: list[str]) -> None:
        trial = self.helper("import_trial")["Trial"](self)
        for name in names:
            if name == TRUSTED:
                self.load_quietly([name])
            elif not self.preloaded.module(name):
                trial.load(name)
        self.names = [it for it in dict.fromkeys(names + COMMON_IMPORTS) if it != TRUSTED]
        if self.preloaded.module(TRUSTED):
            self.forget_backends()
        if matplotlib := self.preloaded.module("matplotlib"):
            self.recorder.conditions.settings.append(matplotlib.rcParams)
        entries = [
            it
            for name, it in self.preloaded.entries.items()
            if it.module
            and not it.bit & self.preloaded.visible
            and name.partition(".")[0] not in sys.stdlib_module_names
        ]
        mask = sum(it.bit for it in entries)
        for directory in sys.path:
            if directory == self.recorder.user_site:
                self.recorder.conditions.add_probe(
                    mask, InstalledPackages(self.preloaded), directory
                )
            elif os.access(directory, os.W_OK):
                self.recorder.conditions.add_probe(mask, mtime_of, directory)
        self.watch_extensions(entries)
        self.add_renewals()

    def load_quietly(self, names: list[str]) -> None:
        streams = [os.dup(fd) for fd in range(3)]
        os.close(self.redirect_streams())
        try:
            self.import_recorded(names)
        except BaseException:
            # The program's own import will report it.
            pass
        self.hide()
        for fd, stream in enumerate(streams):
            os.dup2(stream, fd)
            os.close(stream)

    def redirect_streams(self) -> int:
        """Redirects stdin to /dev/null and the output to a file in memory, which it returns."""
        nothing, output = os.open(os.devnull, os.O_RDONLY), self.open_memory_file()
        for fd, target in enumerate((nothing, output, output)):
            os.dup2(target, fd)
        os.close(nothing)
        return output

    def import_recorded(self, names: list[str]) -> None:
        workspace, real_new = self.preloaded.script_dir, bootstrap._new_module
        sys.path.insert(0, workspace)
        bootstrap._new_module = self.new_module
        try:
            self.preloaded.load(names, self.recorder)
        finally:
            bootstrap._new_module = real_new
            sys.path.remove(workspace)
            sys.path_importer_cache.pop(workspace, None)

    def new_module(self, name: str) -> Any:
        """Allocates modules in batches, so that a job's import writes to fewer pages."""
        kind = type(sys)
        self.spare_modules = self.spare_modules or [kind.__new__(kind) for _ in range(256)]
        module = self.spare_modules.pop()
        module.__init__(name)
        return module

    def hide(self) -> None:
        """Puts the interpreter back as it was before the import."""
        entries = self.preloaded.entries
        renewed = sum(entries[it].bit for it in self.renewals if it in entries)
        self.preloaded.unusable |= self.recorder.unrepeatable & ~renewed
        # `main` is the job's source file, which is still empty.
        self.preloaded.unusable |= entries["main"].bit if "main" in entries else 0
        for entry in entries.values():
            # mypyc keeps the state of all of a package's modules in this one.
            for name in entry.names:
                if name.endswith("__mypyc") and name in entries and name != entry.name:
                    entries[name].imports.append(entry)
        warnings.filters[:] = self.filters
        # The interpreter goes on with the last list of filters that it saw in `warnings`.
        warnings.warn("", PendingDeprecationWarning)
        sys.meta_path[:] = self.preloaded.standard_finders
        conditions = self.recorder.conditions
        for variable, _ in conditions.environ.items() ^ conditions.environment.items():
            self.recorder.set_variable(variable, conditions.environment.get(variable))
        self.preloaded.hide()

    def forget_backends(self) -> None:
        """Resets the plotting backends, so that a program's first plot imports them again."""
        if plotting := self.preloaded.module("pandas.plotting._core"):
            plotting._backends.clear()
        if pyplot := self.preloaded.module("matplotlib.pyplot"):
            pyplot._backend_mod = None

    def watch_extensions(self, entries: list[Entry]) -> None:
        files = {getattr(it.module, "__dict__", {}).get("__file__"): it for it in entries[::-1]}
        native = [it for file, it in files.items() if str(file).endswith(".so")]
        self.needed_by_extensions = self.preloaded.closure(*(it.name for it in native))
        if native:
            extensions = self.helper("extensions")["Extensions"](self.preloaded, native)
            extensions.find_variables(self.recorder.conditions)
            self.preloaded.before_loading_again = extensions.start_copying

    def add_renewals(self) -> None:
        self.warm_up_hooks: list[Callable[[], object]] = []
        for name, make in self.renewals.items():
            if module := self.preloaded.module(name):
                entry = self.preloaded.entries[name]
                try:
                    renew = make(module)
                    renew()
                except (AttributeError, TypeError):
                    # This version of the package stores the value differently.
                    self.preloaded.unusable |= entry.bit & self.recorder.unrepeatable
                    continue
                entry.hooks.append(renew)
                self.warm_up_hooks.append(renew)
        for generator, entry in self.recorder.generators.values():
            # The runner seeds the global one.
            if entry.name != "random":
                entry.hooks.append(renew_generator(generator, self.preloaded.module("_random")))

    def has_used_numpy_random(self) -> bool:
        """Whether numpy's global generator, which is untraced C, changed since the last call."""
        legacy = getattr(self.preloaded.module("numpy.random.mtrand"), "_rand", None)
        state = legacy and legacy.get_state()
        before, self.numpy_state = self.numpy_state, state and (state[1].tobytes(), *state[2:])
        return before is not None and before != self.numpy_state

    def renew_numpy_generator(self, mtrand: Any) -> Callable[[], object]:
        """Writes to the global generator's memory. Seeding it would take a third of a short run."""
        generator = mtrand._rand._bit_generator
        seed_sequence = type(generator._seed_seq)
        entropy = seed_sequence().pool
        generator.__init__(seed_sequence(entropy))
        ctypes = self.preloaded.module("ctypes")
        native = self.helper("native_random")["Native"](self.preloaded.module("_ctypes"))
        address = native.numpy_state_address(generator)
        key = (ctypes.c_uint32 * 624).from_address(address)
        key.owner = generator
        states = [memoryview(it).cast("B") for it in (key, entropy, generator._seed_seq.pool)]

        def renew() -> None:
            seed = urandom(32)
            for index, state in enumerate(states):
                state[:] = self.expand(seed + bytes([index])).digest(len(state))

        return renew

    def are_usable(self) -> bool:
        """False if the job would have to reload extensions. A cold start is then better."""
        mask = self.needed_by_extensions & ~self.preloaded.unusable
        return not mask or self.preloaded.is_valid(mask)

    def warm_up(self) -> None:
        for renew in self.warm_up_hooks:
            renew()
        for needed in self.preloaded.prepared.values():
            dict(sys.modules).update(needed.modules)


def mtime_of(directory: str) -> int:
    return os.stat(directory).st_mtime_ns


def renew_generator(generator: Any, native: Any) -> Callable[[], object]:
    return lambda: native.Random.seed(generator, int.from_bytes(urandom(32)))


def renew_start_time(logging: Any) -> Callable[[], object]:
    clock = time.time_ns if isinstance(logging._startTime, int) else time.time
    return lambda: setattr(logging, "_startTime", clock())


def renew_authentication_key(process: Any) -> Callable[[], object]:
    config = process._current_process._config
    return lambda: config.update(authkey=process.AuthenticationString(urandom(32)))


def renew_year(parser: Any) -> Callable[[], object]:
    info = parser.DEFAULTPARSER.info

    def renew() -> None:
        if info._year != (year := time.localtime().tm_year):
            info._year, info._century = year, year // 100 * 100

    return renew
