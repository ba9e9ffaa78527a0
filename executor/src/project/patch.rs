//! A guest's changes in the format of `git diff --binary`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, DiffTag};

use super::conversion::{Conversions, sha256};
use super::{Project, Stamp, is_git, refusal};
use crate::{Change, ChangeKind, Changes, Error, FileKind};

const CONTEXT_LINES: usize = 3;
/// After this time, hunks are still correct but may not be minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(5);
/// Comparing lines can take many times their size in memory.
const MAX_TEXT_BYTES: usize = 8 << 20;
const LINK: u32 = 0o120_000;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A file or a link, as Git sees it.
#[derive(PartialEq)]
pub(crate) struct Blob {
    mode: u32,
    bytes: Vec<u8>,
}

impl Blob {
    pub(crate) fn link(target: Vec<u8>) -> Self {
        Self { mode: LINK, bytes: target }
    }

    pub(crate) fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// `None` for a link.
    pub(crate) fn content(&self) -> Option<&[u8]> {
        (self.mode != LINK).then_some(&self.bytes)
    }

    pub(crate) fn into_change(self, path: PathBuf, change: ChangeKind) -> Change {
        let (size, bytes) = (self.len(), (change != ChangeKind::Deleted).then_some(self.bytes));
        if self.mode == LINK {
            let (kind, target) = (FileKind::Symlink, bytes.map(|it| OsString::from_vec(it).into()));
            return Change { path, change, kind, mode: 0o777, size: 0, content: None, target };
        }
        let (kind, mode) = (FileKind::File, self.mode & 0o777);
        Change { path, change, kind, mode, size, content: bytes, target: None }
    }

    pub(crate) fn file(mode: u32, bytes: Vec<u8>) -> Self {
        Self { mode: if mode & 0o100 == 0 { 0o100_644 } else { 0o100_755 }, bytes }
    }

    fn after(change: &Change) -> Option<Self> {
        match (change.change, change.kind) {
            (ChangeKind::Deleted, _) => None,
            (_, FileKind::Symlink) => Some(Self {
                mode: LINK,
                bytes: change.target.as_ref()?.as_os_str().as_bytes().into(),
            }),
            _ => Some(Self::file(change.mode, change.content.clone()?)),
        }
    }
}

impl Project {
    /// The changes as a patch for `git apply`, with paths from the top of the project's repository.
    ///
    /// Git cannot represent an empty directory, any mode but "executable", or a path in `.git`, so
    /// those are left out. It fails for a file that has changed on the host since [`Self::open`],
    /// and for one that Git converts in a way that a patch cannot express, such as with a filter.
    pub fn patch(&self, changes: &Changes) -> Result<Vec<u8>, Error> {
        let (prefix, mut selected) = (self.prefix(), self.select(changes)?);
        selected.retain(|path, _| !path.iter().any(is_git));
        let conversions = Conversions::read(&self.top, selected.keys().map(|it| prefix.join(it)))?;
        let (mut out, deadline) = (Vec::new(), Instant::now() + DIFF_TIMEOUT);
        for (path, change) in selected {
            let (mut old, new, name) = (self.before(path)?, Blob::after(change), prefix.join(path));
            if old == new {
                continue;
            }
            let unsupported = |attribute: String| {
                let problem = format!(
                    "git apply would refuse or spoil a patch of it, because of its attribute \
                     {attribute}; write the changes back instead"
                );
                refusal(path, &problem)
            };
            let changes_kind = changes_kind([old.as_ref(), new.as_ref()]);
            if let Some(old) = old.as_mut().filter(|it| it.mode != LINK)
                && (changes_kind || new.as_ref().is_none_or(|new| new.bytes != old.bytes))
            {
                let cleaned = conversions.clean(&name, std::mem::take(&mut old.bytes));
                old.bytes = cleaned.map_err(unsupported)?;
            } else if new.as_ref().is_some_and(|it| it.mode != LINK)
                && (old.is_none() || changes_kind)
            {
                conversions.check_new(&name).map_err(unsupported)?;
            }
            write_file(&mut out, &name, [old.as_ref(), new.as_ref()], &conversions, deadline);
        }
        Ok(out)
    }

    fn before(&self, path: &Path) -> Result<Option<Blob>, Error> {
        let Some(Stamp::Other { mode, .. }) = self.entries.get(path) else { return Ok(None) };
        let path = self.root.join(path);
        let blob = match mode & 0o170_000 {
            LINK => fs::read_link(&path)
                .map(|it| Blob { mode: LINK, bytes: it.into_os_string().into_vec() }),
            _ => fs::read(&path).map(|bytes| Blob::file(*mode, bytes)),
        };
        blob.map(Some).map_err(|cause| Error::host_file("read", &path, cause))
    }
}

