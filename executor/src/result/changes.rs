//! The changes that a program made to the file system.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oncevm_protocol as wire;
use serde::{Serialize, Serializer};

/// The difference between a guest's files and those that it started with, as the guest reports it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Changes {
    /// Sorted by path. A directory that was added or deleted is followed by its content.
    #[serde(rename = "changes")]
    pub list: Vec<Change>,
    /// Whether a change, or a file's content, is missing.
    #[serde(rename = "changes_truncated")]
    pub is_truncated: bool,
    /// Whether a process was killed while it may have been writing a file.
    #[serde(skip)]
    pub is_interrupted: bool,
    /// Whether every change is listed, and only some files' content is missing.
    #[serde(skip)]
    pub(crate) lacks_only_content: bool,
}

/// One path that differs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// Absolute, with no `.` or `..`.
    pub path: PathBuf,
    /// What happened to it.
    pub change: ChangeKind,
    /// What is there now, or what was deleted.
    pub kind: FileKind,
    /// Its permission bits.
    pub mode: u32,
    /// A file's length.
    pub size: u64,
    /// A file's bytes, unless it was deleted or did not fit under the ceiling.
    pub content: Option<Vec<u8>>,
    /// A link's target, unless it was deleted.
    pub target: Option<PathBuf>,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum ChangeKind {
    /// The path did not exist before.
    Added,
    /// Its kind, mode, content or target has changed.
    Modified,
    /// The path no longer exists.
    Deleted,
}

/// The type of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A FIFO, socket or device. A listing has these, and a diff does not.
    Other,
}

impl FileKind {
    pub(crate) fn of(kind: wire::Kind) -> Self {
        match kind {
            wire::Kind::File => Self::File,
            wire::Kind::Directory => Self::Directory,
            wire::Kind::Symlink => Self::Symlink,
            wire::Kind::Other => Self::Other,
        }
    }
}

impl Changes {
    pub(crate) const UNKNOWN: Self = Self {
        list: Vec::new(),
        is_truncated: true,
        is_interrupted: false,
        lacks_only_content: false,
    };

    pub(crate) fn without(mut self, is_hidden: impl Fn(&Change) -> bool) -> Self {
        self.list.retain(|change| !is_hidden(change));
        self
    }
}

/// One path that differs.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
struct ChangeJson<'a> {
    #[serde(flatten)]
    names: Names,
    change: ChangeKind,
    kind: FileKind,
    /// The permission bits, as a number: 420 is 644 in octal.
    mode: u32,
    size: u64,
    /// A file's content, if it is UTF-8 and has no NUL.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    /// The content in base64, if it is not text.
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
}

/// A path and a link's target, with their exact bytes where they are not UTF-8.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub(crate) struct Names {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    path_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target_base64: Option<String>,
}

impl Names {
    pub(crate) fn new(path: &Path, target: Option<&Path>) -> Self {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let exact = |path: &Path| {
            path.to_str().is_none().then(|| BASE64_STANDARD.encode(path.as_os_str().as_bytes()))
        };
        Self {
            path: text(path),
            path_base64: exact(path),
            target: target.map(text),
            target_base64: target.and_then(exact),
        }
    }
}

impl Serialize for Change {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { change, kind, mode, size, .. } = *self;
        let content = self.content.as_deref();
        let is_plain = |text: &&str| !text.contains('\0');
        let text = content.and_then(|bytes| str::from_utf8(bytes).ok()).filter(is_plain);
        let base64 = content.filter(|_| text.is_none()).map(|bytes| BASE64_STANDARD.encode(bytes));
        let names = Names::new(&self.path, self.target.as_deref());
        ChangeJson { names, change, kind, mode, size, text, base64 }.serialize(serializer)
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for Change {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Change".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        ChangeJson::json_schema(generator)
    }
}
