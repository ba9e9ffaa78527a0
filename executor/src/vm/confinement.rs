//! Whether VMs run in confined worker processes, or in this process.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use oncevm_worker::{BootFiles, Launcher, LayerKind, Program, Setup};

use crate::error::{Context, Error, WarningHook};

const WORKER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/oncevm-worker"));

/// One layer of confinement around a VM's worker. `docs/confinement.md` describes each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// `namespaces`, `cgroup`, `user`, `capabilities`, `landlock`, `limits` or `seccomp`.
    pub name: &'static str,
    /// Why it is missing on this host, or `None` if it is in force.
    pub lack: Option<String>,
}

#[derive(Clone)]
pub(crate) enum Isolation {
    InProcess,
    Workers(Arc<Workers>),
}

/// The settings for starting launchers.
pub(crate) struct Workers {
    program: Program,
    cgroup: Option<PathBuf>,
    warn: WarningHook,
}

impl Isolation {
    pub(crate) fn workers(
        path: Option<PathBuf>,
        cgroup: Option<PathBuf>,
        warn: WarningHook,
    ) -> Result<Self, Error> {
        let program = path.map_or_else(|| Program::in_memory(WORKER), |it| Ok(Program::at(it)))?;
        Ok(Self::Workers(Arc::new(Workers { program, cgroup, warn })))
    }

    /// Starts a worker without a guest, and asks it for its layers.
    pub(crate) fn layers(&self) -> Result<Vec<Layer>, Error> {
        let Self::Workers(workers) = self else { return Ok(Vec::new()) };
        let launcher = workers.launch(Setup::default(), None)?;
        let worker = launcher.fork(UnixStream::pair().context("make a socket pair")?.0, None)?;
        let layers = worker.layers().iter();
        Ok(layers.map(|it| Layer { name: name(it.kind), lack: it.lack.clone() }).collect())
    }
}

impl Workers {
    /// Starts a launcher. Its workers restore `guest`, or boot it if `boot` is given.
    /// The launcher gets this executor's cgroup.
    pub(crate) fn launch(
        &self,
        setup: Setup,
        files: Option<BootFiles>,
    ) -> Result<Arc<Launcher>, Error> {
        let (setup, warn) = (Setup { cgroup: self.cgroup.clone(), ..setup }, self.warn.clone());
        let of = setup.guest.as_ref().map(|it| format!(" of {}", it.snapshot.display()));
        let on_death = move |how: &str| {
            let of = of.unwrap_or_default();
            warn(&format!("the launcher{of} {how}, and its VMs ended with it"));
        };
        Ok(Launcher::start(&self.program, &setup, files, on_death)?)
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
