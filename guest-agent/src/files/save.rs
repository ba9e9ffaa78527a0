//! Streams a frozen sandbox's files to the host, in the form that [`super::restore`] reads.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use oncevm_protocol::saved_files::{MAX_RECORD, Record, encode_content_header};
use oncevm_protocol::{Channel, MAX_CHUNK, Reply};
use rustix::fs::{FileType, SeekFrom, lgetxattr, llistxattr, seek, syncfs};
use rustix::io::Errno;

use super::baseline::Baseline;
use super::node::open_file;
use crate::error::Context;
use crate::link::{Link, Stream};
use crate::sys;
use crate::system::UPPER;

/// The most that Linux allows for an attribute's value, and for a list of their names.
const MAX_ATTRIBUTE: usize = 64 << 10;
/// With its header it fits a record, and one splice.
const MAX_CONTENT: u64 = (MAX_RECORD - sys::PAGE) as u64;

/// Directories of the upper layer, as the snapshot has them. Most never change, which takes one
/// system call to see, where reading one takes six.
pub(super) type Directories = HashMap<PathBuf, Directory>;

pub(super) struct Directory {
    file: Rc<File>,
    version: Version,
    records: Vec<u8>,
    entries: Vec<PathBuf>,
}

/// An inode and its `ctime`, which moves with every change to it, its attributes or its entries.
type Version = (u64, i64, i64);

pub(crate) struct Saver {
    pub(crate) stream: Stream,
    /// Frames that have not been sent.
    queued: Vec<u8>,
    /// How many bytes of `content` belong to the last of those.
    unspliced: u64,
    directories: Rc<Directories>,
    /// Relative to the upper layer, each with whether its parent is unchanged. The last comes next.
    left: Vec<(PathBuf, bool)>,
    /// The file that is being sent, and its ranges of data. The last comes next.
    content: Option<(File, Vec<Range<u64>>)>,
    /// By inode, the first path of what has several.
    linked: HashMap<u64, PathBuf>,
    has_ended: bool,
}

/// No later change may get the `ctime` that one of the baseline's open directories has.
pub(super) fn read_directories(baseline: &Baseline) -> io::Result<Directories> {
    let read = |(name, file): (&Path, Rc<File>)| {
        let (metadata, mut records) = (file.metadata()?, Vec::new());
        push_node(&mut records, name, &metadata)?;
        let (version, entries) = (version(&metadata), entries(name)?);
        Ok((name.into(), Directory { file, version, records, entries }))
    };
    baseline.open_directories().map(read).collect()
}

impl Saver {
    pub(super) fn new(
        stream: Stream,
        baseline: &Baseline,
        directories: Rc<Directories>,
        is_on_disk: bool,
    ) -> io::Result<Self> {
        let (mut queued, mut left) = (Vec::new(), Vec::new());
        if is_on_disk {
            syncfs(File::open(UPPER)?).context("flush the scratch disk")?;
        } else {
            left.push((PathBuf::new(), true));
        }
        for (path, record) in baseline.saved() {
            push(&mut queued, &Record::Baseline(path.as_os_str().as_bytes(), record));
        }
        let (content, linked) = (None, HashMap::new());
        Ok(Self {
            stream,
            queued,
            unspliced: 0,
            directories,
            left,
            content,
            linked,
            has_ended: false,
        })
    }

