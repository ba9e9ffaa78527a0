//! Reads and edits parts of a sandbox's text files, in the encoding and line ends that they have.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

use memchr::memmem;
use serde::Serialize;

use super::Sandbox;
use crate::Error;
use crate::guest::{Session, refused};
use crate::job::source::check_not_reserved;
use crate::job::user::check_user;

const MAX_BYTES: usize = 16 << 20;

/// A replacement for [`Sandbox::edit_file`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Edit {
    old: String,
    new: String,
    replaces_all: bool,
}

/// Some lines of a text file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Lines {
    /// The lines, with their line ends.
    pub text: String,
    /// How many lines the whole file has.
    pub total: usize,
}

impl Edit {
    /// Replaces the one occurrence of `old`. A line end in it matches both LF and CRLF.
    pub fn new(old: impl Into<String>, new: impl Into<String>) -> Self {
        Self { old: old.into(), new: new.into(), replaces_all: false }
    }

    /// Sets whether to replace every occurrence.
    pub fn all(self, replaces_all: bool) -> Self {
        Self { replaces_all, ..self }
    }

    /// Returns the file's new bytes, and the number of replacements.
    fn apply(&self, file: Vec<u8>) -> Result<(Vec<u8>, usize), Error> {
        let (encoding, text) = Encoding::detect(file)?;
        let narrow = |field, text: &str| encoding.narrow(field, &text.replace("\r\n", "\n"));
        let (old, new) = (narrow("old", &self.old)?, narrow("new", &self.new)?);
        if old.is_empty() {
            return Err(Error::invalid("old", "it is empty; write the file to create it"));
        }
        // Search without the CRs, and remember where each was.
        let (mut plain, mut returns) = (Vec::with_capacity(text.len()), Vec::new());
        for (at, byte) in text.iter().enumerate() {
            if text[at..].starts_with(b"\r\n") {
                returns.push(plain.len())
            } else {
                plain.push(*byte)
            }
        }
        let in_text = |at: usize| at + returns.partition_point(|other| *other < at);

        let Some(first) = memmem::find(&plain, &old) else {
            return Err(Error::invalid(
                "old",
                "it is not in the file; spaces and tabs must match too",
            ));
        };
        if let Some(gap) = memmem::find(&plain[first + 1..], &old).filter(|_| !self.replaces_all) {
            let [one, two] = [first, first + 1 + gap].map(|at| line_breaks(&plain[..at]) + 1);
            let problem = format!(
                "it occurs more than once, first on lines {one} and {two}; include more of the text \
                 around it, or replace all"
            );
            return Err(Error::invalid("old", problem));
        }
        let with_returns = Vec::from_iter(new.split(|byte| *byte == b'\n')).join(&b"\r\n"[..]);
        let (mut edited, mut copied, mut count) = (Vec::new(), 0, 0);
        let mut line_end = memchr::memchr_iter(b'\n', &plain).peekable();
        let last_end = memchr::memrchr(b'\n', &plain);
        for start in memmem::find_iter(&plain, &old) {
            // New lines end as the line on which the old text begins.
            while line_end.next_if(|end| *end < start).is_some() {}
            let end = line_end.peek().copied().or(last_end);
            let is_crlf = end.is_some_and(|end| returns.binary_search(&end).is_ok());
            edited.extend(&text[copied..in_text(start)]);
            edited.extend(if is_crlf { &with_returns } else { &new });
            (copied, count) = (in_text(start + old.len()), count + 1);
            if edited.len() + text.len() - copied > 2 * MAX_BYTES {
                return Err(Error::invalid("new", "the file would be larger than 32 MiB"));
            }
        }
        edited.extend(&text[copied..]);
        Ok((encoding.encode(edited), count))
    }
}

impl Sandbox {
    /// Reads up to `count` lines of a text file of at most 16 MiB, starting with line `first`, which
    /// counts from 1. The file may be UTF-8, UTF-16 with a byte order mark, or Latin-1.
    pub fn read_lines(
        &self,
        path: impl AsRef<Path>,
        first: usize,
        count: usize,
    ) -> Result<Lines, Error> {
        self.read_lines_as(None, path, first, count)
    }

    /// Like [`Self::read_lines`], as another user.
    pub fn read_lines_as(
        &self,
        user: Option<&str>,
        path: impl AsRef<Path>,
        first: usize,
        count: usize,
    ) -> Result<Lines, Error> {
        let skipped =
            first.checked_sub(1).ok_or_else(|| Error::invalid("first", "lines count from 1"))?;
        let (encoding, text) = Encoding::detect(self.read_whole(user, path.as_ref())?)?;
        let text = encoding.widen(&text);
        let lines = || text.trim_start_matches('\u{feff}').split_inclusive('\n');
        Ok(Lines { text: lines().skip(skipped).take(count).collect(), total: lines().count() })
    }

    /// Replaces text in a file that [`Self::read_lines`] can read, and returns how many times.
    ///
    /// The file keeps its encoding, line ends and mode, and after an error it is unchanged. Edits
    /// that run at the same time take turns, so that none undoes another.
    pub fn edit_file(&self, path: impl AsRef<Path>, edit: &Edit) -> Result<usize, Error> {
        self.edit_file_as(None, path, edit)
    }

