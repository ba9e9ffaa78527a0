//! Runs build tools. They are killed if this process dies, and errors include their output.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use super::tools::search_path;
use crate::Error;

const KEPT_LINES: usize = 25;
const MAX_LINE_BYTES: u64 = 2000;
/// The messages of libc for a full disk. Programs run in the C locale.
pub(crate) const DISK_FULL_MESSAGES: [&str; 2] = ["No space left on device", "Disk quota exceeded"];
/// Some programs fail silently. With less free space than this, we blame the disk.
const NEARLY_FULL_BYTES: u64 = 256 << 10;

/// A command that starts in `dir` and keeps its temporary files there. It inherits neither our
/// environment nor our umask: `MAKEFLAGS`, `ARCH` or a umask of 077 would change what is built.
pub(crate) fn command(program: impl AsRef<OsStr>, dir: &Path) -> Command {
    let mut command = with_default_umask(program);
    command.current_dir(dir).env_clear().env("PATH", search_path()).env("LC_ALL", "C");
    command.env("HOME", dir).env("TMPDIR", dir);
    command
}

pub(crate) fn with_default_umask(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "umask 022 && exec \"$@\"", "sh"]).arg(program);
    command
}

/// Runs `command` to its end. `action` completes the sentence "cannot …".
pub(crate) fn run(action: &str, command: &mut Command) -> Result<(), Error> {
    run_watching(action, command, |_| {})
}

/// Like [`run`], and passes each line of output to `on_line`.
pub(crate) fn run_watching(
    action: &str,
    command: &mut Command,
    mut on_line: impl FnMut(&str),
) -> Result<(), Error> {
    run_filtering(action, command, |line| {
        on_line(line);
        true
    })
}

/// Like [`run`], but an error shows only the lines that `is_kept` accepts.
pub(crate) fn run_filtering(
    action: &str,
    command: &mut Command,
    mut is_kept: impl FnMut(&str) -> bool,
) -> Result<(), Error> {
    // Kept in memory: a log file would be lost just when the disk fills.
    let mut last_lines = VecDeque::new();
    let mut reported_full_disk = false;
    let status = supervise(command, |line| {
        if !is_kept(line) {
            return;
        }
        reported_full_disk |= DISK_FULL_MESSAGES.iter().any(|message| line.contains(message));
        if last_lines.len() == KEPT_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(format!("\n  {line}"));
    });
    let action = action.to_owned();
    match status {
        Err(cause) => Err(Error::Io { action, cause }),
        Ok(status) if status.success() => Ok(()),
        Ok(_) if reported_full_disk || command.get_current_dir().is_some_and(is_nearly_full) => {
            Err(Error::DiskFull { action })
        }
        Ok(status) => Err(Error::Build {
            action,
            detail: format!("{status}{}", String::from_iter(last_lines)),
        }),
    }
}

fn is_nearly_full(dir: &Path) -> bool {
    rustix::fs::statvfs(dir)
        .is_ok_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) < NEARLY_FULL_BYTES)
}

/// Spawns `command` in a watchdog's process group, with stdout and stderr in one pipe.
pub(crate) fn spawn_watched(
    command: &mut Command,
) -> io::Result<(Watchdog, Child, io::PipeReader)> {
    // A stopped group gets SIGHUP when we die, which must not end the watchdog first.
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", "trap '' HUP INT TERM; read -r line; kill -s KILL 0"]).env_clear();
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let watchdog = Watchdog(shell.process_group(0).spawn()?);

    let (reader, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let spawned = command.process_group(watchdog.0.id().cast_signed()).spawn();
    // The command holds copies of the pipe's writing end, which would keep it open for ever.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    Ok((watchdog, spawned?, reader))
}

fn supervise(command: &mut Command, mut on_line: impl FnMut(&str)) -> io::Result<ExitStatus> {
    let (_watchdog, mut child, reader) = spawn_watched(command)?;
    let mut reader = BufReader::new(reader);
    let mut line = Vec::new();
    while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        on_line(String::from_utf8_lossy(&line).trim_end());
        line.clear();
    }
    child.wait()
}

/// A process group leader that kills its group on drop, or when its stdin closes because this
/// process has died. `PR_SET_PDEATHSIG` would reach `make` but not its compilers.
pub(crate) struct Watchdog(Child);

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked has a copy of the pipe.
        if let Some(mut stdin) = self.0.stdin.take() {
            let _ = stdin.write_all(b"\n");
        }
        let _ = self.0.wait();
    }
}
