"""guest_wheel.py BACKEND [BACKEND-FOLDER...]: builds the wheel of a source distribution."""

import functools
import importlib
import os
import shutil
import site
import sys
from typing import Any

SOURCE, TOOLS, BUILT = "/opt/packages/source", "/opt/packages/tools", "/opt/packages/built"

module, _, attributes = sys.argv[1].partition(":")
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
try:
    names = filter(None, attributes.split("."))
    backend: Any = functools.reduce(getattr, names, importlib.import_module(module))
    backend.build_wheel(BUILT)
except (Exception, SystemExit) as error:
    hint = "" if shutil.which("cc") else "\nThe image has no C compiler, should it need one."
    sys.exit(f"{type(error).__name__}: {error}{hint}")
