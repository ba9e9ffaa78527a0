//! How E2B describes a path.

use oncevm_executor::{FileDetails, FileKind};
use serde_json::{Value, json};

use crate::e2b::labels::Labels;
use crate::util::timestamp;

/// A file's metadata is its extended attributes below `user.` and this.
pub(super) const METADATA_PREFIX: &str = "e2b.";

/// A link has the type of what it leads to.
pub(super) fn describe(details: &FileDetails) -> Value {
    let FileDetails { path, kind, mode, size, owner, group, target, .. } = details;
    let file_type = match details.target_kind.unwrap_or(*kind) {
        FileKind::Directory => "FILE_TYPE_DIRECTORY",
        FileKind::Symlink => "FILE_TYPE_SYMLINK",
        _ => "FILE_TYPE_FILE",
    };
    let letter = match kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        _ => '-',
    };
    let letters = "rwxrwxrwx".chars().zip((0..9).rev());
    let rights = letters.map(|(letter, bit)| if mode >> bit & 1 == 1 { letter } else { '-' });
    let metadata = details.attributes.iter().filter_map(|(name, value)| {
        Some((name.strip_prefix(METADATA_PREFIX)?.to_owned(), value.clone()))
    });
    json!({
        "name": path.file_name().unwrap_or(path.as_os_str()).to_string_lossy(),
        "type": file_type,
        "path": path.to_string_lossy(),
        "size": size,
        "mode": mode & 0o777,
        "permissions": String::from_iter([letter].into_iter().chain(rights)),
        "owner": owner,
        "group": group,
        "modifiedTime": timestamp(details.modified_at),
        "symlinkTarget": target.as_ref().map(|it| it.to_string_lossy()),
        "isSymlink": *kind == FileKind::Symlink,
        "metadata": Labels::from_iter(metadata),
    })
}
