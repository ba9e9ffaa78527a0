//! What one clone writes reaches neither another nor the snapshot.

use std::fs::File;
use std::thread;

use oncevm_vmm::PageHints;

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
    let saved = Guest::boot(&WRITE_PAGES.elf(0), |config| config).unwrap().save();
    let faults_after = |pages: &[u32]| {
        let hints =
            PageHints { copied: pages.into(), mapped: pages.into(), ..PageHints::default() };
        let mut clone = Guest::restore(&saved.template().with_hints(hints)).unwrap();
        let counters = clone.vm.counters().unwrap();
        let mut clone = clone.resumed();
        clone.wait_for_halt();
        assert!((64..128).all(|page| clone.vm.written_pages().unwrap().contains(&page)));
        counters.get("pf_taken").unwrap()
    };
    let [plain, prefaulted] = [faults_after(&[]), faults_after(&Vec::from_iter(64..128))];
    let can_map = oncevm_vmm::Host::open().unwrap().can_prefault();
    println!("{plain} faults, and {prefaulted} with prefaulting; KVM can map ahead: {can_map}");
    assert!(!can_map || prefaulted + 48 <= plain, "the host may take back a few of the 64 pages");
}

#[test]
fn hints_and_clones_made_ahead_change_nothing_that_a_guest_reads() {
    let mut original = Guest::run(&TALLY);
    original.add(100);
    let saved = original.save();
    // The guest writes to one of the huge pages, where the host has them.
    for copied in [Vec::new(), vec![300, 301, 1 << 20, u32::MAX]] {
        let mapped = Vec::from_iter((0..1024).chain([1 << 20]));
        let hints =
            PageHints { copied: copied.clone(), mapped, huge: vec![0, 512], traced: Vec::new() };
        let template = saved.template().with_hints(hints);
        for _ in 0..2 {
            template.premap().unwrap();
            template.create_vm_ahead().unwrap();
            let (mut first, mut second) =
                (Guest::run_clone(&template), Guest::run_clone(&template));
            assert_eq!([first.add(1), second.add(20), first.add(1)], [101, 120, 102]);
            let written = first.vm.written_pages().unwrap();
            assert!(copied.iter().take(2).all(|page| written.contains(page)), "{written:?}");
            assert!(written.len() < 32, "{written:?}");
        }
    }
    saved.template().verify().unwrap();
}

#[test]
fn tracing_tells_the_pages_that_a_guest_uses_from_their_neighbours() {
    let mut original = Guest::run(&TALLY);
    original.add(100);
    let saved = original.save();
    let page_map = File::open("/proc/self/pagemap").unwrap();
    let mapped_with = |traced| {
        let template = saved.template().with_hints(PageHints { traced, ..PageHints::default() });
        let mut clone = Guest::run_clone(&template);
        assert_eq!(clone.add(1), 101);
        let mapped = clone.vm.mapped_pages(&page_map).unwrap();
        let is_mapped = |page: &u32| mapped.iter().any(|range| range.contains(page));
        assert!(clone.vm.written_pages().unwrap().iter().all(is_mapped));
        mapped
    };
    let with_neighbours = mapped_with(Vec::new());
    let exact = mapped_with(with_neighbours.clone());
    let [all, used] = [with_neighbours, exact].map(|it| it.into_iter().flatten().count());
    assert!(used < all, "{used} pages were used, and {all} mapped");
}
