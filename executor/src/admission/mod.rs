//! Decides whether and when work may start: the queue, and each tenant's quotas.

pub(crate) mod disk_shares;
pub(crate) mod ledger;
pub(crate) mod queue;
pub(crate) mod quota;
pub(crate) mod sandbox_quota;
pub(crate) mod shares;
pub(crate) mod tenants;
pub(crate) mod volume_shares;

use std::sync::Arc;
use std::time::Instant;

use oncevm_image::Store;

use self::disk_shares::{DiskShares, Reservation};
use self::queue::{Allowance, Bounds, Memory, Queue, Slot};
use self::sandbox_quota::SandboxQuota;
use self::tenants::Tenants;
use self::volume_shares::VolumeShares;
use crate::scheduler::Scheduler;
use crate::{Cancel, Error};

/// Every limit that an executor puts on its tenants.
pub(crate) struct Admission {
    pub(crate) queue: Arc<Queue>,
    /// Batches that are open. Each holds a snapshot, a launcher and a thread.
    pub(crate) batches: Arc<Queue>,
    pub(crate) disk_shares: DiskShares,
    pub(crate) volume_shares: VolumeShares,
    pub(crate) sandboxes: SandboxQuota,
    pub(crate) tenants: Tenants,
}

impl Admission {
    pub(crate) fn new(
        tenants: Tenants,
        bounds: Bounds,
        max_sandboxes: usize,
        store: &Store,
    ) -> Self {
        let free_mib = disk_shares::free_mib(store.path());
        Self {
            queue: Queue::new(bounds),
            batches: Queue::new(Bounds { running: bounds.running.saturating_mul(2), ..bounds }),
            disk_shares: DiskShares::new(&tenants, free_mib),
            volume_shares: VolumeShares::new(store, &tenants, free_mib),
            sandboxes: SandboxQuota::new(&tenants, max_sandboxes, bounds.memory_mib / 2),
            tenants,
        }
    }

    /// Counts one request against the tenant's rate limit.
    pub(crate) fn spend(&self, tenant: &str) -> Result<(), Error> {
        self.tenants.account(tenant).map_or(Ok(()), |account| account.spend(Instant::now()))
    }

    /// Counts one request even if that exceeds the rate limit.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub(crate) fn spend_ahead(&self, tenant: &str) {
        if let Some(account) = self.tenants.account(tenant) {
            account.spend_ahead(Instant::now());
        }
    }

    /// A request that is refused for lack of capacity does not count against the rate limit.
    pub(crate) fn refund_on_error<T>(
        &self,
        tenant: &str,
        outcome: Result<T, Error>,
    ) -> Result<T, Error> {
        if let (Err(_), Some(account)) = (&outcome, self.tenants.account(tenant)) {
            account.refund();
        }
        outcome
    }

    /// Counts a VM's scratch disk, if it has one, against the tenant's share of the disk. The
    /// guest can fill it at any time, so all of it counts from the start.
    pub(crate) fn reserve_scratch_disk(
        &self,
        tenant: &str,
        scratch_mib: Option<u32>,
    ) -> Result<Option<Reservation>, Error> {
        let Some(mib) = scratch_mib else { return Ok(None) };
        self.refund_on_error(
            tenant,
            self.disk_shares.reserve(tenant, "its scratch disk", mib.into()),
        )
    }

    /// Waits in the queue. Returns `None` if `cancel` fires first.
    pub(crate) async fn enter(
        &self,
        scheduler: &Scheduler,
        tenant: &str,
        memory_mib: u64,
        scratch_mib: Option<u32>,
        cancel: Option<&Cancel>,
    ) -> Result<Option<(Slot, Memory)>, Error> {
        let allowance = self.allowance(tenant, scratch_mib);
        let entered = self.queue.enter(scheduler, (tenant, allowance), memory_mib, cancel).await;
        self.refund_on_error(tenant, entered)
    }

    /// Waits until one more batch may be open. Returns `None` if `cancel` fires first.
    pub(crate) async fn open_batch(
        &self,
        scheduler: &Scheduler,
        tenant: &str,
        cancel: Option<&Cancel>,
    ) -> Result<Option<Slot>, Error> {
        let are_several = self.tenants.are_several();
        let allowance =
            if are_several { self.batches.default_allowance() } else { Allowance::UNLIMITED };
        let entered = self.batches.enter(scheduler, (tenant, allowance), 0, cancel).await;
        Ok(self.refund_on_error(tenant, entered)?.map(|(slot, _)| slot))
    }

    /// How much the tenant may run at once, in VMs that have such a scratch disk.
    pub(crate) fn allowance(&self, tenant: &str, scratch_mib: Option<u32>) -> Allowance {
        let mut allowance = match self.tenants.setting(tenant, |quota| quota.max_running) {
            None if self.tenants.are_several() => self.queue.default_allowance(),
            None => Allowance::UNLIMITED,
            Some(own) => Allowance { running: own.get(), ..Allowance::UNLIMITED },
        };
        allowance.running =
            allowance.running.min(self.disk_shares.max_scratch_disks(tenant, scratch_mib));
        allowance
    }
}
