//! Asks the host's `git` about a repository, without letting the repository run a program.
//!
//! Only commands that read the index, refs, objects, attributes and configuration are used. None
//! looks at a file's content, so no filter or diff driver starts.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use crate::Error;

/// Git sets these for its hooks, where they may describe another repository.
const REPOSITORY_VARIABLES: [&str; 4] =
    ["GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX"];

/// One path's attributes, with values as `git check-attr` prints them.
pub(super) type Attributes = HashMap<String, String>;

#[derive(Debug)]
pub(super) struct Repository {
    work_tree: PathBuf,
    /// Whether it is one that we are making, to which none of the user's settings apply.
    is_isolated: bool,
}

impl Repository {
    /// The repository whose work tree is exactly this directory.
    pub(super) fn at(directory: &Path) -> Option<Self> {
        let own = git_directory(directory);
        let is_complete = own.join("HEAD").exists()
            && ["objects", "refs"].iter().all(|it| common_directory(&own).join(it).is_dir());
        is_complete.then(|| Self { work_tree: directory.into(), is_isolated: false })
    }

    pub(super) fn isolated(work_tree: &Path) -> Self {
        Self { work_tree: work_tree.into(), is_isolated: true }
    }

    pub(super) fn work_tree(&self) -> &Path {
        &self.work_tree
    }

    /// A path in the part of the Git directory that belongs to this work tree alone.
    pub(super) fn own_path(&self, name: &str) -> PathBuf {
        git_directory(&self.work_tree).join(name)
    }

    pub(super) fn common_path(&self, name: &str) -> PathBuf {
        common_directory(&git_directory(&self.work_tree)).join(name)
    }

    /// The absolute paths in its index, submodules included.
    pub(super) fn tracked_paths(&self) -> Result<Vec<PathBuf>, Error> {
        let listed = self.run(&["ls-files", "-z"])?;
        Ok(fields(&listed).map(|name| self.work_tree.join(OsStr::from_bytes(name))).collect())
    }

    /// The path of the user's global ignore file, which need not exist.
    pub(super) fn excludes_file(&self) -> Result<Option<PathBuf>, Error> {
        if let Some(path) = self.config("--type=path", "core.excludesFile")? {
            return Ok(Some(self.work_tree.join(OsStr::from_bytes(&path))));
        }
        Ok(default_user_file("ignore"))
    }

    /// The file that the user's own settings name by `key`, whatever the repository's say.
    pub(super) fn user_file(&self, key: &str, default: &str) -> Result<Option<PathBuf>, Error> {
        let arguments = ["config", "-z", "--global", "--includes", "--type=path", "--get", key];
        // It also fails if there is no home directory.
        let output = self.output(&arguments, Stdio::null())?;
        let named = fields(&output.stdout).next().map(|path| OsStr::from_bytes(path).into());
        Ok(named.or_else(|| default_user_file(default)))
    }

    /// A setting's value, with any boolean as `true` or `false`.
    pub(super) fn setting(&self, key: &str) -> Result<Option<String>, Error> {
        let value = self.config("--type=bool-or-str", key)?;
        Ok(value.map(|it| String::from_utf8_lossy(&it).into()))
    }

    /// `paths` are relative to the work tree. Paths without attributes are left out.
    pub(super) fn attributes(
        &self,
        paths: impl Iterator<Item = PathBuf>,
    ) -> Result<HashMap<PathBuf, Attributes>, Error> {
        let names: Vec<u8> =
            paths.flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
        let listed = self.run_with(&["check-attr", "-z", "--stdin", "--all"], &names)?;
        let mut all = HashMap::<PathBuf, Attributes>::new();
        for [path, name, value] in Vec::from_iter(fields(&listed)).as_chunks().0 {
            let [name, value] = [name, value].map(|it| String::from_utf8_lossy(it).into_owned());
            all.entry(OsStr::from_bytes(path).into()).or_default().insert(name, value);
        }
        Ok(all)
    }

    fn config(&self, kind: &str, key: &str) -> Result<Option<Vec<u8>>, Error> {
        let value = self.query(&["config", "-z", kind, "--get", key])?;
        Ok(value.and_then(|it| fields(&it).next().map(Vec::from)))
    }

    /// For a command whose exit code 1 means that there is no such thing.
    pub(super) fn query(&self, arguments: &[&str]) -> Result<Option<Vec<u8>>, Error> {
        let output = self.output(arguments, Stdio::null())?;
        (output.status.code() != Some(1)).then(|| self.check(output)).transpose()
    }

    pub(super) fn run(&self, arguments: &[&str]) -> Result<Vec<u8>, Error> {
        self.check(self.output(arguments, Stdio::null())?)
    }

    pub(super) fn run_with(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>, Error> {
        // Use a file, since with a pipe both sides could block on writing.
        let input = tempfile::tempfile().and_then(|mut file| {
            file.write_all(input)?;
            file.rewind().map(|()| file)
        });
        self.check(self.output(arguments, input.map_err(|cause| self.failure(cause))?.into())?)
    }

    fn output(&self, arguments: &[&str], input: Stdio) -> Result<Output, Error> {
        let mut command = Command::new("git");
        if self.is_isolated {
            command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            command.env("GIT_CONFIG_NOSYSTEM", "1").arg("--no-replace-objects");
        }
        // Naming the repository explicitly also lets Git read one that another user owns.
        command.arg("-C").arg(&self.work_tree).args(["--git-dir=.git", "--work-tree=."]);
        // Reading the index can start a monitor, a hook, or the transport of a partial clone.
        command.args(["--no-pager", "-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"]);
        command.env("GIT_ALLOW_PROTOCOL", "").env("GIT_NO_LAZY_FETCH", "1");
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        command.args(arguments).stdin(input).output().map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => self.failure(io::Error::other("git is not installed")),
            _ => self.failure(cause),
        })
    }

    fn check(&self, output: Output) -> Result<Vec<u8>, Error> {
        if output.status.success() {
            return Ok(output.stdout);
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        Err(self.failure(io::Error::other(format!("git said {:?}", stderr.trim()))))
    }

    fn failure(&self, cause: io::Error) -> Error {
        Error::host_file("read the Git repository in", &self.work_tree, cause)
    }
}

/// The path of the repository's `info/exclude`, which need not exist.
pub(super) fn exclude_file(work_tree: &Path) -> PathBuf {
    common_directory(&git_directory(work_tree)).join("info/exclude")
}

fn default_user_file(name: &str) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let config = variable("XDG_CONFIG_HOME").or(variable("HOME").map(|it| it.join(".config")));
    config.map(|it| it.join("git").join(name))
}

/// The directory that all work trees of a repository share.
fn common_directory(own: &Path) -> PathBuf {
    follow(own, "commondir", "").unwrap_or_else(|| own.into())
}

/// In a linked work tree or a submodule, `.git` is a file that points to the directory.
fn git_directory(work_tree: &Path) -> PathBuf {
    follow(work_tree, ".git", "gitdir:").unwrap_or_else(|| work_tree.join(".git"))
}

fn follow(base: &Path, name: &str, prefix: &str) -> Option<PathBuf> {
    let path = Some(base.join(name)).filter(|path| path.is_file())?;
    Some(base.join(fs::read_to_string(path).ok()?.strip_prefix(prefix)?.trim()))
}

/// Splits NUL-terminated fields.
pub(super) fn fields(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == 0).filter_map(|field| field.strip_suffix(b"\0"))
}

pub(super) fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty())
}
