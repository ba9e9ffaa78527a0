//! Restores the VMs of one snapshot, in workers or in this process.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use oncevm_vmm::Template;
use oncevm_worker::{Guest, Launcher, Program, Setup};

use super::instance::Machine;
use super::lock;
use crate::Error;
use crate::confinement::Isolation;
use crate::golden::Blueprint;

pub(super) enum Maker {
    InProcess,
    Workers { program: Arc<Program>, setup: Setup, launcher: Mutex<Option<Arc<Launcher>>> },
}

impl Maker {
    pub(super) fn new(blueprint: &Blueprint, isolation: &Isolation) -> Self {
        let Isolation::Workers { program, cgroup } = isolation else {
            return Self::InProcess;
        };
        let machine = &blueprint.image.recipe().machine;
        let guest = Guest {
            snapshot: blueprint.snapshot().into(),
            disks: vec![blueprint.image.root_disk().into()],
            memory_mib: machine.memory_mib,
            vcpus: machine.vcpus,
        };
        let setup = Setup { guest: Some(guest), cgroup: cgroup.clone() };
        Self::Workers { program: program.clone(), setup, launcher: Mutex::default() }
    }

    /// The VM is running when this returns.
    pub(super) fn restore(
        &self,
        template: &Template,
        channel: UnixStream,
    ) -> Result<Machine, Error> {
        match self {
            Self::InProcess => {
                let mut vm = template.restore(channel)?;
                vm.resume()?;
                Ok(Machine::InProcess(Mutex::new(vm)))
            }
            Self::Workers { program, setup, launcher } => {
                let mut current = lock(launcher);
                let launcher = match current.take().filter(|launcher| launcher.is_alive()) {
                    Some(launcher) => current.insert(launcher).clone(),
                    None => current.insert(Launcher::start(program, setup)?).clone(),
                };
                drop(current);
                Ok(Machine::Worker(launcher.fork(channel)?))
            }
        }
    }
}
