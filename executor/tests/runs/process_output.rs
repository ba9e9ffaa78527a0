//! Reading a background process's output does not consume it.

use std::time::Duration;

use oncevm_executor::{Error, Job, OutputOffset, Process, ProcessOutput};

use crate::sandboxes::read_until;
use crate::support::*;

/// All of its standard output from `offset` on, and the last read.
fn read_to_end(process: &Process, mut offset: OutputOffset) -> (Vec<u8>, ProcessOutput) {
    let mut stdout = Vec::new();
    loop {
        let output = process.read_at(offset, LONG_TIMEOUT).unwrap();
        assert!(!output.has_gap);
        stdout.extend(&output.stdout);
        offset = output.next_offset;
        if output.has_ended() {
            return (stdout, output);
        }
    }
}

#[test]
#[ignore = "starts processes, and saves a VM"]
fn output_can_be_read_again_from_any_offset_in_the_sandbox_and_its_copies() {
    let (sandbox, start) = (sandbox("bash"), OutputOffset::default());
    let cat = sandbox.spawn(Job::exec(["cat"])).unwrap();
    let first = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| cat.read_at(start, LONG_TIMEOUT));
        // A read that waits does not block another.
        assert_eq!(cat.read(Duration::from_millis(100)).unwrap(), ProcessOutput::default());
        // It ends in the middle of a character.
        cat.write(b"one \xe2\x98").unwrap();
        waiting.join().unwrap().unwrap()
    });
    assert_eq!((&*first.stdout, first.next_offset), (&b"one "[..], OutputOffset::new(4, 0)));
    assert_eq!(read_until(&cat, " "), "one ");
    cat.write(b"\x95").unwrap();
    cat.close_stdin().unwrap();
    assert_eq!(read_to_end(&cat, first.next_offset).0, "☕".as_bytes());

    let copy = sandbox.fork().unwrap();
    for cat in [&cat, &copy.process(cat.id()).unwrap()] {
        let (stdout, last) = read_to_end(cat, start);
        assert_eq!((&*stdout, last.exit_code), ("one ☕".as_bytes(), Some(0)));
        assert_eq!(read_until(cat, "☕"), "☕");
        let error = cat.read_at(OutputOffset::new(8, 0), LONG_TIMEOUT);
        assert!(matches!(error, Err(Error::InvalidRequest { .. })), "{error:?}");
    }
}

#[test]
#[ignore = "moves many megabytes"]
fn a_terminal_drops_nothing_and_old_output_that_was_read_makes_room() {
    let (sandbox, start) = (sandbox("bash"), OutputOffset::default());
    let script = "yes ☕☕☕☕☕☕☕☕☕☕ | tr -d '\\n' | head -c 1200000";
    let terminal = sandbox.spawn_on_terminal(shell(script), [80, 24]).unwrap();
    assert!(read_to_end(&terminal, start).0 == "☕".repeat(400_000).as_bytes());
    sandbox.remove_process(terminal.id()).unwrap();

    let flood = || sandbox.spawn(Job::exec(["head", "-c", "1000000", "/dev/zero"])).unwrap();
    let unread = flood();
    let read = Vec::from_iter((0..10).map(|_| {
        let process = flood();
        assert_eq!(read_to_end(&process, start).0.len(), 1_000_000);
        process
    }));
    assert!(read[0].read_at(start, LONG_TIMEOUT).unwrap().has_gap);
    for process in [&unread, &read[8]] {
        assert_eq!(read_to_end(process, start).0.len(), 1_000_000);
    }
}
