//! A build as a list of steps, for callers that have no Dockerfile.

use std::path::PathBuf;

use super::expand::quoted;
use super::file::{self, Dockerfile, Located};
use super::instruction::{Command, Copy, From, Instruction, Run};
use super::lines::Problem;

/// One step of an image's build. Its text is taken as it is, so nothing needs quoting.
#[derive(Clone, Debug)]
#[must_use]
pub struct BuildStep {
    /// What progress and errors show.
    text: String,
    instruction: Result<Instruction, String>,
    is_forced: bool,
}

impl BuildStep {
    fn new(text: String, instruction: Instruction) -> Self {
        Self { text, instruction: Ok(instruction), is_forced: false }
    }

    fn running(text: &str, command: Command) -> Self {
        let run = Run { command, mounts: Vec::new(), has_network: true, user: None };
        Self::new(format!("RUN {text}"), Instruction::Run(run))
    }

    /// Runs a command line in the image's shell, which is `/bin/sh` by default.
    pub fn run(command: impl AsRef<str>) -> Self {
        Self::running(command.as_ref(), Command::Shell(command.as_ref().into()))
    }

    /// Runs a program with its arguments, and no shell.
    pub fn exec(args: impl IntoIterator<Item: Into<String>>) -> Self {
        let args = Vec::from_iter(args.into_iter().map(Into::into));
        Self::running(&format!("{args:?}"), Command::Exec(args))
    }

    /// Copies files of the context, as `COPY` does. A source may have wildcards.
    pub fn copy(
        sources: impl IntoIterator<Item: AsRef<str>>,
        destination: impl AsRef<str>,
    ) -> Self {
        let sources = Vec::from_iter(sources.into_iter().map(|it| quoted(it.as_ref(), "")));
        let destination = quoted(destination.as_ref(), "");
        let text = format!("COPY {} {destination}", sources.join(" "));
        Self::new(text, Instruction::Copy(Copy { sources, destination, ..Copy::default() }))
    }

    /// Like [`Self::copy`], but a source that is a tar file is unpacked, as `ADD` does.
    pub fn add(sources: impl IntoIterator<Item: AsRef<str>>, destination: impl AsRef<str>) -> Self {
        let mut step = Self::copy(sources, destination);
        step.text.replace_range(.."COPY".len(), "ADD");
        step.with_copy("add", |copy| copy.unpacks = true)
    }

    /// Sets a variable for later steps and for the image. `$NAME` and `${NAME}` in `value` are
    /// replaced, so that it can add to `PATH`.
    pub fn env(name: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        let pair = (quoted(name.as_ref(), ""), quoted(value.as_ref(), "$"));
        Self::new(format!("ENV {}", name.as_ref()), Instruction::Env(vec![pair]))
    }

    /// Sets the working directory of later steps and of the image, and creates it.
    pub fn workdir(path: impl AsRef<str>) -> Self {
        let path = path.as_ref();
        Self::new(format!("WORKDIR {path}"), Instruction::Workdir(quoted(path, "")))
    }

    /// Sets the user of later steps and of the image: `USER` or `USER:GROUP`, by name or number.
    pub fn user(user: impl AsRef<str>) -> Self {
        let user = user.as_ref();
        Self::new(format!("USER {user}"), Instruction::User(quoted(user, "")))
    }

    /// Any one instruction, as a Dockerfile would have it, with its quotes and variables.
    pub fn instruction(text: impl AsRef<str>) -> Self {
        let instruction = match file::instructions(text.as_ref(), '\\').as_deref() {
            Ok([only]) => Ok(only.instruction.clone()),
            Ok(all) => Err(format!("it holds {} instructions instead of one", all.len())),
            Err(problem) => Err(problem.text.clone()),
        };
        Self { text: text.as_ref().into(), instruction, is_forced: false }
    }

    /// Runs this one command as `user`, or gives that user the files that this step copies.
    pub fn as_user(mut self, user: impl AsRef<str>) -> Self {
        if let Ok(Instruction::Run(run)) = &mut self.instruction {
            run.user = Some(user.as_ref().into());
            return self;
        }
        self.with_copy("as_user", |copy| copy.owner = Some(quoted(user.as_ref(), "")))
    }

    /// Gives the files that this step copies this mode.
    pub fn mode(self, mode: u32) -> Self {
        self.with_copy("mode", |copy| copy.mode = Some(format!("{mode:o}")))
    }

    /// Copies from this directory in place of the build's context. No `.dockerignore` applies.
    pub fn context(self, directory: impl Into<PathBuf>) -> Self {
        self.with_copy("context", |copy| copy.context = Some(directory.into()))
    }

    /// Runs this step and all later ones of its stage even if the cache has them.
    pub fn no_cache(self) -> Self {
        Self { is_forced: true, ..self }
    }

    fn with_copy(mut self, method: &str, change: impl FnOnce(&mut Copy)) -> Self {
        match &mut self.instruction {
            Ok(Instruction::Copy(copy)) => change(copy),
            Ok(_) => self.instruction = Err(format!("{method} does not apply to such a step")),
            Err(_) => {}
        }
        self
    }
}

impl Dockerfile {
    /// A step's line is its place in the list, from 1.
    pub(crate) fn of_steps(base: &str, steps: &[BuildStep]) -> Result<Dockerfile, Problem> {
        let from = From { base: quoted(base, ""), name: None, platform: None };
        let first = BuildStep::new(format!("FROM {base}"), Instruction::From(from));
        let locate = |(line, step): (usize, &BuildStep)| {
            let BuildStep { text, instruction, is_forced } = step.clone();
            let instruction = instruction.map_err(|text| Problem { line, text })?;
            Ok(Located { line, text, instruction, is_forced })
        };
        let located = [&first].into_iter().chain(steps).enumerate().map(locate);
        Dockerfile::new(located.collect::<Result<_, _>>()?, '\\')
    }
}
