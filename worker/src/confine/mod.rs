//! A worker's confinement layers. `docs/confinement.md` explains each.

mod cgroup;
mod landlock;
mod namespaces;
mod privileges;
mod resources;
mod seccomp;

use rustix::process::{self, Pid, Signal};

pub(crate) use cgroup::{Cgroup, Cgroups};
pub use seccomp::system_calls;

use crate::error::{Context, Error};
use crate::wire::{Guest, Layer, LayerKind};

/// Confinement starts in the launcher, and is completed in each worker.
pub(crate) struct Confinement {
    launcher: Pid,
    /// Recorded before a user namespace can hide it.
    is_root: bool,
    memory_bytes: u64,
    scratch_bytes: u64,
    layers: Vec<Layer>,
}

impl Confinement {
    /// Applies the layers that are slow to set up and that workers can safely share.
    pub(crate) fn prepare(guest: Option<&Guest>) -> Self {
        let memory_bytes = resources::memory_bytes(guest);
        let mut confinement = Self {
            launcher: process::getpid(),
            is_root: process::geteuid().is_root(),
            memory_bytes,
            scratch_bytes: guest
                .and_then(|it| it.scratch_mib)
                .map_or(0, |mib| u64::from(mib) << 20),
            layers: Vec::new(),
        };
        confinement.record(LayerKind::Namespaces, namespaces::enter());
        privileges::empty_bounding_set();
        confinement
    }

    /// Applies the per-thread layers, which threads started later inherit.
    pub(crate) fn before_threads(&mut self, has_cgroup: bool) -> Result<(), Error> {
        let cgroup = has_cgroup.then_some(()).ok_or_else(|| Error::new("none is delegated".into()));
        self.record(LayerKind::Cgroup, cgroup);
        self.record(LayerKind::User, if self.is_root { privileges::leave_root() } else { Ok(()) });
        self.require(LayerKind::Capabilities, privileges::drop_capabilities())?;
        // After the change of user, which clears it.
        process::set_parent_process_death_signal(Some(Signal::KILL))
            .context("set a worker's parent-death signal")?;
        if process::getppid() != Some(self.launcher) {
            return Err(Error::new("the launcher has ended".into()));
        }
        self.record(LayerKind::Landlock, landlock::enter());
        match (self.lack(LayerKind::Namespaces), self.lack(LayerKind::Landlock)) {
            (Some(first), Some(second)) => Err(Error::new(format!(
                "cannot confine a worker: it needs namespaces or Landlock, and this host gives \
                 neither ({first}; {second})"
            ))),
            _ => Ok(()),
        }
    }

    /// Applies the final layers, under which no VM can be created.
    pub(crate) fn finish(mut self) -> Result<Vec<Layer>, Error> {
        self.require(LayerKind::Limits, resources::limit(self.memory_bytes, self.scratch_bytes))?;
        self.require(LayerKind::Seccomp, seccomp::install())?;
        Ok(self.layers)
    }

    fn record(&mut self, kind: LayerKind, outcome: Result<(), Error>) {
        self.layers.push(Layer { kind, lack: outcome.err().map(|error| error.to_string()) });
    }

    fn require(&mut self, kind: LayerKind, outcome: Result<(), Error>) -> Result<(), Error> {
        outcome.context("confine a worker")?;
        self.record(kind, Ok(()));
        Ok(())
    }

    fn lack(&self, kind: LayerKind) -> Option<&str> {
        self.layers.iter().find(|layer| layer.kind == kind)?.lack.as_deref()
    }
}

#[cfg(test)]
mod tests;
