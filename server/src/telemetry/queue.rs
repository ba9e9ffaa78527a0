//! Tracks an exporter's queue, since the SDK drops records silently when it is full. Each tenant
//! has a share of it, and every record that is lost is counted and logged.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncevm_executor::unstable::{Share, Shares};
use opentelemetry::logs::AnyValue;
use opentelemetry::{Context, InstrumentationScope};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::logs::{self, LogBatch, LogExporter, LogProcessor, SdkLogRecord};
use opentelemetry_sdk::trace::{self, Span, SpanData, SpanExporter, SpanProcessor};
use prometheus_client::metrics::counter::Counter;

use super::metrics::Metrics;
use crate::log::log;
use crate::util::lock;

/// The attribute that names the tenant of a span or a log record.
pub(crate) const TENANT: &str = "oncevm.tenant";
/// The default in the OpenTelemetry specification.
const DEFAULT_SIZE: usize = 2048;
const LOG_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Queue {
    size: usize,
    shares: Arc<Shares>,
    /// One for each record in the SDK's queue, which therefore never overflows.
    held: Mutex<VecDeque<Share>>,
    overflows: Losses,
    failures: Losses,
}

/// The records of one signal that were lost for one reason.
#[derive(Debug)]
struct Losses {
    signal: &'static str,
    count: Counter,
    last_logged: Mutex<Option<Instant>>,
}

/// Wraps a processor, which fills the queue, or an exporter, which empties it.
#[derive(Debug)]
struct Counted<T>(T, Arc<Queue>);

pub(crate) fn span_processor(
    exporter: impl SpanExporter + 'static,
    metrics: &Metrics,
    shares: &mut Vec<Arc<Shares>>,
) -> impl SpanProcessor + 'static {
    let queue = Queue::new("traces", "OTEL_BSP_MAX_QUEUE_SIZE", metrics);
    shares.push(queue.shares.clone());
    let config = trace::BatchConfigBuilder::default().with_max_queue_size(queue.size).build();
    let batches = trace::BatchSpanProcessor::builder(Counted(exporter, queue.clone()));
    Counted(batches.with_batch_config(config).build(), queue)
}

pub(crate) fn log_processor(
    exporter: impl LogExporter + 'static,
    metrics: &Metrics,
    shares: &mut Vec<Arc<Shares>>,
) -> impl LogProcessor + 'static {
    let queue = Queue::new("logs", "OTEL_BLRP_MAX_QUEUE_SIZE", metrics);
    shares.push(queue.shares.clone());
    let config = logs::BatchConfigBuilder::default().with_max_queue_size(queue.size).build();
    let batches = logs::BatchLogProcessor::builder(Counted(exporter, queue.clone()));
    Counted(batches.with_batch_config(config).build(), queue)
}

impl Queue {
    fn new(signal: &'static str, variable: &str, metrics: &Metrics) -> Arc<Self> {
        let size = std::env::var(variable).ok().and_then(|text| text.parse().ok());
        let size = size.unwrap_or(DEFAULT_SIZE);
        let [overflows, failures] = ["queue_full", "export_failed"].map(|reason| Losses {
            signal,
            count: metrics.dropped_telemetry(signal, reason),
            last_logged: Mutex::default(),
        });
        let shares = Shares::new(size, 0);
        Arc::new(Self { size, shares, held: Mutex::default(), overflows, failures })
    }

    /// Returns whether there is room for a record.
    fn admit(&self, tenant: &str) -> bool {
        let Some(share) = self.shares.take(tenant) else {
            self.overflows.add(1, "they are produced faster than the collector accepts them");
            return false;
        };
        lock(&self.held).push_back(share);
        true
    }

    async fn export(
        &self,
        count: usize,
        sent: impl Future<Output = OTelSdkResult>,
    ) -> OTelSdkResult {
        self.release(count);
        let outcome = sent.await;
        if let Err(error) = &outcome {
            self.failures.add(count, error);
        }
        outcome
    }

    fn release(&self, count: usize) {
        let mut held = lock(&self.held);
        let count = count.min(held.len());
        held.drain(..count);
    }
}

impl Losses {
    fn add(&self, count: usize, cause: impl Display) {
        let mut last = lock(&self.last_logged);
        if last.is_none_or(|time| time.elapsed() >= LOG_INTERVAL) {
            *last = Some(Instant::now());
            log(format_args!("warning: OTLP {} are being dropped: {cause}", self.signal));
        }
        self.count.inc_by(count as u64);
    }
}

impl<T: SpanProcessor> SpanProcessor for Counted<T> {
    fn on_start(&self, span: &mut Span, context: &Context) {
        self.0.on_start(span, context);
    }

    fn on_end(&self, span: SpanData) {
        let tenant = span.attributes.iter().find(|it| it.key.as_str() == TENANT);
        if self.1.admit(&tenant.map(|it| it.value.as_str()).unwrap_or_default()) {
            self.0.on_end(span);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

impl<T: SpanExporter> SpanExporter for Counted<T> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.1.export(batch.len(), self.0.export(batch)).await
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

impl<T: LogProcessor> LogProcessor for Counted<T> {
    fn emit(&self, record: &mut SdkLogRecord, scope: &InstrumentationScope) {
        let tenant = record.attributes_iter().find_map(|(key, value)| match value {
            AnyValue::String(name) if key.as_str() == TENANT => Some(name.as_str()),
            _ => None,
        });
        if self.1.admit(tenant.unwrap_or_default()) {
            self.0.emit(record, scope);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

impl<T: LogExporter> LogExporter for Counted<T> {
    async fn export(&self, batch: LogBatch<'_>) -> OTelSdkResult {
        self.1.export(batch.iter().count(), self.0.export(batch)).await
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}
