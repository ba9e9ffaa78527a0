//! Counts how much of a resource each holder has.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use crate::{Error, lock};

/// A holder is removed once it has released everything.
type Amounts<K> = HashMap<K, u64>;

#[derive(Debug)]
pub(crate) struct Ledger<K>(Arc<Mutex<Amounts<K>>>);

/// Counts an amount against its holder until it is dropped.
#[derive(Debug)]
pub struct Claim<K: Eq + Hash> {
    amounts: Arc<Mutex<Amounts<K>>>,
    holder: K,
    amount: u64,
}

impl<K: Clone + Eq + Hash> Ledger<K> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Fails with [`Error::Overloaded`] if `refusal` gives a reason. It sees the amounts so far.
    pub(crate) fn claim(
        &self,
        holder: K,
        amount: u64,
        refusal: impl FnOnce(&Amounts<K>) -> Option<&'static str>,
    ) -> Result<Claim<K>, Error> {
        let mut amounts = lock(&self.0);
        if let Some(reason) = refusal(&amounts) {
            return Err(Error::Overloaded { reason });
        }
        *amounts.entry(holder.clone()).or_default() += amount;
        Ok(Claim { amounts: self.0.clone(), holder, amount })
    }

    pub(crate) fn contains(&self, holder: &K) -> bool {
        lock(&self.0).contains_key(holder)
    }

    pub(crate) fn total(&self) -> u64 {
        lock(&self.0).values().sum()
    }
}

impl<K: Eq + Hash> Claim<K> {
    /// Releases everything above `amount`.
    pub(crate) fn shrink_to(&mut self, amount: u64) {
        let freed = self.amount.saturating_sub(amount);
        self.amount -= freed;
        let mut amounts = lock(&self.amounts);
        match amounts.get_mut(&self.holder) {
            Some(own) if *own > freed => *own -= freed,
            _ => _ = amounts.remove(&self.holder),
        }
    }
}

impl<K: Eq + Hash> Drop for Claim<K> {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
