//! The TSC and its timer, over a restore.

use kvm_ioctls::{Cap, Kvm};

use crate::bad_snapshots::rewritten;
use crate::code::WAIT_FOR_AN_UNARMED_TIMER;
use crate::harness::{Guest, assert_refused};

#[test]
fn a_timer_that_was_saved_with_no_deadline_fires_once() {
    let mut original = Guest::run(&WAIT_FOR_AN_UNARMED_TIMER);
    assert_eq!(original.wait_for_halt(), "");
    let mut clone = Guest::run_clone(&original.save().template());
    clone.wait_for_console(|text| !text.is_empty());
    assert_eq!(clone.wait_for_halt(), ".");
}

/// No rig has two frequencies, so the saved one is changed: it comes last but for the boot's ID.
#[test]
fn a_snapshot_with_another_tsc_frequency_is_scaled_or_refused() {
    let kvm = Kvm::new().unwrap();
    let khz = kvm.create_vm().unwrap().create_vcpu(0).unwrap().get_tsc_khz().unwrap();
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let from_another_host = |other_khz: u32| {
        rewritten(|machine| {
            let ours = postcard::to_stdvec(&(khz, &boot_id)).unwrap();
            let start = machine.strip_suffix(&*ours).unwrap().len();
            machine.splice(start.., postcard::to_stdvec(&(other_khz, "another boot")).unwrap());
        })
    };
    Guest::run_clone(&from_another_host(khz + 3).template()).wait_for_halt();

    let slower = from_another_host(khz / 10 * 9);
    if kvm.check_extension(Cap::TscControl) {
        let mut clone = Guest::run_clone(&slower.template());
        clone.wait_for_halt();
        let again = oncevm_snapshot::Snapshot::open(clone.save().0.path()).unwrap();
        assert!(
            again.machine().ends_with(&postcard::to_stdvec(&(khz / 10 * 9, &boot_id)).unwrap())
        );
    } else {
        assert_refused(slower.open([]), &format!("this host can only give it {khz}"));
    }
}
