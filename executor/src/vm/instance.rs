//! One VM, which serves one run or one sandbox, or is booted to be saved.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use oncevm_protocol::Request;
use oncevm_vmm::{Template, Vm};
use oncevm_worker::Worker;

use crate::error::{Context, Error};
use crate::guest::{HUNG_UP, Peer, Session};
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
    /// The snapshot that it was restored from, if it was not booted.
    origin: Option<Arc<Template>>,
    /// A clock ends with its thread or process, so the last reading is kept.
    cpu_time: Mutex<Duration>,
}

impl Instance {
    pub(crate) fn new(
        vcpus: u8,
        frames: &[u8],
        restore: impl FnOnce(UnixStream) -> Result<(Machine, Option<Arc<Template>>), Error>,
    ) -> Result<Self, Error> {
        let (channel, guests) = UnixStream::pair().context("make a socket pair")?;
        channel.set_nonblocking(true).context("make the channel non-blocking")?;
        (&channel).write_all(frames).context("write to a guest")?;
        let (machine, origin) = restore(guests)?;
        Ok(Self { channel, is_seeded: false, vcpus, machine, origin, cpu_time: Mutex::default() })
    }

    /// Takes the seeding and any warm-up off the job's path.
    pub(crate) fn prepare_and_pause(self, warms_up: bool) -> Result<Self, Error> {
        prepare_for_pool(&self.channel, warms_up).map_err(|error| match error {
            Error::SandboxEnded { reason } => Error::Os {
                operation: "give a waiting VM its entropy",
                cause: std::io::Error::other(self.explain(reason)),
            },
            other => other,
        })?;
        self.pause_when_idle(SETTLING_LIMIT)?;
        Ok(Self { is_seeded: true, ..self })
    }

    /// Queues fresh entropy, unless it has had that. It must come before anything else.
    pub(crate) fn queue_seed(&self, session: &Session) -> Result<(), Error> {
        if !self.is_seeded {
            session.queue(random::seed()?);
        }
        Ok(())
    }

    /// Why a session on the bare channel has ended.
    pub(crate) fn explain(&self, reason: String) -> String {
        if reason == HUNG_UP { self.cause_of_death() } else { reason }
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

    /// Leaves it paused. `guest` is what it was restored as. A clone's snapshot shares the memory
    /// that it has not changed with its origin.
    pub(crate) fn save(&self, guest: &oncevm_worker::Guest, directory: &Path) -> Result<(), Error> {
        let receive = |stream: &mut dyn Read| {
            let origin = self.origin.as_deref();
            Template::receive(stream, directory, origin, guest.memory_mib, guest.scratch_mib)
        };
        match &self.machine {
            Machine::Worker(worker) => Ok(receive(&mut worker.save()?)?),
            Machine::InProcess(vm) => {
                let page_map = own_page_map()?;
                let (mut ours, theirs) = UnixStream::pair().context("make a socket pair")?;
                thread::scope(|scope| {
                    let sender = scope.spawn(|| lock(vm).send(theirs, &page_map));
                    let received = receive(&mut ours);
                    drop(ours);
                    let sent = sender.join().unwrap_or_else(|panic| resume_unwind(panic));
                    Ok(sent.and(received)?)
                })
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

    /// The pages that the guest has used. A worker may say what it likes, so it is only a hint.
    pub(crate) fn mapped_pages(&self) -> Result<Vec<Range<u32>>, Error> {
        match &self.machine {
            Machine::InProcess(vm) => Ok(lock(vm).mapped_pages(&own_page_map()?)?),
            Machine::Worker(worker) => Ok(worker.mapped_pages()?),
        }
    }

    pub(crate) fn resume(&self) -> Result<(), Error> {
        match &self.machine {
            Machine::InProcess(vm) => Ok(lock(vm).resume()?),
            Machine::Worker(worker) => Ok(worker.resume()?),
        }
    }
}

fn own_page_map() -> Result<File, Error> {
    File::open("/proc/self/pagemap").context("open the page map")
}

/// A session that leaves the VM alive, whatever happens to it. `channel` must not block.
pub(crate) fn borrow_channel(channel: &UnixStream) -> Result<Arc<Session>, Error> {
    Ok(Session::new(Arc::new(channel.try_clone().context("copy a socket")?), 0))
}

/// Gives a clone its entropy, and has it do what it can before its job comes.
pub fn prepare_for_pool(channel: &UnixStream, warms_up: bool) -> Result<(), Error> {
    let session = borrow_channel(channel)?;
    let _limit = session.deadline(SEEDING_LIMIT, "it did not answer within a minute");
    session.queue(random::seed()?);
    session.call(Request::Prepare { warms_up }).map(drop)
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
        cause.unwrap_or_else(|| HUNG_UP.into())
    }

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

    fn written_bytes(&self) -> Option<u64> {
        match &self.machine {
            Machine::InProcess(vm) => Some((lock(vm).written_pages().ok()?.len() as u64) << 12),
            Machine::Worker(worker) => worker.private_bytes(),
        }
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
