//! Tool results: text and images, short enough for a model's context.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oncevm_executor::{
    Changes, DisplayData, Error, FileInfo, FileKind, Lines, ProcessOutput, Run, Status,
};
use rmcp::model::{CallToolResult, ContentBlock};

use super::pictures::{self, Picture};
use crate::text::{PLAIN_TEXT, describe_change, error_message, undisplayed_result};

pub(super) const MAX_TEXT_BYTES: usize = 32 << 10;
pub(super) const MAX_IMAGE_BYTES: usize = 4 << 20;
/// Of a text that is too long, this much of its start is kept, and the rest is from its end.
const HEAD_BYTES: usize = MAX_TEXT_BYTES / 4;
const MAX_DISPLAYS: usize = 20;
/// A larger patch is omitted, since a truncated one is useless.
const MAX_PATCH_BYTES: usize = 256 << 10;

pub(super) fn text(text: impl AsRef<str>) -> CallToolResult {
    CallToolResult::success(vec![truncated(text.as_ref())])
}

pub(super) fn run(run: &Run) -> CallToolResult {
    let (mut blocks, mut printed) = (Vec::new(), 0);
    let mut print_up_to = |offset: usize, blocks: &mut Vec<_>| {
        let bytes = run.stdout_bytes();
        let chunk = &bytes[printed..offset.clamp(printed, bytes.len())];
        printed += chunk.len();
        blocks.extend((!chunk.is_empty()).then(|| truncated(&String::from_utf8_lossy(chunk))));
    };
    let count = run.displays.iter().filter(|it| pictures::media_type(&it.bytes).is_some()).count();
    let picture_bytes = pictures::MAX_BYTES / count.clamp(1, MAX_DISPLAYS);
    let mut groups = run.displays.chunk_by(|first, second| first.group == second.group);
    for forms in groups.by_ref().take(MAX_DISPLAYS) {
        print_up_to(forms[0].stdout_offset as usize, &mut blocks);
        blocks.push(display(forms, picture_bytes));
    }
    print_up_to(usize::MAX, &mut blocks);

    let omits_displays = groups.next().is_some() || run.displays_truncated;
    let notes = [
        run.stdout_truncated.then(|| "[The rest of the output is cut.]".into()),
        omits_displays.then(|| "[Later displays are omitted.]".into()),
        (!run.stderr.is_empty()).then(|| format!("stderr:\n{}", run.stderr)),
        undisplayed_result(run).map(|json| format!("Result: {json}")),
        failure(run),
    ];
    blocks.extend(notes.iter().flatten().map(|note: &String| truncated(note)));
    if blocks.is_empty() {
        blocks.push(ContentBlock::text("It succeeded, with no output."));
    }
    if run.status == Status::Ok {
        CallToolResult::success(blocks)
    } else {
        CallToolResult::error(blocks)
    }
}

fn failure(run: &Run) -> Option<String> {
    let cause = match (&run.error, run.exit_code, run.signal) {
        (Some(error), ..) => format!(", {}: {}", error.kind, error.message),
        (_, Some(code), _) => format!(", exit code {code}"),
        (_, _, Some(signal)) => format!(", signal {signal}"),
        _ => String::new(),
    };
    (run.status != Status::Ok).then(|| format!("Status: {}{cause}", run.status))
}

/// A table's plain text says as much as its HTML, in far fewer tokens.
fn display(forms: &[DisplayData], picture_bytes: usize) -> ContentBlock {
    let as_text = |mime| forms.iter().find(|it| it.mime == mime)?.text();
    let text = || {
        let plain = as_text(PLAIN_TEXT).filter(|it| !(it.starts_with('<') && it.ends_with('>')));
        as_text("text/markdown").or(plain).or_else(|| forms.iter().find_map(DisplayData::text))
    };
    let placeholder = || ContentBlock::text(format!("[A display of type {}.]", forms[0].mime));
    let image = forms.iter().find_map(|it| image(&it.bytes, picture_bytes));
    image.or_else(|| text().map(truncated)).unwrap_or_else(placeholder)
}

/// What a background job has printed during one call, with both streams in the order of reading.
#[derive(Default)]
pub(super) struct JobOutput {
    text: String,
    has_gap: bool,
    ending: Option<String>,
}

impl JobOutput {
    /// Returns whether the output now has `wanted`.
    pub(super) fn add(&mut self, more: ProcessOutput, wanted: Option<&str>) -> bool {
        // Keep only what would be shown, however much a job prints.
        if self.text.len() > 2 * MAX_TEXT_BYTES {
            let end = self.text.floor_char_boundary(self.text.len() - MAX_TEXT_BYTES);
            self.text.drain(self.text.floor_char_boundary(HEAD_BYTES)..end);
        }
        self.text.extend([&more.stdout, &more.stderr].map(|it| String::from_utf8_lossy(it)));
        self.has_gap |= more.has_gap;
        let by_signal = more.signal.map(|signal| format!("Signal {signal} ended the job."));
        self.ending =
            by_signal.or(more.exit_code.map(|it| format!("The job exited with code {it}.")));
        wanted.is_some_and(|wanted| self.text.contains(wanted))
    }

