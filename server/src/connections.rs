//! Tracks open connections. Each request counts against its tenant's share. At the connection
//! limit, an idle connection is evicted to make room for a new one.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use oncevm_executor::unstable::{Share, Shares};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::util::lock;

/// A new connection has this long to authenticate before it can be evicted.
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
    last_id: u64,
    /// The connection that is being evicted. If it begins a request, the eviction is cancelled.
    evicted: Option<u64>,
}

struct Entry {
    /// `None` until it has made an authenticated request.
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
    id: u64,
    /// Whether the rest of the response is in hyper's write buffer.
    is_buffered: AtomicBool,
    eviction: Arc<Notify>,
}

/// The connection counts as open until this is dropped.
pub(crate) struct Registration(pub(super) Arc<Peer>);

impl Connections {
    pub(crate) fn new(max: usize, tenants: usize) -> Arc<Self> {
        // An eighth of the connections are left for health probes and for rejecting requests.
        let requests = Shares::new((max - max.div_ceil(8)).max(1), tenants);
        Arc::new(Self { max, requests, table: Mutex::default(), changed: Notify::new() })
    }

    pub(crate) fn set_tenants(&self, count: usize) {
        self.requests.set_tenants(count);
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
        let id = table.last_id + 1;
        table.last_id = id;
        let entry = Entry {
            tenant: None,
            request: None,
            opened: now,
            idle_since: now,
            eviction: eviction.clone(),
        };
        table.open.insert(id, entry);
        let (connections, is_buffered) = (self.clone(), false.into());
        Registration(Arc::new(Peer { address, connections, id, is_buffered, eviction }))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }
}

impl Table {
    /// Evicts the longest-idle connection of the tenant with the most idle ones. Unauthenticated
    /// connections count as one tenant, which loses a tie. If the chosen connection is still in its
    /// grace period, returns when that ends.
    fn evict_one(&mut self) -> Option<Instant> {
        if self.evicted.is_some() {
            return None;
        }
        let idle = || self.open.iter().filter(|(_, entry)| entry.request.is_none());
        let mut counts = HashMap::<_, usize>::new();
        for (_, entry) in idle() {
            *counts.entry(&entry.tenant).or_default() += 1;
        }
        let (id, entry) = idle().min_by_key(|(id, it)| {
            (Reverse(counts[&it.tenant]), it.tenant.is_some(), it.idle_since, **id)
        })?;
        if entry.opened.elapsed() < GRACE {
            return Some(entry.opened + GRACE);
        }
        entry.eviction.notify_one();
        self.evicted = Some(*id);
        None
    }
}

impl Peer {
    /// `None` if the tenant has no room for another request.
    pub(crate) fn begin_request(&self, tenant: &str) -> Option<Arc<Share>> {
        let share = self.connections.requests.take(tenant).map(Arc::new);
        self.is_buffered.store(false, Ordering::SeqCst);
        self.update(|table| {
            table.evicted.take_if(|id| *id == self.id);
            if let Some(entry) = table.open.get_mut(&self.id) {
                entry.tenant = Some(tenant.into());
                // The response to an earlier request may not have been sent yet.
                entry.request = share.clone().or(entry.request.take());
            }
        });
        share
    }

    /// Called when hyper has taken the end of a response's body.
    pub(crate) fn end_response(&self) {
        self.is_buffered.store(true, Ordering::SeqCst);
    }

    /// Called whenever hyper's write buffer is empty.
    pub(crate) fn flushed(&self) {
        if self.is_buffered.swap(false, Ordering::SeqCst) {
            self.update(|table| {
                if let Some(entry) = table.open.get_mut(&self.id)
                    && entry.request.take().is_some()
                {
                    entry.idle_since = Instant::now();
                }
            });
        }
    }

    /// Returns when the connection must close.
    pub(crate) async fn evicted(&self) {
        let is_evicted = || self.connections.table().evicted == Some(self.id);
        loop {
            // An earlier call that was dropped may have taken the notification.
            if !is_evicted() {
                self.eviction.notified().await;
            }
            // Let the connection read a request that has already arrived.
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
            table.evicted.take_if(|id| *id == self.0.id);
            table.open.remove(&self.0.id);
        });
    }
}
