//! Compares what Git says in a copy with its history with what it says in the original.

use super::*;

const SECRET: &str = "s3cr3t";

fn sh(directory: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("GIT_CONFIG_NOSYSTEM", "1").env("EMAIL", "a@a.test");
    command.env("GIT_AUTHOR_NAME", "A").env("GIT_COMMITTER_NAME", "A");
    oncevm_test_support::succeed(command.args(["-ec", script]).current_dir(directory))
}

/// A repository `origin`, and what `script` makes beside it.
fn repositories(init: &str, script: &str) -> TempDir {
    let top = tempfile::tempdir().unwrap();
    let origin = "cd origin; git config uploadpack.allowFilter true; echo early >a; git add .
        git commit -qm early; mkdir -p in/app; git mv a in/app; git commit -qm moved
        for n in 1 2; do echo $n >in/app/b; echo outside $n >c; git add .; git commit -qm $n; done
        git tag -am one v1 HEAD~; git branch old HEAD~2; cd ..";
    sh(top.path(), &format!("git init -qb main {init} origin; {origin}\n{script}"));
    top
}

/// What the guest would have.
fn copy(root: &Path) -> TempDir {
    let (project, copy) = (Project::open(root).unwrap().with_history().unwrap(), directory(&[]));
    for (path, upload) in project.uploads() {
        let (Upload::Host(source), path) = (upload, copy.path().join(path)) else { unreachable!() };
        if source.is_dir() { fs::create_dir(path) } else { fs::copy(source, path).map(drop) }
            .unwrap();
    }
    assert_eq!(sh(copy.path(), "find . -name alternates -o -name hooks"), "");
    copy
}

#[track_caller]
fn assert_same(root: &Path, script: &str) -> TempDir {
    let copy = copy(root);
    assert_eq!(sh(copy.path(), script), sh(root, script));
    copy
}

const LOOK: &str = "git status; git log --all --decorate --stat; git diff; git diff --cached";
const CHANGE: &str = "echo staged >>c; echo new >'d e'; git add .; echo more >>c; rm in/app/a
    echo intended >f; git add -N f; echo untracked >g; echo excluded >h; echo h >>.git/info/exclude";

#[test]
fn status_and_log_are_the_same_in_each_kind_of_clone() {
    for (init, script) in [
        ("", "git clone -q origin it"),
        ("--object-format sha256", "git clone -q origin it; git -C it checkout -q v1"),
        ("", "git clone -q --shared origin it; git -C it update-index --split-index"),
        ("", "git clone -q --depth 2 file://$PWD/origin it"),
    ] {
        let top = repositories(init, &format!("{script}; cd it; {CHANGE}"));
        let copy = assert_same(&top.path().join("it"), LOOK);
        sh(
            copy.path(),
            ": >_oncevm_main.py; git check-ignore -q _oncevm_main.py; git fsck --full; git commit -qam more; git gc -q",
        );
    }
    let top = repositories("", "git init -q empty; git init -q new; echo >new/a; git -C new add a");
    for name in ["empty", "new"] {
        assert_same(&top.path().join(name), "git status");
    }
}

#[test]
fn a_linked_work_tree_a_partial_clone_and_submodules_stand_alone() {
    let script = "git -C origin worktree add -q ../linked old; echo more >>linked/in/app/a
        git clone -q --filter=blob:none --sparse file://$PWD/origin partial
        git clone -q origin outer; cd outer
        git -c protocol.file.allow=always submodule -q add ../origin lib/inner; git commit -qm inner
        git -C lib/inner checkout -q v1; echo more >>lib/inner/c; cd ..
        git clone -q outer bare-submodule
        cd origin; git checkout -qb side v1; echo other >c; git commit -qam side; git merge main || :";
    let top = repositories("", script);
    for (name, look) in [
        ("linked", "git status; git log --decorate --stat; git diff"),
        ("origin", "git status; git log --merge; git diff"),
        ("partial", "git status; git log --all; git fsck"),
        ("outer", "git status; git submodule status; git diff --submodule=diff"),
        ("outer/lib/inner", LOOK),
        ("bare-submodule", "git status; git submodule status"),
    ] {
        assert_same(&top.path().join(name), look);
    }
}

