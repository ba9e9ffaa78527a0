"""humaneval.py ONCEVM WHEEL [MBPP]: judges each canonical solution, and a broken one, as batches.

Each assertion is a case. Where it compares with a literal, the host holds that as the expected
result. No code of either set runs on the host.
"""

import ast
import gzip
import inspect
import json
import os
import re
import subprocess
import sys
import urllib.request
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

oncevm, wheel, *mbpp = sys.argv[1:]


def _plain(value):
    """JSON that is equal where Python's values are."""
    if isinstance(value, list):
        return [_plain(it) for it in value]
    if isinstance(value, tuple):
        return {"tuple": [_plain(it) for it in value]}
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(_plain, value), key=repr)}
    if isinstance(value, dict):
        return {"dict": sorted(map(_plain, value.items()), key=repr)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]} if value.imag else value.real
    return int(value) if isinstance(value, bool) else value


HANDLER = f"{inspect.getsource(_plain)}\ndef _evaluate(text): return _plain(eval(text))"


def case_of(test):
    match test:
        case ast.Compare(left, [ast.Eq()], [right]):
            try:
                expected = _plain(ast.literal_eval(right))
                return {"inputs": ast.unparse(left), "expected_result": expected}
            except ValueError:
                pass
    return {"inputs": f"bool({ast.unparse(test)})", "expected_result": 1}


def humaneval_problems():
    with zipfile.ZipFile(wheel) as archive:
        data = gzip.decompress(archive.read("human_eval/data/HumanEval.jsonl.gz"))
    for problem in map(json.loads, data.splitlines()):
        [check] = [it for it in ast.parse(problem["test"]).body if isinstance(it, ast.FunctionDef)]
        cases = [{"inputs": "check(candidate)", "expected_result": None}]
        if all(isinstance(it, ast.Assert) for it in check.body):
            cases = [case_of(it.test) for it in check.body]
        end = f"\n{problem['test']}\ncandidate = {problem['entry_point']}\n"
        bodies = problem["canonical_solution"], "    return None\n"
        yield problem["task_id"], cases, *(problem["prompt"] + body + end for body in bodies)


def mbpp_problems():
    for problem in json.loads(Path(mbpp[0]).read_text()):
        cases = [case_of(ast.parse(it).body[0].test) for it in problem["test_list"]]
        code = "\n".join([*problem["test_imports"], problem["code"], ""])
        names = re.findall(r"^def (\w+)", code, re.MULTILINE)
        broken = code + "".join(f"def {name}(*_): return 'broken'\n" for name in names)
        yield f"MBPP/{problem['task_id']}", cases, code, broken


def judge(code, cases, **options):
    request = {"language": "python", "code": f"{code}\n{HANDLER}", "entrypoint": "_evaluate"}
    body = json.dumps({**request, "cases": cases, "limits": {"wall_ms": 600_000}, **options})
    headers = {"Content-Type": "application/json"}
    with opener.open(urllib.request.Request(f"{url}/v1/batches", body.encode(), headers)) as reply:
        return json.load(reply)["cases"]


def tally(problem):
    name, cases, code, broken = problem
    failed = [it for it in judge(code, cases) if it["verdict"] != "accepted"]
    verdicts = {it["verdict"] for it in judge(broken, cases, stop_on_failure=True)}
    # A check that uses the wrong value raises an error.
    is_caught = bool(verdicts & {"wrong_answer", "error"})
    if failed or not is_caught:
        print(name, *failed, verdicts, sep="\n  ")
    return Counter(problems=1, cases=len(cases), accepted=not failed, caught=is_caught)


def is_right(name, problems):
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        counts = sum(threads.map(tally, problems), Counter())
    print(
        f"{name}: {counts['problems']} problems with {counts['cases']} cases; "
        f"{counts['accepted']} solutions were accepted, and {counts['caught']} broken ones were not"
    )
    return counts["problems"] == counts["accepted"] == counts["caught"] > 0


opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
subprocess.run([oncevm, "prepare", "python"], check=True, stdout=subprocess.DEVNULL)
command = [oncevm, "serve", "--listen", "127.0.0.1:0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
        results = [is_right("HumanEval", humaneval_problems())]
        results += [is_right("MBPP", mbpp_problems()) for _ in mbpp]
    finally:
        server.kill()
sys.exit(0 if all(results) else 1)
