//! Copies of a running sandbox.

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oncevm_image::TempDir;
use oncevm_protocol::{NO_REPLY, Request};
use oncevm_worker::Guest;

use super::activity::Active;
use super::contexts::InheritedContexts;
use super::processes::InheritedProcess;
use super::{Baseline, Process, Reserved, Sandbox, SharedSettings, Start};
use crate::admission::disk_shares::Reservation;
use crate::admission::queue::Slot;
use crate::guest::{GRACE, encode, set_time};
use crate::images::golden::BuildContext;
use crate::saved::own_size;
use crate::scheduler::{Scheduler, block_on};
use crate::shared::Shared;
use crate::vm::VmFactory;
use crate::{Error, lock, random};

/// A saved sandbox: its memory, processes, files and scratch disk.
///
/// It stays on the store's disk until it and every sandbox started from it are dropped.
#[derive(Clone)]
pub struct Checkpoint {
    saved: Arc<Saved>,
    /// Separate from `saved`, so that a copy releases it when it ends and not only when it is
    /// dropped.
    disk: Option<Arc<Reservation>>,
}

pub(super) struct Saved {
    factory: VmFactory,
    _directory: TempDir,
    settings: Arc<SharedSettings>,
    state: HostState,
    grants: Vec<String>,
    times: (Duration, Duration),
}

/// What the host knew of a sandbox when its VM was saved.
pub(super) struct HostState {
    pub(super) processes: Vec<InheritedProcess>,
    pub(super) contexts: InheritedContexts,
    /// No request has had a higher tag.
    pub(super) last_number: u32,
    pub(super) baseline: Baseline,
}

/// What a checkpoint must have before the sandbox is paused.
pub(crate) struct CheckpointPermit {
    disk: Option<Reservation>,
    runner_lock: Vec<Slot>,
    _active: Active,
}

impl Sandbox {
    /// Saves the running sandbox, which is paused meanwhile. It first waits for a cell to end.
    pub fn checkpoint(&self) -> Result<Checkpoint, Error> {
        self.save(block_on(self.wait_to_save(&Scheduler::Thread))?)
    }

    pub(crate) async fn wait_to_save(
        &self,
        scheduler: &Scheduler,
    ) -> Result<CheckpointPermit, Error> {
        let _active = self.activity.begin()?;
        let (admission, tenant) = (&self.shared().admission, self.tenant());
        let scratch_mib = self.settings.base.guest.scratch_mib.unwrap_or(0);
        let max_mib = self.memory_mib() + u64::from(scratch_mib);
        let disk = admission.disk_shares.reserve(tenant, "a checkpoint", max_mib)?;
        admission.spend(tenant)?;
        let runner_lock = self.lock_runners(scheduler).await?;
        Ok(CheckpointPermit { disk, runner_lock, _active })
    }

    pub(crate) fn save(&self, permit: CheckpointPermit) -> Result<Checkpoint, Error> {
        let CheckpointPermit { mut disk, runner_lock, _active } = permit;
        let BuildContext { host, store, isolation, .. } = &self.shared().context;
        let directory = store.temp_dir()?;
        let guest = Guest { snapshot: directory.path().into(), ..self.settings.base.guest.clone() };
        let state = self.save_vm(directory.path(), None, Ok)?;
        drop(runner_lock);
        if let Some(disk) = &mut disk {
            disk.shrink_to(own_size(directory.path()).div_ceil(1 << 20));
        }
        let saved = Arc::new(Saved {
            factory: VmFactory::open(guest, host, store, isolation)?,
            _directory: directory,
            settings: self.settings.clone(),
            state,
            grants: self.grants().into(),
            times: self.times(),
        });
        Ok(Checkpoint { saved, disk: disk.map(Arc::new) })
    }

    /// Saves the VM into `directory`, and with `files` what a boot needs to get its files back.
    /// The VM runs on after `then`, unless that ends the session. The caller has the runner's lock.
    pub(super) fn save_vm<T>(
        &self,
        directory: &Path,
        files: Option<(&mut File, u64)>,
        then: impl FnOnce(HostState) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let spawning = lock(&self.spawning);
        let (outcome, resumed) = self.session.frozen(files, || {
            let state = HostState {
                processes: lock(&self.processes).values().map(Process::inherited).collect(),
                contexts: self.contexts.inherited(),
                last_number: self.session.number(),
                baseline: self.baseline(),
            };
            let saved = self.instance.save(&self.settings.base.guest, directory);
            let outcome = saved.and_then(|()| then(state));
            (outcome, if self.is_paused() { Ok(()) } else { self.instance.resume() })
        })?;
        drop(spawning);
        outcome.and_then(|value| resumed.map(|()| value)).or_else(|error| {
            // The sandbox survives a full disk, but after a worker's failure it may never answer.
            let _limit = self.session.deadline(GRACE, "it did not resume after a failed save");
            self.session.call(Request::Sync).and(Err(error))
        })
    }