    /// Sends as much as it has credit for. Returns whether it has sent its last reply.
    pub(crate) fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) -> bool {
        self.send(link, buffer)
            .inspect_err(|error| link.fail(self.stream.tag, error))
            .unwrap_or(true)
    }

    fn send(&mut self, link: &mut Link, buffer: &mut [u8]) -> io::Result<bool> {
        while self.stream.has_credit() {
            while self.queued.len() < MAX_CHUNK && self.unspliced == 0 && !self.has_ended {
                self.queue_more(buffer)?;
            }
            if let (Some((file, _)), []) = (&self.content, &*self.queued) {
                if !self.stream.can_splice() {
                    break;
                }
                match self.stream.splice(link, file, self.unspliced)? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    count => self.unspliced -= count as u64,
                }
                continue;
            }
            let count = self.queued.len().min(MAX_CHUNK);
            self.stream.send(link, Reply::Data(Channel::Bytes, &self.queued[..count]));
            self.queued.drain(..count);
            if self.queued.is_empty() && self.has_ended {
                self.stream.send(link, Reply::Done);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn queue_more(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        if let Some((file, ranges)) = &mut self.content
            && let Some(range) = ranges.last_mut()
        {
            let count = (range.end - range.start).min(MAX_CONTENT);
            if let Some(bytes) = buffer.get_mut(..count as usize) {
                file.read_exact_at(bytes, range.start)?;
                push(&mut self.queued, &Record::Content(range.start, bytes));
            } else {
                seek(&file, SeekFrom::Start(range.start))?;
                let header = encode_content_header(range.start, count as u32, &mut self.queued);
                header.expect("a record is bounded");
                self.unspliced = count;
            }
            range.start += count;
            ranges.pop_if(|range| range.is_empty());
        } else if let Some((path, is_same_inode)) = self.left.pop() {
            self.queue_node(&path, is_same_inode)
                .context(format_args!("save /{}", path.display()))?;
        } else {
            push(&mut self.queued, &Record::End);
            self.has_ended = true;
        }
        Ok(())
    }

    fn queue_node(&mut self, name: &Path, is_same_inode: bool) -> io::Result<()> {
        let (stored, known) = (Path::new(UPPER).join(name), self.directories.get(name));
        let open = known.filter(|_| is_same_inode);
        let metadata = open.map_or_else(|| stored.symlink_metadata(), |it| it.file.metadata())?;
        if let Some(known) = known.filter(|it| it.version == version(&metadata)) {
            self.queued.extend(&known.records);
            self.left.extend(known.entries.iter().map(|path| (path.clone(), true)));
            return Ok(());
        }
        let kind = FileType::from_raw_mode(metadata.mode());
        if kind == FileType::Socket {
            return Ok(());
        } else if !kind.is_dir() && metadata.nlink() > 1 {
            let first = self.linked.entry(metadata.ino()).or_insert_with(|| name.into());
            if first != name {
                let [path, first] = [name, first].map(|it| it.as_os_str().as_bytes());
                push(&mut self.queued, &Record::HardLink(path, first));
                return Ok(());
            }
        }
        push_node(&mut self.queued, name, &metadata)?;
        if kind.is_dir() {
            self.left.extend(entries(name)?.into_iter().map(|path| (path, false)));
        } else if kind.is_file() && metadata.len() > 0 {
            let file = open_file(&stored)?;
            let is_sparse = metadata.blocks() * 512 < metadata.len();
            let whole = Vec::from_iter(Some(0..metadata.len()));
            let ranges = if is_sparse { data_ranges_reversed(&file)? } else { whole };
            self.content = Some((file, ranges));
        }
        Ok(())
    }
}

fn version(metadata: &Metadata) -> Version {
    (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
}

fn entries(name: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(Path::new(UPPER).join(name))?;
    entries.map(|entry| Ok(name.join(entry?.file_name()))).collect()
}

/// Appends a node and its attributes.
fn push_node(queued: &mut Vec<u8>, name: &Path, metadata: &Metadata) -> io::Result<()> {
    let stored = &Path::new(UPPER).join(name);
    let target = metadata.is_symlink().then(|| fs::read_link(stored)).transpose()?;
    let node = Record::Node {
        path: name.as_os_str().as_bytes(),
        mode: metadata.mode(),
        owner: [metadata.uid(), metadata.gid()],
        modified: (metadata.mtime(), metadata.mtime_nsec() as u32),
        size: if metadata.is_file() { metadata.len() } else { metadata.rdev() },
        target: target.as_ref().map_or(&[], |it| it.as_os_str().as_bytes()),
    };
    push(queued, &node);
    let names = read_sized(|names| llistxattr(stored, names))?;
    for name in names.split(|byte| *byte == 0).filter(|name| is_kept(name)) {
        let value = read_sized(|value| lgetxattr(stored, name, value))?;
        push(queued, &Record::Attribute(name, &value));
    }
    Ok(())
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
