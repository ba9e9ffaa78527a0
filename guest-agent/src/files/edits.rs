//! Changes to paths that carry no content.

use std::fs;
use std::io;
use std::path::Path;

use oncevm_protocol::PathEdit;
use rustix::fs::{XattrFlags, setxattr};

use super::as_path;
use crate::error::Context;

pub(super) fn apply(path: &Path, edit: &PathEdit) -> io::Result<()> {
    let create_parent = |path: &Path| path.parent().map_or(Ok(()), fs::create_dir_all);
    match edit {
        PathEdit::CreateDirectory => create_parent(path)
            .and_then(|()| fs::create_dir(path))
            .map_err(|error| match error.kind() {
                io::ErrorKind::AlreadyExists if !path.is_dir() => {
                    io::Error::from_raw_os_error(libc::ENOTDIR)
                }
                _ => error,
            })
            .context(format_args!("make {}", path.display())),
        PathEdit::MoveTo(destination) => {
            let destination = as_path(destination);
            (path.symlink_metadata().and_then(|_| create_parent(destination)))
                .and_then(|()| fs::rename(path, destination))
                .context(format_args!("move {} to {}", path.display(), destination.display()))
        }
        PathEdit::SetAttributes(attributes) => attributes.iter().try_for_each(|(name, value)| {
            setxattr(path, format!("user.{name}"), value.as_bytes(), XattrFlags::empty())
                .context(format_args!("set the attribute {name:?} of {}", path.display()))
        }),
    }
}
