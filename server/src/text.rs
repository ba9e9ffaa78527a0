//! Text about errors, runs and changes that both this crate and the command show.

use std::error::Error;

use oncevm_executor::{Change, ChangeKind, DisplayData, FileKind, Run};

/// The media type of a display's plain text.
pub const PLAIN_TEXT: &str = "text/plain";

/// Describes a change in one line, with control characters in its path escaped.
pub fn describe_change(change: &Change) -> String {
    let verb = match change.change {
        ChangeKind::Added => "added",
        ChangeKind::Deleted => "deleted",
        _ => "modified",
    };
    let slash = if change.kind == FileKind::Directory { "/" } else { "" };
    format!("{verb:8} {}{slash}", change.path.to_string_lossy().escape_debug())
}

/// A run's result as JSON, unless it only repeats the text of a display.
pub fn undisplayed_result(run: &Run) -> Option<&str> {
    let json = run.result_json()?;
    let text: Option<String> = serde_json::from_str(json).ok();
    let has_same_text = |it: &DisplayData| it.mime == PLAIN_TEXT && it.text() == text.as_deref();
    (text.is_none() || !run.displays.iter().any(has_same_text)).then_some(json)
}

/// An error's message, followed by each of its sources that the message does not already include.
pub fn error_message(error: &(dyn Error + 'static)) -> String {
    let mut message = error.to_string();
    for source in std::iter::successors(error.source(), |&it| it.source()) {
        let cause = source.to_string();
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_message_names_each_cause_once() {
        let error = anyhow::anyhow!("disk full").context("cannot write: disk full").context("log");
        assert_eq!(error_message(&*error), "log: cannot write: disk full");
    }
}