    pub(super) fn into_result(self) -> CallToolResult {
        let parts = [
            self.has_gap.then_some("[Some output was dropped.]"),
            Some(&*self.text).filter(|text| !text.is_empty()),
            self.ending.as_deref().or(Some("The job is still running.")),
        ];
        CallToolResult::success(parts.into_iter().flatten().map(truncated).collect())
    }
}

/// `None` for a file that must be decoded or read in parts.
pub(super) fn small_text_or_image(bytes: &[u8]) -> Option<CallToolResult> {
    let is_small_text = bytes.len() <= MAX_TEXT_BYTES && str::from_utf8(bytes).is_ok();
    (is_small_text || pictures::media_type(bytes).is_some()).then(|| file(bytes))
}

/// As many whole lines as fit, and which they are.
pub(super) fn lines(Lines { text: all, total, .. }: &Lines, first: usize) -> CallToolResult {
    let start = &all[..all.floor_char_boundary(MAX_TEXT_BYTES)];
    let end = start.rfind('\n').filter(|_| start.len() < all.len());
    let kept = end.map_or(start, |end| &start[..=end]);
    let last = first.saturating_add(kept.lines().count()) - 1;
    let note = match kept {
        "" => return text(format!("[The file has {total} lines.]")),
        _ if kept.len() < all.len() && end.is_none() => {
            format!("[The start of line {first} of {total}.]")
        }
        _ => format!("[Lines {first} to {last} of {total}.]"),
    };
    CallToolResult::success(vec![ContentBlock::text(kept), ContentBlock::text(note)])
}

pub(super) fn file(bytes: &[u8]) -> CallToolResult {
    let start = &bytes[..bytes.len().min(MAX_TEXT_BYTES)];
    match image(bytes, pictures::MAX_BYTES).filter(|_| bytes.len() <= MAX_IMAGE_BYTES) {
        Some(image) => CallToolResult::success(vec![image]),
        None if start.contains(&0) => {
            text("[It is neither text nor an image of at most 4 MiB. Read it with code.]")
        }
        None => {
            let note = if start.len() < bytes.len() { "\n[The rest is cut.]" } else { "" };
            let text = format!("{}{note}", String::from_utf8_lossy(start));
            CallToolResult::success(vec![ContentBlock::text(text)])
        }
    }
}

pub(super) fn listing(entries: &[FileInfo]) -> CallToolResult {
    let line = |it: &FileInfo| {
        let name = it.path.file_name().unwrap_or_default().to_string_lossy();
        match (it.kind, &it.target) {
            (FileKind::Directory, _) => format!("{}/\n", name.escape_debug()),
            (_, Some(target)) => format!("{} -> {target:?}\n", name.escape_debug()),
            _ => format!("{} ({} bytes)\n", name.escape_debug(), it.size),
        }
    };
    let lines = String::from_iter(entries.iter().map(line));
    text(if entries.is_empty() { "The directory is empty." } else { &lines })
}

pub(super) fn changes(changes: &Changes, patch: Option<Result<Vec<u8>, Error>>) -> CallToolResult {
    let mut lines: Vec<String> = changes.list.iter().map(describe_change).collect();
    lines.extend(changes.is_truncated.then(|| "[The list of changes is truncated.]".into()));
    let mut result =
        text(if lines.is_empty() { "Nothing changed.".into() } else { lines.join("\n") });
    result.content.extend(patch.and_then(patch_block));
    result
}

pub(super) fn patch(patch: Vec<u8>) -> CallToolResult {
    let block = patch_block(Ok(patch));
    CallToolResult::success(vec![block.unwrap_or_else(|| ContentBlock::text("Nothing changed."))])
}

fn patch_block(patch: Result<Vec<u8>, Error>) -> Option<ContentBlock> {
    let patch = match patch.map(String::from_utf8) {
        Ok(Ok(patch)) if patch.len() <= MAX_PATCH_BYTES => patch,
        Ok(Ok(_)) => "[There is no patch: it would be over 256 KiB.]".into(),
        Ok(Err(_)) => "[There is no patch: it would not be UTF-8.]".into(),
        Err(error) => format!("[There is no patch: {}]", error_message(&error)),
    };
    (!patch.is_empty()).then(|| ContentBlock::text(patch))
}

fn image(bytes: &[u8], max_bytes: usize) -> Option<ContentBlock> {
    Some(match pictures::fit(bytes, max_bytes)? {
        Picture::Fits(bytes, mime) => ContentBlock::image(BASE64_STANDARD.encode(bytes), mime),
        Picture::TooLarge(note) => ContentBlock::text(note),
    })
}

fn truncated(text: &str) -> ContentBlock {
    if text.len() <= MAX_TEXT_BYTES {
        return ContentBlock::text(text);
    }
    let head = &text[..text.floor_char_boundary(HEAD_BYTES)];
    let tail = &text[text.ceil_char_boundary(text.len() - (MAX_TEXT_BYTES - HEAD_BYTES))..];
    ContentBlock::text(format!("{head}\n[The middle is cut.]\n{tail}"))
}
