"""run_sample.py numpy|pandas: runs a sample of its own tests, and prints how each ends.

pytest and hypothesis are in `tools/`, in the current directory.
"""

import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy

sys.path.append(os.path.abspath("tools"))

import pytest  # noqa: E402

# Between them: arithmetic, BLAS, threads, mapped files, locales, time zones, formats and plots.
MODULES = """
    numpy/_core/tests/test_datetime.py numpy/_core/tests/test_einsum.py
    numpy/_core/tests/test_errstate.py numpy/_core/tests/test_longdouble.py
    numpy/_core/tests/test_memmap.py numpy/_core/tests/test_print.py
    numpy/_core/tests/test_umath.py numpy/fft/tests/test_pocketfft.py
    numpy/lib/tests/test_format.py numpy/lib/tests/test_io.py numpy/linalg/tests/test_linalg.py
    numpy/ma/tests/test_extras.py numpy/polynomial/tests/test_polynomial.py
    numpy/random/tests/test_generator_mt19937.py
    pandas/tests/config/test_localization.py pandas/tests/frame/methods/test_to_csv.py
    pandas/tests/groupby/test_groupby.py pandas/tests/io/excel/test_writers.py
    pandas/tests/io/formats/test_format.py pandas/tests/io/test_compression.py
    pandas/tests/io/test_parquet.py pandas/tests/plotting/test_style.py
    pandas/tests/reshape/merge/test_merge.py pandas/tests/strings/test_strings.py
    pandas/tests/tools/test_to_datetime.py pandas/tests/tslibs/test_timezones.py
    pandas/tests/window/test_rolling.py
""".split()
PER_MODULE = 70
LIBRARY = Path(numpy.__file__).parent.parent


class Sample:
    def __init__(self):
        self.outcomes = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        modules = defaultdict(list)
        for item in sorted(items, key=lambda it: it.nodeid):
            modules[item.path].append(item)
        items.clear()
        for tests in modules.values():
            count = min(PER_MODULE, len(tests))
            items += [tests[it * len(tests) // count] for it in range(count)]

    def pytest_runtest_logreport(self, report):
        if self.outcomes.get(report.nodeid, "passed") == "passed":
            is_expected = hasattr(report, "wasxfail")
            self.outcomes[report.nodeid] = "xfailed" if is_expected else report.outcome


report = open(os.dup(1), "w")
os.dup2(2, 1)
sample = Sample()
options = ["-q", "--tb=short", "--assert=plain", "--disable-warnings", "-p", "no:cacheprovider"]
options += ["-c", os.devnull, f"--rootdir={LIBRARY}", f"--confcutdir={LIBRARY}"]
options += ["-m", "not slow and not network"]
# The first two need servers, and the last takes minutes in the rig.
options += ["-k", "not s3 and not url and not TestFFTThreadSafe"]
if sys.argv[1] == "pandas":
    # It does not install them.
    options.append("--no-strict-data-files")
files = [str(LIBRARY / it) for it in MODULES if it.startswith(sys.argv[1])]
status = pytest.main(options + files, [sample])
with report:
    report.writelines(f"{name} {outcome}\n" for name, outcome in sample.outcomes.items())
sys.exit(status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED))
