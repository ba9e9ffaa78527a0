//! The exporters, set up from the standard `OTEL_*` variables.
//!
//! They work from bounded queues on threads of their own, and drop what does not fit.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use opentelemetry::logs::LoggerProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{LogExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::{SdkLogger, SdkLoggerProvider};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::runtime::Runtime;

use super::metrics::Metrics;
use super::open_spans::OpenSpans;
use super::queue;

const NAME: &str = "oncevm";
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Otlp {
    pub(crate) tracer: SdkTracer,
    pub(crate) logger: Option<SdkLogger>,
    pub(super) spans: Arc<OpenSpans>,
    traces: SdkTracerProvider,
    logs: Option<SdkLoggerProvider>,
    /// For gRPC. It outlives the service's runtime, to export the last runs' records.
    _runtime: Runtime,
}

impl Otlp {
    /// `None` unless the environment names a collector or asks for OTLP.
    pub(crate) fn from_environment(metrics: &Metrics, tenants: usize) -> Result<Option<Self>> {
        let (has_traces, has_logs) = (is_enabled("TRACES")?, is_enabled("LOGS")?);
        if variable("OTEL_SDK_DISABLED").as_deref() == Some("true") || !(has_traces || has_logs) {
            return Ok(None);
        }
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("oncevm-otlp").enable_all().build()?;
        let entered = runtime.enter();
        let context = "cannot export telemetry";

        // Even without an exporter, the tracer supplies the trace ids of log records.
        let mut traces = SdkTracerProvider::builder().with_resource(resource());
        if has_traces {
            let exporter = SpanExporter::builder().build().context(context)?;
            traces = traces.with_span_processor(queue::span_processor(exporter, metrics, tenants));
        }
        let traces = traces.build();
        let logs = has_logs.then(|| LogExporter::builder().build()).transpose().context(context)?;
        let logs = logs.map(|exporter| {
            SdkLoggerProvider::builder()
                .with_resource(resource())
                .with_log_processor(queue::log_processor(exporter, metrics, tenants))
                .build()
        });
        drop(entered);
        let (tracer, logger) = (traces.tracer(NAME), logs.as_ref().map(|logs| logs.logger(NAME)));
        Ok(Some(Self { tracer, logger, spans: Arc::default(), traces, logs, _runtime: runtime }))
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

fn is_enabled(signal: &str) -> Result<bool> {
    let setting = |name| {
        let specific = variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"));
        specific.or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let is_enabled = match variable(&format!("OTEL_{signal}_EXPORTER")).as_deref() {
        None => setting("ENDPOINT").is_some(),
        Some("otlp") => true,
        Some("none") => false,
        Some(other) => bail!("OTEL_{signal}_EXPORTER is {other:?}, not otlp or none"),
    };
    match setting("PROTOCOL").as_deref() {
        Some(other) if is_enabled && !["grpc", "http/protobuf"].contains(&other) => {
            bail!("the OTLP protocol is {other:?}, not grpc or http/protobuf")
        }
        _ => Ok(is_enabled),
    }
}

fn resource() -> Resource {
    let named = Resource::builder().build().get(&Key::new("service.name"));
    let is_unnamed = named.is_none_or(|name| name.as_str().starts_with("unknown_service"));
    let resource = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    if is_unnamed { resource.with_service_name(NAME) } else { resource }.build()
}
