//! The progress of image builds, as lines in the log.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use oncevm_executor::Progress;

use crate::log::log;
use crate::util::lock;

const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

/// Prints a line when a step begins, and reminders while it lasts. Each thread has its own step.
#[derive(Default)]
pub struct ProgressLines(Mutex<HashMap<ThreadId, Sender<()>>>);

impl Progress for ProgressLines {
    fn step(&self, label: &str, _total: Option<u64>) {
        log(format_args!("{label}..."));
        let (label, started, (sender, ended)) = (label.to_owned(), Instant::now(), mpsc::channel());
        // Without a thread, only the reminders are lost.
        let _ = thread::Builder::new().name("oncevm-progress".into()).spawn(move || {
            while ended.recv_timeout(REMINDER_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                log(format_args!("{label}: {} s so far", started.elapsed().as_secs()));
            }
        });
        lock(&self.0).insert(thread::current().id(), sender);
    }

    fn advance(&self, _done: u64) {}

    fn finish(&self) {
        lock(&self.0).remove(&thread::current().id());
    }
}
