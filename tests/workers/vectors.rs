//! A Linux program's vector registers, over a fork in the middle of its computation.

use oncevm_executor::{Executor, Job, Process, SandboxSpec};
use oncevm_test_support::{exclusive, tiny};

fn next_line(process: &Process) -> String {
    let mut text = String::new();
    while !text.ends_with('\n') {
        let output = process.read(std::time::Duration::from_secs(60)).unwrap();
        text += &String::from_utf8_lossy(&output.stdout);
        assert!(text.ends_with('\n') || !output.has_ended(), "it ended after {text:?}");
    }
    text
}

#[test]
#[ignore = "boots an image and saves a VM"]
fn a_computation_in_vector_registers_goes_on_in_each_copy() {
    let (_alone, dir) = (exclusive(), tempfile::tempdir().unwrap());
    let executor = Executor::builder().store(tiny::built(dir.path(), "").path()).start().unwrap();
    let original = executor.sandbox(SandboxSpec::new("tiny")).unwrap();
    let process = original.spawn(Job::exec(["/guest", "--vectors"])).unwrap();
    let kind = next_line(&process);
    println!("the program computes with {kind}");
    let is_intel_rig = std::env::var("ONCEVM_RIG_KIND").is_ok_and(|kind| kind == "intel");
    assert!(kind.starts_with("avx") || !is_intel_rig);

    let copy = original.fork().unwrap();
    for sandbox in [copy.fork().unwrap(), copy, original] {
        let own = sandbox.process(process.id()).unwrap();
        own.signal(libc::SIGTERM).unwrap();
        assert_eq!(next_line(&own), "right\n");
    }
}
