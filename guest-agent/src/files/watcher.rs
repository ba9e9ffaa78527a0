//! Collects the changes in a directory, with inotify, until the host asks for them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use oncevm_protocol::query::FileEvent;
use oncevm_protocol::query::FileEventKind::{self, Attributes, Created, Removed, Renamed, Written};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::access;
use super::staging::TEMPORARY;
use crate::accounts::Account;
use crate::error::Context;
use crate::events::{EventSet, Watched};
use crate::link::Stream;

const MAX_EVENTS: usize = 16_384;
const MASK: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::ONLYDIR);

pub(super) struct Watcher {
    inotify: Watched,
    root: PathBuf,
    is_recursive: bool,
    account: Option<Rc<Account>>,
    /// By watch descriptor, relative to the root.
    directories: BTreeMap<i32, PathBuf>,
    events: Vec<FileEvent>,
    /// Why some are missing.
    failure: Option<io::Error>,
    /// The requests for events.
    pub(super) waiting: Vec<Stream>,
}

/// An event as the kernel gave it.
struct Raw {
    directory: i32,
    name: PathBuf,
    flags: ReadFlags,
    cookie: u32,
}

impl Raw {
    fn is_of_upload(&self) -> bool {
        self.name.as_os_str().as_bytes().starts_with(TEMPORARY.as_bytes())
    }
}

impl Watcher {
    pub(super) fn new(
        root: &Path,
        is_recursive: bool,
        account: Option<Rc<Account>>,
    ) -> io::Result<Self> {
        access::as_account(account.as_ref())?;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        let (directories, events, failure, waiting) = Default::default();
        let mut watcher = Self {
            inotify: Watched::input(inotify.context("start another watcher")?)?,
            root: root.into(),
            is_recursive,
            account,
            directories,
            events,
            failure,
            waiting,
        };
        watcher.add(PathBuf::new(), false).context(format_args!("watch {}", root.display()))?;
        Ok(watcher)
    }

    /// A new directory may have been filled before it is watched, so `is_new` reports its content.
    fn add(&mut self, first: PathBuf, is_new: bool) -> io::Result<()> {
        let mut left = vec![first];
        while let Some(directory) = left.pop() {
            let path = self.root.join(&directory);
            let id = match inotify::add_watch(&self.inotify.file, &path, MASK) {
                Err(rustix::io::Errno::NOSPC) => return Err(too_many("directories to watch")),
                Err(_) if !self.directories.is_empty() => continue,
                id => id?,
            };
            let entries = self.is_recursive.then(|| fs::read_dir(path).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let (name, kind) = (entry.file_name(), entry.file_type().ok());
                if is_new && !name.as_bytes().starts_with(TEMPORARY.as_bytes()) {
                    self.push(&directory.join(&name), Created);
                    if entry.metadata().is_ok_and(|it| it.is_file() && it.len() > 0) {
                        self.push(&directory.join(&name), Written);
                    }
                }
                left.extend(kind.filter(|it| it.is_dir()).map(|_| directory.join(name)));
            }
            self.directories.insert(id, directory);
        }
        Ok(())
    }

    fn push(&mut self, path: &Path, kind: FileEventKind) {
        if self.events.len() < MAX_EVENTS {
            self.events.push(FileEvent { path: path.as_os_str().as_bytes().into(), kind });
        } else {
            self.failure = Some(too_many("changes that nobody has read"));
        }
    }

    pub(super) fn has_news(&self) -> bool {
        !self.events.is_empty() || self.failure.is_some()
    }

    /// A failure comes after the events that were kept, and only once.
    pub(super) fn take(&mut self) -> io::Result<Vec<FileEvent>> {
        match self.failure.take_if(|_| self.events.is_empty()) {
            Some(failure) => Err(failure),
            None => Ok(mem::take(&mut self.events)),
        }
    }

    /// With `is_asked`, it looks even if the event loop has not seen any yet.
    pub(super) fn collect(&mut self, is_asked: bool) {
        if (is_asked || self.inotify.is_readable())
            && let Err(error) = self.read()
        {
            self.failure = Some(error);
        }
    }

    fn read(&mut self) -> io::Result<()> {
        let (mut buffer, mut all) = ([MaybeUninit::uninit(); 4096], Vec::new());
        let mut reader = inotify::Reader::new(&self.inotify.file, &mut buffer);
        // A busy writer must not keep the agent here. Its next event wakes the loop again.
        while all.len() <= MAX_EVENTS || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            let name = OsStr::from_bytes(event.file_name().map_or(&[], |it| it.to_bytes())).into();
            let (directory, flags, cookie) = (event.wd(), event.events(), event.cookie());
            all.push(Raw { directory, name, flags, cookie });
        }
        self.inotify.wait_for(EventSet::IN)?;
        access::as_account(self.account.as_ref())?;
        (0..all.len()).try_for_each(|index| self.translate(&all, index))
    }

    /// An upload is renamed into place, and is reported as if it had been written there.
    fn translate(&mut self, all: &[Raw], index: usize) -> io::Result<()> {
        let event @ Raw { flags, cookie, .. } = &all[index];
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(too_many("changes at once"));
        } else if flags.contains(ReadFlags::IGNORED) {
            self.directories.remove(&event.directory);
        }
        let is_shown = !event.name.as_os_str().is_empty() && !event.is_of_upload();
        let Some(directory) = self.directories.get(&event.directory).filter(|_| is_shown) else {
            return Ok(());
        };
        let path = directory.join(&event.name);
        // A rename's two events are adjacent, and so are the two renames of an exchange.
        let near = &all[index.saturating_sub(3)..all.len().min(index + 4)];
        let is_upload = near.iter().any(|it| it.cookie == *cookie && it.is_of_upload());
        let is_exchange = near.iter().any(|it| {
            (it.directory, &it.name) == (event.directory, &event.name)
                && it.flags.contains(ReadFlags::MOVED_FROM)
        });
        let kinds: &[_] = match *flags - ReadFlags::ISDIR {
            ReadFlags::MOVED_TO if is_upload && is_exchange => &[Written],
            ReadFlags::MOVED_TO if is_upload => &[Created, Attributes, Written],
            ReadFlags::MOVED_TO | ReadFlags::CREATE => &[Created],
            ReadFlags::MOVED_FROM if is_upload => &[],
            ReadFlags::MOVED_FROM => &[Renamed],
            ReadFlags::DELETE => &[Removed],
            ReadFlags::MODIFY => &[Written],
            _ => &[Attributes],
        };
        for kind in kinds {
            self.push(&path, *kind);
        }
        match kinds.first().filter(|_| self.is_recursive && flags.contains(ReadFlags::ISDIR)) {
            Some(Created) => self.add(path, flags.contains(ReadFlags::CREATE))?,
            Some(Renamed) => {
                for (id, _) in self.directories.extract_if(.., |_, it| it.starts_with(&path)) {
                    let _ = inotify::remove_watch(&self.inotify.file, id);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn too_many(what: &str) -> io::Error {
    io::Error::new(ErrorKind::QuotaExceeded, format!("there are too many {what}"))
}
