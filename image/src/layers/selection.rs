//! Finds the files that a step reads, in the context or in a stage. A link is resolved as if that
//! were the whole file system, so none leads out of it.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::dockerfile::Copy;
use crate::dockerfile::patterns::{Ignored, Pattern, cleaned, has_wildcard};
use crate::error::{Context as _, Error};
use crate::host::files;
use crate::root::tree::{Attributes, ROOT_OWNER, Tree};

/// As for any root.
const MAX_DEPTH: usize = 256;

/// A host directory that steps may read.
pub(super) struct Context {
    pub(super) tree: Tree,
    pub(super) ignored: Ignored,
}

impl Context {
    pub(super) fn open(dir: &Path) -> Result<Context, Error> {
        let place = format!("the context {}", dir.display());
        let problem = match dir.canonicalize() {
            Ok(dir) if dir.is_dir() => {
                return Ok(Context { tree: Tree::new(dir), ignored: Ignored::default() });
            }
            Ok(_) => "it is not a directory".into(),
            Err(cause) => cause.to_string(),
        };
        Err(Error::Definition { place, problem })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Files<'a> {
    tree: &'a Tree,
    /// Only a context has these.
    ignored: Option<&'a Ignored>,
}

/// A file, a directory or a link.
pub(super) struct Item {
    /// What it is called at the destination.
    pub(super) name: PathBuf,
    /// Where it is on the host. No part of this but the last is a link.
    pub(super) path: PathBuf,
    pub(super) metadata: Metadata,
}

/// What one source stands for.
pub(super) struct Selected {
    pub(super) top: Item,
    /// What is in it, if it is a directory. Parents come first.
    pub(super) below: Vec<Item>,
}

impl Selected {
    pub(super) fn items(&self) -> impl Iterator<Item = &Item> {
        [&self.top].into_iter().chain(&self.below)
    }
}

impl<'a> Files<'a> {
    pub(super) fn of_tree(tree: &'a Tree) -> Self {
        Self { tree, ignored: None }
    }

    pub(super) fn of_context(context: Option<&'a Context>) -> Result<Self, String> {
        let Context { tree, ignored } = context.ok_or("the build has no context to read")?;
        Ok(Self { tree, ignored: Some(ignored) })
    }

    pub(super) fn is_context(&self) -> bool {
        self.ignored.is_some()
    }

    /// A wildcard may match nothing, but its directory must exist, as must any other source.
    pub(super) fn select(&self, copy: &Copy) -> Result<Vec<Selected>, String> {
        let (mut excluded, mut selected) = (Ignored::default(), Vec::new());
        copy.excludes.iter().try_for_each(|pattern| excluded.add(pattern))?;
        for source in &copy.sources {
            if copy.keeps_parents {
                selected.push(self.with_parents(source, &excluded)?);
            } else if has_wildcard(source) {
                let pattern = cleaned(source);
                let dir = PathBuf::from_iter(pattern.split('/').take_while(|it| !has_wildcard(it)));
                if !self.tree.resolve(&dir).is_ok_and(|it| it.exists()) {
                    self.require(&dir.to_string_lossy(), &[])?;
                }
                for path in self.expand(&pattern)? {
                    selected.extend(self.find(&path, &[&excluded])?);
                }
            } else {
                selected.push(self.require(source, &[&excluded])?);
            }
        }
        selected.retain(|it| it.top.metadata.is_dir() || !excluded.has(&it.top.name));
        Ok(selected)
    }

    pub(super) fn select_one(&self, source: &str) -> Result<Selected, String> {
        self.require(source, &[])
    }

    /// Changes with every name, mode and content, and not with times or owners.
    pub(super) fn fingerprint(&self, selected: &[Selected]) -> Result<String, String> {
        let mut hasher = blake3::Hasher::new();
        for selected in selected {
            hasher.update(&selected.below.len().to_le_bytes());
            // A directory itself is not copied, and its name may be that of any checkout.
            for item in selected.items().skip(selected.top.metadata.is_dir().into()) {
                let mut content = blake3::Hasher::new();
                let read = match item.metadata.file_type() {
                    kind if kind.is_dir() => Ok(()),
                    kind if kind.is_file() => {
                        self.open(item).and_then(|file| content.update_reader(file).map(drop))
                    }
                    _ => fs::read_link(&item.path)
                        .map(|target| _ = content.update(target.as_os_str().as_bytes())),
                };
                read.context("read", &item.path).map_err(|error| error.to_string())?;
                hasher.update(item.name.as_os_str().as_bytes()).update(&[0]);
                hasher.update(&item.metadata.mode().to_le_bytes());
                hasher.update(content.finalize().as_bytes());
            }
        }
        Ok(hasher.finalize().to_string())
    }

    /// The owner of a context's files is root. Any user may enter the context itself.
    pub(super) fn attributes(&self, item: &Item) -> Attributes {
        if self.is_context() && item.path == self.tree.path() {
            return Attributes { owner: ROOT_OWNER, mode: 0o755 };
        }
        self.tree.attributes(&item.path, &item.metadata)
    }

