//! A span for each sandbox, and for each use of a grant or of a sandbox's port.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use oncevm_executor::{Sandbox, Stage, Use};
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Array, Context, KeyValue};
use opentelemetry_sdk::trace::Span;
use serde_json::Value;

use super::Otlp;
use super::queue::TENANT;

/// What a use's span needs to find, since a guest's request has only the id of its VM.
#[derive(Default)]
pub(crate) struct Holders {
    /// By the id of a run or a sandbox: its spans that have not ended, oldest first.
    parents: HashMap<String, Vec<Context>>,
    /// By that id and their number.
    uses: HashMap<(String, u64), Span>,
}

/// While it lasts, the uses of a VM's grants are children of a span.
pub(crate) struct Adoption {
    holders: Arc<Mutex<Holders>>,
    id: String,
    context: Context,
}

fn lock(holders: &Mutex<Holders>) -> MutexGuard<'_, Holders> {
    holders.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Otlp {
    pub(crate) fn adopt(&self, id: &str, grants: &[String], context: Context) -> Adoption {
        let names = Array::String(grants.iter().map(|name| name.clone().into()).collect());
        let names = KeyValue::new("oncevm.grants", opentelemetry::Value::Array(names));
        context.span().set_attributes((!grants.is_empty()).then_some(names));
        lock(&self.holders).parents.entry(id.into()).or_default().push(context.clone());
        Adoption { holders: self.holders.clone(), id: id.into(), context }
    }

    /// Its span ends when the result is dropped.
    pub(crate) fn sandbox(&self, sandbox: &Sandbox, tenant: Option<&str>) -> Adoption {
        let facts = serde_json::json!({
            "sandbox.id": sandbox.id(), "image.name": sandbox.image_name(), "tenant": tenant,
        });
        let span = SpanBuilder::from_name("sandbox").with_attributes(attributes("", &facts));
        self.adopt(
            sandbox.id(),
            sandbox.grants(),
            Context::current_with_span(span.start(&self.tracer)),
        )
    }

    pub(crate) fn port(&self, sandbox: &str, tenant: &str, details: &Value) {
        self.child_of(sandbox, tenant, SpanBuilder::from_name("port"))
            .set_attributes(attributes("port.", details));
    }

    pub(crate) fn grant_use(&self, used: &Use, details: &Value) {
        let id = used.holder.run.as_ref().or(used.holder.sandbox.as_ref());
        let key = (id.cloned().unwrap_or_default(), used.number);
        let (span, problem) = match used.stage {
            Stage::Ended { problem, .. } => (lock(&self.holders).uses.remove(&key), problem),
            _ => {
                let span = SpanBuilder::from_name(format!("grant {}", used.kind));
                let span =
                    self.child_of(&key.0, &used.holder.tenant, span.with_kind(SpanKind::Client));
                (Some(span), details["reason"].as_str())
            }
        };
        let Some(mut span) = span else { return };
        span.set_attributes(attributes("use.", details));
        problem.into_iter().for_each(|it| span.set_status(Status::error(it.to_owned())));
        if let Stage::Allowed = used.stage {
            lock(&self.holders).uses.insert(key, span);
        }
    }

    /// A grant that a request cannot have is refused on that request's thread.
    fn child_of(&self, id: &str, tenant: &str, span: SpanBuilder) -> Span {
        let tenant = (!tenant.is_empty()).then(|| KeyValue::new(TENANT, tenant.to_owned()));
        let span = span.with_attributes(tenant);
        let parent = lock(&self.holders).parents.get(id).and_then(|all| all.last().cloned());
        span.start_with_context(&self.tracer, &parent.unwrap_or_else(Context::current))
    }
}

impl Drop for Adoption {
    fn drop(&mut self) {
        let (mut holders, ours) = (lock(&self.holders), self.context.span());
        let Some(all) = holders.parents.get_mut(&self.id) else { return };
        all.retain(|other| other.span().span_context() != ours.span_context());
        if all.is_empty() {
            holders.parents.remove(&self.id);
        }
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
