//! Workers and pools, seen from outside: as processes of the host.

mod boot;
mod confinement;
mod lifetime;
mod pool;
mod support;
mod vectors;
