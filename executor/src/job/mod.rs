//! Jobs: what to run, how a request is checked, and how it is executed in a VM.

pub(crate) mod attach;
mod cell;
mod container;
pub(crate) mod execute;
mod files;
pub(crate) mod grants;
mod limits;
mod machine;
pub(crate) mod outcome;
pub(crate) mod plan;
mod request;
mod requirements;
pub(crate) mod single_use;
pub(crate) mod source;
pub(crate) mod user;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use oncevm_image::Recipe;
use serde::Deserialize;
use tempfile::TempDir;

pub(crate) use limits::{Limits, check_max, check_strings, check_time};
pub use machine::Machine;
pub(crate) use request::{FileJson, MAX_ENTRIES, present, read_stdin};
pub use request::{Request, bounded, decode_base64, parse};

use crate::Error;
use crate::guest::Upload;
use crate::images::catalog::runs_language;

/// How the code is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Runs the source as the interpreter would run a file.
    Script,
    /// Runs it as a script, and then calls the entrypoint with the inputs. The return value is the
    /// result.
    Function,
    /// Runs the program that the arguments name.
    Command,
    /// Runs the source as a notebook would: the last expression is the result, and it may show
    /// [displays](crate::Run::displays). The cells of a sandbox share their variables.
    Cell,
}

impl Mode {
    /// The mode's name in a request.
    pub fn name(self) -> &'static str {
        match self {
            Self::Script => "script",
            Self::Function => "function",
            Self::Command => "command",
            Self::Cell => "cell",
        }
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let all = [Self::Script, Self::Function, Self::Cell, Self::Command];
        all.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let name: String = name.chars().take(100).collect();
            Error::invalid("mode", format!("{name:?} is not script, function, cell or command"))
        })
    }
}

/// The limits that a job asks for.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Limits"))]
#[serde(deny_unknown_fields)]
pub(crate) struct RequestedLimits {
    /// Time from the program's start, by default 30,000, or 600,000 on software KVM.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    wall_ms: Option<u64>,
    /// Host CPU time of the whole VM.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    cpu_ms: Option<u64>,
    /// Compile time, by default 120,000, or 600,000 on software KVM.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    compile_ms: Option<u64>,
    /// The bytes kept of each output stream, by default 1 MiB.
    pub(crate) output_bytes: Option<u64>,
    /// The program's own memory. The machine grows to hold it, unless the request sizes that.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    pub(crate) memory_mib: Option<u32>,
}

/// A request to run code, with its inputs and limits. It is checked when it is run.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub(crate) language: Option<String>,
    pub(crate) image: Option<String>,
    pub(crate) machine: Machine,
    pub(crate) mode: Option<Mode>,
    pub(crate) code: Option<Vec<u8>>,
    pub(crate) entrypoint: Option<String>,
    /// JSON text, so that no number is rounded.
    pub(crate) inputs: Option<String>,
    pub(crate) stdin: Option<Vec<u8>>,
    pub(crate) args: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) user: Option<String>,
    pub(crate) cwd: Option<String>,
    /// Each with its path as the caller gave it.
    pub(crate) files: Vec<(PathBuf, Upload)>,
    /// Directories that some of `files` are read from.
    pub(crate) temporary_files: Vec<Arc<TempDir>>,
    pub(crate) packages: Vec<String>,
    pub(crate) requirements: Option<String>,
    /// The host's directory from which the requirements include files, if not from the job's own.
    pub(crate) requirements_dir: Option<PathBuf>,
    pub(crate) install: bool,
    pub(crate) diff: bool,
    pub(crate) assertions: bool,
    pub(crate) context: u32,
    pub(crate) rich_results: bool,
    /// The variables of one cell in a sandbox, which are not its interpreter's.
    pub(crate) cell_env: BTreeMap<String, String>,
    pub(crate) grants: Vec<String>,
    pub(crate) limits: RequestedLimits,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) tenant: String,
}

impl Job {
    pub(crate) fn image_or_language(&self) -> Option<&str> {
        self.image.as_deref().or(self.language.as_deref())
    }

    /// Runs `code` in the image of `language`, whose name or alias may be in any letter case.
    pub fn new(language: impl Into<String>, code: impl AsRef<[u8]>) -> Self {
        Self::default().language(language).code(code)
    }

    /// Runs a program of `image`, given as its name and its arguments.
    pub fn command(image: impl Into<String>, args: impl IntoIterator<Item: Into<String>>) -> Self {
        Self::default().image(image).mode(Mode::Command).args(args)
    }

    /// Runs a program in a [`crate::Sandbox`], using the sandbox's image.
    pub fn exec(args: impl IntoIterator<Item: Into<String>>) -> Self {
        Self::default().mode(Mode::Command).args(args)
    }

    /// Runs a cell in a [`crate::Sandbox`], using the sandbox's language.
    pub fn cell(code: impl AsRef<[u8]>) -> Self {
        Self::default().mode(Mode::Cell).code(code)
    }

    /// Sets the language, which also chooses the image unless [`Self::image`] does.
    pub fn language(self, name: impl Into<String>) -> Self {
        Self { language: Some(name.into()), ..self }
    }

    /// Chooses an image by name or digest, or as `docker://REFERENCE` if that is
    /// [allowed](crate::Builder::allow_registry_images).
    pub fn image(self, name_or_digest: impl Into<String>) -> Self {
        Self { image: Some(name_or_digest.into()), ..self }
    }

    /// Sets the size of its VM. What `machine` leaves out stays as it was.
    pub fn machine(self, machine: Machine) -> Self {
        Self { machine: machine.or(self.machine), ..self }
    }

