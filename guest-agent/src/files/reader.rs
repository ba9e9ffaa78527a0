//! Turns a file, a directory, a tree or a diff into the bytes that the host reads.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::iter;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use oncevm_protocol::{Change, Channel, Entry, Kind, MAX_CHUNK, Reply, Source, paths};

use super::access;
use super::baseline::{Baseline, Difference, Walk};
use super::node::{Node, open_file, require_regular};
use crate::accounts::Account;
use crate::error::Context;
use crate::link::{Link, Stream};

const MIN_LARGE: u64 = MAX_CHUNK as u64;
const UNTIL_END: u64 = u64::MAX;

pub(super) struct Reader {
    entries: Entries,
    rights: Rights,
    /// For a layer: the name under which each file that has several was sent.
    first_names: Option<BTreeMap<[u64; 2], PathBuf>>,
    /// What comes before the next entry.
    rest: Box<dyn Read>,
    /// A large file that follows `rest`, and how much of it is left.
    large: Option<(File, u64)>,
    /// How much more content may be sent.
    room: u64,
    /// How much of that a diff keeps for the workspace, once that is known.
    reserved: Option<u64>,
    is_complete: Rc<Cell<bool>>,
    /// For a final diff: the files that killed processes were writing.
    pub(super) unfinished: Vec<PathBuf>,
}

enum Rights {
    Root,
    /// `None` is the VM's user.
    Of(Option<Rc<Account>>),
}

impl Rights {
    /// Unless a user is named, all of the workspace can be read, whoever has written it. A link must
    /// not extend that to other files. It also assumes the rights that it returns.
    fn for_path(path: &Path, account: Option<Rc<Account>>) -> io::Result<Self> {
        if account.is_none() {
            access::as_root()?;
            if path.canonicalize().is_ok_and(|real| real.starts_with(paths::WORKSPACE)) {
                return Ok(Self::Root);
            }
        }
        let rights = Self::Of(account);
        rights.assume().map(|()| rights)
    }

    fn assume(&self) -> io::Result<()> {
        match self {
            Self::Root => access::as_root(),
            Self::Of(account) => access::as_account(account.as_ref()),
        }
    }
}

enum Entries {
    /// The last comes next.
    Paths {
        left: Vec<PathBuf>,
        is_tree: bool,
    },
    Differences(Walk),
}

