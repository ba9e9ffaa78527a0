//! Evaluates the stages that a target needs, and leaves only what changes files.

use std::collections::HashMap;
use std::path::PathBuf;

use serde::Serialize;

use super::chmod;
use super::expand::{self, Variables};
use super::file::{self, Dockerfile, Located};
use super::instruction::{self, Command, Instruction, NO_URL, is_remote};
use super::lines::Problem;
use super::mount::Mount;
use super::patterns::{Ignored, cleaned};
use crate::recipe::{CONTAINER_PATH, Container, MAX_ENV_BYTES};

/// The most that Linux takes in one argument.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// Where a command has its script.
const SCRIPT: &str = "/dev/pipes/script";

/// A stage of the file, or an image that one names. Stages are named by their place in the plan.
#[derive(Debug)]
pub(crate) struct Stage {
    pub(crate) origin: Origin,
    pub(crate) steps: Vec<Step>,
    pub(crate) container: Container,
    /// What a command's environment has: the image's variables and the `ARG`s.
    variables: Variables,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Scratch,
    Stage(usize),
    Image(String),
}

#[derive(Debug)]
pub(crate) struct Step {
    pub(crate) line: usize,
    /// The instruction as written.
    pub(crate) text: String,
    pub(crate) action: Action,
    pub(crate) is_forced: bool,
}

/// Its JSON is part of the cache's key. What it reads is skipped, and counts by its content.
#[derive(Debug, Serialize)]
pub(crate) enum Action {
    Run(Run),
    Copy(Copy),
    CreateDir { path: String, owner: String },
}

#[derive(Debug, Serialize)]
pub(crate) struct Run {
    pub(crate) arguments: Vec<String>,
    /// A path, and the executable text that the command has there.
    pub(crate) script: Option<(&'static str, String)>,
    pub(crate) env: Variables,
    pub(crate) working_dir: String,
    pub(crate) user: String,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) has_network: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct Copy {
    pub(crate) sources: Vec<String>,
    /// The name and the content of each heredoc.
    pub(crate) texts: Vec<(String, String)>,
    #[serde(skip)]
    pub(crate) stage: Option<usize>,
    #[serde(skip)]
    pub(crate) context: Option<PathBuf>,
    /// Absolute. A final slash makes it a directory.
    pub(crate) destination: String,
    pub(crate) owner: Option<String>,
    pub(crate) mode: Option<String>,
    pub(crate) excludes: Vec<String>,
    pub(crate) keeps_parents: bool,
    pub(crate) unpacks: bool,
}

type Images<'a> = &'a mut dyn FnMut(&str) -> Result<Container, String>;

/// The stages in an order in which they can be built, with the target last. `images` finds an image
/// that the file names. With `None`, this finds only the mistakes that no image could excuse.
pub(crate) fn plan(
    file: &Dockerfile,
    target: Option<&str>,
    arguments: &Variables,
    images: Option<Images>,
) -> Result<Vec<Stage>, Problem> {
    let names = || file.stages.iter().map(|stage| stage.from.name.as_deref());
    let index = match target.map(str::to_lowercase) {
        None => file.stages.len() - 1,
        Some(target) => names().rposition(|name| name == Some(&target)).ok_or_else(|| {
            let names = Vec::from_iter(names().flatten());
            Problem { line: 0, text: format!("it has no stage {target:?}, only {names:?}") }
        })?,
    };
    let mut globals = Variables::new();
    for side in ["BUILD", "TARGET"] {
        let parts = [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64")];
        let parts = parts.into_iter().chain([("OSVERSION", ""), ("VARIANT", "")]);
        globals.extend(parts.map(|(part, value)| (format!("{side}{part}"), value.into())));
    }
    let target = file.stages[index].from.name.clone();
    globals.insert("TARGETSTAGE".into(), target.unwrap_or("default".into()));
    for (name, value) in &mut globals {
        *value = arguments.get(name).unwrap_or(value).clone();
    }
    let (stages, planned, found) = Default::default();
    let images = images.map(|images| images as Images);
    let mut planner = Planner { file, arguments, globals, images, stages, planned, found };
    for Located { line, instruction, .. } in &file.arguments {
        let Instruction::Arg(pairs) = instruction else { continue };
        let mut globals = planner.globals.clone();
        planner.declare(pairs, &mut globals).map_err(|text| Problem { line: *line, text })?;
        planner.globals = globals;
    }
    planner.stage(index)?;
    Ok(planner.stages)
}

struct Planner<'a> {
    file: &'a Dockerfile,
    arguments: &'a Variables,
    globals: Variables,
    images: Option<Images<'a>>,
    stages: Vec<Stage>,
    /// The places in `stages` of the file's stages, and of the images.
    planned: HashMap<usize, usize>,
    found: HashMap<String, usize>,
}

/// Why an instruction cannot be planned.
enum Failure {
    Own(String),
    /// The line is that of another stage.
    Located(Problem),
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        Self::Own(text)
    }
}

