//! A gateway without a VM. Names and addresses lead only where a test's own network says.

mod clients;
mod egress;
mod functions;
mod requests;
#[allow(dead_code, reason = "it is shared")]
mod server;
mod support;
mod upstreams;
