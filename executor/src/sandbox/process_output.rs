//! Reads a background process's output. The guest keeps it, so an abandoned read loses nothing.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oncevm_protocol::{Exit, MAX_PROGRESS, Request};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::guest::{Answer, Session};
use crate::result::output::whole_characters;
use crate::scheduler::Scheduler;

/// One read returns at most this much of each stream.
const MAX_READ: usize = 1 << 20;

/// A position in a process's two output streams. The default is their start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct OutputOffset {
    /// The number of bytes of standard output before it.
    pub stdout: u64,
    /// The number of bytes of standard error before it.
    pub stderr: u64,
}

impl OutputOffset {
    /// The position after this many bytes of each stream.
    pub fn new(stdout: u64, stderr: u64) -> Self {
        Self { stdout, stderr }
    }
}

/// A [`crate::Process`]'s output from some offset on, and its exit status if it has ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessOutput {
    /// More of its standard output, or of its terminal's. No character is split.
    pub stdout: Vec<u8>,
    /// More of its standard error.
    pub stderr: Vec<u8>,
    /// Whether output between the offset and this was dropped. The last 1 MiB of each is kept.
    pub has_gap: bool,
    /// The offset for the next read.
    pub next_offset: OutputOffset,
    /// Its exit code, once it has exited and no output follows this.
    pub exit_code: Option<i32>,
    /// The signal that killed it, once no output follows this.
    pub signal: Option<i32>,
}

impl ProcessOutput {
    /// Whether the process has ended and no output follows this.
    pub fn has_ended(&self) -> bool {
        self.exit_code.is_some() || self.signal.is_some()
    }
}

/// What earlier reads have recorded about a process.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct ReadState {
    /// Where a read without an offset starts.
    pub(super) offset: OutputOffset,
    /// How it ended, and the final offset of its output.
    pub(super) end: Option<(Exit, OutputOffset)>,
}

/// Fetches the output that the guest has. It waits only while there is nothing to return.
pub(crate) async fn fetch(
    scheduler: &Scheduler,
    session: &Arc<Session>,
    process: u32,
    from: OutputOffset,
    timeout: Duration,
) -> Result<(ProcessOutput, Option<Exit>), Error> {
    let (mut offsets, started) = ([from.stdout, from.stderr], Instant::now());
    let (mut bytes, mut has_gap, mut exit) = ([Vec::new(), Vec::new()], false, None);
    let has_text = |bytes: &[Vec<u8>; 2]| bytes.iter().any(|it| whole_characters(it) > 0);
    for _ in 0..MAX_READ / MAX_PROGRESS {
        let left = timeout.saturating_sub(started.elapsed());
        let waits = !has_text(&bytes) && !left.is_zero();
        let pending = session.request(Request::ReadOutput { process, offsets, waits })?;
        if waits && !scheduler.wait_for(&pending, left).await? {
            session.send(Request::Close(pending.tag()))?;
        }
        scheduler.wait_for(&pending, Duration::MAX).await?;
        let (outputs, dropped, ending) = match pending.answer() {
            Ok(Answer::Progress { outputs, dropped, exit }) => (outputs, dropped, exit),
            Ok(_) => return Err(session.out_of_turn()),
            Err(Error::Guest { kind: ErrorKind::InvalidInput, problem }) => {
                return Err(Error::invalid("offset", problem));
            }
            Err(error) => return Err(error),
        };
        // A gap must be at the start of a read's output, so leave this one for the next read.
        if (0..2).any(|index| dropped[index] > 0 && whole_characters(&bytes[index]) > 0) {
            break;
        }
        for (index, more) in outputs.iter().enumerate() {
            if dropped[index] > 0 {
                has_gap = true;
                bytes[index].clear();
            }
            let next = offsets[index].checked_add(dropped[index]);
            let next = next.and_then(|it| it.checked_add(more.len() as u64));
            offsets[index] = next.ok_or_else(|| session.broken("an impossible offset"))?;
            bytes[index].extend(more);
        }
        exit = ending;
        let has_more = outputs.iter().any(|it| it.len() >= MAX_PROGRESS);
        if exit.is_some() || (!has_more && (!waits || has_text(&bytes))) {
            break;
        }
    }
    if exit.is_none() {
        for (bytes, offset) in bytes.iter_mut().zip(&mut offsets) {
            *offset -= bytes.split_off(whole_characters(bytes)).len() as u64;
        }
    }
    let ([stdout, stderr], next_offset) = (bytes, OutputOffset::new(offsets[0], offsets[1]));
    Ok((ProcessOutput { stdout, stderr, has_gap, next_offset, ..ProcessOutput::default() }, exit))
}
