//! `oncevm serve`, as its clients and its operator see it.

mod audit;
mod client;
mod clients;
mod collector;
mod fleet;
mod golden;
mod grants;
mod interruptions;
mod lifecycle;
#[path = "../../grants/tests/gateway/server.rs"]
mod mock;
mod ports;
mod requests;
mod sandboxes;
mod server;
mod shares;
mod snapshots;
mod support;
mod telemetry;
mod tenants;
mod transfers;
