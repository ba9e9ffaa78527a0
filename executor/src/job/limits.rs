//! Checks a job before it gets a VM. A value over its ceiling is refused, never clamped.

use std::time::Duration;

use oncevm_vmm::Backend;

use super::{Job, Mode};
use crate::{Ceilings, Error, json};

/// Linux's limit on one argument or variable. All of them together may use a quarter of the stack.
const MAX_STRING_BYTES: usize = (128 << 10) - 1;
const MAX_STRINGS_BYTES: usize = 1 << 20;
const MAX_LABELS_BYTES: usize = 16 << 10;
/// Default time limits are multiplied by this where the guest's kernel is emulated.
const SOFTWARE_KVM_FACTOR: u64 = 20;

/// The effective limits of an accepted job.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) wall: Duration,
    pub(crate) cpu: Option<Duration>,
    pub(crate) compile: Duration,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) output_bytes: u64,
    pub(crate) result_bytes: u64,
}

impl Ceilings {
    /// Checks a job and resolves its limits. Output that is not kept uses no memory, so by default
    /// it is unlimited.
    pub(crate) fn admit(
        &self,
        job: &Job,
        keeps_output: bool,
        backend: Backend,
    ) -> Result<Limits, Error> {
        check_mode(job)?;
        self.check_contents(job)?;
        let time = |field, requested| check_time(field, requested, self.time_ms);
        let factor = if backend == Backend::Software { SOFTWARE_KVM_FACTOR } else { 1 };
        let default_time = |ms: u64| Duration::from_millis((ms * factor).min(self.time_ms));
        Ok(Limits {
            wall: time("limits.wall_ms", job.limits.wall_ms)?.unwrap_or(default_time(30_000)),
            cpu: time("limits.cpu_ms", job.limits.cpu_ms)?,
            compile: time("limits.compile_ms", job.limits.compile_ms)?
                .unwrap_or(default_time(120_000)),
            memory_bytes: match job.limits.memory_mib {
                Some(0) => {
                    return Err(Error::invalid("limits.memory_mib", "it must be at least 1"));
                }
                mib => mib.map(|mib| u64::from(mib) << 20),
            },
            output_bytes: match job.limits.output_bytes {
                Some(bytes) => check_max("limits.output_bytes", bytes, self.output_bytes, "bytes")?,
                None if keeps_output => self.output_bytes.min(1 << 20),
                None => u64::MAX,
            },
            result_bytes: self.result_bytes,
        })
    }

    /// Checks the sizes, strings and files of a request, but not its mode or its time limits.
    pub(crate) fn check_contents(&self, job: &Job) -> Result<(), Error> {
        check_strings(job)?;
        job.check_user_and_cwd()?;
        job.machine.check()?;
        let size = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len) as u64;
        let (code, inputs) = (size(job.code.as_deref()), job.inputs.as_deref().map(str::as_bytes));
        check_max("code", code, self.code_bytes, "bytes")?;
        let total = code + size(inputs) + size(job.stdin.as_deref());
        let total = job.inline_files().fold(total, |sum, (_, bytes, _)| sum + bytes.len() as u64);
        check_max("request", total, self.request_bytes, "bytes")?;
        check_max("files", job.inline_files().count() as u64, self.files, "files")?;
        job.check_files()?;
        inputs.map_or(Ok(()), json::check_depth).map_err(|why| Error::invalid("inputs", why))
    }
}

/// Checks a requested time, in milliseconds, against its ceiling.
pub(crate) fn check_time(
    field: &str,
    requested: Option<u64>,
    ceiling: u64,
) -> Result<Option<Duration>, Error> {
    match requested {
        Some(0) => Err(Error::invalid(field, "it must be at least 1")),
        Some(ms) => check_max(field, ms, ceiling, "ms").map(Duration::from_millis).map(Some),
        None => Ok(None),
    }
}

pub(crate) fn check_max(field: &str, value: u64, ceiling: u64, unit: &str) -> Result<u64, Error> {
    if value > ceiling {
        return Err(Error::invalid(
            field,
            format!("{value} {unit} is above the ceiling of {ceiling}"),
        ));
    }
    Ok(value)
}

