"""humaneval.py ONCEVM WHEEL: each canonical solution must pass its check, and fail once broken."""

import gzip
import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

oncevm, wheel = sys.argv[1:]


def run(problem, body):
    code = f"{problem['prompt']}{body}\n\n{problem['test']}\n\ncheck({problem['entry_point']})\n"
    request = {"language": "python", "code": code, "limits": {"wall_ms": 600_000}}
    command = [oncevm, "run", "--request", "-"]
    return json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))


def holds(problem):
    good = run(problem, problem["canonical_solution"])
    broken = run(problem, "    return None\n")
    # The check itself must notice, by an assertion or by using the wrong value.
    is_caught = broken["status"] == "error" and "in check" in broken["error"]["traceback"]
    if good["status"] != "ok" or not is_caught:
        print(problem["task_id"], good, broken, sep="\n  ")
    return good["status"] == "ok", is_caught


with zipfile.ZipFile(wheel) as archive:
    data = gzip.decompress(archive.read("human_eval/data/HumanEval.jsonl.gz"))
problems = [json.loads(line) for line in data.splitlines()]
with ThreadPoolExecutor(os.cpu_count()) as threads:
    passed, caught = map(sum, zip(*threads.map(holds, problems), strict=True))
print(f"{len(problems)} problems: {passed} solutions passed, and {caught} broken ones failed")
sys.exit(0 if len(problems) == passed == caught == 164 else 1)
