//! A job without files, and a VM that waits in a pool.

use oncevm_executor::{Job, Mode, Status};
use oncevm_protocol::{JobFile, Stream, ToHost};

use super::script::*;
use super::{Arena, BRIEF, FLOOD_BYTES, fatal_acts};

fn doing(acts: impl IntoIterator<Item = Act>) -> Job {
    job(acts.into_iter().map(|act| (On::Start, act)))
}

fn function(acts: impl IntoIterator<Item = Act>) -> Job {
    doing(acts).mode(Mode::Function).code("code")
}

pub(super) fn nonsense_and_reboots(arena: &Arena) {
    for (act, cause) in fatal_acts() {
        arena.ends(Status::Crashed, cause, doing([act]));
    }
    let unasked = send(ToHost::File(JobFile::Program, b"unasked"));
    arena.ends(Status::Crashed, "out of turn", doing([unasked]));
}

pub(super) fn silence(arena: &Arena) {
    let half_a_frame = Act::Send(b"\x09\0\0\0\x01".into(), 1);
    arena.ends(Status::Timeout, "WallTimeLimit", doing([half_a_frame]).wall_time(BRIEF));
    let unread = doing([Act::Spin]).stdin(vec![0; 2 << 20]);
    arena.ends(Status::Timeout, "CpuTimeLimit", unread.cpu_time(BRIEF));
}

pub(super) fn floods(arena: &Arena) {
    let output = || ToHost::Output(Stream::Stdout, &[b'x'; 1 << 14]);
    let job = doing([flood(output(), FLOOD_BYTES >> 14), send(ToHost::Exit(SUCCESS))]);
    let run = arena.ends(Status::Ok, "", job.output_bytes(1000));
    assert_eq!((run.stdout.len(), run.stdout_truncated), (1000, true));

    for message in [output(), ToHost::File(JobFile::Error, &[])] {
        let job = doing([flood(message, FOR_EVER)]).wall_time(BRIEF);
        arena.ends(Status::Timeout, "WallTimeLimit", job);
    }
    for file in [JobFile::Error, JobFile::Result] {
        let job = function([flood(ToHost::File(file, &[b'1'; 1 << 14]), FOR_EVER)]);
        arena.ends(Status::LimitExceeded, "ResultTooLarge", job);
    }
}

/// The guest decides how its program ended, but not what the host measures or what a result is.
pub(super) fn false_successes(arena: &Arena) {
    let success = || send(ToHost::Exit(SUCCESS));
    let late = flood(ToHost::Output(Stream::Stdout, b"late"), FOR_EVER);
    let run = arena.ends(Status::Ok, "", doing([success(), late]));
    assert_eq!((&*run.stdout, run.usage.peak_memory_bytes), ("", u64::MAX));
    assert_eq!(Some(run.image), arena.executor.image("hostile").unwrap().digest);

    arena.ends(Status::Error, "MissingResult", function([success()]));
    let nested = flood(ToHost::File(JobFile::Result, &[b'['; 1000]), 100);
    arena.ends(Status::Error, "InvalidResult", function([nested, success()]));
}

/// The image's own script answers the pool's request with a flood.
pub(super) fn a_flood_in_the_pool(arena: &Arena) {
    let refusal = arena.endure(|executor| executor.keep_warm("hostile", 1)).unwrap_err();
    assert!(refusal.to_string().contains("out of turn"), "{refusal}");
    assert_eq!(arena.executor.waiting("hostile"), 0);
    arena.executor.keep_warm("hostile", 0).unwrap();
}
