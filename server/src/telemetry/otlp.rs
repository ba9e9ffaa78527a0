//! The exporters, set up from the standard `OTEL_*` variables.
//!
//! They work from bounded queues on threads of their own, and drop what does not fit.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use oncevm_executor::unstable::Shares;
use opentelemetry::logs::LoggerProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{LogExporter, Protocol, SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::{SdkLogger, SdkLoggerProvider};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::runtime::Runtime;

use super::metrics::Metrics;
use super::open_spans::OpenSpans;
use super::queue;
use crate::log::log;

const NAME: &str = "oncevm";
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Otlp {
    pub(crate) tracer: SdkTracer,
    pub(crate) logger: Option<SdkLogger>,
    pub(super) spans: Arc<OpenSpans>,
    traces: SdkTracerProvider,
    logs: Option<SdkLoggerProvider>,
    /// The tenants' shares of each queue.
    shares: Vec<Arc<Shares>>,
    /// For gRPC. It outlives the service's runtime, to export the last runs' records.
    _runtime: Runtime,
}

impl Otlp {
    /// `None` unless the environment names a collector or asks for OTLP.
    pub(crate) fn from_environment(metrics: &Metrics, tenants: usize) -> Result<Option<Self>> {
        let [for_traces, for_logs] = ["TRACES", "LOGS"].map(protocol);
        if variable("OTEL_SDK_DISABLED").as_deref() == Some("true")
            || for_traces.or(for_logs).is_none()
        {
            return Ok(None);
        }
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("oncevm-otlp").enable_all().build()?;
        let entered = runtime.enter();
        let context = "cannot export telemetry";

        // Even without an exporter, the tracer supplies the trace ids of log records.
        let mut traces = SdkTracerProvider::builder().with_resource(resource());
        let (mut shares, http) = (Vec::new(), Protocol::HttpBinary);
        if let Some(protocol) = for_traces {
            let exporter = match protocol {
                Protocol::Grpc => SpanExporter::builder().with_tonic().build(),
                _ => SpanExporter::builder().with_http().with_protocol(http).build(),
            };
            let processor = queue::span_processor(exporter.context(context)?, metrics, &mut shares);
            traces = traces.with_span_processor(processor);
        }
        let traces = traces.build();
        let logs = for_logs.map(|protocol| match protocol {
            Protocol::Grpc => LogExporter::builder().with_tonic().build(),
            _ => LogExporter::builder().with_http().with_protocol(http).build(),
        });
        let logs = logs.transpose().context(context)?;
        let logs = logs.map(|exporter| {
            SdkLoggerProvider::builder()
                .with_resource(resource())
                .with_log_processor(queue::log_processor(exporter, metrics, &mut shares))
                .build()
        });
        drop(entered);
        let (tracer, logger) = (traces.tracer(NAME), logs.as_ref().map(|logs| logs.logger(NAME)));
        let spans = Arc::default();
        let otlp = Self { tracer, logger, spans, traces, logs, shares, _runtime: runtime };
        otlp.set_tenants(tenants);
        Ok(Some(otlp))
    }

    pub(crate) fn set_tenants(&self, count: usize) {
        for shares in &self.shares {
            shares.set_tenants(count);
        }
    }

    /// Exports the queued records. They are lost if the collector is unreachable.
    pub(crate) fn flush(&self) {
        let _ = self.traces.shutdown_with_timeout(FLUSH_TIMEOUT);
        if let Some(logs) = &self.logs {
            let _ = logs.shutdown_with_timeout(FLUSH_TIMEOUT);
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

/// `None` if the signal is not exported. A value that we lack gets a warning and is ignored, as the
/// specification asks.
fn protocol(signal: &str) -> Option<Protocol> {
    let setting = |name| {
        let specific = variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"));
        specific.or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let listed = variable(&format!("OTEL_{signal}_EXPORTER")).unwrap_or_default();
    let (known, unknown): (Vec<_>, Vec<_>) =
        listed.split(',').map(str::trim).partition(|name| ["otlp", "none"].contains(name));
    for name in unknown.iter().filter(|name| !name.is_empty()) {
        log(format_args!(
            "warning: OTEL_{signal}_EXPORTER has {name:?}, and only otlp is supported"
        ));
    }
    // Whoever names only another exporter has not asked to send guests' output to a collector.
    let is_enabled =
        if listed.is_empty() { setting("ENDPOINT").is_some() } else { known.contains(&"otlp") };
    is_enabled.then(|| match setting("PROTOCOL").as_deref() {
        Some("grpc") => Protocol::Grpc,
        None | Some("http/protobuf") => Protocol::HttpBinary,
        Some(other) => {
            log(format_args!(
                "warning: the OTLP protocol {other:?} is not supported; using http/protobuf"
            ));
            Protocol::HttpBinary
        }
    })
}

fn resource() -> Resource {
    let named = Resource::builder().build().get(&Key::new("service.name"));
    let is_unnamed = named.is_none_or(|name| name.as_str().starts_with("unknown_service"));
    let resource = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    if is_unnamed { resource.with_service_name(NAME) } else { resource }.build()
}
