//! A span for each sandbox, and for each use of a grant or of a sandbox's port.

use oncevm_executor::{Sandbox, Stage, Use};
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::trace::Span;
use serde_json::Value;

use super::open_spans::ParentSpan;
use super::otlp::Otlp;
use super::queue::TENANT;
use crate::util::lock;

impl Otlp {
    /// Its span ends when the result is dropped.
    pub(crate) fn sandbox(&self, sandbox: &Sandbox, tenant: Option<&str>) -> ParentSpan {
        let details = serde_json::json!({
            "sandbox.id": sandbox.id(), "image.name": sandbox.image_name(), "tenant": tenant,
        });
        let span = SpanBuilder::from_name("sandbox").with_attributes(attributes("", &details));
        let context = Context::current_with_span(span.start(&self.tracer));
        self.spans.add_parent(sandbox.id(), sandbox.grants(), context)
    }

    pub(crate) fn port(&self, sandbox: &str, tenant: &str, details: &Value) {
        self.child_of(sandbox, tenant, SpanBuilder::from_name("port"))
            .set_attributes(attributes("port.", details));
    }

    pub(crate) fn grant_use(&self, used: &Use, details: &Value) {
        let id = used.holder.run.as_ref().or(used.holder.sandbox.as_ref());
        let key = (id.cloned().unwrap_or_default(), used.number);
        let (span, problem) = match used.stage {
            Stage::Ended { problem, .. } => (lock(&self.spans.uses).remove(&key), problem),
            _ => {
                let is_end = matches!(used.stage, Stage::Withdrawn);
                let name = if is_end { "withdrawn" } else { used.kind };
                let span = SpanBuilder::from_name(format!("grant {name}"));
                let span =
                    self.child_of(&key.0, &used.holder.tenant, span.with_kind(SpanKind::Client));
                (Some(span), details["reason"].as_str())
            }
        };
        let Some(mut span) = span else { return };
        span.set_attributes(attributes("use.", details));
        if let Some(problem) = problem {
            span.set_status(Status::error(problem.to_owned()));
        }
        if let Stage::Allowed = used.stage {
            lock(&self.spans.uses).insert(key, span);
        }
    }

    /// Falls back to the current context, for a request that names a grant it may not have.
    fn child_of(&self, id: &str, tenant: &str, span: SpanBuilder) -> Span {
        let tenant = (!tenant.is_empty()).then(|| KeyValue::new(TENANT, tenant.to_owned()));
        let span = span.with_attributes(tenant);
        let parent = self.spans.newest_parent(id);
        span.start_with_context(&self.tracer, &parent.unwrap_or_else(Context::current))
    }
}

fn attributes(prefix: &str, details: &Value) -> impl Iterator<Item = KeyValue> {
    details.as_object().into_iter().flatten().filter_map(move |(name, value)| {
        let value: opentelemetry::Value = match value {
            Value::String(text) => text.clone().into(),
            Value::Bool(flag) => (*flag).into(),
            other => other.as_i64()?.into(),
        };
        Some(KeyValue::new(format!("oncevm.{prefix}{name}"), value))
    })
}
