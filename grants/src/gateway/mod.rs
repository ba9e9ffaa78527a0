//! The per-VM state of the gateway.

pub(crate) mod account;
pub(crate) mod ticket;

use std::collections::{BTreeMap, HashMap};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::account::{Account, Usage};
use crate::grant::Kind;
use crate::network::Dialer;
use crate::{Broker, Holder, Stage, Use};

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
    /// The uses that have not ended, by number, each with its grant's usage and its socket once it
    /// has one.
    open: HashMap<u64, Option<(Arc<Usage>, TcpStream)>>,
}

impl Gateway {
    /// Closes the connections to servers, and waits up to a second for their uses to be recorded.
    pub fn close(&self) {
        self.update(|state| {
            state.is_closed = true;
            for (_, socket) in state.open.values().flatten() {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
        self.wait_for(Duration::from_secs(1), |state| state.open.is_empty().then_some(()));
    }

    /// Takes its grants from `broker` anew, for the uses that begin from now on. `may_have` gets the
    /// tenant and a grant's name. The connections of a grant that it loses are cut.
    pub fn redefine(&self, broker: &Broker, may_have: impl Fn(&str, &str) -> bool) {
        let dialer = Dialer { network: broker.network.clone(), proxy: broker.proxy.clone() };
        let account = |(name, usage): (&String, &Arc<Usage>)| {
            let is_kept = !usage.is_withdrawn.load(SeqCst) && may_have(&self.holder.tenant, name);
            let grant = broker.grants.get(name).filter(|_| is_kept).cloned();
            usage.is_revoked.store(grant.is_none(), SeqCst);
            let (dialer, usage) = (dialer.clone(), usage.clone());
            Some((name.clone(), Account { name: name.clone(), grant: grant?, dialer, usage }))
        };
        let mut accounts = lock(&self.accounts);
        *accounts = Arc::new(self.usage.iter().filter_map(account).collect());
        self.cut_revoked();
    }

    /// Gives up for good all grants but these, and cuts their connections.
    pub fn keep_only(&self, names: &[String]) {
        let mut accounts = lock(&self.accounts);
        let before = accounts.clone();
        let mut withdrawn = Vec::new();
        for (name, usage) in self.usage.iter().filter(|(name, _)| !names.contains(name)) {
            usage.is_revoked.store(true, SeqCst);
            if !usage.is_withdrawn.swap(true, SeqCst) {
                withdrawn.push(name);
            }
        }
        Arc::make_mut(&mut accounts).retain(|name, _| names.contains(name));
        drop(accounts);
        self.cut_revoked();
        for name in withdrawn {
            let _ = (self.broker.recorder)(&Use {
                holder: &self.holder,
                number: self.attempts.fetch_add(1, SeqCst) + 1,
                kind: before.get(name).map_or("unknown", |account| account.grant.kind()),
                grant: Some(name),
                target: name,
                stage: Stage::Withdrawn,
            });
        }
    }

    /// `None` without egress. Otherwise the servers on the host's loopback that it lists, in which
    /// port 0 is every port.
    pub fn egress(&self) -> Option<Vec<SocketAddr>> {
        let mut found = None;
        for account in lock(&self.accounts).values() {
            if let Kind::Egress(rules) = &account.grant.kind {
                found.get_or_insert_with(Vec::new).extend(rules.on_loopback());
            }
        }
        found
    }

    fn cut_revoked(&self) {
        for (usage, socket) in lock(&self.state).open.values().flatten() {
            if usage.is_revoked.load(SeqCst) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        }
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
        gateway.redefine(self, |_, _| true);
        gateway
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
