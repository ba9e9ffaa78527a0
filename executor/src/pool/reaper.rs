//! Tears down used VMs on a background thread, so that callers get their answer first.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use super::thread::Thread;
use crate::admission::queue::Memory;
use crate::error::{Context, Error};
use crate::vm::Instance;

/// With this many VMs waiting to be freed, a run frees its own before it returns.
const MAX_QUEUED: usize = 8;

pub(crate) struct Reaper {
    /// It is dropped first, which ends the thread. Each VM is dropped before its memory is released.
    sender: SyncSender<(Arc<Instance>, Memory)>,
    _thread: Thread,
}

impl Reaper {
    pub(crate) fn start() -> Result<Self, Error> {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED);
        let thread = Thread::spawn("oncevm-reaper", move || receiver.iter().for_each(drop));
        Ok(Self { sender, _thread: thread.context("start a thread")? })
    }

    /// The memory counts as taken until the VM is gone.
    pub(crate) fn dispose(&self, instance: Arc<Instance>, memory: Memory) {
        // If the channel is full, the VM comes back in the error and is dropped here.
        let _ = self.sender.try_send((instance, memory));
    }
}
