//! Starts a program and holds our ends of its pipes.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use oncevm_protocol::{Program, paths};

use crate::sys;
use crate::system::USER;

pub(crate) struct Process {
    pub(crate) pid: libc::pid_t,
    pub(crate) stdin: Option<PipeWriter>,
    pub(crate) outputs: [PipeReader; 2],
    /// The other end of a runner's descriptor 3, from which it reads its job.
    pub(crate) job: Option<PipeWriter>,
    /// The other end of a runner's descriptor 4, to which it writes a byte when it is warm.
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
        sys::set_nonblocking(&stdin)?;
        sys::set_nonblocking(&stdout)?;
        sys::set_nonblocking(&stderr)?;

        let mut command = Command::new(name);
        command.args(arguments).env_clear().envs(program.environment.iter().cloned());
        command.current_dir(paths::WORKSPACE).uid(USER).gid(USER);
        command.stdin(input.try_clone()?).stdout(output.try_clone()?).stderr(errors.try_clone()?);

        let pipes = if is_runner { Some((users_pipe()?, io::pipe()?)) } else { None };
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

/// Opening `/dev/stdout` opens the pipe anew, which only its owner may do.
fn users_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (mut reader, mut writer) = io::pipe()?;
    fchown(&reader, Some(USER), Some(USER))?;
    // A pipe keeps the page of its first write for the next.
    writer.write_all(&[0])?;
    reader.read_exact(&mut [0])?;
    Ok((reader, writer))
}
