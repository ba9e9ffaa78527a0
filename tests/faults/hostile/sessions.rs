//! A job with files or a diff, and a sandbox.

use std::io;
use std::time::Duration;

use oncevm_executor::{Error, Job, Mode, Sandbox, SandboxSpec, Status};
use oncevm_protocol::session::{Change, Entry, Kind, Reply};
use oncevm_protocol::{Exit, ToHost};

use super::script::*;
use super::{Arena, BRIEF, fatal_acts};

fn progress(stdout: &[u8], exit: Option<Exit>) -> (On, Act) {
    (On::Poll, reply(Reply::Progress { stdout, stderr: b"", dropped: [0; 2], exit }))
}

/// Its program succeeds, and what the host then reads begins with `first` and never ends.
fn endless(first: &[u8]) -> Job {
    job([
        progress(b"", Some(SUCCESS)),
        (On::Read, reply(Reply::Bytes(first, None))),
        (On::Next, reply(Reply::Bytes(&[b'1'; 1 << 14], None))),
    ])
}

fn file(path: &str, size: u64) -> Vec<u8> {
    let (path, mode, change) = (path.as_bytes(), Some(0o644), Some(Change::Added));
    frame(&Entry { path, kind: Kind::File, mode, target: b"", size, has_content: true, change })
}

fn silent(on: On) -> (On, Act) {
    (on, Act::Send(vec![9], 1))
}

pub(super) fn nonsense_and_reboots(arena: &Arena) {
    for (act, cause) in fatal_acts() {
        arena.ends(Status::Crashed, cause, job([(On::Poll, act)]).file("a", ""));
    }
    let plain_success = job([(On::Spawn, send(ToHost::Exit(SUCCESS)))]);
    // With no rule for a poll, its reply is of the wrong kind.
    for job in [plain_success, job([])] {
        arena.ends(Status::Crashed, "out of turn", job.file("a", ""));
    }
}

pub(super) fn silence_and_floods(arena: &Arena) {
    for rule in [silent(On::Spawn), progress(&[b'x'; 1 << 14], None)] {
        let job = job([rule]).file("a", "").wall_time(BRIEF).output_bytes(1000);
        assert!(arena.ends(Status::Timeout, "WallTimeLimit", job).stdout.len() <= 1000);
    }
    let function = endless(b"1").file("a", "").mode(Mode::Function).code("code");
    arena.ends(Status::LimitExceeded, "ResultTooLarge", function);
}

pub(super) fn false_diffs(arena: &Arena) {
    for first in [file("/workspace/../etc/passwd", 0), file("/huge", u64::MAX), vec![0xff; 4]] {
        let changes = arena.ends(Status::Ok, "", endless(&first).diff()).changes.unwrap();
        assert!(changes.is_truncated && changes.list.is_empty(), "{changes:?}");
    }
}

pub(super) fn false_displays(arena: &Arena) {
    let display = || (On::Poll, reply(Reply::Display));
    arena.ends(Status::Crashed, "out of turn", job([display()]).file("a", ""));
    let flood = |bytes, end| {
        let next = (On::Next, reply(Reply::Bytes(&[b'1'; 1 << 14], None)));
        let cell = job([display(), (On::Read, reply(Reply::Bytes(bytes, end))), next]);
        let run = arena.ends(
            Status::Timeout,
            "WallTime",
            cell.mode(Mode::Cell).code("").wall_time(BRIEF),
        );
        run.displays.len()
    };
    assert_eq!(flood(b"a/b 99999999999\n", None), 0);
    assert!(flood(b"a/b 1\n1", Some(true)) <= 1000);
}

pub(super) fn sandboxes(arena: &Arena) {
    // Returns why it ended. `job` hands over the script, and `then` meets it.
    let ending = |lifetime, job: Job, then: &dyn Fn(&Sandbox) -> Option<Error>| {
        arena.endure(|executor| {
            let sandbox = executor.sandbox(SandboxSpec::new("hostile").lifetime(lifetime)).unwrap();
            let outcome = sandbox.run(job).err().or_else(|| then(&sandbox));
            assert!(matches!(outcome, Some(Error::SandboxEnded { .. })), "{outcome:?}");
            sandbox.ending().unwrap().to_owned()
        })
    };
    let (long, short) = (Duration::from_secs(600), 3 * BRIEF);
    let list = |sandbox: &Sandbox| sandbox.list("/workspace").err();
    assert!(ending(long, endless(&file("/etc/passwd", 0)), &list).contains("malformed"));
    assert!(ending(long, job([(On::Poll, Act::Reboot)]), &list).contains("the guest"));

    arena.endure(|executor| {
        let (sandbox, shout) =
            (executor.sandbox(SandboxSpec::new("hostile")).unwrap(), "\x1b[2J\n");
        let refusal = reply(Reply::Failed(libc::EIO, &shout.repeat(1000)));
        sandbox.run(job([progress(b"", Some(SUCCESS)), (On::Read, refusal)])).unwrap();
        let error = list(&sandbox).unwrap().to_string();
        assert!(error.contains("[2J") && !error.contains(char::is_control) && error.len() < 2100);
    });

    // Only its lifetime bounds a sandbox that falls silent, or whose file has no end.
    let mute = job([progress(b"", Some(SUCCESS)), silent(On::Freeze)]);
    assert!(ending(short, mute, &|sandbox| sandbox.fork().err()).contains("lifetime"));
    let download = |sandbox: &Sandbox| match sandbox.read_file("a") {
        Ok(mut file) => io::copy(&mut file, &mut io::sink()).unwrap_err().downcast().ok(),
        Err(error) => Some(error),
    };
    assert!(ending(short, endless(b"1"), &download).contains("lifetime"));
}
