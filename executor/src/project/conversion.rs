//! The conversions that `git apply` makes to a work tree's file before comparing it with a patch.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::git::{Attributes, Repository};
use crate::Error;
use crate::random::hex;

const LFS_VERSION: &str = "version https://git-lfs.github.com/spec/v1\n";
/// Git LFS never treats a larger file as a pointer.
const MAX_POINTER_BYTES: usize = 1024;

/// A repository's conversions for some of its paths. Outside a repository there are none.
#[derive(Default)]
pub(super) struct Conversions {
    attributes: HashMap<PathBuf, Attributes>,
    /// Whether each named filter is configured. Git ignores one that is not.
    filters: HashMap<String, bool>,
    has_autocrlf: bool,
    pub(super) uses_sha256: bool,
}

impl Conversions {
    pub(super) fn read(top: &Path, paths: impl Iterator<Item = PathBuf>) -> Result<Self, Error> {
        let Some(repository) = Repository::at(top) else { return Ok(Self::default()) };
        let (attributes, mut filters) = (repository.attributes(paths)?, HashMap::new());
        for name in attributes.values().filter_map(|it| it.get("filter")) {
            if !filters.contains_key(name) {
                let command = |kind| repository.setting(&format!("filter.{name}.{kind}"));
                let commands = [command("clean")?, command("process")?];
                // An empty value reads as `false`.
                filters.insert(name.clone(), commands.iter().flatten().any(|it| it != "false"));
            }
        }
        let has_autocrlf = repository.setting("core.autocrlf")?.is_some_and(|it| it != "false");
        let uses_sha256 =
            repository.setting("extensions.objectFormat")?.is_some_and(|it| it == "sha256");
        Ok(Self { attributes, filters, has_autocrlf, uses_sha256 })
    }

    /// Applies the path's clean filter. An error names a conversion that only Git can make.
    pub(super) fn clean(&self, path: &Path, bytes: Vec<u8>) -> Result<Vec<u8>, String> {
        let filter =
            self.attribute(path, "filter").filter(|it| self.filters.get(*it) == Some(&true));
        let encoding = self.attribute(path, "working-tree-encoding").filter(|it| {
            !["unset", "", "utf-8", "utf8"].iter().any(|plain| it.eq_ignore_ascii_case(plain))
        });
        let has_id = self.attribute(path, "ident") == Some("set")
            && bytes.windows(4).any(|it| it == b"$Id:");
        match (filter, encoding) {
            (Some("lfs"), _) => Ok(lfs_pointer(bytes)),
            (Some(name), _) => Err(format!("filter={name}")),
            (None, Some(name)) => Err(format!("working-tree-encoding={name}")),
            (None, None) if has_id => Err("ident".into()),
            (None, None) => Ok(bytes),
        }
    }

    /// Fails if Git would convert a new file's content again as it wrote it.
    pub(super) fn check_new(&self, path: &Path) -> Result<(), String> {
        self.clean(path, Vec::new()).map(drop)
    }

    /// Converts CRLF to LF. Returns `None` if Git would not convert this file's line endings.
    pub(super) fn normalize(&self, path: &Path, bytes: &[u8]) -> Option<Vec<u8>> {
        let is_known = |it: &&str| ["set", "unset", "input", "auto"].contains(it);
        let mut text = ["text", "crlf"].into_iter().filter_map(|name| self.attribute(path, name));
        let is_converted = match (text.find(is_known), self.attribute(path, "eol")) {
            (Some("unset"), _) => false,
            (Some("auto"), _) => looks_like_text(bytes),
            (Some(_), _) | (None, Some("lf" | "crlf")) => true,
            (None, _) => self.has_autocrlf && looks_like_text(bytes),
        };
        is_converted.then(|| without_crlf(bytes).collect())
    }

    fn attribute(&self, path: &Path, name: &str) -> Option<&str> {
        self.attributes.get(path)?.get(name).map(String::as_str)
    }
}

pub(super) fn sha256(parts: &[&[u8]]) -> String {
    let mut context = ring::digest::Context::new(&ring::digest::SHA256);
    for part in parts {
        context.update(part);
    }
    hex(context.finish().as_ref())
}

fn lfs_pointer(bytes: Vec<u8>) -> Vec<u8> {
    let is_pointer = bytes.len() < MAX_POINTER_BYTES && bytes.starts_with(LFS_VERSION.as_bytes());
    if is_pointer || bytes.is_empty() {
        return bytes;
    }
    format!("{LFS_VERSION}oid sha256:{}\nsize {}\n", sha256(&[&bytes]), bytes.len()).into()
}

fn without_crlf(bytes: &[u8]) -> impl Iterator<Item = u8> {
    (0..bytes.len()).filter(|at| !bytes[*at..].starts_with(b"\r\n")).map(|at| bytes[at])
}

/// Git's heuristic: no NUL, no lone CR, and at most one control character per 128 others.
fn looks_like_text(bytes: &[u8]) -> bool {
    let (mut printable, mut controls) = (0usize, 0);
    // DOS ended text with Ctrl-Z.
    for byte in without_crlf(bytes.strip_suffix(b"\x1a").unwrap_or(bytes)) {
        match byte {
            0 | b'\r' => return false,
            b'\n' => {}
            b'\x08' | b'\t' | b'\x0c' | b'\x1b' => printable += 1,
            _ if byte.is_ascii_control() => controls += 1,
            _ => printable += 1,
        }
    }
    printable / 128 >= controls
}
