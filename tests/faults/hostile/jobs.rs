//! A job that has the VM to itself, and a VM that waits in a pool.

use oncevm_executor::{Job, Mode, Status};
use oncevm_protocol::{Channel, NO_REPLY, Reply};

use super::harness::{Harness, SHORT_TIMEOUT};
use super::script::*;

fn doing(acts: impl IntoIterator<Item = Act>) -> Job {
    job(acts.into_iter().map(|act| (On::Run, act)))
}

fn as_function(job: Job) -> Job {
    job.mode(Mode::Function).code("code")
}

pub(super) fn nonsense_and_reboots(harness: &Harness) {
    let long_text = "\x1b[2J\n".repeat(1000);
    for (act, cause) in [
        (Act::Send(b"\x03\0\0\0\xff\xff\xff".into(), FOR_EVER), "a frame is malformed"),
        (Act::Send(u32::MAX.to_le_bytes().into(), FOR_EVER), "4294967295 bytes is too long"),
        (Act::Send(frame(&(u32::MAX, Reply::Done)), FOR_EVER), "out of turn"),
        (
            Act::Send(frame(&(NO_REPLY, Reply::Failed(0, &long_text))), 1),
            "the guest's agent failed",
        ),
        (reply(Reply::Done), "out of turn"),
        (reply(Reply::Data(Channel::Result, b"unasked")), "out of turn"),
        (reply(Reply::EndOfDisplay), "out of turn"),
        (Act::HangUp, "closed its connection"),
        (Act::Reboot, "the guest"),
        (Act::Die, "the guest"),
    ] {
        harness.expect(Status::Crashed, cause, doing([act]));
    }
}

pub(super) fn silence(harness: &Harness) {
    // An exit does not lift the limit of a VM that has no diff to send.
    for act in [Act::Send(b"\x09\0\0\0\x01".into(), 1), reply(SUCCESS)] {
        harness.expect(Status::Timeout, "WallTimeLimit", doing([act]).wall_time(SHORT_TIMEOUT));
    }
    let unread = doing([Act::Spin]).stdin(vec![0; 2 << 20]);
    harness.expect(Status::Timeout, "CpuTimeLimit", unread.cpu_time(SHORT_TIMEOUT));
}

pub(super) fn floods(harness: &Harness) {
    let output = repeat(Reply::Data(Channel::Stdout, &[b'x'; 1 << 14]), 15);
    let finite = doing([output, reply(SUCCESS), reply(Reply::Done)]);
    let run = harness.expect(Status::Ok, "", finite.output_bytes(1000));
    assert_eq!((run.stdout.len(), run.stdout_truncated), (1000, true));

    let output = job(endless(On::Run, Channel::Stdout)).wall_time(SHORT_TIMEOUT).output_bytes(1000);
    assert!(harness.expect(Status::Timeout, "WallTimeLimit", output).stdout.len() <= 1000);
    for channel in [Channel::Error, Channel::Result] {
        let rules = [(On::Run, reply(SUCCESS))].into_iter().chain(endless(On::Run, channel));
        harness.expect(Status::LimitExceeded, "ResultTooLarge", as_function(job(rules)));
    }
}

/// The guest decides how its program ended, but not what the host measures or what a result is.
pub(super) fn false_successes(harness: &Harness) {
    let late = repeat(Reply::Data(Channel::Stdout, b"late"), FOR_EVER);
    let run = harness.expect(Status::Ok, "", doing([reply(SUCCESS), reply(Reply::Done), late]));
    assert_eq!((&*run.stdout, run.usage.peak_memory_bytes), ("", u64::MAX));
    assert_eq!(Some(run.image), harness.executor.image("hostile").unwrap().digest);

    harness.expect(Status::Error, "MissingResult", as_function(job(success())));
    let nested = repeat(Reply::Data(Channel::Result, &[b'['; 1000]), 100);
    let nested = doing([reply(SUCCESS), nested, reply(Reply::Done)]);
    harness.expect(Status::Error, "InvalidResult", as_function(nested));
}

pub(super) fn false_diffs(harness: &Harness) {
    for first in [file("/workspace/../etc/passwd", 0), file("/huge", u64::MAX), vec![0xff; 4]] {
        let changes = harness.expect(Status::Ok, "", endless_read(&first).diff()).changes.unwrap();
        assert!(changes.is_truncated && changes.list.is_empty(), "{changes:?}");
    }
}

pub(super) fn false_displays(harness: &Harness) {
    let displays = |job: Job| {
        let cell = job.mode(Mode::Cell).code("").wall_time(SHORT_TIMEOUT);
        harness.expect(Status::Timeout, "WallTime", cell).displays.len()
    };
    assert_eq!(displays(job(endless(On::Run, Channel::Display))), 0);
    let many = repeat(Reply::Data(Channel::Display, b"a/b 1\n1"), 1001);
    assert_eq!(displays(doing([many, reply(Reply::EndOfDisplay)])), 0);
}

/// The image's own script answers the pool's request with a flood.
pub(super) fn a_flood_in_the_pool(harness: &Harness) {
    let refusal = harness.bounded(|executor| executor.keep_warm("hostile", 1)).unwrap_err();
    assert!(refusal.to_string().contains("more than it was asked for"), "{refusal}");
    assert_eq!(harness.executor.waiting("hostile"), 0);
    harness.executor.keep_warm("hostile", 0).unwrap();
}
