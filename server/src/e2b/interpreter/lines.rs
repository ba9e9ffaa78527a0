//! Joins the pieces of a cell's output into whole lines, as clients expect of a notebook.

use std::time::{Duration, SystemTime};

use oncevm_executor::Stream;
use serde_json::json;
use tokio::time::Instant;

use crate::http::json_line;

/// An unfinished line, such as a progress bar, is sent after this time, or at this length.
const MAX_DELAY: Duration = Duration::from_millis(250);
const MAX_BYTES: usize = 64 << 10;

/// Each method returns what is now to be sent.
#[derive(Default)]
pub(super) struct Lines {
    /// The start of a line, and when it is due.
    unfinished: Option<(Stream, String, Instant)>,
}

impl Lines {
    pub(super) fn add(&mut self, stream: Stream, more: &str) -> Vec<u8> {
        let earlier = self.unfinished.take_if(|(it, ..)| *it == stream);
        let mut ready = self.flush();
        let soon = Instant::now() + MAX_DELAY;
        let (mut text, mut due) =
            earlier.map_or((String::new(), soon), |(_, text, due)| (text, due));
        text.push_str(more);
        let whole = if text.len() > MAX_BYTES {
            text.len()
        } else {
            text.rfind('\n').map_or(0, |at| at + 1)
        };
        let rest = text.split_off(whole);
        if !text.is_empty() {
            ready.extend(event(stream, &text));
            due = soon;
        }
        self.unfinished = (!rest.is_empty()).then_some((stream, rest, due));
        ready
    }

    pub(super) fn flush(&mut self) -> Vec<u8> {
        self.unfinished.take().map(|(stream, text, _)| event(stream, &text)).unwrap_or_default()
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.unfinished.as_ref().map(|(.., due)| *due)
    }
}

pub(super) fn event(stream: Stream, text: &str) -> Vec<u8> {
    let name = if stream == Stream::Stdout { "stdout" } else { "stderr" };
    let nanoseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    json_line(&json!({"type": name, "text": text, "timestamp": nanoseconds}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_become_lines_in_the_order_in_which_they_came() {
        let (mut lines, out, err) = (Lines::default(), Stream::Stdout, Stream::Stderr);
        let pieces = [(out, "a"), (out, "\nb"), (err, "c"), (err, "d\ne\n"), (out, "f")];
        let sent =
            [pieces.map(|(stream, text)| lines.add(stream, text)).concat(), lines.flush()].concat();
        let events = serde_json::Deserializer::from_slice(&sent).into_iter::<serde_json::Value>();
        let texts = Vec::from_iter(events.map(|it| it.unwrap()["text"].clone()));
        assert_eq!(texts, ["a\n", "b", "cd\ne\n", "f"]);
    }
}
