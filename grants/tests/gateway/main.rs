//! A gateway without a VM. Names and addresses lead only where a test's own network says.

mod clients;
mod egress;
mod functions;
mod requests;
mod support;
mod upstreams;
