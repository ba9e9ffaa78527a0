"""The native code of the packages that were imported early."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from import_conditions import Conditions
    from preloaded import Entry, PreloadedModules

bootstrap_external: Any = sys.modules["_frozen_importlib_external"]
MFD_CLOEXEC = 1
VARIABLE = rb"\0([A-Z][A-Z0-9]*_[A-Z0-9_]+)(?=\0)"


class Extensions:
    """A file can be initialised only once in a process, so a second import loads a copy of it."""

    def __init__(self, preloaded: PreloadedModules, entries: list[Entry]) -> None:
        self.preloaded = preloaded
        self.entries = {vars(it.module)["__file__"]: it for it in entries}
        self.copies: dict[str, str] = {}
        self.handles: list[object] = []
        self.real_create = bootstrap_external.ExtensionFileLoader.create_module
        self.is_copying = False
        with open("/proc/self/maps") as maps:
            mapped = {line.split(maxsplit=5)[-1].rstrip() for line in maps if ".so" in line}
        # The shared libraries that each package brings. A wheel has them in `PACKAGE.libs`.
        self.libraries: dict[str, list[str]] = {}
        for file, entry in self.entries.items():
            package = entry.name.partition(".")[0]
            root = file.rsplit("/", entry.name.count(".") + 1)[0]
            own = f"{root}/{package}/", f"{root}/{package}.libs/"
            self.libraries[package] = [
                it for it in mapped - self.entries.keys() if it.startswith(own)
            ]

    def find_variables(self, conditions: Conditions) -> None:
        """`getenv` cannot be traced, so any name in a file that links it counts as read."""
        mmap, pattern = self.preloaded.module("mmap"), self.preloaded.module("re").compile(VARIABLE)
        readers = {file: entry.bit for file, entry in self.entries.items()}
        for package, files in self.libraries.items():
            readers |= dict.fromkeys(files, self.preloaded.entries[package].bit)
        for path, bit in readers.items():
            with (
                open(path, "rb", 0) as file,
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
            ):
                if data.find(b"getenv\0") >= 0:
                    for name in set(pattern.findall(data)):
                        # These limit the use of other CPUs.
                        if not name.endswith(b"_NUM_THREADS") or os.cpu_count() != 1:
                            conditions.add_variable(bit, name)

    def start_copying(self) -> None:
        def create_module(loader: Any, spec: Any) -> Any:
            entry = self.entries.get(spec.origin)
            if not entry or entry.bit & self.preloaded.taken:
                return self.real_create(loader, spec)
            if not self.copies:
                self.forget_pybind11_types()
            origin = spec.origin
            fds: list[int] = []
            try:
                spec.origin = self.copy(origin, self.libraries[entry.name.partition(".")[0]], fds)
                module = self.real_create(loader, spec)
            finally:
                spec.origin = origin
                for fd in fds:
                    os.close(fd)
            module.__file__ = origin
            return module

        if not self.is_copying:
            self.is_copying = True
            self.preloaded.patch(
                bootstrap_external.ExtensionFileLoader, "create_module", create_module
            )

    def copy(self, path: str, libraries: list[str], fds: list[int]) -> str:
        """Returns the path of its copy, having loaded copies of the `libraries` that it needs."""
        if path in self.copies:
            return self.copies[path]
        ctypes = self.preloaded.module("ctypes")
        # conda's builds have no `os.memfd_create`.
        if (fd := ctypes.CDLL(None).memfd_create(b"extension", MFD_CLOEXEC)) < 0:
            raise ImportError(f"cannot make a copy of {path}")
        fds.append(fd)
        # The dynamic linker identifies a file by its path, and descriptor numbers are reused.
        self.copies[path] = f"/proc/self/fd/{'/' * len(self.copies)}{fd}"
        with open(path, "rb") as file:
            data = file.read()
        for library in libraries:
            # It also matches libraries by name, so the copies get a different name of equal length.
            name = os.fsencode(os.path.basename(library)).partition(b".so")[0] + b".so"
            if b"\0" + name in data:
                data = data.replace(b"\0" + name, b"\0~" + name[1:])
                if library not in self.copies:
                    self.handles.append(
                        ctypes.CDLL(self.copy(library, libraries, fds), os.RTLD_LAZY)
                    )
        with open(fd, "wb", closefd=False) as file:
            file.write(data)
        return self.copies[path]

    def forget_pybind11_types(self) -> None:
        """pybind11 refuses to register a type twice, so the copies need an empty registry."""
        ctypes = self.preloaded.module("ctypes")
        api, pointer = ctypes.PyDLL(None), ctypes.c_void_p
        api.PyInterpreterState_Get.restype = api.PyInterpreterState_GetDict.restype = pointer
        state = api.PyInterpreterState_GetDict(pointer(api.PyInterpreterState_Get()))
        for scope in ctypes.cast(state, ctypes.py_object).value, vars(sys.modules["builtins"]):
            for name in [
                it for it in scope if str(it).startswith(("__pybind11_", "__nb_internals"))
            ]:
                self.handles.append(scope.pop(name))
