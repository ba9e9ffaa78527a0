"""Finishes the root of a Python image. Where files belong depends on the version and its origin."""

import compileall
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
import warnings
import zipfile
from pathlib import Path
from py_compile import PycInvalidationMode

SETUP = Path(__file__).parent
STANDARD = Path(sysconfig.get_path("stdlib"))
PACKAGES = Path(sysconfig.get_path("purelib"))
DEBIAN_PACKAGES = Path("/usr/lib/python3/dist-packages")
SOURCES = [STANDARD, DEBIAN_PACKAGES, Path("/usr/share/python3"), Path("/usr/local/lib")]
TESTS = re.compile("/tests/(.*/)?test_")
# Fixed, since a file's bytecode can depend on what its process compiled before.
WORKERS = 4


def install_pip() -> None:
    if not (PACKAGES / "pip").exists():
        [wheel] = Path("/usr/share/python-wheels").glob("pip-*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(PACKAGES)
    shutil.copyfile("/usr/local/bin/pip", PACKAGES / "pip/__main__.py")
    # This pip prints a better hint than the one in /etc/pip.conf.
    Path(sys.prefix, "pip.conf").write_text("[global]\nfind-links =\n")
    # pip then installs into the user's home.
    (STANDARD / "EXTERNALLY-MANAGED").unlink(missing_ok=True)


def drop_missing_requirement() -> None:
    """Otherwise `pip install ipython` would look for jedi, which the recipe may leave out."""
    if importlib.util.find_spec("jedi"):
        return
    for name in "METADATA", "requires.txt":
        for path in DEBIAN_PACKAGES.glob(f"ipython-*-info/{name}"):
            path.write_bytes(re.sub(rb"(?m)^(Requires-Dist: )?jedi\b.*\n", b"", path.read_bytes()))


def compile_sources() -> None:
    warnings.simplefilter("ignore")
    sources = sorted(str(path) for root in SOURCES for path in root.rglob("*.py"))
    # The sources are read-only, so an import need not compare them with their bytecode.
    mode = PycInvalidationMode.UNCHECKED_HASH
    for worker in range(WORKERS):
        if not os.fork():
            for path in sources[worker::WORKERS]:
                # A package may hold templates, so a file that fails is skipped.
                compileall.compile_file(path, force=True, rx=TESTS, quiet=2, invalidation_mode=mode)
            os._exit(0)
    if any(os.wait()[1] for _ in range(WORKERS)):
        sys.exit("compiling the sources failed")


if __name__ == "__main__":
    PACKAGES.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(SETUP / "oncevm.py", PACKAGES / "oncevm.py")
    shutil.copyfile(SETUP / "sitecustomize.py", STANDARD / "sitecustomize.py")
    shutil.rmtree(SETUP)
    install_pip()
    drop_missing_requirement()
    compile_sources()
