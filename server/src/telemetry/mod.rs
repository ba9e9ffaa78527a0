//! OTLP traces and logs, and Prometheus metrics.

mod grants;
mod lines;
mod metrics;
mod otlp;
mod queue;
mod trace;

pub(crate) use grants::Adoption;
pub(crate) use metrics::Metrics;
pub(crate) use otlp::Otlp;
pub(crate) use trace::{Parent, RunTrace};
