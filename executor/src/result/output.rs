//! Captures, limits and streams a program's standard output and standard error.

use std::mem;

/// One of a program's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// A piece of output, as it arrives.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Chunk<'a> {
    /// Where the program wrote it.
    pub stream: Stream,
    /// The exact bytes.
    pub bytes: &'a [u8],
    /// The characters that these bytes complete, so none is broken across two chunks.
    pub text: &'a str,
}

pub(crate) type Listener<'a> = Box<dyn FnMut(Chunk<'_>) + Send + 'a>;

pub(crate) struct Capture {
    pub(crate) stream: Stream,
    room: u64,
    /// The number of bytes accepted so far.
    pub(crate) length: u64,
    kept: Option<Vec<u8>>,
    /// The start of a character whose end has not arrived.
    unfinished: Vec<u8>,
    pub(crate) truncated: bool,
}

impl Capture {
    pub(crate) fn new(stream: Stream, cap: u64, keep: bool) -> Self {
        let kept = keep.then(Vec::new);
        Self { stream, room: cap, length: 0, kept, unfinished: Vec::new(), truncated: false }
    }

    pub(crate) fn accept(&mut self, bytes: &[u8], listener: &mut Option<Listener>) {
        let fits = bytes.len().min(self.room.try_into().unwrap_or(usize::MAX));
        self.truncated |= fits < bytes.len();
        self.room -= fits as u64;
        self.length += fits as u64;
        let bytes = &bytes[..fits];
        if let Some(kept) = &mut self.kept {
            kept.extend_from_slice(bytes);
        }
        if let Some(listener) = listener.as_mut().filter(|_| fits > 0) {
            let mut joined = mem::take(&mut self.unfinished);
            joined.extend_from_slice(bytes);
            self.unfinished = joined.split_off(whole_characters(&joined));
            listener(Chunk { stream: self.stream, bytes, text: &String::from_utf8_lossy(&joined) });
        }
    }

    /// Returns the text, and also the bytes if they are not UTF-8.
    pub(crate) fn finish(self) -> (String, Option<Vec<u8>>) {
        let mut bytes = self.kept.unwrap_or_default();
        // Drop a character that the limit cut in two, so that valid text stays valid.
        let whole = whole_characters(&bytes);
        if self.truncated && str::from_utf8(&bytes[..whole]).is_ok() {
            bytes.truncate(whole);
        }
        match String::from_utf8(bytes) {
            Ok(text) => (text, None),
            Err(error) => {
                (String::from_utf8_lossy(error.as_bytes()).into(), Some(error.into_bytes()))
            }
        }
    }
}

/// The length of `bytes` without an incomplete UTF-8 character at their end.
pub(crate) fn whole_characters(bytes: &[u8]) -> usize {
    let is_unfinished = |start: &usize| {
        str::from_utf8(&bytes[*start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (bytes.len().saturating_sub(3)..bytes.len()).find(is_unfinished).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_split_breaks_a_character() {
        let text = "aé☕😀".repeat(3);
        for size in 1..8 {
            let mut streamed = String::new();
            let mut listener: Option<Listener> = Some(Box::new(|chunk| streamed += chunk.text));
            let mut capture = Capture::new(Stream::Stdout, 100, true);
            for piece in text.as_bytes().chunks(size) {
                capture.accept(piece, &mut listener);
            }
            drop(listener);
            assert_eq!((&streamed, capture.finish()), (&text, (text.clone(), None)));
        }
    }

    #[test]
    fn the_cap_keeps_text_whole_and_other_bytes_exact() {
        let capped = |bytes: &[u8]| {
            let mut capture = Capture::new(Stream::Stdout, 4, true);
            capture.accept(bytes, &mut None);
            (capture.truncated, capture.finish())
        };
        assert_eq!(capped(b"abcd"), (false, ("abcd".into(), None)));
        assert_eq!(capped("☕☕".as_bytes()), (true, ("☕".into(), None)));
        assert_eq!(capped(b"\xffab\xe2\x98").1.1.unwrap(), b"\xffab\xe2");
    }
}
