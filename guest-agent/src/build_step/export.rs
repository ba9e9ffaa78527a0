//! Writes an overlay's upper layer as an OCI layer.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::lgetxattr;
use tar::{EntryType, Header};

use crate::error::Context;

const BUFFER_BYTES: usize = 64 << 10;
const BLOCK_BYTES: u64 = 512;

struct Layer {
    tar: tar::Builder<BufWriter<File>>,
    /// By inode, the first name of each file that has several.
    first_names: HashMap<u64, PathBuf>,
}

/// With `names`, it writes only those of the top directory's entries.
pub(super) fn layer(upper: &Path, names: &[String]) -> io::Result<()> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let tar = tar::Builder::new(BufWriter::with_capacity(BUFFER_BYTES, output));
    let mut layer = Layer { tar, first_names: HashMap::new() };
    std::env::set_current_dir(upper)?;
    layer.children(".".as_ref(), names)?;
    layer.tar.into_inner()?.flush()
}

impl Layer {
    fn children(&mut self, dir: &Path, names: &[String]) -> io::Result<()> {
        let mut entries = fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>()?;
        entries.retain(|it| names.is_empty() || names.iter().any(|name| it.file_name() == **name));
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            let (path, metadata) = (entry.path(), entry.metadata()?);
            self.entry(&path, &metadata).context(format_args!("export {}", path.display()))?;
            if metadata.is_dir() {
                self.children(&path, &[])?;
            }
        }
        Ok(())
    }

    fn entry(&mut self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        let header = |kind| {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(metadata.mode() & 0o7777);
            header.set_uid(metadata.uid().into());
            header.set_gid(metadata.gid().into());
            header.set_mtime(metadata.mtime().try_into().unwrap_or_default());
            header.set_size(0);
            header
        };
        let mut empty =
            |kind, path: &Path| self.tar.append_data(&mut header(kind), path, io::empty());
        match metadata.file_type() {
            kind if kind.is_char_device() && metadata.rdev() == 0 => {
                let mut name = std::ffi::OsString::from(".wh.");
                name.push(path.file_name().unwrap_or_default());
                empty(EntryType::Regular, &path.with_file_name(name))
            }
            kind if kind.is_dir() => {
                empty(EntryType::Directory, path)?;
                let mut value = [0; 1];
                let read = lgetxattr(path, "trusted.overlay.opaque", &mut value);
                match read.is_ok() && value == *b"y" {
                    true => empty(EntryType::Regular, &path.join(".wh..wh..opq")),
                    false => Ok(()),
                }
            }
            kind if kind.is_symlink() => {
                self.tar.append_link(&mut header(EntryType::Symlink), path, fs::read_link(path)?)
            }
            kind if kind.is_file() => self.file(header(EntryType::Regular), path, metadata),
            // No image has these, but one may have replaced a file.
            _ => empty(EntryType::Fifo, path),
        }
    }

    fn file(&mut self, mut header: Header, path: &Path, metadata: &Metadata) -> io::Result<()> {
        if metadata.nlink() > 1 {
            let first = self.first_names.entry(metadata.ino()).or_insert_with(|| path.into());
            if first != path {
                header.set_entry_type(EntryType::Link);
                return self.tar.append_link(&mut header, path, first);
            }
        }
        let size = metadata.len();
        header.set_size(size);
        self.tar.append_data(&mut header, path, io::empty())?;
        let (output, mut content) = (self.tar.get_mut(), File::open(path)?.take(size));
        // std splices a file into a pipe, which is cheaper only for a long one.
        if size < BUFFER_BYTES as u64 {
            let mut bytes = vec![0; size as usize];
            content.read_exact(&mut bytes)?;
            output.write_all(&bytes)?;
        } else if io::copy(&mut content, output)? != size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let padding = size.next_multiple_of(BLOCK_BYTES) - size;
        output.write_all(&[0; BLOCK_BYTES as usize][..padding as usize])
    }
}
