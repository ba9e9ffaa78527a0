//! Batches: one program, compiled once, and a fresh VM for each of its cases.

mod attach;
mod case;
mod case_files;
mod collector;
mod compare;
mod compare_json;
mod execute;
mod program;
mod request;
mod result;
mod saved_text;
mod schedule;
mod totals;
mod verdict;

pub use attach::BatchAttach;
pub use case::Case;
pub use compare::{Compare, Difference};
pub(crate) use execute::AdmittedBatch;
#[cfg(feature = "schema")]
pub use request::BatchRequest;
pub use result::{BatchResponse, BatchRun, CaseResponse, CaseRun};
pub use verdict::Verdict;

use self::compare::Rules;
use crate::job::check_max;
use crate::{Ceilings, Error, Job, Mode};

/// A job and the cases to run it on. The job's limits hold for each case.
///
/// The host compares each case's output with what is expected, which no guest ever sees.
///
/// ```
/// use oncevm_executor::{Batch, Case, Executor, Job, Verdict};
///
/// let job = Job::new("python", "print(sum(map(int, input().split())))");
/// let batch = Batch::new(job)
///     .case(Case::new().stdin("1 2").expected_stdout("3"))
///     .case(Case::new().stdin("2 2").expected_stdout("5"));
/// let judged = Executor::builder().start()?.run_batch(batch)?;
/// assert_eq!((judged.passed, judged.cases[1].verdict), (1, Verdict::WrongAnswer));
/// # Ok::<(), oncevm_executor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch {
    job: Job,
    cases: Vec<Case>,
    rules: Rules,
    stops_on_failure: bool,
}

impl Batch {
    /// Starts with no cases.
    pub fn new(job: Job) -> Self {
        Self { job, cases: Vec::new(), rules: Rules::default(), stops_on_failure: false }
    }

    /// Adds a case.
    pub fn case(self, case: Case) -> Self {
        self.cases([case])
    }

    /// Adds cases.
    pub fn cases(mut self, cases: impl IntoIterator<Item = Case>) -> Self {
        self.cases.extend(cases);
        self
    }

    /// Sets how output is compared, by default [`Compare::Trimmed`].
    pub fn compare(mut self, compare: Compare) -> Self {
        self.rules.compare = compare;
        self
    }

    /// Accepts a number whose absolute or relative error is at most this.
    pub fn tolerance(mut self, tolerance: f64) -> Self {
        self.rules.tolerance = Some(tolerance);
        self
    }

    /// Skips every case after the first that is not accepted.
    pub fn stop_on_failure(self) -> Self {
        Self { stops_on_failure: true, ..self }
    }

    /// Sets the tenant of its job. See [`Job::tenant`].
    pub fn tenant(self, name: impl Into<String>) -> Self {
        Self { job: self.job.tenant(name), ..self }
    }

    /// Checks the cases, and settles the job's mode and output limit by them.
    fn admit(mut self, ceilings: &Ceilings) -> Result<Self, Error> {
        let Self { job, cases, rules, .. } = &mut self;
        if cases.is_empty() {
            return Err(Error::invalid("cases", "give at least one"));
        }
        check_max("cases", cases.len() as u64, ceilings.cases, "cases")?;
        rules.check()?;
        if job.mode.is_none() && cases.iter().any(|case| case.inputs.is_some()) {
            job.mode = Some(Mode::Function);
        }
        for (index, case) in cases.iter().enumerate() {
            case.check(job, ceilings).map_err(|error| in_case(index, error))?;
        }
        job.limits
            .output_bytes
            .get_or_insert(case::likely_output_bytes(cases).min(ceilings.output_bytes));
        Ok(self)
    }
}

/// Makes a refusal name the case.
fn in_case(index: usize, error: Error) -> Error {
    match error {
        Error::InvalidRequest { field, problem } => {
            Error::invalid(format!("cases[{index}].{field}").trim_end_matches('.'), problem)
        }
        error => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(json: &str) -> Result<Batch, String> {
        let json = format!(r#"{{"language": "python", "code": "", {json}}}"#);
        let ceilings = Ceilings { cases: 3, output_bytes: 4 << 20, ..Ceilings::default() };
        let batch = Batch::from_json(json.as_bytes()).and_then(|it| it.admit(&ceilings));
        batch.map_err(|error| error.to_string())
    }

    #[test]
    fn each_refusal_names_its_field_and_its_case() {
        let long = |field, bytes| format!(r#""cases": [{{"{field}": "{}"}}]"#, "a".repeat(bytes));
        let many = format!(r#""cases": [{}{{}}]"#, "{},".repeat(200_000));
        for (json, start) in [
            (r#""stdin": """#, "cases: give at least one"),
            (r#""cases": {}"#, "cases: invalid type"),
            (r#""cases": [{}, {}, {}, {}]"#, "cases: 4 cases is above the ceiling of 3"),
            (&many, "cases: it has more than"),
            (r#""cases": [{}, ["a"]]"#, "cases[1]: it must be a JSON object"),
            (r#""cases": [{}, {"expected": "1"}]"#, "cases[1].expected: unknown field"),
            (r#""cases": [{"stdin": 1}]"#, "cases[0].stdin: invalid type"),
            (r#""cases": [{"stdin": "", "stdin_base64": ""}]"#, "cases[0].stdin_base64: give"),
            (r#""cases": [{"args": ["\u0000"]}]"#, "cases[0].args: a process cannot"),
            (r#""cases": [{"expected_result": 1}]"#, "cases[0].expected_result: only"),
            (r#""mode": "script", "cases": [{"inputs": 1}]"#, "cases[0].inputs: only"),
            (&long("name", 2000), "cases[0].name: 2000 bytes is above"),
            (&long("expected_stdout", 5 << 20), "cases[0].expected_stdout: 5242880 bytes"),
            (r#""cases": [{}], "compare": "fuzzy""#, "compare: \"fuzzy\" is not"),
            (r#""cases": [{}], "tolerance": -1"#, "tolerance: it must be"),
            (r#""cases": [{}], "tolerance": 1, "compare": "EXACT""#, "tolerance: compare exact"),
            (r#""cases": [{}], "limit": {}"#, "limit: unknown field"),
        ] {
            let error = admit(json).unwrap_err();
            assert!(error.starts_with(start), "{error}");
        }
        let error = Job::from_json(br#"{"cases": []}"#).unwrap_err().to_string();
        assert_eq!(error, "cases: only a batch has this field");
    }

    #[test]
    fn the_cases_settle_the_mode_and_the_default_output_limit() {
        let job = |json: &str| admit(json).unwrap().job;
        let function = job(r#""cases": [{}, {"inputs": null, "expected_result": null}]"#);
        assert_eq!(
            (function.mode, function.limits.output_bytes),
            (Some(Mode::Function), Some(1 << 20))
        );
        let limit = |bytes| {
            let answer = "a".repeat(bytes);
            job(&format!(r#""cases": [{{"expected_stdout": "{answer}"}}]"#)).limits.output_bytes
        };
        assert_eq!([1 << 20, 3 << 20].map(limit), [Some(2 << 20), Some(4 << 20)]);
    }
}
