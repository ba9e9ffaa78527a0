//! Runs a package manager on the host, with the user's settings and within a volume's limits.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use super::staging::{COPIES, DOWNLOAD_TIMEOUT, Size, Staging};
use crate::Error;
use crate::error::Context;
use crate::host::process::{self, DISK_FULL_MESSAGES};
use crate::host::tools::{self, Tool};

const KEPT_LINES: usize = 20;
const MAX_LINE_BYTES: u64 = 600;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const SIZE_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// Network error messages of pip, npm, RubyGems and Go. These are not the requester's fault.
const NETWORK_MESSAGES: [&str; 16] = [
    "NewConnectionError",
    "ConnectTimeoutError",
    "ReadTimeoutError",
    "ProxyError",
    "SSLError",
    "ECONNREFUSED",
    "ECONNRESET",
    "ENOTFOUND",
    "EAI_AGAIN",
    "ENETUNREACH",
    "ETIMEDOUT",
    "_CERT",
    "cannot reach a gem source",
    "dial tcp",
    "proxyconnect",
    "x509:",
];

/// The last lines of a client's output.
pub(super) struct Outcome {
    pub(super) succeeded: bool,
    pub(super) lines: Vec<String>,
}

impl Staging<'_> {
    /// Unlike a build's programs, a client inherits our environment, which has its settings.
    pub(super) fn client(&self, tool: Tool) -> Result<Command, Error> {
        self.client_at(tool, tool.as_ref())
    }

    /// Like [`Self::client`], for a `program` that takes the place of the host's own.
    pub(super) fn client_at(&self, tool: Tool, program: &Path) -> Result<Command, Error> {
        tools::require(&[tool, tools::MKFS])?;
        let mut command = process::with_default_umask(program);
        command.current_dir(self.dir("client")?).env("TMPDIR", self.dir("tmp")?);
        command.env("PATH", tools::search_path()).env("LC_ALL", "C.UTF-8").env("NO_COLOR", "1");
        Ok(command)
    }

    /// Runs a client that must succeed, and returns its last lines.
    pub(super) fn download(&self, name: &str, command: &mut Command) -> Result<Vec<String>, Error> {
        let outcome = self.try_client(name, command)?;
        if outcome.succeeded { Ok(outcome.lines) } else { Err(self.failure(name, &outcome)) }
    }

    /// Runs a client that may fail. Only an exceeded limit or a host problem is an error.
    pub(super) fn try_client(&self, name: &str, command: &mut Command) -> Result<Outcome, Error> {
        let deadline = Instant::now() + self.time_left.get();
        let outcome = self.supervise(command, deadline)?;
        self.time_left.set(deadline.saturating_duration_since(Instant::now()));
        let mentions = |messages: &[&str]| {
            outcome.lines.iter().any(|line| messages.iter().any(|it| line.contains(it)))
        };
        let action = format!("download packages with {name}");
        if outcome.succeeded {
            Ok(outcome)
        } else if mentions(&DISK_FULL_MESSAGES) || mentions(&["ENOSPC", "no space left on device"])
        {
            Err(Error::DiskFull { action })
        } else if mentions(&NETWORK_MESSAGES) {
            let detail = format!("the registry cannot be reached{}", self.format_output(&outcome));
            Err(Error::Build { action, detail })
        } else {
            Ok(outcome)
        }
    }

    pub(super) fn failure(&self, name: &str, outcome: &Outcome) -> Error {
        self.request_error(format!("{name} cannot install them:{}", self.format_output(outcome)))
    }

    fn format_output(&self, outcome: &Outcome) -> String {
        let work = self.work.to_string_lossy();
        let show = |line: &String| format!("\n  {}", redact_urls(&line.replace(&*work, "")));
        outcome.lines.iter().map(show).collect()
    }

    pub(super) fn supervise(
        &self,
        command: &mut Command,
        deadline: Instant,
    ) -> Result<Outcome, Error> {
        let limit = Size { bytes: COPIES * self.limit.bytes, files: COPIES * self.limit.files };
        let verb = "run a client in";
        let (watchdog, mut child, reader) =
            process::spawn_watched(command).context(verb, &self.work)?;

        thread::scope(|scope| {
            let lines = scope.spawn(|| last_lines(reader));
            let mut next_size_check = Instant::now() + SIZE_CHECK_INTERVAL;
            let status = loop {
                let now = Instant::now();
                match child.try_wait().context(verb, &self.work).transpose() {
                    Some(status) => break status,
                    None if now > deadline => {
                        let minutes = DOWNLOAD_TIMEOUT.as_secs() / 60;
                        let problem = format!("downloading took over {minutes} minutes");
                        break Err(self.request_error(problem));
                    }
                    None if now < next_size_check => thread::sleep(POLL_INTERVAL),
                    None if Size::of(&self.work).exceeds(limit) => break Err(self.too_large()),
                    None => {
                        next_size_check = Instant::now() + SIZE_CHECK_INTERVAL + now.elapsed() * 4
                    }
                }
            };
            drop(watchdog);
            let _ = child.wait();
            Ok(Outcome { succeeded: status?.success(), lines: lines.join().unwrap_or_default() })
        })
    }
}

fn last_lines(output: impl Read) -> Vec<String> {
    let (mut output, mut lines, mut line) = (BufReader::new(output), VecDeque::new(), Vec::new());
    while output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
        if !line.ends_with(b"\n") {
            let _ = output.skip_until(b'\n');
        }
        let text = String::from_utf8_lossy(&line).replace(char::is_control, " ");
        if !text.trim().is_empty() {
            lines.push_back(text.trim_end().to_owned());
        }
        if lines.len() > KEPT_LINES {
            lines.pop_front();
        }
        line.clear();
    }
    lines.into()
}

/// Redacts URLs: messages go to the requester, and a registry URL may hold the operator's token.
pub(super) fn redact_urls(line: &str) -> String {
    let words = line.split(' ').map(|word| if word.contains("://") { "<address>" } else { word });
    words.collect::<Vec<_>>().join(" ")
}
