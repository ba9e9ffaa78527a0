//! The outcome of a batch, and of each of its cases.

use serde::{Serialize, Serializer};

use super::{Difference, Verdict};
use crate::result::run::Response;
use crate::{Run, Status, Usage};

/// The outcome of a batch. It serializes to the response in `docs/judging.md`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchRun {
    /// A unique, random id.
    pub id: String,
    /// The digest of the image that it ran on.
    pub image: String,
    /// How many cases were accepted.
    pub passed: usize,
    /// How many cases it has.
    pub total: usize,
    /// How compiling ended, if the language compiles. In any language, this also says why no case
    /// could start, as when the files do not fit.
    pub compile: Option<Run>,
    /// In the order given. Past 64 MiB in all, they have their output dropped and marked as
    /// truncated. A [listener](crate::BatchAttach::on_case) gets all of it.
    pub cases: Vec<CaseRun>,
    /// What was passed over in its requirements.
    pub warnings: Vec<String>,
    /// `run_ms` is the time that the cases took together, `cpu_ms` is their sum, and the memory is
    /// their largest. The rest is about compiling.
    pub usage: Usage,
}

/// The outcome of one case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CaseRun {
    /// Its position among the batch's cases, from 0.
    pub index: usize,
    /// Its name, if it was given one.
    pub name: Option<String>,
    /// How it was judged.
    pub verdict: Verdict,
    /// Where a wrong answer first differs.
    pub difference: Option<Difference>,
    /// What its program did.
    pub run: Run,
}

impl BatchRun {
    /// The batch as one run, for records.
    #[doc(hidden)]
    pub fn summary(&self) -> Run {
        let whole = || Run { status: Status::Ok, ..Run::new(self.id.clone(), &self.image) };
        Run { usage: self.usage, ..self.compile.clone().unwrap_or_else(whole) }
    }
}

/// The outcome of a batch.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Batch"))]
pub struct BatchResponse<'a> {
    id: &'a str,
    /// The digest of the image that it ran on.
    image: &'a str,
    /// How many cases were accepted.
    passed: usize,
    total: usize,
    /// How compiling ended, or why no case could start. Null if there is nothing to say.
    compile: Option<Response<'a>>,
    /// In the order given. In a stream this is empty, since each was an event.
    cases: Vec<CaseResponse<'a>>,
    /// What was passed over in its requirements. Absent when nothing was.
    #[serde(skip_serializing_if = "Option::is_none")]
    warnings: Option<&'a [String]>,
    usage: Usage,
}

/// The outcome of one case: a run's response with a verdict.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "CaseRun"))]
pub struct CaseResponse<'a> {
    /// Its position among the batch's cases, from 0.
    index: usize,
    name: Option<&'a str>,
    verdict: Verdict,
    /// Only a wrong answer has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    difference: Option<&'a Difference>,
    #[serde(flatten)]
    run: Response<'a>,
}

impl<'a> From<&'a BatchRun> for BatchResponse<'a> {
    fn from(batch: &'a BatchRun) -> Self {
        Self {
            id: &batch.id,
            image: &batch.image,
            passed: batch.passed,
            total: batch.total,
            compile: batch.compile.as_ref().map(Into::into),
            cases: batch.cases.iter().map(Into::into).collect(),
            warnings: Some(&*batch.warnings).filter(|list| !list.is_empty()),
            usage: batch.usage,
        }
    }
}

impl<'a> From<&'a CaseRun> for CaseResponse<'a> {
    fn from(CaseRun { index, name, verdict, difference, run }: &'a CaseRun) -> Self {
        let (name, difference) = (name.as_deref(), difference.as_ref());
        Self { index: *index, name, verdict: *verdict, difference, run: run.into() }
    }
}

impl Serialize for BatchRun {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        BatchResponse::from(self).serialize(serializer)
    }
}

impl Serialize for CaseRun {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        CaseResponse::from(self).serialize(serializer)
    }
}
