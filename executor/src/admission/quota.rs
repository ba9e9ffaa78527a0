//! Each tenant's limits, and its rate limiter.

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
    pub(crate) max_saved: Option<usize>,
    pub(crate) saved_mib: Option<u64>,
    pub(crate) program_cache_mib: Option<u64>,
    pub(crate) allows_packages: Option<bool>,
    pub(crate) grants: Vec<String>,
    pub(crate) images: Option<Vec<String>>,
    pub(super) rate: Option<(Duration, NonZero<u32>)>,
}

impl Quota {
    /// A quota with the executor's ceilings and no limits of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Overrides the executor's ceilings.
    pub fn ceilings(self, ceilings: Ceilings) -> Self {
        Self { ceilings: Some(ceilings), ..self }
    }

    /// Limits how many of the tenant's jobs run at once. Others wait in the queue. If several
    /// tenants have a quota, the default leaves a quarter of the executor to the others.
    pub fn max_running(self, count: NonZero<usize>) -> Self {
        Self { max_running: Some(count), ..self }
    }

    /// Limits how many sandboxes the tenant has at once. If several tenants have a quota, the
    /// default is half of the executor's limit.
    pub fn max_sandboxes(self, count: usize) -> Self {
        Self { max_sandboxes: Some(count), ..self }
    }

    /// Limits the disk space of the tenant's checkpoints and scratch disks. Requests over the limit
    /// fail with [`Error::Overloaded`]. If several tenants have a quota, the default is a quarter
    /// of the space that was free when the executor started.
    pub fn disk_mib(self, mib: u64) -> Self {
        Self { disk_mib: Some(mib), ..self }
    }

    /// Limits the disk space of the tenant's package volumes. A new volume evicts the least
    /// recently used. If several tenants have a quota, by default they share equally a quarter of
    /// the space that was free when the executor started.
    pub fn volumes_mib(self, mib: u64) -> Self {
        Self { volumes_mib: Some(mib), ..self }
    }

    /// Limits how many paused sandboxes and named snapshots the tenant has, by default 1,000. One
    /// more fails with [`Error::QuotaExceeded`].
    pub fn max_saved(self, count: usize) -> Self {
        Self { max_saved: Some(count), ..self }
    }

    /// Limits their disk space, in which each image and its snapshot count once. If several tenants
    /// have a quota, by default they share equally a quarter of the space that was free when the
    /// executor started.
    pub fn saved_mib(self, mib: u64) -> Self {
        Self { saved_mib: Some(mib), ..self }
    }

    /// Limits the tenant's part of [`crate::Builder::program_cache_mib`]. By default it may use
    /// whatever the others leave, and a full cache evicts from the tenant that uses the most.
    pub fn program_cache_mib(self, mib: u64) -> Self {
        Self { program_cache_mib: Some(mib), ..self }
    }

    /// Overrides [`crate::Builder::allow_packages`].
    pub fn allow_packages(self, is_allowed: bool) -> Self {
        Self { allows_packages: Some(is_allowed), ..self }
    }

    /// Adds [grants](crate::Builder::grant) that the tenant's jobs may ask for. By default it has
    /// none.
    pub fn grants(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.grants.extend(names.into_iter().map(|name| name.as_ref().to_ascii_lowercase()));
        self
    }

    /// Restricts the tenant's jobs and sandboxes to these images. By default they may use any.
    ///
    /// A name or an alias allows every version of that image, and a digest only that version. Any
    /// other image is [`Error::UnknownImage`]. An entry that matches no image fails
    /// [`crate::Builder::start`] with the same error. `docker://` and a
    /// [pattern](crate::Builder::allow_registry_images) allows a registry's images.
    pub fn images(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.images.get_or_insert_default().extend(names.into_iter().map(Into::into));
        self
    }

    /// Allows one job or sandbox per `interval`, with bursts of up to `burst`. Requests over the
    /// limit fail with [`Error::RateLimited`].
    pub fn rate(self, interval: Duration, burst: NonZero<u32>) -> Self {
        Self { rate: Some((interval, burst)), ..self }
    }
}

pub(crate) struct Account {
    pub(crate) quota: Quota,
    /// A token bucket: a time, and how long the bucket then needed to refill completely.
    debt: Mutex<(Instant, Duration)>,
}

impl Account {
    pub(crate) fn new(quota: Quota) -> Self {
        Self { quota, debt: Mutex::new((Instant::now(), Duration::ZERO)) }
    }

    /// It has spent as many tokens as this one has, which come back at the new rate.
    pub(super) fn with_quota(&self, quota: Quota) -> Self {
        let (now, (then, debt)) = (Instant::now(), *crate::lock(&self.debt));
        let owed = self.quota.rate.zip(quota.rate).and_then(|((old, _), (new, burst))| {
            let tokens = debt.saturating_sub(now.duration_since(then)).div_duration_f64(old);
            Duration::try_from_secs_f64(tokens.clamp(0.0, burst.get().into()) * new.as_secs_f64())
                .ok()
        });
        Self { quota, debt: Mutex::new((now, owed.unwrap_or_default())) }
    }

    /// Gives back the token of a job that was refused later.
    pub(crate) fn refund(&self) {
        let mut debt = crate::lock(&self.debt);
        debt.1 = debt.1.saturating_sub(self.quota.rate.map_or(Duration::ZERO, |rate| rate.0));
    }

    /// Takes a token even if the bucket is empty. Later jobs wait longer for it.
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
    fn the_bucket_refills_up_to_the_burst() {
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

    #[test]
    fn spent_tokens_come_back_at_a_new_rate() {
        let rate = |seconds| Quota::new().rate(Duration::from_secs(seconds), NonZero::<u32>::MIN);
        let slow = Account::new(rate(100_000));
        slow.spend(Instant::now()).unwrap();
        let (fast, now) = (slow.with_quota(rate(1000)), Instant::now());
        assert!(fast.spend(now).is_err() && fast.spend(now + Duration::from_secs(1000)).is_ok());
    }
}
