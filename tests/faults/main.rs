//! Hostile agents, kills, full disks, damaged files and tenants' snapshots, each with a store of
//! its own and a tiny image.
//!
//! A test that is marked `ignore` boots, which is slow on software KVM. `make test` runs it in the
//! rig.

mod damage;
mod disk_shares;
mod fixture;
mod full_disk;
mod hostile;
mod kills;
mod saved;
mod sizes;
mod tenants;
