//! The sandboxes that the service keeps for its tenants. To any other tenant, one does not exist.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oncevm_executor::Sandbox;
use tokio::sync::Semaphore;

use super::Service;
use super::call::Caller;
use super::telemetry::Adoption;
use crate::log::log;

/// Each holds a thread for as long as the guest takes.
const MAX_CALLS: usize = 32;
/// To its ports. Each has two threads.
const MAX_CONNECTIONS: usize = 64;
/// For so many sandboxes that are gone, their tenant is still told why.
const REMEMBERED: usize = 4096;
const SWEEP_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Sandboxes {
    register: Mutex<Register>,
    /// Held while endings are recorded, so that no sweep returns before another's are in the log.
    sweeping: Mutex<()>,
}

#[derive(Default)]
struct Register {
    alive: BTreeMap<String, Arc<Kept>>,
    /// Id, tenant and reason, oldest first.
    ended: VecDeque<(String, Option<String>, String)>,
}

pub(crate) struct Kept {
    pub(crate) sandbox: Sandbox,
    /// The id of the sandbox that it is a copy of.
    pub(crate) parent: Option<String>,
    pub(crate) calls: Arc<Semaphore>,
    pub(crate) connections: Arc<Semaphore>,
    owner: Caller,
    _span: Option<Adoption>,
}

impl Sandboxes {
    /// An error is why it has ended, if it ever was this caller's.
    pub(crate) fn find(&self, caller: &Caller, id: &str) -> Result<Arc<Kept>, Option<String>> {
        let register = self.register();
        match register.alive.get(id).filter(|kept| kept.owner.tenant == caller.tenant) {
            Some(kept) => {
                kept.sandbox.ending().map_or(Ok(kept.clone()), |why| Err(Some(why.into())))
            }
            None => {
                let found = register.ended.iter().find(|it| it.0 == id && it.1 == caller.tenant);
                Err(found.map(|(.., reason)| reason.clone()))
            }
        }
    }

    pub(crate) fn of(&self, caller: &Caller) -> Vec<Arc<Kept>> {
        let is_listed = |kept: &&Arc<Kept>| {
            kept.owner.tenant == caller.tenant && kept.sandbox.ending().is_none()
        };
        self.register().alive.values().filter(is_listed).cloned().collect()
    }

    fn register(&self) -> MutexGuard<'_, Register> {
        self.register.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Service {
    /// One that cannot be recorded is destroyed.
    pub(crate) fn keep(
        &self,
        caller: &Caller,
        sandbox: Sandbox,
        parent: Option<&str>,
    ) -> std::io::Result<Arc<Kept>> {
        self.audit.iter().try_for_each(|audit| audit.sandbox_start(caller, &sandbox, parent))?;
        let kept = Arc::new(Kept {
            _span: self.otlp.as_ref().map(|otlp| otlp.sandbox(&sandbox, caller.tenant.as_deref())),
            sandbox,
            parent: parent.map(String::from),
            calls: Semaphore::new(MAX_CALLS).into(),
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
            owner: Caller { _share: None, ..caller.clone() },
        });
        self.sandboxes.register().alive.insert(kept.sandbox.id().into(), kept.clone());
        Ok(kept)
    }

    /// Records and frees those that have ended.
    pub(crate) fn sweep(&self) {
        let _turn = self.sandboxes.sweeping.lock().unwrap_or_else(PoisonError::into_inner);
        let mut register = self.sandboxes.register();
        let ended: Vec<_> =
            register.alive.extract_if(.., |_, it| it.sandbox.ending().is_some()).collect();
        let reason = |kept: &Kept| kept.sandbox.ending().unwrap_or_default().to_owned();
        register
            .ended
            .extend(ended.iter().map(|(id, it)| (id.clone(), it.owner.tenant.clone(), reason(it))));
        let surplus = register.ended.len().saturating_sub(REMEMBERED);
        register.ended.drain(..surplus);
        drop(register);
        for (id, kept) in ended {
            if let Some(Err(error)) =
                self.audit.as_ref().map(|it| it.sandbox_end(&kept.owner, &id, &reason(&kept)))
            {
                log(format_args!("cannot record the end of sandbox {id}: {error}"));
            }
        }
    }

    pub(crate) fn destroy_sandboxes(&self) {
        self.sandboxes.register().alive.values().for_each(|kept| kept.sandbox.destroy());
        self.sweep();
    }
}

pub(crate) async fn sweep_for_ever(service: Arc<Service>) {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        let service = service.clone();
        let _ = tokio::task::spawn_blocking(move || {
            service.sweep();
            if let Some(audit) = &service.audit {
                audit.check();
            }
        })
        .await;
    }
}
