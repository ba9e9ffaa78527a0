//! A batch as JSON: a run's request, with its cases and how they are judged.

use std::fmt;

use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::case::{Case, Content};
use super::compare::Rules;
use super::{Batch, in_case};
use crate::job::{MAX_ENTRIES, bounded, parse, present, read_stdin};
use crate::{Error, Job, json};

/// Many short strings take far more memory than their JSON.
const MAX_ARGS_OF_ALL_CASES: usize = 2_000_000;

/// A run's request, whose limits hold for each case, and the cases.
#[cfg(feature = "schema")]
#[derive(schemars::JsonSchema)]
#[allow(dead_code, reason = "the two parts are read one after the other")]
pub struct BatchRequest {
    #[serde(flatten)]
    run: crate::job::Request,
    #[serde(flatten)]
    batch: Fields,
    /// Each runs in a fresh VM.
    #[schemars(length(min = 1))]
    cases: Vec<CaseJson>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
struct Fields {
    #[serde(default, deserialize_with = "read_cases")]
    #[cfg_attr(feature = "schema", schemars(skip))]
    cases: Option<Result<Vec<Case>, Error>>,
    /// `trimmed`, `exact` or `tokens`. The default is `trimmed`, in which line ends, and white space
    /// at the end of a line or of the text, do not count.
    compare: Option<String>,
    /// The absolute or relative error that a number may have.
    #[cfg_attr(feature = "schema", schemars(range(min = 0)))]
    tolerance: Option<f64>,
    /// Whether the cases after the first failure are skipped.
    stop_on_failure: Option<bool>,
}

/// One input, and what is expected for it.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Case"))]
#[serde(deny_unknown_fields)]
struct CaseJson {
    /// Copied to its result.
    name: Option<String>,
    /// Standard input, in place of the request's.
    stdin: Option<String>,
    /// The same in base64, for data that is not text.
    stdin_base64: Option<String>,
    /// Arguments, after the request's.
    #[serde(default, deserialize_with = "bounded")]
    args: Option<Vec<String>>,
    /// The function's argument, in place of the request's.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<serde_json::Value>"))]
    inputs: Option<Box<RawValue>>,
    /// What the program must print.
    expected_stdout: Option<String>,
    /// What the function must return.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<serde_json::Value>"))]
    expected_result: Option<Box<RawValue>>,
}

impl Batch {
    /// Reads a request as `docs/judging.md` describes it, in the encodings of [`Job::from_json`].
    pub fn from_json(text: &[u8]) -> Result<Self, Error> {
        let job = Job::from_request(parse(text)?)?;
        let Fields { cases, compare, tolerance, stop_on_failure } = parse(text)?;
        let compare = compare.map(|name| name.parse()).transpose()?.unwrap_or_default();
        Ok(Self {
            job,
            cases: cases.transpose()?.unwrap_or_default(),
            rules: Rules { compare, tolerance },
            stops_on_failure: stop_on_failure.unwrap_or_default(),
        })
    }
}

/// The inner error is about one case.
fn read_cases<'de, D: Deserializer<'de>>(
    field: D,
) -> Result<Option<Result<Vec<Case>, Error>>, D::Error> {
    let texts = field.deserialize_seq(BoundedList)?;
    let mut args = 0;
    let read = |(index, text): (usize, &RawValue)| {
        let case = read_case(text.get()).map_err(|error| in_case(index, error))?;
        args += case.args.len();
        if args > MAX_ARGS_OF_ALL_CASES {
            let problem = format!("together they have more than {MAX_ARGS_OF_ALL_CASES} args");
            return Err(Error::invalid("cases", problem));
        }
        Ok(case)
    };
    Ok(Some(texts.into_iter().enumerate().map(read).collect()))
}

fn read_case(text: &str) -> Result<Case, Error> {
    if !text.starts_with('{') {
        return Err(Error::invalid("", "it must be a JSON object"));
    }
    let case: CaseJson = json::parse(text.as_bytes()).map_err(|(path, problem)| {
        Error::invalid(path, problem.rsplit_once(" at line ").map_or(&*problem, |it| it.0))
    })?;
    Ok(Case {
        name: case.name,
        stdin: read_stdin(case.stdin, case.stdin_base64)?.map(Content::Bytes),
        args: case.args.unwrap_or_default(),
        inputs: case.inputs.map(|raw| raw.get().into()),
        expected_result: case.expected_result.map(|raw| raw.get().into()),
        expected_stdout: case.expected_stdout.map(|text| Content::Bytes(text.into())),
    })
}

struct BoundedList;

impl<'de> Visitor<'de> for BoundedList {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of cases")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Self::Value, A::Error> {
        let mut texts = Vec::new();
        while let Some(text) = source.next_element()? {
            if texts.len() == MAX_ENTRIES {
                return Err(A::Error::custom(format_args!(
                    "it has more than {MAX_ENTRIES} entries"
                )));
            }
            texts.push(text);
        }
        Ok(texts)
    }
}
