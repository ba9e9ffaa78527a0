//! One restored VM, which serves one run.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use oncevm_protocol::{Decoder, ToHost};
use oncevm_vmm::Vm;
use oncevm_worker::Worker;

use super::lock;
use crate::conversation::printable;
use crate::error::{Attempt, Error};
use crate::watch::Guest;

const SEEDING_LIMIT: Duration = Duration::from_secs(60);

/// What the guest has left to do after its answer would otherwise fall to the job.
pub(super) const SETTLING_LIMIT: Duration = Duration::from_secs(1);

pub(super) enum Machine {
    InProcess(Mutex<Vm>),
    Worker(Worker),
}

pub(crate) struct Instance {
    /// The other end of the agent's connection. It does not block.
    pub(crate) channel: UnixStream,
    /// Whether the guest has had its fresh entropy.
    pub(crate) is_seeded: bool,
    vcpus: u8,
    machine: Machine,
    /// A clock ends with its thread or process, so the last reading is kept.
    cpu_time: Mutex<Duration>,
}

impl Instance {
    pub(super) fn new(
        vcpus: u8,
        restore: impl FnOnce(UnixStream) -> Result<Machine, Error>,
    ) -> Result<Self, Error> {
        let (channel, guests) = UnixStream::pair().to("make a socket pair")?;
        channel.set_nonblocking(true).to("make the channel non-blocking")?;
        let machine = restore(guests)?;
        Ok(Self { channel, is_seeded: false, vcpus, machine, cpu_time: Mutex::default() })
    }

    /// Takes the copying of `pages`, and what `frames` ask for, off the job's path.
    pub(super) fn prepare_and_pause(self, pages: &[u32], frames: &[u8]) -> Result<Self, Error> {
        match &self.machine {
            Machine::InProcess(vm) => lock(vm).prefault(pages),
            Machine::Worker(worker) => worker.prefault(pages)?,
        }
        self.await_ready(frames).to("give a waiting VM its entropy")?;
        match &self.machine {
            Machine::InProcess(vm) => _ = lock(vm).pause_when_idle(SETTLING_LIMIT)?,
            Machine::Worker(worker) => worker.pause(SETTLING_LIMIT)?,
        }
        Ok(Self { is_seeded: true, ..self })
    }

    fn await_ready(&self, request: &[u8]) -> io::Result<()> {
        (&self.channel).write_all(request)?;
        self.channel.set_nonblocking(false)?;
        self.channel.set_read_timeout(Some(SEEDING_LIMIT))?;
        let mut decoder = Decoder::new(1);
        loop {
            match decoder.fill(&self.channel) {
                Ok(0) => return Err(io::Error::other(self.cause_of_death())),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            if let Some(ToHost::Ready) = decoder.message().map_err(io::Error::other)? {
                return self.channel.set_nonblocking(true);
            }
        }
    }

    pub(super) fn resume(&self) -> Result<(), Error> {
        match &self.machine {
            Machine::InProcess(vm) => Ok(lock(vm).resume()?),
            Machine::Worker(worker) => Ok(worker.resume()?),
        }
    }

    /// Why the channel ended.
    pub(crate) fn cause_of_death(&self) -> String {
        self.cpu_time();
        let cause = match &self.machine {
            Machine::InProcess(vm) => {
                lock(vm).wait(Duration::ZERO).map(|reason| format!("the guest stopped: {reason}"))
            }
            Machine::Worker(worker) => worker.cause_of_death().as_deref().map(printable),
        };
        cause.unwrap_or_else(|| "the guest's agent closed its connection".into())
    }
}

impl Guest for Instance {
    fn vcpus(&self) -> u8 {
        self.vcpus
    }

    fn cpu_time(&self) -> Duration {
        let now = match &self.machine {
            Machine::InProcess(vm) => lock(vm).cpu_time(),
            Machine::Worker(worker) => worker.cpu_time().unwrap_or_default(),
        };
        let mut last = lock(&self.cpu_time);
        *last = now.max(*last);
        *last
    }

    fn kill(&self) {
        self.cpu_time();
        match &self.machine {
            Machine::InProcess(vm) => lock(vm).stop(),
            Machine::Worker(worker) => worker.kill(),
        }
        let _ = self.channel.shutdown(Shutdown::Both);
    }
}
