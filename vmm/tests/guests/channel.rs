//! Bytes between the host's socket and the guest's vsock connection.

use std::io::{ErrorKind, Read, Write};
use std::thread;

use crate::code::TALLY;
use crate::harness::{Guest, QUIET_PERIOD, TIMEOUT, wait_until_no_cpu_is_used};

#[test]
fn bytes_sent_before_the_guest_connects_arrive_in_order() {
    let mut guest = Guest::boot(&TALLY.elf(0), |config| config).unwrap();
    guest.channel.write_all(&[1, 2, 3]).unwrap();
    guest.vm.resume().unwrap();
    assert_eq!([guest.read_sum(), guest.read_sum(), guest.read_sum()], [1, 3, 6]);
}

#[test]
fn bytes_sent_to_a_paused_guest_wait_for_it() {
    let mut guest = Guest::run(&TALLY);
    guest.add(1);
    guest.wait_for_halt();
    guest.channel.write_all(&[2]).unwrap();
    guest.channel.set_read_timeout(Some(QUIET_PERIOD)).unwrap();
    assert_eq!(guest.channel.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    guest.channel.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(guest.resumed().read_sum(), 3);
}

#[test]
fn a_channel_that_the_host_closed_keeps_no_thread_busy() {
    let mut guest = Guest::run(&TALLY);
    guest.add(1);
    guest.channel.write_all(&[1]).unwrap();
    let Guest { vm, channel } = guest;
    drop(channel);
    wait_until_no_cpu_is_used(&vm);
    assert_eq!(vm.wait(QUIET_PERIOD), None);
}

/// The channel's thread and the vCPU's raise the same line, and the guest waits for each edge.
#[test]
fn no_interrupt_is_lost_in_a_long_exchange() {
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut guest = Guest::run(&TALLY);
                for turn in 1..=500 {
                    assert_eq!(guest.add(1), turn);
                }
            });
        }
    });
}
