//! Text about runs and changes that MCP and the command both show.

use oncevm_executor::{Change, ChangeKind, DisplayData, FileKind, Run};

/// The media type of a display's plain text.
pub const PLAIN_TEXT: &str = "text/plain";

/// One line, whatever the path holds.
pub fn describe_change(change: &Change) -> String {
    let verb = match change.change {
        ChangeKind::Added => "added",
        ChangeKind::Deleted => "deleted",
        _ => "modified",
    };
    let slash = if change.kind == FileKind::Directory { "/" } else { "" };
    format!("{verb:8} {}{slash}", change.path.to_string_lossy().escape_debug())
}

/// The result, unless it is only the text of something that was displayed.
pub fn undisplayed_result(run: &Run) -> Option<&str> {
    let json = run.result_json()?;
    let text: Option<String> = serde_json::from_str(json).ok();
    let is_it = |it: &DisplayData| it.mime == PLAIN_TEXT && it.text() == text.as_deref();
    (text.is_none() || !run.displays.iter().any(is_it)).then_some(json)
}
