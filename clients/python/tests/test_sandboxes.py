"""Sandboxes, against the real service."""

import asyncio
import io
import signal
import tarfile

import httpx
import oncevm
import pytest

LONG_LIMITS = {"wall_ms": 600_000}


def read_to_end(process):
    outputs = [process.read(wait_ms=60_000)]
    while not outputs[-1].has_ended:
        outputs.append(process.read(wait_ms=60_000))
    return b"".join(it.stdout_bytes for it in outputs), outputs[-1]


def test_files_commands_and_the_diff(client):
    name = "a b/c&path=d?#%41+☕"
    with client.sandbox("python", files={"given": "1"}, env={"NAME": "value"}) as box:
        box.write_file(name, iter([b"\xff", b"\0"]), mode=0o700)
        assert box.read_file(name) == b"\xff\0"
        [entry] = box.entries("a b")
        assert (entry.path, entry.mode, entry.size) == (f"/workspace/{name}", 0o700, 2)
        run = box.exec(
            ["sh", "-c", "read it; echo $it $NAME >given"], stdin="☕\n", limits=LONG_LIMITS
        )
        assert run.ok
        box.remove("a b")
        [change] = box.diff().entries
        assert (change.change, change.content) == ("modified", "☕ value\n".encode())
        box.reset_diff()
        assert box.diff().entries == []
        with box.stream(args=["cat", "given"], limits=LONG_LIMITS) as events:
            assert list(events)[-1].stdout == "☕ value\n"
        with pytest.raises(oncevm.Problem, match="not_found"), box.download("missing"):
            pass


def test_cells_share_variables_and_stream_their_displays_in_order(client):
    with client.sandbox("python") as box:
        assert not box.cell("n = 21", limits=LONG_LIMITS).has_result
        code = "print(n); display(b'\\xff', mime='image/png'); print(); n * 2"
        with box.stream(code, mode="cell", limits=LONG_LIMITS) as events:
            _, *earlier, picture, after, run = events
    assert ("".join(it.text for it in earlier), after.text, run.result) == ("21\n", "\n", 42)
    assert (picture.mime, picture.content, picture.stdout_offset) == ("image/png", b"\xff", 3)
    assert run.displays == [picture]


def test_programs_and_file_calls_take_a_user(client):
    with client.sandbox("bash", cwd="/tmp") as box:
        box.write_file("/root/note", "text", user="root")
        assert [it.size for it in box.entries("/root", user="root")] == [4]
        assert box.read_file("/root/note", user="0:0") == b"text"
        with pytest.raises(oncevm.Problem, match="Permission denied"):
            box.read_file("/root/note")
        run = box.run("echo $EUID $PWD", user="root", limits=LONG_LIMITS)
        assert run.stdout == "0 /tmp\n"
        with pytest.raises(oncevm.Problem) as refusal:
            box.exec(["true"], user="ghost")
        assert (refusal.value.code, refusal.value.field) == ("invalid_request", "user")
        box.remove("/root/note", user="root")


def test_a_directory_goes_from_one_to_another_as_a_tar(client):
    with client.sandbox("python", files={"in/it": "text"}) as box:
        with box.download_tar() as pieces:
            tar = b"".join(pieces)
        with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
            assert archive.extractfile("in/it").read() == b"text"
        box.write_tar("/tmp/copy", tar)
        with box.download("/tmp/copy/in/it") as pieces:
            assert b"".join(pieces) == b"text"


def test_a_fork_has_the_files_and_processes_and_then_goes_its_own_way(client):
    with client.sandbox("python", files={"state": "before"}) as box:
        process = box.spawn(["cat"])
        [copy] = box.fork()
        with copy:
            box.write_file("state", "after")
            assert copy.read_file("state") == b"before"
            [twin] = copy.processes()
            assert (twin.id, twin.args) == (process.id, ["cat"])
            twin.write(b"\xff", close=True)
            output, last = read_to_end(twin)
            assert (output, last.exit_code) == (b"\xff", 0)
            assert last.next_offset == oncevm.OutputOffset(stdout=1)
            assert twin.read(offset=oncevm.OutputOffset()).stdout_bytes == b"\xff"
        process.signal(signal.SIGTERM)
        output, last = read_to_end(process)
        assert (output, last.signal) == (b"", signal.SIGTERM)
        process.remove()
        assert box.processes() == []


