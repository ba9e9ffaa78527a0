//! The exporters, set up from the standard `OTEL_*` variables.
//!
//! They work from bounded queues on threads of their own, and drop what does not fit.

use std::env;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use opentelemetry::logs::LoggerProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{LogExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::{SdkLogger, SdkLoggerProvider};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::runtime::Runtime;

use super::grants::Holders;
use super::{Metrics, queue};
use crate::Failure;

const NAME: &str = "oncevm";
const FLUSH_LIMIT: Duration = Duration::from_secs(5);

pub(crate) struct Otlp {
    pub(crate) tracer: SdkTracer,
    pub(crate) logger: Option<SdkLogger>,
    pub(crate) holders: Arc<Mutex<Holders>>,
    traces: SdkTracerProvider,
    logs: Option<SdkLoggerProvider>,
    /// For gRPC. It outlives the service's own, to send what the last runs left.
    _runtime: Runtime,
}

impl Otlp {
    /// `None` unless the environment names a collector or asks for OTLP.
    pub(crate) fn from_environment(
        metrics: &Metrics,
        tenants: usize,
    ) -> Result<Option<Self>, Failure> {
        let (has_traces, has_logs) = (is_enabled("TRACES")?, is_enabled("LOGS")?);
        if variable("OTEL_SDK_DISABLED").as_deref() == Some("true") || !(has_traces || has_logs) {
            return Ok(None);
        }
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("oncevm-otlp").enable_all().build()?;
        let entered = runtime.enter();
        let unusable = |error| format!("cannot export telemetry: {error}");

        // Even without an exporter, it gives the log records their ids.
        let mut traces = SdkTracerProvider::builder().with_resource(resource());
        if has_traces {
            let exporter = SpanExporter::builder().build().map_err(unusable)?;
            traces = traces.with_span_processor(queue::span_processor(exporter, metrics, tenants));
        }
        let traces = traces.build();
        let logs =
            has_logs.then(|| LogExporter::builder().build()).transpose().map_err(unusable)?;
        let logs = logs.map(|exporter| {
            SdkLoggerProvider::builder()
                .with_resource(resource())
                .with_log_processor(queue::log_processor(exporter, metrics, tenants))
                .build()
        });
        drop(entered);
        let (tracer, logger) = (traces.tracer(NAME), logs.as_ref().map(|logs| logs.logger(NAME)));
        Ok(Some(Self { tracer, logger, holders: Arc::default(), traces, logs, _runtime: runtime }))
    }

    /// A collector that is away loses what is left.
    pub(crate) fn flush(&self) {
        let _ = self.traces.shutdown_with_timeout(FLUSH_LIMIT);
        let _ = self.logs.as_ref().map(|logs| logs.shutdown_with_timeout(FLUSH_LIMIT));
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

fn is_enabled(signal: &str) -> Result<bool, String> {
    let setting = |name| {
        let own = variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"));
        own.or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let is_enabled = match variable(&format!("OTEL_{signal}_EXPORTER")).as_deref() {
        None => setting("ENDPOINT").is_some(),
        Some("otlp") => true,
        Some("none") => false,
        Some(other) => {
            return Err(format!("OTEL_{signal}_EXPORTER is {other:?}, not otlp or none"));
        }
    };
    match setting("PROTOCOL").as_deref() {
        Some(other) if is_enabled && !["grpc", "http/protobuf"].contains(&other) => {
            Err(format!("the OTLP protocol is {other:?}, not grpc or http/protobuf"))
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