    /// Sets the mode: by default [`Mode::Function`] if there are inputs, and [`Mode::Script`] if
    /// not.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode: Some(mode), ..self }
    }

    /// Sets the source, which is saved unchanged as `main.EXT` in the working directory. With a
    /// diff, in a sandbox, or beside another `main.EXT`, it is saved as `_oncevm_main.EXT`.
    pub fn code(self, code: impl AsRef<[u8]>) -> Self {
        Self { code: Some(code.as_ref().to_vec()), ..self }
    }

    /// Names the function to call, by default `handler`.
    pub fn entrypoint(self, name: impl Into<String>) -> Self {
        Self { entrypoint: Some(name.into()), ..self }
    }

    /// Sets the function's argument.
    pub fn inputs(self, inputs: serde_json::Value) -> Self {
        Self { inputs: Some(inputs.to_string()), ..self }
    }

    /// Sets the standard input. Without it, the program reads end-of-file at once.
    pub fn stdin(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { stdin: Some(bytes.into()), ..self }
    }

    /// Adds arguments for the program.
    pub fn args(mut self, args: impl IntoIterator<Item: Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Adds packages, in the language's own notation. See [`crate::Builder::allow_packages`].
    pub fn packages(mut self, packages: impl IntoIterator<Item: Into<String>>) -> Self {
        self.packages.extend(packages.into_iter().map(Into::into));
        self
    }

    /// Adds the packages of a requirements or lock file, given as its text.
    pub fn requirements(self, text: impl Into<String>) -> Self {
        Self { requirements: Some(text.into()), requirements_dir: None, ..self }
    }

    /// Asks for [`crate::Run::changes`].
    pub fn diff(self) -> Self {
        Self { diff: true, ..self }
    }

    /// Asks for [grants](crate::Builder::grant) by name. Without any, the guest has no outside
    /// access.
    pub fn grants(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.grants.extend(names.into_iter().map(Into::into));
        self
    }

    /// Attaches a label. Labels are passed to hooks, and do not affect the run.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    /// Sets the job's tenant. Tenants share no compiled programs and no
    /// [snapshots](crate::Builder::share_snapshots), and the queue is fair between them. Jobs
    /// without a tenant count as one.
    pub fn tenant(self, name: impl Into<String>) -> Self {
        Self { tenant: name.into(), ..self }
    }

    /// Limits the time from the program's start, by default to 30 seconds, or ten minutes on
    /// software KVM.
    pub fn wall_time(mut self, limit: Duration) -> Self {
        self.limits.wall_ms = Some(milliseconds(limit));
        self
    }

    /// Limits the host CPU time that the VM uses. By default only the wall time does.
    pub fn cpu_time(mut self, limit: Duration) -> Self {
        self.limits.cpu_ms = Some(milliseconds(limit));
        self
    }

    /// Limits the time that a compiled language takes to compile, by default to two minutes.
    pub fn compile_time(mut self, limit: Duration) -> Self {
        self.limits.compile_ms = Some(milliseconds(limit));
        self
    }

    /// Keeps this many bytes of each output stream, by default 1 MiB. The program keeps running
    /// past the limit.
    pub fn output_bytes(mut self, limit: u64) -> Self {
        self.limits.output_bytes = Some(limit);
        self
    }

    /// Limits the program's own memory. Its VM grows to hold that much, unless [`Self::machine`]
    /// sets its memory.
    pub fn memory_mib(mut self, limit: u32) -> Self {
        self.limits.memory_mib = Some(limit);
        self
    }

    /// Turns on `assert` in a language that has it off, as `java -ea` does.
    #[doc(hidden)]
    pub fn assertions(self) -> Self {
        Self { assertions: true, ..self }
    }

    /// Fails if the job names a language that the image does not run.
    pub(crate) fn check_language(&self, recipe: &Recipe) -> Result<(), Error> {
        match &self.language {
            Some(language) if recipe.with_interpreter(language).is_some() => Ok(()),
            Some(language) if !runs_language(recipe, language) => Err(Error::invalid(
                "language",
                format!("image {} does not run {language:?}", recipe.shown_name()),
            )),
            _ => Ok(()),
        }
    }

    /// The field that asks for packages, if one does.
    pub(crate) fn package_field(&self) -> Option<&'static str> {
        let has_file = self.requirements.as_ref().is_some_and(|text| !text.trim().is_empty());
        let fields = [
            ("packages", !self.packages.is_empty()),
            ("requirements", has_file),
            ("install", self.install),
        ];
        fields.into_iter().find(|(_, is_set)| *is_set).map(|(field, _)| field)
    }

    pub(crate) fn called_function(&self) -> Option<&str> {
        let name = self.entrypoint.as_deref().unwrap_or("handler");
        (self.effective_mode() == Mode::Function).then_some(name)
    }

    /// The function's argument as JSON, in mode `function`.
    pub(crate) fn inputs_text(&self) -> Option<&str> {
        self.called_function().map(|_| self.inputs.as_deref().unwrap_or("null"))
    }

    /// The code, if it is saved as a file. A cell's is not.
    pub(crate) fn main_source(&self) -> Option<&[u8]> {
        self.code.as_deref().filter(|_| self.effective_mode() != Mode::Cell)
    }

    pub(crate) fn effective_mode(&self) -> Mode {
        self.mode.unwrap_or(if self.inputs.is_some() { Mode::Function } else { Mode::Script })
    }
}

pub(crate) fn milliseconds(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}
