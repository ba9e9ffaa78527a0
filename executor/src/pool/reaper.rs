//! Tears down used VMs on a background thread, so that callers get their answer first.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use crate::admission::queue::Memory;
use crate::error::{Context, Error};
use crate::vm::Instance;

/// With this many VMs waiting to be freed, a run frees its own before it returns.
const MAX_QUEUED: usize = 8;

/// The VM is dropped before its memory is released.
type UsedVm = (Arc<Instance>, Memory);

pub(crate) struct Reaper(Option<(SyncSender<UsedVm>, JoinHandle<()>)>);

impl Reaper {
    pub(crate) fn start() -> Result<Self, Error> {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED);
        let builder = thread::Builder::new().name("oncevm-reaper".into());
        let thread =
            builder.spawn(move || receiver.iter().for_each(drop)).context("start a thread")?;
        Ok(Self(Some((sender, thread))))
    }

    /// The memory counts as taken until the VM is gone.
    pub(crate) fn dispose(&self, instance: Arc<Instance>, memory: Memory) {
        if let Some((sender, _)) = &self.0 {
            // If the channel is full, the VM comes back in the error and is dropped here.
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
