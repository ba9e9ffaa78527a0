//! Pools of VMs that are restored ahead of demand, and the teardown of used VMs.

mod packages;
mod profile;
mod provider;
mod reaper;
mod refill;
mod registry;
mod sizes;
mod tenants;
mod thread;
mod working_set;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use oncevm_image::{Image, Lease, SnapshotSlot, Volume};
use oncevm_vmm::Template;

pub use profile::run_on_channel;
pub(crate) use provider::PoolProvider;
pub(crate) use reaper::Reaper;
use refill::Refill;
pub(crate) use registry::Pools;
pub(crate) use tenants::{SnapshotPolicy, TenantPools};
pub use working_set::WorkingSet;

use crate::error::WarningHook;
use crate::images::golden::{BuildContext, SnapshotSpec};
use crate::vm::{Instance, VmFactory};
use crate::{Error, Machine, lock};

/// The limit on open pools with packages, and on each tenant's with packages or another size. Each
/// holds a launcher and its waiting VMs.
const MAX_WITH_VOLUMES: usize = 16;

/// The waiting VMs of one snapshot, which belongs to an image and perhaps to a volume and a tenant.
pub(crate) struct Pool {
    pub(crate) image: Image,
    pub(crate) volume: Option<Volume>,
    idle: Mutex<VecDeque<Instance>>,
    pub(crate) factory: VmFactory,
    slot: SnapshotSlot,
    _leases: Vec<Lease>,
    /// [`WorkingSet::warms_up`]
    warms_up: bool,
    size: AtomicUsize,
    is_refilling: AtomicBool,
}

/// Makes pools from snapshots.
#[derive(Clone)]
pub(crate) struct PoolFactory {
    pub(crate) context: BuildContext,
    pub(crate) warn: WarningHook,
    pub(crate) waiting_memory_kib: Option<u64>,
}

impl PoolFactory {
    /// Opens the snapshot, building it first if necessary. `verify` checks all its files in full.
    fn open_or_build(&self, spec: SnapshotSpec, verify: bool) -> Result<Pool, Error> {
        let template = spec.open_or_build(verify, &self.context, profile::record)?;
        Ok(self.pool(spec, template))
    }

    fn pool(&self, spec: SnapshotSpec, template: Template) -> Pool {
        let WorkingSet { warms_up, hints } = WorkingSet::of(&spec, self.waiting_memory_kib);
        let template = template.with_hints(hints);
        Pool {
            warms_up,
            _leases: spec.leases(),
            factory: VmFactory::new(spec.guest, template, &spec.store, &self.context.isolation),
            slot: spec.slot,
            image: spec.image,
            volume: spec.volume,
            idle: Mutex::default(),
            size: AtomicUsize::new(0),
            is_refilling: AtomicBool::new(false),
        }
    }

    /// The tenant's own snapshot of this image and volume.
    fn tenant_spec(
        &self,
        image: &Image,
        volume: Option<&Volume>,
        tenant: &str,
    ) -> Result<SnapshotSpec, Error> {
        let mut spec = self.context.snapshot_spec(image.clone())?;
        if let Some(volume) = volume {
            spec = spec.with_volume(volume.clone());
        }
        Ok(spec.for_tenant(Some(tenant)))
    }
}

impl Pool {
    pub(crate) fn waiting(&self) -> usize {
        lock(&self.idle).len()
    }

    /// Whether its VMs are of this image, at this size.
    fn runs(&self, image: &Image) -> bool {
        self.image.digest() == image.digest() && Machine::of(&self.image) == Machine::of(image)
    }

    /// Returns a running, unused VM. If none is waiting, it restores one.
    fn take(&self, checks_launcher: bool) -> Result<Instance, Error> {
        loop {
            let Some(instance) = lock(&self.idle).pop_front() else {
                return self.factory.restore();
            };
            // Skip a VM whose worker or launcher was killed while it waited.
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

    /// Adds the VMs that are missing now. It does not loop until the pool is full, which under load
    /// might never happen.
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
    fn is_refilling(&self) -> &AtomicBool {
        &self.is_refilling
    }

    fn needs_refill(&self) -> bool {
        self.waiting() < self.size()
    }

    fn add_one(&self) -> Result<(), Error> {
        let instance = self.factory.restore()?.prepare_and_pause(self.warms_up)?;
        lock(&self.idle).push_back(instance);
        self.trim();
        Ok(())
    }
}
