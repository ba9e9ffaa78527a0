//! The flags of `oncevm run`, and the job that they describe.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oncevm_executor::{Ceilings, Executor, Job, Mode};
use oncevm_server::{error_message, read_file, set};

use crate::parse::pair;
use crate::{grants, limits, machine, workspace};

const EXAMPLES: &str = "\
Examples:
  oncevm run python -c 'print(6*7)'
  oncevm run script.py -- first second
  oncevm run python -c 'def handler(n): return n * 2' --inputs 21
  oncevm run python-data --mode cell -c 'import pandas; pandas.Series([1, 4, 9]).plot()'
  oncevm run python --mode command -- uname -a
  oncevm run --image docker://python:3.13-slim -- python -V
  oncevm run python --dir . --install --mode command -- pytest
  oncevm run python --dir . --patch fix.patch -p black --mode command -- black .
  oncevm run bash --egress example.com -c 'curl -s https://example.com'
  echo '{\"language\": \"python\", \"code\": \"print(1)\"}' | oncevm run --request -

The exit code is the program's: 128+N for a signal, 124 for a timeout, 125 if oncevm fails.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// A language, or a source file whose extension or shebang names one
    #[arg(value_name = "LANGUAGE|FILE")]
    target: Option<PathBuf>,
    /// After a language: the source file, or - for standard input
    #[arg(conflicts_with = "code")]
    file: Option<PathBuf>,
    /// The source code
    #[arg(short, long, allow_hyphen_values = true)]
    code: Option<OsString>,
    /// Run a JSON request from a file, or - for standard input, and print the response
    #[arg(long, value_name = "FILE", conflicts_with_all = ["target", "code"])]
    request: Option<PathBuf>,
    /// Print one JSON response, and exit 0 even if the code fails
    #[arg(long)]
    json: bool,
    /// The language of FILE
    #[arg(short, long)]
    language: Option<String>,
    /// An image's name or digest, or docker://REFERENCE [default: the language's own]
    #[arg(long)]
    image: Option<String>,
    /// script, function, cell or command [default: function with --inputs, else script]
    #[arg(long)]
    mode: Option<Mode>,
    /// The function to call [default: handler]
    #[arg(long, value_name = "NAME")]
    entrypoint: Option<String>,
    /// The function's argument: JSON, or @FILE. Its result is printed as a line of JSON
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    inputs: Option<String>,
    /// Standard input, instead of this command's own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stdin: Option<OsString>,
    /// The same, in base64
    #[arg(long, value_name = "BASE64", conflicts_with = "stdin")]
    stdin_base64: Option<String>,
    /// Set an environment variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Run as this user, such as root or 33:33 [default: the image's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Start in this directory of the guest [default: /workspace]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Attach a label
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    limits: limits::Flags,
    /// Truncate stdout and stderr, each at this size [default: 1 MiB in a response, else no limit]
    #[arg(long, value_name = "BYTES")]
    output_bytes: Option<u64>,
    /// Save plots and tables in this directory [default: a new temporary one, or with --json none]
    #[arg(long, value_name = "DIR")]
    pub(super) displays: Option<PathBuf>,
    /// Run the VM in this process, unconfined, and not in a worker of its own
    #[arg(long)]
    pub(super) in_process: bool,
    /// Arguments for the program
    #[arg(last = true, value_name = "ARG")]
    args: Vec<String>,
    #[command(flatten)]
    pub(super) workspace: workspace::Flags,
    /// Copy a file into /workspace, under its own name or as NAME
    #[arg(short = 'f', long = "file", visible_alias = "files", value_name = "[NAME=]FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    machine: machine::Flags,
    #[command(flatten)]
    pub(super) grants: grants::Flags,
}

impl Arguments {
    pub(crate) fn prints_json(&self) -> bool {
        self.json || self.request.is_some()
    }

    pub(crate) fn forwards_stdin(&self) -> bool {
        self.request.is_none() && self.stdin.is_none() && self.stdin_base64.is_none()
    }

