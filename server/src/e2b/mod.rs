//! An adapter that serves E2B's clients. `docs/e2b.md` is its manual.
//!
//! E2B has a control plane, two servers in each sandbox, and a proxy to the sandbox's other ports.
//! Here the host is all four, on the service's one address.

mod control;
mod dispatch;
mod envd;
mod errors;
mod ids;
mod interpreter;
mod labels;
mod network;
mod ports;
mod templates;
mod tokens;
mod wire;

pub(crate) use dispatch::in_front_of;
