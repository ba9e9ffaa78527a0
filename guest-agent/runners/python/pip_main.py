#!/usr/bin/python3
"""The command `pip`, and `python3 -m pip`: the real one, with a hint when a download fails."""

import importlib
import os
import sys

HINT = "pip: this VM has no network. Name what you need in the `packages` of the request."

if __name__ == "__main__":
    # The project's files must not take the place of pip's imports.
    if sys.path[0] in ("", os.getcwd()):
        del sys.path[0]
    status = importlib.import_module("pip._internal.cli.main").main()
    downloads = {"download", "index", "install", "wheel"}.intersection(sys.argv)
    if status and downloads and not os.environ.get("HTTPS_PROXY"):
        print(HINT, file=sys.stderr)
    sys.exit(status)
