//! What one clone writes reaches neither another nor the snapshot.

use std::thread;

use crate::code::{TALLY, WRITE_PAGES};
use crate::harness::Guest;

#[test]
fn clones_share_nothing_that_they_write() {
    // From zero, the sum's page is a hole in the memory file.
    for start in [0, 100] {
        let mut original = Guest::run(&TALLY);
        let start = original.add(start);
        let saved = original.save();
        let files = || ["state", "memory"].map(|file| saved.read(file));
        let before = files();
        let template = saved.template();

        let (mut first, mut second) = (Guest::run_clone(&template), Guest::run_clone(&template));
        assert_eq!(first.add(1), start + 1);
        assert_eq!(second.add(20), start + 20);
        assert_eq!(original.resumed().add(50), start + 50);
        assert_eq!(first.add(1), start + 2);
        drop((first, second));

        assert_eq!(Guest::run_clone(&template).add(0), start);
        assert!(files() == before, "the snapshot has changed");
        template.verify().unwrap();
    }
}

#[test]
fn threads_restore_from_one_template_at_once() {
    let mut original = Guest::run(&TALLY);
    original.add(100);
    let template = &original.save().template();
    thread::scope(|scope| {
        for step in 1..=4 {
            scope.spawn(move || {
                let mut clone = Guest::run_clone(template);
                for turn in 1..=10 {
                    assert_eq!(clone.add(step), 100 + turn * u64::from(step));
                }
            });
        }
    });
}

#[test]
fn a_clone_outlives_its_template_and_the_files() {
    let mut original = Guest::run(&TALLY);
    original.add(1);
    let clone = Guest::restore(&original.save().template()).unwrap();
    drop(original);
    assert_eq!(clone.resumed().add(1), 2);
}

#[test]
fn where_kvm_can_map_pages_ahead_a_prefaulted_page_costs_no_exit() {
    let template = Guest::boot(&WRITE_PAGES.elf(0), |config| config).unwrap().save().template();
    let faults_after = |pages: &[u32]| {
        let mut clone = Guest::restore(&template).unwrap();
        let counters = clone.vm.counters().unwrap();
        clone.vm.prefault(pages).unwrap();
        let mut clone = clone.resumed();
        clone.wait_for_halt();
        assert!((64..128).all(|page| clone.vm.written_pages().unwrap().contains(&page)));
        counters.get("pf_taken").unwrap()
    };
    let [plain, prefaulted] = [faults_after(&[]), faults_after(&Vec::from_iter(64..128))];
    let vm = kvm_ioctls::Kvm::new().unwrap().create_vm().unwrap();
    let can_map = vm.check_extension_raw(kvm_bindings::KVM_CAP_PRE_FAULT_MEMORY.into()) > 0;
    println!("{plain} faults, and {prefaulted} with prefaulting; KVM can map ahead: {can_map}");
    assert!(!can_map || prefaulted + 48 <= plain, "the host may take back a few of the 64 pages");
}
