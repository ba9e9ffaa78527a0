//! Tears used VMs down after the reply, on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use crate::admission::queue::Memory;
use crate::error::{Context, Error};
use crate::vm::Instance;

/// With this many VMs waiting to be freed, a run frees its own before it returns.
const MAX_DYING: usize = 8;

/// In the order in which they are dropped.
type Dying = (Arc<Instance>, Memory);

pub(crate) struct Reaper(Option<(SyncSender<Dying>, JoinHandle<()>)>);

impl Reaper {
    pub(crate) fn start() -> Result<Self, Error> {
        let (sender, receiver) = mpsc::sync_channel(MAX_DYING);
        let builder = thread::Builder::new().name("oncevm-reaper".into());
        let thread =
            builder.spawn(move || receiver.iter().for_each(drop)).context("start a thread")?;
        Ok(Self(Some((sender, thread))))
    }

    /// The memory counts as taken until the VM is gone.
    pub(crate) fn dispose(&self, instance: Arc<Instance>, memory: Memory) {
        if let Some((sender, _)) = &self.0 {
            // One that does not fit comes back in the error, and is dropped here.
            let _ = sender.try_send((instance, memory));
        }
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
