//! What has changed in the file system since a moment in the past.
//!
//! The baseline is the image, with a record of where the files differed from it at that moment.
//! The overlay's upper layer says where to look. Files found there are compared by content, since
//! their times do not move when they are written through a mapping. A directory's `ctime` moves with
//! every change to its entries or its mode, so one that still has its old `ctime` is not listed again.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use oncevm_protocol::saved_files::BaselineNode;
use oncevm_protocol::{Entry, Kind, paths};
use rustix::fs::{FileType, fstat, lgetxattr, lstat};
use siphasher::sip::SipHasher13;

use super::node::{DEFAULT_MODE, Node, if_exists, open_file};
use crate::system::{LOWER, UPPER};

/// Other file systems are mounted here.
const NOT_COMPARED: [&str; 4] = ["/dev", "/proc", "/run/oncevm", paths::PACKAGES];
const MAX_OPEN_DIRECTORIES: usize = 32;

pub(super) struct Difference {
    pub(super) path: PathBuf,
    pub(super) before: Option<Node>,
    pub(super) now: Option<Node>,
}

pub(crate) struct Baseline {
    /// By directory and name: a node with the hash of its content, or `None` if it had been deleted.
    records: BTreeMap<PathBuf, BTreeMap<OsString, Option<(Node, u64)>>>,
    listings: BTreeMap<PathBuf, Listing>,
    /// The two paths of a job's source. The second, the reserved one, is never compared.
    source_paths: Option<[PathBuf; 2]>,
    /// Nor is its copy in a job's working directory.
    pub(super) source_copy: Option<PathBuf>,
}

/// A file that the agent has made directly in the workspace.
pub(super) struct NewFile {
    pub(super) path: PathBuf,
    node: Node,
    hasher: SipHasher13,
}

impl NewFile {
    pub(super) fn in_workspace(entry: &Entry) -> Option<Self> {
        let path = Path::new(OsStr::from_bytes(entry.path));
        let mode = entry.mode.unwrap_or(DEFAULT_MODE);
        // Only a layer compares owners, and the user of a VM that makes one is root.
        let node = Node { kind: Kind::File, mode, size: 0, owner: [0, 0], shared_inode: None };
        (path.parent() == Some(paths::WORKSPACE.as_ref())).then(|| Self {
            path: path.into(),
            node,
            hasher: SipHasher13::new(),
        })
    }

    pub(super) fn append(&mut self, bytes: &[u8]) {
        self.node.size += bytes.len() as u64;
        self.hasher.write(bytes);
    }
}

/// A directory of the upper layer, as the baseline found it.
#[derive(Clone)]
struct Listing {
    /// Its inode and `ctime`.
    version: (u64, Duration),
    /// A few are kept open, which halves the cost of checking them.
    file: Option<Rc<File>>,
    /// The state of its parent, and its own.
    states: [State; 2],
    names: BTreeSet<OsString>,
}

/// What a directory means for the paths in it. A link in its place must not be followed.
#[derive(Clone, Copy, PartialEq, Eq)]
struct State {
    is_in_image: bool,
    exists: bool,
    /// Whether the upper layer no longer says all that may differ.
    is_replaced: bool,
}

impl Baseline {
    pub(super) fn new(source_paths: Option<[PathBuf; 2]>) -> Self {
        Self {
            records: BTreeMap::new(),
            listings: BTreeMap::new(),
            source_paths,
            source_copy: None,
        }
    }

    pub(super) fn reserved_path(&self) -> Option<&Path> {
        self.source_paths.as_ref().map(|[_, reserved]| &**reserved)
    }

    /// No change from now on may get an earlier `ctime` than `now`.
    pub(super) fn rebase(&mut self, now: Duration) -> io::Result<()> {
        let mut walk = Walk { listings: Some(BTreeMap::new()), ..Walk::for_layer() };
        let mut records = Vec::new();
        while let Some(difference) = walk.next(self) {
            let Difference { path, now, .. } = difference?;
            let record = now.map(|node| hash(&path, node).map(|hash| (node, hash)));
            records.push((record.transpose()?, path));
        }
        for (record, path) in records {
            self.set_record(&path, record);
        }
        self.listings = walk.listings.unwrap_or_default();
        // One that changed in this tick of the clock could change again unnoticed.
        self.listings.retain(|_, listing| listing.version.1 < now);
        Ok(())
    }

