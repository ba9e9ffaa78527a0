//! A reader that follows a background process, and misses none of its output.

use std::time::Duration;

use oncevm_protocol::Request;

use super::process_output::{OutputOffset, ProcessOutput};
use super::processes::Process;
use crate::scheduler::{Scheduler, block_on};
use crate::{Error, lock};

/// While this exists, its process waits when 1 MiB of its output is unread. Afterwards the oldest
/// output is dropped again, even on a terminal.
#[derive(Debug)]
pub struct Attachment {
    pub(crate) process: Process,
    offset: OutputOffset,
}

impl Process {
    /// Follows its output from [`Self::offset`] on. That moves along, so a later attachment goes on
    /// where this one stopped. It does not wait for the guest, so async code may call it.
    pub fn attach(&self) -> Result<Attachment, Error> {
        let mut holding = lock(&self.0.holding);
        if !holding.is_held {
            self.0.activity.session.send(Request::HoldOutput(self.id(), true))?;
        }
        (holding.is_held, holding.attachments) = (true, holding.attachments + 1);
        Ok(Attachment { process: self.clone(), offset: self.offset() })
    }

    /// Whether it has an [`Attachment`].
    pub fn is_attached(&self) -> bool {
        lock(&self.0.holding).attachments > 0
    }
}

impl Attachment {
    /// Like [`Process::read`].
    pub fn read(&mut self, timeout: Duration) -> Result<ProcessOutput, Error> {
        block_on(self.read_on(&Scheduler::Thread, timeout))
    }

    pub(crate) async fn read_on(
        &mut self,
        scheduler: &Scheduler,
        timeout: Duration,
    ) -> Result<ProcessOutput, Error> {
        let output = self.process.read_on(scheduler, Some(self.offset), timeout).await?;
        self.offset = output.next_offset;
        let shared = &mut lock(&self.process.0.reading).offset;
        shared.stdout = shared.stdout.max(self.offset.stdout);
        shared.stderr = shared.stderr.max(self.offset.stderr);
        Ok(output)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Self { process, .. } = self;
        let mut holding = lock(&process.0.holding);
        holding.attachments -= 1;
        if holding.attachments == 0 && !process.has_ended() {
            holding.is_held = false;
            // It fails only if the sandbox has ended.
            let _ = process.0.activity.session.send(Request::HoldOutput(process.id(), false));
        }
    }
}
