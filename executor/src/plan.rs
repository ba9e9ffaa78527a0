//! Turns a job and its image's recipe into what the agent is told. No language is known here.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use oncevm_image::{Language, Recipe, Runner, Volume};
use oncevm_protocol::{JobFile, MAX_CHUNK, Program, Settings, ToGuest, paths};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Attempt, Error};
use crate::job::{Ceilings, Job, Limits, Mode};
use crate::venue::Step;

type Environment = BTreeMap<String, String>;

const USUAL_USER: [u32; 2] = [1000, 1000];

/// What the agent sets up before the snapshot. With a volume the runner starts later.
pub(crate) fn settings(recipe: &Recipe, volume: Option<&Volume>) -> Settings {
    let runner = runner_of(recipe);
    Settings {
        writable_mib: recipe.machine.writable_mib,
        processes: recipe.machine.processes,
        main_file: main_file(recipe),
        runner_files: Vec::from_iter(runner.map(|it| (it.file_name().into(), it.source.clone()))),
        start: recipe
            .machine
            .start
            .as_ref()
            .map(|it| program(it, &[], environment(recipe, volume))),
        runner: warm_runner(recipe, None).filter(|_| volume.is_none()),
        cached: recipe.machine.cached.clone(),
        user: recipe.machine.user.unwrap_or(USUAL_USER),
        volume_links: volume.map(|volume| volume.links().to_vec()),
        has_scratch_disk: recipe.machine.scratch_mib.is_some(),
    }
}

pub(crate) fn warm_runner(recipe: &Recipe, volume: Option<&Volume>) -> Option<Program> {
    let mut env = environment(recipe, volume);
    env.extend(volume.map(|volume| ("ONCEVM_IMPORT".into(), volume.imports().join(" "))));
    runner_of(recipe).map(|runner| runner_program(runner, env, &[], "warm"))
}

pub(crate) fn runner_of(recipe: &Recipe) -> Option<&Runner> {
    recipe.language.as_ref()?.runner.as_ref()
}

fn main_file(recipe: &Recipe) -> Option<String> {
    recipe.language.as_ref().map(|language| format!("main.{}", language.extensions[0]))
}

/// Where a job's source is saved.
pub(crate) fn main_path(recipe: &Recipe) -> Option<PathBuf> {
    main_file(recipe).map(|name| Path::new(paths::WORKSPACE).join(name))
}

pub(crate) fn environment(recipe: &Recipe, volume: Option<&Volume>) -> Environment {
    let standard = [
        ("PATH", "/usr/local/bin:/usr/bin:/bin"),
        ("HOME", paths::HOME),
        ("USER", "user"),
        ("LOGNAME", "user"),
        ("LANG", "C.UTF-8"),
        ("ONCEVM_INPUTS", paths::INPUTS),
        ("ONCEVM_RESULT", paths::RESULT),
    ];
    let standard = standard.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let of_volume = volume.into_iter().flat_map(|volume| volume.env().clone());
    standard.into_iter().chain(recipe.env.clone()).chain(of_volume).collect()
}

pub(crate) fn program(command: &[String], args: &[String], environment: Environment) -> Program {
    Program { arguments: [command, args].concat(), environment: environment.into_iter().collect() }
}

fn runner_program(runner: &Runner, mut env: Environment, args: &[String], start: &str) -> Program {
    for (name, ours) in &runner.env {
        // A value that ends in a separator goes in front of the job's own.
        let value = match (ours.strip_suffix([':', ' ']), env.get(name)) {
            (Some(_), Some(theirs)) if !theirs.is_empty() => format!("{ours}{theirs}"),
            (alone, _) => alone.unwrap_or(ours).to_owned(),
        };
        env.insert(name.clone(), value);
    }
    env.insert("ONCEVM_RUNNER".into(), start.into());
    program(&runner.command, args, env)
}

/// Whether the job sets a variable that the interpreter reads only as it starts.
fn needs_cold_start(runner: &Runner, job: &Job, usual: &Environment) -> bool {
    let is_read_at_start = |name: &str| {
        runner.cold_env.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == pattern,
        })
    };
    job.env.iter().any(|(name, value)| is_read_at_start(name) && usual.get(name) != Some(value))
}

/// How one job is started on one image.
pub(crate) struct Plan {
    compiler: Option<Program>,
    program: Option<Program>,
    description: Option<String>,
}

