//! Fills the root's upper layer with a sandbox's saved files, before the overlay is mounted.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use oncevm_protocol::saved_files::{MAX_RECORD, Record};
use oncevm_protocol::{Decoder, MAX_FRAME_TO_GUEST, Reply, Request, ToGuest};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, lsetxattr, mknodat, utimensat,
};

use super::baseline::Baseline;
use crate::error::Context;
use crate::events;
use crate::link::Link;
use crate::system::UPPER;

/// What is set last, since a write or a new entry would change it.
struct Metadata {
    path: PathBuf,
    mode: u32,
    owner: [u32; 2],
    modified: Timespec,
    attributes: Vec<[Vec<u8>; 2]>,
}

struct Restorer {
    baseline: Baseline,
    nodes: Vec<Metadata>,
    /// The last node, if it is a file.
    file: Option<File>,
}

/// Returns the baseline of the sandbox's diff.
pub(crate) fn receive(link: &mut Link) -> io::Result<Baseline> {
    let (mut requests, mut records) = (Decoder::new(MAX_FRAME_TO_GUEST), Decoder::new(MAX_RECORD));
    let mut restorer = Restorer { baseline: Baseline::new(None), nodes: Vec::new(), file: None };
    let mut has_ended = false;
    loop {
        match requests.message::<ToGuest>().map_err(io::Error::other)? {
            Some((_, Request::PutData(mut bytes))) => {
                while records.fill(&mut bytes)? > 0 {
                    while let Some(record) = records.message().map_err(io::Error::other)? {
                        has_ended = record == Record::End;
                        restorer.apply(record)?;
                    }
                }
            }
            Some((_, Request::Commit)) if !has_ended => {
                return Err(io::Error::other("they are cut short"));
            }
            Some((tag, request)) => {
                link.reply(tag, Reply::Done);
                link.flush();
                if request == Request::Commit {
                    return Ok(restorer.baseline);
                }
            }
            None if link.is_readable() => match requests.fill(&mut *link) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                _ => {}
            },
            None => events::wait()?,
        }
    }
}

impl Restorer {
    fn apply(&mut self, record: Record) -> io::Result<()> {
        let as_path = |bytes| Path::new(OsStr::from_bytes(bytes));
        let in_upper = |bytes| Path::new(UPPER).join(as_path(bytes));
        match record {
            Record::Node { path, mode, owner, modified, size, target } => {
                let path = in_upper(path);
                self.file = create(&path, mode, size, as_path(target))
                    .context(format_args!("make {}", path.display()))?;
                let modified = Timespec { tv_sec: modified.0, tv_nsec: modified.1.into() };
                self.nodes.push(Metadata { path, mode, owner, modified, attributes: Vec::new() });
            }
            Record::Attribute(name, value) => {
                let node = self.nodes.last_mut().ok_or(ErrorKind::InvalidData)?;
                node.attributes.push([name.into(), value.into()]);
            }
            Record::Content(offset, bytes) => {
                self.file.as_ref().ok_or(ErrorKind::InvalidData)?.write_all_at(bytes, offset)?;
            }
            Record::HardLink(path, first) => fs::hard_link(in_upper(first), in_upper(path))?,
            Record::Baseline(path, record) => self.baseline.restore(as_path(path), record),
            Record::End => {
                for node in self.nodes.drain(..).rev() {
                    node.set().context(format_args!("restore {}", node.path.display()))?;
                }
            }
        }
        Ok(())
    }
}

fn create(path: &Path, mode: u32, size: u64, target: &Path) -> io::Result<Option<File>> {
    match FileType::from_raw_mode(mode) {
        FileType::RegularFile => {
            let file = File::create_new(path)?;
            return file.set_len(size).map(|()| Some(file));
        }
        FileType::Directory => fs::create_dir_all(path)?,
        FileType::Symlink => symlink(target, path)?,
        kind => mknodat(CWD, path, kind, Mode::empty(), size)?,
    }
    Ok(None)
}

impl Metadata {
    /// In this order, since a change of owner takes set-ID bits and capabilities away.
    fn set(&self) -> io::Result<()> {
        lchown(&self.path, Some(self.owner[0]), Some(self.owner[1]))?;
        if !FileType::from_raw_mode(self.mode).is_symlink() {
            fs::set_permissions(&self.path, Permissions::from_mode(self.mode))?;
        }
        for [name, value] in &self.attributes {
            lsetxattr(&self.path, &name[..], value, XattrFlags::empty())?;
        }
        let times = Timestamps { last_access: self.modified, last_modification: self.modified };
        Ok(utimensat(CWD, &self.path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}
