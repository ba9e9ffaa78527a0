//! What becomes of a run and its processes when one of them is killed.

use std::process::Command;

use oncevm_test_support::processes::kill_child;

use crate::support::*;

#[test]
fn workers_die_with_their_executor() {
    let _alone = exclusive();
    let mut running = Running::start(&mut Command::new(ONCEVM));
    running.command.kill().unwrap();
    wait_until(|| has_ended(running.worker) && has_ended(running.launcher));
    assert_eq!(running.finish().0, None);
}

#[test]
fn a_run_whose_worker_is_killed_is_never_ok() {
    let _alone = exclusive();
    let running = Running::start(&mut Command::new(ONCEVM));
    assert!(kill_child(running.launcher, running.worker));
    let message = "oncevm: the VM's worker was killed by signal 9\n";
    assert_eq!(running.finish(), (Some(125), message.into()));
}

#[test]
fn workers_die_with_their_launcher() {
    let _alone = exclusive();
    let running = Running::start(&mut Command::new(ONCEVM));
    assert!(kill_child(running.command.id(), running.launcher));
    wait_until(|| has_ended(running.worker));
    assert_eq!(running.finish().0, Some(125));
}
