//! Ways to take part in a run while it goes on.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{EventfdFlags, eventfd};

use crate::error::{Attempt, Error};
use crate::output::{Chunk, Listener};

/// Live input, live output and cancellation, for [`crate::Executor::run_attached`].
#[derive(Default)]
pub struct Attach<'a> {
    pub(crate) stdin: Option<BorrowedFd<'a>>,
    pub(crate) listener: Option<Listener<'a>>,
    pub(crate) discards_output: bool,
    pub(crate) cancel: Option<Cancel>,
}

impl<'a> Attach<'a> {
    /// Nothing is attached yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forwards what can be read from `source` as it comes, after the job's own standard input.
    /// The run does not wait for its end.
    pub fn stdin(self, source: &'a impl AsFd) -> Self {
        Self { stdin: Some(source.as_fd()), ..self }
    }

    /// Hears output as it arrives. A slow listener slows the program, whose limits still hold.
    pub fn on_output(self, listener: impl FnMut(Chunk<'_>) + Send + 'a) -> Self {
        Self { listener: Some(Box::new(listener)), ..self }
    }

    /// Leaves output out of the [`crate::Run`]. It is then capped only if the job says so.
    pub fn discard_output(self) -> Self {
        Self { discards_output: true, ..self }
    }

    /// Ends the run as [`crate::Status::Cancelled`] when `cancel` fires.
    pub fn cancel(self, cancel: &Cancel) -> Self {
        Self { cancel: Some(cancel.clone()), ..self }
    }
}

impl fmt::Debug for Attach<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Attach").field("stdin", &self.stdin).finish_non_exhaustive()
    }
}

/// Cancels the runs that it is attached to, from any thread. Clones are the same switch.
#[derive(Clone, Debug)]
pub struct Cancel(Arc<(AtomicBool, OwnedFd)>);

impl Cancel {
    /// Fails only if the process is out of descriptors.
    pub fn new() -> Result<Self, Error> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(Arc::new((AtomicBool::new(false), event.to("make an event descriptor")?))))
    }

    /// Cancels runs that are under way, and any that it is attached to later.
    pub fn cancel(&self) {
        if !self.0.0.swap(true, Ordering::SeqCst) {
            // The first write to an event descriptor cannot fail.
            let _ = rustix::io::write(&self.0.1, &1u64.to_ne_bytes());
        }
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.0.load(Ordering::SeqCst)
    }

    /// Readable from the moment of cancelling.
    pub(crate) fn event(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}
