//! The audit log: a line of JSON at the start and the end of each run, sandbox and use of a grant.

mod file;

use std::io;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oncevm_executor::{Admitted, Error, Run, Sandbox, Stage, Use};
use serde::Serialize;
use serde_json::{Value, json};

use self::file::LogFile;
pub(crate) use self::file::QuotaExceeded;
use crate::caller::Caller;
use crate::config::{Audit, Config};

const FORMAT: u32 = 1;
const MAX_ERROR_TYPE_CHARS: usize = 200;
/// Text whose JSON is shorter than this is never written as Base64.
const SHORT_TEXT: usize = 4096;

/// What a sandbox was started from.
pub(crate) enum Origin {
    Image,
    /// The sandbox with this id.
    Fork(String),
    Snapshot(String),
    Resumed,
}

impl Origin {
    pub(crate) fn parent(&self) -> Option<&str> {
        if let Self::Fork(id) = self { Some(id) } else { None }
    }
}

pub(crate) struct AuditLog {
    hash_only: bool,
    file: LogFile,
}

impl AuditLog {
    pub(crate) fn open(audit: &Audit, config: &Config) -> anyhow::Result<Self> {
        let file = LogFile::open(audit, config)
            .with_context(|| format!("cannot open the audit log {}", audit.path.display()))?;
        Ok(Self { hash_only: audit.hash_only, file })
    }

    pub(crate) fn set_tenants(&self, config: &Config) {
        self.file.set_tenants(config);
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.file.is_failing()
    }

    /// Checks for a full disk, and retries after a failure. A service that is not ready gets no
    /// requests, so it would otherwise never recover.
    pub(crate) fn check_writable(&self) {
        if self.file.check_space() && self.file.is_failing() {
            let _ = self.append("resumed", Value::Null, None, json!({}));
        }
    }

    pub(crate) fn run_start(
        &self,
        caller: &Caller,
        job: &Admitted,
        trace_id: Option<String>,
    ) -> io::Result<()> {
        let details = self.job_details(caller, job, trace_id);
        self.append("start", job.id, caller.tenant.as_deref(), details)
    }

    /// A background process has no limits, and no record of its end.
    pub(crate) fn spawn(&self, caller: &Caller, job: &Admitted) -> io::Result<()> {
        let mut details = self.job_details(caller, job, None);
        details["limits"] = Value::Null;
        self.append("spawn", job.id, caller.tenant.as_deref(), details)
    }

    pub(crate) fn sandbox_start(
        &self,
        caller: &Caller,
        sandbox: &Sandbox,
        origin: &Origin,
    ) -> io::Result<()> {
        let mut details = json!({
            "peer": caller.peer,
            "image": sandbox.image(),
            "image_name": sandbox.image_name(),
            "packages": sandbox.packages(),
            "grants": sandbox.grants(),
            "parent": origin.parent(),
            "labels": sandbox.labels(),
        });
        match origin {
            Origin::Snapshot(name) => details["snapshot"] = json!(name.to_ascii_lowercase()),
            Origin::Resumed => details["resumed"] = json!(true),
            Origin::Image | Origin::Fork(_) => {}
        }
        self.append("sandbox_start", sandbox.id(), caller.tenant.as_deref(), details)
    }

    pub(crate) fn sandbox_end(&self, tenant: Option<&str>, sandbox: &Sandbox) -> io::Result<()> {
        let cpu_ms = sandbox.cpu_time().as_millis() as u64;
        let details = json!({"reason": sandbox.ending().unwrap_or_default(), "cpu_ms": cpu_ms});
        self.append("sandbox_end", sandbox.id(), tenant, details)
    }

    /// A snapshot is about to be saved, or a snapshot or a paused sandbox has been removed.
    pub(crate) fn saved(
        &self,
        caller: &Caller,
        event: &str,
        sandbox: Option<&str>,
        snapshot: Option<&str>,
    ) -> io::Result<()> {
        let snapshot = snapshot.map(|name| format!("{:.64}", name.to_ascii_lowercase()));
        let details = json!({"peer": caller.peer, "snapshot": snapshot});
        self.append(event, sandbox, caller.tenant.as_deref(), details)
    }

