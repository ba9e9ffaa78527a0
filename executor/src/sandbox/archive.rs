//! Copies directory trees in and out of a sandbox as tar streams. Only the host handles the format.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use oncevm_protocol::{Kind, Source};
use tar::{EntryType, Header};

use super::Sandbox;
use crate::Error;
use crate::guest::{Entries, Session, refused};
use crate::job::source::check_not_reserved;
use crate::job::user::{blame_request, check_user};

/// The tar crate holds an entry's long name and attributes in memory.
const MAX_METADATA_BYTES: u64 = 1 << 20;

/// The stream that the tar crate reads. It fails once the session has ended.
struct Input<'a, R> {
    stream: R,
    /// How many more bytes may be read.
    budget: &'a Cell<u64>,
    session: &'a Session,
}

impl<R: Read> Read for Input<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.session.check().map_err(|error| io::Error::new(ErrorKind::BrokenPipe, error))?;
        let count = self.stream.read(into)?;
        // The crate stops at the end-of-archive marker, but would also accept a truncated stream.
        if count == 0 && !into.is_empty() {
            return Err(io::Error::other("it is cut short, before its end-of-archive marker"));
        }
        let left = self.budget.get().checked_sub(count as u64);
        let too_large = || io::Error::other("an entry's header is larger than 1 MiB");
        self.budget.set(left.ok_or_else(too_large)?);
        Ok(count)
    }
}

impl Sandbox {
    /// Unpacks an uncompressed tar stream of files, directories and symbolic links into `directory`.
    ///
    /// After an error, such as a truncated stream, the directory is unchanged.
    pub fn write_tar(&self, directory: impl AsRef<Path>, tar: impl Read) -> Result<(), Error> {
        self.write_tar_as(None, directory, tar)
    }

    /// Like [`Self::write_tar`], as another user. The owners in the stream are ignored.
    pub fn write_tar_as(
        &self,
        user: Option<&str>,
        directory: impl AsRef<Path>,
        tar: impl Read,
    ) -> Result<(), Error> {
        self.unpack(user.map(check_user).transpose()?, directory, tar, |_| Ok(()))
            .map_err(blame_request)
    }

    /// Calls `on_file` with the path of each file and link.
    pub(super) fn unpack(
        &self,
        user: Option<&str>,
        directory: impl AsRef<Path>,
        tar: impl Read,
        mut on_file: impl FnMut(&Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _active = self.activity.begin()?;
        let (mut writer, budget) =
            (self.session.staged_writer_as(user), Cell::new(MAX_METADATA_BYTES));
        let malformed = |cause: io::Error| match cause.kind() {
            ErrorKind::Other => Error::invalid(
                "archive",
                format!("it is not a complete, uncompressed tar file: {cause}"),
            ),
            _ => Error::host_file("read the archive for", directory.as_ref(), cause),
        };
        writer.entry(directory.as_ref(), Kind::Directory, None, "".as_ref())?;
        let input = Input { stream: tar, budget: &budget, session: &self.session };
        for entry in tar::Archive::new(input).entries().map_err(malformed)? {
            let mut entry = entry.map_err(malformed)?;
            let name = entry.path().map_err(malformed)?.into_owned();
            let refuse = |problem| {
                Error::invalid("archive", format!("{:.300} {problem}", format!("{name:?}")))
            };
            if name.components().any(|part| part == Component::ParentDir) {
                return Err(refuse("has .. in its path"));
            }
            let names = name.components().filter(|part| matches!(part, Component::Normal(_)));
            let path = directory.as_ref().components().chain(names).collect::<PathBuf>();
            check_not_reserved("archive", &Session::locate(&path)?, self.recipe())?;
            let mode = Some(entry.header().mode().map_err(malformed)?);
            if !entry.header().entry_type().is_dir() {
                on_file(&path)?;
            }
            match entry.header().entry_type() {
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    budget.set(u64::MAX);
                    writer.file(&path, mode, &mut entry)?;
                }
                EntryType::Directory => writer.entry(&path, Kind::Directory, mode, "".as_ref())?,
                EntryType::Symlink => {
                    let target = entry.link_name().map_err(malformed)?.unwrap_or_default();
                    writer.entry(&path, Kind::Symlink, None, &target)?;
                }
                EntryType::XGlobalHeader => {}
                EntryType::Link => {
                    return Err(refuse("is a hard link; use tar --hard-dereference"));
                }
                _ => return Err(refuse("is not a file, a directory or a symbolic link")),
            }
            budget.set(MAX_METADATA_BYTES);
        }
        writer.commit()
    }

    /// Writes the content of `directory` as a tar stream, without FIFOs, sockets, devices and
    /// set-ID bits. The guest controls the links, so unpack it with a tool that does not follow
    /// them.
    pub fn read_tar(&self, directory: impl AsRef<Path>, out: impl Write) -> Result<(), Error> {
        self.read_tar_as(None, directory, out)
    }

    /// Like [`Self::read_tar`], as another user.
    pub fn read_tar_as(
        &self,
        user: Option<&str>,
        directory: impl AsRef<Path>,
        mut out: impl Write,
    ) -> Result<(), Error> {
        let (_active, user) = (self.activity.begin()?, user.map(check_user).transpose()?);
        let directory: PathBuf = Session::locate(directory.as_ref())?.components().collect();
        let source = Source::Tree(directory.as_os_str().as_bytes());
        let mut entries = Entries::open_as(&self.session, user, source).map_err(blame_request)?;
        let failed = |cause: io::Error| {
            cause
                .downcast()
                .unwrap_or_else(|cause| Error::host_file("write the archive of", &directory, cause))
        };
        // Dropping the builder after an error would end the partial archive as if it were complete.
        let mut tar = ManuallyDrop::new(tar::Builder::new(&mut out));
        while let Some(listed) = entries.next()? {
            let name = listed.path.strip_prefix(&directory).map_err(|_| entries.malformed())?;
            let mut header = Header::new_gnu();
            header.set_mode(listed.mode & 0o777);
            header.set_size(if listed.has_content { listed.size } else { 0 });
            header.set_mtime(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
            header.set_uid(0);
            header.set_gid(0);
            header.set_entry_type(match listed.kind {
                Kind::File => EntryType::Regular,
                Kind::Directory => EntryType::Directory,
                Kind::Symlink => EntryType::Symlink,
                Kind::Other => continue,
            });
            match &listed.target {
                Some(target) => tar.append_link(&mut header, name, target),
                None => tar.append_data(&mut header, name, &mut entries),
            }
            .map_err(failed)?;
        }
        if !entries.is_whole() {
            let problem = format!("something in {} cannot be read", directory.display());
            return Err(refused(ErrorKind::PermissionDenied, problem));
        }
        tar.finish().and_then(|()| tar.get_mut().flush()).map_err(failed)
    }
}
