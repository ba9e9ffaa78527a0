//! Answers the host's questions about files, accounts and the machine.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::{self, Cursor, Read};
use std::iter;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use oncevm_protocol::query::{Details, Usage};
use rustix::fs::{lgetxattr, llistxattr, llistxattr_query, statvfs};
use serde::Serialize;

use super::reader::children_reversed;
use crate::accounts::Names;
use crate::error::Context;

/// The most that Linux allows for an attribute's value, and for a list of their names.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// Encodes each item only when it is read, so that a long list does not hold the agent up.
struct Frames<I>(I, Cursor<Vec<u8>>);

pub(super) fn frames(items: impl IntoIterator<Item: Serialize> + 'static) -> Box<dyn Read> {
    Box::new(Frames(items.into_iter(), Cursor::default()))
}

impl<I: Iterator<Item: Serialize>> Read for Frames<I> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Self(items, frame) = self;
        if frame.position() == frame.get_ref().len() as u64
            && let Some(item) = items.next()
        {
            *frame = Cursor::default();
            oncevm_protocol::encode(&item, frame.get_mut()).map_err(io::Error::other)?;
        }
        frame.read(into)
    }
}

/// What disappears meanwhile is left out, and so is the content of a directory that cannot be read.
pub(super) fn details(root: &Path, depth: u32) -> io::Result<Box<dyn Read>> {
    let mut describer = Describer { root: root.into(), names: Names::read(), buffer: Vec::new() };
    if depth == 0 {
        let metadata = root.symlink_metadata().context(format_args!("find {}", root.display()))?;
        return Ok(frames([describer.describe(root, &metadata)]));
    }
    let mut left = Vec::from_iter(children_reversed(root)?.into_iter().zip(iter::repeat(1)));
    Ok(frames(iter::from_fn(move || {
        loop {
            let (path, level) = left.pop()?;
            let Ok(metadata) = path.symlink_metadata() else { continue };
            if metadata.is_dir() && level < depth {
                let children = children_reversed(&path).unwrap_or_default();
                left.extend(children.into_iter().zip(iter::repeat(level + 1)));
            }
            return Some(describer.describe(&path, &metadata));
        }
    })))
}

struct Describer {
    root: PathBuf,
    names: Names,
    buffer: Vec<u8>,
}

impl Describer {
    fn describe(&mut self, path: &Path, metadata: &Metadata) -> Details {
        let link = metadata.is_symlink().then_some(path);
        let target = link.and_then(|it| it.canonicalize().or_else(|_| fs::read_link(it)).ok());
        let modified = metadata.modified().ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        Details {
            path: path.strip_prefix(&self.root).unwrap_or(path).as_os_str().as_bytes().into(),
            mode: metadata.mode(),
            size: metadata.len(),
            owner: self.names.of([metadata.uid(), metadata.gid()]),
            modified: modified.and_then(|it| it.as_nanos().try_into().ok()).unwrap_or(0),
            target: target.unwrap_or_default().into_os_string().into_vec(),
            target_mode: link.and_then(|it| it.metadata().ok()).map(|it| it.mode()),
            attributes: self.attributes(path),
        }
    }

    /// Those that are text, as far as they fit in a frame.
    fn attributes(&mut self, path: &Path) -> Vec<(String, String)> {
        // Most files have none, and the kernel would allocate a buffer as large as ours.
        if !llistxattr_query(path).is_ok_and(|length| length > 0) {
            return Vec::new();
        }
        self.buffer.resize(MAX_ATTRIBUTE_BYTES, 0);
        let length = llistxattr(path, &mut self.buffer[..]).unwrap_or(0);
        let (names, mut room) = (self.buffer[..length].to_vec(), MAX_ATTRIBUTE_BYTES);
        let read = |name: &[u8]| {
            let key = str::from_utf8(name.strip_prefix(b"user.")?).ok()?;
            let length = lgetxattr(path, OsStr::from_bytes(name), &mut self.buffer[..room]).ok()?;
            room -= length;
            Some((key.into(), str::from_utf8(&self.buffer[..length]).ok()?.into()))
        };
        names.split(|byte| *byte == 0).filter_map(read).collect()
    }
}

pub(super) fn usage() -> io::Result<Usage> {
    let (meminfo, disk) = (fs::read_to_string("/proc/meminfo")?, statvfs("/")?);
    let bytes = |name: &str| {
        let kib = |line: &str| line.strip_prefix(name)?.strip_suffix("kB")?.trim().parse().ok();
        meminfo.lines().find_map(kib).unwrap_or(0_u64) << 10
    };
    let total = bytes("MemTotal:");
    Ok(Usage {
        memory: [total, total.saturating_sub(bytes("MemAvailable:")), bytes("Cached:")],
        disk: [disk.f_blocks, disk.f_blocks - disk.f_bfree].map(|blocks| blocks * disk.f_frsize),
    })
}
