"""The script on a context's command line. The runner takes over before it, if it was loaded."""

import os
import sys

MESSAGE = (
    "UnsupportedRuntime: cells cannot run on " + sys.executable + ", which does not load"
    " usercustomize. Python skips that in a virtual environment without"
    " --system-site-packages, and when PYTHONNOUSERSITE is set"
)

if "ONCEVM_CONTEXT" in os.environ:
    with open(os.environ["ONCEVM_CONTEXT"] + "/error", "w") as file:
        file.write(MESSAGE)
sys.exit(MESSAGE)
