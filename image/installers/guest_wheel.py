"""guest_wheel.py BACKEND [BACKEND-DIR...]: builds the wheel of a source distribution.

If the backend asks for tools that are not among those `given`, it lists them in `needs` instead.
"""

import functools
import importlib
import multiprocessing
import os
import pathlib
import shutil
import site
import sys
from collections.abc import Callable
from typing import Any

SOURCE, TOOLS, BUILT = "/opt/packages/source", "/opt/packages/tools", "/opt/packages/built"
GIVEN, NEEDS = pathlib.Path("/opt/packages/given"), pathlib.Path(BUILT, "needs")


def list_needs(backend: Any) -> None:
    needs = set(getattr(backend, "get_requires_for_build_wheel", list)())
    if needs := needs - set(GIVEN.read_text().splitlines()):
        NEEDS.write_text("\n".join(sorted(needs)))


def build(backend: Any) -> None:
    if not NEEDS.exists():
        backend.build_wheel(BUILT)


def call(step: Callable[[Any], None]) -> None:
    module, _, attributes = sys.argv[1].partition(":")
    try:
        names = filter(None, attributes.split("."))
        step(functools.reduce(getattr, names, importlib.import_module(module)))
    except (Exception, SystemExit) as error:
        hint = "" if shutil.which("cc") else "\nThe image has no C compiler, should it need one."
        sys.exit(f"{type(error).__name__}: {error}{hint}")


os.chdir(SOURCE)
os.mkdir(BUILT)
os.environ.update(
    PYTHONPATH=TOOLS,
    PYTHONDONTWRITEBYTECODE="1",
    PATH=f"{TOOLS}/bin:{os.environ['PATH']}",
    SOURCE_DATE_EPOCH="1704067200",
)
sys.dont_write_bytecode = True
# This takes the place of the working directory.
sys.path[:1] = [*map(os.path.abspath, sys.argv[2:]), TOOLS]
site.addsitedir(TOOLS)
# pip began the tools' scripts with this path.
os.symlink(sys.executable, "/python")
# A backend may count on a new process for each hook.
asking = multiprocessing.get_context("fork").Process(target=call, args=[list_needs])
asking.start()
asking.join()
if asking.exitcode != 0:
    sys.exit(1)
call(build)
