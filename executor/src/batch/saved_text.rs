//! Reads a case's file, however it was saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Error;
use crate::text::as_utf8;

/// Fails unless the file still has the `length` that was checked against a ceiling.
pub(super) fn read(path: &Path, length: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::with_capacity(length as usize);
    let read = File::open(path).and_then(|file| file.take(length + 1).read_to_end(&mut bytes));
    match read.map_err(|cause| Error::host_file("read", path, cause))? as u64 == length {
        true => Ok(bytes),
        false => Err(Error::invalid("cases", format!("{path:?} has changed during the batch"))),
    }
}

/// Gives text no byte order mark, and a line feed alone at the end of each line. A file with a NUL
/// is no text, and stays as it is.
pub(super) fn normalize(saved: Vec<u8>) -> Vec<u8> {
    let Some(text) = as_utf8(&saved).ok().filter(|text| !text.contains(&0)) else { return saved };
    let mut clean = Vec::with_capacity(text.len() + 1);
    let line_end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    for line in text.split_inclusive(|byte| *byte == line_end) {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        clean.extend(line.strip_suffix(b"\r").unwrap_or(line));
        clean.push(b'\n');
    }
    clean
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_the_same_however_it_was_saved_and_other_bytes_stay() {
        let utf16 =
            Vec::from_iter("\u{feff}é 1\r\n\r\n2".encode_utf16().flat_map(u16::to_le_bytes));
        for saved in [
            "é 1\n\n2\n".as_bytes(),
            "é 1\r\r2\r".as_bytes(),
            "\u{feff}é 1\r\n\r\n2".as_bytes(),
            &utf16,
        ] {
            assert_eq!(normalize(saved.into()), "é 1\n\n2\n".as_bytes());
        }
        for kept in [&b""[..], b"\0\r\n1", b"\xff\xfe\x01"] {
            assert_eq!(normalize(kept.into()), kept);
        }
    }
}
