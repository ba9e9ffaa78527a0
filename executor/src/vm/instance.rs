//! One VM, which serves one run or one sandbox, or is booted to be saved.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use oncevm_protocol::{Decoder, MAX_FRAME_TO_HOST, ToGuest, ToHost};
use oncevm_vmm::{Template, Vm};
use oncevm_worker::Worker;

use crate::error::{Context, Error};
use crate::guest::watchdog::Guest;
use crate::guest::{Peer, frames};
use crate::text::printable;
use crate::{lock, random};

const SEEDING_LIMIT: Duration = Duration::from_secs(60);

/// What the guest has left to do after its answer would otherwise fall to the job.
pub(crate) const SETTLING_LIMIT: Duration = Duration::from_secs(1);

pub(crate) enum Machine {
    InProcess(Mutex<Vm>),
    Worker(Worker),
}

pub(crate) struct Instance {
    /// The other end of the agent's connection.
    channel: UnixStream,
    /// Whether the guest has had its fresh entropy.
    is_seeded: bool,
    vcpus: u8,
    machine: Machine,
    /// A clock ends with its thread or process, so the last reading is kept.
    cpu_time: Mutex<Duration>,
}

impl Instance {
    pub(crate) fn new(
        vcpus: u8,
        frames: &[u8],
        restore: impl FnOnce(UnixStream) -> Result<Machine, Error>,
    ) -> Result<Self, Error> {
        let (channel, guests) = UnixStream::pair().context("make a socket pair")?;
        channel.set_nonblocking(true).context("make the channel non-blocking")?;
        (&channel).write_all(frames).context("write to a guest")?;
        let machine = restore(guests)?;
        Ok(Self { channel, is_seeded: false, vcpus, machine, cpu_time: Mutex::default() })
    }

    /// Takes the copying of `pages`, and what `frames` ask for, off the job's path.
    pub(crate) fn prepare_and_pause(self, pages: &[u32], frames: &[u8]) -> Result<Self, Error> {
        match &self.machine {
            Machine::InProcess(vm) => lock(vm).prefault(pages),
            Machine::Worker(worker) => worker.prefault(pages)?,
        }
        self.exchange(frames, SEEDING_LIMIT).context("give a waiting VM its entropy")?;
        self.pause_when_idle(SETTLING_LIMIT)?;
        Ok(Self { is_seeded: true, ..self })
    }

    /// What must go before anything else: fresh entropy, unless it has had that.
    pub(crate) fn seed_frame(&self) -> Result<Vec<u8>, Error> {
        let mut frame = Vec::new();
        if !self.is_seeded {
            frames::push(&mut frame, &ToGuest::Seed(random::entropy()?));
        }
        Ok(frame)
    }

    /// Says whether it had become idle.
    pub(crate) fn pause_when_idle(&self, timeout: Duration) -> Result<bool, Error> {
        match &self.machine {
            Machine::InProcess(vm) => Ok(lock(vm).pause_when_idle(timeout)?),
            Machine::Worker(worker) => Ok(worker.pause(timeout)?),
        }
    }

    pub(crate) fn wait_for_stop(&self, timeout: Duration) {
        match &self.machine {
            Machine::InProcess(vm) => _ = lock(vm).wait(timeout),
            Machine::Worker(worker) => worker.wait_for_stop(timeout),
        }
    }

    /// Only a VM that was booted has one. A worker's text may hold anything.
    pub(crate) fn console(&self) -> String {
        match &self.machine {
            Machine::InProcess(vm) => lock(vm).console(),
            Machine::Worker(worker) => worker.console(),
        }
    }

    /// Fails if its launcher has been killed, though the VM may outlive that for a moment.
    pub(crate) fn check_launcher(&self) -> Result<(), Error> {
        match &self.machine {
            Machine::InProcess(_) => Ok(()),
            Machine::Worker(worker) => Ok(worker.check_launcher()?),
        }
    }

    /// Leaves it paused. `guest` is what it was restored as.
    pub(crate) fn save(&self, guest: &oncevm_worker::Guest, folder: &Path) -> Result<(), Error> {
        Ok(match &self.machine {
            Machine::InProcess(vm) => lock(vm).save(folder),
            Machine::Worker(worker) => {
                Template::receive(worker.save()?, folder, guest.memory_mib, guest.scratch_mib)
            }
        }?)
    }

    /// Sends a few frames, and waits until the guest is ready or its program has ended.
    pub(crate) fn exchange(&self, frames: &[u8], timeout: Duration) -> io::Result<()> {
        (&self.channel).write_all(frames)?;
        self.channel.set_nonblocking(false)?;
        let (started, mut decoder) = (Instant::now(), Decoder::new(MAX_FRAME_TO_HOST));
        loop {
            let left = timeout.checked_sub(started.elapsed()).ok_or(ErrorKind::TimedOut)?;
            self.channel.set_read_timeout(Some(left))?;
            match decoder.fill(&self.channel) {
                Ok(0) => return Err(io::Error::other(self.cause_of_death())),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            match decoder.message().map_err(io::Error::other)? {
                Some(ToHost::Ready | ToHost::Exit(_)) => return self.channel.set_nonblocking(true),
                Some(_) => return Err(io::Error::other("the guest sent a message out of turn")),
                None => {}
            }
        }
    }

    /// Only a hint: a worker may say what it likes.
    pub(crate) fn written_pages(&self) -> Result<Vec<u32>, Error> {
        match &self.machine {
            Machine::InProcess(vm) => Ok(lock(vm).written_pages()?),
            Machine::Worker(worker) => Ok(worker.written_pages()?),
        }
    }

    pub(crate) fn resume(&self) -> Result<(), Error> {
        match &self.machine {
            Machine::InProcess(vm) => Ok(lock(vm).resume()?),
            Machine::Worker(worker) => Ok(worker.resume()?),
        }
    }
}

impl Peer for Instance {
    fn channel(&self) -> &UnixStream {
        &self.channel
    }

    fn cause_of_death(&self) -> String {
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
