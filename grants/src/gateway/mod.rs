//! The per-VM state of the gateway.

mod account;
pub(crate) mod ticket;

use std::collections::{BTreeMap, HashMap};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::account::{Account, Usage};
use crate::{Broker, Grant, Holder};

type Accounts = Arc<BTreeMap<String, Account>>;

/// Each is recorded, so after this many a VM's gateway stops answering.
pub(crate) const MAX_REFUSALS: u64 = 1000;

/// The grants of one VM, and what it has used of them.
pub struct Gateway {
    pub(crate) broker: Arc<Broker>,
    pub(crate) holder: Holder,
    /// For each grant that the VM started with.
    usage: BTreeMap<String, Arc<Usage>>,
    accounts: Mutex<Accounts>,
    attempts: AtomicU64,
    pub(crate) refusals: AtomicU64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) is_closed: bool,
    pub(crate) calls: usize,
    /// The uses that have not ended, by number, each with its socket once it has one.
    open: HashMap<u64, Option<TcpStream>>,
}

impl Gateway {
    /// Closes the connections to servers, and waits up to a second for their uses to be recorded.
    pub fn close(&self) {
        self.update(|state| {
            state.is_closed = true;
            for socket in state.open.values().flatten() {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
        self.wait_for(Duration::from_secs(1), |state| state.open.is_empty().then_some(()));
    }

    /// Defines its grants anew, for the uses that begin from now on. `define` gets the tenant and a
    /// grant's name. If it gives `None`, that grant's open connections carry no more bytes.
    pub fn redefine<'a>(&self, define: impl Fn(&str, &str) -> Option<&'a Grant>) {
        let account = |(name, usage): (&String, &Arc<Usage>)| {
            let grant = define(&self.holder.tenant, name).cloned();
            usage.is_revoked.store(grant.is_none(), SeqCst);
            Some((
                name.clone(),
                Account { name: name.clone(), grant: grant?, usage: usage.clone() },
            ))
        };
        *lock(&self.accounts) = Arc::new(self.usage.iter().filter_map(account).collect());
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut lock(&self.state));
        self.changed.notify_all();
        outcome
    }

    /// Calls `poll` after each update until it returns a value or `timeout` expires.
    pub(crate) fn wait_for<T>(
        &self,
        timeout: Duration,
        mut poll: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let must_wait = |state: &mut State| {
            found = poll(state);
            found.is_none()
        };
        let waited = self.changed.wait_timeout_while(lock(&self.state), timeout, must_wait);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        found
    }
}

impl Broker {
    /// The gateway of a VM that has these grants.
    pub fn gateway(self: &Arc<Self>, holder: Holder, names: &[String]) -> Arc<Gateway> {
        let gateway = Arc::new(Gateway {
            usage: names.iter().map(|name| (name.clone(), Arc::default())).collect(),
            accounts: Default::default(),
            broker: self.clone(),
            holder,
            attempts: Default::default(),
            refusals: Default::default(),
            state: Default::default(),
            changed: Default::default(),
        });
        gateway.redefine(|_, name| self.grants.get(name));
        gateway
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
