"""Contexts, file details, watchers, terminals and pausing by itself, against the real service."""

import json

import oncevm
import pytest
from conftest import wait_for

LONG_LIMITS = {"wall_ms": 600_000}


@pytest.fixture(scope="module")
def box(service):
    """One VM and one kind of client for all, since both kinds share their routes."""
    with oncevm.Client(service, token="default") as client:
        box = client.sandbox("python", on_timeout="pause", auto_resume=True)
        yield box
        box.destroy()


def test_a_context_has_its_own_variables_and_a_rich_result(box):
    other = box.create_context(cwd="/tmp")
    code = "import os; n = 1; {os.getcwd(): os.environ['NAME']}"
    run = box.cell(code, context=other.id, env={"NAME": "x"}, rich_results=True, limits=LONG_LIMITS)
    forms = {it.mime: it.text for it in run.displays if it.is_result}
    assert json.loads(forms["application/json"]) == {"/tmp": "x"}
    assert box.cell("'n' in globals()", limits=LONG_LIMITS).result is False
    assert [(it.id, it.cells) for it in box.contexts()] == [(0, 1), (other.id, 1)]
    box.restart_context(other.id)
    box.remove_context(other.id)
    assert [it.id for it in box.contexts()] == [0]


def test_files_are_made_moved_described_and_watched(box):
    box.make_directory("a/b")
    with pytest.raises(oncevm.Problem) as refusal:
        box.make_directory("a/b")
    assert refusal.value.status == 409
    box.write_file("/tmp/note", "text", user="root")
    with box.watch("a", recursive=True) as watcher:
        assert watcher.read() == []
        box.make_directory("a/b/c")
        assert watcher.read(wait_ms=60_000)[0] == oncevm.FileEvent(path="b/c", kind="created")
    with pytest.raises(oncevm.Problem):
        watcher.read()
    box.move("/tmp/note", "a/note", user="root")
    [note] = box.details("a/note")
    assert (note.size, note.owner) == (4, "root")
    paths = sorted(it.path for it in box.details("a", depth=1))
    assert paths == ["/workspace/a/b", "/workspace/a/note"]
    usage = box.usage()
    assert 0 < usage.memory_used_bytes < usage.memory_bytes


def test_attributes_are_set_and_described(box):
    box.write_file("tagged", "")
    box.set_attributes("tagged", {"colour": "red"})
    assert box.details("tagged")[0].attributes == {"colour": "red"}


def test_a_terminal_is_resized(box):
    process = box.spawn(["sh", "-c", "read it; echo $$; exec stty size"], terminal=(80, 24))
    process.resize(120, 40)
    process.write("\n")
    assert process.wait().stdout.split() == [str(process.pid), "40", "120"]


def test_it_pauses_when_idle_and_a_call_resumes_it(box):
    box.write_file("kept", "text")
    box.extend(idle_ms=1000)
    wait_for(lambda: box.refresh() or box.state == "paused")
    assert box.read_file("kept") == b"text"
    box.pause(keep_memory=False)
    assert box.state == "paused"
