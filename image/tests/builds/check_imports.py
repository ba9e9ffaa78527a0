"""Runs in the python-data root, and fails unless every public module of its packages imports."""

import importlib
import importlib.util
import pathlib
import sys
import sysconfig

LIBRARY = pathlib.Path(sysconfig.get_path("purelib"))
NOT_PUBLIC = {"benchmarks", "conftest", "tests"}
# No installation on Linux without a desktop can import these.
UNIMPORTABLE = (
    "IPython.external.qt_",
    "IPython.terminal.pt_inputhooks.",
    "dateutil.tz.win",
    "dateutil.tzwin",
    "matplotlib.backends.backend_macosx",
    "matplotlib.backends.backend_qt",
    "matplotlib.backends.qt_",
    "prompt_toolkit.eventloop.win32",
    "prompt_toolkit.input.win32",
    "prompt_toolkit.output.conemu",
    "prompt_toolkit.output.win",
    "pyarrow.cuda",
    # A separate package in conda-forge, for a network protocol.
    "pyarrow.flight",
    # A script of its maintainers.
    "statsmodels.stats.libqsturng.make_tbls",
    "sympy.galgebra",
)


def public_modules() -> list[str]:
    paths = (path.relative_to(LIBRARY).with_suffix("") for path in LIBRARY.rglob("*.py"))
    names = ([part for part in path.parts if part != "__init__"] for path in paths)
    return sorted(
        ".".join(parts)
        for parts in names
        if all(it.isidentifier() and it[0] != "_" and it not in NOT_PUBLIC for it in parts)
    )


def needs_another_project(error: BaseException | None) -> bool:
    """Whether it comes from an optional dependency, which `pip install` would leave out too."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return importlib.util.find_spec(error.name.partition(".")[0]) is None
    return error is not None and needs_another_project(error.__context__)


modules, failures = public_modules(), []
assert {"numpy.testing", "pandas.testing", "matplotlib.testing", "scipy.stats"} <= set(modules)
for module in modules:
    try:
        importlib.import_module(module)
    except Exception as error:
        if not (module.startswith(UNIMPORTABLE) or needs_another_project(error)):
            failures.append(f"{module}: {error!r}")
if failures:
    sys.exit("\n".join(failures))
sys.modules["numpy.testing"].assert_allclose([1], [1])
