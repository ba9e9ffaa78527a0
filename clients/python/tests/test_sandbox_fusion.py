"""`POST /run_code`, through SandboxFusion's own client."""

import asyncio
import base64
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import sandbox_fusion
from conftest import serving
from sandbox_fusion import RunCodeRequest

pytestmark = pytest.mark.filterwarnings("ignore:The `dict` method is deprecated")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def with_token(service, token="default"):
    return service.replace("//", f"//any:{token}@")


def run(endpoint, code, language="python", run_timeout=590, **fields):
    request = RunCodeRequest(code=code, language=language, run_timeout=run_timeout, **fields)
    return sandbox_fusion.run_code(request, endpoint, max_attempts=1)


def encoded(content):
    return base64.b64encode(content).decode()


def test_a_program_gets_its_input_and_files_and_gives_some_back(service):
    code = "import os; os.remove('gone'); open('new', 'wb').write(open('a/b', 'rb').read() * 2)"
    files = {"a/b": encoded(b"\xff"), "gone": "", "skipped": None}
    wanted = ["./new", "a/b", "gone", "missing", "a"]
    options = {"stdin": "☕", "files": files, "fetch_files": wanted}
    response = run(with_token(service), f"{code}; print(input())", **options)
    result = response.run_result
    assert (response.status, response.message, response.compile_result) == ("Success", "", None)
    assert (result.status, result.return_code, result.stdout) == ("Finished", 0, "☕\n")
    assert response.files == {"./new": encoded(b"\xff\xff"), "a/b": encoded(b"\xff")}


@pytest.mark.parametrize(
    ("code", "timeout", "status", "return_code"),
    [
        ("1 / 0", 590, "Finished", 1),
        ("import os; os.abort()", 590, "Finished", -6),
        ("while True: pass", 0.5, "TimeLimitExceeded", None),
    ],
)
def test_a_failure_is_reported_as_there(service, code, timeout, status, return_code):
    request = RunCodeRequest(code=code, language="python", run_timeout=timeout)
    endpoint = with_token(service)
    response = asyncio.run(sandbox_fusion.run_code_async(request, endpoint, max_attempts=1))
    result = response.run_result
    assert (response.status, result.status, result.return_code) == ("Failed", status, return_code)


def test_a_memory_limit_holds(service):
    def post(**fields):
        request = {"run_timeout": 590, **fields}
        options = {"auth": ("", "default"), "timeout": None, "trust_env": False}
        return httpx.post(f"{service}/run_code", json=request, **options).json()

    code = "kept = [bytes(400) + b'.' for _ in range(30_000)]"
    greedy = post(language="python", code=code, memory_limit_MB=18)
    assert (greedy["status"], greedy["run_result"]["return_code"]) == ("Failed", -9)
    assert "memory limit of 18 MiB" in greedy["message"]
    assert post(language="python", code=code, memory_limit_MB=-1)["status"] == "Success"


@pytest.mark.parametrize(
    ("token", "fields", "error"),
    [
        ("wrong", {}, "code 401"),
        ("default", {"language": "lean"}, "is not supported; there are bash, cpp"),
        ("default", {"run_timeout": 601}, "run_timeout: it must be above 0, and at most 600"),
        ("default", {"files": {"../a": ""}}, "must be a file in /workspace"),
    ],
)
def test_a_refusal_names_its_cause(service, token, fields, error):
    with pytest.raises(Exception, match=error):
        run(with_token(service, token), "", **fields)


def test_a_token_is_a_password_only_here(service):
    response = httpx.get(f"{service}/v1/usage", auth=("", "default"), trust_env=False)
    assert response.status_code == 401


def test_callers_wait_where_a_run_would_be_refused(tmp_path):
    settings = ["executor.max_running = 1", "executor.max_queued = 0"]
    with serving(tmp_path, settings, {"default": "runs_per_second = 5\nburst = 1"}) as service:
        with ThreadPoolExecutor(12) as threads:
            responses = threads.map(lambda n: run(with_token(service), f"print({n})"), range(12))
        assert [it.run_result.stdout for it in responses] == [f"{n}\n" for n in range(12)]


def test_what_cannot_wait_gets_the_status_that_callers_retry(tmp_path):
    with serving(tmp_path, ["http.client_timeout_ms = 1000"], {"default": ""}) as service:
        url = httpx.URL(service)
        with socket.create_connection((url.host, url.port)) as connection:
            connection.sendall(
                b"POST /run_code HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer default\r\n"
                b"Content-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
            )
            assert connection.makefile().readline().startswith("HTTP/1.1 504")
