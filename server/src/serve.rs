//! `oncevm serve`: the executor over HTTP. `docs/serving.md` is its manual.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oncevm_executor::unstable::Shares;
use oncevm_executor::{Builder, Executor, Progress};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio_rustls::TlsAcceptor;

use crate::audit::AuditLog;
use crate::budget::Budgets;
use crate::cancels::Cancels;
use crate::capacity::Capacity;
use crate::config::Config;
use crate::connections::Connections;
use crate::http::{listener, tls};
use crate::log::log;
use crate::sandboxes::Sandboxes;
use crate::telemetry::{Metrics, Otlp};
use crate::{Failure, capacity, sandboxes, uses};

/// For runs that were cancelled to send their responses, and again to write their audit records.
pub(crate) const LAST_WORDS: Duration = Duration::from_secs(10);

/// What the command line overrides or selects.
pub struct Options {
    /// Overrides the configuration's address.
    pub listen: Option<SocketAddr>,
    /// Overrides the configuration's `executor.name`.
    pub name: Option<String>,
    /// Only validate the configuration.
    pub check_only: bool,
}

/// What every request shares.
pub(crate) struct Service {
    pub(crate) config: Config,
    pub(crate) executor: Executor,
    pub(crate) audit: Option<Arc<AuditLog>>,
    pub(crate) otlp: Option<Arc<Otlp>>,
    pub(crate) metrics: Metrics,
    pub(crate) budgets: Budgets,
    pub(crate) connections: Arc<Connections>,
    pub(crate) port_connections: Arc<Shares>,
    pub(crate) cancels: Cancels,
    pub(crate) sandboxes: Sandboxes,
    pub(crate) is_warm: AtomicBool,
    pub(crate) is_draining: AtomicBool,
}

/// Runs the service until a signal stops it. `progress` hears of image builds.
pub fn serve(
    config: Config,
    options: &Options,
    progress: impl Progress + 'static,
) -> Result<(), Failure> {
    let address = options.listen.unwrap_or(config.listen.0);
    let is_loopback = address.ip().to_canonical().is_loopback();
    if !is_loopback && config.tenants.is_empty() {
        return Err(format!(
            "will not listen on {address} without tokens, since anyone could then run code. Add a \
             tenant to the configuration (`oncevm token` shows how), or listen on loopback"
        )
        .into());
    }
    config.check_secrets_need_tokens()?;
    let tls = config.tls.as_ref().map(tls::tls_acceptor).transpose()?;
    let builder = crate::util::set(config.executor()?, options.name.as_ref(), Builder::name);
    if options.check_only {
        match Executor::builder().start() {
            Ok(executor) => config.check_images(&executor)?,
            Err(error) => log(format_args!("warning: cannot check the names of images: {error}")),
        }
        log("the configuration is valid");
        return Ok(());
    }
    // For the OTLP exporters. It fails only if there is one already.
    let _ = tls::crypto().install_default();
    if !is_loopback && tls.is_none() {
        log("warning: without [tls], tokens and code cross the network in the clear");
    }
    let capacity = Capacity::within(capacity::raise_descriptor_limit(), &config, &builder)?;
    if let Some(warning) = &capacity.warning {
        log(format_args!("warning: {warning}"));
    }
    let builder = capacity.apply_to(builder);

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // A request blocks a thread. The tenants' shares bound those, and none must wait for another.
    runtime.max_blocking_threads(capacity.connections.saturating_add(1 << 16));
    let runtime = runtime.enable_all().build()?;
    let (metrics, tenants) = (Metrics::new(), config.tenants.len());
    let otlp = Otlp::from_environment(&metrics, tenants)?.map(Arc::new);
    let audit = config.audit.as_ref().map(|audit| AuditLog::open(audit, &config));
    let audit = audit.transpose()?.map(Arc::new);
    let builder = builder.on_use(uses::recorder(audit.clone(), otlp.clone()));
    let executor = builder.progress(progress).build_in_background().start()?;
    // Rather now than at every request.
    executor.confinement()?;
    config.check_images(&executor)?;
    let service = Arc::new(Service {
        audit,
        metrics,
        connections: Connections::new(capacity.connections, tenants),
        port_connections: Shares::new(capacity.port_connections, tenants),
        cancels: Cancels::default(),
        budgets: Budgets::new(&config),
        sandboxes: Sandboxes::default(),
        is_warm: AtomicBool::new(false),
        is_draining: AtomicBool::new(false),
        otlp,
        executor,
        config,
    });
    let outcome = runtime.block_on(run(&service, address, tls));
    service.destroy_sandboxes();
    runtime.shutdown_timeout(LAST_WORDS);
    service.otlp.iter().for_each(|otlp| otlp.flush());
    outcome
}

async fn run(
    service: &Arc<Service>,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
) -> Result<(), Failure> {
    let mut stop = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    // Log rotators send it out of habit. The audit log notices a rename by itself.
    let _ignored = signal(SignalKind::hangup())?;
    let listener = listener::listen(address);
    let listener = listener.map_err(|error| format!("cannot listen on {address}: {error}"))?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    log(format_args!("listening on {scheme}://{}", listener.local_addr()?));

    tokio::spawn(sandboxes::sweep_for_ever(service.clone()));
    let (close, closing) = watch::channel(false);
    let mut connections = tokio::spawn(listener::accept(service.clone(), listener, tls, closing));
    tokio::select! {
        Ok(error) = warm_up(service.clone())? => return Err(error.into()),
        () = either(&mut stop) => {}
    }

    log("draining");
    service.is_draining.store(true, Ordering::SeqCst);
    let drained = async {
        // A load balancer needs this long to see that we are not ready.
        tokio::time::sleep(Duration::from_millis(service.config.drain.delay_ms)).await;
        let _ = close.send(true);
        let limit = Duration::from_millis(service.config.drain.timeout_ms);
        tokio::time::timeout(limit, &mut connections).await
    };
    let is_drained = tokio::select! {
        outcome = drained => outcome.is_ok(),
        () = either(&mut stop) => false,
    };
    if !is_drained {
        log("cancelling the runs that are left");
        close.send_replace(true);
        service.cancels.cancel_all();
        // That ends the other requests to them.
        let own = service.clone();
        tokio::task::spawn_blocking(move || own.destroy_sandboxes());
        tokio::select! {
            _ = tokio::time::timeout(LAST_WORDS, connections) => {}
            () = either(&mut stop) => {}
        }
    }
    Ok(())
}

/// Fills the configured pools. Only a failure is sent.
fn warm_up(service: Arc<Service>) -> std::io::Result<oneshot::Receiver<String>> {
    let (failed, failure) = oneshot::channel();
    std::thread::Builder::new().name("oncevm-warm-up".into()).spawn(move || {
        for (name, count) in &service.config.pools {
            if let Err(error) = service.executor.keep_warm(name.get_ref(), *count) {
                let _ = failed.send(format!("cannot fill the pool of {name}: {error}"));
                return;
            }
        }
        service.is_warm.store(true, Ordering::SeqCst);
        log("ready");
    })?;
    Ok(failure)
}

async fn either([first, second]: &mut [Signal; 2]) {
    tokio::select! {
        _ = first.recv() => {}
        _ = second.recv() => {}
    }
}
