//! Turns a job and its image's recipe into what the agent is told. No language is known here.

use oncevm_image::{Language, Recipe, Runner, Volume};
use oncevm_protocol::{CaseStart, MAX_FRAME_TO_GUEST, Program, Run, RunnerMode, paths};
use serde_json::Value;

use crate::Error;
use crate::guest::{ProgramRunner, Step};
use crate::images::setup::{
    Environment, context_runner_directory, environment, merge_variable, program, runner_env,
    runner_of,
};
use crate::job::source::{Source, SourceKind};
use crate::job::{Job, Limits, Mode};
use crate::random::{entropy, hex};

fn add_sandbox_env(recipe: &Recipe, env: &mut Environment) {
    for (name, ours) in &recipe.sandbox_env {
        if ours.ends_with([':', ' ']) || !env.contains_key(name) {
            merge_variable(env, name, ours);
        }
    }
}

/// Whether the job sets what the interpreter takes only as it starts.
fn needs_cold_start(runner: &Runner, job: &Job, default: &Environment) -> bool {
    let is_read_at_start = |name: &str| {
        runner.cold_env.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == pattern,
        })
    };
    job.user.is_some()
        || job
            .env
            .iter()
            .any(|(name, value)| is_read_at_start(name) && default.get(name) != Some(value))
}

/// Whether the warm runner can take the cells of a sandbox that `job` describes.
pub(crate) fn suits_cells(job: &Job, recipe: &Recipe, volume: Option<&Volume>) -> bool {
    let moves = recipe.language.as_ref().is_some_and(|language| language.context.is_some());
    runner_of(recipe).is_some_and(|runner| {
        runner.cells.is_some()
            && (moves || job.directory().is_none())
            && !needs_cold_start(runner, job, &environment(recipe, volume))
    })
}

fn runner_mode(mode: Mode, recipe: &Recipe) -> Result<Option<RunnerMode>, Error> {
    match (mode, runner_of(recipe)) {
        (Mode::Cell, Some(Runner { cells: Some(_), .. })) => Ok(Some(RunnerMode::Cell)),
        (Mode::Cell, _) => {
            let problem = "runs no cells; python, python-data, javascript, typescript and ruby do";
            Err(Error::invalid("mode", format!("image {} {problem}", recipe.name)))
        }
        (Mode::Command, _) => Ok(None),
        (_, runner) => Ok(runner.filter(|it| it.displays).map(|_| RunnerMode::Displays)),
    }
}

/// How one job is started on one image.
#[derive(Clone)]
pub(crate) struct Plan {
    compiler: Option<Program>,
    program: Option<Program>,
    description: Option<Value>,
    /// The description as it is sent.
    line: Option<String>,
    pub(crate) runner_mode: Option<RunnerMode>,
    pub(crate) source: Option<Source>,
}

impl Plan {
    /// `is_warm` is false in a sandbox, where only a cell may find its runner waiting.
    pub(crate) fn new(
        job: &Job,
        recipe: &Recipe,
        volume: Option<&Volume>,
        is_warm: bool,
    ) -> Result<Self, Error> {
        let recipe = &*job.recipe_for_code(recipe)?;
        job.check_no_file_is_reserved(recipe)?;
        job.check_cell_options(recipe)?;
        let source = Source::of(job, recipe, !is_warm);
        let separate = source.as_ref().filter(|source| source.kind == SourceKind::Separate);
        separate.map_or(Ok(()), |source| source.check_is_named(job, recipe))?;
        let compile = recipe.language.as_ref().and_then(|language| language.compile.as_ref());
        let with_source = |command: &[String]| match separate {
            Some(source) => source.substitute(command),
            None => command.to_vec(),
        };
        let mode = job.effective_mode();
        let runner_mode = runner_mode(mode, recipe)?;
        let default = environment(recipe, volume);
        let mut env: Environment = default.clone().into_iter().chain(job.env.clone()).collect();
        if !is_warm {
            add_sandbox_env(recipe, &mut env);
        }
        job.adapt_to_user(&mut env);
        let with_entrypoint = |mut env: Environment| {
            env.extend(job.called_function().map(|name| ("ONCEVM_ENTRYPOINT".into(), name.into())));
            env
        };
        let compiler = compile
            .filter(|_| mode != Mode::Command)
            .map(|it| program(&with_source(it), &[], with_entrypoint(default.clone())));
        let (program, description) = match (&recipe.language, mode) {
            (None, _) if job.code.is_some() => {
                let problem = format!("image {} has no language, so it runs no code", recipe.name);
                return Err(Error::invalid("code", problem));
            }
            (None, _) | (_, Mode::Command) => {
                (Some(program(&[], &with_source(&job.args), env)), None)
            }
            (Some(Language { runner: None, command, .. }), _) => {
                (Some(program(&with_source(command), &job.args, with_entrypoint(env))), None)
            }
            (Some(Language { runner: Some(runner), .. }), _) => {
                let cold = !is_warm
                    || job.directory().is_some()
                    || needs_cold_start(runner, job, &default)
                    || (separate.is_some() && !runner.takes_source);
                // Only the guest knows all of another user's variables, which a cold runner has.
                let has_env = job.user.is_none() && (!job.env.is_empty() || env != default);
                let mut description = serde_json::json!({
                    "seed": hex(&entropy()?),
                    "args": job.args,
                    "env": has_env.then_some(&env),
                    "entrypoint": job.called_function(),
                    "has_files": !job.files.is_empty() || !is_warm,
                });
                if let Some(runner_mode) = runner_mode {
                    description["dialogue"] = serde_json::json!(runner_mode);
                }
                if let Some(source) = separate {
                    description["source"] = source.name().into();
                }
                if !is_warm {
                    description["in_sandbox"] = true.into();
                }
                if let Some(directory) = job.directory().filter(|_| mode == Mode::Cell) {
                    description["cwd"] = directory.into();
                }
                if job.assertions {
                    description["assertions"] = true.into();
                }
                let command = runner.cells.as_ref().filter(|_| mode == Mode::Cell);
                let command = with_source(command.unwrap_or(&runner.command));
                let program =
                    cold.then(|| program(&command, &job.args, runner_env(runner, env, "cold")));
                (program, Some(description))
            }
        };
        let program = program.map(|it| job.apply_user_and_cwd(it));
        Ok(Self { compiler, program, description, line: None, runner_mode, source })
    }

