//! VMs before and after their one job: restored ahead of demand, and torn down behind it.

mod reaper;
mod refill;
mod registry;
mod tenants;
mod working_set;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use oncevm_image::{Image, Lease, SnapshotSlot, Volume};
use oncevm_vmm::Template;

pub(crate) use reaper::Reaper;
use refill::Refill;
pub(crate) use registry::Pools;
pub(crate) use tenants::{PoolFactory, SnapshotPolicy, TenantPools};
use working_set::WorkingSet;

use crate::executor::Shared;
use crate::guest::frames;
use crate::images::golden::SnapshotSpec;
use crate::vm::confinement::Isolation;
use crate::vm::{Instance, VmFactory};
use crate::{Error, lock};

/// The VMs of one snapshot: of an image, perhaps with a volume, and perhaps for one tenant.
pub(crate) struct Pool {
    pub(crate) image: Image,
    pub(crate) volume: Option<Volume>,
    idle: Mutex<VecDeque<Instance>>,
    pub(crate) factory: VmFactory,
    slot: SnapshotSlot,
    _leases: Vec<Lease>,
    waiting_memory_kib: u64,
    working_set: OnceLock<WorkingSet>,
    size: AtomicUsize,
    is_reported: AtomicBool,
}

impl Pool {
    pub(crate) fn new(spec: SnapshotSpec, template: Template, shared: &Shared) -> Self {
        Self::with_settings(spec, template, &shared.isolation, shared.waiting_memory_kib)
    }

    fn with_settings(
        spec: SnapshotSpec,
        template: Template,
        isolation: &Isolation,
        waiting_memory_kib: Option<u64>,
    ) -> Self {
        // Imported packages spread a job's writes over more pages.
        let usual_kib = if spec.volume.is_some() { 8192 } else { 2048 };
        Self {
            _leases: spec.leases(),
            factory: VmFactory::new(spec.guest, template, &spec.store, isolation),
            slot: spec.slot,
            waiting_memory_kib: waiting_memory_kib.unwrap_or(usual_kib),
            working_set: OnceLock::new(),
            image: spec.image,
            volume: spec.volume,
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
            let Some(instance) = lock(&self.idle).pop_front() else {
                return self.factory.restore();
            };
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
        let instance = self.factory.restore()?;
        let recipe = self.image.recipe();
        let find = || WorkingSet::within(self.waiting_memory_kib, &self.factory, recipe);
        let WorkingSet { rehearse, pages } = self.working_set.get_or_init(find);
        let instance =
            instance.prepare_and_pause(pages, &frames::pool_frames(recipe, *rehearse)?)?;
        lock(&self.idle).push_back(instance);
        self.trim();
        Ok(())
    }
}
