//! Applies a changed configuration, on SIGHUP, while runs and sandboxes go on.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::capacity::{Capacity, raise_descriptor_limit};
use crate::config::Config;
use crate::log::log;
use crate::request_log::RequestLog;
use crate::service::Service;
use crate::settings::Settings;
use crate::text::error_message;
use crate::util::lock;

/// Reads the configuration's file again, and logs the outcome. Returns whether it is in force.
pub(crate) fn reload(service: &Service) -> bool {
    let outcome = replace_settings(service);
    match &outcome {
        Ok(()) => log("the configuration has been reloaded"),
        Err(error) => log(format_args!(
            "cannot reload, so the old settings stay in force: {}",
            error_message(&**error)
        )),
    }
    outcome.is_ok()
}

fn replace_settings(service: &Service) -> Result<()> {
    let (old, started) = (service.settings(), &service.started_with.config);
    let new = Settings::new(old.config.read_again()?, service.address)?;
    let config = &new.config;
    // A half-written file must not open the service, nor a secret reach an anonymous sandbox.
    ensure!(
        old.config.tenants.is_empty() == config.tenants.is_empty(),
        "only a restart turns tokens on or off, by adding the first tenant or removing the last"
    );
    ensure!(old.tls.is_some() == new.tls.is_some(), "only a restart turns [tls] on or off");
    let builder = config.executor_builder()?;
    let capacity = Capacity::within(raise_descriptor_limit(), config, &builder)?;
    if let Some(shortage) = capacity.warning {
        let needs_more = config.has_grants() && !started.has_grants();
        ensure!(!needs_more, "{shortage}, so only a restart can add the first grant");
    }
    config.check_images(&service.executor)?;
    let request_log = RequestLog::open(config)?;

    // Nothing fails after this. A new tenant's token works only once its limits are all in place.
    service.executor.reconfigure(builder)?;
    let tenants = config.tenants.len();
    service.budgets.set_tenants(tenants);
    service.connections.set_tenants(tenants);
    service.port_connections.set_tenants(tenants);
    if let Some(otlp) = &service.otlp {
        otlp.set_tenants(tenants);
    }
    if let Some(audit) = &service.audit {
        audit.set_tenants(config);
    }
    for name in started.differences_that_need_a_restart(config) {
        log(format_args!("warning: the change to {name} takes effect at the next restart"));
    }
    *lock(&service.request_log) = request_log;
    *lock(&service.settings) = Arc::new(new);
    Ok(())
}

/// Follows the store's images, and gives each pool its size. `previous` is the configuration that
/// the pools follow so far. This may take minutes, during which the old images serve.
pub(crate) fn update_pools(service: &Service, previous: &Config, config: &Config) {
    let executor = &service.executor;
    let report = |what: &str, name: &str, outcome: Result<(), oncevm_executor::Error>| {
        if let Err(error) = outcome {
            log(format_args!("cannot {what} {name}: {}", error_message(&error)));
        }
    };
    for pool in executor.stats().pools {
        let changed = executor.refresh(&pool.image);
        if matches!(changed, Ok(true)) {
            log(format_args!("image {} has changed in the store", pool.image));
        }
        report("switch to the new version of", &pool.image, changed.map(drop));
    }
    let default = service.started_with.config.warm_on_use();
    let dropped = previous.pools.keys().filter(|name| !config.pools.contains_key(*name));
    let dropped = dropped.filter(|name| executor.image(name.get_ref()).is_ok_and(|it| it.ready));
    let sizes = config.pools.iter().map(|(name, size)| (name, *size));
    for (name, size) in dropped.map(|name| (name, default)).chain(sizes) {
        report("fill the pool of", name.get_ref(), executor.keep_warm(name.get_ref(), size));
    }
    log("the pools and images are up to date");
}
