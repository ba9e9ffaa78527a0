//! The layers around a worker. `docs/confinement.md` says what each is for.

mod cgroup;
mod namespaces;
mod privileges;
mod resources;
mod sandbox;
mod seccomp;

use rustix::process::{self, Pid, Signal};
use serde::{Deserialize, Serialize};

pub(crate) use cgroup::{Cgroup, Cgroups};
pub use seccomp::system_calls;

use crate::Guest;
use crate::error::{Attempt, Error};

/// One means of confinement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LayerKind {
    /// An empty root and network.
    Namespaces,
    /// A cgroup of its own.
    Cgroup,
    /// A user other than root.
    User,
    /// No capabilities, and no way to gain any.
    Capabilities,
    /// No access to files, ports or other processes.
    Landlock,
    /// Resource limits.
    Limits,
    /// An allow-list of system calls.
    Seccomp,
}

/// Whether a layer is in force.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    /// Which.
    pub kind: LayerKind,
    /// Why it is not, if it is not.
    pub lack: Option<String>,
}

/// Begun in the launcher, and finished in each worker.
pub(crate) struct Confinement {
    launcher: Pid,
    /// Known before a user namespace can hide it.
    is_root: bool,
    memory_bytes: u64,
    scratch_bytes: u64,
    layers: Vec<Layer>,
}

impl Confinement {
    /// What is slow to set up, and can be shared by workers that cannot make use of it.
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
        confinement.note(LayerKind::Namespaces, namespaces::enter());
        privileges::empty_bounding_set();
        confinement
    }

    /// The layers that bind one thread and those that it starts later.
    pub(crate) fn before_threads(&mut self, has_cgroup: bool) -> Result<(), Error> {
        let cgroup = has_cgroup.then_some(()).ok_or_else(|| Error("none is delegated".into()));
        self.note(LayerKind::Cgroup, cgroup);
        self.note(LayerKind::User, if self.is_root { privileges::leave_root() } else { Ok(()) });
        self.require(LayerKind::Capabilities, privileges::drop_capabilities())?;
        // After the change of user, which clears it.
        process::set_parent_process_death_signal(Some(Signal::KILL)).to("tie a worker's life")?;
        if process::getppid() != Some(self.launcher) {
            return Err(Error("the launcher has ended".into()));
        }
        self.note(LayerKind::Landlock, sandbox::enter());
        match (self.lack(LayerKind::Namespaces), self.lack(LayerKind::Landlock)) {
            (Some(first), Some(second)) => Err(Error(format!(
                "cannot confine a worker: it needs namespaces or Landlock, and this host gives \
                 neither ({first}; {second})"
            ))),
            _ => Ok(()),
        }
    }

    /// The layers that would keep a VM from being made.
    pub(crate) fn seal(mut self) -> Result<Vec<Layer>, Error> {
        self.require(LayerKind::Limits, resources::limit(self.memory_bytes, self.scratch_bytes))?;
        self.require(LayerKind::Seccomp, seccomp::install())?;
        Ok(self.layers)
    }

    fn note(&mut self, kind: LayerKind, outcome: Result<(), Error>) {
        self.layers.push(Layer { kind, lack: outcome.err().map(|error| error.0) });
    }

    fn require(&mut self, kind: LayerKind, outcome: Result<(), Error>) -> Result<(), Error> {
        outcome.to("confine a worker")?;
        self.note(kind, Ok(()));
        Ok(())
    }

    fn lack(&self, kind: LayerKind) -> Option<&str> {
        self.layers.iter().find(|layer| layer.kind == kind)?.lack.as_deref()
    }
}

#[cfg(test)]
mod tests;
