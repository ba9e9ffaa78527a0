//! What the executor does for a guest on request: host functions, upstreams and egress.
//!
//! A guest with grants has a [`Gateway`], to which it sends one HTTP/1 request on each connection.
//! Every byte of that is hostile. Read `http` first, then `gateway`, then one module for each kind
//! of grant.
//!
//! This crate is a part of `oncevm-executor`. What that does not export may change in any release.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)
)]

mod connection;
mod egress;
mod function;
mod gateway;
mod grant;
mod http;
mod network;
mod record;
mod secret;
mod upstream;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use connection::Connection;
pub use egress::{CLOSED_NETWORKS, Egress};
pub use function::Call;
pub use gateway::{Broker, Gateway, LIMITS, MAX_CONNECTIONS, PORT, ROUTES};
pub use grant::{Grant, GrantError};
pub use network::Network;
pub use record::{Holder, Stage, Use};
pub use secret::Secret;
pub use upstream::Upstream;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
