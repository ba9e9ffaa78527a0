use std::fmt;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oncevm_snapshot::Origin;

use crate::bus::Devices;
use crate::control::{Control, Stop, lock};
use crate::error::{Context, Error};
use crate::host::HostInfo;
use crate::pages::Kind;
use crate::saved::SavedVm;
use crate::threads::Shared;
use crate::x86::machine::Machine;
use crate::x86::vcpu_state::VcpuState;
use crate::{Counters, Host, PageHints, counters, kick, pages};

const STACK_SIZE: usize = 256 << 10;

/// A virtual machine. Dropping it stops the guest, whatever it is doing, and frees everything.
pub struct Vm {
    host: Arc<HostInfo>,
    shared: Arc<Shared>,
    vcpu_threads: Vec<JoinHandle<()>>,
    running: bool,
    /// The frequency that the guest read as it booted.
    tsc_khz: u32,
    /// The guest's clock when it was paused. It resumes from this value, so the guest sees no gap.
    paused_clock: Option<u64>,
    /// `None` if it was booted.
    origin: Option<Origin>,
}

impl Vm {
    pub(crate) fn start(
        host: &Host,
        machine: Machine,
        vcpus: Vec<kvm_ioctls::VcpuFd>,
        devices: Devices,
        tsc_khz: u32,
        restored: Option<(u64, Origin)>,
        hints: Arc<PageHints>,
    ) -> Result<Self, Error> {
        vcpus.iter().try_for_each(kick::arm).context("set a vCPU's signal mask")?;
        let vcpus = vcpus.into_iter().map(Mutex::new).collect();
        let (control, targets) = (Control::default(), kick::Targets::default());
        let shared = Arc::new(Shared { control, targets, hints, vcpus, devices, machine });
        let host = host.info.clone();
        let vcpu_threads = Vec::new();
        let (paused_clock, origin) = restored.unzip();
        let mut vm =
            Self { host, shared, vcpu_threads, running: false, tsc_khz, paused_clock, origin };
        for index in 0..vm.shared.vcpus.len() {
            let shared = vm.shared.clone();
            let builder = thread::Builder::new().name("oncevm-vcpu".into()).stack_size(STACK_SIZE);
            vm.vcpu_threads
                .push(builder.spawn(move || shared.run_vcpu(index)).context("start a thread")?);
        }
        Ok(vm)
    }

    /// Returns when the VM's threads have started, after which running it takes few system calls.
    /// Call it before installing a seccomp filter.
    #[doc(hidden)]
    pub fn wait_for_threads(&self) {
        self.shared.control.wait_for_started(self.vcpu_threads.len());
    }

    /// Lets the guest run.
    pub fn resume(&mut self) -> Result<(), Error> {
        self.check_not_stopped()?;
        if let Some(clock) = self.paused_clock.take() {
            self.shared.machine.set_clock(clock)?;
        }
        self.running = true;
        self.shared.control.set_running(true);
        Ok(())
    }

    /// Returns when neither a vCPU nor a device runs. A paused VM uses no CPU.
    pub fn pause(&mut self) -> Result<(), Error> {
        if self.running {
            self.halt_threads();
            self.paused_clock = Some(self.shared.machine.clock()?);
        }
        self.check_not_stopped()
    }

    /// Stops the guest permanently, and returns when it no longer runs.
    pub fn stop(&mut self) {
        self.shared.stop(Stop::Requested);
        self.halt_threads();
    }

    /// Waits at most `timeout` for the guest to stop by itself, and says why it did.
    ///
    /// A guest that spins or halts has not stopped: end it with [`Self::stop`] or by dropping it.
    pub fn wait(&self, timeout: Duration) -> Option<Stop> {
        self.shared.control.wait_for_stop(timeout)
    }

    /// Pauses the guest and writes a snapshot into `dir`, which must not hold one yet.
    ///
    /// Bytes that are still in the channel's socket are not part of the snapshot.
    pub fn save(&mut self, dir: &Path) -> Result<(), Error> {
        let state = self.pause_and_encode()?;
        let scratch = self.shared.devices.scratch();
        let mut extents = scratch.iter().flat_map(|scratch| scratch.extents());
        let disk = scratch.as_ref().map(|scratch| (scratch.size(), &mut extents as _));
        Ok(oncevm_snapshot::write(dir, &state, &self.shared.machine.memory, disk)?)
    }

