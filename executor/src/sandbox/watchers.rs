//! Watches a sandbox's directories for changes.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oncevm_protocol::Request;
use oncevm_protocol::query::{self, Query};
use serde::Serialize;

use super::Sandbox;
use crate::Error;
use crate::guest::Session;
use crate::job::user::{blame_request, check_user};

const MAX_EVENTS_BYTES: u64 = 16 << 20;

/// A change in a directory that is [watched](Sandbox::watch).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileEvent {
    /// Relative to that directory.
    pub path: PathBuf,
    /// What happened to it.
    pub kind: FileEventKind,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum FileEventKind {
    /// It was made, or moved here.
    Created,
    /// Its content changed.
    Written,
    /// It was removed.
    Removed,
    /// It was moved away.
    Renamed,
    /// Its mode, owner, times or attributes changed.
    Attributes,
}

impl Sandbox {
    /// Starts to collect the changes in a directory, and returns the watcher's id. A copy of the
    /// sandbox has the watcher too.
    pub fn watch(
        &self,
        user: Option<&str>,
        directory: impl AsRef<Path>,
        is_recursive: bool,
    ) -> Result<u32, Error> {
        let (_active, user) = (self.activity.begin()?, user.map(check_user).transpose()?);
        let path = Session::locate(directory.as_ref())?;
        let request = Request::Watch(user, path.as_os_str().as_bytes(), is_recursive);
        let pending = self.session.request(request)?;
        let id = pending.tag();
        pending.answer().map(|_| id).map_err(blame_request)
    }

    /// Takes the changes that a watcher has collected. If there are none, it waits up to `timeout`.
    /// After 16,384 that nobody has taken, one call fails, to say that some are missing.
    pub fn file_events(&self, watcher: u32, timeout: Duration) -> Result<Vec<FileEvent>, Error> {
        let (_active, waits) = (self.activity.begin()?, !timeout.is_zero());
        let question = (None, Query::Events { watcher, waits });
        let timeout = if waits { timeout } else { Duration::MAX };
        let convert = |query::FileEvent { path, kind }| {
            let kind = match kind {
                query::FileEventKind::Created => FileEventKind::Created,
                query::FileEventKind::Written => FileEventKind::Written,
                query::FileEventKind::Removed => FileEventKind::Removed,
                query::FileEventKind::Renamed => FileEventKind::Renamed,
                query::FileEventKind::Attributes => FileEventKind::Attributes,
            };
            Ok(FileEvent { path: self.relative_path(path)?, kind })
        };
        let events = self.session.ask(question, (MAX_EVENTS_BYTES, |_| 0), timeout)?;
        events.into_iter().map(convert).collect()
    }

    /// Stops a watcher. A call that waits for its events fails.
    pub fn unwatch(&self, watcher: u32) -> Result<(), Error> {
        let _active = self.activity.begin()?;
        self.session.call(Request::Unwatch(watcher)).map(drop)
    }
}