impl Failure {
    fn at(self, line: usize, instruction: &str) -> Problem {
        let keyword = instruction.split_whitespace().next().unwrap_or_default().to_uppercase();
        match self {
            Self::Own(text) => Problem { line, text: format!("{keyword}: {text}") },
            Self::Located(problem) => problem,
        }
    }
}

impl Planner<'_> {
    fn stage(&mut self, index: usize) -> Result<usize, Problem> {
        if let Some(planned) = self.planned.get(&index) {
            return Ok(*planned);
        }
        let written = &self.file.stages[index];
        let mut stage = self.start(index).map_err(|it| it.at(written.line, "FROM"))?;
        let mut triggers = Vec::new();
        for text in std::mem::take(&mut stage.container.on_build) {
            let problem = |it: Problem| Failure::Own(format!("in its ONBUILD: {}", it.text));
            let parsed = file::instructions(&text, '\\');
            triggers.extend(parsed.map_err(|it| problem(it).at(written.line, "FROM"))?);
        }
        triggers.iter_mut().for_each(|trigger| trigger.line = written.line);

        let (mut is_forced, mut has_own_cmd) = (false, false);
        for located in triggers.iter().chain(&written.instructions) {
            let (line, text) = (located.line, located.text.clone());
            match &located.instruction {
                Instruction::Unsupported(why) => return Err(Problem { line, text: why.clone() }),
                Instruction::Cmd(_) => has_own_cmd = true,
                // The base's CMD was meant for the base's ENTRYPOINT.
                Instruction::Entrypoint(_) if !has_own_cmd => stage.container.cmd.clear(),
                _ => {}
            }
            is_forced |= located.is_forced;
            let has_variable = match &located.instruction {
                Instruction::Run(run) => run.mounts.iter().any(|it| it.contains('$')),
                _ => text.contains('$'),
            };
            match self.evaluate(&located.instruction, index, &mut stage) {
                Ok(Some(action)) => stage.steps.push(Step { line, text, action, is_forced }),
                Ok(None) => {}
                // The variable may be the image's.
                Err(Failure::Own(why))
                    if self.images.is_none() && has_variable && why != NO_URL => {}
                Err(failure) => return Err(failure.at(line, &text)),
            }
        }
        self.planned.insert(index, self.stages.len());
        self.stages.push(stage);
        Ok(self.stages.len() - 1)
    }

    fn start(&mut self, index: usize) -> Result<Stage, Failure> {
        let from = &self.file.stages[index].from;
        let expand = |word| expand::word(word, self.file.escape, &self.globals);
        if let Some(platform) = from.platform.as_deref().map(expand).transpose()?
            && !is_own_platform(&platform)
        {
            return Err(format!("--platform={platform} is not supported: only linux/amd64").into());
        }
        let name = expand(&from.base)?;
        let base = match self.file.stages[..index].iter().rposition(|it| has_name(it, &name)) {
            Some(earlier) => self.stage(earlier).map_err(Failure::Located)?,
            None if name.is_empty() => return Err(format!("{} is empty", from.base).into()),
            None => self.image(&name)?,
        };
        let Stage { container, variables, .. } = &self.stages[base];
        let (mut container, mut variables) = (container.clone(), variables.clone());
        container.env.entry("PATH".into()).or_insert(CONTAINER_PATH.into());
        variables.extend(container.env.clone());
        Ok(Stage { origin: Origin::Stage(base), steps: Vec::new(), container, variables })
    }

    fn image(&mut self, name: &str) -> Result<usize, String> {
        if let Some(found) = self.found.get(name) {
            return Ok(*found);
        }
        let (origin, container) = match (name, &mut self.images) {
            ("scratch", _) => (Origin::Scratch, Container::default()),
            (_, Some(images)) => (Origin::Image(name.into()), images(name)?),
            (_, None) => (Origin::Image(name.into()), Container::default()),
        };
        self.found.insert(name.into(), self.stages.len());
        self.stages.push(Stage {
            origin,
            steps: Vec::new(),
            container,
            variables: Variables::new(),
        });
        Ok(self.stages.len() - 1)
    }

    /// What `--from` names in the file's stage `index`: an earlier stage, or an image.
    fn source(&mut self, name: &str, index: usize) -> Result<usize, Failure> {
        let stages = &self.file.stages;
        let named = |stages: &[_]| stages.iter().rposition(|it| has_name(it, name));
        match name.parse().ok().or_else(|| named(&stages[..index])).or_else(|| named(stages)) {
            Some(earlier) if earlier < index => self.stage(earlier).map_err(Failure::Located),
            Some(_) => Err(format!("the stage {name} does not come before this one").into()),
            None => Ok(self.image(name)?),
        }
    }

    fn declare(
        &self,
        pairs: &[(String, Option<String>)],
        variables: &mut Variables,
    ) -> Result<(), String> {
        for (name, default) in pairs {
            let value = match (self.arguments.get(name), default) {
                (None, Some(default)) => Some(expand::word(default, self.file.escape, variables)?),
                (given, _) => given.or(self.globals.get(name)).cloned(),
            };
            variables.extend(value.map(|value| (name.clone(), value)));
        }
        check_variables(variables, 16 * MAX_ENV_BYTES)
    }

    fn evaluate(
        &mut self,
        instruction: &Instruction,
        index: usize,
        stage: &mut Stage,
    ) -> Result<Option<Action>, Failure> {
        let (Stage { container, variables, .. }, escape) = (&mut *stage, self.file.escape);
        let expand = |word: &str| expand::word(word, escape, variables);
        let expand_all = |words: &[String]| -> Result<Vec<_>, _> {
            words.iter().map(|word| expand(word)).collect()
        };
        let expand_pairs = |pairs: &[(String, String)]| -> Result<Vec<_>, String> {
            pairs.iter().map(|(name, value)| Ok((expand(name)?, expand(value)?))).collect()
        };
        match instruction {
            Instruction::Run(run) => return Ok(Some(Action::Run(self.run(run, index, stage)?))),
            Instruction::Copy(copy) => {
                return Ok(Some(Action::Copy(self.copy(copy, index, stage)?)));
            }
            Instruction::Workdir(path) => {
                container.working_dir = absolute(&expand(path)?, container);
                let (path, owner) = (container.working_dir.clone(), container.user.clone());
                return Ok((path != "/").then_some(Action::CreateDir { path, owner }));
            }
            Instruction::Arg(pairs) => self.declare(pairs, variables)?,
            Instruction::Env(pairs) => {
                let pairs = expand_pairs(pairs)?;
                container.env.extend(pairs.clone());
                variables.extend(pairs);
                check_variables(&container.env, MAX_ENV_BYTES)?;
            }
            Instruction::Label(pairs) => {
                container.labels.extend(expand_pairs(pairs)?);
                container.check_size()?;
            }
            Instruction::User(user) => container.user = expand(user)?,
            Instruction::StopSignal(signal) => container.stop_signal = expand(signal)?,
            Instruction::Shell(words) => container.shell.clone_from(words),
            Instruction::Cmd(command) => container.cmd = arguments_of(command, container),
            Instruction::Entrypoint(it) => container.entrypoint = arguments_of(it, container),
            Instruction::Volume(paths) => {
                container.volumes.extend(expand_all(paths)?);
                container.check_size()?;
            }
            Instruction::Expose(ports) => {
                for port in expand_all(ports)?.iter().flat_map(|it| it.split_whitespace()) {
                    let protocol = if port.contains('/') { "" } else { "/tcp" };
                    container.exposed_ports.insert(format!("{}{protocol}", port.to_lowercase()));
                }
                container.check_size()?;
            }
            Instruction::OnBuild(text) => container.on_build.push(text.clone()),
            Instruction::From(_) => return Err(Failure::Own("it cannot follow ONBUILD".into())),
            Instruction::Ignored | Instruction::Unsupported(_) => {}
        }
        Ok(None)
    }

    fn run(&mut self, run: &instruction::Run, index: usize, stage: &Stage) -> Result<Run, Failure> {
        let (Stage { container, variables, .. }, escape) = (stage, self.file.escape);
        let mut mounts = Vec::new();
        for text in &run.mounts {
            let mut mount = Mount::parse(text, |word| expand::word(word, escape, variables))?;
            mount.stage = mount.from.as_ref().map(|name| self.source(name, index)).transpose()?;
            // The working directory may be the image's.
            let is_known = self.images.is_some() || mount.target.starts_with('/');
            if !mount.target.is_empty() {
                mount.target = absolute(&mount.target, container);
            }
            if mount.target == "/" && is_known {
                return Err(format!("--mount={text} has / as its target").into());
            }
            mounts.push(mount);
        }
        let arguments = arguments_of(&run.command, container);
        if arguments.is_empty() || arguments.iter().any(|it| it.contains('\0')) {
            return Err(Failure::Own("its command is empty, or has a NUL character".into()));
        } else if arguments.iter().any(|it| it.len() > MAX_ARGUMENT_BYTES) {
            return Err(Failure::Own("its command is longer than 128 KiB".into()));
        }
        Ok(Run {
            arguments,
            script: match &run.command {
                Command::Script(text) => Some((SCRIPT, text.clone())),
                _ => None,
            },
            env: variables.clone(),
            working_dir: absolute(".", container),
            user: run.user.as_ref().unwrap_or(&container.user).clone(),
            mounts,
            has_network: run.has_network,
        })
    }

    fn copy(
        &mut self,
        copy: &instruction::Copy,
        index: usize,
        Stage { container, variables, .. }: &Stage,
    ) -> Result<Copy, Failure> {
        let escape = self.file.escape;
        let expand = |word: &String| expand::word(word, escape, variables);
        let optional = |flag: &Option<String>| {
            flag.as_ref().map(expand).transpose().map(|it| it.filter(|it| !it.is_empty()))
        };
        let stage = optional(&copy.from)?.map(|name| self.source(&name, index)).transpose()?;
        let sources: Vec<_> = copy.sources.iter().map(expand).collect::<Result<_, _>>()?;
        if sources.iter().any(|source| is_remote(source)) {
            return Err(Failure::Own(NO_URL.into()));
        }
        let mut texts = Vec::new();
        for heredoc in &copy.heredocs {
            let content = heredoc.content();
            let text =
                if heredoc.expands { expand::heredoc(&content, variables)? } else { content };
            texts.push((cleaned(&heredoc.name), text));
        }
        let written = expand(&copy.destination)?;
        let mut destination = absolute(&written, container);
        if matches!(written.rsplit('/').next(), Some("" | "." | "..")) && destination != "/" {
            destination.push('/');
        }
        let mode = optional(&copy.mode)?;
        mode.as_ref().map(|mode| chmod::apply(mode, 0, false)).transpose()?;
        let excludes: Vec<_> = copy.excludes.iter().map(expand).collect::<Result<_, _>>()?;
        excludes.iter().try_for_each(|pattern| Ignored::default().add(pattern))?;
        Ok(Copy {
            sources,
            texts,
            stage,
            context: copy.context.clone(),
            destination,
            owner: optional(&copy.owner)?,
            mode,
            excludes,
            keeps_parents: copy.keeps_parents,
            unpacks: copy.unpacks,
        })
    }
}

