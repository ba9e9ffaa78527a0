//! A run's span, the spans of its stages, and its output as log records.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use axum::http::HeaderMap;
use oncevm_executor::{Admitted, Chunk, Error, Run, Stream};
use opentelemetry::logs::{LogRecord, Logger, Severity};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use super::lines::LineSplitter;
use super::open_spans::ParentSpan;
use super::otlp::Otlp;
use super::queue::TENANT;
use crate::caller::Caller;
use crate::text::error_message;
use crate::util::lock;

/// The W3C trace context of a request. A malformed one is ignored.
pub(crate) fn trace_context(headers: &HeaderMap) -> Context {
    let copy = |name: &str| Some((name.into(), headers.get(name)?.to_str().ok()?.into()));
    let fields: HashMap<String, String> =
        ["traceparent", "tracestate"].into_iter().filter_map(copy).collect();
    TraceContextPropagator::new().extract_with_context(&Context::new(), &fields)
}

pub(crate) struct RunTrace {
    otlp: Arc<Otlp>,
    pub(crate) context: Context,
    tenant: Option<String>,
    /// The run's id, and when it got its VM.
    started: OnceLock<(String, SystemTime)>,
    parent_span: OnceLock<ParentSpan>,
    outputs: Mutex<[LineSplitter; 2]>,
}

impl Otlp {
    pub(crate) fn start_run(
        self: &Arc<Self>,
        route: &'static str,
        parent: &Context,
        caller: &Caller,
    ) -> RunTrace {
        let tenant = caller.tenant.clone().map(|name| KeyValue::new(TENANT, name));
        let span = SpanBuilder::from_name(format!("POST {route}"))
            .with_kind(SpanKind::Server)
            .with_attributes(tenant.into_iter().chain([
                KeyValue::new("http.request.method", "POST"),
                KeyValue::new("http.route", route),
                KeyValue::new("client.address", caller.peer.ip().to_string()),
            ]))
            .start_with_context(&self.tracer, parent);
        RunTrace {
            otlp: self.clone(),
            context: parent.with_span(span),
            tenant: caller.tenant.clone(),
            started: OnceLock::new(),
            parent_span: OnceLock::new(),
            outputs: Mutex::default(),
        }
    }
}

impl RunTrace {
    pub(crate) fn id(&self) -> String {
        self.context.span().span_context().trace_id().to_string()
    }

    pub(crate) fn wants_output(&self) -> bool {
        self.otlp.logger.is_some()
    }

    pub(crate) fn start(&self, job: &Admitted) {
        self.started.get_or_init(|| (job.id.into(), SystemTime::now()));
        let holder = job.sandbox.unwrap_or(job.id);
        self.parent_span
            .get_or_init(|| self.otlp.spans.add_parent(holder, job.grants, self.context.clone()));
        let span = self.context.span();
        let set = |name: &str, value: &str| {
            span.set_attribute(KeyValue::new(format!("oncevm.{name}"), value.to_owned()));
        };
        set("run.id", job.id);
        set("image.name", job.image_name);
        set("image.digest", job.image);
        set("mode", job.mode.name());
        if let Some(id) = job.sandbox {
            set("sandbox.id", id);
        }
        // The SDK keeps the first 128 attributes, so leave room for those of the outcome.
        for (name, value) in job.labels.iter().take(100) {
            set(&format!("label.{name}"), value);
        }
    }

    pub(crate) fn output(&self, chunk: Chunk) {
        let mut outputs = lock(&self.outputs);
        outputs[chunk.stream as usize].add(chunk.text, |line| self.log(chunk.stream, line));
    }

    pub(crate) fn end(&self, outcome: Result<&Run, &Error>) {
        let outputs = std::mem::take(&mut *lock(&self.outputs));
        for (lines, stream) in outputs.into_iter().zip([Stream::Stdout, Stream::Stderr]) {
            lines.finish(|line| self.log(stream, line));
        }
        let span = self.context.span();
        match outcome {
            Ok(run) => {
                self.stages(run);
                span.set_attribute(KeyValue::new("oncevm.status", run.status.to_string()));
                span.set_attribute(KeyValue::new("oncevm.cpu_ms", run.usage.cpu_ms));
                span.set_attributes(
                    run.exit_code.map(|it| KeyValue::new("oncevm.exit_code", i64::from(it))),
                );
                if run.status != oncevm_executor::Status::Ok {
                    span.set_status(Status::error(run.status.to_string()));
                }
            }
            Err(error) => span.set_status(Status::error(format!("{:.200}", error_message(error)))),
        }
        span.end();
    }

    /// Adds consecutive child spans, with the durations that the executor measured.
    fn stages(&self, run: &Run) {
        let time = |ms: f64| Duration::from_secs_f64(ms / 1000.0);
        let usage = &run.usage;
        let had_vm = self.started.get().map_or_else(SystemTime::now, |(_, at)| *at);
        let mut at = had_vm - time(usage.queue_ms + usage.restore_ms);
        for (name, ms) in super::metrics::stages(usage) {
            let builder = SpanBuilder::from_name(name)
                .with_start_time(at)
                .with_attributes(self.tenant.clone().map(|name| KeyValue::new(TENANT, name)));
            at += time(ms);
            builder.start_with_context(&self.otlp.tracer, &self.context).end_with_timestamp(at);
        }
    }

    fn log(&self, stream: Stream, line: &str) {
        let Some(logger) = &self.otlp.logger else { return };
        let (name, severity) = match stream {
            Stream::Stdout => ("stdout", Severity::Info),
            Stream::Stderr => ("stderr", Severity::Warn),
        };
        let mut record = logger.create_log_record();
        let span = self.context.span();
        let ids = span.span_context();
        record.set_trace_context(ids.trace_id(), ids.span_id(), Some(ids.trace_flags()));
        record.set_timestamp(SystemTime::now());
        record.set_severity_number(severity);
        record.set_severity_text(severity.name());
        record.set_body(line.to_owned().into());
        record.add_attribute("log.iostream", name);
        record.add_attributes(self.started.get().map(|(id, _)| ("oncevm.run.id", id.clone())));
        record.add_attributes(self.tenant.clone().map(|name| (TENANT, name)));
        logger.emit(record);
    }
}
