//! A sandbox, which only its lifetime bounds.

use std::io;
use std::time::Duration;

use oncevm_executor::{Error, Job, Sandbox, SandboxSpec};
use oncevm_protocol::query::{FileEvent, FileEventKind};
use oncevm_protocol::{Channel, Reply};

use super::harness::{Harness, SHORT_TIMEOUT};
use super::script::*;

pub(super) fn lies_and_silence(harness: &Harness) {
    // Returns why it ended. `job` delivers the script, and `then` sets it off.
    let ending = |lifetime, job: Job, then: &dyn Fn(&Sandbox) -> Option<Error>| {
        harness.bounded(|executor| {
            let sandbox = executor.sandbox(SandboxSpec::new("hostile").lifetime(lifetime)).unwrap();
            let outcome = sandbox.run(job).err().or_else(|| then(&sandbox));
            assert!(matches!(outcome, Some(Error::SandboxEnded { .. })), "{outcome:?}");
            sandbox.ending().unwrap().to_owned()
        })
    };
    let (long, short) = (Duration::from_secs(600), 3 * SHORT_TIMEOUT);
    let list = |sandbox: &Sandbox| sandbox.list("/workspace").err();
    assert!(ending(long, endless_read(&file("/etc/passwd", 0)), &list).contains("malformed"));
    assert!(ending(long, job([(On::Run, Act::Reboot)]), &list).contains("the guest"));

    harness.bounded(|executor| {
        let sandbox = executor.sandbox(SandboxSpec::new("hostile")).unwrap();
        let refusal = reply(Reply::Failed(libc::EIO, &"\x1b[2J\n".repeat(1000)));
        sandbox.run(job(success().chain([(On::Read, refusal)]))).unwrap();
        let error = list(&sandbox).unwrap().to_string();
        assert!(error.contains("[2J") && !error.contains(char::is_control) && error.len() < 2100);
    });

    let silent = job(success().chain([(On::Freeze, Act::Send(vec![9], 1))]));
    assert!(ending(short, silent, &|sandbox| sandbox.fork().err()).contains("lifetime"));
    let download = |sandbox: &Sandbox| match sandbox.read_file("a") {
        Ok(mut file) => io::copy(&mut file, &mut io::sink()).unwrap_err().downcast().ok(),
        Err(error) => Some(error),
    };
    assert!(ending(short, endless_read(b"1"), &download).contains("lifetime"));
}

pub(super) fn false_answers(harness: &Harness) {
    // Returns the error of a request for events, and whether the sandbox has survived it.
    let outcome = |rules: Vec<(On, Act)>| {
        harness.bounded(|executor| {
            let sandbox = executor.sandbox(SandboxSpec::new("hostile")).unwrap();
            sandbox.run(job(success().chain(rules))).unwrap();
            let error = sandbox.file_events(1, Duration::ZERO).unwrap_err();
            (error.to_string(), sandbox.ending().is_none())
        })
    };
    let event = |path: &[u8]| frame(&FileEvent { path: path.into(), kind: FileEventKind::Created });
    let too_long = u32::MAX.to_le_bytes().to_vec();
    for bytes in [event(b"../a"), event(b"/a"), event(b"a\0"), frame(&200u8), too_long] {
        let replies = [Reply::Data(Channel::Bytes, &bytes), Reply::Done];
        let (error, survives) = outcome(replies.map(|it| (On::Ask, reply(it))).into());
        assert!(error.contains("malformed") && !survives, "{error}");
    }
    // 32 of these are half a window, which earns the credit for the next.
    let many = event(b"ab").repeat(512);
    let endless =
        [On::Ask, On::Credit].map(|on| (on, repeat(Reply::Data(Channel::Bytes, &many), 32)));
    assert!(outcome(endless.into()).0.contains("too much to list"));
}
