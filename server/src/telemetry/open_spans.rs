//! Finds open spans by the id of a run or a sandbox, which is all that a use of a grant carries.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use opentelemetry::trace::TraceContextExt;
use opentelemetry::{Array, Context, KeyValue, Value};
use opentelemetry_sdk::trace::Span;

use crate::util::lock;

#[derive(Default)]
pub(super) struct OpenSpans {
    /// The spans of each run or sandbox, oldest first.
    parents: Mutex<HashMap<String, Vec<Context>>>,
    /// The spans of uses in progress, by that id and the use's number.
    pub(super) uses: Mutex<HashMap<(String, u64), Span>>,
}

/// Until this is dropped, the uses of a VM's grants are children of its span.
pub(crate) struct ParentSpan {
    spans: Arc<OpenSpans>,
    id: String,
    context: Context,
}

impl OpenSpans {
    pub(super) fn add_parent(
        self: &Arc<Self>,
        id: &str,
        grants: &[String],
        context: Context,
    ) -> ParentSpan {
        if !grants.is_empty() {
            let names = Array::String(grants.iter().map(|name| name.clone().into()).collect());
            context.span().set_attribute(KeyValue::new("oncevm.grants", Value::Array(names)));
        }
        lock(&self.parents).entry(id.into()).or_default().push(context.clone());
        ParentSpan { spans: self.clone(), id: id.into(), context }
    }

    pub(super) fn newest_parent(&self, id: &str) -> Option<Context> {
        lock(&self.parents).get(id)?.last().cloned()
    }
}

impl Drop for ParentSpan {
    fn drop(&mut self) {
        let (mut parents, span) = (lock(&self.spans.parents), self.context.span());
        let Some(contexts) = parents.get_mut(&self.id) else { return };
        contexts.retain(|other| other.span().span_context() != span.span_context());
        if contexts.is_empty() {
            parents.remove(&self.id);
        }
    }
}
