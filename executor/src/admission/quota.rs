//! What each tenant may ask for, and how often.

use std::num::NonZero;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::{Ceilings, Error};

/// One tenant's share of an executor, for [`crate::Builder::tenant`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Quota {
    pub(crate) ceilings: Option<Ceilings>,
    pub(crate) max_running: Option<NonZero<usize>>,
    pub(crate) max_sandboxes: Option<usize>,
    pub(crate) disk_mib: Option<u64>,
    pub(crate) volumes_mib: Option<u64>,
    pub(crate) program_cache_mib: Option<u64>,
    pub(crate) allows_packages: Option<bool>,
    pub(crate) grants: Vec<String>,
    pub(crate) images: Option<Vec<String>>,
    rate: Option<(Duration, NonZero<u32>)>,
}

impl Quota {
    /// The executor's ceilings, and no limit of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the place of the executor's ceilings.
    pub fn ceilings(self, ceilings: Ceilings) -> Self {
        Self { ceilings: Some(ceilings), ..self }
    }

    /// The most of its jobs that run at once. Others wait in the queue. Where several tenants
    /// have a quota, the default leaves a quarter of the executor to the others.
    pub fn max_running(self, count: NonZero<usize>) -> Self {
        Self { max_running: Some(count), ..self }
    }

    /// The most sandboxes that it has at once. Where several tenants have a quota, the default is
    /// half of what the executor allows.
    pub fn max_sandboxes(self, count: usize) -> Self {
        Self { max_sandboxes: Some(count), ..self }
    }

    /// The most of the store's disk that its checkpoints and scratch disks take. More are
    /// [`Error::Overloaded`]. Where several tenants have a quota, the default is a quarter of what
    /// was free when the executor started.
    pub fn disk_mib(self, mib: u64) -> Self {
        Self { disk_mib: Some(mib), ..self }
    }

    /// The most of the store's disk that its package volumes keep. A new one replaces those that it
    /// used longest ago. Where several tenants have a quota, the default is an equal part of a
    /// quarter of what was free when the executor started.
    pub fn volumes_mib(self, mib: u64) -> Self {
        Self { volumes_mib: Some(mib), ..self }
    }

    /// The most of [`crate::Builder::program_cache_mib`] that its compiled programs take. By default
    /// it is whatever the others leave, and in a full cache the tenant with most loses its oldest.
    pub fn program_cache_mib(self, mib: u64) -> Self {
        Self { program_cache_mib: Some(mib), ..self }
    }

    /// Takes the place of [`crate::Builder::allow_packages`].
    pub fn allow_packages(self, is_allowed: bool) -> Self {
        Self { allows_packages: Some(is_allowed), ..self }
    }

    /// Adds [grants](crate::Builder::grant) that its jobs may ask for. By default it has none.
    pub fn grants(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.grants.extend(names.into_iter().map(|name| name.as_ref().to_ascii_lowercase()));
        self
    }

    /// The only images that its jobs and sandboxes may name. By default they may name any.
    ///
    /// A name or an alias allows every version of that image, and a digest only its own. Any other
    /// image is [`Error::UnknownImage`], as is an entry that means none when the executor starts.
    pub fn images(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.images.get_or_insert_default().extend(names.into_iter().map(Into::into));
        self
    }

    /// One job or sandbox for each `interval`, of which `burst` can be saved up. More are
    /// [`Error::RateLimited`].
    pub fn rate(self, interval: Duration, burst: NonZero<u32>) -> Self {
        Self { rate: Some((interval, burst)), ..self }
    }
}

pub(crate) struct Account {
    pub(crate) quota: Quota,
    /// At that moment, it needed this long to save up its whole burst again.
    debt: Mutex<(Instant, Duration)>,
}

impl Account {
    pub(crate) fn new(quota: Quota) -> Self {
        Self { quota, debt: Mutex::new((Instant::now(), Duration::ZERO)) }
    }

    /// For a job that was refused after all.
    pub(crate) fn refund(&self) {
        let mut debt = crate::lock(&self.debt);
        debt.1 = debt.1.saturating_sub(self.quota.rate.map_or(Duration::ZERO, |rate| rate.0));
    }

    /// Counts one even past the burst, which later jobs then wait for.
    pub(crate) fn spend_ahead(&self, now: Instant) {
        let Some((interval, _)) = self.quota.rate else { return };
        let mut debt = crate::lock(&self.debt);
        let owed = debt.1.saturating_sub(now.duration_since(debt.0));
        *debt = (now.max(debt.0), owed.saturating_add(interval));
    }

    pub(crate) fn spend(&self, now: Instant) -> Result<(), Error> {
        let Some((interval, burst)) = self.quota.rate else { return Ok(()) };
        let mut debt = crate::lock(&self.debt);
        let owed = debt.1.saturating_sub(now.duration_since(debt.0));
        let retry_after = owed.saturating_sub(interval.saturating_mul(burst.get() - 1));
        if !retry_after.is_zero() {
            return Err(Error::RateLimited { retry_after });
        }
        *debt = (now.max(debt.0), owed.saturating_add(interval));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_allowed_and_saved_up_again_but_no_further() {
        let account =
            Account::new(Quota::new().rate(Duration::from_secs(10), 3.try_into().unwrap()));
        let start = Instant::now();
        let wait = |second| match account.spend(start + Duration::from_secs(second)) {
            Err(Error::RateLimited { retry_after }) => retry_after.as_secs(),
            other => other.map(|()| 0).unwrap(),
        };
        assert_eq!([0, 0, 0, 0, 4, 10, 10].map(wait), [0, 0, 0, 10, 6, 0, 10]);
        assert_eq!([999; 4].map(wait), [0, 0, 0, 10]);
        account.refund();
        assert_eq!([999; 2].map(wait), [0, 10]);
        account.spend_ahead(start + Duration::from_secs(999));
        assert_eq!(wait(999), 20);
    }
}
