//! The audit log: one line of JSON as a run, a sandbox or a use of a grant starts, and one as it ends.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use oncevm_executor::{Admitted, Run, Sandbox, Stage, Use};
use serde::Serialize;
use serde_json::{Value, json};

use super::call::Caller;
use super::config::Audit;

const FORMAT: u32 = 1;
const LONGEST_ERROR_TYPE: usize = 200;

pub(super) struct AuditLog {
    path: PathBuf,
    hash_only: bool,
    sync: bool,
    file: Mutex<File>,
}

impl AuditLog {
    pub(super) fn open(Audit { path, hash_only, sync }: &Audit) -> Result<Self, String> {
        let file = open(path)
            .map_err(|error| format!("cannot open the audit log {}: {error}", path.display()))?;
        Ok(Self { path: path.clone(), hash_only: *hash_only, sync: *sync, file: Mutex::new(file) })
    }

    pub(super) fn start(
        &self,
        caller: &Caller,
        job: &Admitted,
        trace_id: Option<String>,
    ) -> io::Result<()> {
        self.append("start", job.id, caller.tenant.as_deref(), self.describe(caller, job, trace_id))
    }

    /// A background process has no limits, and no record of its end.
    pub(super) fn spawn(&self, caller: &Caller, job: &Admitted) -> io::Result<()> {
        let mut details = self.describe(caller, job, None);
        details["limits"] = Value::Null;
        self.append("spawn", job.id, caller.tenant.as_deref(), details)
    }

    pub(super) fn sandbox_start(
        &self,
        caller: &Caller,
        sandbox: &Sandbox,
        parent: Option<&str>,
    ) -> io::Result<()> {
        let details = json!({
            "peer": caller.peer,
            "image": sandbox.image(),
            "image_name": sandbox.image_name(),
            "packages": sandbox.packages(),
            "grants": sandbox.grants(),
            "parent": parent,
            "labels": sandbox.labels(),
        });
        self.append("sandbox_start", sandbox.id(), caller.tenant.as_deref(), details)
    }

    pub(super) fn sandbox_end(&self, caller: &Caller, id: &str, reason: &str) -> io::Result<()> {
        self.append("sandbox_end", id, caller.tenant.as_deref(), json!({"reason": reason}))
    }

    pub(super) fn grant_use(&self, used: &Use, details: &Value) -> io::Result<()> {
        let event = if matches!(used.stage, Stage::Ended { .. }) { "use_end" } else { "use" };
        let id = used.holder.run.as_ref().or(used.holder.sandbox.as_ref());
        let tenant = Some(&*used.holder.tenant).filter(|name| !name.is_empty());
        self.append(event, id, tenant, details.clone())
    }

    pub(super) fn port(&self, caller: &Caller, sandbox: &str, details: Value) -> io::Result<()> {
        self.append("port", sandbox, caller.tenant.as_deref(), details)
    }

    fn describe(&self, caller: &Caller, job: &Admitted, trace_id: Option<String>) -> Value {
        let hash = |bytes| format!("blake3:{}", blake3::hash(bytes));
        let ms = |time: Duration| time.as_millis() as u64;
        let mut details = json!({
            "peer": caller.peer,
            "trace_id": trace_id,
            "image": job.image,
            "image_name": job.image_name,
            "sandbox": job.sandbox,
            "packages": job.packages,
            "volume": job.volume,
            "mode": job.mode.name(),
            "entrypoint": job.entrypoint,
            "code_hash": job.code.map(hash),
            "args_hash": hash(json!(job.args).to_string().as_bytes()),
            "grants": job.grants,
            "limits": {
                "wall_ms": ms(job.wall_time),
                "cpu_ms": job.cpu_time.map(ms),
                "compile_ms": ms(job.compile_time),
                "output_bytes": job.output_bytes,
            },
            "labels": job.labels,
        });
        if !self.hash_only {
            details["code"] = json!(job.code.map(String::from_utf8_lossy));
            details["args"] = json!(job.args);
        }
        details
    }

    /// `run` is `None` if the host failed after the start was written.
    pub(super) fn end(&self, caller: &Caller, id: &str, run: Option<&Run>) -> io::Result<()> {
        let details = run.map_or(json!({"status": "host_error"}), |run| {
            let kind = run.error.as_ref().map(|error| error.kind.chars().take(LONGEST_ERROR_TYPE));
            json!({
                "status": run.status,
                "exit_code": run.exit_code,
                "signal": run.signal,
                "error_type": kind.map(String::from_iter),
                "usage": run.usage,
            })
        });
        self.append("end", id, caller.tenant.as_deref(), details)
    }

    fn append(
        &self,
        event: &str,
        id: impl Serialize,
        tenant: Option<&str>,
        mut details: Value,
    ) -> io::Result<()> {
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let mut record =
            json!({"format": FORMAT, "event": event, "time": time, "id": id, "tenant": tenant});
        if let (Some(record), Some(details)) = (record.as_object_mut(), details.as_object_mut()) {
            record.append(details);
        }
        let mut line = one_line(&record);

        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let mut ours = file.metadata()?;
        let is_ours = |named: fs::Metadata| (named.dev(), named.ino()) == (ours.dev(), ours.ino());
        if !fs::metadata(&self.path).is_ok_and(is_ours) {
            *file = open(&self.path)?;
            ours = file.metadata()?;
        }
        // A crash or a full disk may have left half a record, which must not spoil this one.
        let mut last = [b'\n'];
        if let Some(offset) = ours.len().checked_sub(1) {
            file.read_at(&mut last, offset)?;
        }
        if last != [b'\n'] {
            line.insert(0, '\n');
        }
        file.write_all(line.as_bytes())?;
        if self.sync { file.sync_data() } else { Ok(()) }
    }
}

fn open(path: &std::path::Path) -> io::Result<File> {
    File::options().create(true).append(true).read(true).mode(0o600).open(path)
}

/// JSON leaves alone some characters that other readers take for a line break or a terminal command.
fn one_line(record: &Value) -> String {
    let mut line = String::new();
    for character in record.to_string().chars() {
        match character {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' => {
                line += &format!("\\u{:04x}", u32::from(character));
            }
            _ => line.push(character),
        }
    }
    line + "\n"
}