/// A patch of paths, each with what it was and what it is, where no repository converts files.
pub(crate) fn write_patch<'a>(
    files: impl Iterator<Item = (PathBuf, [Option<&'a Blob>; 2])>,
    uses_sha256: bool,
) -> Vec<u8> {
    let (mut out, deadline) = (Vec::new(), Instant::now() + DIFF_TIMEOUT);
    let mut conversions = Conversions::default();
    conversions.uses_sha256 = uses_sha256;
    for (path, blobs) in files {
        write_file(&mut out, &path, blobs, &conversions, deadline);
    }
    out
}

fn changes_kind(blobs: [Option<&Blob>; 2]) -> bool {
    matches!(blobs, [Some(old), Some(new)] if (old.mode == LINK) != (new.mode == LINK))
}

fn write_file(
    out: &mut Vec<u8>,
    path: &Path,
    [old, new]: [Option<&Blob>; 2],
    conversions: &Conversions,
    deadline: Instant,
) {
    if changes_kind([old, new]) {
        write_section(out, path, [old, None], conversions, deadline);
        write_section(out, path, [None, new], conversions, deadline);
    } else if old != new {
        write_section(out, path, [old, new], conversions, deadline);
    }
}

fn write_section(
    out: &mut Vec<u8>,
    path: &Path,
    [old, new]: [Option<&Blob>; 2],
    conversions: &Conversions,
    deadline: Instant,
) {
    let [from, to] = ["a", "b"].map(|side| quoted(&Path::new(side).join(path)));
    let mut head = format!("diff --git {from} {to}\n");
    let mut same_mode = String::new();
    match (old.map(|it| it.mode), new.map(|it| it.mode)) {
        (None, Some(mode)) => head += &format!("new file mode {mode:o}\n"),
        (Some(mode), None) => head += &format!("deleted file mode {mode:o}\n"),
        (Some(old), Some(new)) if old != new => {
            head += &format!("old mode {old:o}\nnew mode {new:o}\n")
        }
        (mode, _) => same_mode = format!(" {:o}", mode.unwrap_or_default()),
    }
    let [before, after] = [old, new].map(|blob| blob.map_or(&[][..], |it| &it.bytes));
    // A patch may be read on a terminal, so a file with an escape character counts as binary.
    let is_text = [before, after].iter().all(|bytes| {
        bytes.len() <= MAX_TEXT_BYTES && !bytes.contains(&0) && !bytes.contains(&0x1b)
    });
    if before != after || old.is_none() || new.is_none() {
        // Git finds the old side of a binary patch by its id, after converting its line endings.
        let normal =
            old.filter(|it| it.mode != LINK).and_then(|_| conversions.normalize(path, before));
        let [old_id, new_id] =
            [old.map(|_| normal.as_deref().unwrap_or(before)), new.map(|_| after)]
                .map(|bytes| object_id(bytes, conversions.uses_sha256));
        head += &format!("index {old_id}..{new_id}{same_mode}\n");
    }
    out.extend(head.bytes());
    if before != after && is_text {
        let label = |blob: Option<&Blob>, name: String| match blob {
            // The tab shows where a name with a space ends.
            Some(_) if name.contains(' ') => name + "\t",
            Some(_) => name,
            None => "/dev/null".into(),
        };
        out.extend(format!("--- {}\n+++ {}\n", label(old, from), label(new, to)).bytes());
        write_hunks(out, before, after, deadline);
    } else if before != after {
        out.extend(b"GIT binary patch\n");
        write_literal(out, after);
    }
}

fn write_hunks(out: &mut Vec<u8>, before: &[u8], after: &[u8], deadline: Instant) {
    let [old, new] =
        [before, after].map(|it| Vec::from_iter(it.split_inclusive(|byte| *byte == b'\n')));
    let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline));
    // How many more lines the new text has before the hunk.
    let mut shift = 0;
    for hunk in similar::group_diff_ops(steps, CONTEXT_LINES) {
        let lengths = hunk.iter().map(|step| (step.old_range().len(), step.new_range().len()));
        let (old_length, new_length) = lengths.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let start =
            hunk.iter().map(DiffOp::old_range).find(|it| !it.is_empty()).map_or(0, |it| it.start);
        let range = |start: usize, length| format!("{},{length}", start + usize::from(length > 0));
        let (from, to) =
            (range(start, old_length), range(start.saturating_add_signed(shift), new_length));
        out.extend(format!("@@ -{from} +{to} @@\n").bytes());
        shift += new_length.cast_signed() - old_length.cast_signed();
        for step in hunk {
            let is_equal = step.tag() == DiffTag::Equal;
            let removed =
                old[step.old_range()].iter().map(|line| (if is_equal { b' ' } else { b'-' }, line));
            let added = new[step.new_range()].iter().filter(|_| !is_equal).map(|line| (b'+', line));
            for (sign, line) in removed.chain(added) {
                out.push(sign);
                out.extend(*line);
                if !line.ends_with(b"\n") {
                    out.extend(b"\n\\ No newline at end of file\n");
                }
            }
        }
    }
}

/// Writes the compressed content as lines of base 85, each prefixed with its length.
fn write_literal(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend(format!("literal {}\n", bytes.len()).bytes());
    for line in miniz_oxide::deflate::compress_to_vec_zlib(bytes, 6).chunks(52) {
        out.extend((b'A'..=b'Z').chain(b'a'..=b'z').nth(line.len() - 1));
        for group in line.chunks(4) {
            let number =
                u32::from_be_bytes(std::array::from_fn(|at| group.get(at).copied().unwrap_or(0)));
            out.extend((0..5).rev().map(|place| BASE85[(number / 85u32.pow(place) % 85) as usize]));
        }
        out.push(b'\n');
    }
    out.push(b'\n');
}

fn object_id(bytes: Option<&[u8]>, uses_sha256: bool) -> String {
    let Some(bytes) = bytes else { return "0".repeat(if uses_sha256 { 64 } else { 40 }) };
    let header = format!("blob {}\0", bytes.len());
    if uses_sha256 {
        return sha256(&[header.as_bytes(), bytes]);
    }
    let mut hasher = sha1_smol::Sha1::from(header);
    hasher.update(bytes);
    hasher.digest().to_string()
}

/// Quotes a path as a C string if it has anything but printable ASCII.
fn quoted(path: &Path) -> String {
    let escape = |byte: &u8| match *byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let text: String = path.as_os_str().as_bytes().iter().map(escape).collect();
    if text.contains('\\') { format!("\"{text}\"") } else { text }
}
