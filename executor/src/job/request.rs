//! A job as JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::de::{DeserializeOwned, Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Job, Machine, RequestedLimits};
use crate::guest::Upload;
use crate::text::as_utf8;
use crate::{Error, json};

/// More entries than the default ceilings allow in `args`, `env`, `labels` or `files`.
pub(crate) const MAX_ENTRIES: usize = 120_000;

/// A field that is `null` counts as absent, except `inputs`, where `null` is a value.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "RunRequest"))]
#[serde(deny_unknown_fields)]
pub struct Request {
    /// A language or its alias, in any letter case. Give this or `image`.
    language: Option<String>,
    /// An image's name or digest, or `docker://REFERENCE` where the operator allows it. By default
    /// the language's own.
    image: Option<String>,
    machine: Option<Machine>,
    /// `script`, `function`, `cell` or `command`. By default `function` if there are inputs, else
    /// `script`.
    mode: Option<String>,
    /// The source, which is saved in the working directory as `main.EXT`, or as
    /// `_oncevm_main.EXT` with a diff, in a sandbox, or beside another `main.EXT`.
    code: Option<String>,
    /// The function to call, by default `handler`.
    entrypoint: Option<String>,
    /// The function's argument.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<serde_json::Value>"))]
    inputs: Option<Box<RawValue>>,
    /// Standard input.
    stdin: Option<String>,
    /// Standard input in base64, for data that is not text.
    stdin_base64: Option<String>,
    /// The program's arguments. In mode `command`, the program comes first.
    #[serde(default, deserialize_with = "bounded")]
    args: Option<Vec<String>>,
    /// Environment variables.
    #[serde(default, deserialize_with = "bounded")]
    env: Option<BTreeMap<String, String>>,
    /// Who runs the program: `USER` or `USER:GROUP`, each a name or a number, such as `root`. By
    /// default the image's user, or the sandbox's.
    user: Option<String>,
    /// The directory that it starts in: absolute, or relative to `/workspace`.
    cwd: Option<String>,
    /// Files for the workspace.
    #[serde(default, deserialize_with = "bounded")]
    files: Option<Vec<FileJson>>,
    /// Dependencies, in the language's own notation.
    #[serde(default, deserialize_with = "bounded")]
    packages: Option<Vec<String>>,
    /// The text of a requirements or lock file.
    requirements: Option<String>,
    /// Whether to provide the packages that a lock, requirements or project file in `files` lists.
    install: Option<bool>,
    /// Whether to report `changes`.
    diff: Option<bool>,
    /// For a cell in a sandbox, the id of its context. By default the image's own interpreter.
    context: Option<u32>,
    /// Whether a cell displays its value in place of giving a result, and shows data as JSON too.
    rich_results: Option<bool>,
    /// Names of capabilities that the operator has configured for this tenant.
    #[serde(default, deserialize_with = "bounded")]
    grants: Option<Vec<String>>,
    limits: Option<RequestedLimits>,
    /// Copied to the audit record and the trace.
    #[serde(default, deserialize_with = "bounded")]
    labels: Option<BTreeMap<String, String>>,
    // A batch's request has these too, and reads them itself.
    #[cfg_attr(feature = "schema", schemars(skip))]
    cases: Option<IgnoredAny>,
    #[cfg_attr(feature = "schema", schemars(skip))]
    compare: Option<IgnoredAny>,
    #[cfg_attr(feature = "schema", schemars(skip))]
    tolerance: Option<IgnoredAny>,
    #[cfg_attr(feature = "schema", schemars(skip))]
    stop_on_failure: Option<IgnoredAny>,
}

/// A file for the workspace.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "File"))]
#[serde(deny_unknown_fields)]
pub(crate) struct FileJson {
    /// Relative to `/workspace`.
    path: String,
    /// Its content. Give this or `base64`.
    text: Option<String>,
    base64: Option<String>,
    mode: Option<ModeJson>,
}