impl Reader {
    pub(super) fn open(source: &Source, account: Option<Rc<Account>>) -> io::Result<Self> {
        let mut rights = Rights::Root;
        let (mut rest, mut large): (Box<dyn Read>, _) = (Box::new(io::empty()), None);
        let (entries, room) = match *source {
            Source::File(path) => {
                let path = Path::new(OsStr::from_bytes(path));
                rights = Rights::Of(account.clone());
                // Most files need no more, and finding out takes several system calls.
                let file = match rights.assume().and_then(|()| open_regular(path)) {
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                        Rights::for_path(path, account).and_then(|_| open_regular(path))
                    }
                    file => file,
                };
                match file.context(format_args!("read {}", path.display()))? {
                    // It is read to its end, wherever that is by then.
                    (file, MIN_LARGE..) => large = Some((file, UNTIL_END)),
                    (file, _) => rest = Box::new(file),
                }
                (Entries::Paths { left: Vec::new(), is_tree: false }, 0)
            }
            Source::Directory(path) | Source::Tree(path) => {
                let is_tree = matches!(source, Source::Tree(_));
                let path = Path::new(OsStr::from_bytes(path));
                rights = Rights::for_path(path, account)?;
                let left = children_reversed(path)?;
                (Entries::Paths { left, is_tree }, if is_tree { u64::MAX } else { 0 })
            }
            Source::Diff(room) | Source::FinalDiff(room, _) => {
                (Entries::Differences(Walk::below("/".as_ref())), room)
            }
            Source::Layer(room) => (Entries::Differences(Walk::for_layer()), room),
        };
        let first_names = matches!(source, Source::Layer(_)).then(BTreeMap::new);
        let (is_complete, unfinished) = (Rc::new(Cell::new(true)), Vec::new());
        Ok(Self {
            entries,
            rights,
            first_names,
            rest,
            large,
            room,
            reserved: None,
            is_complete,
            unfinished,
        })
    }

    pub(super) fn of_answer(answer: Box<dyn Read>, account: Option<Rc<Account>>) -> Self {
        Self {
            entries: Entries::Paths { left: Vec::new(), is_tree: false },
            rights: Rights::Of(account),
            first_names: None,
            rest: answer,
            large: None,
            room: 0,
            reserved: None,
            is_complete: Rc::new(Cell::new(true)),
            unfinished: Vec::new(),
        }
    }

    fn is_diff(&self) -> bool {
        matches!(self.entries, Entries::Differences(_))
    }

    /// Whether nothing has had to be left out.
    pub(super) fn is_complete(&self) -> bool {
        self.is_complete.get()
    }

    pub(super) fn may_send(&self, stream: &Stream) -> bool {
        if self.large.is_some() { stream.can_splice() } else { stream.has_credit() }
    }

    /// Sends the next part. Returns whether there is more.
    pub(super) fn send(
        &mut self,
        baseline: &Baseline,
        stream: &mut Stream,
        link: &mut Link,
        buffer: &mut [u8],
    ) -> io::Result<bool> {
        let count = self.fill(baseline, buffer)?;
        if count > 0 {
            stream.send(link, Reply::Data(Channel::Bytes, &buffer[..count]));
        } else if let Some((file, left)) = self.large.take_if(|_| stream.can_splice()) {
            let spliced = stream.splice(link, &file, left).map(|count| count as u64);
            match (spliced, left) {
                (Ok(1..), UNTIL_END) => self.large = Some((file, left)),
                (Ok(count @ 1..), _) => {
                    self.large = Some((file, left - count)).filter(|it| it.1 > 0)
                }
                // Reading shows whether it has ended, has failed, or only cannot be spliced.
                (_, UNTIL_END) => self.rest = Box::new(file),
                _ => self.rest = Box::new(self.exactly(file, left)),
            }
            return Ok(true);
        }
        Ok(count == buffer.len() || self.large.is_some())
    }

    fn exactly(&self, file: File, size: u64) -> impl Read + use<> {
        file.chain(Padding(self.is_complete.clone())).take(size)
    }

    /// It leaves room in `buffer` only at the end, or before a large file.
    fn fill(&mut self, baseline: &Baseline, buffer: &mut [u8]) -> io::Result<usize> {
        self.rights.assume()?;
        let mut filled = 0;
        while filled < buffer.len() {
            match self.rest.read(&mut buffer[filled..])? {
                0 if self.large.is_some() => break,
                0 => match self.next_entry(baseline) {
                    Some(Ok(next)) => self.rest = next,
                    Some(Err(_)) => self.is_complete.set(false),
                    None => break,
                },
                count => filled += count,
            }
        }
        Ok(filled)
    }

    fn next_entry(&mut self, baseline: &Baseline) -> Option<io::Result<Box<dyn Read>>> {
        let found = match &mut self.entries {
            Entries::Differences(walk) => walk.next(baseline)?.and_then(|difference| {
                let Difference { path, before, now } = difference;
                match (before, now) {
                    (None, Some(node)) => Ok((path, node, Some(Change::Added))),
                    (Some(_), Some(node)) => Ok((path, node, Some(Change::Modified))),
                    (Some(node), None) => Ok((path, node, Some(Change::Deleted))),
                    (None, None) => Err(ErrorKind::NotFound.into()),
                }
            }),
            Entries::Paths { left, is_tree } => {
                let path = left.pop()?;
                path.symlink_metadata().and_then(|metadata| {
                    if *is_tree && metadata.is_dir() {
                        left.extend(children_reversed(&path)?);
                    }
                    Ok((path, Node::of(&metadata), None))
                })
            }
        };
        Some(found.and_then(|(path, node, change)| self.encode(&path, node, change, baseline)))
    }

    fn encode(
        &mut self,
        path: &Path,
        node: Node,
        change: Option<Change>,
        baseline: &Baseline,
    ) -> io::Result<Box<dyn Read>> {
        let Node { kind, mode, size, owner, shared_inode } = node;
        let exists = change != Some(Change::Deleted);
        let mut target =
            (exists && kind == Kind::Symlink).then(|| fs::read_link(path)).transpose()?;
        if let (Some(names), Some(inode), true) = (&mut self.first_names, shared_inode, exists) {
            let first = names.entry(inode).or_insert_with(|| path.into());
            target = (first != path).then(|| first.clone());
        }
        let has_content = exists
            && kind == Kind::File
            && target.is_none()
            && size <= self.room_for(path, size, baseline);
        let file = (has_content && size > 0).then(|| open_file(path)).transpose()?;
        let is_unfinished = self.unfinished.iter().any(|it| it == path);
        let (path, mode) = (path.as_os_str().as_bytes(), Some(mode));
        let target = target.as_ref().map_or(&[][..], |target| target.as_os_str().as_bytes());
        let mut frame = Vec::new();
        let entry =
            Entry { path, kind, mode, owner, target, size, has_content, change, is_unfinished };
        oncevm_protocol::encode(&entry, &mut frame).map_err(io::Error::other)?;
        let frame = io::Cursor::new(frame);
        let Some(file) = file else { return Ok(Box::new(frame)) };
        self.room -= size;
        if size >= MIN_LARGE {
            self.large = Some((file, size));
            return Ok(Box::new(frame));
        }
        Ok(Box::new(frame.chain(self.exactly(file, size))))
    }

    /// What comes before the workspace in a diff must not take the room that it needs.
    fn room_for(&mut self, path: &Path, size: u64, baseline: &Baseline) -> u64 {
        if !self.is_diff() || path >= Path::new(paths::WORKSPACE) || size == 0 {
            return self.room;
        }
        let reserved = *self.reserved.get_or_insert_with(|| {
            let mut walk = Walk::below(paths::WORKSPACE.as_ref());
            let sizes =
                iter::from_fn(|| walk.next(baseline)).flatten().flat_map(|it| Some(it.now?.size));
            sizes.fold(0, |sum, size| if size <= self.room - sum { sum + size } else { sum })
        });
        self.room.saturating_sub(reserved)
    }
}

/// A process that still runs may shorten a file, and the host counts on its size.
struct Padding(Rc<Cell<bool>>);

impl Read for Padding {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.set(false);
        io::repeat(0).read(into)
    }
}

pub(super) fn children_reversed(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let list =
        || fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>();
    let mut paths: Vec<PathBuf> = list().context(format_args!("list {}", directory.display()))?;
    paths.sort_unstable_by(|first, second| second.cmp(first));
    Ok(paths)
}

/// Also returns its size.
fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    // Before it is opened too, since opening a FIFO or a device has effects.
    require_regular(&path.metadata()?)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    require_regular(&metadata).map(|()| (file, metadata.len()))
}
