//! Prepares a VM for the cases of a batch, and keeps moving bytes out of each case's time.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use oncevm_protocol::{Batch, CaseStart, MAX_CHUNK, Program, paths};
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use rustix::process::{Resource, Rlimit, prlimit, setrlimit};

use super::Supervisor;
use super::process::{Process, Streams};
use super::task::{Output, Task};
use crate::files::access;
use crate::warm_up;

/// Solutions recurse deeply, and judges allow that.
const STACK: Rlimit = Rlimit { current: Some(256 << 20), maximum: None };
/// Small enough that a pipe can always have twice the size.
const MAX_HELD_BYTES: u64 = 64 << 20;
/// How soon a process that has little left to do may be asleep.
const FIRST_LOOK: Duration = Duration::from_millis(1);

pub(super) struct Cases {
    preloaded: Option<Process>,
    /// Whether the process that waits has pipes that are large enough.
    is_waiting: bool,
    held_bytes: u64,
}

impl Supervisor {
    pub(crate) fn prepare_batch(&mut self, batch: &Batch) -> io::Result<()> {
        // A compiler may have left these.
        access::as_user()?;
        let _ = [paths::RESULT, paths::ERROR].map(fs::remove_file);
        self.interpreters.main.has_leftovers = false;

        access::as_root()?;
        setrlimit(Resource::Stack, STACK)?;
        let mut preloaded = None;
        match (&batch.start, &mut self.interpreters.main.idle_runner) {
            (CaseStart::Runner { takes_batches }, Some(runner)) => {
                prlimit(Some(runner.pid), Resource::Stack, STACK)?;
                if *takes_batches {
                    announce_batch(runner)?;
                }
            }
            (CaseStart::Preloaded(program), _) => preloaded = self.preload(program)?,
            _ => self.kill_idle_runner(),
        }
        let held_bytes = batch.held_bytes.min(MAX_HELD_BYTES);
        let waiting = preloaded.as_mut().or(self.interpreters.main.idle_runner.as_mut());
        let is_waiting = waiting.map(|it| enlarge_outputs(it, held_bytes)).transpose()?.is_some();
        self.cases = Some(Cases { preloaded, is_waiting, held_bytes });
        Ok(())
    }

    /// `None` if the program cannot be loaded. Each case then shows why.
    fn preload(&mut self, program: &Program) -> io::Result<Option<Process>> {
        let account = self.users.of_program(program)?;
        let started = Process::start(program, true, Streams::Case, &account);
        access::as_root()?;
        let is_ready = |process: &mut Process| {
            process.await_ready().is_some()
                && warm_up::wait_until_asleep(process.pid, FIRST_LOOK).is_ok()
                && warm_up::prepare(process.pid, false).is_ok()
        };
        Ok(started.ok().take_if(is_ready))
    }
}

impl Cases {
    /// Lets the preloaded program go on, if there is one.
    pub(super) fn take_preloaded(&mut self) -> Option<Process> {
        let mut process = self.preloaded.take()?;
        process.tell_runner("\n");
        Some(process)
    }

    /// Call it when the case has its process.
    pub(super) fn begin(&self, task: &mut Task) -> io::Result<()> {
        let (Some(process), Output::Foreground(output)) = (&mut task.process, &mut task.output)
        else {
            return Ok(());
        };
        if !self.is_waiting {
            enlarge_outputs(process, self.held_bytes)?;
        }
        // A runner's notes must be in order with its output.
        output.held_bytes = output.runner_mode.is_none().then_some(self.held_bytes);
        process.stdin.as_ref().map_or(Ok(()), |pipe| fill_input(&pipe.file))
    }
}

/// A runner that can makes [`paths::STDIN`] its input, and then needs no pipe.
fn announce_batch(runner: &mut Process) -> io::Result<()> {
    runner.tell_runner("batch\n");
    warm_up::wait_until_asleep(runner.pid, FIRST_LOOK)?;
    if fs::read_link(format!("/proc/{}/fd/0", runner.pid))? == Path::new(paths::STDIN) {
        runner.stdin = None;
    }
    Ok(())
}

/// Small writes may leave a pipe's pages half empty.
fn enlarge_outputs(process: &mut Process, held_bytes: u64) -> io::Result<()> {
    let size = 2 * held_bytes as usize + MAX_CHUNK;
    process.max_pipe = process.max_pipe.max(size);
    process.outputs.iter().try_for_each(|pipe| Ok(fcntl_setpipe_size(&pipe.file, size).map(drop)?))
}

/// Gives the pipe all of the case's input at once. No byte is copied.
fn fill_input(pipe: &File) -> io::Result<()> {
    let input = File::open(paths::STDIN)?;
    let mut left = input.metadata()?.len() as usize;
    if left > MAX_CHUNK {
        fcntl_setpipe_size(pipe, left)?;
    }
    while left > 0 {
        match splice(&input, None, pipe, None, left, SpliceFlags::NONBLOCK)? {
            0 => break,
            count => left -= count,
        }
    }
    Ok(())
}
