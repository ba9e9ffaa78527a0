//! An agent or a worker that lies, floods or dies, played by a thread.

use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use oncevm_protocol::Stream::Stdout;

use super::*;
use crate::guest::watchdog::Guest;

impl Guest for UnixStream {
    fn vcpus(&self) -> u8 {
        1
    }

    fn cpu_time(&self) -> Duration {
        Duration::ZERO
    }

    fn kill(&self) {
        self.shutdown(Shutdown::Both).unwrap();
    }
}

fn frame(message: &ToHost) -> Vec<u8> {
    let mut bytes = Vec::new();
    push(&mut bytes, message);
    bytes
}

/// The peer reads nothing, and sends `bytes` for as long as it can.
fn hear_for_ever(bytes: &[u8], wall: Duration) -> (End, Inbox<'static>) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let mut inbox =
        Inbox::new(|stream| Capture::new(stream, 10, true), Some((JobFile::Result, 10)));
    let input = vec![0; 8 << 20];
    let end = thread::scope(|scope| {
        scope.spawn(|| while !bytes.is_empty() && theirs.write_all(bytes).is_ok() {});
        let watchdog = Watchdog::start(&ours, wall, None, None);
        let end = converse(&ours, &watchdog, Outbox::new(Vec::new(), &input, None), &mut inbox);
        ours.kill();
        end
    });
    (end, inbox)
}

#[test]
fn silence_and_floods_end_at_the_time_limit_within_the_cap() {
    for bytes in
        [vec![], frame(&ToHost::Output(Stdout, &[])), frame(&ToHost::Output(Stdout, &[1; 9999]))]
    {
        let (end, inbox) = hear_for_ever(&bytes, Duration::from_millis(100));
        assert!(matches!(end, End::Stopped(StopReason::WallTime(_))));
        assert!(inbox.outputs.map(|output| output.finish().0.len()) <= [10, 0]);
    }
}

#[test]
fn files_are_capped_by_the_host() {
    for file in [JobFile::Result, JobFile::Error] {
        let (end, inbox) = hear_for_ever(&frame(&ToHost::File(file, &[1; 7])), Duration::MAX);
        assert!(matches!(end, End::TooLarge));
        assert!(inbox.collected.len() <= 10 && inbox.error_report.len() as u64 <= MAX_ERROR_BYTES);
    }
}

#[test]
fn nonsense_is_a_crash_and_its_text_is_tame() {
    for bytes in [
        vec![0xff; 4],
        vec![0; 4],
        frame(&ToHost::Ready),
        frame(&ToHost::File(JobFile::Program, b"unasked")),
        frame(&ToHost::Failure("\x1b[2J\nforged")),
    ] {
        let (end, _) = hear_for_ever(&bytes, Duration::MAX);
        assert!(matches!(end, End::Broken(text) if !text.contains(char::is_control)));
    }
}
