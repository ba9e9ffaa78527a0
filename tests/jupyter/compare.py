"""compare.py KERNEL SANDBOX: fails if a cell differs in a way not listed in differences.txt."""

import base64
import json
import re
import struct
import sys
from collections import Counter
from pathlib import Path

from corpus import WITHOUT_SHELL

LINES = Path(__file__).with_name("differences.txt").read_text().splitlines()
DELIBERATE = {tuple(line.split()) for line in LINES if line and not line.startswith("#")}
# Each pattern, and what takes its place.
NOISE = {
    r"\x1b\[[0-9;]*m": "",
    r"\r\n": "\n",
    r"0x[0-9a-f]{6,}": "ADDRESS",
    r"[0-9.]+(e\+\d+)? [nμµm]?s\b": "TIME",
    r"(?m)^The slowest run took .*\n": "",
    r"\S*/ipykernel_\d+/\d+\.py|\S*<cell \d+>": "CELL",
}


def clean(text):
    for pattern, replacement in NOISE.items():
        text = re.sub(pattern, replacement, text)
    return text


def content_of(mime, content):
    """Pictures are compared by size at most, since their bytes depend on the libraries' builds."""
    if mime == "image/png":
        return list(struct.unpack(">II", base64.b64decode(content)[16:24]))
    if mime == "image/svg+xml":
        return re.search(r'viewBox="[^"]*"', content)[0]
    if mime == "image/jpeg":
        return base64.b64decode(content)[:3].hex()
    return clean(content) if isinstance(content, str) else content


def fields_of(record):
    """A field for each media type. `stdout` has a mark where each display came."""
    fields = {"stdout": "", "stderr": clean(record["stderr"]), "error": record["error"]}
    displays = [it for it in record["outputs"] if isinstance(it, dict)]
    for output in record["outputs"]:
        fields["stdout"] += output if isinstance(output, str) else "[display]"
    fields["stdout"] = clean(fields["stdout"])
    for mime in {mime for it in displays for mime in it}:
        fields[mime] = [content_of(mime, it[mime]) if mime in it else None for it in displays]
    return fields


def differences(expected, found):
    ours, theirs = fields_of(found), fields_of(expected)
    # A value with no JSON form has its text as the result, and that is compared as a display.
    is_text = isinstance((found["result"] or [0])[0], str) and any(found["outputs"])
    if expected["result"] or not is_text:
        ours["result"], theirs["result"] = found["result"], expected["result"]
    names = sorted(ours.keys() | theirs.keys())
    return [(it, theirs.get(it), ours.get(it)) for it in names if ours.get(it) != theirs.get(it)]


kernel, sandbox = (json.loads(Path(it).read_text()) for it in sys.argv[1:])
totals, seen = Counter(), set()
for notebook, records in kernel.items():
    for name, record in records.items():
        found = differences(record, sandbox[notebook][name])
        seen |= {(name, field) for field, _, _ in found}
        wrong = [it for it in found if (name, it[0]) not in DELIBERATE]
        totals["unexplained" if wrong else "different on purpose" if found else "the same"] += 1
        for field, expected, actual in wrong:
            print(f"{name} {field}\n  Jupyter: {expected!r:.600}\n  oncevm:  {actual!r:.600}")
for name, record in sandbox[WITHOUT_SHELL].items():
    other = sandbox["with a shell"][name]
    if clean(repr(record)) != clean(repr(other)):
        totals["changed by the shell"] += 1
        print(f"{name}\n  without a shell: {record!r:.600}\n  with one: {other!r:.600}")
for name, field in sorted(DELIBERATE - seen):
    totals["listed in vain"] += 1
    print(f"{name} {field} is in differences.txt, but is the same")
print(", ".join(f"{count} {kind}" for kind, count in totals.items()))
sys.exit(not totals.keys() <= {"the same", "different on purpose"})
