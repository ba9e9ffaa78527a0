//! `oncevm image build --dockerfile`.

use std::env;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use oncevm_executor::{Ceilings, Executor, ImageBuild};
use oncevm_server::{ProgressLines, read_file, set};

use crate::output::print_line;
use crate::parse::{duration, pair};
use crate::{grants, machine, warnings};

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Dockerfiles")]
pub(crate) struct Flags {
    /// Build this Dockerfile, or - for standard input. The one argument is then its context [default:
    /// the file's directory]
    #[arg(short = 'f', long, value_name = "FILE", requires = "name")]
    #[arg(conflicts_with_all = ["all", "build_tools", "fresh_kernel"])]
    pub(super) dockerfile: Option<PathBuf>,
    /// The name of its image
    #[arg(long, requires = "dockerfile")]
    name: Option<String>,
    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE", requires = "dockerfile")]
    target: Option<String>,
    /// Set an ARG. Without a value, it has that of this environment, if any
    #[arg(long, value_name = "NAME[=VALUE]", requires = "dockerfile")]
    build_arg: Vec<String>,
    /// Give RUN --mount=type=secret a file or a variable
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]", requires = "dockerfile")]
    secret: Vec<String>,
    /// Use an image of the store, or docker://OTHER, where the file names REFERENCE
    #[arg(long, value_name = "REFERENCE=IMAGE", value_parser = pair, requires = "dockerfile")]
    base: Vec<(String, String)>,
    /// Only linux/amd64 is supported
    #[arg(long, value_parser = ["linux/amd64"], hide_possible_values = true, requires = "dockerfile")]
    platform: Option<String>,
    /// Download the bases again. --fresh is this and --no-cache
    #[arg(long, requires = "dockerfile")]
    pull: bool,
    /// Run every step again
    #[arg(long, requires = "dockerfile")]
    no_cache: bool,
    /// Stop a RUN after this time, such as 90s or 120m [default: 60m]
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "dockerfile")]
    step_timeout: Option<Duration>,
    /// Only check the file and the context, and print the steps
    #[arg(long, requires = "dockerfile")]
    dry_run: bool,
    #[command(flatten)]
    machine: machine::Flags,
    #[command(flatten)]
    grants: grants::Flags,
}

impl Flags {
    /// Refuses the shared flags, which clap cannot tie to `--dockerfile`.
    pub(super) fn check_unused(&self) -> Result<()> {
        let is_unused =
            self.grants.names().next().is_none() && self.machine.machine() == Default::default();
        ensure!(is_unused, "grants and sizes need --dockerfile; a recipe sets its own [machine]");
        Ok(())
    }

    pub(super) fn build(&self, file: &Path, common: &super::Build) -> Result<()> {
        let build = self.request(file, common)?;
        if self.dry_run {
            return build.check()?.iter().try_for_each(print_line);
        }
        // Lines, since a bar would be drawn over the commands' output.
        let builder = Executor::builder().progress(ProgressLines::default());
        let builder = builder.on_warning(warnings::show).allow_registry_images(["*"]);
        let builder = builder.ceilings(machine::allow_any_size(Ceilings::default()));
        let executor = self.grants.define(builder)?.start()?;
        let image =
            executor.build_image(build.on_output(|bytes| _ = io::stderr().write_all(bytes)))?;
        if !common.no_snapshot {
            executor.prepare(&image.name)?;
        }
        print_line(format_args!("{} {}", image.name, image.digest.unwrap_or_default()))
    }

    fn request(&self, file: &Path, common: &super::Build) -> Result<ImageBuild> {
        let name = self.name.clone().unwrap_or_default();
        let (mut build, beside) = match file.to_str() {
            Some("-") => {
                (ImageBuild::dockerfile_text(name, read_file(file, MAX_FILE_BYTES)?), None)
            }
            _ => (
                ImageBuild::dockerfile(name, file),
                Some(Path::new(".").join(file).with_file_name("")),
            ),
        };
        let context = match &common.recipes[..] {
            [] => beside,
            [context] => Some(context.into()),
            _ => bail!("a Dockerfile has one context"),
        };
        build = set(build, context, ImageBuild::context);
        build = set(build, self.target.as_ref(), ImageBuild::target);
        build = set(build, self.step_timeout, ImageBuild::step_time);
        for argument in &self.build_arg {
            build = match (argument.split_once('='), env::var(argument)) {
                (Some((name, value)), _) => build.arg(name, value),
                (None, Ok(value)) => build.arg(argument, value),
                (None, Err(_)) => build,
            };
        }
        for text in &self.secret {
            let (id, content) = secret(text)?;
            build = build.secret(id, content);
        }
        build =
            self.base.iter().fold(build, |build, (name, image)| build.replace_base(name, image));
        build = if self.pull || common.fresh { build.pull() } else { build };
        build = if self.no_cache || common.fresh { build.no_cache() } else { build };
        Ok(build.machine(self.machine.machine()).grants(self.grants.names()))
    }
}

/// With only an id, it is the variable of that name, or else the file.
fn secret(text: &str) -> Result<(&str, Vec<u8>)> {
    let (mut id, mut file, mut variable, mut kind) = (None, None, None, None);
    for field in text.split(',') {
        match field.split_once('=') {
            Some(("id", value)) => id = Some(value),
            Some(("src" | "source", value)) => file = Some(value),
            Some(("env", value)) => variable = Some(value),
            Some(("type", value @ ("env" | "file"))) => kind = Some(value),
            // The text may be the secret itself, so it is not shown.
            _ => bail!("--secret takes id=ID, and src=FILE or env=NAME"),
        }
    }
    let id = id.context("--secret needs id=ID")?;
    let variable = match kind {
        Some("env") => variable.or(file).or(Some(id)),
        None if file.is_none() && env::var_os(id).is_some() => variable.or(Some(id)),
        _ => variable,
    };
    let content = match variable {
        Some(name) => env::var_os(name)
            .with_context(|| format!("the secret {id} is the variable {name}, which is not set"))?
            .into_vec(),
        None => read_file(file.unwrap_or(id).as_ref(), MAX_FILE_BYTES)?,
    };
    Ok((id, content))
}
