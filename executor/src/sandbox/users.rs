//! A sandbox's default user and working directory.

use std::os::unix::ffi::OsStrExt;

use oncevm_protocol::{Request, Source, paths};

use super::Sandbox;
use crate::Error;
use crate::guest::{Reader, Session};
use crate::job::user::blame_request;

impl Sandbox {
    /// Who runs its programs by default, if not the image's user.
    pub fn user(&self) -> Option<&str> {
        self.settings.user.as_deref()
    }

    /// Where its programs start by default, if it was given a directory.
    pub fn cwd(&self) -> Option<&str> {
        self.settings.cwd.as_deref()
    }

    /// Call it for a VM that comes from the image's snapshot or from a boot, before any file is put.
    pub(super) fn set_user(&self) -> Result<(), Error> {
        let Some(user) = self.user() else { return Ok(()) };
        self.session.call(Request::SetUser(user)).map(drop).map_err(blame_request)
    }

    pub(super) fn check_cwd(&self) -> Result<(), Error> {
        // The agent has made the user's home.
        let Some(cwd) = self.cwd().filter(|cwd| *cwd != paths::HOME) else { return Ok(()) };
        let path = Session::locate(cwd.as_ref())?;
        match Reader::open(&self.session, Source::Directory(path.as_os_str().as_bytes())) {
            Err(Error::Guest { problem, .. }) => Err(Error::invalid("cwd", problem)),
            outcome => outcome.map(drop),
        }
    }
}
