//! OTLP traces and logs, and Prometheus metrics.

mod grants;
mod lines;
mod metrics;
mod open_spans;
mod otlp;
mod queue;
mod trace;

pub(crate) use metrics::{Load, Metrics};
pub(crate) use open_spans::ParentSpan;
pub(crate) use otlp::Otlp;
pub(crate) use trace::{RunTrace, trace_context};
