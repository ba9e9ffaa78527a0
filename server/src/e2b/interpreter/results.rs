//! A cell's displays and errors, in E2B's forms.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oncevm_executor::{DisplayData, Run, RunError, Status};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// The media types that have fields of their own.
const FIELDS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/javascript", "javascript"),
    ("application/json", "json"),
    ("application/vnd.oncevm.table+json", "data"),
    ("application/vnd.oncevm.chart+json", "chart"),
];

/// A guest's JSON is checked but not parsed, which keeps its numbers exact and its size small.
#[derive(Serialize)]
#[serde(untagged)]
enum Form<'a> {
    Json(&'a RawValue),
    Text(Cow<'a, str>),
}

/// A line of the response.
#[derive(Serialize)]
pub(super) struct Display<'a> {
    r#type: &'static str,
    is_main_result: bool,
    #[serde(flatten)]
    fields: BTreeMap<&'a str, Form<'a>>,
    extra: BTreeMap<&'a str, Form<'a>>,
}

pub(super) fn display(formats: &[DisplayData]) -> Display<'_> {
    let is_main_result = formats.iter().any(|it| it.is_result);
    let (fields, extra) = Default::default();
    let mut display = Display { r#type: "result", is_main_result, fields, extra };
    for format in formats {
        let form = match format.text() {
            // The response has one value on each line.
            Some(text) if format.mime.ends_with("json") && !text.contains(['\n', '\r']) => {
                serde_json::from_str(text).map_or(Form::Text(text.into()), Form::Json)
            }
            Some(text) => Form::Text(text.into()),
            None => Form::Text(BASE64_STANDARD.encode(&format.bytes).into()),
        };
        match FIELDS.iter().find(|(mime, _)| *mime == format.mime) {
            Some((_, field)) => display.fields.insert(field, form),
            None => display.extra.insert(&format.mime, form),
        };
    }
    display
}

pub(super) fn error(run: &Run) -> Option<Value> {
    let (name, value, traceback) = match (&run.error, run.status) {
        (_, Status::Ok) => return None,
        (Some(RunError { kind, message, traceback, .. }), _) => {
            (&**kind, message.clone(), &**traceback)
        }
        (None, Status::Timeout) => {
            ("TimeoutError", "the cell has reached ceilings.time_ms".into(), "")
        }
        (None, Status::OutOfMemory) => {
            ("MemoryError", "the sandbox has run out of memory".into(), "")
        }
        (None, status) => {
            let how = json!({"status": status, "exit_code": run.exit_code, "signal": run.signal});
            ("InterpreterEnded", format!("the interpreter has ended: {how}"), "")
        }
    };
    Some(failure(name, &value, traceback))
}

pub(super) fn failure(name: &str, value: &str, traceback: &str) -> Value {
    json!({"type": "error", "name": name, "value": value, "traceback": traceback})
}
