//! The open connections. A request takes one of its tenant's share, and at the limit a connection
//! that has no such request is closed to make room for a new one.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oncevm_executor::unstable::{Share, Shares};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// A new connection has this long to show a token before it can be closed for another.
const GRACE: Duration = Duration::from_millis(250);

pub(crate) struct Connections {
    max: usize,
    requests: Arc<Shares>,
    table: Mutex<Table>,
    /// Tells the listener that a connection has closed, or has begun or ended a request.
    changed: Notify,
}

#[derive(Default)]
struct Table {
    open: HashMap<u64, Entry>,
    last_number: u64,
    /// The one that has been told to close. A request that it then begins takes that back.
    evicted: Option<u64>,
}

struct Entry {
    /// `None` until it has made a request that a tenant may.
    tenant: Option<String>,
    /// Held until the whole response has been sent.
    request: Option<Arc<Share>>,
    opened: Instant,
    idle_since: Instant,
    eviction: Arc<Notify>,
}

/// The other end of a connection.
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    connections: Arc<Connections>,
    number: u64,
    /// Whether all that is left of a response is in the server's buffer.
    is_answered: AtomicBool,
    eviction: Arc<Notify>,
}

/// The connection counts as open until this is dropped.
pub(crate) struct Registration(pub(super) Arc<Peer>);

impl Connections {
    pub(crate) fn new(max: usize, tenants: usize) -> Arc<Self> {
        // The rest are for probes, and for telling clients that they are refused.
        let requests = Shares::new((max - max.div_ceil(8)).max(1), tenants);
        Arc::new(Self { max, requests, table: Mutex::default(), changed: Notify::new() })
    }

    pub(crate) fn open(&self) -> usize {
        self.table().open.len()
    }

    pub(crate) fn requests(&self) -> usize {
        self.requests.taken()
    }

    /// Waits until there is room. Only one task may call it.
    pub(crate) async fn register(self: &Arc<Self>, address: SocketAddr) -> Registration {
        while self.open() >= self.max {
            let retry_at = self.table().evict_one();
            match retry_at {
                Some(time) => _ = timeout_at(time, self.changed.notified()).await,
                None => self.changed.notified().await,
            }
        }
        let (mut table, now, eviction) = (self.table(), Instant::now(), Arc::new(Notify::new()));
        let number = table.last_number + 1;
        table.last_number = number;
        let entry = Entry {
            tenant: None,
            request: None,
            opened: now,
            idle_since: now,
            eviction: eviction.clone(),
        };
        table.open.insert(number, entry);
        let (connections, is_answered) = (self.clone(), false.into());
        Registration(Arc::new(Peer { address, connections, number, is_answered, eviction }))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    /// Picks the longest idle of whoever has most that are idle. Those that have shown no token
    /// count as one client, which loses a tie. If that one is too new, returns when to try again.
    fn evict_one(&mut self) -> Option<Instant> {
        if self.evicted.is_some() {
            return None;
        }
        let idle = || self.open.iter().filter(|(_, entry)| entry.request.is_none());
        let mut counts = HashMap::<_, usize>::new();
        for (_, entry) in idle() {
            *counts.entry(&entry.tenant).or_default() += 1;
        }
        let (number, entry) = idle().min_by_key(|(number, it)| {
            (Reverse(counts[&it.tenant]), it.tenant.is_some(), it.idle_since, **number)
        })?;
        if entry.opened.elapsed() < GRACE {
            return Some(entry.opened + GRACE);
        }
        entry.eviction.notify_one();
        self.evicted = Some(*number);
        None
    }
}

impl Peer {
    /// `None` if the tenant has as many requests under way as it may.
    pub(crate) fn begin_request(&self, tenant: &str) -> Option<Arc<Share>> {
        let share = self.connections.requests.take(tenant).map(Arc::new);
        self.is_answered.store(false, Ordering::SeqCst);
        self.update(|table| {
            table.evicted.take_if(|number| *number == self.number);
            if let Some(entry) = table.open.get_mut(&self.number) {
                entry.tenant = Some(tenant.into());
                // The response to an earlier request may not have been sent yet.
                entry.request = share.clone().or(entry.request.take());
            }
        });
        share
    }

    /// Call it when the server has taken the last of a response's body.
    pub(crate) fn end_response(&self) {
        self.is_answered.store(true, Ordering::SeqCst);
    }

    /// Call it whenever the server has nothing left to write.
    pub(crate) fn flushed(&self) {
        if self.is_answered.swap(false, Ordering::SeqCst) {
            self.update(|table| {
                if let Some(entry) = table.open.get_mut(&self.number)
                    && entry.request.take().is_some()
                {
                    entry.idle_since = Instant::now();
                }
            });
        }
    }

    /// Returns when the connection must close.
    pub(crate) async fn evicted(&self) {
        let is_evicted = || self.connections.table().evicted == Some(self.number);
        loop {
            // An earlier call that was dropped may have taken the notification.
            if !is_evicted() {
                self.eviction.notified().await;
            }
            // A request that has arrived is read first.
            tokio::task::yield_now().await;
            if is_evicted() {
                return;
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut Table)) {
        change(&mut self.connections.table());
        self.connections.changed.notify_one();
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.update(|table| {
            table.evicted.take_if(|number| *number == self.0.number);
            table.open.remove(&self.0.number);
        });
    }
}
