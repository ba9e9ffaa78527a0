"""run_module.py MODULE N: runs every Nth of CPython's tests in it, and prints how each ends."""

import faulthandler
import gc
import os
import sys
import unittest

from test import support

LEFT_OUT = [
    # These would talk to the hypervisor of a host that is a VM itself.
    "VSOCK",
    # These wait for ever if it takes over a second to fill 16 MB, as it does in the rig.
    "test_sendall_interrupted",
]
SECONDS_FOR_A_TEST = 900

report = open(os.dup(1), "w", buffering=1)  # noqa: SIM115
os.dup2(2, 1)


class Result(unittest.TextTestResult):
    def startTest(self, test):
        faulthandler.dump_traceback_later(SECONDS_FOR_A_TEST, exit=True, file=sys.__stderr__)
        self.before = self.counts()
        super().startTest(test)

    def stopTest(self, test):
        faulthandler.cancel_dump_traceback_later()
        super().stopTest(test)
        failed, skipped = (now > then for now, then in zip(self.counts(), self.before, strict=True))
        print(test.id(), "failed" if failed else "skipped" if skipped else "ok", file=report)

    def counts(self):
        return len(self.errors) + len(self.failures), len(self.skipped)


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


support.use_resources, support.verbose = [], 0
tests = flatten(unittest.defaultTestLoader.loadTestsFromName(f"test.{sys.argv[1]}"))
wanted = [test for test in tests if not any(word in test.id() for word in LEFT_OUT)]
wanted = unittest.TestSuite(wanted[:: int(sys.argv[2])])
# Many tests collect garbage, which would go through all the others each time.
gc.freeze()
unittest.TextTestRunner(resultclass=Result, verbosity=2).run(wanted)
