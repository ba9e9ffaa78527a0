//! The plots and tables that a program shows. What the guest sends is checked and limited.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oncevm_protocol::display::split_forms;
use serde::Serialize;

const MAX_DISPLAYS: usize = 1000;
/// An empty form with which a runner marks the display of a cell's value.
const RESULT_MARK: &str = "application/vnd.oncevm.result";

/// One format of a display, such as a figure as PNG or a table as HTML.
///
/// The guest controls the content, so HTML and SVG may contain scripts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DisplayData {
    /// Its media type, in lower case and without parameters.
    pub mime: String,
    /// Its content.
    pub bytes: Vec<u8>,
    /// The formats of one display share this number, which counts from 0. The richest comes first.
    pub group: u32,
    /// How many bytes of standard output came before it.
    pub stdout_offset: u64,
    /// Whether it shows the value of a cell with [rich results](crate::Job::rich_results).
    pub is_result: bool,
}

impl DisplayData {
    /// The content, if it has a text media type and is UTF-8.
    pub fn text(&self) -> Option<&str> {
        let endings = ["/json", "+json", "/xml", "+xml", "/javascript"];
        let is_text =
            self.mime.starts_with("text/") || endings.iter().any(|it| self.mime.ends_with(it));
        str::from_utf8(&self.bytes).ok().filter(|_| is_text)
    }
}

/// One format of a plot or a table.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Display"))]
pub struct DisplayJson<'a> {
    mime: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    /// The content in base64, if it is not text.
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    /// The formats of one display share this number. The richest comes first.
    group: u32,
    /// How many bytes of standard output came before it.
    stdout_offset: u64,
    /// Whether it shows the value of a cell with `rich_results`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_result: bool,
}

impl<'a> From<&'a DisplayData> for DisplayJson<'a> {
    fn from(display: &'a DisplayData) -> Self {
        let DisplayData { mime, bytes, group, stdout_offset, is_result } = display;
        let text = display.text();
        let base64 = text.is_none().then(|| BASE64_STANDARD.encode(bytes));
        Self {
            mime,
            text,
            base64,
            group: *group,
            stdout_offset: *stdout_offset,
            is_result: *is_result,
        }
    }
}

pub(crate) type DisplayListener<'a> = Box<dyn FnMut(&[DisplayData]) + Send + 'a>;

/// Collects one run's displays. After one is dropped, all later ones are dropped unread.
#[derive(Default)]
pub(crate) struct DisplayBuffer<'a> {
    pub(crate) list: Vec<DisplayData>,
    pub(crate) is_truncated: bool,
    pub(crate) room: u64,
    pub(crate) listener: Option<DisplayListener<'a>>,
}

impl DisplayBuffer<'_> {
    pub(crate) fn accept(&mut self, file: &[u8], stdout_offset: u64) {
        let left = self.room.checked_sub(file.len() as u64);
        let forms = left.and_then(|_| split_forms(file, MAX_DISPLAYS - self.list.len()));
        let (Some(left), Some(forms)) = (left, forms) else {
            self.is_truncated = true;
            return;
        };
        let (first, group) = (self.list.len(), self.list.last().map_or(0, |it| it.group + 1));
        self.room = left;
        let is_result = forms.iter().any(|(mime, _)| *mime == RESULT_MARK);
        let forms = forms.into_iter().filter(|(mime, _)| *mime != RESULT_MARK);
        self.list.extend(forms.map(|(mime, bytes)| DisplayData {
            mime: mime.to_ascii_lowercase(),
            bytes: bytes.into(),
            group,
            stdout_offset,
            is_result,
        }));
        if let Some(listener) = self.listener.as_mut().filter(|_| self.list.len() > first) {
            listener(&self.list[first..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(files: &[&[u8]], room: u64) -> DisplayBuffer<'static> {
        let mut displays = DisplayBuffer { room, ..DisplayBuffer::default() };
        for file in files {
            displays.accept(file, 7);
        }
        displays
    }

    #[test]
    fn formats_of_one_display_share_a_group_and_only_text_is_text() {
        let displays = after(&[b"Text/HTML 2\n<\ntext/plain 1\n\xff", b"image/png 1\na"], 100);
        let json: Vec<DisplayJson> = displays.list.iter().map(Into::into).collect();
        let expected = serde_json::json!([
            {"mime": "text/html", "text": "<\n", "group": 0, "stdout_offset": 7},
            {"mime": "text/plain", "base64": "/w==", "group": 0, "stdout_offset": 7},
            {"mime": "image/png", "base64": "YQ==", "group": 1, "stdout_offset": 7},
        ]);
        assert_eq!((serde_json::json!(json), displays.is_truncated), (expected, false));
    }

    #[test]
    fn a_malformed_or_oversized_display_is_dropped_whole() {
        let (many, large) = ("a/b 0\n".repeat(1001), format!("a/b 10000\n{}", "c".repeat(10_000)));
        for file in ["", "a/b 0\n../c 0\n", &many, &large] {
            let displays = after(&[file.as_bytes()], 10_000);
            assert!(displays.is_truncated && displays.list.is_empty(), "{file:.50}");
        }
    }

    #[test]
    fn the_caps_count_all_displays_together() {
        assert_eq!(after(&[&b"a/b 0\n"[..]; 1001], u64::MAX).list.len(), 1000);
        assert_eq!(after(&[&b"a/b 0\n"[..]; 3], 12).list.len(), 2);
    }
}
