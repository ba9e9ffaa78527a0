//! The tenants and their quotas, which may be replaced while jobs run.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use oncevm_image::Reference;

use super::quota::{Account, Quota};
use crate::{Ceilings, lock};

/// What an operator allows, and to whom.
#[derive(Default)]
pub(crate) struct Policy {
    pub(crate) quotas: HashMap<String, Quota>,
    /// These two hold unless a tenant's quota says otherwise.
    pub(crate) ceilings: Ceilings,
    pub(crate) allows_packages: bool,
    /// Patterns of references.
    pub(crate) registry_images: Vec<String>,
}

/// Clones share their state.
#[derive(Clone, Default)]
pub(crate) struct Tenants(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    accounts: HashMap<String, Arc<Account>>,
    /// A request may still be on its way for a tenant that has been removed. Without its account
    /// it would count as a tenant with no limits.
    removed: HashMap<String, Arc<Account>>,
    ceilings: Ceilings,
    allows_packages: bool,
    registry_images: Vec<String>,
}

impl Tenants {
    pub(crate) fn new(policy: Policy) -> Self {
        let tenants = Self::default();
        tenants.replace(policy);
        tenants
    }

    /// A tenant that stays keeps what it has spent of its rate.
    pub(crate) fn replace(&self, policy: Policy) {
        let Policy { quotas, ceilings, allows_packages, registry_images } = policy;
        let state = &mut *lock(&self.0);
        for (name, old) in std::mem::take(&mut state.accounts) {
            let quota = Quota { grants: Vec::new(), ..old.quota.clone() };
            state.removed.insert(name, old.with_quota(quota).into());
        }
        for (name, quota) in quotas {
            let account = match state.removed.remove(&name) {
                Some(old) => old.with_quota(quota),
                None => Account::new(quota),
            };
            state.accounts.insert(name, account.into());
        }
        (state.ceilings, state.allows_packages) = (ceilings, allows_packages);
        state.registry_images = registry_images;
    }

    /// How many have a quota.
    pub(crate) fn count(&self) -> usize {
        lock(&self.0).accounts.len()
    }

    pub(crate) fn are_several(&self) -> bool {
        self.count() > 1
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(lock(&self.0).accounts.keys().cloned());
        names.sort();
        names
    }

    pub(crate) fn account(&self, tenant: &str) -> Option<Arc<Account>> {
        let state = lock(&self.0);
        state.accounts.get(tenant).or_else(|| state.removed.get(tenant)).cloned()
    }

    /// One setting of the tenant's quota, if it has a quota that sets it.
    pub(crate) fn setting<T>(
        &self,
        tenant: &str,
        get: impl FnOnce(&Quota) -> Option<T>,
    ) -> Option<T> {
        get(&self.account(tenant)?.quota)
    }

    pub(crate) fn ceilings(&self, tenant: &str) -> Ceilings {
        let own = self.setting(tenant, |quota| quota.ceilings.clone());
        own.unwrap_or_else(|| lock(&self.0).ceilings.clone())
    }

    pub(crate) fn may_have_packages(&self, tenant: &str) -> bool {
        let own = self.setting(tenant, |quota| quota.allows_packages);
        own.unwrap_or_else(|| lock(&self.0).allows_packages)
    }

    pub(crate) fn may_download(&self, reference: &Reference) -> bool {
        lock(&self.0).registry_images.iter().any(|pattern| reference.matches(pattern) == Ok(true))
    }

    /// A job without a tenant is the operator's own, and may have any.
    pub(crate) fn may_have_grant(&self, tenant: &str, name: &str) -> bool {
        let listed = |quota: &Quota| Some(quota.grants.iter().any(|it| it == name));
        self.setting(tenant, listed).unwrap_or(tenant.is_empty())
    }

    /// `None` if the tenant may use any image.
    pub(crate) fn allowed_images(&self, tenant: &str) -> Option<Vec<String>> {
        self.setting(tenant, |quota| quota.images.clone())
    }
}

#[cfg(test)]
impl<const N: usize> From<[(&str, Quota); N]> for Tenants {
    fn from(quotas: [(&str, Quota); N]) -> Self {
        let quotas = quotas.map(|(name, quota)| (name.into(), quota)).into();
        Self::new(Policy { quotas, ..Policy::default() })
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZero;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_tenant_keeps_its_spent_rate_and_a_removed_one_gains_nothing() {
        let slow = Quota::new().rate(Duration::from_secs(3600), NonZero::<u32>::MIN);
        let tenants =
            Tenants::from([("a", slow.clone()), ("b", Quota::new().images(["x"]).grants(["g"]))]);
        let spend = || tenants.account("a").unwrap().spend(Instant::now());
        assert!(spend().is_ok() && tenants.may_have_grant("b", "g"));

        let quotas = [("a".into(), slow.grants(["g"]))].into();
        tenants.replace(Policy { quotas, ..Policy::default() });
        assert!(spend().is_err() && tenants.may_have_grant("a", "g"));
        assert_eq!(
            (tenants.names(), tenants.allowed_images("b")),
            (vec!["a".into()], Some(vec!["x".into()]))
        );
        assert!(!tenants.may_have_grant("b", "g"));
    }
}
