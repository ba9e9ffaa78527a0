//! Prometheus metrics. No label comes from a request.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use oncevm_executor::{Run, Stats, Usage};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::usage;

type Labels = Vec<(&'static str, String)>;

pub(crate) struct Metrics {
    runs: Family<Labels, Counter>,
    refusals: Family<Labels, Counter>,
    dropped: Family<Labels, Counter>,
    stages: Family<Labels, Histogram, fn() -> Histogram>,
}

/// The HTTP side's current load.
pub(crate) struct Load {
    pub(crate) connections: usize,
    pub(crate) requests: usize,
    pub(crate) buffered_bytes: usize,
    /// Empty unless only the operator can read the metrics.
    pub(crate) tenants: BTreeMap<String, usage::Usage>,
}

/// The stages that a run went through, in order, with their milliseconds.
pub(crate) fn stages(usage: &Usage) -> impl Iterator<Item = (&'static str, f64)> {
    let later = [("compile", usage.compile_ms), ("run", usage.run_ms)];
    let always = [("queue", usage.queue_ms), ("restore", usage.restore_ms)];
    always.into_iter().chain(later.into_iter().filter(|(_, ms)| *ms > 0.0))
}

impl Metrics {
    pub(crate) fn new() -> Self {
        // From a quarter of a millisecond to nine minutes.
        let histogram = || Histogram::new(exponential_buckets(0.000_25, 2.0, 22));
        Self {
            runs: Family::default(),
            refusals: Family::default(),
            dropped: Family::default(),
            stages: Family::new_with_constructor(histogram),
        }
    }

    pub(crate) fn count_run(&self, image: &str, run: &Run, total: Duration) {
        let labels = |name, value: String| vec![("image", image.into()), (name, value)];
        self.runs.get_or_create(&labels("status", run.status.to_string())).inc();
        for (stage, ms) in stages(&run.usage).chain([("total", total.as_secs_f64() * 1000.0)]) {
            self.stages.get_or_create(&labels("stage", stage.into())).observe(ms / 1000.0);
        }
    }

    pub(crate) fn count_refusal(&self, code: &'static str) {
        self.refusals.get_or_create(&vec![("code", code.into())]).inc();
    }

    pub(crate) fn dropped_telemetry(&self, signal: &str, reason: &str) -> Counter {
        self.dropped
            .get_or_create(&vec![("signal", signal.into()), ("reason", reason.into())])
            .clone()
    }

    pub(crate) fn render(&self, stats: &Stats, load: &Load) -> String {
        let mut registry = Registry::with_prefix("oncevm");
        registry.register("runs", "Runs that had a VM", self.runs.clone());
        registry.register("refusals", "Requests that got an error response", self.refusals.clone());
        registry.register("stage_seconds", "The time of each stage of a run", self.stages.clone());
        let help = "Spans and log records that did not reach the collector";
        registry.register("telemetry_dropped", help, self.dropped.clone());
        let memory_help = "Guest memory of sandboxes and jobs, until it is freed";
        let resident = resident_bytes();
        for (name, help, value) in [
            ("connections", "Clients' open connections", load.connections as u64),
            ("requests", "Tenants' requests in progress", load.requests as u64),
            ("running", "Jobs that have a VM", stats.running as u64),
            ("queued", "Jobs that wait for a VM", stats.queued as u64),
            ("sandboxes", "Running sandboxes", stats.sandboxes as u64),
            ("guest_memory_bytes", memory_help, stats.memory_mib << 20),
            ("guest_memory_limit_bytes", "The limit on guest memory", stats.max_memory_mib << 20),
            ("buffered_bytes", "Request and response bodies in memory", load.buffered_bytes as u64),
            ("resident_memory_bytes", "The service's own memory, without workers", resident),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let [waiting, size] = [(); 2].map(|()| Family::<Labels, Gauge>::default());
        for pool in &stats.pools {
            let labels = vec![("image", pool.image.clone())];
            waiting.get_or_create(&labels).set(pool.waiting as i64);
            size.get_or_create(&labels).set(pool.size as i64);
        }
        registry.register("pool_waiting", "VMs that wait for a job", waiting);
        registry.register("pool_size", "The target size of a pool", size);
        register_usage(&mut registry, &load.tenants);
        let mut text = String::new();
        encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}

fn register_usage(registry: &mut Registry, tenants: &BTreeMap<String, usage::Usage>) {
    type Read = fn(&usage::Usage) -> f64;
    let counters: [(&str, &str, Read); 7] = [
        ("requests", "A tenant's requests", |it| it.requests as f64),
        ("refusals", "Those that got an error response", |it| it.refusals as f64),
        ("runs", "Its runs that had a VM", |it| it.runs as f64),
        ("run_seconds", "How long those ran and compiled", |it| it.run_ms / 1000.0),
        ("cpu_seconds", "The CPU time of its runs and sandboxes", |it| it.cpu_ms / 1000.0),
        ("sandboxes", "The sandboxes that it has started", |it| it.sandboxes as f64),
        ("sandbox_seconds", "How long those have lived", |it| it.sandbox_ms / 1000.0),
    ];
    for (name, help, read) in counters.into_iter().filter(|_| !tenants.is_empty()) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (tenant, usage) in tenants {
            family.get_or_create(&vec![("tenant", tenant.clone())]).inc_by(read(usage));
        }
        registry.register(format!("tenant_{name}"), help, family);
    }
}

fn resident_bytes() -> u64 {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0) * 4096
}