/// Permission bits, as a number such as 493 or in octal such as "755".
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "FileMode"))]
#[serde(untagged, expecting = "a number such as 493, or octal such as \"755\"")]
enum ModeJson {
    Number(u32),
    Octal(String),
}

impl FileJson {
    pub(crate) fn uploads(files: Option<Vec<Self>>) -> Result<Vec<(PathBuf, Upload)>, Error> {
        let upload = |(index, Self { path, text, base64, mode })| {
            let field = |name| format!("files[{index}].{name}");
            let bytes = match (text, base64) {
                (Some(text), None) => text.into_bytes(),
                (None, Some(text)) => decode_base64(&field("base64"), &text)?,
                _ => return Err(Error::invalid(field("text"), "give either it or base64")),
            };
            let mode = mode.map(|mode| match mode {
                ModeJson::Number(bits) => Ok(bits),
                ModeJson::Octal(text) => u32::from_str_radix(text.trim_start_matches("0o"), 8)
                    .map_err(|_| Error::invalid(field("mode"), "it is not octal, such as \"755\"")),
            });
            Ok((path.into(), Upload::Bytes(bytes.into(), mode.transpose()?)))
        };
        files.into_iter().flatten().enumerate().map(upload).collect()
    }
}

/// Deserializes a list or a map after checking its length, since many short strings take far more
/// memory than their JSON.
pub fn bounded<'de, D: Deserializer<'de>, T: Deserialize<'de>>(field: D) -> Result<T, D::Error> {
    let text = <&RawValue>::deserialize(field)?.get().as_bytes();
    if json::commas(text) >= MAX_ENTRIES {
        return Err(D::Error::custom(format_args!("it has more than {MAX_ENTRIES} entries")));
    }
    json::parse(text).map_err(|(path, problem)| {
        let problem = problem.rsplit_once(" at line ").map_or(&*problem, |(cause, _)| cause);
        D::Error::custom(if path.is_empty() {
            problem.into()
        } else {
            format!("{path}: {problem}")
        })
    })
}

pub(crate) fn present<'de, D: Deserializer<'de>>(
    field: D,
) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(field).map(Some)
}

impl Job {
    /// Reads a request as `docs/running.md` describes it: UTF-8, or UTF-16 with a byte order mark.
    pub fn from_json(text: &[u8]) -> Result<Self, Error> {
        let request: Request = parse(text)?;
        let of_batch = [
            ("cases", request.cases),
            ("compare", request.compare),
            ("tolerance", request.tolerance),
            ("stop_on_failure", request.stop_on_failure),
        ];
        match of_batch.into_iter().find(|(_, value)| value.is_some()) {
            Some((field, _)) => Err(Error::invalid(field, "only a batch has this field")),
            None => Self::from_request(request),
        }
    }

    pub(crate) fn from_request(request: Request) -> Result<Self, Error> {
        Ok(Self {
            language: request.language,
            image: request.image,
            machine: request.machine.unwrap_or_default(),
            mode: request.mode.map(|name| name.parse()).transpose()?,
            code: request.code.map(String::into_bytes),
            entrypoint: request.entrypoint,
            inputs: request.inputs.map(|raw| raw.get().to_owned()),
            stdin: read_stdin(request.stdin, request.stdin_base64)?,
            args: request.args.unwrap_or_default(),
            env: request.env.unwrap_or_default(),
            user: request.user,
            cwd: request.cwd,
            files: FileJson::uploads(request.files)?,
            temporary_files: Vec::new(),
            packages: request.packages.unwrap_or_default(),
            requirements: request.requirements,
            requirements_dir: None,
            install: request.install.unwrap_or_default(),
            diff: request.diff.unwrap_or_default(),
            assertions: false,
            context: request.context.unwrap_or_default(),
            rich_results: request.rich_results.unwrap_or_default(),
            cell_env: BTreeMap::new(),
            grants: request.grants.unwrap_or_default(),
            limits: request.limits.unwrap_or_default(),
            labels: request.labels.unwrap_or_default(),
            tenant: String::new(),
        })
    }

