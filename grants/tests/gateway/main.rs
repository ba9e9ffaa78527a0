//! A gateway without a VM. A fake network decides where names and addresses lead.

mod clients;
mod egress;
mod functions;
mod narrowing;
mod proxy;
mod requests;
mod support;
mod upstreams;