    /// Flags add to a request, or override its fields.
    pub(crate) fn job(&self, executor: &Executor) -> Result<Job> {
        let ceilings = Ceilings::default();
        let mut job = match &self.request {
            Some(path) => Job::from_json(&read_file(path, ceilings.request_bytes)?)?,
            None => self.source(executor, ceilings.code_bytes)?,
        };
        job = set(job, self.language.as_ref(), Job::language);
        job = set(job, self.image.as_ref(), Job::image);
        job = job.machine(self.machine.machine());
        job = set(job, self.user.as_ref(), Job::user);
        job = set(job, self.cwd.as_ref(), Job::cwd);
        job = set(job, self.mode, Job::mode);
        job = set(job, self.entrypoint.as_ref(), Job::entrypoint);
        job = set(job, self.stdin.as_ref().map(|text| text.as_bytes()), Job::stdin);
        job = self.limits.add_to(job);
        job = set(job, self.output_bytes, Job::output_bytes);
        job = self.env.iter().fold(job, |job, (name, value)| job.env(name, value));
        job = self.label.iter().fold(job, |job, (name, value)| job.label(name, value));
        if let Some(text) = &self.stdin_base64 {
            job = job.stdin_base64(text)?;
        }
        if let Some(inputs) = &self.inputs {
            job = match inputs.strip_prefix('@') {
                Some(path) => {
                    job.inputs_json(&read_file(path.as_ref(), ceilings.request_bytes)?)?
                }
                None => job.inputs_json(inputs.as_bytes())?,
            };
        }
        job = self.files.iter().try_fold(job, |job, file| add_file(job, file, &ceilings))?;
        job = self.workspace.packages.add_to(job)?;
        job = if self.workspace.install { job.install() } else { job };
        job = if self.workspace.wants_changes() { job.diff() } else { job };
        Ok(job.grants(self.grants.names()).args(&self.args))
    }

    /// A job with the code, and the language that the positional arguments give.
    fn source(&self, executor: &Executor, limit: u64) -> Result<Job> {
        let job = set(Job::default(), self.code.as_ref().map(|code| code.as_bytes()), Job::code);
        let Some(target) = &self.target else { return Ok(job) };
        let language = target.to_string_lossy();
        if let Some(file) = &self.file {
            ensure!(
                !target.is_file(),
                "put -- before the program's arguments: oncevm run FILE -- ARG"
            );
            return Ok(job.language(language).code(read_file(file, limit)?));
        }
        if self.code.is_some() || (self.mode == Some(Mode::Command) && !target.is_file()) {
            return Ok(job.language(language));
        }
        let code = read_file(target, limit).map_err(|error| {
            if language.contains(['.', '/']) {
                return error;
            }
            let cause = error_message(&*error);
            error.context(format!(
                "{cause}. For a language, give code: oncevm run {language} -c CODE"
            ))
        })?;
        if let (None, Some(image)) = (&self.language, &self.image)
            && executor.has_only_interpreters(image)
        {
            return Ok(set(job, executor.language_of(target, &code)?, Job::language).code(code));
        } else if self.language.is_some() || self.image.is_some() {
            return Ok(job.code(code));
        }
        Ok(job.language(language_of(executor, target, &code)?).code(code))
    }
}

pub(crate) fn language_of(executor: &Executor, file: &Path, code: &[u8]) -> Result<String> {
    executor.language_of(file, code)?.with_context(|| {
        let file = file.display();
        format!("cannot tell the language of {file} by extension or shebang; use --language")
    })
}

pub(crate) fn add_file(job: Job, given: &Path, ceilings: &Ceilings) -> Result<Job> {
    let (name, path): (&Path, &Path) = match given.to_str().and_then(|text| text.split_once('=')) {
        Some((name, path)) if !given.exists() => (name.as_ref(), path.as_ref()),
        _ => (given.file_name().unwrap_or_default().as_ref(), given),
    };
    let mode = path.metadata().ok().filter(|it| it.is_file()).map(|it| it.permissions().mode());
    let bytes = read_file(path, ceilings.request_bytes)?;
    Ok(job.file_with_mode(name, bytes, mode.unwrap_or(0o644) & 0o777))
}
