//! Copies of a running sandbox.

use std::fmt;
use std::sync::Arc;

use oncevm_image::TempDir;
use oncevm_protocol::ToGuest;
use oncevm_protocol::session::{NO_REPLY, Request};
use oncevm_worker::Guest;

use super::processes::InheritedProcess;
use super::{Process, Sandbox, SharedSettings};
use crate::admission::disk_shares::Reservation;
use crate::guest::{self, GRACE, frames};
use crate::vm::VmFactory;
use crate::{Error, lock, random};

/// A sandbox as it was at one moment: memory, processes, files and scratch disk.
///
/// It is on the store's disk until it and every sandbox that was started from it are dropped.
#[derive(Clone)]
pub struct Checkpoint {
    saved: Arc<Saved>,
    /// Apart from the files, so that a copy gives it back as it ends, and not when it is dropped.
    disk: Option<Arc<Reservation>>,
}

pub(super) struct Saved {
    factory: VmFactory,
    _place: TempDir,
    settings: Arc<SharedSettings>,
    next_number: u32,
    processes: Vec<InheritedProcess>,
}

impl Sandbox {
    /// Saves the running sandbox, which is paused meanwhile. It first waits for a cell to end.
    pub fn checkpoint(&self) -> Result<Checkpoint, Error> {
        let (_active, shared) = (self.activity.begin()?, self.shared());
        let machine = &self.settings.pool.factory.guest;
        let max_mib = u64::from(machine.memory_mib) + u64::from(machine.scratch_mib.unwrap_or(0));
        let mut disk =
            shared.admission.disk_shares.reserve(&self.settings.tenant, "a checkpoint", max_mib)?;
        shared.admission.spend(&self.settings.tenant)?;
        let place = shared.context.store.temp_dir()?;
        let guest = Guest { snapshot: place.path().into(), ..machine.clone() };
        let dialogue = lock(&self.dialogue);
        let processes = lock(&self.processes);
        let (running, saved, resumed) = self.session.frozen(|| {
            let running = processes.values().map(Process::inherited).collect();
            (running, self.instance.save(&guest, place.path()), self.instance.resume())
        })?;
        let next_number = self.session.number();
        drop((processes, dialogue));
        if let Err(error) = saved.and(resumed) {
            // After a full disk it goes on. After a worker's failure it may never answer again.
            let _limit = self.session.deadline(GRACE, "it did not go on after a failed fork");
            return self.session.call(Request::Sync).and(Err(error));
        }
        if let Some(disk) = &mut disk {
            disk.shrink_to(place.size_bytes().div_ceil(1 << 20));
        }
        let saved = Arc::new(Saved {
            factory: VmFactory::open(
                guest,
                &shared.context.host,
                &shared.context.store,
                &shared.context.isolation,
            )?,
            _place: place,
            settings: self.settings.clone(),
            next_number,
            processes: running,
        });
        Ok(Checkpoint { saved, disk: disk.map(Arc::new) })
    }

    /// Starts one copy. For several, start them from one [`Self::checkpoint`].
    pub fn fork(&self) -> Result<Sandbox, Error> {
        self.check_room(1)?;
        self.checkpoint()?.start()
    }

    /// For the project's own service: each item is a copy, which starts as it is asked for.
    ///
    /// The tenant's rate can refuse only the whole, or a count above its burst would never pass.
    #[doc(hidden)]
    pub fn forks(
        &self,
        count: usize,
    ) -> Result<impl Iterator<Item = Result<Sandbox, Error>>, Error> {
        let (shared, tenant) = (self.shared(), &self.settings.tenant);
        let scratch_mib = self.settings.pool.factory.guest.scratch_mib;
        let limit = (shared.admission.sandboxes.limit(tenant, self.memory_mib()))
            .min(shared.admission.disk_shares.max_scratch_disks(tenant, scratch_mib));
        if count >= limit {
            let problem = format!("the limit is {limit} such sandboxes at once, with the original");
            return Err(Error::invalid("count", problem));
        }
        self.check_room(count)?;
        let checkpoint = self.checkpoint()?;
        Ok((0..count).map(move |_| {
            shared.admission.spend_ahead(tenant);
            checkpoint.start_copy()
        }))
    }

    /// Fails if so many copies could not start now, which spares saving the sandbox.
    fn check_room(&self, count: usize) -> Result<(), Error> {
        let take =
            |_| self.shared().admission.sandboxes.take(&self.settings.tenant, self.memory_mib());
        (0..count).map(take).collect::<Result<Vec<_>, _>>().map(drop)
    }

    fn memory_mib(&self) -> u64 {
        self.settings.pool.factory.guest.memory_mib.into()
    }
}

impl Checkpoint {
    /// Starts an independent copy, with an id, a lifetime and entropy of its own.
    pub fn start(&self) -> Result<Sandbox, Error> {
        self.saved.settings.shared.admission.spend(&self.saved.settings.tenant)?;
        self.start_copy()
    }

    /// The caller has counted it against the tenant's rate.
    fn start_copy(&self) -> Result<Sandbox, Error> {
        let Saved { factory, settings, next_number, processes, .. } = &*self.saved;
        let restore = || {
            let mut frames = Vec::new();
            frames::push(&mut frames, &ToGuest::Seed(random::entropy()?));
            frames.extend(guest::frame(
                NO_REPLY,
                Request::Thaw { now: frames::now(), is_copy: true },
            ));
            factory.restore_with(&frames)
        };
        let mut sandbox = Sandbox::start(settings, *next_number, restore, |_| Ok(Vec::new()))?;
        sandbox.session.hold_until_end(self.disk.clone());
        let _active = sandbox.activity.begin()?;
        let adopted =
            processes.iter().map(|inherited| Process::new(inherited.clone(), &sandbox.activity));
        lock(&sandbox.processes).extend(adopted.map(|process| (process.id(), process)));
        sandbox.checkpoint = Some(self.saved.clone());
        // The original may have been running a job.
        sandbox.remove_source();
        Ok(sandbox)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Checkpoint").finish_non_exhaustive()
    }
}
