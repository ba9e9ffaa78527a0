"""The packages of a volume or an image, imported before the snapshot."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

LONGEST_IMPORT_SECONDS = 600


class Packages:
    """They stay in sys.modules, since an extension cannot be loaded twice.

    A job for which their import might have gone otherwise gets a new interpreter.
    """

    def __init__(self, names: list[str], json: Any, random: Any) -> None:
        self.json, self.random = json, random
        self.workspace = os.getcwd()
        self.environment = dict(os.environ)
        # What the imports looked at: variables, and names in the workspace.
        self.variables: set[str] = set()
        self.files: set[str] = set()
        self.generators: list[Callable[[int], object]] = []
        # The memory that holds the state of others.
        self.states: list[memoryview] = []
        self.expand = __import__("_sha3").shake_128
        known = set(sys.modules)
        for name in names:
            if self.passes_trial(name):
                self.load(name)
        for name in sys.modules.keys() - known:
            self.files.update((name, f"{name}.py"))
        self.files.discard("main.py")
        self.loaded = [name for name in names if name in sys.modules]
        self.changed_variables = dict(os.environ.items() - self.environment.items())
        self.find_numpy_generators()

    def passes_trial(self, name: str) -> bool:
        """Imports it in a child first, since an import can crash, hang or not be undone."""
        with open(os.memfd_create("findings"), "w+") as findings:
            if (child := os.fork()) == 0:
                try:
                    self.json.dump(self.observe(name), findings)
                    findings.flush()
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
            findings.seek(0)
            try:
                variables, files = self.json.load(findings)
            except (TypeError, ValueError):
                return False
        self.variables.update(variables)
        self.files.update(files)
        return True

    def observe(self, name: str) -> tuple[list[str], list[str]] | None:
        """Returns what an import looks at, or None if a program could tell that it came early."""
        variables: list[str] = []
        paths: list[object] = []

        def spy(owner: Any, method: str, index: int, seen: list[Any]) -> None:
            def call(*arguments: Any, **keywords: Any) -> Any:
                seen.extend(arguments[index : index + 1])
                return real(*arguments, **keywords)

            real = getattr(owner, method)
            setattr(owner, method, call)

        def state() -> object:
            holders_of_main = sys.getrefcount(sys.modules["__main__"])
            threads = len(sys._current_frames())
            return sys.stdin, sys.stdout, sys.stderr, os.getcwd(), holders_of_main, threads

        output = redirect_streams()
        # python-data's own can take longer on a busy software KVM. The host bounds the wait.
        if name != "_oncevm_data":
            sys.modules["_signal"].alarm(LONGEST_IMPORT_SECONDS)
        # Copying the environment reads every variable that is set, which shows no interest.
        type(os.environ).copy = lambda _: dict(self.environment)  # type: ignore[assignment]
        spy(type(os.environ), "__getitem__", 1, variables)
        spy(os, "stat", 0, paths)
        sys.addaudithook(lambda event, it: paths.append(it[0]) if event == "open" else None)
        before = state()
        __import__(name)
        sys.stdout.flush()
        if state() != before or os.fstat(output).st_size or is_memory_scarce():
            return None
        full = [
            os.path.abspath(os.fsdecode(it)) for it in paths if isinstance(it, str | os.PathLike)
        ]
        names = [it.split("/")[2] for it in full if it.startswith(f"{self.workspace}/")]
        # Those that were read from `os.environb` are bytes.
        return [os.fsdecode(it) for it in variables], names

    def load(self, name: str) -> None:
        """Imports it, and notes the generators that it seeds from the system."""
        kind, streams = self.random.Random, [os.dup(fd) for fd in range(3)]
        real_seed = kind.seed

        def seed(generator: Any, a: Any = None, version: int = 2) -> None:
            real_seed(generator, a, version)
            unseeded[id(generator)] = generator if a is None else None

        unseeded: dict[int, Any] = {}
        os.close(redirect_streams())
        kind.seed = seed
        try:
            __import__(name)
        except BaseException:
            # The program's own import will report it.
            pass
        kind.seed = real_seed
        for fd, stream in enumerate(streams):
            os.dup2(stream, fd)
            os.close(stream)
        self.generators += [it.seed for it in unseeded.values() if it is not None]

    def find_numpy_generators(self) -> None:
        if numpy_random := sys.modules.get("numpy.random"):
            kinds = set(numpy_random.BitGenerator.__subclasses__())
            for it in __import__("gc").get_objects():
                # The system gives 128 bits, and a seed that a person chose is far shorter.
                entropy = type(it) in kinds and getattr(it._seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy >> 64:
                    if type(it) is numpy_random.MT19937:
                        self.expose_state(it, numpy_random.SeedSequence)
                    else:
                        self.generators.append(it.__init__)

    def expose_state(self, generator: Any, seed_sequence: Any) -> None:
        """For the generator that numpy always has. Seeding it would take a third of a short run."""
        entropy = seed_sequence().pool
        generator.__init__(seed_sequence(entropy))
        key = (__import__("ctypes").c_uint32 * 624).from_address(generator.ctypes.state_address)
        key.owner = generator
        parts = key, entropy, generator._seed_seq.pool
        self.states += [memoryview(part).cast("B") for part in parts]

    def suit(self, job: dict[str, Any], code: bytes) -> bool:
        env = job["env"]
        if env and any(env.get(it) != self.environment.get(it) for it in self.variables):
            return False
        if job["has_files"] and not self.files.isdisjoint(os.listdir(self.workspace)):
            return False
        # A program may set a variable, or extend the search path, before its imports.
        source = code.decode(errors="replace").replace("'", '"')
        if "sys.path.insert" in source:
            return False
        return "environ" not in source or not any(f'"{it}"' in source for it in self.variables)

    def restore_variables(self) -> None:
        for name, value in self.changed_variables.items():
            os.environ.setdefault(name, value)

    def reseed(self, seed: str) -> None:
        for index, reseed in enumerate(self.generators):
            reseed(int.from_bytes(self.expand(f"{seed} seed {index}".encode()).digest(32)))
        for index, state in enumerate(self.states):
            state[:] = self.expand(f"{seed} state {index}".encode()).digest(len(state))

    def rehearse(self, seed: str) -> None:
        self.reseed(seed)
        for name in self.loaded:
            __import__(name)


def redirect_streams() -> int:
    """Gives standard input nothing to read, and returns the file that takes the output."""
    nothing, output = os.open(os.devnull, os.O_RDONLY), os.memfd_create("output")
    for fd, target in enumerate((nothing, output, output)):
        os.dup2(target, fd)
    os.close(nothing)
    return output


def is_memory_scarce() -> bool:
    with open("/proc/meminfo") as lines:
        sizes = {line.split()[0]: int(line.split()[1]) for line in lines}
    return sizes["MemAvailable:"] < sizes["MemTotal:"] // 2
