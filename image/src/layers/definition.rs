//! A request to build an image, and all that can be checked before any work starts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::selection::{Context, Files};
use crate::dockerfile::patterns::Ignored;
use crate::dockerfile::{self, Action, Dockerfile, MountKind, Origin, Problem, Stage, Step};
use crate::recipe::check_name;
use crate::{BuildStep, Error, Reference};

/// Far above any real file; it stops a wrong path from filling memory.
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// What to build. `oncevm-executor` has the stable form of it, as `ImageBuild`.
#[derive(Default)]
#[non_exhaustive]
pub struct BuildDefinition {
    /// The image's name.
    pub name: String,
    /// Its instructions.
    pub source: BuildSource,
    /// The directory that `COPY` reads.
    pub context: Option<PathBuf>,
    /// The stage to build, if not the last.
    pub target: Option<String>,
    /// The values of `ARG`s.
    pub arguments: BTreeMap<String, String>,
    /// By their ids.
    pub secrets: BTreeMap<String, Vec<u8>>,
    /// Whether to download the bases again.
    pub pulls: bool,
    /// Whether to run every step again.
    pub ignores_cache: bool,
    /// Builds share cached steps and cache mounts only if this is equal.
    pub cache_owner: String,
    /// Stands for what commands can reach. One that got by without a server must run again with it.
    pub network_key: String,
    /// The image's memory, if not the default. The same goes for the next two.
    pub memory_mib: Option<u32>,
    /// Its processors.
    pub vcpus: Option<u8>,
    /// Its scratch disk.
    pub scratch_mib: Option<u32>,
}

/// Where a build's instructions are.
#[derive(Debug)]
pub enum BuildSource {
    /// In this Dockerfile.
    File(PathBuf),
    /// In a Dockerfile with these bytes.
    Text(Vec<u8>),
    /// In these steps, which follow a `FROM` of this image.
    Steps(String, Vec<BuildStep>),
}

impl Default for BuildSource {
    fn default() -> Self {
        Self::Text(Vec::new())
    }
}

impl BuildDefinition {
    /// Checks the instructions and the files that they copy, and describes each step in a line. It
    /// downloads nothing, so it does not know the variables and the `ONBUILD`s of the bases.
    pub fn describe(&self) -> Result<Vec<String>, Error> {
        let (stages, context) = (self.first_plan(&self.read()?)?, self.open_context()?);
        let mut lines = Vec::new();
        for stage in &stages {
            if let Origin::Image(name) = &stage.origin {
                lines.push(format!("FROM {}", name.escape_debug()));
            }
            for step in &stage.steps {
                let files = match self.check_step(step, context.as_ref()) {
                    Err(Error::Definition { problem, .. }) if step.text.contains('$') => {
                        let cause = problem.strip_prefix(&summary(step)).unwrap_or(&problem);
                        format!(" (fails unless a base's variable changes it{cause})")
                    }
                    checked => {
                        checked?.map(|count| format!(" (files: {count})")).unwrap_or_default()
                    }
                };
                lines.push(format!("{}: {}{files}", self.place(step.line), summary(step)));
            }
        }
        Ok(lines)
    }

    pub(super) fn read(&self) -> Result<Dockerfile, Error> {
        let whole = |text| Problem { line: 0, text };
        let parse = |bytes: &[u8]| match bytes.len() as u64 {
            0..=MAX_TEXT_BYTES => Dockerfile::parse(&dockerfile::decode(bytes).map_err(whole)?),
            _ => Err(whole("it is larger than 1 MiB".into())),
        };
        let parsed = match &self.source {
            BuildSource::File(path) => read_bounded(path)
                .map_err(|cause| whole(format!("cannot read it: {cause}")))
                .and_then(|bytes| parse(&bytes)),
            BuildSource::Text(bytes) => parse(bytes),
            BuildSource::Steps(base, steps) => Dockerfile::of_steps(base, steps),
        };
        parsed.map_err(|problem| self.refusal(problem))
    }

    /// Plans without the bases, which finds most mistakes before anything is downloaded.
    pub(super) fn first_plan(&self, file: &Dockerfile) -> Result<Vec<Stage>, Error> {
        let refuse = |problem| Error::Definition { place: "the image".into(), problem };
        check_name("name", &self.name).map_err(refuse)?;
        if Reference::is_image_name(&self.name) {
            return Err(refuse("a name of this form is reserved for docker:// images".into()));
        }
        dockerfile::plan(file, self.target.as_deref(), &self.arguments, None)
            .map_err(|problem| self.refusal(problem))
    }