def test_a_background_job_is_awaited_fed_and_killed(client):
    with client.sandbox("python") as box:
        job = box.spawn_bash("echo ready; read it; echo $it >&2; read it")
        assert job.wait("ready").stdout == "ready\n"
        assert not job.wait(timeout_ms=0).has_ended
        job.write("fed\n")
        assert job.wait("fed").stderr == "fed\n"
        job.kill()
        assert job.wait().signal == signal.SIGKILL
        with pytest.raises(oncevm.Problem, match="packages are off"):
            box.install("six")
        with pytest.raises(oncevm.Problem, match="machine.vcpus"):
            client.sandbox("python", machine={"vcpus": 9})
        assert box.machine == {"memory_mib": 256, "vcpus": 1, "disk_mib": None}


def test_its_block_destroys_it_and_only_its_tenant_finds_it(client, connect, service):
    with pytest.raises(KeyError), client.sandbox("python") as box:
        assert client.attach(box.id).id == box.id
        assert [it.id for it in client.sandboxes()] == [box.id]
        with pytest.raises(oncevm.Problem, match="unknown_sandbox"):
            connect(service, token="other").attach(box.id)
        with pytest.raises(oncevm.Problem, match="unknown_sandbox"):
            client.attach(f"{box.id}/changes")
        raise KeyError
    assert client.sandboxes() == []
    with pytest.raises(oncevm.Problem, match="sandbox_ended"):
        box.entries()
    box.destroy()


def test_a_cancelled_task_destroys_its_sandbox(service):
    async def work(client, has_begun):
        async with client.sandbox("python") as box:
            has_begun.set()
            await box.exec(["sleep", "590"], limits=LONG_LIMITS)

    async def cancel():
        async with oncevm.AsyncClient(service, token="default") as client:
            task = asyncio.create_task(work(client, has_begun := asyncio.Event()))
            await asyncio.wait_for(has_begun.wait(), 600)
            assert len(await client.sandboxes()) == 1
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() and await client.sandboxes() == []

    asyncio.run(cancel())


def test_code_runs_in_it_and_leaves_a_server_on_a_port(service):
    code = """
import _socket, os
listener = _socket.socket()
listener.bind(("127.0.0.1", 8000))
listener.listen()
if os.fork() == 0:
    for _ in range(2):
        connection, _ = listener._accept()
        os.read(connection, 9999)
        os.write(connection, b"HTTP/1.1 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\nhi")
    os._exit(0)
"""
    with oncevm.Client(service, token="default") as client, client.sandbox("python") as box:
        assert box.run(code, limits=LONG_LIMITS).ok
        headers = {"Authorization": "Bearer default"}
        answer = httpx.get(box.port_url(8000), headers=headers, timeout=600, trust_env=False)
        assert answer.text == box.fetch(8000, "/a?b=..").text == "hi"
        for path, error in [("/", "nothing listens"), ("a/%2e./b", "cannot have")]:
            with pytest.raises((oncevm.Problem, ValueError), match=error):
                box.fetch(8001, path)


def test_a_sandbox_is_extended_saved_paused_and_resumed(client):
    with client.sandbox("python", idle_ms=100_000) as box:
        box.cell("n = 21", limits=LONG_LIMITS)
        box.extend(idle_ms=500_000)
        box.narrow_grants([])
        assert box.idle_expires_in_ms > 100_000
        assert box.save_snapshot("v1.0", replace=True).sandbox == box.id
        box.pause()
    with client.attach(box.id) as again:
        assert again.state == "paused"
        with pytest.raises(oncevm.Problem, match="resume it"):
            again.entries()
        again.resume()
        assert (again.state, again.processes_lost) == ("running", False)
        assert again.cell("n * 2", limits=LONG_LIMITS).result == 42
    with client.sandbox(snapshot="v1.0") as copy:
        assert copy.cell("n", limits=LONG_LIMITS).result == 21
    assert [it.name for it in client.snapshots()] == ["v1.0"]
    client.remove_snapshot("v1.0")
    assert client.snapshots() == []