    /// Starts a sandbox from the snapshot that [`Self::save_vm`] made.
    pub(super) fn start_copy(
        start: Start,
        factory: &VmFactory,
        state: &HostState,
    ) -> Result<Self, Error> {
        let mut frames = Vec::new();
        for request in [random::seed()?, set_time(), Request::Thaw { is_copy: true }] {
            encode(&(NO_REPLY, request), &mut frames);
        }
        let instance = factory.restore_with(&frames)?;
        let sandbox = Self::start(start, instance, state.last_number, |_, _| Ok(()))?;
        let _active = sandbox.activity.begin()?;
        let adopted = state.processes.iter().map(|it| Process::new(it.clone(), &sandbox));
        lock(&sandbox.processes).extend(adopted.map(|process| (process.id(), process)));
        sandbox.session.flush();
        sandbox.contexts.adopt(state.contexts.clone());
        sandbox.set_baseline(state.baseline.clone());
        // The original may have been running a job.
        sandbox.remove_source();
        Ok(sandbox)
    }

    /// Starts one copy. For several, start them from one [`Self::checkpoint`].
    pub fn fork(&self) -> Result<Sandbox, Error> {
        self.check_room(1)?;
        self.checkpoint()?.start()
    }

    /// Fails if `count` copies could never exist beside this sandbox, or could not start now.
    #[doc(hidden)]
    pub fn check_forks(&self, count: usize) -> Result<(), Error> {
        let (shared, tenant) = (self.shared(), self.tenant());
        let scratch_mib = self.settings.base.guest.scratch_mib;
        let limit = (shared.admission.sandboxes.limit(tenant, self.memory_mib()))
            .min(shared.admission.disk_shares.max_scratch_disks(tenant, scratch_mib));
        if count >= limit {
            let problem = format!("the limit is {limit} such sandboxes at once, with the original");
            return Err(Error::invalid("count", problem));
        }
        self.check_room(count)
    }

    /// Fails if `count` copies could not start now, so that the sandbox is not saved in vain.
    pub(crate) fn check_room(&self, count: usize) -> Result<(), Error> {
        let take = |_| self.shared().admission.sandboxes.take(self.tenant(), self.memory_mib());
        (0..count).map(take).collect::<Result<Vec<_>, _>>().map(drop)
    }

    fn memory_mib(&self) -> u64 {
        self.settings.base.guest.memory_mib.into()
    }
}

impl Checkpoint {
    /// Starts an independent copy, with its own id, lifetime and entropy.
    pub fn start(&self) -> Result<Sandbox, Error> {
        block_on(self.start_on(&Scheduler::Thread))
    }

    pub(crate) async fn start_on(&self, scheduler: &Scheduler) -> Result<Sandbox, Error> {
        self.shared().admission.spend(&self.saved.settings.tenant)?;
        self.start_copy(scheduler).await
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.saved.settings.shared
    }

    /// The caller has counted the copy against the tenant's rate limit.
    pub(crate) async fn start_copy(&self, scheduler: &Scheduler) -> Result<Sandbox, Error> {
        // The tenant's images may have changed since the original started.
        let SharedSettings { tenant, base, .. } = &*self.saved.settings;
        self.shared().provider.check_image(tenant, base.image.name(), &base.image)?;
        let (checkpoint, reserved) = (self.clone(), self.saved.settings.reserve(scheduler).await?);
        scheduler.blocking(move || checkpoint.restore(reserved)).await
    }

    fn restore(&self, reserved: Reserved) -> Result<Sandbox, Error> {
        let Saved { factory, settings, state, grants, times, .. } = &*self.saved;
        let start = Start { settings, reserved, identity: None, grants, times: *times };
        let mut sandbox = Sandbox::start_copy(start, factory, state)?;
        sandbox.session.hold_until_end(self.disk.clone());
        sandbox.checkpoint = Some(self.saved.clone());
        Ok(sandbox)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Checkpoint").finish_non_exhaustive()
    }
}
