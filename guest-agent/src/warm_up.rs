//! Work before the snapshot that saves time in every run.

use std::cell::Cell;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::Pid;

use crate::error::Context;
use crate::sys::{self, PAGE};

/// A larger writable mapping is a reservation, such as a collector's heap, and stays empty.
const MAX_WRITABLE: usize = 4 << 20;
/// The maximum number of addresses that one system call takes.
const BATCH: usize = 1024;
/// A read fault maps this much of a file, as far as it is cached.
const FAULT_AROUND: usize = 16 * PAGE;
/// Bits of an entry in a page map.
const PRESENT: u64 = 1 << 63;
const FROM_FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

/// Free memory that is kept mapped in our own heap.
const SPARE_HEAP: usize = 512 << 10;

thread_local! {
    /// While this is open, the warm runner's address space is not torn down.
    static ADDRESS_SPACE: Cell<Option<OwnedFd>> = const { Cell::new(None) };
}

struct Mapping {
    start: usize,
    end: usize,
    writable: bool,
    is_file: bool,
}

/// Reads a file, or those in a directory. Read in order, it is cached in large pieces, which cost less
/// to make and to map than the single pages that a program's faults would bring in.
pub(crate) fn cache(path: &Path) -> io::Result<()> {
    let nowhere = File::options().write(true).open("/dev/null")?;
    let read = |path: &Path| {
        if path.is_file() {
            let file = File::open(path)?;
            while rustix::fs::sendfile(&nowhere, &file, None, 1 << 30)? > 0 {}
        }
        Ok(())
    };
    let outcome = match fs::read_dir(path) {
        Ok(mut entries) => entries.try_for_each(|entry| read(&entry?.path())),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => read(path),
        Err(error) => Err(error),
    };
    outcome.context(format_args!("cache {}", path.display()))
}

/// Every frame from the host passes through one of these threads. A real-time thread is woken and
/// put to sleep with half the work.
pub(crate) fn prioritize_kernel_workers() -> io::Result<()> {
    for entry in fs::read_dir("/proc")? {
        let name = entry?.file_name();
        let Some(pid) = name.to_str().and_then(|it| Pid::from_raw(it.parse().ok()?)) else {
            continue;
        };
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        if name.starts_with("kworker/0:") {
            // It may have ended.
            let _ = sys::run_first(pid);
        }
    }
    Ok(())
}

/// Maps the runner's code and data, so that a job takes no page faults on them, and keeps its
/// address space alive, so that its exit does not wait for that to be torn down.
///
/// It must be asleep, since writing a byte back is harmless only while no thread can change it.
/// A runner that `has_forked`, to try packages, has every page of its own write-protected.
pub(crate) fn prepare(pid: Pid, has_forked: bool) -> io::Result<()> {
    let mappings: Vec<Mapping> =
        fs::read_to_string(format!("/proc/{pid}/maps"))?.lines().filter_map(parse).collect();
    let page_map = File::open(format!("/proc/{pid}/pagemap"))?;
    for Mapping { start, end, writable, is_file } in &mappings {
        let is_wanted = *is_file || (*writable && end - start <= MAX_WRITABLE);
        let is_protected = has_forked && *writable;
        let touch = |pages: Vec<usize>| {
            pages.chunks(BATCH).for_each(|batch| sys::touch(pid, batch, *writable));
        };
        if is_wanted && !writable {
            touch((*start..*end).step_by(FAULT_AROUND).collect());
        }
        if is_wanted || is_protected {
            let would_fault = |entry| match entry & PRESENT {
                0 => is_wanted,
                _ => *writable && (is_protected || entry & (FROM_FILE | EXCLUSIVE) != EXCLUSIVE),
            };
            touch(find_pages(&page_map, *start..*end, would_fault)?);
        }
    }

    // First, since the page that comes next must stay unmapped.
    populate_own_memory()?;
    // The kernel counts a reader of a process's memory as one of its users until the read ends.
    // If this fails, exits are only slower.
    let address = mappings.first().ok_or(io::ErrorKind::NotFound)?.start;
    ADDRESS_SPACE.set(sys::start_endless_read(pid, address).ok());
    Ok(())
}

/// Lets the warm runner's memory be freed when it has exited.
pub(crate) fn release_address_space() {
    ADDRESS_SPACE.take();
}

/// Maps every page of this process, writably where it may be written. A fork undoes the latter.
pub(crate) fn populate_own_memory() -> io::Result<()> {
    sys::keep_heap(2 * SPARE_HEAP as i32);
    drop(std::hint::black_box(Vec::<u8>::with_capacity(SPARE_HEAP)));
    Ok(mlockall(MlockAllFlags::CURRENT)?)
}

/// Asking costs the kernel far less than touching does.
fn find_pages(
    page_map: &File,
    addresses: Range<usize>,
    is_it: impl Fn(u64) -> bool,
) -> io::Result<Vec<usize>> {
    let mut entries = vec![[0; 8]; addresses.len() / PAGE];
    page_map.read_exact_at(entries.as_flattened_mut(), (addresses.start / PAGE * 8) as u64)?;
    let pages = addresses.step_by(PAGE).zip(entries);
    Ok(pages.filter(|(_, entry)| is_it(u64::from_ne_bytes(*entry))).map(|it| it.0).collect())
}

/// It looks first after `interval`, and then ever less often, since looking delays the process.
pub(crate) fn wait_until_asleep(pid: Pid, mut interval: Duration) -> io::Result<()> {
    loop {
        thread::sleep(interval);
        interval = (2 * interval).min(Duration::from_millis(50));
        let mut asleep = true;
        for task in fs::read_dir(format!("/proc/{pid}/task"))? {
            let stat = fs::read_to_string(task?.path().join("stat")).unwrap_or_default();
            match stat.rsplit_once(") ").and_then(|(_, fields)| fields.chars().next()) {
                Some('Z') => return Err(io::Error::other("it exited")),
                state => asleep &= state == Some('S'),
            }
        }
        if asleep {
            return Ok(());
        }
    }
}

/// Reads a line such as `400000-41f000 r--p 00000000 fe:00 1234 /usr/bin/python3.11`.
fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let access = fields.next()?.strip_prefix('r')?;
    Some(Mapping {
        start: usize::from_str_radix(start, 16).ok()?,
        end: usize::from_str_radix(end, 16).ok()?,
        writable: access.starts_with('w'),
        is_file: fields.nth(2)? != "0",
    })
}