    pub(super) fn open_context(&self) -> Result<Option<Context>, Error> {
        let Some(dir) = &self.context else { return Ok(None) };
        let mut context = Context::open(dir)?;
        // A file beside the Dockerfile, and named after it, takes precedence.
        let own = match &self.source {
            BuildSource::File(path) => Some(path.with_added_extension("dockerignore")),
            _ => None,
        };
        let path = match own.filter(|path| path.is_file()) {
            Some(path) => path,
            None => context.tree.resolve(".dockerignore")?,
        };
        context.ignored = read_ignored(&path)?;
        Ok(Some(context))
    }

    /// Checks what a step needs from outside, and counts the files that it copies from the context.
    pub(super) fn check_step(
        &self,
        step: &Step,
        context: Option<&Context>,
    ) -> Result<Option<usize>, Error> {
        let check = || match &step.action {
            Action::Copy(copy) if copy.stage.is_none() && !copy.sources.is_empty() => {
                let own = copy.context.as_deref().map(Context::open).transpose();
                let own = own.map_err(|error| error.to_string())?;
                let selected = Files::of_context(own.as_ref().or(context))?.select(copy)?;
                let items = selected.iter().flat_map(|it| it.items());
                Ok(Some(items.filter(|item| !item.metadata.is_dir()).count()))
            }
            Action::Run(run) => run.mounts.iter().try_fold(None, |_, mount| match mount.kind {
                MountKind::Bind if mount.stage.is_none() => {
                    Files::of_context(context)?.select_one(&mount.source).map(|_| None)
                }
                MountKind::Secret if mount.is_required && !self.secrets.contains_key(&mount.id) => {
                    Err(format!(
                        "it needs the secret {:?}, which the build was not given",
                        mount.id
                    ))
                }
                _ => Ok(None),
            }),
            _ => Ok(None),
        };
        check().map_err(|text: String| {
            self.refusal(Problem { line: step.line, text: format!("{}: {text}", summary(step)) })
        })
    }

    pub(super) fn refusal(&self, Problem { line, text }: Problem) -> Error {
        Error::Definition { place: self.place(line), problem: text }
    }

    /// Line 0 stands for the whole.
    pub(super) fn place(&self, line: usize) -> String {
        let file = match (&self.source, line) {
            (BuildSource::Steps(..), 0) => return "the base".into(),
            (BuildSource::Steps(..), _) => return format!("step {line}"),
            (BuildSource::File(path), _) => path.display().to_string(),
            (BuildSource::Text(_), _) => "Dockerfile".into(),
        };
        if line == 0 { file } else { format!("{file}, line {line}") }
    }
}

/// The start of a step's instruction, in one line.
pub(super) fn summary(step: &Step) -> String {
    let words = step.text.split(|c: char| c.is_whitespace() || c.is_control());
    let text = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    if text.chars().count() > 80 { format!("{text:.79}…") } else { text }
}

fn read_bounded(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
}

fn read_ignored(path: &Path) -> Result<Ignored, Error> {
    let refuse = |line: Option<usize>, problem| {
        let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
        Error::Definition { place: format!("{}{line}", path.display()), problem }
    };
    let mut ignored = Ignored::default();
    let text = match fs::metadata(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(ignored),
        Ok(it) if !it.is_file() || it.len() > MAX_TEXT_BYTES => {
            Err("it is not a file of at most 1 MiB".into())
        }
        _ => read_bounded(path)
            .map_err(|cause| format!("cannot read it: {cause}"))
            .and_then(|bytes| dockerfile::decode(&bytes)),
    };
    for (number, line) in (1..).zip(text.map_err(|problem| refuse(None, problem))?.lines()) {
        // Such a pattern would match nothing, and so let through what it was meant to keep out.
        if line.contains(char::REPLACEMENT_CHARACTER) && !line.starts_with('#') {
            return Err(refuse(Some(number), "it is not UTF-8".into()));
        }
        ignored.add(line).map_err(|problem| refuse(Some(number), problem))?;
    }
    Ok(ignored)
}
