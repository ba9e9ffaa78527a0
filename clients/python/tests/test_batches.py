"""Batches, against the real service."""

import oncevm
import pytest
from conftest import metric, wait_for

LONG_LIMITS = {"wall_ms": 600_000}


def test_cases_come_back_in_order_with_their_verdicts(client):
    cases = [
        {"name": "none", "inputs": None, "expected_result": None},
        {"inputs": [2**70, 1], "expected_result": [2**70, 2]},
        {"inputs": 1, "stdin": b"\xff\0", "expected_stdout": "2"},
    ]
    code = "import sys\ndef handler(it):\n    print(len(sys.stdin.buffer.read()))\n    return it"
    batch = client.run_batch("python", code, cases=iter(cases), limits=LONG_LIMITS)
    assert (batch.ok, batch.passed, batch.total, batch.compile) == (False, 2, 3, None)
    assert [(it.name, it.verdict, it.ok) for it in batch.cases] == [
        ("none", "accepted", True),
        (None, "wrong_answer", False),
        (None, "accepted", True),
    ]
    assert batch.cases[1].difference == oncevm.Difference(
        place="result[1]", expected="2", actual="1"
    )
    assert batch.cases[1].result == [2**70, 1]


def test_a_stream_has_each_case_and_leaving_it_cancels_the_rest(client, service):
    code = "import time; time.sleep(int(input()))"
    with client.stream_batch("python", code, cases=[{"stdin": "0"}] * 2) as events:
        start, *cases, batch = events
    assert (batch.id, batch.ok, batch.cases) == (start.id, True, [])
    assert sorted(it.index for it in cases) == [0, 1]

    cases = [{"stdin": "0"}, {"stdin": "590"}]
    with client.stream_batch("python", code, cases=cases, limits=LONG_LIMITS) as events:
        assert [type(next(events)) for _ in range(2)] == [oncevm.Start, oncevm.CaseRun]
    wait_for(lambda: metric(service, "running") == 0)


def test_a_bad_case_is_named(client):
    with pytest.raises(oncevm.Problem, match=r"cases\[1\]\.expected: unknown field"):
        client.run_batch("python", "", cases=[{}, {"expected": "1"}])
