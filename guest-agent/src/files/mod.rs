//! Serves the host's requests to write, read, list and compare files.

pub(crate) mod access;
mod baseline;
mod node;
mod preopened;
mod reader;
mod staging;
mod writer;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io, mem};

use oncevm_protocol::{Channel, Entry, Reply, Settings, Source, Tag, paths};

use self::baseline::Baseline;
use self::preopened::Preopened;
use self::reader::Reader;
use self::writer::Writer;
use crate::error::Context;
use crate::link::{Link, Stream};
use crate::{clock, events};

pub(crate) struct Files {
    pub(crate) preopened: Preopened,
    pub(crate) writer: Writer,
    baseline: Baseline,
    readers: Vec<(Stream, Reader)>,
}

impl Files {
    pub(crate) fn new(settings: &Settings) -> io::Result<Self> {
        let in_workspace = |name: &String| Path::new(paths::WORKSPACE).join(name);
        let source_paths = settings.source_names.as_ref().map(|it| it.each_ref().map(in_workspace));
        Ok(Self {
            baseline: Baseline::new(source_paths.as_ref().map(|[_, reserved]| reserved.clone())),
            preopened: Preopened::create(source_paths)?,
            writer: Writer::default(),
            readers: Vec::new(),
        })
    }

    pub(crate) fn prepare_snapshot(&mut self) -> io::Result<()> {
        clock::set(clock::SNAPSHOT)?;
        self.baseline.rebase(clock::SNAPSHOT)?;
        if let Some(path) = self.preopened.fill_source()? {
            self.baseline.forget(path);
        }
        Ok(())
    }

    /// Undoes the last series of puts, if it was staged and not committed.
    pub(crate) fn restart_series(&mut self, is_staged: bool) -> io::Result<()> {
        access::as_user()?;
        self.writer = if is_staged { Writer::staged() } else { Writer::default() };
        Ok(())
    }

    pub(crate) fn put(&mut self, entry: &Entry) -> io::Result<()> {
        access::as_user().map(|()| self.writer.put(entry, &mut self.preopened))
    }

    pub(crate) fn commit(&mut self) -> io::Result<()> {
        access::as_user().and_then(|()| mem::take(&mut self.writer).commit())
    }

    /// Apart from any series of puts that is under way.
    pub(crate) fn write_inputs(&mut self, bytes: &[u8]) -> io::Result<()> {
        access::as_user()?;
        let mut writer = Writer::default();
        writer.put(&Entry::file(paths::INPUTS.as_bytes(), bytes.len() as u64), &mut self.preopened);
        writer.append(bytes);
        writer.commit()
    }

    pub(crate) fn rebase(&mut self) -> io::Result<()> {
        self.preopened.finish(false)?;
        access::as_root()?;
        self.baseline.rebase(clock::tick()?)
    }

    pub(crate) fn read(&mut self, stream: Stream, source: &Source) -> io::Result<()> {
        self.readers.push((stream, Reader::open(source)?));
        Ok(())
    }

    pub(crate) fn stream(&mut self, id: Tag) -> Option<&mut Stream> {
        self.readers.iter_mut().map(|(stream, _)| stream).find(|stream| stream.tag == id)
    }

    pub(crate) fn close(&mut self, id: Tag, link: &mut Link) {
        if self.readers.extract_if(.., |(stream, _)| stream.tag == id).count() > 0 {
            link.reply(id, Reply::Done);
        }
    }

    pub(crate) fn drop_requests(&mut self) -> io::Result<()> {
        self.readers.clear();
        self.restart_series(false)
    }

    /// Sends one chunk for each reader that has credit.
    pub(crate) fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) {
        self.readers.retain_mut(|(stream, reader)| {
            if !stream.has_credit() {
                return true;
            }
            let count = match reader.fill(&self.baseline, buffer) {
                Ok(count) => count,
                Err(error) => {
                    link.fail(stream.tag, &error);
                    return false;
                }
            };
            if count > 0 {
                stream.send(link, Reply::Data(Channel::Bytes, &buffer[..count]));
            }
            match count == buffer.len() {
                true => events::run_again(),
                false if reader.is_complete() => stream.send(link, Reply::Done),
                false => stream.send(link, Reply::Incomplete),
            }
            count == buffer.len()
        });
    }
}

pub(crate) fn remove(path: &[u8]) -> io::Result<()> {
    access::as_user()?;
    let path = Path::new(OsStr::from_bytes(path));
    let removed = match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => fs::remove_dir_all(path),
        removed => removed,
    };
    removed.context(format_args!("remove {}", path.display()))
}
