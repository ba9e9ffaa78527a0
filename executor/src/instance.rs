//! One restored VM, which serves one run.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oncevm_vmm::Vm;

use crate::error::{Attempt, Error};
use crate::golden::Golden;

pub(crate) struct Instance {
    /// The other end of the agent's connection. It does not block.
    pub(crate) channel: UnixStream,
    state: Mutex<State>,
    threads: u32,
}

struct State {
    vm: Vm,
    /// A thread's clock ends with it, so the last reading is kept.
    cpu_time: Duration,
}

impl Instance {
    pub(crate) fn restore(golden: &Golden) -> Result<Self, Error> {
        let (channel, guests) = UnixStream::pair().to("make a socket pair")?;
        channel.set_nonblocking(true).to("make the channel non-blocking")?;
        let mut vm = golden.template.restore(guests)?;
        vm.resume()?;
        let threads = u32::from(golden.image.recipe().machine.vcpus);
        Ok(Self { channel, state: Mutex::new(State { vm, cpu_time: Duration::ZERO }), threads })
    }

    /// How many threads can use CPU time at once.
    pub(crate) fn threads(&self) -> u32 {
        self.threads
    }

    pub(crate) fn cpu_time(&self) -> Duration {
        let mut state = self.state();
        state.cpu_time = state.cpu_time.max(state.vm.cpu_time());
        state.cpu_time
    }

    /// What the guest sent before this can still be read, up to an end-of-file.
    pub(crate) fn kill(&self) {
        self.cpu_time();
        self.state().vm.stop();
        let _ = self.channel.shutdown(Shutdown::Both);
    }

    /// Why the channel ended.
    pub(crate) fn cause_of_death(&self) -> String {
        match self.state().vm.wait(Duration::ZERO) {
            Some(reason) => format!("the guest stopped: {reason}"),
            None => "the guest's agent closed its connection".into(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
