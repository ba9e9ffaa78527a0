//! Where VMs live: each in a confined worker, or in this process.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use oncevm_worker::{Launcher, LayerKind, Program, Setup};

use crate::error::{Attempt, Error};

const WORKER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/oncevm-worker"));

/// One layer of confinement around a VM's worker. `docs/confinement.md` describes each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// `namespaces`, `cgroup`, `user`, `capabilities`, `landlock`, `limits` or `seccomp`.
    pub name: &'static str,
    /// Why it is not in force on this host. `None` if it is.
    pub lack: Option<String>,
}

#[derive(Clone)]
pub(crate) enum Isolation {
    InProcess,
    Workers { program: Arc<Program>, cgroup: Option<PathBuf> },
}

impl Isolation {
    pub(crate) fn workers(path: Option<PathBuf>, cgroup: Option<PathBuf>) -> Result<Self, Error> {
        let program = path.map_or_else(|| Program::in_memory(WORKER), |it| Ok(Program::at(it)))?;
        Ok(Self::Workers { program: Arc::new(program), cgroup })
    }

    /// Starts a worker that has no guest, and asks it.
    pub(crate) fn layers(&self) -> Result<Vec<Layer>, Error> {
        let Self::Workers { program, cgroup } = self else { return Ok(Vec::new()) };
        let launcher = Launcher::start(
            program,
            &Setup { guest: None, cgroup: cgroup.clone(), counts_pages: false },
        )?;
        let worker = launcher.fork(UnixStream::pair().to("make a socket pair")?.0, None)?;
        let layers = worker.layers().iter();
        Ok(layers.map(|it| Layer { name: name(it.kind), lack: it.lack.clone() }).collect())
    }
}

fn name(kind: LayerKind) -> &'static str {
    match kind {
        LayerKind::Namespaces => "namespaces",
        LayerKind::Cgroup => "cgroup",
        LayerKind::User => "user",
        LayerKind::Capabilities => "capabilities",
        LayerKind::Landlock => "landlock",
        LayerKind::Limits => "limits",
        LayerKind::Seccomp => "seccomp",
    }
}