    /// Rebases without a walk, given that `main.EXT` is gone and these files are the only other change.
    /// Returns false if a walk is needed after all.
    pub(super) fn add_to_workspace(&mut self, files: Vec<NewFile>, now: Duration) -> bool {
        let workspace = Path::new(paths::WORKSPACE);
        let Some(mut listing) = self.listings.remove(workspace) else { return false };
        let version = version_of(&in_layer(UPPER, workspace), Some(&listing));
        let Some(version) = version.filter(|it| it.1 < now) else { return false };
        if let Some(main) = self.source_paths.as_ref().and_then(|[main, _]| main.file_name()) {
            listing.names.remove(main);
        }
        for NewFile { path, node, hasher } in files {
            self.set_record(&path, Some((node, hasher.finish())));
            listing.names.extend(path.file_name().map(OsString::from));
        }
        self.listings.insert(workspace.into(), Listing { version, ..listing });
        true
    }

    /// Call it after the rebase that comes before the snapshot.
    pub(super) fn prepare_snapshot(&mut self) {
        for (path, listing) in self.listings.iter_mut().take(MAX_OPEN_DIRECTORIES) {
            listing.file = File::open(in_layer(UPPER, path)).ok().map(Rc::new);
        }
        // The empty `main.EXT` is no file of the user's.
        if let Some([main, _]) = self.source_paths.clone() {
            self.set_record(&main, None);
        }
    }

    /// The directories of the upper layer that it keeps open, by their paths in that layer.
    pub(super) fn open_directories(&self) -> impl Iterator<Item = (&Path, Rc<File>)> {
        let listings = self.listings.iter();
        listings.filter_map(|(path, it)| Some((path.strip_prefix("/").ok()?, it.file.clone()?)))
    }

    /// Its records, as saved files have them.
    pub(super) fn saved(&self) -> impl Iterator<Item = (PathBuf, Option<BaselineNode>)> {
        self.records.iter().flat_map(|(directory, records)| {
            records.iter().map(|(name, record)| {
                (directory.join(name), record.map(|(node, hash)| node.saved(hash)))
            })
        })
    }

    pub(super) fn restore(&mut self, path: &Path, saved: Option<BaselineNode>) {
        self.set_record(path, saved.map(|it| (Node::restored(it), it.hash)));
    }

    fn set_record(&mut self, path: &Path, record: Option<(Node, u64)>) {
        if let (Some(directory), Some(name)) = (path.parent(), path.file_name()) {
            self.records.entry(directory.into()).or_default().insert(name.into(), record);
        }
    }

    fn record(&self, path: &Path) -> Option<Option<(Node, u64)>> {
        self.records.get(path.parent()?)?.get(path.file_name()?).copied()
    }
}

/// Gives the differences in order, a directory before what it holds.
pub(super) struct Walk {
    /// The last comes next. Each has the state of its parent, and whether that still has its old entries.
    left: Vec<(PathBuf, State, bool)>,
    /// Kept only for a new baseline.
    listings: Option<BTreeMap<PathBuf, Listing>>,
    compares_owners: bool,
}

impl Walk {
    /// `directory` is the root, or directly in it.
    pub(super) fn below(directory: &Path) -> Self {
        let root = State { is_in_image: true, exists: true, is_replaced: false };
        Self { left: vec![(directory.into(), root, true)], listings: None, compares_owners: false }
    }

    pub(super) fn for_layer() -> Self {
        Self { compares_owners: true, ..Self::below("/".as_ref()) }
    }

    /// It can go on after an error, without what lies below that path.
    pub(super) fn next(&mut self, baseline: &Baseline) -> Option<io::Result<Difference>> {
        loop {
            let (path, parent, is_same_inode) = self.left.pop()?;
            if let Some(outcome) = self.compare(path, parent, is_same_inode, baseline).transpose() {
                return Some(outcome);
            }
        }
    }