#[test]
fn below_the_top_there_are_all_commits_and_only_its_own_files() {
    let script = "cd origin; printf '*.log\n/in/app/built\n/other\n' >.gitignore; git add .
        git commit -qm ignore; cd in/app; echo more >>a; echo new >new; git add new";
    let (top, look) = (
        repositories("", script),
        "touch x.log built other; git status .; git log --format='%H %s %D'; git blame -s b
        git log -p --relative --format=%H -- .; git diff --relative HEAD",
    );
    let copy = assert_same(&top.path().join("origin/in/app"), look);
    let objects = sh(copy.path(), "git cat-file --batch-all-objects --batch | tr -cd ' -~'");
    assert!(objects.contains("early") && !objects.contains("outside"));
    let script = "git stash -q; git checkout -q old; ls; git checkout -q main; git stash pop -q
        git commit -qam more; git show --format= --name-only";
    assert_eq!(sh(copy.path(), script), "a\nbuilt\nother\nx.log\na\nnew\n");
}

#[test]
fn no_credential_or_program_comes_along_and_none_runs() {
    let script = format!(
        "git clone -q origin it; cd it; url=https://me:{SECRET}@a.test/b.git
        echo {SECRET} >c; git stash -q; git stash drop -q; echo {SECRET}2 >c; git stash -q
        git remote set-url origin $url; git remote set-url --push origin $url
        git update-ref -m \"pull $url\" refs/heads/new HEAD; echo $url >.git/FETCH_HEAD
        printf '#!/bin/sh\ntouch ran {SECRET}' | tee .git/hooks/post-index-change .git/hooks/reference-transaction >/dev/null
        chmod +x .git/hooks/*; echo '* filter=mine' >.git/info/attributes
        printf '[user]\nname = Me\n[http]\ncookieFile = {SECRET}' >../{SECRET}
        rm .git/info/exclude; ln -s ../../../{SECRET} .git/info/exclude
        for key in http.extraHeader credential.helper core.sshCommand core.fsmonitor alias.st \
            filter.mine.clean user.signingKey remote.origin.proxy remote.origin.uploadpack; do
            git config $key 'touch ran {SECRET}'
        done
        git config include.path ../../{SECRET}; git config branch.new.remote $url
        git config url.$url.insteadOf short; git config remote.$url.promisor true
        git config submodule.a.url $url"
    );
    let top = repositories("", &script);
    let copy = copy(&top.path().join("it"));
    assert!(!top.path().join("it/ran").exists());
    let all = "{ git cat-file --batch-all-objects --batch; find . -type f -exec cat {} +; } | tr -cd ' -~'";
    assert!(!sh(copy.path(), all).contains(SECRET));
    let kept = sh(copy.path(), "git config remote.origin.url; git config user.name");
    assert_eq!(kept, "https://a.test/b.git\nMe\n");
}

#[test]
fn what_the_guest_does_in_git_never_comes_back() {
    let top = repositories("", "");
    let root = top.path().join("origin");
    let project = Project::open_with_ignored(&root).unwrap().with_history().unwrap();
    let changes = changes([
        file(".git/hooks/pre-commit", b"bad"),
        file(".git/moved", b"outside 2\n"),
        deleted("c", FileKind::File),
        file("in/.GIT/config", b"bad"),
    ]);
    assert!(project.left_out(&changes).is_empty());
    assert!(!String::from_utf8(project.patch(&changes).unwrap()).unwrap().contains("/.g"));
    assert_eq!(project.apply(&changes).unwrap(), 1);
    assert_eq!(sh(&root, "git status -s; find . -name pre-commit -o -name moved"), " D c\n");

    let plain = directory(&[]);
    assert_refused(Project::open(plain.path()).unwrap().with_history(), "not in a Git repository");
}
