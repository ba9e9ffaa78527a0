"""Answers that the real service cannot be made to give, from a scripted one on loopback."""

import http.server
import json
import threading

import oncevm
import pytest
from oncevm._service import Retries

NO_IMAGES = (200, "application/json", {"images": []})
SANDBOX = (200, "application/json", {"id": "it"})
HANG_UP = None


def problem(status, code, retryable):
    body = {"status": status, "code": code, "detail": "why", "retryable": retryable}
    return status, "application/problem+json", body


class Scripted(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Transfer-Encoding"]:
            while self.rfile.readline() != b"0\r\n":
                pass
            self.rfile.readline()
        self.server.last_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = self.server.answers.pop(0)
        if answer is not HANG_UP:
            status, media_type, *lines = answer
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()
            self.wfile.write("".join(f"{json.dumps(it)}\n" for it in lines).encode())

    do_POST = do_PUT = do_GET


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.url, server.retry_after = f"http://127.0.0.1:{server.server_port}", "0"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_retryable_problem_is_retried(connect, server):
    server.answers = [problem(429, "overloaded", True), problem(500, "host_fault", True), NO_IMAGES]
    assert connect(server.url).images() == []


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (problem(500, "host_fault", False), oncevm.Problem),
        (problem(429, "overloaded", "yes"), oncevm.Problem),
        ((503, "text/html", "from a load balancer"), oncevm.TransportError),
        ((200, "application/json", {"another": "service"}), oncevm.TransportError),
        (HANG_UP, oncevm.TransportError),
    ],
)
def test_other_failures_are_not_retried(connect, server, answer, error):
    server.answers = [answer, NO_IMAGES]
    with pytest.raises(error):
        connect(server.url).images()
    assert server.answers == [NO_IMAGES]


def test_a_refused_connection_is_retried_until_the_service_listens(connect, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Scripted, bind_and_activate=False) as server:
        server.server_bind()
        server.answers, server.retry_after = [NO_IMAGES], "0"
        url, refusals = f"http://127.0.0.1:{server.server_port}", []
        with pytest.raises(oncevm.TransportError):
            connect(url, retry_seconds=0).images()
        real = Retries.delay_after_refusal

        def listen_at_the_second(retries, error):
            refusals.append(error)
            if len(refusals) == 2:
                server.server_activate()
                threading.Thread(target=server.handle_request).start()
            return real(retries, error)

        monkeypatch.setattr(Retries, "delay_after_refusal", listen_at_the_second)
        assert connect(url).images() == [] and len(refusals) == 2


def test_a_failed_handshake_is_not_retried(connect, server):
    with pytest.raises(oncevm.TransportError, match="SSL"):
        connect(server.url.replace("http", "https"), retry_seconds=86400).images()


def test_a_build_yields_its_steps_and_then_its_image(connect, server):
    step = {"event": "progress", "step": "Downloading packages", "done": 1, "total": None}
    image = {"name": "python", "description": "", "aliases": [], "digest": "d", "ready": True}
    image |= {"runs_cells": True, "memory_mib": 256, "vcpus": 1, "disk_mib": None}
    server.answers = [(200, "application/x-ndjson", step, {"event": "response", **image})]
    with connect(server.url).stream_prepare("python", packages=["numpy"]) as events:
        steps = [oncevm.Progress(step=step["step"], done=1, total=None), oncevm.Image(**image)]
        assert list(events) == steps
    assert json.loads(server.last_body) == {"language": "python", "packages": ["numpy"]}


def test_no_retry_after_the_deadline(connect, server):
    server.answers, server.retry_after = [problem(503, "image_not_ready", True)], "86400"
    with pytest.raises(oncevm.Problem, match="image_not_ready"):
        connect(server.url).images()


def test_a_streamed_upload_is_not_retried(connect, server):
    server.answers = [SANDBOX, problem(429, "overloaded", True), SANDBOX]
    with pytest.raises(oncevm.Problem, match="overloaded"):
        connect(server.url).attach("it").write_file("file", iter([b"content"]))


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ([{"event": "problem", **problem(500, "host_fault", True)[2]}], oncevm.Problem),
        ([], oncevm.TransportError),
    ],
)
def test_a_stream_without_a_response_raises_after_its_events(connect, server, ending, error):
    events = [{"event": "start", "id": "it", "new": 1}, {"event": "of a later release"}, *ending]
    server.answers = [(200, "application/x-ndjson", *events)]
    with connect(server.url).stream("python", "") as stream:
        assert next(stream) == oncevm.Start(id="it")
        with pytest.raises(error):
            next(stream)


def test_a_read_resumes_from_the_last_received_offset_after_a_lost_response(connect, server):
    def offset(stdout):
        return {"stdout": stdout, "stderr": 0}

    def output(text, end):
        body = {"stdout": text, "stderr": "", "exit_code": None, "signal": None}
        body |= {"has_gap": False, "has_ended": False, "next_offset": offset(end)}
        return 200, "application/json", body

    spawned = (200, "application/json", {"id": 1, "args": ["cat"], "offset": offset(0)})
    server.answers = [SANDBOX, spawned, output("a", 1), HANG_UP, output("b", 2), output("c", 3)]
    process = connect(server.url).attach("it").spawn(["cat"])
    assert process.read().stdout == "a" and "offset" not in json.loads(server.last_body)
    with pytest.raises(oncevm.TransportError):
        process.read()
    for start, text in [(1, "b"), (2, "c")]:
        assert process.read().stdout == text
        assert json.loads(server.last_body)["offset"] == offset(start)


def test_bad_settings_are_refused_without_showing_the_token(connect):
    with pytest.raises(ValueError, match="http://HOST:PORT"):
        connect("localhost:7878")
    with pytest.raises(ValueError, match="^the token must be one line of ASCII$"):
        connect(token="secret\r\nHost: elsewhere")


def test_a_sandbox_has_the_warnings_about_its_requirements(connect, server):
    server.answers = [(201, "application/json", {"id": "it", "warnings": ["-e . was passed over"]})]
    sandbox = connect(server.url).sandbox(requirements="-e .")
    assert (sandbox.id, sandbox.warnings) == ("it", ["-e . was passed over"])
