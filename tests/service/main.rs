//! `oncevm serve`, as its clients and its operator see it.

mod audit;
mod client;
mod clients;
mod collector;
mod fleet;
mod lifecycle;
mod requests;
mod server;
mod support;
mod telemetry;
mod tenants;
