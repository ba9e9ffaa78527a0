//! Each tenant's share of the store's disk for its checkpoints and scratch disks.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::admission::quota::Account;
use crate::{Error, lock};

/// The minimum that holds a build's tools.
const MIN_INSTALLATION_MIB: u64 = 256;

pub(crate) struct DiskShares {
    /// The shares of tenants that set `disk_mib`.
    configured_mib: HashMap<String, u64>,
    /// The share of every other tenant, if there are several. Together they get twice this.
    default_mib: Option<u64>,
    taken_mib: Mutex<HashMap<String, u64>>,
}

/// Holds a part of a tenant's share until it is dropped.
pub(crate) struct Reservation {
    shares: Arc<DiskShares>,
    tenant: String,
    mib: u64,
}

/// The free space on the file system of `path`. It counts as unlimited if no size is reported.
pub(crate) fn free_mib(path: &Path) -> u64 {
    let known = rustix::fs::statvfs(path).ok().filter(|it| it.f_blocks > 0);
    known.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize) >> 20)
}

impl DiskShares {
    pub(crate) fn new(tenants: &HashMap<String, Account>, free_mib: u64) -> Arc<Self> {
        let configured = |(name, it): (&String, &Account)| Some((name.clone(), it.quota.disk_mib?));
        Arc::new(Self {
            configured_mib: tenants.iter().filter_map(configured).collect(),
            default_mib: (tenants.len() > 1).then_some(free_mib / 4),
            taken_mib: Mutex::default(),
        })
    }

    fn share_mib(&self, tenant: &str) -> Option<u64> {
        self.configured_mib.get(tenant).copied().or(self.default_mib)
    }

    /// The limit on one package installation's working files, and also on its VM's disk. A tenant
    /// runs at most two installations, so together they fit in a default share.
    pub(crate) fn installation_mib(&self) -> u64 {
        self.default_mib.map_or(u64::MAX, |share| (share / 4).max(MIN_INSTALLATION_MIB))
    }

    /// How many scratch disks of this size the tenant's share holds.
    pub(crate) fn max_scratch_disks(&self, tenant: &str, scratch_mib: Option<u32>) -> usize {
        let count = scratch_mib.and_then(|mib| self.share_mib(tenant)?.checked_div(mib.into()));
        // A disk that can never fit must still leave the queue, so that its job gets an error.
        count.and_then(|count| count.max(1).try_into().ok()).unwrap_or(usize::MAX)
    }

    /// A guest can fill its scratch disk at any time, so all of it counts from the start.
    pub(crate) fn reserve_scratch_disk(
        self: &Arc<Self>,
        tenant: &str,
        scratch_mib: Option<u32>,
    ) -> Result<Option<Reservation>, Error> {
        scratch_mib.map_or(Ok(None), |mib| self.reserve(tenant, "its scratch disk", mib.into()))
    }

    /// Returns `None` if the tenant has no limit.
    pub(crate) fn reserve(
        self: &Arc<Self>,
        tenant: &str,
        what: &str,
        mib: u64,
    ) -> Result<Option<Reservation>, Error> {
        let Some(share) = self.share_mib(tenant) else { return Ok(None) };
        if mib > share {
            let problem =
                format!("{what} may take {mib} MiB, and the tenant's disk_mib is {share}");
            return Err(Error::invalid("image", problem));
        }
        let mut taken = lock(&self.taken_mib);
        let has_default = |name: &str| !self.configured_mib.contains_key(name);
        let by_default: u64 = taken.iter().filter(|it| has_default(it.0)).map(|it| it.1).sum();
        let reason = if taken.get(tenant).map_or(mib, |own| own + mib) > share {
            "the tenant's checkpoints and scratch disks fill its share of the disk"
        } else if has_default(tenant) && by_default + mib > 2 * share {
            "checkpoints and scratch disks fill their part of the disk"
        } else {
            *taken.entry(tenant.into()).or_default() += mib;
            return Ok(Some(Reservation { shares: self.clone(), tenant: tenant.into(), mib }));
        };
        Err(Error::Overloaded { reason })
    }
}

impl Reservation {
    /// Releases everything above `mib`.
    pub(crate) fn shrink_to(&mut self, mib: u64) {
        let freed = self.mib.saturating_sub(mib);
        self.mib -= freed;
        let mut taken = lock(&self.shares.taken_mib);
        if let Some(own) = taken.get_mut(&self.tenant) {
            *own -= freed;
        }
        taken.retain(|_, own| *own > 0);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quota;

    fn shares<const N: usize>(tenants: [(&str, Quota); N]) -> Arc<DiskShares> {
        DiskShares::new(&tenants.map(|(name, it)| (name.into(), Account::new(it))).into(), 400)
    }

    fn take_all(shares: &Arc<DiskShares>, tenant: &str) -> Vec<Reservation> {
        std::iter::from_fn(|| shares.reserve(tenant, "it", 10).ok().flatten()).collect()
    }

    #[test]
    fn one_tenant_gets_a_quarter_and_all_get_half_unless_they_were_given_more() {
        let shares = shares([("a", Quota::new()), ("big", Quota::new().disk_mib(300))]);
        let mut held = ["big", "a", "b", "c"].map(|tenant| take_all(&shares, tenant));
        assert_eq!(held.each_ref().map(Vec::len), [30, 10, 10, 0]);
        assert!(matches!(shares.reserve("a", "it", 1), Err(Error::Overloaded { .. })));
        assert!(matches!(shares.reserve("a", "it", 101), Err(Error::InvalidRequest { .. })));

        held[1].pop();
        held[1][0].shrink_to(0);
        assert_eq!(take_all(&shares, "a").len(), 2);
        drop(held);
        assert!(lock(&shares.taken_mib).is_empty());
        let counts = [None, Some(30), Some(101)].map(|mib| shares.max_scratch_disks("a", mib));
        assert_eq!(counts, [usize::MAX, 3, 1]);
    }

    #[test]
    fn an_installation_gets_a_sixteenth_of_the_disk_where_there_are_several_tenants() {
        let tenants = ["a", "b"].map(|name| (name.into(), Account::new(Quota::new()))).into();
        let room = |free_mib| DiskShares::new(&tenants, free_mib).installation_mib();
        assert_eq!([16_000, 0].map(room), [1000, MIN_INSTALLATION_MIB]);
    }

    #[test]
    fn a_single_tenant_has_no_limit() {
        let shares = shares([("a", Quota::new())]);
        assert!(shares.reserve("a", "it", u64::MAX).unwrap().is_none());
        assert_eq!(shares.max_scratch_disks("a", Some(1000)), usize::MAX);
        assert_eq!(shares.installation_mib(), u64::MAX);
    }
}
