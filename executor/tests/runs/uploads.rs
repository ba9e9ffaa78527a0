//! An upload into a sandbox is atomic.

use std::io::{self, ErrorKind, Read};

use oncevm_executor::{Error, Sandbox, SandboxSpec};
use tar::{EntryType, Header};

use crate::support::*;

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(ErrorKind::ConnectionReset.into())
    }
}

fn start() -> Sandbox {
    EXECUTOR.sandbox(SandboxSpec::new("bash").file("a", "old").file("dir/b", "old")).unwrap()
}

fn read(sandbox: &Sandbox, path: &str) -> String {
    io::read_to_string(sandbox.read_file(path).unwrap()).unwrap()
}

#[track_caller]
fn assert_unchanged(sandbox: &Sandbox) {
    assert_eq!(summary(&sandbox.diff().unwrap()), [""; 0]);
}

/// Content that starts with `-> ` is a link's target.
fn archive(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in entries {
        let mut header = Header::new_gnu();
        header.set_mode(0o640);
        if let Some(target) = content.strip_prefix("-> ") {
            header.set_entry_type(EntryType::Symlink);
            header.set_size(0);
            builder.append_link(&mut header, name, target).unwrap();
        } else {
            header.set_size(content.len() as u64);
            builder.append_data(&mut header, name, content.as_bytes()).unwrap();
        }
    }
    builder.into_inner().unwrap()
}

#[test]
#[ignore = "moves many megabytes"]
fn an_upload_that_fails_or_runs_out_of_space_replaces_nothing() {
    let sandbox = start();
    for path in ["a", "new/deep/c"] {
        let error = sandbox.write_file(path, io::repeat(1).take(200_000).chain(Broken));
        assert!(matches!(error, Err(Error::File { .. })), "{error:?}");
    }
    assert_unchanged(&sandbox);

    // This leaves about 4 MiB.
    stdout_of(
        &sandbox,
        "head -c $(($(stat -f -c '%a * %S' /tmp) - (4 << 20))) /dev/zero >/dev/shm/filler",
    );
    let error = sandbox.write_file("a", io::repeat(1));
    assert!(matches!(error, Err(Error::Guest { kind: ErrorKind::StorageFull, .. })), "{error:?}");
    let job =
        shell("true").file("a", "new").file("large", vec![1; 5 << 20]).wall_time(LONG_TIMEOUT);
    assert_eq!(error_kind(&sandbox.run(job).unwrap()), "FilesTooLarge");
    assert_unchanged(&sandbox);
    sandbox.write_file("a", io::repeat(1).take(2 << 20)).unwrap();
}

#[test]
#[ignore = "works on many files"]
fn an_archive_that_is_cut_or_cannot_be_unpacked_changes_nothing() {
    let (sandbox, long) = (start(), "x".repeat(70_000));
    let entries =
        [("a", "new"), ("dir/b", "-> ../a"), ("new/link", "-> ../dir"), ("new/link/c", &long)];
    let whole = archive(&entries);
    // At the start, in a file, after an entry, in a header, and just before the end marker.
    for length in [0, 514, 1024, 1100, 70_000, whole.len() - 1024] {
        let error = sandbox.write_tar("", &whole[..length]).unwrap_err().to_string();
        assert!(error.contains("cut short"), "{length}: {error}");
    }
    for last in [("dir", "a file"), ("dir", "-> a"), ("new/link/c/d", "")] {
        let error = sandbox.write_tar("", &*archive(&[&entries[..], &[last]].concat()));
        assert!(matches!(error, Err(Error::Guest { .. })), "{error:?}");
    }
    // The two names are the same path, but only after `a` has been replaced.
    let clash = archive(&[("a", "new"), ("z", "-> dir"), ("z/c", ""), ("dir/c/d", "")]);
    assert!(sandbox.write_tar("", &*clash).is_err());
    assert_unchanged(&sandbox);

    sandbox.write_tar("", &*whole).unwrap();
    assert_eq!([read(&sandbox, "dir/b"), read(&sandbox, "dir/c")], ["new", &long]);
    let expected = [
        "Modified File /workspace/a",
        "Modified Symlink /workspace/dir/b",
        "Added File /workspace/dir/c",
        "Added Directory /workspace/new",
        "Added Symlink /workspace/new/link",
    ];
    assert_eq!(summary(&sandbox.diff().unwrap()), expected);

    // A file is written through a link, and keeps its mode.
    sandbox.write_file("dir/b", &b"newer"[..]).unwrap();
    assert_eq!((read(&sandbox, "a").as_str(), sandbox.list("").unwrap()[0].mode), ("newer", 0o640));
}
