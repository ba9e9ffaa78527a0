//! Turns a job and its image's recipe into what the agent is told. No language is known here.

use std::collections::BTreeMap;
use std::time::SystemTime;

use oncevm_image::{Language, Recipe, Runner};
use oncevm_protocol::{JobFile, MAX_CHUNK, Program, Settings, Start, ToGuest, paths};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Attempt, Error};
use crate::job::{Ceilings, Job, Limits, Mode};
use crate::programs::MAX_PROGRAM_BYTES;

type Environment = BTreeMap<String, String>;

/// What the agent sets up before the snapshot.
pub(crate) fn settings(recipe: &Recipe) -> Settings {
    let language = recipe.language.as_ref();
    let runner = language.and_then(|language| language.runner.as_ref());
    Settings {
        writable_mib: recipe.machine.writable_mib,
        processes: recipe.machine.processes,
        main_file: language.map(|language| format!("main.{}", language.extensions[0])),
        runner_files: Vec::from_iter(runner.map(|it| (it.file_name().into(), it.source.clone()))),
        runner: runner.map(|runner| runner_program(runner, environment(recipe), &[], "warm")),
        cached: recipe.machine.cached.clone(),
    }
}

fn environment(recipe: &Recipe) -> Environment {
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
    standard.into_iter().chain(recipe.env.clone()).collect()
}

fn program(command: &[String], args: &[String], environment: Environment) -> Program {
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
pub(crate) struct Plan<'a> {
    job: &'a Job,
    has_main_file: bool,
    compiler: Option<Program>,
    program: Option<Program>,
    description: Option<String>,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(job: &'a Job, recipe: &Recipe) -> Result<Self, Error> {
        let mode = job.effective_mode();
        let usual = environment(recipe);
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
                let cold = needs_cold_start(runner, job, &usual);
                let description = serde_json::json!({
                    "seed": hex(&entropy()?),
                    "args": job.args,
                    "env": (!job.env.is_empty()).then_some(&env),
                    "entrypoint": job.called_function(),
                });
                let program = cold.then(|| runner_program(runner, env, &job.args, "cold"));
                (program, Some(format!("{description}\n")))
            }
        };
        Ok(Self { job, has_main_file: recipe.language.is_some(), compiler, program, description })
    }

    /// What has to make the program first, if anything.
    pub(crate) fn compiler(&self) -> Option<Program> {
        self.compiler.clone()
    }

    pub(crate) fn source_frames(&self, out: &mut Vec<u8>) {
        match &self.job.code {
            Some(code) => file_frames(JobFile::Main, code, out),
            None if self.has_main_file => push(out, &ToGuest::NoSource),
            None => {}
        }
    }

    pub(crate) fn start_frames(self, limits: &Limits, has_stdin: bool, out: &mut Vec<u8>) {
        let is_function = self.job.effective_mode() == Mode::Function;
        if is_function {
            let inputs = self.job.inputs.as_deref().unwrap_or("null");
            file_frames(JobFile::Inputs, inputs.as_bytes(), out);
        }
        let start = Start {
            now: now(),
            program: self.program,
            description: self.description.as_deref(),
            has_stdin,
            // The byte past each limit shows that there was more.
            output_bytes: limits.output_bytes.saturating_add(1),
            collect: is_function
                .then_some((JobFile::Result, limits.result_bytes.saturating_add(1))),
        };
        push(out, &ToGuest::Start(start));
    }
}

pub(crate) fn file_frames(file: JobFile, bytes: &[u8], out: &mut Vec<u8>) {
    bytes.chunks(MAX_CHUNK).for_each(|chunk| push(out, &ToGuest::Append(file, chunk)));
}

pub(crate) fn compile_frames(compiler: Program, output_bytes: u64, out: &mut Vec<u8>) {
    let start = Start {
        now: now(),
        program: Some(compiler),
        description: None,
        has_stdin: false,
        output_bytes,
        collect: Some((JobFile::Program, MAX_PROGRAM_BYTES + 1)),
    };
    push(out, &ToGuest::Start(start));
}

fn now() -> u64 {
    let since_1970 = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
    since_1970.unwrap_or_default().as_nanos() as u64
}

/// What a clone is sent before it waits in a pool.
pub fn pool_frames(recipe: &Recipe, may_rehearse: bool) -> Result<Vec<u8>, Error> {
    let runner = recipe.language.as_ref().and_then(|language| language.runner.as_ref());
    let rehearse = may_rehearse && runner.is_some_and(|runner| runner.rehearses);
    let mut frames = Vec::new();
    push(&mut frames, &ToGuest::Seed(entropy()?));
    push(&mut frames, &ToGuest::Prepare { rehearse });
    Ok(frames)
}

/// What a clone from a pool is sent to run `job` without standard input.
pub fn job_frames(job: &Job, recipe: &Recipe) -> Result<Vec<u8>, Error> {
    let mut frames = Vec::new();
    let plan = Plan::new(job, recipe)?;
    plan.source_frames(&mut frames);
    plan.start_frames(&Ceilings::default().admit(job, true)?, false, &mut frames);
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

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