    /// For a cell of a further context. `language` is the built-in image whose runner it has.
    pub(crate) fn in_context(
        job: &Job,
        (recipe, volume): (&Recipe, Option<&Volume>),
        language: &Recipe,
    ) -> Result<Self, Error> {
        job.check_no_file_is_reserved(recipe)?;
        // The source travels in one frame with the environment.
        let length = job.cell_source().unwrap_or_default().len() as u64;
        super::check_max("code", length, MAX_FRAME_TO_GUEST as u64 / 2, "bytes")?;
        let start = language.language.as_ref().and_then(|it| it.context.as_ref());
        let start = start.expect("a context's language has a runner for it");
        let directory = context_runner_directory(language);
        let relocate = |text: &String| text.replace(paths::RUNNER, &directory);
        let mut env =
            Environment::from_iter(environment(recipe, volume).into_iter().chain(job.env.clone()));
        add_sandbox_env(recipe, &mut env);
        job.adapt_to_user(&mut env);
        for (name, value) in &start.env {
            merge_variable(&mut env, name, &relocate(value));
        }
        env.insert("ONCEVM_RUNNER".into(), "cold".into());
        env.insert("ONCEVM_CONTEXT".into(), paths::context_directory(job.context));
        let command = Vec::from_iter(start.command.iter().map(relocate));
        let description = serde_json::json!({
            "seed": hex(&entropy()?),
            "args": [],
            "env": null,
            "entrypoint": null,
            "has_files": true,
            "dialogue": RunnerMode::Cell,
            "in_sandbox": true,
        });
        Ok(Self {
            compiler: None,
            program: Some(job.apply_user_and_cwd(program(&command, &[], env))),
            description: Some(description),
            line: None,
            runner_mode: Some(RunnerMode::Cell),
            source: None,
        })
    }

    /// What runs the cases of a batch. `args` are theirs, if all have the same.
    pub(crate) fn case_start(&self, recipe: &Recipe, args: Option<&[String]>) -> CaseStart {
        let Some(program) = &self.program else {
            let takes_batches = runner_of(recipe).is_some_and(|runner| runner.takes_batches);
            return CaseStart::Runner { takes_batches };
        };
        let is_plain = program.user.is_none() && program.directory.is_none();
        match args.filter(|_| is_plain && self.preloads(recipe)) {
            Some(args) => CaseStart::Preloaded(self.case_program(program, recipe, args, "warm")),
            None => CaseStart::Cold,
        }
    }

    /// The plan of one case of a batch, which adds `args` and has a seed of its own.
    pub(crate) fn for_case(&self, recipe: &Recipe, args: &[String]) -> Result<Self, Error> {
        let mut plan = self.clone();
        plan.program = self.program.as_ref().map(|it| self.case_program(it, recipe, args, "cold"));
        if let Some(description) = &mut plan.description {
            (description["seed"], description["is_case"]) = (hex(&entropy()?).into(), true.into());
            if let Some(all) = description["args"].as_array_mut() {
                all.extend(args.iter().cloned().map(Value::from));
            }
        }
        Ok(plan)
    }

    fn case_program(
        &self,
        program: &Program,
        recipe: &Recipe,
        args: &[String],
        start: &str,
    ) -> Program {
        let mut program = program.clone();
        program.arguments.extend_from_slice(args);
        program
            .environment
            .extend(self.preloads(recipe).then(|| ("ONCEVM_CASE".into(), start.into())));
        program
    }

    fn preloads(&self, recipe: &Recipe) -> bool {
        let is_compiled = self.compiler.is_some() && self.description.is_none();
        is_compiled && recipe.language.as_ref().is_some_and(|language| language.preloads)
    }

    /// What has to make the program first, if anything.
    pub(crate) fn compiler(&self) -> Option<Program> {
        self.compiler.clone()
    }

    /// It must come before the job's files, and is sent even if it is one of them: a warm runner has
    /// its file open already.
    pub(crate) fn put_source(&self, job: &Job, runner: &mut ProgramRunner) {
        if let (Some(source), Some(code)) = (&self.source, job.main_source()) {
            runner.put(|writer| writer.bytes(&source.path(), None, code));
        }
    }

    /// Without input or a way to cancel it.
    pub(crate) fn step(&mut self, limits: &Limits) -> Step<'_> {
        let has_directory = self.program.as_ref().is_some_and(|it| it.directory.is_some());
        self.line = self.description.as_ref().map(|description| format!("{description}\n"));
        Step {
            run: Run {
                copies_source: has_directory && self.source.is_some() && self.compiler.is_none(),
                program: self.program.take(),
                description: self.line.as_deref(),
                runner_mode: self.runner_mode,
                // The byte past the limit shows that there was more.
                output_bytes: limits.output_bytes.saturating_add(1),
                ..Run::default()
            },
            wall: limits.wall,
            cpu: limits.cpu,
            ..Step::default()
        }
    }
}
