//! The registry of sandboxes. A tenant can see only its own.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use oncevm_executor::unstable::OnTimeout;
use oncevm_executor::{Sandbox, SandboxUsage};
use tokio::sync::{OwnedMutexGuard, Semaphore};

use crate::audit::{AuditLog, Origin};
use crate::caller::Caller;
use crate::log::log;
use crate::telemetry::{Otlp, ParentSpan};
use crate::text::error_message;
use crate::usage::Usages;
use crate::util::lock;

/// Concurrent requests to one sandbox.
pub(crate) const MAX_REQUESTS: usize = 32;
/// Connections to one sandbox's ports, and streams of its output or events.
pub(crate) const MAX_CONNECTIONS: usize = 64;
/// How many ended sandboxes are remembered, so that their tenants can learn why they ended.
const MAX_ENDED: usize = 4096;

pub(crate) struct Registry {
    audit: Option<Arc<AuditLog>>,
    otlp: Option<Arc<Otlp>>,
    usage: Arc<Usages>,
    state: Mutex<State>,
    /// Serializes `remove_ended`, so that no call returns before another's records are in the log.
    removing: Mutex<()>,
    /// By id.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

#[derive(Default)]
struct State {
    running: BTreeMap<String, Arc<Entry>>,
    /// Oldest first.
    ended: VecDeque<Ended>,
}

pub(crate) struct Entry {
    pub(crate) sandbox: Arc<Sandbox>,
    /// The id of the sandbox that it was forked from.
    pub(crate) parent: Option<String>,
    pub(crate) requests: Arc<Semaphore>,
    pub(crate) connections: Arc<Semaphore>,
    pub(crate) tenant: Option<String>,
    /// When its VM started, here.
    pub(crate) registered_at: SystemTime,
    /// What clients have been told of its usage, oldest first.
    pub(crate) samples: Mutex<VecDeque<(SystemTime, SandboxUsage)>>,
    is_overdue: AtomicBool,
    /// Until when its life, and how much of its CPU time, is in the tenant's usage.
    counted: Mutex<(Instant, Duration)>,
    _span: Option<ParentSpan>,
}

struct Ended {
    id: String,
    tenant: Option<String>,
    reason: String,
}

pub(crate) enum NotFound {
    Unknown,
    /// The caller's sandbox has ended, for this reason.
    Ended(String),
}

impl Entry {
    pub(crate) fn is_overdue(&self) -> bool {
        self.is_overdue.load(Ordering::SeqCst)
    }

    pub(crate) fn retry_pause(&self) {
        self.is_overdue.store(false, Ordering::SeqCst);
    }
}

impl Registry {
    pub(crate) fn new(
        audit: Option<Arc<AuditLog>>,
        otlp: Option<Arc<Otlp>>,
        usage: Arc<Usages>,
    ) -> Self {
        let (state, removing, turns) = Default::default();
        Self { audit, otlp, usage, state, removing, turns }
    }

