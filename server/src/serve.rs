//! Starts, runs and drains the HTTP service. `docs/serving.md` is its manual.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use oncevm_executor::unstable::Shares;
use oncevm_executor::{Builder, Executor};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::audit::AuditLog;
use crate::budget::Budgets;
use crate::capacity::{Capacity, raise_descriptor_limit};
use crate::config::Config;
use crate::connections::Connections;
use crate::http::{finished, listener, only_for_programs, router};
use crate::log::log;
use crate::progress::ProgressLines;
use crate::request_log::RequestLog;
use crate::sandboxes::Registry;
use crate::service::{SHUTDOWN_GRACE, Service};
use crate::settings::Settings;
use crate::telemetry::{Metrics, Otlp};
use crate::text::error_message;
use crate::tls;
use crate::turns::Turns;
use crate::usage::Usages;
use crate::util::{lock, set};
use crate::{api, e2b, grant_uses, lifecycle, reload, task_context};

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);

/// What the command line overrides or selects.
pub struct Options {
    /// Overrides the configuration's address.
    pub listen: Option<SocketAddr>,
    /// Overrides the configuration's `executor.name`.
    pub name: Option<String>,
    /// Only validate the configuration.
    pub check_only: bool,
}

/// Runs the service until a signal stops it.
pub fn serve(config: Config, options: &Options) -> Result<()> {
    let address = options.listen.unwrap_or(config.listen.0);
    let settings = Arc::new(Settings::new(config, address)?);
    let config = &settings.config;
    let builder = set(config.executor_builder()?, options.name.as_ref(), Builder::name);
    if options.check_only {
        match Executor::builder().start() {
            Ok(executor) => config.check_images(&executor)?,
            Err(error) => log(format_args!(
                "warning: cannot check the names of images: {}",
                error_message(&error)
            )),
        }
        log("the configuration is valid");
        return Ok(());
    }
    // For the OTLP exporters. This fails only if a provider is already installed.
    let _ = tls::crypto_provider().install_default();
    if !address.ip().to_canonical().is_loopback() && settings.tls.is_none() {
        log("warning: without [tls], tokens and code cross the network in the clear");
    }
    let capacity = Capacity::within(raise_descriptor_limit(), config, &builder)?;
    if let Some(warning) = &capacity.warning {
        log(format_args!("warning: {warning}"));
    }
    let builder = task_context::propagate(capacity.apply_to(builder));

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // Running jobs and transfers block threads. The tenants' shares limit those, not the runtime.
    runtime.max_blocking_threads(capacity.connections.saturating_add(1 << 16));
    let runtime = runtime.enable_all().build()?;
    let (metrics, tenants) = (Metrics::new(), config.tenants.len());
    let otlp = Otlp::from_environment(&metrics, tenants)?.map(Arc::new);
    let audit = config.audit.as_ref().map(|audit| AuditLog::open(audit, config));
    let audit = audit.transpose()?.map(Arc::new);
    let builder = builder.on_use(grant_uses::recorder(audit.clone(), otlp.clone()));
    let executor = builder.progress(ProgressLines::default()).build_in_background().start()?;
    // Fail now, not at every request, if workers cannot be confined.
    executor.confinement()?;
    config.check_images(&executor)?;
    let usage = Arc::new(Usages::default());
    let service = Arc::new(Service {
        request_log: RequestLog::open(config)?.into(),
        metrics,
        connections: Connections::new(capacity.connections, tenants),
        port_connections: Shares::new(capacity.port_connections, tenants),
        runs: TaskTracker::new(),
        shutdown: CancellationToken::new(),
        budgets: Budgets::new(config),
        sandboxes: Registry::new(audit.clone(), otlp.clone(), usage.clone()),
        run_code_turns: Turns::default(),
        is_warm: AtomicBool::new(false),
        is_draining: AtomicBool::new(false),
        audit,
        otlp,
        executor,
        usage,
        address,
        settings: Mutex::new(settings.clone()),
        started_with: settings,
    });
    let outcome = runtime.block_on(run(&service));
    stop_sandboxes_on_signal(&service);
    // An upload that has stalled delays a pause until the runtime has dropped it.
    let pausing = service.clone();
    let pausing = std::thread::spawn(move || pausing.sandboxes.pause_all());
    let deadline = Instant::now() + SHUTDOWN_GRACE;
    service.runs.close();
    let _ = runtime.block_on(async { timeout(SHUTDOWN_GRACE, service.runs.wait()).await });
    runtime.shutdown_timeout(deadline.saturating_duration_since(Instant::now()));
    let _ = pausing.join();
    // Any that was registered since.
    service.sandboxes.pause_all();
    if let Some(otlp) = &service.otlp {
        otlp.flush();
    }
    if let Some(request_log) = &*lock(&service.request_log) {
        request_log.close();
    }
    outcome
}

