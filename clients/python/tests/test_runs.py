"""Runs in fresh VMs, against the real service."""

import asyncio
import pickle

import oncevm
import pytest
from conftest import metric, wait_for

FOREVER = "import time; print('begun'); time.sleep(590)"
LONG_LIMITS = {"wall_ms": 600_000}
CANCELLED = 'runs_total{image="python",status="cancelled"}'


def test_a_script_prints(client):
    run = client.run("python", "print(6*7)")
    assert (run.ok, run.stdout, run.exit_code, run.has_result) == (True, "42\n", 0, False)
    assert run.changes is None and run.error is None and run.usage.run_ms > 0


@pytest.mark.parametrize("inputs", [None, {"n": 2**70 + 1, "text": "☕\u2028"}])
def test_inputs_come_back_exactly(client, inputs):
    run = client.run("python", "def handler(it): return it", inputs=inputs)
    assert (run.has_result, run.result) == (True, inputs)


def test_code_that_fails_raises_nothing(client):
    run = client.run("python", "\n1 / 0")
    assert (run.ok, run.status, run.error.type) == (False, "error", "ZeroDivisionError")
    assert "line 2" in run.error.traceback


def test_bytes_and_files_go_in_and_changes_come_out(client):
    code = """
import os, sys
sys.stdout.buffer.write(sys.stdin.buffer.read() + open("raw", "rb").read())
print(oct(os.stat("tool").st_mode), sys.argv[1], os.environ["NAME"], file=sys.stderr)
open(b"new\\xff", "wb").write(b"\\0\\xfe")
open("empty", "w")
os.remove("old.txt")
"""
    files = {"raw": b"\xfe", "old.txt": "text", "tool": oncevm.File("", 0o755)}
    options = {"stdin": b"\xff\0", "args": ("first",), "env": {"NAME": "value"}}
    run = client.run("python", code, files=files, diff=True, **options)
    assert (run.stdout_bytes, run.stderr) == (b"\xff\0\xfe", "0o100755 first value\n")
    assert not run.changes.truncated
    assert [(it.path, it.change, it.content) for it in run.changes.entries] == [
        ("/workspace/empty", "added", b""),
        ("/workspace/new\udcff", "added", b"\0\xfe"),
        ("/workspace/old.txt", "deleted", None),
    ]


def test_a_stream_has_the_output_and_then_the_run(client):
    text = "a\u2028b\x85c\n" + "x" * 100_000
    code = f"import sys; print({text!r}, end=''); print('oh', file=sys.stderr)"
    with client.stream("python", code, limits=LONG_LIMITS) as events:
        start, *outputs, run = events
    assert start == oncevm.Start(id=run.id) and run.stdout == text
    for stream, expected in [("stdout", text), ("stderr", "oh\n")]:
        assert "".join(it.text for it in outputs if it.stream == stream) == expected


def test_leaving_a_stream_cancels_its_run(client, service):
    before = metric(service, CANCELLED)
    with client.stream("python", FOREVER, limits=LONG_LIMITS) as events:
        assert isinstance(next(events), oncevm.Start)
        assert next(events).text.startswith("begun")
    wait_for(lambda: metric(service, CANCELLED) == before + 1)


def test_cancelling_a_task_cancels_its_run(service):
    async def cancel():
        async with oncevm.AsyncClient(service, token="default") as client:
            task = asyncio.create_task(client.run("python", FOREVER, limits=LONG_LIMITS))
            await asyncio.to_thread(wait_for, lambda: metric(service, "running") == 1)
            task.cancel()
            await asyncio.to_thread(wait_for, lambda: metric(service, CANCELLED) == before + 1)
            assert task.cancelled()

    before = metric(service, CANCELLED)
    asyncio.run(cancel())


def test_a_refusal_names_its_cause(client):
    for options, code, cause in [
        ({"limits": {"wall_ms": 10**9}}, "invalid_request", "limits.wall_ms"),
        ({"pakages": []}, "invalid_request", "pakages"),
        ({"args": "not a list"}, "invalid_request", "args"),
        ({"image": "nothing"}, "unknown_image", "nothing"),
        ({"stdin": "x" * 2_000_000}, "request_too_large", "1000000"),
    ]:
        with pytest.raises(oncevm.Problem, match=cause) as raised:
            client.run("python", "", **options)
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (copy.code, copy.retryable) == (code, False)
    with pytest.raises(oncevm.Problem, match="unknown_image"), client.stream("nothing", ""):
        pass


def test_what_json_cannot_hold_is_not_sent(client):
    with pytest.raises(ValueError, match="not JSON compliant"):
        client.run("python", "", inputs=float("nan"))
    with pytest.raises(TypeError, match="cannot hold bytes"):
        client.run("python", "", inputs=[b"raw"])


def test_the_environment_names_the_service_and_no_proxy_sees_loopback(
    connect, service, monkeypatch
):
    monkeypatch.setenv("ONCEVM_URL", f"{service}/")
    monkeypatch.setenv("ONCEVM_TOKEN", "\ufeffdefault\r\n")
    monkeypatch.setenv("http_proxy", "unusable://")
    monkeypatch.setenv("no_proxy", "")
    assert any(it.name == "python" and it.ready for it in connect().images())
    with pytest.raises(oncevm.Problem, match="unauthorized"):
        connect(token="").images()


def test_a_tenant_past_its_rate_waits_and_then_runs(connect, service):
    impatient = connect(service, token="hasty", retry_seconds=0)
    with pytest.raises(oncevm.Problem, match="rate_limited") as raised:
        for _ in range(100):
            impatient.run("python", "")
    assert raised.value.retryable and raised.value.status == 429
    assert connect(service, token="hasty").run("python", "print(1)").stdout == "1\n"


def test_an_image_is_prepared_and_a_run_is_counted(client):
    assert client.prepare("py").ready
    before = client.usage()
    client.run("python", "")
    assert client.usage().runs == before.runs + 1
