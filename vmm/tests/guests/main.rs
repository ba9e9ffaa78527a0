//! Runs real VMs through the public API. The guests are a few lines of assembly each, in `code/`.

mod bad_snapshots;
mod boot_config;
mod channel;
mod clones;
mod code;
mod console;
mod counting;
mod cpu;
mod disks;
mod harness;
mod leaks;
mod pause;
mod restore;
mod stop;
mod tally;
mod time;
