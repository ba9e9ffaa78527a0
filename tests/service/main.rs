//! `oncevm serve`, as its clients and its operator see it.

mod audit;
mod batches;
mod clients;
mod collector;
mod containers;
mod fleet;
mod golden;
mod grants;
mod interruptions;
mod lifecycle;
mod paths;
mod ports;
mod prepare;
mod reload;
mod requests;
mod sandbox_fusion;
mod sandboxes;
mod saved;
mod shares;
mod snapshots;
mod support;
mod telemetry;
mod tenants;
mod transfers;
mod usage;
