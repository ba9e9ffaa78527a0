//! The stream of a process's events.

use std::sync::Arc;

use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, stream};
use oncevm_executor::{Attachment, Process, ProcessOutput};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::Instant;

use super::rpc::{Call, time_to_wait};
use crate::e2b::network;
use crate::http::Problem;
use crate::sandboxes::Entry;

/// How much of a process's last output is searched for the cause of its failure.
const TAIL_BYTES: usize = 16 << 10;

pub(super) struct Follower {
    entry: Arc<Entry>,
    process: Process,
    attachment: Attachment,
    tail: Vec<u8>,
    /// The task that kills the process at its timeout.
    pub(super) timer: Option<AbortHandle>,
    _permit: OwnedSemaphorePermit,
}

impl Follower {
    pub(super) fn new(
        entry: Arc<Entry>,
        process: Process,
        _permit: OwnedSemaphorePermit,
    ) -> Result<Self, Problem> {
        Ok(Self {
            attachment: process.attach()?,
            entry,
            process,
            tail: Vec::new(),
            timer: None,
            _permit,
        })
    }

    /// If the client leaves, the process goes on.
    pub(super) fn respond(self, call: Call) -> Response {
        let (start, deadline) = (json!({"start": {"pid": self.process.pid()}}), call.deadline);
        let rest = stream::try_unfold(Some(self), move |follower| async move {
            let Some(mut follower) = follower else { return Ok(None) };
            let (events, has_ended) = follower.next(deadline).await?;
            if has_ended {
                follower.finish();
                return Ok(Some((events, None)));
            }
            Ok(Some((events, Some(follower))))
        });
        let wrap = |events: Vec<Value>| events.into_iter().map(|it| json!({"event": it})).collect();
        call.respond(
            stream::iter([Ok(vec![start])]).chain(rest).map(move |events| events.map(wrap)),
        )
    }

    async fn next(&mut self, deadline: Option<Instant>) -> Result<(Vec<Value>, bool), Problem> {
        let output = self.attachment.read_async(time_to_wait(deadline)?).await?;
        if output.signal.is_some() {
            // One that was killed at its timeout must look like a timeout.
            time_to_wait(deadline)?;
        }
        let [out, err] =
            if self.process.has_terminal() { ["pty"; 2] } else { ["stdout", "stderr"] };
        let data =
            |name: &str, bytes: &[u8]| json!({"data": {name: BASE64_STANDARD.encode(bytes)}});
        let mut events = Vec::new();
        if output.has_gap {
            events.push(data(err, b"oncevm: output was dropped while no client was reading it\n"));
        }
        for (name, bytes) in [(out, &output.stdout), (err, &output.stderr)] {
            events.extend((!bytes.is_empty()).then(|| data(name, bytes)));
            self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        }
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        if output.exit_code.is_some_and(|code| code != 0) {
            let hint = network::hint(&self.entry.sandbox, &String::from_utf8_lossy(&self.tail));
            events.extend(hint.map(|line| data(err, line.as_bytes())));
        }
        events.extend(ending(&output));
        if events.is_empty() {
            events.push(json!({"keepalive": {}}));
        }
        Ok((events, output.has_ended()))
    }

    /// Forgets the process, once its last reader has had all of its output.
    fn finish(self) {
        let Self { entry, process, attachment, timer, .. } = self;
        timer.inspect(AbortHandle::abort);
        drop(attachment);
        if !process.is_attached() {
            spawn_blocking(move || entry.sandbox.remove_process(process.id()));
        }
    }
}

fn ending(output: &ProcessOutput) -> Option<Value> {
    let (code, status) = match (output.exit_code, output.signal) {
        (Some(code), _) => (code, format!("exit status {code}")),
        (None, Some(9)) => (-1, "signal: killed".into()),
        (None, signal) => (-1, format!("signal: {}", signal?)),
    };
    let error = (code != 0).then_some(&status);
    Some(json!({"end": {"exitCode": code, "exited": code >= 0, "status": status, "error": error}}))
}
