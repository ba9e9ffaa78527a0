//! Shows the current step on standard error.

use indicatif::{ProgressBar, ProgressDrawTarget};
use oncevm_executor::Progress;

/// A line for each step, and on a terminal a bar below it.
pub(crate) struct Bars(ProgressBar);

impl Default for Bars {
    fn default() -> Self {
        Self(ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr()))
    }
}

impl Progress for Bars {
    fn step(&self, label: &str, total: Option<u64>) {
        self.finish();
        crate::tell(format_args!("{label}..."));
        if let Some(total) = total {
            self.0.reset();
            self.0.set_length(total);
        }
    }

    fn advance(&self, done: u64) {
        self.0.set_position(done);
    }

    fn finish(&self) {
        self.0.finish_and_clear();
    }
}