fn has_name(stage: &file::WrittenStage, name: &str) -> bool {
    stage.from.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name))
}

fn is_own_platform(platform: &str) -> bool {
    let platform = platform.to_lowercase().replace("x86_64", "amd64").replace("x86-64", "amd64");
    matches!(&*platform, "linux" | "amd64" | "linux/amd64") || platform.starts_with("linux/amd64/")
}

fn absolute(path: &str, container: &Container) -> String {
    let start = if path.starts_with('/') { "" } else { &container.working_dir };
    format!("/{}", cleaned(&format!("{start}/{path}")))
}

fn arguments_of(command: &Command, container: &Container) -> Vec<String> {
    match command {
        Command::Exec(words) => words.clone(),
        Command::Script(_) => vec![SCRIPT.into()],
        Command::Shell(line) if container.shell.is_empty() => {
            vec!["/bin/sh".into(), "-c".into(), line.clone()]
        }
        Command::Shell(line) => container.shell.iter().chain([line]).cloned().collect(),
    }
}

fn check_variables(variables: &Variables, max_bytes: usize) -> Result<(), String> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    if let Some((name, _)) = variables.iter().find(is_bad) {
        return Err(format!("{name:?} is not a variable's name, or its value has a NUL character"));
    }
    match variables.iter().map(|(name, value)| name.len() + value.len() + 1).sum::<usize>() {
        bytes if bytes <= max_bytes => Ok(()),
        _ => Err(format!("the variables are larger than {} KiB in all", max_bytes >> 10)),
    }
}
