//! What the executor does for a guest on request: host functions, upstreams and egress.
//!
//! A guest with grants has a [`Gateway`], to which it sends one HTTP/1 request on each connection.
//! With egress it also names hosts to look up and to connect to.
//! Every byte of that is hostile. Read `http` first, then `gateway`, then `serve`, which has a module
//! for each kind of grant.
//!
//! This crate is a part of `oncevm-executor`. What that does not export may change in any release.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)
)]

mod broker;
mod connection;
mod egress;
mod error;
mod function;
mod gateway;
mod grant;
mod http;
mod network;
mod proxy;
mod record;
mod routes;
mod secret;
mod serve;
mod upstream;

pub use broker::Broker;
pub use connection::Connection;
pub use egress::{CLOSED_NETWORKS, Egress};
pub use error::GrantError;
pub use function::Call;
pub use gateway::Gateway;
pub use grant::Grant;
pub use network::Network;
pub use proxy::Proxy;
pub use record::{Holder, Stage, Use};
pub use routes::{PORT, ROUTES};
pub use secret::Secret;
pub use serve::{LIMITS, MAX_CONNECTIONS};
pub use upstream::Upstream;
