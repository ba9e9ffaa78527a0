//! `oncevm judge`: runs one program on a directory of test cases.

mod table;

use std::path::PathBuf;

use anyhow::Result;
use oncevm_executor::{Batch, BatchAttach, Cancel, Case, Ceilings, Compare, Executor, Job};
use oncevm_server::{read_file, set};

use self::table::Table;
use crate::output::{notify, print_line};
use crate::parse::pair;
use crate::run::{add_file, language_of};
use crate::{limits, machine, workspace};

const EXAMPLES: &str = "\
Examples:
  oncevm judge solution.py --cases tests
  oncevm judge solution.cpp --cases tests --cpu-ms 2000 --memory-limit 256M
  oncevm judge Main.java --cases tests --compare tokens --tolerance 1e-6 --stop-on-failure

The limits hold for each case. The exit code is 0 if all cases are accepted, 1 if not, and 125 if
oncevm fails.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// The source file, or - for standard input
    file: PathBuf,
    /// Has each input as NAME.in, and its answer as NAME.out or NAME.ans
    #[arg(long, value_name = "DIRECTORY")]
    cases: PathBuf,
    /// trimmed, which ignores line ends and trailing spaces; exact; or tokens
    #[arg(long, default_value = "trimmed")]
    compare: Compare,
    /// Accept a number with this absolute or relative error, such as 1e-6
    #[arg(long, value_name = "ERROR")]
    tolerance: Option<f64>,
    /// Skip the cases after the first failure
    #[arg(long)]
    stop_on_failure: bool,
    /// Print one JSON response in place of the table
    #[arg(long)]
    json: bool,
    /// The language of FILE [default: by its extension or shebang]
    #[arg(short, long)]
    language: Option<String>,
    /// An image's name or digest [default: the language's own]
    #[arg(long)]
    image: Option<String>,
    /// Set an environment variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    limits: limits::Flags,
    /// End a case that prints more [default: 1 MiB, or twice the longest answer]
    #[arg(long, value_name = "BYTES")]
    output_bytes: Option<u64>,
    /// Copy a file into /workspace, under its own name or as NAME
    #[arg(short = 'f', long = "file", visible_alias = "files", value_name = "[NAME=]FILE")]
    files: Vec<PathBuf>,
    /// Arguments for the program
    #[arg(last = true, value_name = "ARG")]
    args: Vec<String>,
    #[command(flatten)]
    packages: workspace::PackageFlags,
    #[command(flatten)]
    machine: machine::Flags,
}

pub(crate) fn execute(arguments: &Arguments) -> Result<u8> {
    let cases = Case::from_directory(&arguments.cases)?;
    let executor = workspace::executor(Ceilings::default()).start()?;
    let (cancel, count) = (Cancel::new()?, cases.len());
    let batch = Batch::new(arguments.job(&executor)?).cases(cases).compare(arguments.compare);
    let batch = set(batch, arguments.tolerance, Batch::tolerance);
    let batch = if arguments.stop_on_failure { batch.stop_on_failure() } else { batch };

    let mut table = Table::new(count, !arguments.json);
    let attach = BatchAttach::new().cancel(&cancel).on_case(|case| {
        if !table.add(case) {
            cancel.cancel();
        }
    });
    let outcome = executor
        .run_batch_attached(batch, if arguments.json { attach } else { attach.discard_cases() });
    table.finish()?;
    let judged = outcome?;
    if arguments.json {
        print_line(serde_json::to_string(&judged)?)?;
    } else {
        judged.warnings.iter().for_each(notify);
        table.summarize(&judged)?;
    }
    Ok(u8::from(judged.passed < judged.total))
}

impl Arguments {
    fn job(&self, executor: &Executor) -> Result<Job> {
        let ceilings = Ceilings::default();
        let code = read_file(&self.file, ceilings.code_bytes)?;
        let language = match (&self.language, &self.image) {
            (None, Some(image)) if !executor.has_only_interpreters(image) => None,
            (None, _) => Some(language_of(executor, &self.file, &code)?),
            (language, _) => language.clone(),
        };
        let mut job = set(Job::default().code(code), language, Job::language);
        job = set(job, self.image.as_ref(), Job::image).machine(self.machine.machine());
        job = set(self.limits.add_to(job), self.output_bytes, Job::output_bytes);
        job = self.env.iter().fold(job, |job, (name, value)| job.env(name, value));
        job = self.files.iter().try_fold(job, |job, file| add_file(job, file, &ceilings))?;
        self.packages.add_to(job.args(&self.args))
    }
}