    pub(crate) fn grant_use(&self, used: &Use, details: &Value) -> io::Result<()> {
        let event = match used.stage {
            Stage::Ended { .. } => "use_end",
            Stage::Withdrawn => "grant_end",
            _ => "use",
        };
        let id = used.holder.run.as_ref().or(used.holder.sandbox.as_ref());
        let tenant = Some(&*used.holder.tenant).filter(|name| !name.is_empty());
        self.append(event, id, tenant, details.clone())
    }

    pub(crate) fn port(&self, caller: &Caller, sandbox: &str, details: Value) -> io::Result<()> {
        self.append("port", sandbox, caller.tenant.as_deref(), details)
    }

    pub(crate) fn install(&self, caller: &Caller, sandbox: &str, details: Value) -> io::Result<()> {
        self.append("install", sandbox, caller.tenant.as_deref(), details)
    }

    /// `steps` may be secret, as code may.
    pub(crate) fn build(
        &self,
        caller: &Caller,
        id: &str,
        (snapshot, base): (&str, &str),
        steps: Value,
    ) -> io::Result<()> {
        let hash = format!("blake3:{}", blake3::hash(steps.to_string().as_bytes()));
        let mut details =
            json!({"peer": caller.peer, "snapshot": snapshot, "base": base, "steps_hash": hash});
        if !self.hash_only {
            details["steps"] = steps;
        }
        self.append("build", id, caller.tenant.as_deref(), details)
    }

    fn job_details(&self, caller: &Caller, job: &Admitted, trace_id: Option<String>) -> Value {
        let hash = |bytes: &[u8]| format!("blake3:{}", blake3::hash(bytes));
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
            "user": job.user,
            "grants": job.grants,
            "limits": {
                "wall_ms": ms(job.wall_time),
                "cpu_ms": job.cpu_time.map(ms),
                "compile_ms": ms(job.compile_time),
                "output_bytes": job.output_bytes,
            },
            "labels": job.labels,
        });
        if let Some(mib) = job.memory_mib {
            details["limits"]["memory_mib"] = json!(mib);
        }
        if !job.case_args.is_empty() {
            details["cases"] = json!(job.case_args.len());
        }
        if job.case_args.iter().any(|args| !args.is_empty()) {
            let args = json!(job.case_args);
            details["case_args_hash"] = json!(hash(args.to_string().as_bytes()));
            if !self.hash_only {
                details["case_args"] = args;
            }
        }
        if !self.hash_only {
            details["cwd"] = json!(job.cwd);
            details["code"] = json!(job.code.map(String::from_utf8_lossy));
            details["args"] = json!(job.args);
            if let Some(code) = job.code.filter(|it| is_mostly_escapes(&details["code"], it.len()))
            {
                details["code"] = Value::Null;
                details["code_base64"] = json!(BASE64_STANDARD.encode(code));
            }
            if is_mostly_escapes(&details["args"], job.args.iter().map(|it| it.len() + 2).sum()) {
                details["args"] = Value::Null;
                details["args_base64"] =
                    job.args.iter().map(|it| BASE64_STANDARD.encode(it)).collect();
            }
        }
        details
    }

    /// `passed` is a batch's number of accepted cases.
    pub(crate) fn run_end(
        &self,
        caller: &Caller,
        id: &str,
        outcome: Result<&Run, &Error>,
        passed: Option<usize>,
    ) -> io::Result<()> {
        let failure =
            if matches!(outcome, Err(Error::Cancelled)) { "cancelled" } else { "host_error" };
        let mut details = outcome.map_or(json!({"status": failure}), |run| {
            let kind =
                run.error.as_ref().map(|error| error.kind.chars().take(MAX_ERROR_TYPE_CHARS));
            json!({
                "status": run.status,
                "exit_code": run.exit_code,
                "signal": run.signal,
                "error_type": kind.map(String::from_iter),
                "usage": run.usage,
            })
        });
        if let Some(passed) = passed {
            details["passed"] = json!(passed);
        }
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
        // The quota never rejects the end record of something whose start was recorded.
        let enforce_quota = !event.ends_with("end") && event != "resumed";
        self.file.append(one_line(&record), tenant, enforce_quota)
    }
}

/// Whether JSON escapes more than double `bytes` of text. A control character takes six bytes.
fn is_mostly_escapes(text: &Value, bytes: usize) -> bool {
    bytes > SHORT_TEXT / 4 && one_line(text).len() > SHORT_TEXT + 2 * bytes
}

/// Also escapes what JSON allows but some readers treat as line breaks or terminal codes.
pub(crate) fn one_line(record: &Value) -> String {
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