    /// Held during a resume or a pause at a timeout, so that other requests see how that has ended.
    pub(crate) async fn turn(&self, id: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let known = turns.entry(id.into()).or_default();
            let turn = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&turn);
            turn
        };
        turn.lock_owned().await
    }

    /// For a request that proves its right to a sandbox with that one's own token.
    pub(crate) fn find_of_any_tenant(&self, id: &str) -> Option<Arc<Entry>> {
        lock(&self.state).running.get(id).cloned()
    }

    /// Those that are to be paused now. Each is returned once.
    pub(crate) fn take_overdue(&self) -> Vec<Arc<Entry>> {
        let is_new = |Entry { sandbox, is_overdue, .. }: &Entry| {
            sandbox.lifecycle().on_timeout != OnTimeout::Destroy
                && sandbox.time_left().min(sandbox.idle_time_left()).is_zero()
                && !is_overdue.swap(true, Ordering::SeqCst)
        };
        self.running().into_iter().filter(|entry| is_new(entry)).collect()
    }

    pub(crate) fn find(&self, caller: &Caller, id: &str) -> Result<Arc<Entry>, NotFound> {
        let state = lock(&self.state);
        if let Some(entry) = state.running.get(id).filter(|it| it.tenant == caller.tenant) {
            return match entry.sandbox.ending() {
                Some(reason) => Err(NotFound::Ended(reason.into())),
                None => Ok(entry.clone()),
            };
        }
        let ended = state.ended.iter().rfind(|it| it.id == id && it.tenant == caller.tenant);
        Err(ended.map_or(NotFound::Unknown, |it| NotFound::Ended(it.reason.clone())))
    }

    pub(crate) fn list(&self, caller: &Caller) -> Vec<Arc<Entry>> {
        let is_listed =
            |it: &&Arc<Entry>| it.tenant == caller.tenant && it.sandbox.ending().is_none();
        lock(&self.state).running.values().filter(is_listed).cloned().collect()
    }

    /// Registers all of `sandboxes`. If an audit record cannot be written, it stops them all.
    pub(crate) fn insert_all(
        &self,
        caller: &Caller,
        sandboxes: &[Arc<Sandbox>],
        origin: &Origin,
    ) -> io::Result<Vec<Arc<Entry>>> {
        let entries: io::Result<_> =
            sandboxes.iter().map(|it| self.insert(caller, it.clone(), origin)).collect();
        if entries.is_err() {
            for sandbox in sandboxes {
                sandbox.stop();
            }
        }
        entries
    }

    fn insert(
        &self,
        caller: &Caller,
        sandbox: Arc<Sandbox>,
        origin: &Origin,
    ) -> io::Result<Arc<Entry>> {
        if let Origin::Resumed = origin {
            // The end of its last VM comes first.
            self.remove_ended();
        }
        if let Some(audit) = &self.audit {
            audit.sandbox_start(caller, &sandbox, origin)?;
        }
        let entry = Arc::new(Entry {
            _span: self.otlp.as_ref().map(|otlp| otlp.sandbox(&sandbox, caller.tenant.as_deref())),
            sandbox,
            parent: origin.parent().map(String::from),
            requests: Semaphore::new(MAX_REQUESTS).into(),
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
            tenant: caller.tenant.clone(),
            registered_at: SystemTime::now(),
            samples: Mutex::default(),
            is_overdue: false.into(),
            counted: Mutex::new((Instant::now(), Duration::ZERO)),
        });
        self.usage.add(caller.tenant_name(), |usage| usage.sandboxes += 1);
        lock(&self.state).running.insert(entry.sandbox.id().into(), entry.clone());
        Ok(entry)
    }

    /// Adds what a sandbox has used since it was last counted.
    fn count(&self, entry: &Entry) {
        let mut counted = lock(&entry.counted);
        let (now, cpu_time) = (Instant::now(), entry.sandbox.cpu_time());
        let (since, counted_cpu) = std::mem::replace(&mut *counted, (now, cpu_time));
        self.usage.add(entry.tenant.as_deref().unwrap_or_default(), |usage| {
            usage.sandbox_ms += (now - since).as_secs_f64() * 1000.0;
            usage.cpu_ms += cpu_time.saturating_sub(counted_cpu).as_secs_f64() * 1000.0;
        });
    }

    pub(crate) fn running(&self) -> Vec<Arc<Entry>> {
        lock(&self.state).running.values().cloned().collect()
    }

    pub(crate) fn count_running(&self) {
        self.running().iter().for_each(|entry| self.count(entry));
    }

    pub(crate) fn suspend_deadlines(&self) {
        self.running().iter().for_each(|entry| entry.sandbox.suspend_deadlines());
    }

    pub(crate) fn stop_all(&self) {
        self.running().iter().for_each(|entry| entry.sandbox.stop());
    }

    /// Frees the sandboxes that have ended, and writes their audit records.
    pub(crate) fn remove_ended(&self) {
        let _guard = lock(&self.removing);
        let mut state = lock(&self.state);
        // Kept until the lock is released, since dropping a sandbox may block.
        let entries: Vec<_> =
            state.running.extract_if(.., |_, it| it.sandbox.ending().is_some()).collect();
        let describe = |(id, entry): &(String, Arc<Entry>)| Ended {
            id: id.clone(),
            tenant: entry.tenant.clone(),
            reason: entry.sandbox.ending().unwrap_or_default().into(),
        };
        state.ended.extend(entries.iter().map(describe));
        let excess = state.ended.len().saturating_sub(MAX_ENDED);
        state.ended.drain(..excess);
        drop(state);
        for (_, entry) in &entries {
            self.count(entry);
        }
        let Some(audit) = &self.audit else { return };
        for (id, entry) in &entries {
            if let Err(error) = audit.sandbox_end(entry.tenant.as_deref(), &entry.sandbox) {
                log(format_args!("cannot record the end of sandbox {id}: {error}"));
            }
        }
    }

    /// A paused sandbox has been removed from the store.
    pub(crate) fn note_removal(&self, caller: &Caller, id: &str) {
        let mut state = lock(&self.state);
        for ended in state.ended.iter_mut().filter(|it| it.id == id && it.tenant == caller.tenant) {
            ended.reason = "it was destroyed".into();
        }
    }

    /// Pauses them all at once, so that a slow one delays no other. One that cannot be paused ends.
    pub(crate) fn pause_all(&self) {
        let running = self.running();
        let pause = |sandbox: &Sandbox| {
            if sandbox.ending().is_none()
                && let Err(error) = sandbox.pause_for_shutdown()
                && !sandbox.is_paused()
            {
                log(format_args!(
                    "cannot pause sandbox {}: {}",
                    sandbox.id(),
                    error_message(&error)
                ));
                sandbox.stop();
            }
        };
        thread::scope(|scope| {
            for Entry { sandbox, .. } in running.iter().map(Arc::as_ref) {
                if thread::Builder::new().spawn_scoped(scope, move || pause(sandbox)).is_err() {
                    pause(sandbox);
                }
            }
        });
        self.remove_ended();
    }
}
