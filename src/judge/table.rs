//! A row for each case, in their order, and a progress bar below them on a terminal.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use oncevm_executor::{BatchRun, CaseRun, Difference, Run, Status, Verdict};

use crate::output::{notify, print_line};

const HEADING: &str = "VERDICT             TIME        CPU      MEMORY  CASE";
const BAR: &str = "{pos}/{len} cases [{bar:30}] {elapsed}";
const MAX_MESSAGE_CHARS: usize = 200;
const STDERR_LINES: usize = 10;

pub(super) struct Table {
    /// It is drawn only once it has moved, which is after the compiler's own progress.
    bar: ProgressBar,
    has_rows: bool,
    /// Rows that wait for an earlier case, each with the end of a failed program's standard error.
    waiting: BTreeMap<usize, (String, String)>,
    printed: usize,
    has_shown_stderr: bool,
    counts: BTreeMap<String, usize>,
    error: Option<anyhow::Error>,
}

impl Table {
    pub(super) fn new(cases: usize, has_rows: bool) -> Self {
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::new(cases as u64).with_style(style.progress_chars("=> "));
        let (waiting, printed, has_shown_stderr, counts, error) = Default::default();
        Self { bar, has_rows, waiting, printed, has_shown_stderr, counts, error }
    }

    /// Returns false if the table cannot be written.
    pub(super) fn add(&mut self, case: &CaseRun) -> bool {
        self.bar.inc(1);
        if case.verdict != Verdict::Accepted {
            *self.counts.entry(case.verdict.to_string()).or_default() += 1;
        }
        // The compiler's message says all there is to say.
        if self.has_rows && case.verdict != Verdict::CompileError {
            self.waiting.insert(case.index, (row(case), end_of_stderr(case)));
        }
        while let Some((mut text, stderr)) = self.waiting.remove(&self.printed) {
            if self.printed == 0 {
                text = format!("{HEADING}\n{text}");
            }
            if !stderr.is_empty() && !std::mem::replace(&mut self.has_shown_stderr, true) {
                text += &stderr;
            }
            self.printed += 1;
            self.error = self.bar.suspend(|| print_line(text)).err().or(self.error.take());
        }
        self.error.is_none()
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        self.bar.finish_and_clear();
        self.error.take().map_or(Ok(()), Err)
    }

    pub(super) fn summarize(&self, judged: &BatchRun) -> Result<()> {
        if let Some(compile) = judged.compile.as_ref().filter(|it| it.status != Status::Ok) {
            let _ = io::stderr().write_all(compile.stderr_bytes());
            if compile.status != Status::CompileError || compile.stderr.is_empty() {
                notify(cause(compile));
            }
        }
        let others = self.counts.iter().map(|(verdict, count)| format!(", {count} {verdict}"));
        print_line(format_args!(
            "{} of {} accepted{}",
            judged.passed,
            judged.total,
            String::from_iter(others)
        ))
    }
}

fn row(CaseRun { name, verdict, difference, run, .. }: &CaseRun) -> String {
    let [time, cpu] = [run.usage.run_ms, run.usage.cpu_ms].map(|ms| match ms {
        0.0 => "-".into(),
        _ => format!("{ms:.0} ms"),
    });
    let memory = match run.usage.peak_memory_bytes {
        0 => "-".into(),
        bytes => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
    };
    let name = printable(name.as_deref().unwrap_or_default());
    let row = format!("{:13}  {time:>9}  {cpu:>9}  {memory:>10}  {name}", verdict.to_string());
    match (verdict, difference) {
        (_, Some(Difference { place, expected, actual, .. })) => {
            let quote = |it: &Option<String>| {
                it.as_ref().map_or("nothing more".into(), |it| format!("{it:?}"))
            };
            format!("{row}\n  {place}: expected {}, but got {}", quote(expected), quote(actual))
        }
        (Verdict::Error, _) => format!("{row}\n  {}", cause(run)),
        (Verdict::OutputLimit, _) if run.stderr_truncated => {
            format!("{row}\n  standard error passed the limit; allow more with --output-bytes")
        }
        _ => row,
    }
}

fn cause(run: &Run) -> String {
    printable(&match (&run.error, run.signal, run.exit_code) {
        (Some(error), ..) => format!("{}: {}", error.kind, error.message),
        (_, Some(signal), _) => format!("killed by signal {signal}"),
        (.., Some(code)) => format!("exit code {code}"),
        _ => run.status.to_string(),
    })
}

fn end_of_stderr(case: &CaseRun) -> String {
    let lines = case.run.stderr.lines().rev().take(if case.verdict == Verdict::Error {
        STDERR_LINES
    } else {
        0
    });
    Vec::from_iter(lines).iter().rev().map(|line| format!("\n  | {}", printable(line))).collect()
}

/// A judged program must not be able to move the cursor, and write a verdict of its own.
fn printable(text: &str) -> String {
    text.chars().take(MAX_MESSAGE_CHARS).map(|it| if it.is_control() { ' ' } else { it }).collect()
}