    /// Like [`Self::edit_file`], as another user. Unless that is root, it then owns the file.
    pub fn edit_file_as(
        &self,
        user: Option<&str>,
        path: impl AsRef<Path>,
        edit: &Edit,
    ) -> Result<usize, Error> {
        let (_active, path) = (self.activity.begin()?, path.as_ref());
        check_not_reserved("path", &Session::locate(path)?, self.recipe())?;
        let mut writer = self.session.staged_writer_as(user.map(check_user).transpose()?);
        let (edited, count) = edit.apply(self.read_whole(user, path)?)?;
        writer.bytes(path, None, &edited).and_then(|()| writer.commit()).map(|()| count)
    }

    fn read_whole(&self, user: Option<&str>, path: &Path) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        let failed = |cause: io::Error| {
            cause.downcast().unwrap_or_else(|it| Error::host_file("read", path, it))
        };
        self.read_file_as(user, path)?
            .take(MAX_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(failed)?;
        if bytes.len() > MAX_BYTES {
            return Err(refused(ErrorKind::FileTooLarge, "the file is larger than 16 MiB"));
        }
        Ok(bytes)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    /// Perhaps with stray bytes, which are kept.
    Utf8,
    Utf16 {
        is_big_endian: bool,
    },
    /// Or any other encoding that has ASCII in it.
    Latin1,
}

impl Encoding {
    /// Also returns the bytes to work on, in which UTF-16 has become UTF-8. A byte order mark stays.
    fn detect(file: Vec<u8>) -> Result<(Self, Vec<u8>), Error> {
        let not_text = || refused(ErrorKind::InvalidData, "the file is not text");
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = file[..] {
            let is_big_endian = file[0] == 0xfe;
            let unit = if is_big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
            let (pairs, []) = file.as_chunks() else { return Err(not_text()) };
            let text = char::decode_utf16(pairs.iter().copied().map(unit));
            let text: String = text.collect::<Result<_, _>>().map_err(|_| not_text())?;
            return Ok((Self::Utf16 { is_big_endian }, text.into()));
        } else if file.contains(&0) {
            return Err(not_text());
        }
        let is_utf8 = file.is_ascii() || file.utf8_chunks().any(|it| !it.valid().is_ascii());
        Ok((if is_utf8 { Self::Utf8 } else { Self::Latin1 }, file))
    }

    fn narrow(self, field: &str, text: &str) -> Result<Vec<u8>, Error> {
        if self != Self::Latin1 {
            return Ok(text.into());
        }
        let lacks =
            |it| Error::invalid(field, format!("the file is not UTF-8, and Latin-1 has no {it:?}"));
        text.chars().map(|it| u8::try_from(it).map_err(|_| lacks(it))).collect()
    }

    fn widen(self, bytes: &[u8]) -> String {
        match self {
            Self::Latin1 => bytes.iter().copied().map(char::from).collect(),
            _ => String::from_utf8_lossy(bytes).into(),
        }
    }

    fn encode(self, bytes: Vec<u8>) -> Vec<u8> {
        let Self::Utf16 { is_big_endian } = self else { return bytes };
        let pair = if is_big_endian { u16::to_be_bytes } else { u16::to_le_bytes };
        self.widen(&bytes).encode_utf16().flat_map(pair).collect()
    }
}

fn line_breaks(bytes: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', bytes).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_the_line_ends_and_the_encoding() {
        let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes));
        let [wide, wide_after] = ["\u{feff}a\r\né\r\n", "\u{feff}1\r\n☕\r\n"].map(utf16);
        for (file, old, new, after) in [
            (&b"a\nb\nc"[..], "a\r\nb", "1\r\n2", &b"1\n2\nc"[..]),
            (b"a\r\nb\r\nc\r\n", "a\nb", "1\n2\n3", b"1\r\n2\r\n3\r\nc\r\n"),
            (b"a\r\nb\r\nc", "\nb\n", "", b"ac"),
            (b"a\r\nb", "b", "1\n2", b"a\r\n1\r\n2"),
            (b"a\r\nb\nc\r\n", "b", "1\n2", b"a\r\n1\n2\nc\r\n"),
            (b"\xef\xbb\xbfa\xff", "a", "é", b"\xef\xbb\xbf\xc3\xa9\xff"),
            (b"caf\xe9 a", "é", "è", b"caf\xe8 a"),
            (&wide, "a\né", "1\n☕", &wide_after),
        ] {
            assert_eq!(
                Edit::new(old, new).apply(file.into()).unwrap(),
                (after.into(), 1),
                "{old:?}"
            );
        }
        let all = Edit::new("a", "a\n").all(true);
        assert_eq!(all.apply(b"a\r\naa\n".into()).unwrap(), (b"a\r\n\r\na\na\n\n".into(), 3));
    }

    #[test]
    fn an_edit_that_is_not_exact_and_unique_is_refused() {
        for (file, old, new, cause) in [
            (&b"a"[..], "", "b", "old: it is empty"),
            (b"\ta", " a", "b", "old: it is not in the file"),
            (b"a\nb\r\na", "a", "b", "first on lines 1 and 3"),
            (b"aaa", "aa", "b", "more than once"),
            (b"caf\xe9", "c", "☕", "new: the file is not UTF-8"),
            (b"a\0", "a", "b", "not text"),
            (b"\xff\xfea", "a", "b", "not text"),
        ] {
            let error = Edit::new(old, new).apply(file.into()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        let error =
            Edit::new("a", "b".repeat(1 << 20)).all(true).apply(vec![b'a'; 99]).unwrap_err();
        assert!(error.to_string().contains("larger than"));
    }
}
