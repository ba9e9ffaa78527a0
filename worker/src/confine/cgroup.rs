//! A cgroup for each worker, under one that the host has delegated.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, fstatfs, mkdirat, openat, unlinkat};
use rustix::process::Pid;

use super::resources;
use crate::error::{Context, Error};
use crate::{Guest, sys};

const PREFIX: &str = "oncevm-";
const CPU_PERIOD_US: u64 = 100_000;
/// The worker's main thread, and threads that KVM may add.
const OTHER_THREADS: u64 = 4;

/// A worker's directory in [`Cgroups`].
pub(crate) struct Cgroup(String);

pub(crate) struct Cgroups {
    dir: File,
    settings: Vec<(&'static str, String)>,
    created: u64,
}

impl Cgroups {
    pub(crate) fn open(path: &Path, guest: Option<&Guest>) -> Result<Self, Error> {
        Self::set_up(path, guest).context(format_args!("use the cgroup {}", path.display()))
    }

    fn set_up(path: &Path, guest: Option<&Guest>) -> io::Result<Self> {
        let dir = File::open(path)?;
        if fstatfs(&dir)?.f_type != libc::CGROUP2_SUPER_MAGIC {
            return Err(io::Error::other("it is not in a cgroup v2 hierarchy"));
        }
        let vcpus = guest.map_or(1, |guest| u64::from(guest.vcpus));
        let mut settings = vec![
            ("memory.max", resources::memory_bytes(guest).to_string()),
            ("pids.max", (vcpus + OTHER_THREADS).to_string()),
        ];
        let enable = |controllers| fs::write(path.join("cgroup.subtree_control"), controllers);
        enable("+memory +pids").map_err(|cause| {
            io::Error::other(format!(
                "{cause}. It must be writable, hold no process itself, and have the memory and \
                 pids controllers"
            ))
        })?;
        if enable("+cpu").is_ok() {
            settings.push(("cpu.max", format!("{} {CPU_PERIOD_US}", vcpus * CPU_PERIOD_US)));
        }
        sweep(path)?;
        Ok(Self { dir, settings, created: 0 })
    }

    pub(crate) fn create(&mut self) -> Result<Cgroup, Error> {
        self.created += 1;
        let cgroup = Cgroup(format!("{PREFIX}{}-{}", std::process::id(), self.created));
        // A launcher that was killed may have had our process ID.
        self.remove(&cgroup);
        mkdirat(&self.dir, &cgroup.0, Mode::from(0o755)).context("make a worker's cgroup")?;
        let mut settings = self.settings.iter();
        settings
            .try_for_each(|(file, value)| self.write(&cgroup, file, value))
            .inspect_err(|_| self.remove(&cgroup))?;
        Ok(cgroup)
    }

    /// Like [`sys::fork`]. The child sets `joined` to whether it is in `cgroup`.
    pub(crate) fn fork_into(
        &self,
        cgroup: &Cgroup,
        joined: &mut Option<Result<(), Error>>,
    ) -> io::Result<Option<Pid>> {
        let dir = openat(&self.dir, &cgroup.0, OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())?;
        *joined = Some(Ok(()));
        match sys::fork_into(dir.as_fd()) {
            // Containers' seccomp profiles refuse `clone3`. Moving a process takes milliseconds.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => {
                let child = sys::fork()?;
                if child.is_none() {
                    *joined = Some(self.write(cgroup, "cgroup.procs", "0"));
                }
                Ok(child)
            }
            forked => forked,
        }
    }

    pub(crate) fn remove(&self, cgroup: &Cgroup) {
        let _ = unlinkat(&self.dir, &cgroup.0, AtFlags::REMOVEDIR);
    }

    fn write(&self, cgroup: &Cgroup, file: &str, value: &str) -> Result<(), Error> {
        openat(&self.dir, format!("{}/{file}", cgroup.0), OFlags::WRONLY, Mode::empty())
            .map_err(io::Error::from)
            .and_then(|fd| File::from(fd).write_all(value.as_bytes()))
            .context(format_args!("write a worker's {file}"))
    }
}

/// Removes what a launcher that was killed left. A cgroup that is in use cannot be removed.
fn sweep(path: &Path) -> io::Result<()> {
    for entry in fs::read_dir(path)?.flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_once('-'));
        let owner = owner.and_then(|(pid, _)| pid.parse::<u32>().ok());
        if owner.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
    Ok(())
}
