//! The state that all requests share.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::State;
use oncevm_executor::unstable::Shares;
use oncevm_executor::{Ceilings, Executor};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::audit::AuditLog;
use crate::budget::Budgets;
use crate::connections::Connections;
use crate::request_log::RequestLog;
use crate::sandboxes::Registry;
use crate::settings::Settings;
use crate::telemetry::{Metrics, Otlp};
use crate::turns::Turns;
use crate::usage::Usages;
use crate::util::lock;

/// How long cancelled runs get to send their responses, and then to write their audit records.
pub(crate) const SHUTDOWN_GRACE: Duration = Duration::from_secs(10);

/// The extractor for the service.
pub(crate) type Shared = State<Arc<Service>>;

pub(crate) struct Service {
    pub(crate) settings: Mutex<Arc<Settings>>,
    /// For what only a restart changes.
    pub(crate) started_with: Arc<Settings>,
    pub(crate) address: SocketAddr,
    pub(crate) request_log: Mutex<Option<Arc<RequestLog>>>,
    pub(crate) usage: Arc<Usages>,
    pub(crate) executor: Executor,
    pub(crate) audit: Option<Arc<AuditLog>>,
    pub(crate) otlp: Option<Arc<Otlp>>,
    pub(crate) metrics: Metrics,
    pub(crate) budgets: Budgets,
    pub(crate) connections: Arc<Connections>,
    pub(crate) port_connections: Arc<Shares>,
    /// The tasks of runs. One outlives its request, to record its end.
    pub(crate) runs: TaskTracker,
    /// Cancelled when a drain times out.
    pub(crate) shutdown: CancellationToken,
    pub(crate) sandboxes: Registry,
    pub(crate) run_code_turns: Turns,
    pub(crate) is_warm: AtomicBool,
    pub(crate) is_draining: AtomicBool,
}

impl Service {
    pub(crate) fn settings(&self) -> Arc<Settings> {
        lock(&self.settings).clone()
    }

    pub(crate) fn ceilings(&self, tenant: &str) -> Ceilings {
        let config = &self.settings().config;
        config.ceilings(config.tenant(tenant))
    }

    pub(crate) fn client_timeout(&self) -> Duration {
        self.started_with.config.http.client_timeout()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::SeqCst)
    }
}
