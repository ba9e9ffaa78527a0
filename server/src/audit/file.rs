//! The audit log's file: whole lines, rotation, and each tenant's share of its disk.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use crate::config::{Audit, Config};
use crate::log::log;
use crate::util::lock;

/// A tenant with less room than this is about to be refused.
const MIN_ROOM: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the tenant has used its share of the audit log, until the log is rotated")]
pub(crate) struct QuotaExceeded;

impl QuotaExceeded {
    pub(crate) fn is_cause_of(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

pub(crate) struct LogFile {
    path: PathBuf,
    sync: bool,
    /// Every tenant, with its `audit_mib` in bytes if that is set.
    limits: Mutex<HashMap<String, Option<u64>>>,
    is_failing: AtomicBool,
    current: Mutex<OpenFile>,
}

struct OpenFile {
    file: File,
    /// The length after the last record. If the file is shorter, it was rotated by truncation.
    length: u64,
    tenants: HashMap<String, Usage>,
}

/// A tenant's usage of the current file.
#[derive(Default)]
struct Usage {
    bytes: u64,
    was_refused: bool,
}

impl LogFile {
    pub(crate) fn open(audit: &Audit, config: &Config) -> io::Result<Self> {
        let file = Self {
            path: audit.path.clone(),
            sync: audit.sync,
            limits: Mutex::default(),
            is_failing: false.into(),
            current: Mutex::new(OpenFile::open(&audit.path)?),
        };
        file.set_tenants(config);
        Ok(file)
    }

    pub(crate) fn set_tenants(&self, config: &Config) {
        let limits = config.tenants.iter().map(|(name, tenant)| {
            (name.to_string(), tenant.audit_mib.map(|mib| u64::from(mib.get()) << 20))
        });
        *lock(&self.limits) = limits.collect();
    }

    /// True from a failed write or a full disk until the next write that succeeds.
    pub(crate) fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::SeqCst)
    }

    /// Returns whether a write is worth trying. The log counts as failing if no tenant has room.
    pub(crate) fn check_space(&self) -> bool {
        let current = self.current();
        let tenants = Vec::from_iter(lock(&self.limits).keys().cloned());
        let is_refused = |tenant: &String| !self.fits(&current, tenant, MIN_ROOM);
        let is_unrotated =
            |opened: Metadata| self.is_at_path(&opened) && opened.len() >= current.length;
        let is_full = (current.free_bytes() == Some(0)
            || (!tenants.is_empty() && tenants.iter().all(is_refused)))
            && current.file.metadata().is_ok_and(is_unrotated);
        if is_full {
            self.report(&Err(io::ErrorKind::StorageFull.into()));
        }
        !is_full
    }

    pub(crate) fn append(
        &self,
        line: String,
        tenant: Option<&str>,
        enforce_quota: bool,
    ) -> io::Result<()> {
        let mut current = self.current();
        let outcome = self.follow_rotation(&mut current).and_then(|()| {
            if let Some(tenant) = tenant {
                self.charge(&mut current, tenant, line.len() as u64, enforce_quota)?;
            }
            current.write(line)?;
            if self.sync { current.file.sync_data() } else { Ok(()) }
        });
        if !outcome.as_ref().is_err_and(QuotaExceeded::is_cause_of) {
            self.report(&outcome);
        }
        outcome
    }

    fn follow_rotation(&self, current: &mut OpenFile) -> io::Result<()> {
        let mut opened = current.file.metadata()?;
        if !self.is_at_path(&opened) {
            *current = OpenFile::open(&self.path)?;
            opened = current.file.metadata()?;
        } else if opened.is_file() && opened.len() < current.length {
            current.tenants.clear();
        }
        current.length = opened.len();
        Ok(())
    }

    fn is_at_path(&self, opened: &Metadata) -> bool {
        fs::metadata(&self.path)
            .is_ok_and(|it| (it.dev(), it.ino()) == (opened.dev(), opened.ino()))
    }

    fn charge(
        &self,
        current: &mut OpenFile,
        tenant: &str,
        bytes: u64,
        enforce_quota: bool,
    ) -> io::Result<()> {
        let is_refused = enforce_quota && !self.fits(current, tenant, bytes);
        let usage = current.tenants.entry(tenant.into()).or_default();
        if is_refused {
            if !std::mem::replace(&mut usage.was_refused, true) {
                log(format_args!("tenant {tenant} has used its share of the audit log; rotate it"));
            }
            return Err(io::Error::other(QuotaExceeded));
        }
        usage.bytes += bytes;
        Ok(())
    }

    fn fits(&self, current: &OpenFile, tenant: &str, bytes: u64) -> bool {
        let limits = lock(&self.limits);
        let limit = limits.get(tenant).copied().flatten().or_else(|| {
            // A fifth of what the others leave, since other quotas may share this disk.
            let free = current.free_bytes().filter(|_| limits.len() > 1)?;
            Some(free.saturating_sub(bytes) / 4)
        });
        let used = current.tenants.get(tenant).map_or(0, |usage| usage.bytes);
        limit.is_none_or(|limit| used + bytes <= limit)
    }

    /// Logs when writes begin to fail, and when they recover.
    fn report(&self, outcome: &io::Result<()>) {
        match (outcome, self.is_failing.swap(outcome.is_err(), Ordering::SeqCst)) {
            (Err(error), false) => log(format_args!("cannot write the audit log: {error}")),
            (Ok(()), true) => log("the audit log can be written again"),
            _ => {}
        }
    }

    fn current(&self) -> MutexGuard<'_, OpenFile> {
        lock(&self.current)
    }
}

impl OpenFile {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).read(true).mode(0o600).open(path)?;
        Ok(Self { file, length: 0, tenants: HashMap::new() })
    }

    /// `None` for a file without a disk, such as a pipe.
    fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::fstatvfs(&self.file).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    fn write(&mut self, mut line: String) -> io::Result<()> {
        // A crash or a full disk may have left half a record, which must not corrupt this one.
        let mut last = [b'\n'];
        if let Some(offset) = self.length.checked_sub(1) {
            self.file.read_at(&mut last, offset)?;
        }
        if last != [b'\n'] {
            line.insert(0, '\n');
        }
        self.file.write_all(line.as_bytes())?;
        self.length += line.len() as u64;
        Ok(())
    }
}
