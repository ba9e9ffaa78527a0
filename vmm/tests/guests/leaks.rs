//! A dropped VM leaves nothing behind in the process.

use std::process::Command;
use std::{env, fs};

use crate::code::{TALLY, TRIPLE_FAULT};
use crate::harness::{Guest, TIMEOUT, eventually};

const ALONE: &str = "ONCEVM_TEST_ALONE";

/// Other tests open descriptors and start threads too, so this one runs again in its own process.
#[test]
fn many_vms_leave_no_descriptor_thread_or_mapping() {
    if env::var_os(ALONE).is_some() {
        return make_and_drop_vms();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "leaks::many_vms_leave_no_descriptor_thread_or_mapping"])
        .env(ALONE, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

fn make_and_drop_vms() {
    let count = |dir| fs::read_dir(dir).unwrap().count();
    let (descriptors, threads) = (count("/proc/self/fd"), count("/proc/self/task"));

    let mut original = Guest::run_with(&TALLY, |config| config.vcpus(2));
    original.add(1);
    let saved = original.save();
    let template = saved.template();
    for _ in 0..25 {
        drop(Guest::restore(&template).unwrap());
        assert_eq!(Guest::run_clone(&template).add(1), 2);
        let mut counted = Guest::run_clone(&template);
        counted.vm.counters().unwrap();
        counted.vm.stop();
    }
    Guest::run(&TRIPLE_FAULT).vm.wait(TIMEOUT).unwrap();
    Guest::boot(b"not a kernel", |config| config).unwrap_err();
    drop((original, template));

    assert_eq!(count("/proc/self/fd"), descriptors);
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("kvm-vcpu"), "{maps}");
    assert!(!maps.contains(saved.path("memory").to_str().unwrap()), "{maps}");
    // A thread stays listed for a moment after it is joined.
    eventually("the threads are gone", || count("/proc/self/task") == threads);
}