    /// Sets the function's argument from JSON text, so that numbers reach the guest exactly.
    pub fn inputs_json(self, text: &[u8]) -> Result<Self, Error> {
        let text = as_utf8(text).map_err(|problem| Error::invalid("inputs", problem))?;
        let raw: &RawValue =
            json::parse(&text).map_err(|(_, problem)| Error::invalid("inputs", problem))?;
        Ok(Self { inputs: Some(raw.get().to_owned()), ..self })
    }

    /// Sets the standard input from base64, which may be wrapped over lines or lack its padding.
    pub fn stdin_base64(self, text: &str) -> Result<Self, Error> {
        Ok(self.stdin(decode_base64("stdin_base64", text)?))
    }
}

pub(crate) fn read_stdin(
    text: Option<String>,
    base64: Option<String>,
) -> Result<Option<Vec<u8>>, Error> {
    match (text, base64) {
        (Some(_), Some(_)) => {
            Err(Error::invalid("stdin_base64", "give either it or stdin, not both"))
        }
        (None, Some(text)) => decode_base64("stdin_base64", &text).map(Some),
        (text, None) => Ok(text.map(String::into_bytes)),
    }
}

/// Reads a JSON object. An error names the field at fault.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, Error> {
    let text = as_utf8(text).map_err(|problem| Error::invalid("request", problem))?;
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(Error::invalid("request", "it must be a JSON object"));
    }
    json::parse(&text).map_err(|(path, problem)| {
        Error::invalid(if path.is_empty() { "request".into() } else { path }, problem)
    })
}

/// Decodes base64 that may be wrapped over lines or lack its padding. An error names `field`.
pub fn decode_base64(field: &str, text: &str) -> Result<Vec<u8>, Error> {
    let unwrapped: String = text.split_ascii_whitespace().collect();
    let decoded = BASE64_STANDARD_NO_PAD.decode(unwrapped.trim_end_matches('='));
    decoded.map_err(|error| Error::invalid(field, error))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mode;

    fn refusal(text: &str) -> String {
        Job::from_json(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn errors_name_the_field() {
        assert!(refusal(r#"{"cod": ""}"#).starts_with("cod: unknown field `cod`"));
        assert!(refusal(r#"{"limits": {"wall_ms": -1}}"#).starts_with("limits.wall_ms: invalid"));
        assert!(refusal(r#"{"args": ["a", 1]}"#).starts_with("args: [1]: invalid type"));
        let many = format!(r#"{{"args": [{}""]}}"#, r#""","#.repeat(MAX_ENTRIES));
        assert!(refusal(&many).starts_with("args: it has more than"));
        assert!(refusal(r#"{"code": "a", "code": "b"}"#).contains("duplicate field `code`"));
        assert!(refusal(r#"{"stdin": "", "stdin_base64": ""}"#).starts_with("stdin_base64: give"));
        assert!(refusal(r#"{"mode": "repl"}"#).starts_with("mode: \"repl\" is not"));
        assert!(refusal("{} {}").starts_with("request: trailing characters"));
        assert_eq!(refusal("[]"), "request: it must be a JSON object");
        assert!(refusal(&format!(r#"{{"inputs": {}"#, "[".repeat(9999))).contains("128 deep"));
    }

    #[test]
    fn null_inputs_are_inputs() {
        let mode = |text: &str| Job::from_json(text.as_bytes()).unwrap().effective_mode();
        assert_eq!(mode(r#"{"inputs": null}"#), Mode::Function);
        assert_eq!(mode(r#"{"code": "", "args": null}"#), Mode::Script);
        assert_eq!(mode(r#"{"mode": "COMMAND"}"#), Mode::Command);
    }

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let text = "\u{feff}{\r\n\"code\": \"☕\", \"stdin_base64\": \"Yf8A\\r\\nYg==\"\r\n}\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let job = Job::from_json(bytes).unwrap();
            assert_eq!(job.code.unwrap(), "☕".as_bytes());
            assert_eq!(job.stdin.unwrap(), b"a\xff\0b");
        }
    }
}
