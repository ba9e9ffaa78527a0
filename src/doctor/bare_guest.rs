//! Boots, restores and forks a guest of a few instructions, which needs no kernel and no image.

// Assembly, and reading its bytes back, cannot be written without it.
#![allow(unsafe_code)]

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use oncevm_vmm::{Backend, BootConfig, Host, Template, Vm};
use tempfile::{NamedTempFile, TempDir};

use super::check::Check;

const SIZE: usize = 4096;
/// How many right steps in a row show that the registers have survived.
const STEPS: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(20);

std::arch::global_asm!(include_str!("vectors.s"), size = const SIZE);

unsafe extern "C" {
    safe static VECTOR_GUEST: [u8; SIZE];
}

/// The guest of `vectors.s`, running.
pub(super) struct BareGuest {
    vm: Vm,
    _channel: UnixStream,
}

pub(super) fn checks(host: &Host) -> Vec<Check> {
    let test = || {
        let mut original = BareGuest::boot(host)?;
        let registers = original.wait_for_steps("after a boot")?;
        let mut clone = BareGuest::restore(&original.save(host)?.0)?;
        clone.wait_for_steps("after a restore")?;
        let (template, _directory) = clone.save(host)?;
        for copy in [BareGuest::restore(&template)?, BareGuest::restore(&template)?] {
            copy.wait_for_steps("after a fork")?;
        }
        clone.vm.resume()?;
        clone.wait_for_steps("in the original of a fork")?;
        Ok(format!("{registers} registers, the widest here, survive a restore and a fork"))
    };
    vec![Check::of("vectors", test())]
}

impl BareGuest {
    pub(super) fn boot(host: &Host) -> Result<Self> {
        let mut kernel = NamedTempFile::new()?;
        kernel.write_all(&VECTOR_GUEST)?;
        let may_use_avx = u8::from(host.backend() == Backend::Hardware);
        let config = BootConfig::new(kernel.path()).initramfs(vec![may_use_avx]);
        let (channel, guests) = UnixStream::pair()?;
        Self::start(Vm::boot(host, &config, guests)?, channel)
    }

    fn restore(template: &Template) -> Result<Self> {
        let (channel, guests) = UnixStream::pair()?;
        Self::start(template.restore(guests)?, channel)
    }

    fn start(mut vm: Vm, _channel: UnixStream) -> Result<Self> {
        vm.resume()?;
        Ok(Self { vm, _channel })
    }

    /// Leaves it paused.
    pub(super) fn save(&mut self, host: &Host) -> Result<(Template, TempDir)> {
        let directory = TempDir::new()?;
        self.vm.save(directory.path())?;
        Ok((Template::open(host, directory.path(), [])?.with_console(), directory))
    }

    /// Returns the kind of registers that it computes in.
    pub(super) fn wait_for_steps(&self, when: &str) -> Result<&'static str> {
        // The console keeps only its last part, so a guest that has filled it needs no more steps.
        let (started, before) = (Instant::now(), self.vm.console().len().min(60_000));
        while self.vm.console().len() < before + STEPS {
            if let Some(stop) = self.vm.wait(Duration::from_millis(2)) {
                bail!("the guest stopped {when}: {stop}");
            }
            ensure!(started.elapsed() < TIMEOUT, "the guest makes no progress {when}");
        }
        Ok(match self.vm.console() {
            steps if steps.contains('!') => bail!("the vector registers are wrong {when}"),
            steps if steps.ends_with('z') => "AVX-512",
            steps if steps.ends_with('y') => "AVX2",
            _ => "SSE",
        })
    }
}
