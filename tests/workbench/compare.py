"""compare.py DIR MODULE...: fails if a test ended one way on the host and another in a guest."""

import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

EXPLAINED = Path(__file__).with_name("differences.txt").read_text().splitlines()
PATTERNS = [line for line in EXPLAINED if line and not line.startswith("#")]


def outcomes(path):
    return dict(line.rsplit(" ", 1) for line in path.read_text().splitlines())


directory, totals = Path(sys.argv[1]), Counter()
for module in sys.argv[2:]:
    host, guest = (outcomes(directory / f"{module}.{side}.txt") for side in ("host", "guest"))
    assert host, f"{module} has no tests"
    for name in sorted(host.keys() | guest.keys()):
        if host.get(name) == guest.get(name):
            totals["the same"] += 1
        elif any(fnmatch(name, pattern) for pattern in PATTERNS):
            totals["explained"] += 1
        else:
            totals["unexplained"] += 1
            print(f"{name}: {host.get(name)} on the host, {guest.get(name)} in the guest")
print(", ".join(f"{count} {kind}" for kind, count in totals.items()))
sys.exit(totals["unexplained"] > 0)
