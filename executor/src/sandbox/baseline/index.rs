//! Reads the paths in a Git index, as gitformat-index(5) describes it. A guest wrote the bytes.

use crate::guest::MAX_PATH_BYTES;

/// Times, device, inode, mode, owner and size.
const STAT_BYTES: usize = 40;
const HAS_MORE_FLAGS: u16 = 0x4000;
const LENGTH_MASK: u16 = 0xfff;

/// Calls `found` with each path until that returns false. Returns whether the ids are SHA-256, or
/// `None` if it is no index.
pub(super) fn read(bytes: &[u8], mut found: impl FnMut(&[u8]) -> bool) -> Option<bool> {
    // Nothing in the file says how long its ids are, but with the wrong length no entry adds up.
    let id_bytes = [20, 32].into_iter().find(|it| entries(bytes, *it, |_| true).is_some())?;
    entries(bytes, id_bytes, &mut found).map(|()| id_bytes == 32)
}

fn entries(bytes: &[u8], id_bytes: usize, mut found: impl FnMut(&[u8]) -> bool) -> Option<()> {
    let (version, rest) = bytes.strip_prefix(b"DIRC\0\0\0")?.split_first()?;
    let ((count, mut rest), mut path) = (rest.split_first_chunk()?, Vec::new());
    for _ in 0..u32::from_be_bytes(*count) {
        let (flags, mut name) = rest.get(STAT_BYTES + id_bytes..)?.split_first_chunk()?;
        let flags = u16::from_be_bytes(*flags);
        if flags & HAS_MORE_FLAGS != 0 {
            name = name.get(2..)?;
        }
        // Version 4 says how much of the previous path to drop, and has no padding.
        let dropped = if *version == 4 { number(&mut name)? } else { path.len() };
        path.truncate(path.len().checked_sub(dropped)?);
        let length = name.iter().position(|byte| *byte == 0)?;
        path.extend(&name[..length]);
        if path.len() > MAX_PATH_BYTES || path.len() != usize::from(flags & LENGTH_MASK) {
            return None;
        }
        let end = rest.len() - name.len() + length + 1;
        rest = rest.get(if *version == 4 { end } else { end.next_multiple_of(8) }..)?;
        if !found(&path) {
            break;
        }
    }
    Some(())
}

/// Seven bits in each byte, with one added for each byte that follows.
fn number(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *bytes.split_off_first()?;
        value = value.checked_mul(128)? | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use oncevm_test_support::succeed;

    use super::*;

    #[test]
    fn each_version_and_kind_of_id_gives_the_paths_and_damage_never_panics() {
        let names = ["a".into(), format!("b{}", "c".repeat(200)), "d e".into()];
        for (version, format) in [("2", "sha1"), ("3", "sha256"), ("4", "sha1"), ("4", "sha256")] {
            let dir = tempfile::tempdir().unwrap();
            let git = |arguments: &[&str]| {
                succeed(Command::new("git").current_dir(&dir).args(arguments));
            };
            for name in &names {
                fs::write(dir.path().join(name), name).unwrap();
            }
            git(&["init", "-q", "--object-format", format]);
            git(&["add", if version == "2" { "-f" } else { "-fN" }, "."]);
            git(&["update-index", "--index-version", version]);
            let (bytes, mut paths) = (fs::read(dir.path().join(".git/index")).unwrap(), Vec::new());
            let is_sha256 = read(&bytes, |path| {
                paths.push(String::from_utf8(path.into()).unwrap());
                true
            });
            assert_eq!((is_sha256, &paths[..]), (Some(format == "sha256"), &names[..]));
            for at in 0..bytes.len() {
                read(&bytes[..at], |_| true);
                read(&[&bytes[..at], &[0xff; 12], &bytes[at..]].concat(), |_| true);
            }
        }
    }
}
