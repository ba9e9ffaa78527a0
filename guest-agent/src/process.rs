//! Starts a program and holds our ends of its pipes.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{O_NOATIME, O_NONBLOCK};
use oncevm_protocol::{Ending, Exit, Program, paths};

use crate::sys;
use crate::system::USER;

pub(crate) struct Process {
    pub(crate) pid: libc::pid_t,
    pub(crate) stdin: Option<PipeWriter>,
    pub(crate) outputs: [PipeReader; 2],
    /// The other end of a runner's descriptor 3, from which it reads its job.
    pub(crate) job: Option<PipeWriter>,
    /// The other end of a runner's descriptor 4, to which it writes a byte when it is warm, and
    /// perhaps later its ending.
    pub(crate) ready: Option<PipeReader>,
    /// While these are open no pipe hangs up or breaks, so the exit is the only ending to handle.
    _far_ends: (PipeReader, PipeWriter, PipeWriter),
}

impl Process {
    pub(crate) fn start(program: &Program, is_runner: bool, processes: u32) -> io::Result<Self> {
        let (name, arguments) = program.arguments.split_first().ok_or(io::ErrorKind::NotFound)?;
        let (input, stdin) = users_pipe()?;
        let (stdout, output) = users_pipe()?;
        let (stderr, errors) = users_pipe()?;
        sys::set_flags(&stdin, O_NONBLOCK)?;
        sys::set_flags(&stdout, O_NONBLOCK | O_NOATIME)?;
        sys::set_flags(&stderr, O_NONBLOCK | O_NOATIME)?;

        let mut command = Command::new(name);
        command.args(arguments).env_clear().envs(program.environment.iter().cloned());
        command.current_dir(paths::WORKSPACE).uid(USER).gid(USER);
        command.stdin(input.try_clone()?).stdout(output.try_clone()?).stderr(errors.try_clone()?);

        let pipes = if is_runner { Some((users_pipe()?, users_pipe()?)) } else { None };
        pipes.iter().try_for_each(|(job, _)| sys::set_flags(&job.0, O_NOATIME))?;
        let passed = pipes.iter().flat_map(|(job, ready)| [job.0.as_raw_fd(), ready.1.as_raw_fd()]);
        sys::configure_child(&mut command, processes, passed.collect());
        let pid = command.spawn()?.id() as libc::pid_t;
        let (job, ready) = pipes.map(|(job, ready)| (job.1, ready.0)).unzip();
        Ok(Self {
            pid,
            stdin: Some(stdin),
            outputs: [stdout, stderr],
            job,
            ready,
            _far_ends: (input, output, errors),
        })
    }
}

/// Reads a runner's line of exit code and peak KiB.
pub(crate) fn parse_ending(line: &[u8]) -> Option<Exit> {
    let (code, peak_kib) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
    let peak_memory_bytes = peak_kib.parse::<u64>().ok()?.checked_mul(1024)?;
    Some(Exit { ending: Ending::Code(code.parse().ok()?), peak_memory_bytes })
}

/// Opening `/dev/stdout` opens the pipe anew, which only its owner may do.
fn users_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (mut reader, mut writer) = io::pipe()?;
    fchown(&reader, Some(USER), Some(USER))?;
    // A pipe keeps the page of its first write for the next.
    writer.write_all(&[0])?;
    reader.read_exact(&mut [0])?;
    Ok((reader, writer))
}