    /// Fails if the file is not as it was listed, or if one of its parents has become a link.
    pub(super) fn open(&self, item: &Item) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let (cwd, resolve) = (rustix::fs::CWD, ResolveFlags::NO_SYMLINKS);
        let file = File::from(openat2(cwd, &item.path, flags, Mode::empty(), resolve)?);
        let version = |it: &Metadata| (it.file_type(), it.len(), it.mtime(), it.mtime_nsec());
        match version(&file.metadata()?) == version(&item.metadata) {
            true => Ok(file),
            false => Err(io::Error::other("it changed during the build")),
        }
    }

    /// `a/./b/*.c` is the directory `a`, with only what `b/*.c` matches.
    fn with_parents(&self, source: &str, excluded: &Ignored) -> Result<Selected, String> {
        let (dir, pattern) = source.split_once("/./").unwrap_or(("", source));
        if !has_wildcard(source) {
            self.require(source, &[])?;
        }
        let mut others = Ignored::default();
        if !cleaned(pattern).is_empty() {
            others.add("*").and_then(|()| others.add(&format!("!{}", cleaned(pattern))))?;
        }
        self.require(dir, &[excluded, &others])
    }

    fn require(&self, source: &str, filters: &[&Ignored]) -> Result<Selected, String> {
        let path = PathBuf::from(cleaned(source));
        self.find(&path, filters)?.ok_or_else(|| {
            let exists = self.tree.resolve(&path).is_ok_and(|it| it.symlink_metadata().is_ok());
            let is_link = self.tree.path().join(&path).is_symlink();
            match self.ignored {
                Some(_) if exists => format!("{source:?} is excluded by .dockerignore"),
                Some(_) if is_link => format!("{source:?} is a link to no file of the context"),
                Some(_) => format!("the context has no {source:?}"),
                None => format!("that stage or image has no {source:?}"),
            }
        })
    }

    /// Follows `source` if it is a link. `filters` are for the paths below it.
    fn find(&self, source: &Path, filters: &[&Ignored]) -> Result<Option<Selected>, String> {
        let path = self.tree.resolve(source).map_err(|error| error.to_string())?;
        let metadata = match path.symlink_metadata() {
            Ok(it) if it.is_file() || it.is_dir() => it,
            Ok(_) => return Err(format!("{source:?} is a device, a pipe or a socket")),
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                return Err(format!("cannot read {source:?}: {cause}"));
            }
            Err(_) => return Ok(None),
        };
        let mut below = Vec::new();
        if metadata.is_dir() {
            self.walk(&path, "".as_ref(), filters, &mut below).map_err(|it| it.to_string())?;
        }
        let is_ignored =
            self.ignored.is_some_and(|it| it.has(source) || it.has(self.inside(&path)));
        let top = Item { name: source.file_name().unwrap_or_default().into(), path, metadata };
        Ok((!is_ignored || !below.is_empty()).then_some(Selected { top, below }))
    }

    fn walk(
        &self,
        dir: &Path,
        name: &Path,
        filters: &[&Ignored],
        items: &mut Vec<Item>,
    ) -> Result<(), Error> {
        if name.components().count() > MAX_DEPTH {
            return Err(io::Error::other("it is more than 256 directories deep"))
                .context("list", dir);
        }
        for path in files::children(dir)? {
            let name = name.join(path.file_name().unwrap_or_default());
            let rules = self.ignored.map(|it| (it, self.inside(&path))).into_iter();
            let rules = rules.chain(filters.iter().map(|it| (*it, &*name)));
            let excluding = Vec::from_iter(rules.filter(|(rules, path)| rules.has(path)));
            let is_excluded = !excluding.is_empty();
            if !excluding.iter().all(|(rules, path)| rules.may_keep_below(path)) {
                continue;
            }
            let metadata = path.symlink_metadata().context("inspect", &path)?;
            let (kind, count) = (metadata.file_type(), items.len());
            if kind.is_dir() || kind.is_file() || kind.is_symlink() {
                items.push(Item { name: name.clone(), path: path.clone(), metadata });
            }
            if kind.is_dir() {
                self.walk(&path, &name, filters, items)?;
            }
            // An excluded directory stays only as the parent of something that is not.
            if is_excluded && items.len() == count + 1 {
                items.pop();
            }
        }
        Ok(())
    }

    /// The paths that match, in order. Here no wildcard crosses a slash, not even `**`.
    fn expand(&self, pattern: &str) -> Result<Vec<PathBuf>, String> {
        let mut paths = vec![PathBuf::new()];
        for part in pattern.split('/') {
            if !has_wildcard(part) {
                paths.iter_mut().for_each(|path| path.push(part));
                continue;
            }
            let pattern = Pattern::new(part)?;
            for parent in std::mem::take(&mut paths) {
                let dir = self.tree.resolve(&parent).map_err(|error| error.to_string())?;
                if !dir.is_dir() {
                    continue;
                }
                for child in files::children(&dir).map_err(|error| error.to_string())? {
                    let name = Path::new(child.file_name().unwrap_or_default());
                    let kind = child.symlink_metadata().map(|it| it.file_type());
                    let is_plain =
                        kind.is_ok_and(|it| it.is_dir() || it.is_file() || it.is_symlink());
                    paths.extend((is_plain && pattern.matches(name)).then(|| parent.join(name)));
                }
            }
        }
        Ok(paths)
    }

    fn inside<'b>(&self, path: &'b Path) -> &'b Path {
        path.strip_prefix(self.tree.path()).unwrap_or(path)
    }
}
