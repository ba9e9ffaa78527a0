"""What an upload holds, compared with what Git says of the original."""

import os
import subprocess
import tarfile

import oncevm
import pytest
from oncevm import _history_settings, _project

ORIGIN = """
git init -qb main origin; cd origin; git config uploadpack.allowFilter true
echo early >a; git add .; git commit -qm early; mkdir -p in/app; git mv a in/app
git commit -qm moved; printf '*.log\n/in/app/built\n' >.gitignore
for n in 1 2; do echo $n >in/app/b; echo outside $n >c; git add .; git commit -qm $n; done
git tag -am one v1 HEAD~; cd ..
"""
CHANGE = "echo 1 >>c; git add c; echo 2 >>c; rm in/app/a; echo f >f; git add -N f; echo g >g"
LOOK = "git status; git log --all --decorate --stat; git diff; git diff --cached"


def sh(directory, script):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "EMAIL": "a@a.test"}
    env |= {"GIT_AUTHOR_NAME": "A", "GIT_COMMITTER_NAME": "A"}
    return subprocess.check_output(["sh", "-ec", script], cwd=directory, env=env)


def unpacked(root, tmp_path, history=True):
    with _project.pack(root, history) as file:
        (tmp_path / "copy").mkdir()
        subprocess.run(["tar", "x"], stdin=file, cwd=tmp_path / "copy", check=True)
    return tmp_path / "copy"


def names(root):
    with _project.pack(root, False) as file, tarfile.open(fileobj=file) as tar:
        return tar.getnames()


@pytest.mark.parametrize(
    ("script", "path", "look"),
    [
        (f"git clone -q --shared origin it; cd it; git checkout -q v1; {CHANGE}", "it", LOOK),
        (f"git clone -q --depth 2 file://$PWD/origin it; cd it; {CHANGE}", "it", LOOK),
        ("git clone -q --filter=blob:none --sparse file://$PWD/origin it", "it", "git status"),
        (f"git -C origin worktree add -q ../it; cd it; {CHANGE}", "it", "git status; git log"),
        (
            "git clone -q origin it; cd it; git -c protocol.file.allow=always submodule -q add "
            "../origin lib; echo more >>lib/c",
            "it",
            "git status; git submodule status; git diff --submodule=diff",
        ),
        (
            "cd origin/in/app; echo more >>a",
            "origin/in/app",
            "touch x.log built new; git status .; git log -p --relative --decorate -- .",
        ),
    ],
    ids=["shared", "shallow", "partial", "worktree", "submodule", "subdirectory"],
)
def test_git_says_the_same_in_the_copy(tmp_path, script, path, look):
    sh(tmp_path, ORIGIN + script)
    copy = unpacked(tmp_path / path, tmp_path)
    assert sh(copy, look) == sh(tmp_path / path, look)
    assert sh(copy, "find . -name alternates -o -name hooks") == b""
    if path != "it":
        assert b"outside" not in sh(copy, "git cat-file --batch-all-objects --batch")


def test_no_credential_comes_along_and_no_program_runs(tmp_path):
    script = """cd origin; url=https://me:s3cr3t@a.test/b.git; git remote add origin $url
    echo s3cr3t >c; git stash -q; echo $url >.git/FETCH_HEAD; git update-ref -m $url HEAD HEAD~
    git config branch.main.remote $url; git config remote.$url.promisor true
    for key in http.extraHeader credential.helper core.sshCommand core.fsmonitor; do
        git config $key 'touch ran s3cr3t'
    done"""
    sh(tmp_path, ORIGIN + script)
    copy = unpacked(tmp_path / "origin", tmp_path)
    everything = "git cat-file --batch-all-objects --batch; find . -type f -exec cat {} +"
    assert b"s3cr3t" not in sh(copy, everything) and not (tmp_path / "origin/ran").exists()
    assert sh(copy, "git config remote.origin.url") == b"https://a.test/b.git\n"


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://me:p@ss@a.test:8/b?token=1#c", "https://a.test:8/b"),
        ("ssh://git@a.test/b", "ssh://git@a.test/b"),
        ("git@a.test:b/c.git", "git@a.test:b/c.git"),
        ("https://me:pa/ss@a.test/b", None),
        ("me:pass@a.test:b", None),
        ("https://a.test?token=1/b", None),
        ("ext::sh -c secret", None),
        ("helper::https://me:pass@a.test/b", None),
        ("/home/me/a:b", None),
        ("file:///home/me/a", None),
    ],
)
def test_a_url_loses_all_that_could_be_a_credential(url, public):
    assert _history_settings.public_url(url) == public


def test_ignore_files_count_outside_a_repository_and_no_link_is_followed(tmp_path):
    script = """mkdir -p plain/out secret; echo out >plain/.gitignore; touch plain/a plain/out/b
    ln plain/a plain/hard; touch secret/b; cd origin; touch kept.log other.log; git add -f kept.log
    rm -r in/app; ln -s ../../secret in/app; mkdir x.log; touch x.log/inner"""
    sh(tmp_path, ORIGIN + script)
    assert names(tmp_path / "plain") == [".gitignore", "a", "hard"]
    assert names(tmp_path / "origin") == [".gitignore", "c", "in/app", "kept.log"]
    assert names(tmp_path / "origin/x.log") == ["inner"]
    with pytest.raises(oncevm.Error, match="not in a Git repository"):
        _project.pack(tmp_path / "plain", True)


def test_a_project_is_uploaded_and_edited_and_comes_back_as_a_patch(client, tmp_path):
    sh(tmp_path, r"git init -q; echo '*.log' >.gitignore; printf 'a\r\nb\r\n' >a.log; git add -f .")
    with client.sandbox("python") as box:
        box.upload_project(tmp_path, "app")
        assert box.patch() == b""
        assert box.edit_file("app/a.log", "a\nb", "a\nb\nb") == 1
        with pytest.raises(oncevm.Problem, match="first on lines 2 and 3"):
            box.edit_file("app/a.log", "b", "c")
        assert box.read_lines("app/a.log", 2, 1) == oncevm.Lines(text="b\r\n", total=3)
        assert box.bash("echo {1,2} >new; >new.log", cwd="app").ok
        subprocess.run(["git", "apply"], input=box.patch("app"), cwd=tmp_path, check=True)
    assert sh(tmp_path, "ls; cat a.log new") == b"a.log\nnew\na\r\nb\r\nb\r\n1 2\n"
