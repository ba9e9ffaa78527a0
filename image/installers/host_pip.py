"""host_pip.py WORK PYTHON-VERSION SOURCE-DIR PIP-ARGUMENT...

Runs the host's pip for a guest. pip's own options cannot make it consider source distributions
without building them, nor judge markers by another Python than the one that runs it.
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from typing import Any

STARTS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"}


def confine(work: str) -> None:
    """Lets pip start no program but the one for passwords, and write no file outside `work`."""

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event in STARTS and os.path.basename(os.fsdecode(arguments[0])) != "keyring":
            raise PermissionError("pip may start no program on the host")
        if event == "open" and not isinstance(arguments[0], int):
            # Only a log is appended to.
            writes = arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_APPEND
            path = os.path.realpath(os.fsdecode(arguments[0])) if writes else os.devnull
            if path != os.devnull and not path.startswith(work + os.sep):
                raise PermissionError("a package has a file outside its own directory")

    sys.dont_write_bytecode = True
    sys.addaudithook(check)


def judge_markers_for(version: str) -> None:
    markers: Any = importlib.import_module("pip._vendor.packaging.markers")
    guest = {
        **markers.default_environment(),
        "implementation_name": "cpython",
        "implementation_version": version,
        "platform_python_implementation": "CPython",
        "python_full_version": version,
        "python_version": version.rpartition(".")[0],
    }
    markers.default_environment = guest.copy


def judge_requires_python_for(version: str) -> None:
    """Older releases of pip compare a package's `Requires-Python` with the host's Python."""
    kind = importlib.import_module("pip._internal.commands.install").InstallCommand
    make = kind.make_resolver
    guest = {"py_version_info": tuple(map(int, version.split(".")))}
    kind.make_resolver = staticmethod(lambda **keywords: make(**{**keywords, **guest}))


def refuse_urls() -> None:
    kind = importlib.import_module("pip._internal.req.req_install").InstallRequirement
    construct = kind.__init__

    def checked(self: Any, *arguments: Any, **keywords: Any) -> None:
        construct(self, *arguments, **keywords)
        if self.req is not None and self.req.url:
            sys.exit(f"ERROR: a package depends on {self.req.name} by a path or URL")

    kind.__init__ = checked


def stop_before_building(directory: str) -> None:
    """Ends pip at the first source distribution that it wants, once that is verified and unpacked.

    It becomes `source` in the directory, and `origin` there has the project and file names.
    """

    def take(self: Any, *_: Any, **__: Any) -> None:
        os.rename(self.req.unpacked_source_directory, os.path.join(directory, "source"))
        with open(os.path.join(directory, "origin"), "w", encoding="utf-8") as origin:
            origin.write(f"{self.req.name} {self.req.link.filename}")
        os._exit(0)

    # pip would refuse sources for another platform, as it would build them for this one.
    options: Any = importlib.import_module("pip._internal.cli.cmdoptions")
    options.check_dist_restriction = lambda *_, **__: None
    kind = importlib.import_module("pip._internal.distributions.sdist").SourceDistribution
    kind.prepare_distribution_metadata = take


def main() -> None:
    work, version, source_directory = sys.argv[1:4]
    del sys.argv[1:4]
    confine(work)
    # pip's modules can only be loaded in the order that its commands load them.
    importlib.import_module("pip._internal.commands.install")
    judge_markers_for(version)
    judge_requires_python_for(version)
    refuse_urls()
    stop_before_building(source_directory)
    # It goes into scripts and their hashes, which must not depend on the host.
    sys.executable = "/python"
    runpy.run_module("pip", run_name="__main__")


main()
