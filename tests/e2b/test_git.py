import pytest
from support import create

AUTHOR = {"author_name": "A. Tester", "author_email": "tester@e2b.test"}


@pytest.fixture
def repository(service):
    """A sandbox whose directory `project` has a staged file."""
    with create(service.prepare("bash")) as box:
        box.git.init("project", initial_branch="main")
        box.files.write("project/a.txt", "one\n")
        box.git.add("project")
        yield box


def test_a_file_is_committed(repository):
    repository.git.commit("project", "Begin", **AUTHOR)
    repository.files.write("project/a.txt", "changed\n")
    status = repository.git.status("project")
    assert status.current_branch == "main"
    assert [(it.name, it.status, it.staged) for it in status.file_status] == [
        ("a.txt", "modified", False)
    ]


@pytest.mark.heavy
def test_a_branch_is_pushed_and_cloned(repository):
    git = repository.git
    git.create_branch("project", "topic")
    git.commit("project", "Begin", **AUTHOR)
    git.init("remote", bare=True)
    git.remote_add("project", "origin", "/home/user/remote")
    git.push("project", "origin", "topic")
    git.clone("/home/user/remote", "copy", branch="topic")
    assert git.branches("copy").current_branch == "topic"
    assert repository.files.read("copy/a.txt") == "one\n"
