//! VMs before and after their one job: restored ahead of demand, and torn down behind it.

mod instance;
mod maker;
mod reaper;
mod refill;
mod registry;
mod rehearsal;
mod tenants;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use oncevm_image::{Image, Lease, SnapshotSlot, Volume};
use oncevm_vmm::Template;

pub(crate) use instance::{Instance, Machine};
pub(crate) use maker::Maker;
pub(crate) use reaper::Reaper;
use refill::Refill;
pub(crate) use registry::Pools;
use rehearsal::Preparation;
pub(crate) use tenants::{PoolFactory, SnapshotPolicy, TenantPools};

use crate::confinement::Isolation;
use crate::executor::Shared;
use crate::golden::Blueprint;
use crate::lock;
use crate::{Error, frames};

/// The VMs of one snapshot: of an image, perhaps with a volume, and perhaps for one tenant.
pub(crate) struct Pool {
    pub(crate) image: Image,
    pub(crate) volume: Option<Volume>,
    idle: Mutex<VecDeque<Instance>>,
    pub(crate) maker: Maker,
    slot: SnapshotSlot,
    _leases: Vec<Lease>,
    waiting_memory_kib: u64,
    preparation: OnceLock<Preparation>,
    size: AtomicUsize,
    is_reported: AtomicBool,
}

impl Pool {
    pub(crate) fn new(blueprint: Blueprint, template: Template, shared: &Shared) -> Self {
        Self::with_settings(blueprint, template, &shared.isolation, shared.waiting_memory_kib)
    }

    fn with_settings(
        blueprint: Blueprint,
        template: Template,
        isolation: &Isolation,
        waiting_memory_kib: Option<u64>,
    ) -> Self {
        // Imported packages spread a job's writes over more pages.
        let usual_kib = if blueprint.volume.is_some() { 8192 } else { 2048 };
        Self {
            _leases: blueprint.leases(),
            maker: Maker::new(blueprint.guest, template, &blueprint.store, isolation),
            slot: blueprint.slot,
            waiting_memory_kib: waiting_memory_kib.unwrap_or(usual_kib),
            preparation: OnceLock::new(),
            image: blueprint.image,
            volume: blueprint.volume,
            idle: Mutex::default(),
            size: AtomicUsize::new(0),
            is_reported: AtomicBool::new(false),
        }
    }

    pub(crate) fn waiting(&self) -> usize {
        lock(&self.idle).len()
    }

    /// A running VM that no job has touched. It leaves the pool for good.
    fn take(&self, checks_launcher: bool) -> Result<Instance, Error> {
        loop {
            let Some(instance) = lock(&self.idle).pop_front() else { return self.maker.restore() };
            // One whose worker or launcher was killed as it waited is dropped.
            if instance.resume().is_ok() && (!checks_launcher || instance.check_launcher().is_ok())
            {
                return Ok(instance);
            }
        }
    }

    fn size(&self) -> usize {
        self.size.load(Ordering::SeqCst)
    }

    fn resize(&self, size: usize) {
        self.size.store(size, Ordering::SeqCst);
        self.trim();
    }

    /// Adds what it lacks now. Not until it is full, which under load it may never be.
    fn fill(&self) -> Result<(), Error> {
        (self.waiting()..self.size()).try_for_each(|_| self.add_one())
    }

    fn trim(&self) {
        let surplus = {
            let mut idle = lock(&self.idle);
            let kept = idle.len().min(self.size());
            idle.split_off(kept)
        };
        drop(surplus);
    }
}

impl Refill for Pool {
    fn is_reported(&self) -> &AtomicBool {
        &self.is_reported
    }

    fn is_short(&self) -> bool {
        self.waiting() < self.size()
    }

    fn add_one(&self) -> Result<(), Error> {
        // First, so that no guest runs on a host that cannot confine one.
        let instance = self.maker.restore()?;
        let recipe = self.image.recipe();
        let find = || Preparation::within(self.waiting_memory_kib, &self.maker, recipe);
        let Preparation { rehearse, pages } = self.preparation.get_or_init(find);
        let instance =
            instance.prepare_and_pause(pages, &frames::pool_frames(recipe, *rehearse)?)?;
        lock(&self.idle).push_back(instance);
        self.trim();
        Ok(())
    }
}
