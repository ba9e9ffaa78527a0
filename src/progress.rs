//! Progress on standard error: bars on a terminal, and plain lines anywhere else.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use oncevm_executor::Progress;

const BAR: &str = "{spinner} {msg} [{bar:30}] {percent}% {elapsed}";
const SPINNER: &str = "{spinner} {msg} {elapsed}";
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Bars(Mutex<Option<ProgressBar>>, Lines);

impl Bars {
    fn replace(&self, next: Option<ProgressBar>) {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bar) = std::mem::replace(&mut *current, next) {
            bar.finish_and_clear();
            crate::tell(format_args!("{}: {:.1} s", bar.message(), bar.elapsed().as_secs_f64()));
        }
    }
}

impl Progress for Bars {
    fn step(&self, label: &str, total: Option<u64>) {
        self.finish();
        let template = if total.is_some() { BAR } else { SPINNER };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style.progress_chars("=> ")).with_message(label.to_owned());
        if io::stderr().is_terminal() {
            bar.enable_steady_tick(Duration::from_millis(200));
        } else {
            self.1.step(label, total);
        }
        self.replace(Some(bar));
    }

    fn advance(&self, done: u64) {
        let current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(bar) = &*current else { return };
        let quarters = |position: u64| (position * 4).checked_div(bar.length()?);
        if let Some(reached @ 1..4) = quarters(done)
            && bar.is_hidden()
            && Some(reached) > quarters(bar.position())
        {
            crate::tell(format_args!("{}: {}%", bar.message(), reached * 25));
        }
        bar.set_position(done);
    }

    fn finish(&self) {
        self.1.finish();
        self.replace(None);
    }
}

/// A line as each step begins, and more while it lasts. Several threads may each have a step.
#[derive(Default)]
pub(crate) struct Lines(Mutex<HashMap<ThreadId, Sender<()>>>);

impl Progress for Lines {
    fn step(&self, label: &str, _total: Option<u64>) {
        crate::tell(format_args!("{label}..."));
        let (label, started, (sender, ended)) = (label.to_owned(), Instant::now(), mpsc::channel());
        // Without a thread, only the reminders are lost.
        let _ = thread::Builder::new().name("oncevm-progress".into()).spawn(move || {
            while ended.recv_timeout(REMINDER_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                crate::tell(format_args!("{label}: {} s so far", started.elapsed().as_secs()));
            }
        });
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(thread::current().id(), sender);
    }

    fn advance(&self, _done: u64) {}

    fn finish(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&thread::current().id());
    }
}
