"""The module `pip`: the real one for a job that has egress, and a hint for any other."""

import os
import runpy
import sys

HINT = "this VM has no network. Name what you need in the `packages` of the request."

if __name__ != "__main__":
    raise ModuleNotFoundError(f"No module named 'pip': {HINT}", name="pip")
if not os.environ.get("HTTPS_PROXY"):
    raise SystemExit(f"pip: {HINT}")
sys.path.insert(0, "/usr/local/lib/pip")
runpy.run_module("pip", run_name="__main__", alter_sys=True)