    /// Like [`Self::save`], but writes a stream for [`crate::Template::receive`] and opens no file.
    /// It has only the memory that the guest has written, by this process's `page_map`.
    #[doc(hidden)]
    pub fn send(&mut self, out: impl Write, page_map: &File) -> Result<(), Error> {
        let state = self.pause_and_encode()?;
        let (memory, scratch) = (&self.shared.machine.memory, self.shared.devices.scratch());
        let written = pages::find(Kind::Written, memory, page_map).context("read the page map")?;
        let extents = scratch.iter().flat_map(|scratch| scratch.extents());
        oncevm_snapshot::send(out, &state, (memory, self.origin.as_ref(), written), extents)
            .context("send a snapshot")
    }

    fn pause_and_encode(&mut self) -> Result<Vec<u8>, Error> {
        self.pause()?;
        let Shared { vcpus, devices, machine, .. } = &*self.shared;
        let save_vcpu = |vcpu| VcpuState::save(&lock(vcpu), machine, &self.host.msrs);
        let saved = SavedVm {
            devices: devices.save(),
            vcpus: vcpus.iter().map(save_vcpu).collect::<Result<_, _>>()?,
            ioapic: lock(&machine.ioapic).clone(),
            clock: self.paused_clock.map_or_else(|| machine.clock(), Ok)?,
            tsc_khz: self.tsc_khz,
            boot_id: self.host.boot_id.clone(),
        };
        saved.encode(&self.host.fingerprint)
    }

    /// The last 64 KiB that the guest wrote to its UART, without control characters.
    ///
    /// A restored VM has a UART only if [`crate::Template::with_console`] asked for one.
    pub fn console(&self) -> String {
        self.shared.devices.console_text()
    }

    /// Pauses the guest once every vCPU is halted, or when `timeout` expires. Returns whether it
    /// was idle.
    pub fn pause_when_idle(&mut self, timeout: Duration) -> Result<bool, Error> {
        let started = Instant::now();
        loop {
            self.pause()?;
            let is_idle = self.is_idle()?;
            if is_idle || started.elapsed() >= timeout {
                return Ok(is_idle);
            }
            self.resume()?;
            self.wait(started.elapsed() / 4 + Duration::from_micros(200));
        }
    }

    fn is_idle(&self) -> Result<bool, Error> {
        self.shared.vcpus.iter().try_fold(true, |idle, vcpu| {
            let state = lock(vcpu).get_mp_state().context("read a vCPU's run state")?;
            Ok(idle && state.mp_state == kvm_bindings::KVM_MP_STATE_HALTED)
        })
    }

    /// The numbers of the 4 KiB pages of which this clone has a private copy, in order.
    #[doc(hidden)]
    pub fn written_pages(&self) -> Result<Vec<u32>, Error> {
        self.written_pages_in(&File::open("/proc/self/pagemap").context("open the page map")?)
    }

    /// Like [`Self::written_pages`], with a `/proc/self/pagemap` that is already open.
    #[doc(hidden)]
    pub fn written_pages_in(&self, page_map: &File) -> Result<Vec<u32>, Error> {
        Ok(self.find_pages(Kind::Written, page_map)?.into_iter().flatten().collect())
    }

    /// The pages that this clone has read or written. Unless they are
    /// [traced](PageHints::traced), their neighbours are among them too.
    #[doc(hidden)]
    pub fn mapped_pages(&self, page_map: &File) -> Result<Vec<Range<u32>>, Error> {
        self.find_pages(Kind::Mapped, page_map)
    }

    fn find_pages(&self, kind: Kind, page_map: &File) -> Result<Vec<Range<u32>>, Error> {
        let ranges = pages::find(kind, &self.shared.machine.memory, page_map);
        let number = |address| (address / pages::PAGE) as u32;
        let ranges = ranges.context("read the page map")?.into_iter();
        Ok(ranges.map(|it| number(it.start)..number(it.end)).collect())
    }

    /// The host CPU time that the vCPUs and the devices have used, while the guest has not stopped.
    pub fn cpu_time(&self) -> Duration {
        self.vcpu_threads.iter().map(counters::cpu_time).sum()
    }

    /// Opens KVM's event counters, pausing the guest to do so. They can be read while it runs.
    #[doc(hidden)]
    pub fn counters(&mut self) -> Result<Counters, Error> {
        self.pause()?;
        Counters::open(self.shared.vcpus.iter().map(lock)).context("open KVM's counters")
    }

    fn halt_threads(&mut self) {
        self.running = false;
        self.shared.control.set_running(false);
        self.shared.targets.kick_others();
        self.shared.control.wait_until_idle();
    }

    fn check_not_stopped(&self) -> Result<(), Error> {
        self.wait(Duration::ZERO).map_or(Ok(()), |reason| Err(Error::Stopped(reason)))
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.stop();
        for thread in self.vcpu_threads.drain(..) {
            // A thread's panic has been reported already.
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Vm").field("running", &self.running).finish_non_exhaustive()
    }
}