async fn run(service: &Arc<Service>) -> Result<()> {
    let address = service.address;
    let mut stop = stop_signals()?;
    let (reloaded, reloads) = mpsc::sync_channel(1);
    tokio::spawn(reload_on(signal(SignalKind::hangup())?, service.clone(), reloaded));
    let listener =
        listener::listen(address).with_context(|| format!("cannot listen on {address}"))?;
    let scheme = if service.settings().tls.is_some() { "https" } else { "http" };
    log(format_args!("listening on {scheme}://{}", listener.local_addr()?));

    tokio::spawn(maintain(service.clone()));
    tokio::spawn(remove_expired(service.clone()));
    let (close, closing) = watch::channel(false);
    let own = only_for_programs(service, router(service, api::routes()));
    let router = finished(service, e2b::in_front_of(service, own));
    let mut connections =
        tokio::spawn(listener::accept(service.clone(), router, listener, closing));
    tokio::select! {
        Ok(error) = keep_pools(service.clone(), reloads)? => return Err(error),
        () = stop_signal(&mut stop) => {}
    }

    log("draining");
    service.is_draining.store(true, Ordering::SeqCst);
    let drain = &service.settings().config.drain;
    let drained = async {
        // A load balancer needs this long to see that the service is not ready.
        sleep(Duration::from_millis(drain.delay_ms)).await;
        service.sandboxes.suspend_deadlines();
        let _ = close.send(true);
        let limit = Duration::from_millis(drain.timeout_ms);
        timeout(limit, &mut connections).await
    };
    let is_drained = tokio::select! {
        outcome = drained => outcome.is_ok(),
        () = stop_signal(&mut stop) => false,
    };
    if !is_drained {
        log("cancelling the remaining runs");
        close.send_replace(true);
        service.shutdown.cancel();
        // This also ends the other requests to sandboxes.
        let service = service.clone();
        tokio::task::spawn_blocking(move || service.sandboxes.pause_all());
        tokio::select! {
            _ = timeout(SHUTDOWN_GRACE, connections) => {}
            () = stop_signal(&mut stop) => {}
        }
    }
    Ok(())
}

async fn reload_on(mut hangup: Signal, service: Arc<Service>, reloaded: mpsc::SyncSender<()>) {
    while hangup.recv().await.is_some() {
        let service = service.clone();
        if let Ok(true) = tokio::task::spawn_blocking(move || reload::reload(&service)).await {
            // One that is already waiting will see these settings too.
            let _ = reloaded.try_send(());
        }
    }
}

/// Fills the configured pools, and updates them after each reload. That may take minutes, so it has
/// a thread of its own. The receiver gets a value only if the first filling fails.
fn keep_pools(
    service: Arc<Service>,
    reloads: mpsc::Receiver<()>,
) -> std::io::Result<oneshot::Receiver<Error>> {
    let (failed, failure) = oneshot::channel();
    std::thread::Builder::new().name("oncevm-pools".into()).spawn(move || {
        let mut followed = service.started_with.clone();
        for (name, count) in &followed.config.pools {
            if let Err(error) = service.executor.keep_warm(name.get_ref(), *count) {
                let _ = failed
                    .send(Error::new(error).context(format!("cannot fill the pool of {name}")));
                return;
            }
        }
        service.is_warm.store(true, Ordering::SeqCst);
        log("ready");
        // The thread must not keep the executor, and so its workers, from ending with the service.
        let weak = Arc::downgrade(&service);
        drop(service);
        while let Some(service) = reloads.recv().ok().and_then(|()| weak.upgrade()) {
            let previous = std::mem::replace(&mut followed, service.settings());
            reload::update_pools(&service, &previous.config, &followed.config);
        }
    })?;
    Ok(failure)
}

/// A guest can draw out its pause, so a further signal gives up on those that are left.
fn stop_sandboxes_on_signal(service: &Arc<Service>) {
    let service = Arc::downgrade(service);
    // The service's own runtime ends before the pauses do.
    std::thread::spawn(move || -> std::io::Result<()> {
        tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
            stop_signal(&mut stop_signals()?).await;
            service.upgrade().inspect(|service| service.sandboxes.stop_all());
            Ok(())
        })
    });
}

fn stop_signals() -> std::io::Result<[Signal; 2]> {
    Ok([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?])
}

async fn stop_signal([first, second]: &mut [Signal; 2]) {
    tokio::select! {
        _ = first.recv() => {}
        _ = second.recv() => {}
    }
}

/// Counts sandboxes' usage, removes or pauses those whose time is up, and checks the audit log.
async fn maintain(service: Arc<Service>) {
    loop {
        sleep(MAINTENANCE_INTERVAL).await;
        let service = service.clone();
        let _ = tokio::task::spawn_blocking(move || {
            service.sandboxes.remove_ended();
            service.sandboxes.count_running();
            // A drain pauses them all, with their processes.
            if !service.is_draining() {
                lifecycle::pause_overdue(&service);
            }
            if let Some(audit) = &service.audit {
                audit.check_writable();
            }
        })
        .await;
    }
}

async fn remove_expired(service: Arc<Service>) {
    loop {
        let service = service.clone();
        if let Ok(Err(error)) =
            tokio::task::spawn_blocking(move || service.executor.remove_expired()).await
        {
            log(format_args!("cannot remove what has expired: {}", error_message(&error)));
        }
        sleep(EXPIRY_INTERVAL).await;
    }
}
