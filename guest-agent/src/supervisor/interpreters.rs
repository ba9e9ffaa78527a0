//! The runner of each context between its jobs. Context 0 is the image's own.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::iter;
use std::os::unix::fs::lchown;

use oncevm_protocol::{MAX_INLINE_CELL, Run, paths};
use rustix::process::{Signal, WaitOptions, kill_process, waitpid};

use super::Supervisor;
use super::backlog::Backlog;
use super::fifos::{self, Fifos};
use super::process::Process;
use crate::accounts::Account;
use crate::files::access;
use crate::sys;

pub(super) struct Interpreter {
    /// It waits for its first job, or for another cell.
    pub(super) idle_runner: Option<Process>,
    pub(super) backlog: Backlog,
    pub(super) fifos: Fifos,
    /// Whether an earlier program may have left a result or error report, or bytes in the FIFOs.
    pub(super) has_leftovers: bool,
    /// Whether the idle runner sent its last result inline, and so takes the next cell that way.
    pub(super) is_runner_inline: bool,
}

pub(super) struct Interpreters {
    pub(super) main: Interpreter,
    others: BTreeMap<u32, Interpreter>,
}

impl Interpreter {
    fn new(context: u32) -> io::Result<Self> {
        let (idle_runner, backlog, has_leftovers, is_runner_inline) = Default::default();
        let fifos = Fifos::create(context)?;
        Ok(Self { idle_runner, backlog, fifos, has_leftovers, is_runner_inline })
    }

    pub(super) fn kill_idle_runner(&mut self) {
        if let Some(runner) = self.idle_runner.take() {
            let _ = kill_process(runner.pid, Signal::KILL);
            let _ = waitpid(Some(runner.pid), WaitOptions::empty());
        }
    }
}

impl Interpreters {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { main: Interpreter::new(0)?, others: BTreeMap::new() })
    }

    pub(super) fn get(&self, context: u32) -> Option<&Interpreter> {
        if context == 0 { Some(&self.main) } else { self.others.get(&context) }
    }

    pub(super) fn get_mut(&mut self, context: u32) -> io::Result<&mut Interpreter> {
        let found = if context == 0 { Some(&mut self.main) } else { self.others.get_mut(&context) };
        found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "there is no such context"))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Interpreter> {
        iter::once(&mut self.main).chain(self.others.values_mut())
    }
}

impl Supervisor {
    fn cell_runner(&self, run: &Run) -> Option<(&Interpreter, &Process)> {
        let interpreter = self.interpreters.get(run.context)?;
        Some((interpreter, interpreter.idle_runner.as_ref().filter(|it| it.job.is_none())?))
    }

    pub(crate) fn has_cell_runner(&self, run: &Run) -> bool {
        self.cell_runner(run).is_some()
    }

    /// If not, a cell's source must be in its file.
    pub(crate) fn takes_inline_cell(&self, run: &Run) -> bool {
        run.cell.is_some_and(|source| source.len() <= MAX_INLINE_CELL && !run.has_stdin)
            && (self.cell_runner(run))
                .is_some_and(|(it, runner)| it.is_runner_inline && !runner.had_cell_input)
    }

    /// Makes its directory and its FIFOs, for this user.
    pub(crate) fn open_context(&mut self, context: u32, account: &Account) -> io::Result<()> {
        let directory = paths::context_directory(context);
        access::as_root()?;
        fs::create_dir_all(&directory)?;
        lchown(paths::CONTEXTS, Some(0), Some(0))?;
        self.interpreters.others.insert(context, Interpreter::new(context)?);
        let [user, group] = account.ids.map(Some);
        let mut all = fifos::PATHS.iter().map(|path| paths::in_context(context, path));
        all.try_for_each(|path| lchown(&*path, user, group))?;
        lchown(directory, user, group)
    }

    /// Kills its runner and that one's children, also during a cell.
    pub(crate) fn reset_context(&mut self, context: u32, removes: bool) -> io::Result<()> {
        for task in self.tasks.values_mut() {
            if task.foreground().is_some_and(|it| it.is_cell() && it.context == context) {
                task.signal(libc::SIGKILL as u8);
            }
        }
        let interpreter = self.interpreters.get_mut(context)?;
        if let Some(runner) = &interpreter.idle_runner {
            sys::signal_group(runner.pid, libc::SIGKILL as u8);
        }
        interpreter.kill_idle_runner();
        (interpreter.backlog, interpreter.has_leftovers) = (Backlog::default(), true);
        if removes && self.interpreters.others.remove(&context).is_some() {
            access::as_root()?;
            fs::remove_dir_all(paths::context_directory(context))?;
        }
        Ok(())
    }
}
