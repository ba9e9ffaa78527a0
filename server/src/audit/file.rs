//! The audit log's file: whole lines, rotation, and each tenant's share of its disk.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::config::{Audit, Config};
use crate::log::log;

/// A tenant with less room than this is about to be refused.
const MIN_ROOM: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the tenant has used its share of the audit log, until that is rotated")]
pub(crate) struct ShareUsed;

impl ShareUsed {
    pub(crate) fn caused(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

pub(crate) struct LogFile {
    path: PathBuf,
    sync: bool,
    /// Every tenant, with the bytes of one file if it has a limit of its own.
    limits: HashMap<String, Option<u64>>,
    is_failing: AtomicBool,
    current: Mutex<Current>,
}

struct Current {
    file: File,
    /// After the last record. A file that is shorter has been rotated by truncation.
    length: u64,
    tenants: HashMap<String, Usage>,
}

/// Of the current file.
#[derive(Default)]
struct Usage {
    bytes: u64,
    was_refused: bool,
}

impl LogFile {
    pub(crate) fn open(audit: &Audit, config: &Config) -> io::Result<Self> {
        let limits = config.tenants.iter().map(|(name, tenant)| {
            (name.to_string(), tenant.audit_mib.map(|mib| u64::from(mib.get()) << 20))
        });
        Ok(Self {
            path: audit.path.clone(),
            sync: audit.sync,
            limits: limits.collect(),
            is_failing: false.into(),
            current: Mutex::new(Current::open(&audit.path)?),
        })
    }

    /// From a failed write or a full disk until the next write that succeeds.
    pub(crate) fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::SeqCst)
    }

    /// Returns whether a write is worth trying. It is a failure if no tenant has room.
    pub(crate) fn check_space(&self) -> bool {
        let current = self.current();
        let is_refused = |tenant: &String| !self.fits(&current, tenant, MIN_ROOM);
        let is_unrotated = |ours: Metadata| self.is_at_path(&ours) && ours.len() >= current.length;
        let is_full = (current.free_bytes() == Some(0)
            || (!self.limits.is_empty() && self.limits.keys().all(is_refused)))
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
        may_refuse: bool,
    ) -> io::Result<()> {
        let mut current = self.current();
        let outcome = self.follow_rotation(&mut current).and_then(|()| {
            if let Some(tenant) = tenant {
                self.charge(&mut current, tenant, line.len() as u64, may_refuse)?;
            }
            current.write(line)?;
            if self.sync { current.file.sync_data() } else { Ok(()) }
        });
        if !outcome.as_ref().is_err_and(ShareUsed::caused) {
            self.report(&outcome);
        }
        outcome
    }

    fn follow_rotation(&self, current: &mut Current) -> io::Result<()> {
        let mut ours = current.file.metadata()?;
        if !self.is_at_path(&ours) {
            *current = Current::open(&self.path)?;
            ours = current.file.metadata()?;
        } else if ours.is_file() && ours.len() < current.length {
            current.tenants.clear();
        }
        current.length = ours.len();
        Ok(())
    }

    fn is_at_path(&self, ours: &Metadata) -> bool {
        fs::metadata(&self.path).is_ok_and(|it| (it.dev(), it.ino()) == (ours.dev(), ours.ino()))
    }

    fn charge(
        &self,
        current: &mut Current,
        tenant: &str,
        bytes: u64,
        may_refuse: bool,
    ) -> io::Result<()> {
        let is_refused = may_refuse && !self.fits(current, tenant, bytes);
        let usage = current.tenants.entry(tenant.into()).or_default();
        if is_refused {
            if !std::mem::replace(&mut usage.was_refused, true) {
                log(format_args!("tenant {tenant} has used its share of the audit log; rotate it"));
            }
            return Err(io::Error::other(ShareUsed));
        }
        usage.bytes += bytes;
        Ok(())
    }

    fn fits(&self, current: &Current, tenant: &str, bytes: u64) -> bool {
        let limit = self.limits.get(tenant).copied().flatten().or_else(|| {
            // A fifth of what the others leave, since its other shares may be on the same disk.
            let free = current.free_bytes().filter(|_| self.limits.len() > 1)?;
            Some(free.saturating_sub(bytes) / 4)
        });
        let used = current.tenants.get(tenant).map_or(0, |usage| usage.bytes);
        limit.is_none_or(|limit| used + bytes <= limit)
    }

    /// Logs each change between failing and not.
    fn report(&self, outcome: &io::Result<()>) {
        match (outcome, self.is_failing.swap(outcome.is_err(), Ordering::SeqCst)) {
            (Err(error), false) => log(format_args!("cannot write the audit log: {error}")),
            (Ok(()), true) => log("the audit log can be written again"),
            _ => {}
        }
    }

    fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Current {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).read(true).mode(0o600).open(path)?;
        Ok(Self { file, length: 0, tenants: HashMap::new() })
    }

    /// `None` for what has no size, such as a pipe.
    fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::fstatvfs(&self.file).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    fn write(&mut self, mut line: String) -> io::Result<()> {
        // A crash or a full disk may have left half a record, which must not spoil this one.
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
