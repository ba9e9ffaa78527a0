//! A new Git directory with a repository's history, for a guest.
//!
//! Nothing of the original is copied as a file. Git is asked for each thing that is wanted, so
//! whatever is not named here stays on the host.

mod config;
mod index;
mod subdirectory;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use self::config::Config;
use super::git::{Repository, lines};
use crate::Error;
use crate::images::setup::SEPARATE_STEM;

/// Not the stash, which may hold ignored files.
const REFS: [&str; 4] = ["refs/heads", "refs/tags", "refs/remotes", "refs/notes"];
/// Each names the other commits of an operation that is under way.
const OPERATIONS: [&str; 3] = ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"];

struct Export<'a> {
    source: &'a Repository,
    /// The part of the source's work tree that the copy is for. It is empty for all of it.
    prefix: &'a Path,
    copy: Repository,
    /// The copy's `.git`.
    directory: PathBuf,
}

/// Makes `.git` in `destination`, and in the place of each submodule that `is_copied` accepts.
pub(super) fn export(
    source: &Repository,
    prefix: &Path,
    destination: &Path,
    is_copied: &dyn Fn(&Path) -> bool,
) -> Result<(), Error> {
    let copy = Repository::isolated(destination);
    let export = Export { source, prefix, copy, directory: destination.join(".git") };
    let config = Config::read(source)?;
    export.create(&config)?;
    let mut refs = export.write_refs()?;
    let submodules = export.write_index()?;
    let tips = export.write_operations()?;
    let missing = if config.is_partial { "--missing=allow-any" } else { "--missing=error" };
    let objects = if export.is_whole() {
        let arguments = ["rev-list", "--objects", "--all", "--indexed-objects", missing, "--stdin"];
        export.copy.run_with(&arguments, &tips)?
    } else {
        export.narrow(&tips, missing, &mut refs)?
    };
    let pack = export.copy.run_with(&["pack-objects", "-q", ".git/objects/pack/pack"], &objects)?;
    if config.is_partial {
        let name = String::from_utf8_lossy(pack.trim_ascii());
        export.write(format!("objects/pack/pack-{name}.promisor"), "")?;
    }
    export.write("packed-refs", refs)?;
    export.write_rules()?;
    export.write("config", config.text(export.is_whole()))?;
    let alternates = export.directory.join("objects/info/alternates");
    fs::remove_file(&alternates).map_err(|cause| Error::host_file("remove", &alternates, cause))?;

    for path in submodules {
        let work_tree = source.work_tree().join(prefix).join(&path);
        if let Some(inner) = Repository::at(&work_tree).filter(|_| is_copied(&work_tree)) {
            self::export(&inner, "".as_ref(), &destination.join(path), is_copied)?;
        }
    }
    Ok(())
}