    fn compare(
        &mut self,
        path: PathBuf,
        parent: State,
        is_same_inode: bool,
        baseline: &Baseline,
    ) -> io::Result<Option<Difference>> {
        let [lower, upper] = [LOWER, UPPER].map(|layer| in_layer(layer, &path));
        let (record, with_owner) = (baseline.record(&path), self.compares_owners);
        // The upper layer is far cheaper to read than the overlay, and has most files with a record.
        if let Some(Some((node @ Node { kind: Kind::File, .. }, old))) = record
            && parent.exists
            && let Ok(file) = open_file(&upper)
            && Node::of(&file.metadata()?).key(with_owner) == node.key(with_owner)
            && hash_file(file, node.size)? == old
        {
            return Ok(None);
        }
        let old = baseline.listings.get(&path).filter(|old| old.states[0] == parent);
        if let Some(old) =
            old.filter(|old| Some(old.version) == version_of(&upper, is_same_inode.then_some(old)))
        {
            self.enter(&path, old.states[1], true, &old.names, baseline);
            if let Some(listings) = &mut self.listings {
                listings.insert(path, old.clone());
            }
            return Ok(None);
        }

        // Before the rest is read, so that a change in between makes it outdated.
        let version = self.listings.as_ref().and_then(|_| version_of(&upper, None));
        let is_directory = |node: Option<Node>| node.is_some_and(|it| it.kind == Kind::Directory);
        let now = if parent.exists { Node::at(&path)? } else { None };
        let recorded = record.map(|record| record.map(|(node, _)| node));
        let needs_image = recorded.is_none_or(is_directory) || is_directory(now);
        let in_image = if parent.is_in_image && needs_image { Node::at(&lower)? } else { None };
        let (before, is_in_image) = (recorded.unwrap_or(in_image), is_directory(in_image));

        let (existed, exists) = (is_directory(before), is_directory(now));
        if existed || exists {
            let is_replaced =
                parent.is_replaced || existed != exists || !is_in_image || replaces_lower(&upper);
            let recorded = baseline.records.get(&path).into_iter().flat_map(BTreeMap::keys);
            let mut names: BTreeSet<OsString> = recorded.cloned().collect();
            for (directory, is_listed) in [
                (&upper, !is_replaced),
                (&lower, is_replaced && is_in_image),
                (&path, is_replaced && exists),
            ] {
                if is_listed && let Some(entries) = if_exists(fs::read_dir(directory))? {
                    names.extend(entries.flatten().map(|entry| entry.file_name()));
                }
            }
            let state = State { is_in_image, exists, is_replaced };
            self.enter(&path, state, false, &names, baseline);
            if let (Some(listings), Some(version), true) = (&mut self.listings, version, exists) {
                let listing = Listing { version, file: None, states: [parent, state], names };
                listings.insert(path.clone(), listing);
            }
        }

        let is_same = before.map(|it| it.key(with_owner)) == now.map(|it| it.key(with_owner))
            && match (now, record.flatten()) {
                (None, _) => true,
                (Some(node), Some((_, old))) => hash(&path, node)? == old,
                (Some(node), None) => hash(&path, node)? == hash(&lower, node)?,
            };
        Ok((!is_same && path.parent().is_some()).then_some(Difference { path, before, now }))
    }

    fn enter(
        &mut self,
        path: &Path,
        state: State,
        is_unchanged: bool,
        names: &BTreeSet<OsString>,
        baseline: &Baseline,
    ) {
        let (reserved, copy) = (baseline.reserved_path(), baseline.source_copy.as_deref());
        let ignored = || NOT_COMPARED.iter().map(Path::new).chain(reserved).chain(copy);
        let paths = names.iter().rev().map(|name| path.join(name));
        let paths = paths.filter(|path| ignored().all(|other| other != path));
        self.left.extend(paths.map(|path| (path, state, is_unchanged)));
    }
}

fn in_layer(layer: &str, path: &Path) -> PathBuf {
    Path::new(layer).join(path.strip_prefix("/").unwrap_or(path))
}

/// The inode and `ctime` of a directory in the upper layer.
///
/// Pass its listing only if none of its ancestors can have moved, since that may have it open.
fn version_of(upper: &Path, listing: Option<&Listing>) -> Option<(u64, Duration)> {
    let file = listing.and_then(|listing| listing.file.as_ref());
    let stat = file.map_or_else(|| lstat(upper), fstat).ok()?;
    let changed = Duration::new(stat.st_ctime.try_into().ok()?, stat.st_ctime_nsec as u32);
    FileType::from_raw_mode(stat.st_mode).is_dir().then_some((stat.st_ino, changed))
}

/// Whether a directory of the upper layer hides the lower one of its name, or shows another.
fn replaces_lower(upper: &Path) -> bool {
    let has = |name| lgetxattr(upper, name, &mut [0u8; 0]).is_ok();
    has("trusted.overlay.opaque") || has("trusted.overlay.redirect")
}

fn hash(path: &Path, node: Node) -> io::Result<u64> {
    let mut hasher = SipHasher13::new();
    match node.kind {
        Kind::Symlink => hasher.write(fs::read_link(path)?.as_os_str().as_bytes()),
        Kind::File if node.size > 0 => return hash_file(open_file(path)?, node.size),
        _ => {}
    }
    Ok(hasher.finish())
}

fn hash_file(file: File, size: u64) -> io::Result<u64> {
    let (mut hasher, mut file) = (SipHasher13::new(), file.take(size));
    let mut buffer = vec![0; size.min(64 << 10) as usize];
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.write(&buffer[..count]);
    }
    Ok(hasher.finish())
}
