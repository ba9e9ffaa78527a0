//! Streams a frozen sandbox's files to the host, in the form that [`super::restore`] reads.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use oncevm_protocol::saved_files::Record;
use oncevm_protocol::{Channel, MAX_CHUNK, Reply};
use rustix::fs::{FileType, SeekFrom, lgetxattr, llistxattr, seek, syncfs};
use rustix::io::Errno;

use super::baseline::Baseline;
use super::node::open_file;
use crate::error::Context;
use crate::link::{Link, Stream};
use crate::system::UPPER;

/// The most that Linux allows for an attribute's value, and for a list of their names.
const MAX_ATTRIBUTE: usize = 64 << 10;
const CONTENT_CHUNK: u64 = 64 << 10;

pub(crate) struct Saver {
    pub(crate) stream: Stream,
    /// Frames that have not been sent.
    queued: Vec<u8>,
    /// Relative to the upper layer. The last comes next.
    left: Vec<PathBuf>,
    /// The file that is being sent, and its ranges of data. The last comes next.
    content: Option<(File, Vec<Range<u64>>)>,
    /// By inode, the first path of what has several.
    linked: HashMap<u64, PathBuf>,
    has_ended: bool,
}

impl Saver {
    pub(super) fn new(stream: Stream, baseline: &Baseline, is_on_disk: bool) -> io::Result<Self> {
        let (mut queued, mut left) = (Vec::new(), Vec::new());
        if is_on_disk {
            syncfs(File::open(UPPER)?).context("flush the scratch disk")?;
        } else {
            left.push(PathBuf::new());
        }
        for (path, record) in baseline.saved() {
            push(&mut queued, &Record::Baseline(path.as_os_str().as_bytes(), record));
        }
        Ok(Self { stream, queued, left, content: None, linked: HashMap::new(), has_ended: false })
    }

    /// Sends as much as it has credit for. Returns whether it has sent its last reply.
    pub(crate) fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) -> bool {
        while self.stream.has_credit() {
            while self.queued.len() < MAX_CHUNK && !self.has_ended {
                if let Err(error) = self.queue_more(buffer) {
                    link.fail(self.stream.tag, &error);
                    return true;
                }
            }
            let count = self.queued.len().min(MAX_CHUNK);
            self.stream.send(link, Reply::Data(Channel::Bytes, &self.queued[..count]));
            self.queued.drain(..count);
            if self.queued.is_empty() && self.has_ended {
                self.stream.send(link, Reply::Done);
                return true;
            }
        }
        false
    }

    fn queue_more(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        if let Some((file, ranges)) = &mut self.content
            && let Some(range) = ranges.last_mut()
        {
            let bytes = &mut buffer[..(range.end - range.start).min(CONTENT_CHUNK) as usize];
            file.read_exact_at(bytes, range.start)?;
            push(&mut self.queued, &Record::Content(range.start, bytes));
            range.start += bytes.len() as u64;
            ranges.pop_if(|range| range.is_empty());
        } else if let Some(path) = self.left.pop() {
            self.queue_node(&path).context(format_args!("save /{}", path.display()))?;
        } else {
            push(&mut self.queued, &Record::End);
            self.has_ended = true;
        }
        Ok(())
    }

    fn queue_node(&mut self, name: &Path) -> io::Result<()> {
        let (path, stored) = (name.as_os_str().as_bytes(), Path::new(UPPER).join(name));
        let metadata = stored.symlink_metadata()?;
        let kind = FileType::from_raw_mode(metadata.mode());
        if kind == FileType::Socket {
            return Ok(());
        } else if !kind.is_dir() && metadata.nlink() > 1 {
            let first = self.linked.entry(metadata.ino()).or_insert_with(|| name.into());
            if first != name {
                push(&mut self.queued, &Record::HardLink(path, first.as_os_str().as_bytes()));
                return Ok(());
            }
        }
        let target = kind.is_symlink().then(|| fs::read_link(&stored)).transpose()?;
        let node = Record::Node {
            path,
            mode: metadata.mode(),
            owner: [metadata.uid(), metadata.gid()],
            modified: (metadata.mtime(), metadata.mtime_nsec() as u32),
            size: if kind.is_file() { metadata.len() } else { metadata.rdev() },
            target: target.as_ref().map_or(&[], |it| it.as_os_str().as_bytes()),
        };
        push(&mut self.queued, &node);
        self.queue_attributes(&stored)?;
        if kind.is_dir() {
            for entry in fs::read_dir(&stored)? {
                self.left.push(name.join(entry?.file_name()));
            }
        } else if kind.is_file() && metadata.len() > 0 {
            let file = open_file(&stored)?;
            let is_sparse = metadata.blocks() * 512 < metadata.len();
            let whole = Vec::from_iter(Some(0..metadata.len()));
            let ranges = if is_sparse { data_ranges_reversed(&file)? } else { whole };
            self.content = Some((file, ranges));
        }
        Ok(())
    }

    fn queue_attributes(&mut self, path: &Path) -> io::Result<()> {
        let names = read_sized(|names| llistxattr(path, names))?;
        for name in names.split(|byte| *byte == 0).filter(|name| is_kept(name)) {
            let value = read_sized(|value| lgetxattr(path, name, value))?;
            push(&mut self.queued, &Record::Attribute(name, &value));
        }
        Ok(())
    }
}

/// The kernel allocates, and may clear, as much as it is offered. So a small buffer comes first.
fn read_sized(read: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> io::Result<Vec<u8>> {
    let attempt = |size| {
        let mut bytes = vec![0; size];
        read(&mut bytes).map(|length| bytes[..length].to_vec())
    };
    match attempt(256) {
        Err(Errno::RANGE) => Ok(attempt(MAX_ATTRIBUTE)?),
        bytes => Ok(bytes?),
    }
}

/// The overlay's other attributes only keep inode numbers the same, which a boot need not.
fn is_kept(name: &[u8]) -> bool {
    let of_overlay = name.strip_prefix(b"trusted.overlay.");
    !name.is_empty() && !matches!(of_overlay, Some(b"origin" | b"impure" | b"uuid"))
}

fn data_ranges_reversed(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::<Range<u64>>::new();
    loop {
        match seek(file, SeekFrom::Data(ranges.last().map_or(0, |last| last.end))) {
            Ok(start) => ranges.push(start..seek(file, SeekFrom::Hole(start))?),
            Err(Errno::NXIO) => return Ok(ranges.into_iter().rev().collect()),
            Err(error) => return Err(error.into()),
        }
    }
}

fn push(queued: &mut Vec<u8>, record: &Record) {
    oncevm_protocol::encode(record, queued).expect("a record is bounded");
}
