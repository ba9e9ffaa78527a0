from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from harness import LONG_TIMEOUT, wait_for
from support import cell, create, every, read_until, run


def ids(**query):
    return [it.sandbox_id for it in every(Sandbox.list(SandboxQuery(**query)))]


def test_a_sandbox_is_created_described_connected_to_and_killed():
    with create(metadata={"job": "a&b=c é"}, timeout=1000) as box:
        assert box.is_running()
        info = box.get_info()
        assert (info.sandbox_id, info.state) == (box.sandbox_id, SandboxState.RUNNING)
        assert "python" in (info.template_id, info.name)
        assert info.metadata == {"job": "a&b=c é"}
        assert (info.end_at - info.started_at).total_seconds() == pytest.approx(1000, abs=60)

        box.files.write("note", "shared")
        assert Sandbox.connect(box.sandbox_id).files.read("note") == "shared"

        assert box.kill()
        assert not box.kill()
        assert not box.is_running()
        for call in (box.get_info, box.connect, box.pause, lambda: box.set_timeout(60)):
            with pytest.raises(SandboxNotFoundException):
                call()
        for call in (lambda: box.files.read("note"), box.commands.list):
            with pytest.raises(TimeoutException, match="was not found"):
                call()


def test_a_timeout_is_moved_either_way_and_ends_the_sandbox():
    with create(timeout=1000) as box:
        first = box.get_info().end_at
        box.set_timeout(3000)
        later = box.get_info().end_at
        assert later - first > timedelta(seconds=1900)
        # Connecting only ever extends it.
        box.connect(timeout=60)
        assert abs(box.get_info().end_at - later) < timedelta(seconds=60)
        box.set_timeout(1)
        wait_for(lambda: not box.is_running())
        wait_for(lambda: box.sandbox_id not in ids())


def test_sandboxes_are_listed_by_metadata_and_state_in_pages():
    group = {"group": "a b&c"}
    with create(metadata={**group, "n": "1"}) as first, create(metadata=group) as second:
        assert ids(metadata={**group, "n": "1"}) == [first.sandbox_id]
        assert ids(metadata={"group": "none"}) == []

        pages = Sandbox.list(SandboxQuery(metadata=group), limit=1)
        assert [it.sandbox_id for it in pages.next_items()] == [second.sandbox_id]
        assert [it.sandbox_id for it in pages.next_items()] == [first.sandbox_id]
        assert not pages.has_next

        first.pause()
        assert ids(metadata=group, state=[SandboxState.PAUSED]) == [first.sandbox_id]
        assert ids(metadata=group, state=[SandboxState.RUNNING]) == [second.sandbox_id]
    assert ids(metadata=group) == []


def test_metrics_describe_the_machine(box):
    info, latest = box.get_info(), wait_for(box.get_metrics)[-1]
    assert latest.cpu_count == info.cpu_count
    assert 0 <= latest.cpu_used_pct <= 100
    assert 0 < latest.mem_used < latest.mem_total <= info.memory_mb << 20
    assert 0 <= latest.disk_used < latest.disk_total
    assert info.started_at - timedelta(seconds=1) <= latest.timestamp <= datetime.now(UTC)


def test_a_pause_keeps_variables_files_and_processes():
    with create() as box:
        cell(box, "n = 42")
        box.files.write("note", "kept")
        process = run(box, 'read -r line; echo "got $line"', background=True, stdin=True)
        process.disconnect()

        assert box.pause()
        assert not box.pause()
        assert box.get_info().state == SandboxState.PAUSED
        assert not box.is_running()

        again = type(box).connect(box.sandbox_id, request_timeout=LONG_TIMEOUT)
        assert again.get_info().state == SandboxState.RUNNING
        assert cell(again, "n").text == "42"
        # The first object's token is still good.
        assert box.files.read("note") == "kept"
        attached = again.commands.connect(process.pid, timeout=LONG_TIMEOUT)
        again.commands.send_stdin(process.pid, "it\n")
        read_until(attached, "got it")


def test_a_sandbox_pauses_at_its_timeout_and_a_request_resumes_it():
    with create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as box:
        cell(box, "n = 42")
        box.set_timeout(1)
        wait_for(lambda: box.get_info().state == SandboxState.PAUSED)
        assert cell(box, "n").text == "42"


def test_a_snapshot_is_a_template_until_it_is_deleted():
    with create() as original:
        cell(original, "n = 42")
        original.files.write("note", "before")
        snapshot = original.create_snapshot().snapshot_id
        original.files.write("note", "after")
        assert [it.snapshot_id for it in every(original.list_snapshots())] == [snapshot]
    with create(snapshot) as box:
        assert (cell(box, "n").text, box.files.read("note")) == ("42", "before")
    assert Sandbox.delete_snapshot(snapshot)
    assert not Sandbox.delete_snapshot(snapshot)
    assert snapshot not in [it.snapshot_id for it in every(Sandbox.list_snapshots())]
    with pytest.raises(SandboxException, match="404"):
        create(snapshot)


@pytest.mark.recent
def test_forks_start_from_the_same_state_and_then_diverge():
    with create() as original:
        cell(original, "n = 40")
        first, second = original.fork(count=2, timeout=LONG_TIMEOUT)
        with first, second:
            assert len({it.sandbox_id for it in (original, first, second)}) == 3
            assert cell(first, "n += 1; n").text == "41"
            assert cell(second, "n += 2; n").text == "42"
            assert cell(original, "n").text == "40"
    with pytest.raises(NotFoundException):
        original.fork()


@pytest.mark.recent
def test_an_idempotency_key_creates_one_sandbox():
    with create(idempotency_key="once") as first, create(idempotency_key="once") as second:
        assert first.sandbox_id == second.sandbox_id
        assert second.files.exists("/tmp")


@pytest.mark.heavy
def test_a_pause_without_memory_keeps_only_files():
    with create() as box:
        cell(box, "n = 42")
        box.files.write("note", "kept")
        assert box.pause(keep_memory=False)
        box.connect()
        assert box.files.read("note") == "kept"
        assert box.run_code("n").error.name == "NameError"


@pytest.mark.heavy
@pytest.mark.recent
def test_a_sandbox_has_the_machine_that_it_asks_for():
    with create(cpu_count=2, memory_mb=768) as box:
        info = box.get_info()
        assert (info.cpu_count, info.memory_mb) == (2, 768)
        assert cell(box, "import os; os.cpu_count()").text == "2"
