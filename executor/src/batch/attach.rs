//! The hook, the listener and cancellation for a batch in progress.

use std::{fmt, io};

use super::CaseRun;
use crate::{Admitted, Attach, Cancel};

pub(super) type CaseListener<'a> = Box<dyn FnMut(&CaseRun) + Send + 'a>;

/// Results as they come, and cancellation, for [`crate::Executor::run_batch_attached`].
#[derive(Default)]
#[must_use]
pub struct BatchAttach<'a> {
    pub(crate) run: Attach<'a>,
    pub(super) on_case: Option<CaseListener<'a>>,
    pub(super) discards_cases: bool,
}

impl<'a> BatchAttach<'a> {
    /// Starts with nothing attached.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `hook` once, before a guest gets the program. If it fails, nothing runs.
    pub fn on_start(self, hook: impl FnOnce(&Admitted<'_>) -> io::Result<()> + Send + 'a) -> Self {
        Self { run: self.run.on_start(hook), ..self }
    }

    /// Calls `listener` once for each case, as it ends. With
    /// [`stop_on_failure`](crate::Batch::stop_on_failure), that is in the order of the cases. A slow
    /// listener delays later cases, and costs none of them its time.
    pub fn on_case(self, listener: impl FnMut(&CaseRun) + Send + 'a) -> Self {
        Self { on_case: Some(Box::new(listener)), ..self }
    }

    /// Leaves [`crate::BatchRun::cases`] empty, so that memory does not grow with the results.
    pub fn discard_cases(self) -> Self {
        Self { discards_cases: true, ..self }
    }

    /// Does for each case what [`Attach::result_as_text`] does.
    pub fn results_as_text(self) -> Self {
        Self { run: self.run.result_as_text(), ..self }
    }

    /// Ends the batch with [`crate::Error::Cancelled`] when `cancel` fires.
    pub fn cancel(self, cancel: &Cancel) -> Self {
        Self { run: self.run.cancel(cancel), ..self }
    }
}

impl fmt::Debug for BatchAttach<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("BatchAttach").finish_non_exhaustive()
    }
}
