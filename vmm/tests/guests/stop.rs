//! However a guest behaves, it can be ended, and its own end is reported.

use std::io::Read;
use std::thread;

use oncevm_vmm::{Backend, Error, Stop};
use rustix::process::{Resource, Rlimit, Uid, getrlimit, setrlimit};
use rustix::thread::set_thread_res_uid;

use crate::code::{FAULT_BESIDE_A_BUSY_VCPU, HALT, SPIN, TRIPLE_FAULT};
use crate::harness::{Guest, QUIET_PERIOD, TIMEOUT, host, wait_until_no_cpu_is_used};

fn assert_stopped(guest: &mut Guest, reason: &Stop) {
    assert_eq!(guest.vm.wait(TIMEOUT).as_ref(), Some(reason));
    assert_eq!(guest.channel.read(&mut [0]).unwrap(), 0, "the channel is still open");
    let dir = tempfile::tempdir().unwrap();
    for result in [guest.vm.resume(), guest.vm.pause(), guest.vm.save(dir.path())] {
        assert!(matches!(&result, Err(Error::Stopped(told)) if told == reason), "{result:?}");
    }
}

#[test]
fn a_spinning_guest_runs_until_it_is_stopped() {
    let mut guest = Guest::run(&SPIN);
    guest.wait_for_console(|text| text == ".");
    assert_eq!(guest.vm.wait(QUIET_PERIOD), None);
    guest.vm.stop();
    assert_stopped(&mut guest, &Stop::Requested);
}

#[test]
fn a_halted_guest_waits_until_it_is_stopped() {
    let mut guest = Guest::run(&HALT);
    guest.wait_for_halt();
    guest.vm.resume().unwrap();
    assert_eq!(guest.vm.wait(QUIET_PERIOD), None);
    guest.vm.stop();
    assert_stopped(&mut guest, &Stop::Requested);
}

#[test]
fn a_guest_that_never_ran_can_be_stopped() {
    let mut guest = Guest::boot(&SPIN.elf(0), |config| config).unwrap();
    guest.vm.stop();
    assert_stopped(&mut guest, &Stop::Requested);
}

#[test]
fn dropping_ends_a_spinning_guest_and_a_vcpu_that_was_never_started() {
    let guest = Guest::run_with(&SPIN, |config| config.vcpus(2));
    guest.wait_for_console(|text| text == ".");
    let Guest { vm, mut channel } = guest;
    drop(vm);
    assert_eq!(channel.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_triple_fault_is_reported_and_remains_the_reason() {
    let mut guest = Guest::run(&TRIPLE_FAULT);
    let reason = guest.vm.wait(TIMEOUT).unwrap();
    match host().backend() {
        Backend::Software => assert!(matches!(reason, Stop::Reset | Stop::Unrunnable), "{reason}"),
        _ => assert_eq!(reason, Stop::Reset),
    }
    guest.vm.stop();
    assert_stopped(&mut guest, &reason);
}

#[test]
fn a_fault_on_one_vcpu_ends_the_others() {
    let guest = Guest::run_with(&FAULT_BESIDE_A_BUSY_VCPU, |config| config.vcpus(2));
    assert!(matches!(guest.vm.wait(TIMEOUT), Some(Stop::Reset | Stop::Unrunnable)));
    wait_until_no_cpu_is_used(&guest.vm);
}

#[test]
#[ignore = "needs root, and a standard KVM"]
fn in_the_rig_a_process_limit_that_leaves_kvm_no_thread_ends_the_vm() {
    host();
    let as_another_user = || {
        // The vCPU's thread inherits this user. The other tests run as root, whom no limit binds.
        let user = Uid::from_raw(4242);
        set_thread_res_uid(user, user, user).unwrap();
        let mut guest = Guest::boot(&TRIPLE_FAULT.elf(0), |config| config).unwrap();
        let limit = getrlimit(Resource::Nproc);
        setrlimit(Resource::Nproc, Rlimit { current: Some(1), ..limit }).unwrap();
        guest.vm.resume().unwrap();
        let reason = guest.vm.wait(TIMEOUT);
        setrlimit(Resource::Nproc, limit).unwrap();
        reason
    };
    // Before Linux 6.12, KVM's thread is the kernel's own, and no limit counts it.
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version = Vec::from_iter(release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok()));
    let expected = if version[..2] >= [6, 12][..] { Stop::ProcessLimit } else { Stop::Reset };
    assert_eq!(thread::spawn(as_another_user).join().unwrap(), Some(expected));
}
