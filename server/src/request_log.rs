//! The request log: a line of JSON for each request, written when its response has ended.

use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use axum::http::Request;
use serde_json::json;

use crate::config::Config;
use crate::log::log;
use crate::util::lock;

/// A log that cannot keep up loses the lines beyond these, and never delays a request.
const MAX_WAITING: usize = 8192;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PATH_CHARS: usize = 300;

pub(crate) struct RequestLog {
    /// `None` asks the writer to end.
    lines: SyncSender<Option<String>>,
    lost: Arc<AtomicU64>,
    /// Closed when the writer has ended.
    ended: Mutex<Receiver<()>>,
}

/// A request under way. Dropping it writes its line, also if the client has left.
pub(crate) struct Entry {
    log: Arc<RequestLog>,
    began: (SystemTime, Instant),
    peer: SocketAddr,
    method: String,
    path: String,
    pub(crate) tenant: OnceLock<String>,
    /// The status, and a problem's code.
    pub(crate) outcome: OnceLock<(u16, Option<&'static str>)>,
}

impl RequestLog {
    /// `None` if the configuration has no such log.
    pub(crate) fn open(config: &Config) -> Result<Option<Arc<Self>>> {
        let Some(section) = &config.request_log else { return Ok(None) };
        let out: Box<dyn Write + Send> = match section.file() {
            None => Box::new(io::stdout()),
            Some(path) => Box::new(
                (File::options().create(true).append(true).mode(0o600).open(path))
                    .with_context(|| format!("cannot open the request log {}", path.display()))?,
            ),
        };
        let ((lines, waiting), lost) = (mpsc::sync_channel(MAX_WAITING), Arc::default());
        let (counter, (running, ended)) = (Arc::clone(&lost), mpsc::channel());
        thread::Builder::new().name("oncevm-requests".into()).spawn(move || {
            write_all(&waiting, out, &counter);
            drop(running);
        })?;
        Ok(Some(Arc::new(Self { lines, lost, ended: ended.into() })))
    }

    pub(crate) fn begin<B>(self: Arc<Self>, request: &Request<B>, peer: SocketAddr) -> Arc<Entry> {
        Arc::new(Entry {
            log: self,
            began: (SystemTime::now(), Instant::now()),
            peer,
            method: request.method().as_str().chars().take(MAX_PATH_CHARS).collect(),
            // A query may name a tenant's files.
            path: request.uri().path().chars().take(MAX_PATH_CHARS).collect(),
            tenant: OnceLock::new(),
            outcome: OnceLock::new(),
        })
    }

    /// Waits until the lines so far are written, unless the writer is stuck or far behind.
    pub(crate) fn close(&self) {
        if self.lines.try_send(None).is_ok() {
            let _ = lock(&self.ended).recv_timeout(CLOSE_TIMEOUT);
        }
    }
}

fn write_all(lines: &Receiver<Option<String>>, mut out: impl Write, lost: &AtomicU64) {
    let mut is_failing = false;
    while let Ok(Some(line)) = lines.recv() {
        let written = out.write_all(line.as_bytes());
        match &written {
            Err(error) => {
                lost.fetch_add(1, Ordering::Relaxed);
                if !is_failing {
                    log(format_args!("cannot write the request log: {error}"));
                }
            }
            Ok(()) => {
                if let count @ 1.. = lost.swap(0, Ordering::Relaxed) {
                    log(format_args!("the request log has lost {count} lines"));
                }
            }
        }
        is_failing = written.is_err();
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let (status, code) = self.outcome.get().copied().unzip();
        let record = json!({
            "time": humantime::format_rfc3339_micros(self.began.0).to_string(),
            "peer": self.peer,
            "tenant": self.tenant.get(),
            "method": self.method,
            "path": self.path,
            "status": status,
            "code": code.flatten(),
            "ms": self.began.1.elapsed().as_micros() as f64 / 1000.0,
        });
        if self.log.lines.try_send(Some(crate::audit::one_line(&record))).is_err() {
            self.log.lost.fetch_add(1, Ordering::Relaxed);
        }
    }
}
