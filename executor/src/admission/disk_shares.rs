//! Each tenant's share of the store's disk for its checkpoints and scratch disks.

use std::path::Path;

use super::ledger::{Claim, Ledger};
use super::tenants::Tenants;
use crate::Error;

/// The minimum that holds a build's tools.
const MIN_INSTALLATION_MIB: u64 = 256;

pub(crate) struct DiskShares {
    tenants: Tenants,
    /// When the executor started.
    free_mib: u64,
    taken_mib: Ledger<String>,
}

/// Holds a part of a tenant's share until it is dropped.
pub(crate) type Reservation = Claim<String>;

/// The free space on the file system of `path`. It counts as unlimited if no size is reported.
pub(crate) fn free_mib(path: &Path) -> u64 {
    let known = rustix::fs::statvfs(path).ok().filter(|it| it.f_blocks > 0);
    known.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize) >> 20)
}

impl DiskShares {
    pub(crate) fn new(tenants: &Tenants, free_mib: u64) -> Self {
        Self { tenants: tenants.clone(), free_mib, taken_mib: Ledger::new() }
    }

    fn configured_mib(&self, tenant: &str) -> Option<u64> {
        self.tenants.setting(tenant, |quota| quota.disk_mib)
    }

    /// The share of every other tenant, if there are several. Together they get twice this.
    fn default_mib(&self) -> Option<u64> {
        self.tenants.are_several().then_some(self.free_mib / 4)
    }

    pub(crate) fn share_mib(&self, tenant: &str) -> Option<u64> {
        self.configured_mib(tenant).or_else(|| self.default_mib())
    }

    /// The limit on one package installation's working files, and also on its VM's disk. A tenant
    /// runs at most two installations, so together they fit in a default share.
    pub(crate) fn installation_mib(&self) -> u64 {
        self.default_mib().map_or(u64::MAX, |share| (share / 4).max(MIN_INSTALLATION_MIB))
    }

    /// How many scratch disks of this size the tenant's share holds.
    pub(crate) fn max_scratch_disks(&self, tenant: &str, scratch_mib: Option<u32>) -> usize {
        let count = scratch_mib.and_then(|mib| self.share_mib(tenant)?.checked_div(mib.into()));
        // A disk that can never fit must still leave the queue, so that its job gets an error.
        count.and_then(|count| count.max(1).try_into().ok()).unwrap_or(usize::MAX)
    }

    /// Returns `None` if the tenant has no limit.
    pub(crate) fn reserve(
        &self,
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
        let has_default = |name: &str| self.configured_mib(name).is_none();
        let reservation = self.taken_mib.claim(tenant.into(), mib, |taken| {
            let by_default: u64 = taken.iter().filter(|it| has_default(it.0)).map(|it| it.1).sum();
            if taken.get(tenant).map_or(mib, |own| own + mib) > share {
                Some("the tenant's checkpoints and scratch disks fill its share of the disk")
            } else if has_default(tenant) && by_default + mib > 2 * share {
                Some("checkpoints and scratch disks fill their part of the disk")
            } else {
                None
            }
        });
        reservation.map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quota;

    fn shares<const N: usize>(tenants: [(&str, Quota); N]) -> DiskShares {
        DiskShares::new(&tenants.into(), 400)
    }

    fn take_all(shares: &DiskShares, tenant: &str) -> Vec<Reservation> {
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
        assert!(!["big", "a", "b", "c"].iter().any(|&it| shares.taken_mib.contains(&it.into())));
        let counts = [None, Some(30), Some(101)].map(|mib| shares.max_scratch_disks("a", mib));
        assert_eq!(counts, [usize::MAX, 3, 1]);
    }

    #[test]
    fn an_installation_gets_a_sixteenth_of_the_disk_where_there_are_several_tenants() {
        let tenants = ["a", "b"].map(|name| (name, Quota::new())).into();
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
