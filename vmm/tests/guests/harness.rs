//! Boots, saves and watches the guests.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use oncevm_vmm::{BootConfig, Error, Host, Template, Vm};
use tempfile::{NamedTempFile, TempDir};

use crate::code::Entry;

/// Only a test that is failing waits this long.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);
/// How long a test watches for something that must not happen.
pub(crate) const QUIET_PERIOD: Duration = Duration::from_millis(200);

pub(crate) fn host() -> Host {
    Host::open().expect("these tests need KVM, which scripts/rig provides on any host")
}

/// A VM and the host's end of its channel.
#[derive(Debug)]
pub(crate) struct Guest {
    pub(crate) vm: Vm,
    pub(crate) channel: UnixStream,
}

impl Guest {
    pub(crate) fn run(entry: &Entry) -> Self {
        Self::run_with(entry, |config| config)
    }

    pub(crate) fn run_with(entry: &Entry, adjust: impl FnOnce(BootConfig) -> BootConfig) -> Self {
        Self::boot(&entry.elf(0), adjust).unwrap().resumed()
    }

    /// Leaves the guest paused.
    pub(crate) fn boot(
        kernel: &[u8],
        adjust: impl FnOnce(BootConfig) -> BootConfig,
    ) -> Result<Self, Error> {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(kernel).unwrap();
        let config = adjust(BootConfig::new(file.path()).memory_mib(2));
        Self::connect(|channel| Vm::boot(&host(), &config, channel))
    }

    /// Leaves the clone paused.
    pub(crate) fn restore(template: &Template) -> Result<Self, Error> {
        Self::connect(|channel| template.restore(channel))
    }

    pub(crate) fn run_clone(template: &Template) -> Self {
        Self::restore(template).unwrap().resumed()
    }

    fn connect(make: impl FnOnce(UnixStream) -> Result<Vm, Error>) -> Result<Self, Error> {
        let (channel, guests) = UnixStream::pair().unwrap();
        channel.set_read_timeout(Some(TIMEOUT)).unwrap();
        Ok(Self { vm: make(guests)?, channel })
    }

    pub(crate) fn resumed(mut self) -> Self {
        self.vm.resume().unwrap();
        self
    }

    pub(crate) fn save(&mut self) -> Saved {
        let dir = TempDir::new().unwrap();
        self.vm.save(dir.path()).unwrap();
        Saved(dir)
    }

    #[track_caller]
    pub(crate) fn wait_for_console(&self, wanted: impl Fn(&str) -> bool) {
        eventually("the console has the text", || {
            let text = self.vm.console();
            assert_eq!(self.vm.wait(Duration::ZERO), None, "it printed {text:?}");
            wanted(&text)
        });
    }

    /// Leaves the guest paused, and returns its console.
    #[track_caller]
    pub(crate) fn wait_for_halt(&mut self) -> String {
        eventually("the guest halts", || {
            let idle = self.vm.pause_when_idle(Duration::ZERO).unwrap();
            if !idle {
                self.vm.resume().unwrap();
            }
            idle
        });
        self.vm.console()
    }
}

/// A snapshot in a directory of its own.
pub(crate) struct Saved(pub(crate) TempDir);

impl Saved {
    pub(crate) fn open(&self, disks: impl IntoIterator<Item = File>) -> Result<Template, Error> {
        Template::open(&host(), self.0.path(), disks)
    }

    pub(crate) fn template(&self) -> Template {
        self.open([]).unwrap().with_console()
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub(crate) fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }
}

/// A disk whose first sector is all `a`, the second all `b`, and so on.
pub(crate) fn lettered_disk(sectors: u8) -> File {
    let mut file = tempfile::tempfile().unwrap();
    for sector in 0..sectors {
        file.write_all(&[b'a' + sector; 512]).unwrap();
    }
    file
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting until {what}");
        sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub(crate) fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

/// Polls, because a thread that has left the guest takes a moment to go to sleep.
#[track_caller]
pub(crate) fn wait_until_no_cpu_is_used(vm: &Vm) {
    eventually("the VM uses no CPU", || {
        let before = vm.cpu_time();
        sleep(QUIET_PERIOD);
        vm.cpu_time() == before
    });
}
