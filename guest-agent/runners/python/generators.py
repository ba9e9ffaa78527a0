"""Gives each copy of a sandbox its own random numbers, unless the program chose a seed.

The agent sends SIGURG to every thread of a copy before the copy runs on.
"""

from __future__ import annotations

import sys
from posix import urandom

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    from native_random import NativeRandom

    class Imports(Protocol):
        def on_import(self, name: str, callback: Callable[[Any], object]) -> None: ...
        def module(self, name: str) -> Any: ...
        def patch(self, owner: object, name: str, value: object) -> None: ...


signal: Any = sys.modules["_signal"]
weakref: Any = sys.modules["_weakref"]
WORD = 8
# A `_random.Random` has its state after the object's header and an index.
STATE_OFFSET = 2 * WORD + 4
RANDOM_BYTES = STATE_OFFSET + 624 * 4 + 4
NUMPY_GLOBAL = 0
# The `cryptography` wheels bundle their own OpenSSL.
CRYPTOGRAPHY = "cryptography.hazmat.bindings._rust"


class SystemEntropy(int):
    """A seed that numpy took from the system, unlike one of the same size that a program chose."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class Generators:
    def __init__(self, imports: Imports, native_class: Callable[[Any], NativeRandom]) -> None:
        self.imports, self.native_class = imports, native_class
        self.native_random: NativeRandom | None = None
        # A weak reference to each `random.Random` that the system seeded, keyed by its id.
        self.unseeded: dict[int, Any] = {}
        self.numpy: Any = None

    def start(self, early: list[Any]) -> None:
        """`early` has the unseeded generators that were made before the snapshot."""
        self.early = early
        signal.signal(signal.SIGURG, self.renew)
        self.imports.on_import("random", self.watch_random)
        self.imports.on_import("numpy.random", self.watch_numpy)
        self.imports.on_import("_ssl", lambda it: self.native().replace_openssl_generator(it))

    def native(self) -> NativeRandom:
        if not self.native_random:
            ctypes = self.imports.module("_ctypes") or __import__("_ctypes")
            # Another thread may have made one during that import.
            self.native_random = self.native_random or self.native_class(ctypes)
        return self.native_random

    def renew(self, *_: object) -> None:
        for reference in list(self.unseeded.values()):
            if (generator := reference()) is not None:
                self.reseed(generator)
        if self.numpy:
            self.renew_numpy()
        library = getattr(getattr(sys.modules.get(CRYPTOGRAPHY), "_openssl", None), "lib", None)
        if add := getattr(library, "RAND_add", None):
            add(urandom(48), 48, 48)

    def reseed(self, generator: Any) -> None:
        seed = int.from_bytes(urandom(32), "big")
        # Another thread may have seeded it meanwhile.
        if id(generator) in self.unseeded:
            self.base.seed(generator, seed)
            generator.gauss_next = None

    def watch_random(self, random: Any) -> None:
        self.base = base = random.Random.__bases__[-1]
        generators = self

        class Seeding:
            """A base class, so that it also intercepts a `seed` method that was bound earlier."""

            __slots__ = ()

            def seed(self, seed: object = None) -> None:
                (generators.track if seed is None else generators.forget)(self)
                base.seed(self, seed)

            def setstate(self, state: object) -> None:
                generators.forget(self)
                base.setstate(self, state)

        random.Random.__bases__ = Seeding, base
        # The sandbox may have been copied since the runner seeded it.
        self.track(random._inst)
        self.reseed(random._inst)
        for generator in self.early:
            self.track(generator)

    def track(self, generator: Any) -> None:
        key = id(generator)
        if key not in self.unseeded:
            self.unseeded[key] = weakref.ref(generator, lambda _: self.release(key))
            # With another layout, only the handler in Python renews it.
            if self.base.__basicsize__ == RANDOM_BYTES:
                self.native().add(key, key + STATE_OFFSET, key + WORD)

    def forget(self, generator: object) -> None:
        self.release(id(generator))

    def release(self, key: int) -> None:
        if self.unseeded.pop(key, None) and self.native_random:
            self.native_random.remove(key)

    def watch_numpy(self, numpy_random: Any) -> None:
        self.numpy = numpy_random
        mtrand = numpy_random.mtrand
        real_seed, real_set_state = mtrand.seed, mtrand.set_state

        def randbits(count: int) -> int:
            return SystemEntropy.from_bytes(urandom(count // 8), "big")

        def seed(seed: object = None) -> None:
            real_seed(seed)
            if seed is None:
                self.renew_numpy_global()

        def set_state(state: object) -> None:
            # Only seeding marks the generator as explicitly seeded.
            real_set_state(state)
            real_seed(0)
            real_set_state(state)

        self.imports.patch(numpy_random.bit_generator, "randbits", randbits)
        for function in seed, set_state:
            function.__doc__ = getattr(mtrand, function.__name__).__doc__
            function.__module__, function.__qualname__ = "numpy.random", function.__name__
            for owner in numpy_random, mtrand:
                self.imports.patch(owner, function.__name__, function)
        self.renew_numpy_global()

    def renew_numpy_global(self) -> None:
        generator = self.numpy.mtrand._rand._bit_generator
        self.native().remove(NUMPY_GLOBAL)
        generator.__init__()
        if type(generator) is self.numpy.MT19937:
            # Keep it alive while the native handler has its address.
            self.numpy_global = generator
            self.native().add_numpy(NUMPY_GLOBAL, generator)

    def renew_numpy(self) -> None:
        legacy = self.numpy.mtrand._rand
        kinds = {it for it in self.numpy.BitGenerator.__subclasses__() if "numpy" in it.__module__}
        gc = self.imports.module("gc")
        found = [it for it in gc.get_objects() if type(it) in kinds or type(it) is type(legacy)]
        if is_unseeded(legacy._bit_generator):
            self.renew_numpy_global()
        for it in found:
            if type(it) in kinds and it is not legacy._bit_generator and is_unseeded(it):
                it.__init__()
        for it in {legacy, *found}:
            # Normal numbers come in pairs, and it may hold the second.
            if type(it) is type(legacy) and is_unseeded(it._bit_generator):
                if it.get_state(legacy=False)["has_gauss"]:
                    it.standard_normal()


def is_unseeded(generator: Any) -> bool:
    sequence = generator._seed_seq
    if type(getattr(sequence, "entropy", None)) is not SystemEntropy:
        return False
    # The program may have assigned a state. That shows in the part which drawing does not change.
    state = generator.state["state"]
    return "inc" not in state or state["inc"] == type(generator)(sequence).state["state"]["inc"]
