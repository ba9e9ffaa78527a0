//! Progress on standard error: bars on a terminal, and plain lines anywhere else.

use std::io::{self, IsTerminal};
use std::sync::Mutex;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use oncevm_executor::Progress;
use oncevm_server::{ProgressLines, lock};

use crate::output::notify;

const BAR: &str = "{spinner} {msg} [{bar:30}] {percent}% {elapsed}";
const SPINNER: &str = "{spinner} {msg} {elapsed}";

#[derive(Default)]
pub(crate) struct ProgressBars {
    current: Mutex<Option<ProgressBar>>,
    /// Used if standard error is not a terminal.
    lines: ProgressLines,
}

impl ProgressBars {
    fn replace(&self, next: Option<ProgressBar>) {
        if let Some(bar) = std::mem::replace(&mut *lock(&self.current), next) {
            bar.finish_and_clear();
            notify(format_args!("{}: {:.1} s", bar.message(), bar.elapsed().as_secs_f64()));
        }
    }
}

impl Progress for ProgressBars {
    fn step(&self, label: &str, total: Option<u64>) {
        self.finish();
        let template = if total.is_some() { BAR } else { SPINNER };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style.progress_chars("=> ")).with_message(label.to_owned());
        if io::stderr().is_terminal() {
            bar.enable_steady_tick(Duration::from_millis(200));
        } else {
            self.lines.step(label, total);
        }
        self.replace(Some(bar));
    }

    fn advance(&self, done: u64) {
        let current = lock(&self.current);
        let Some(bar) = &*current else { return };
        let quarters = |position: u64| (position * 4).checked_div(bar.length()?);
        if let Some(reached @ 1..4) = quarters(done)
            && bar.is_hidden()
            && Some(reached) > quarters(bar.position())
        {
            notify(format_args!("{}: {}%", bar.message(), reached * 25));
        }
        bar.set_position(done);
    }

    fn finish(&self) {
        self.lines.finish();
        self.replace(None);
    }
}