impl Plan {
    /// `is_warm` says whether the VM's runner still waits.
    pub(crate) fn new(
        job: &Job,
        recipe: &Recipe,
        volume: Option<&Volume>,
        is_warm: bool,
    ) -> Result<Self, Error> {
        main_path(recipe).map_or(Ok(()), |path| job.check_source_is_free(&path))?;
        let mode = job.effective_mode();
        let usual = environment(recipe, volume);
        let env: Environment = usual.clone().into_iter().chain(job.env.clone()).collect();
        let with_entrypoint = |mut env: Environment| {
            env.extend(job.called_function().map(|name| ("ONCEVM_ENTRYPOINT".into(), name.into())));
            env
        };
        let compile = recipe.language.as_ref().and_then(|language| language.compile.as_ref());
        let compiler = compile.filter(|_| mode != Mode::Command).map(|command| {
            let mut env = with_entrypoint(usual.clone());
            env.insert("ONCEVM_PROGRAM".into(), paths::PROGRAM.into());
            program(command, &[], env)
        });
        let (program, description) = match (&recipe.language, mode) {
            (None, _) if job.code.is_some() => {
                let problem = format!("image {} has no language, so it runs no code", recipe.name);
                return Err(Error::invalid("code", problem));
            }
            (None, _) | (_, Mode::Command) => (Some(program(&[], &job.args, env)), None),
            (Some(Language { runner: None, command, .. }), _) => {
                (Some(program(command, &job.args, with_entrypoint(env))), None)
            }
            (Some(Language { runner: Some(runner), .. }), _) => {
                let cold = !is_warm || needs_cold_start(runner, job, &usual);
                let description = serde_json::json!({
                    "seed": hex(&entropy()?),
                    "args": job.args,
                    "env": (!job.env.is_empty()).then_some(&env),
                    "entrypoint": job.called_function(),
                    "has_files": !job.files.is_empty(),
                });
                let program = cold.then(|| runner_program(runner, env, &job.args, "cold"));
                (program, Some(format!("{description}\n")))
            }
        };
        Ok(Self { compiler, program, description })
    }

    /// What has to make the program first, if anything.
    pub(crate) fn compiler(&self) -> Option<Program> {
        self.compiler.clone()
    }

    /// Without input or a way to cancel it.
    pub(crate) fn step(&mut self, limits: &Limits) -> Step<'_> {
        Step {
            program: self.program.take(),
            description: self.description.as_deref(),
            // The byte past the limit shows that there was more.
            output_bytes: limits.output_bytes.saturating_add(1),
            wall: limits.wall,
            cpu: limits.cpu,
            ..Step::default()
        }
    }
}

pub(crate) fn file_frames(file: JobFile, bytes: &[u8], out: &mut Vec<u8>) {
    bytes.chunks(MAX_CHUNK).for_each(|chunk| push(out, &ToGuest::Append(file, chunk)));
}

pub(crate) fn now() -> u64 {
    let since_1970 = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
    since_1970.unwrap_or_default().as_nanos() as u64
}

/// What a clone is sent before it waits in a pool.
pub fn pool_frames(recipe: &Recipe, may_rehearse: bool) -> Result<Vec<u8>, Error> {
    let rehearse = may_rehearse && runner_of(recipe).is_some_and(|runner| runner.rehearses);
    let mut frames = Vec::new();
    push(&mut frames, &ToGuest::Seed(entropy()?));
    push(&mut frames, &ToGuest::Prepare { rehearse });
    Ok(frames)
}

/// What a clone from a pool is sent to run `job` without standard input.
pub fn job_frames(job: &Job, recipe: &Recipe) -> Result<Vec<u8>, Error> {
    let (mut frames, limits) = (Vec::new(), Ceilings::default().admit(job, true)?);
    file_frames(JobFile::Main, job.code.as_deref().unwrap_or_default(), &mut frames);
    job.inputs_text().inspect(|text| file_frames(JobFile::Inputs, text.as_bytes(), &mut frames));
    let expected = job.inputs_text().map(|_| (JobFile::Result, limits.result_bytes));
    Plan::new(job, recipe, None, true)?.step(&limits).start_frame(expected, &mut frames);
    Ok(frames)
}

pub(crate) fn push(out: &mut Vec<u8>, message: &impl serde::Serialize) {
    oncevm_protocol::encode(message, out).expect("our own messages are bounded and well formed");
}

pub(crate) fn entropy() -> Result<[u8; 32], Error> {
    let mut bytes = [0; 32];
    // The kernel fills a request of up to 256 bytes whole.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .to("get entropy")?;
    Ok(bytes)
}

/// Random, and so unique.
pub(crate) fn new_id() -> Result<String, Error> {
    Ok(hex(&entropy()?[..16]))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
