//! Small helpers for tests of any kind.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use oncevm_image::Store;

/// Only a failing test reaches this, so it is long enough for the slowest host.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Calls `poll` until it returns a value.
#[track_caller]
pub fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(started.elapsed() < TIMEOUT, "the condition was never met");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Polls until `condition` is true.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    eventually(|| condition().then_some(()));
}

/// Serializes the tests that measure this process, count its children or time a kill.
pub fn exclusive() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// The store that `ONCEVM_HOME` selects.
pub fn default_store() -> Store {
    Store::open(Store::default_path().unwrap()).unwrap()
}
