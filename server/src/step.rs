//! The step that a build has reached, for a client that waits.

use oncevm_executor::Progress;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::watch;

/// What a build is doing.
#[derive(Clone, Default, Serialize, JsonSchema)]
pub(crate) struct Step {
    /// Such as `Downloading packages`.
    pub(crate) step: String,
    /// How far the step is towards `total`.
    done: u64,
    /// The step's size, if that is known.
    total: Option<u64>,
}

/// Keeps only the latest step, so a slow client never holds a build up.
#[derive(Clone, Default)]
pub(crate) struct LatestStep(pub(crate) watch::Sender<Step>);

impl Progress for LatestStep {
    fn step(&self, label: &str, total: Option<u64>) {
        // A reason in parentheses is for the operator, and may name the host's files.
        let step = label.split_once(" (").map_or(label, |(what, _)| what).into();
        self.0.send_replace(Step { step, done: 0, total });
    }

    fn advance(&self, done: u64) {
        self.0.send_modify(|step| step.done = done);
    }

    fn finish(&self) {}
}
