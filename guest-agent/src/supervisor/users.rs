//! Whom a program runs as, and what that user needs in order to run a job.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chown, lchown};
use std::rc::Rc;

use oncevm_protocol::{BAD_DIRECTORY, BAD_USER, PRIVILEGED, Program, paths};

use super::fifos::PATHS as FIFOS;
use crate::accounts::Account;
use crate::files::access;
use crate::system;

pub(crate) struct Users {
    pub(super) of_image: Rc<Account>,
    /// Who has run the latest job, and so can write to [`paths::JOB`].
    of_job: [u32; 2],
    /// Who owns that directory, and runs a sandbox's cells.
    of_vm: [u32; 2],
}

impl Users {
    pub(crate) fn new(ids: [u32; 2]) -> io::Result<Self> {
        let of_image = Rc::new(Account::with_ids(ids)?);
        access::set_up(of_image.clone())?;
        Ok(Self { of_image, of_job: ids, of_vm: ids })
    }

    /// Gives the VM to another user, before it has any files.
    pub(crate) fn set(&mut self, named: &str) -> io::Result<()> {
        let account = access::find(named)?;
        let [user, group] = account.ids.map(Some);
        for directory in [paths::WORKSPACE, paths::JOB] {
            chown(directory, user, group)?;
        }
        // An image may have its own file or link there.
        let _ = lchown(system::DATA, user, group);
        FIFOS.iter().chain([&paths::INPUTS]).try_for_each(|path| lchown(path, user, group))?;
        (self.of_job, self.of_vm) = (account.ids, account.ids);
        access::set_up(account)
    }

    /// Fails if there is no such user, or if the user cannot enter the program's directory.
    pub(crate) fn of_program(&self, program: &Program) -> io::Result<Rc<Account>> {
        let account = program.user.as_deref().map_or(Ok(self.of_image.clone()), access::find)?;
        if account.is_privileged {
            let problem = format!("{BAD_USER}a {PRIVILEGED} is only for access to files");
            return Err(io::Error::new(ErrorKind::InvalidInput, problem));
        }
        if let Some(directory) = &program.directory {
            access::as_account(Some(&account))?;
            fs::metadata(format!("{directory}/.")).map_err(|error| {
                let problem = format!("{BAD_DIRECTORY}cannot enter {directory:?}: {error}");
                io::Error::new(ErrorKind::InvalidInput, problem)
            })?;
        }
        Ok(account)
    }

    /// Lets a job's user leave its result and use the FIFOs, through its group. `None` is the VM's.
    pub(super) fn prepare_job(&mut self, account: Option<&Account>) -> io::Result<()> {
        let ids = account.map_or(self.of_vm, |account| account.ids);
        if ids == self.of_job {
            return Ok(());
        }
        access::as_root()?;
        // The next user may not be able to write over it.
        let _ = fs::remove_file(paths::DISPLAY);
        let shared = if ids == self.of_vm { 0 } else { 0o060 };
        for (path, mode) in FIFOS.map(|it| (it, 0o600)).into_iter().chain([(paths::JOB, 0o755)]) {
            // A program may have put a link in a FIFO's place.
            if fs::symlink_metadata(path).is_ok_and(|it| !it.is_symlink()) {
                lchown(path, None, Some(ids[1]))?;
                fs::set_permissions(path, Permissions::from_mode(mode | shared))?;
            }
        }
        self.of_job = ids;
        Ok(())
    }
}
