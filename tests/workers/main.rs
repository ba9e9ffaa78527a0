//! Workers and pools, seen from outside: as processes of the host.

mod confinement;
mod lifetime;
mod pool;
mod processes;
mod support;