impl Export<'_> {
    fn is_whole(&self) -> bool {
        self.prefix == ""
    }

    fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<(), Error> {
        let path = self.directory.join(name);
        let written = fs::create_dir_all(path.parent().unwrap_or(&path));
        written
            .and_then(|()| fs::write(&path, content))
            .map_err(|cause| Error::host_file("write", &path, cause))
    }

    /// Until it has its own pack, the copy borrows the source's objects.
    fn create(&self, config: &Config) -> Result<(), Error> {
        for name in ["refs/heads", "objects/pack"] {
            let path = self.directory.join(name);
            fs::create_dir_all(&path).map_err(|cause| Error::host_file("create", &path, cause))?;
        }
        self.write("config", config.format())?;
        let objects = self.source.common_path("objects");
        self.write("objects/info/alternates", objects.as_os_str().as_bytes())?;
        let shallow = object_ids(&self.source.common_path("shallow"));
        if shallow.is_empty() { Ok(()) } else { self.write("shallow", shallow) }
    }

    /// Returns the text of `packed-refs`.
    fn write_refs(&self) -> Result<Vec<u8>, Error> {
        let format = "--format=%(objectname) %(refname) %(symref)";
        let mut arguments = [&["for-each-ref", format], &REFS[..]].concat();
        arguments.extend(self.is_whole().then_some("refs/replace"));
        let mut packed = Vec::new();
        for line in lines(&self.source.run(&arguments)?) {
            match Vec::from_iter(line.split(|byte| *byte == b' '))[..] {
                [id, name, []] => packed.extend([id, b" ", name, b"\n"].concat()),
                [_, name, target] => {
                    self.write(OsStr::from_bytes(name), [b"ref: ", target, b"\n"].concat())?;
                }
                _ => {}
            }
        }
        self.write("packed-refs", &packed)?;
        match self.source.query(&["symbolic-ref", "-q", "HEAD"])? {
            Some(branch) => self.write("HEAD", [b"ref: ", &branch[..]].concat())?,
            None => self.write_detached_head()?,
        }
        Ok(packed)
    }

    /// `git status` names a detached head after the last checkout in its reflog.
    fn write_detached_head(&self) -> Result<(), Error> {
        self.write("HEAD", self.source.run(&["rev-parse", "--verify", "HEAD"])?)?;
        let log = fs::read(self.source.own_path("logs/HEAD")).unwrap_or_default();
        let entry = String::from_utf8_lossy(&log).lines().rev().find_map(|line| {
            let (head, message) = line.split_once("\tcheckout: moving from ")?;
            let (id, name) = (head.split(' ').nth(1)?, message.rsplit_once(" to ")?.1);
            let none = "0".repeat(id.len());
            Some(format!("{none} {id} oncevm <> 1 +0000\tcheckout: moving from {id} to {name}\n"))
        });
        entry.map_or(Ok(()), |entry| self.write("logs/HEAD", entry))
    }

    /// Returns their commits, one on each line.
    fn write_operations(&self) -> Result<Vec<u8>, Error> {
        let mut tips = Vec::new();
        for name in OPERATIONS {
            let ids = object_ids(&self.source.own_path(name));
            if !ids.is_empty() {
                self.write(name, &ids)?;
            }
            tips.extend(ids);
        }
        Ok(tips)
    }

    /// The ignore rules and attributes that are not among the project's own files.
    fn write_rules(&self) -> Result<(), Error> {
        let (source, top) = (self.source, self.source.work_tree());
        let narrowed = |path: &Path, prefix: &Path| subdirectory::rules(&read(path), prefix);
        let above = |name: &str| {
            let parents = Vec::from_iter(self.prefix.ancestors().skip(1));
            Vec::from_iter(parents.iter().rev().flat_map(|parent| {
                let below = self.prefix.strip_prefix(parent).unwrap_or(self.prefix);
                narrowed(&top.join(parent).join(name), below)
            }))
        };
        // The user's own files are often links, and the repository cannot choose them.
        let of_user = |key, name| {
            let text = source.user_file(key, name)?.and_then(|path| fs::read(path).ok());
            Ok::<_, Error>(subdirectory::rules(&text.unwrap_or_default(), self.prefix))
        };
        let excludes = [
            of_user("core.excludesFile", "ignore")?,
            narrowed(&source.common_path("info/exclude"), self.prefix),
            above(".gitignore"),
            // A job's source is no file of the project.
            format!("{SEPARATE_STEM}.*\n").into(),
        ];
        let outer = [of_user("core.attributesFile", "attributes")?, above(".gitattributes")];
        for (name, text) in [
            ("info/exclude", excludes.concat()),
            (config::OUTER_ATTRIBUTES, outer.concat()),
            ("info/attributes", narrowed(&source.common_path("info/attributes"), self.prefix)),
            ("info/sparse-checkout", read(&source.own_path("info/sparse-checkout"))),
        ] {
            if !text.is_empty() {
                self.write(name, text)?;
            }
        }
        Ok(())
    }
}

/// Empty unless it is a regular file, since a link could lead to any file of the host.
fn read(path: &Path) -> Vec<u8> {
    let is_regular = path.symlink_metadata().is_ok_and(|it| it.is_file());
    is_regular.then(|| fs::read(path).ok()).flatten().unwrap_or_default()
}

/// The lines of a file that are object ids.
fn object_ids(path: &Path) -> Vec<u8> {
    let is_id = |it: &&[u8]| matches!(it.len(), 40 | 64) && it.iter().all(u8::is_ascii_hexdigit);
    lines(&read(path)).filter(is_id).flat_map(|id| [id, b"\n"].concat()).collect()
}