fn check_mode(job: &Job) -> Result<(), Error> {
    let mode = job.effective_mode();
    let (field, problem) = match job {
        Job { language: None, image: None, .. } => ("language", "give a language or an image"),
        Job { code: None, .. } if mode != Mode::Command => ("code", "there is none to run"),
        _ if mode == Mode::Command && job.args.is_empty() => {
            ("args", "mode command needs a program to run")
        }
        Job { inputs: Some(_), .. } if mode != Mode::Function => {
            ("inputs", "only mode function takes inputs")
        }
        Job { entrypoint: Some(_), .. } if mode != Mode::Function => {
            ("entrypoint", "only mode function calls one; give inputs or that mode")
        }
        Job { entrypoint: Some(name), .. } if !is_identifier(name) => {
            ("entrypoint", "it must be a function's name")
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(field, problem))
}

fn is_identifier(name: &str) -> bool {
    (1..=200).contains(&name.len())
        && !name.starts_with(|first: char| first.is_numeric())
        && name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '$'))
}

pub(crate) fn check_strings(job: &Job) -> Result<(), Error> {
    if let Some(name) = job.env.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(Error::invalid("env", format!("{name:?} cannot be a variable's name")));
    }
    let args = job.args.iter().map(|arg| ("args", arg.as_str(), ""));
    let env = job.env.iter().map(|(name, value)| ("env", name.as_str(), value.as_str()));
    let mut total = 0;
    for (field, first, second) in args.chain(env) {
        if first.contains('\0') || second.contains('\0') {
            return Err(Error::invalid(field, "a process cannot be given a NUL character"));
        }
        let length = first.len() + second.len() + 1;
        check_max(field, length as u64, MAX_STRING_BYTES as u64, "bytes in one entry")?;
        total += length + size_of::<usize>();
        check_max(field, total as u64, MAX_STRINGS_BYTES as u64, "bytes of args and env")?;
    }
    let labels: usize = job.labels.iter().map(|(name, value)| name.len() + value.len()).sum();
    check_max("labels", labels as u64, MAX_LABELS_BYTES as u64, "bytes").map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_names_its_field() {
        let job = || Job::new("python", "");
        let deep = (0..129).fold(serde_json::json!(1), |inner, _| serde_json::json!([inner]));
        for (job, field) in [
            (Job::default().code(""), "language"),
            (Job::default().language("python"), "code"),
            (job().code(vec![b' '; (4 << 20) + 1]), "code"),
            (job().stdin(vec![0; (64 << 20) + 1]), "request"),
            (job().mode(Mode::Command), "args"),
            (job().args(["a\0"]), "args"),
            (job().args(["a".repeat(128 << 10)]), "args"),
            (job().args(vec![""; 200_000]), "args"),
            (job().env("A=B", ""), "env"),
            (job().user(""), "user"),
            (job().user("a:b:c"), "user"),
            (job().user("root\n"), "user"),
            (job().user("a".repeat(257)), "user"),
            (job().cwd(""), "cwd"),
            (job().cwd("a\0"), "cwd"),
            (job().inputs(deep), "inputs"),
            (job().inputs(1.into()).mode(Mode::Script), "inputs"),
            (job().entrypoint("main"), "entrypoint"),
            (job().inputs(1.into()).entrypoint("a; b"), "entrypoint"),
            (job().wall_time(Duration::ZERO), "limits.wall_ms"),
            (job().wall_time(Duration::MAX), "limits.wall_ms"),
            (job().cpu_time(Duration::from_secs(601)), "limits.cpu_ms"),
            (job().compile_time(Duration::from_secs(601)), "limits.compile_ms"),
            (job().memory_mib(0), "limits.memory_mib"),
            (job().output_bytes(u64::MAX), "limits.output_bytes"),
            ((0..10_001).fold(job(), |job, n| job.file(n.to_string(), "")), "files"),
            (job().file("a", vec![0; (64 << 20) + 1]), "request"),
            (job().label("a", "b".repeat(20_000)), "labels"),
        ] {
            let error =
                Ceilings::default().admit(&job, true, Backend::Hardware).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{field}: ")), "{error}");
        }
    }

    #[test]
    fn a_low_ceiling_lowers_the_defaults() {
        let ceilings = Ceilings { time_ms: 5, output_bytes: 7, ..Ceilings::default() };
        let limits = ceilings.admit(&Job::new("python", ""), true, Backend::Software).unwrap();
        assert_eq!((limits.wall, limits.output_bytes), (Duration::from_millis(5), 7));
    }

    #[test]
    fn only_default_times_are_longer_on_software_kvm() {
        let wall = |job: &Job, backend| Ceilings::default().admit(job, true, backend).unwrap().wall;
        let job = Job::new("python", "");
        assert_eq!(wall(&job, Backend::Hardware).as_secs(), 30);
        assert_eq!(wall(&job, Backend::Software).as_secs(), 600);
        assert_eq!(wall(&job.wall_time(Duration::from_secs(2)), Backend::Software).as_secs(), 2);
    }
}
