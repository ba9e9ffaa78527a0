//! OTLP traces and logs, and Prometheus metrics.

mod grants;
mod lines;
mod metrics;
mod otlp;
mod queue;
mod trace;

pub(super) use grants::Adoption;
pub(super) use metrics::Metrics;
pub(super) use otlp::Otlp;
pub(super) use trace::{Parent, RunTrace};
