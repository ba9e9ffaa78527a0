//! Serves the host's requests to write, read, list and compare files.

pub(crate) mod access;
mod answers;
mod baseline;
mod edits;
mod node;
mod preopened;
mod queries;
mod reader;
pub(crate) mod restore;
mod save;
mod staging;
mod watcher;
mod writer;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io, mem};

use oncevm_protocol::{Entry, PathEdit, Reply, Settings, Source, Tag, paths};

pub(crate) use self::baseline::Baseline;
use self::baseline::NewFile;
use self::preopened::Preopened;
use self::reader::Reader;
pub(crate) use self::save::Saver;
use self::watcher::Watcher;
use self::writer::{Made, Writer};
use crate::accounts::Account;
use crate::error::Context;
use crate::link::{Link, Stream};
use crate::{clock, events};

pub(crate) struct Files {
    pub(crate) preopened: Preopened,
    pub(crate) writer: Writer,
    /// Whom it writes as, if not the VM's user.
    writer_account: Option<Rc<Account>>,
    baseline: Baseline,
    directories: Rc<save::Directories>,
    readers: Vec<(Stream, Reader)>,
    watchers: BTreeMap<Tag, Watcher>,
    /// Final diffs that have not begun, each with the program that it waits for.
    final_diffs: Vec<(Stream, Reader, Option<Tag>)>,
    /// What has been put, while it is all that has changed since the snapshot. A baseline can then be
    /// made without looking at any file.
    new_files: Option<Vec<NewFile>>,
}

impl Files {
    /// `saved` is the baseline of a sandbox that boots from its files.
    pub(crate) fn new(settings: &Settings, saved: Option<Baseline>) -> io::Result<Self> {
        let in_workspace = |name: &String| Path::new(paths::WORKSPACE).join(name);
        let source_paths = settings.source_names.as_ref().map(|it| it.each_ref().map(in_workspace));
        Ok(Self {
            new_files: (settings.start.is_none() && saved.is_none()).then(Vec::new),
            baseline: saved.unwrap_or_else(|| Baseline::new(source_paths.clone())),
            preopened: Preopened::create(source_paths)?,
            writer: Writer::default(),
            writer_account: None,
            directories: Rc::default(),
            readers: Vec::new(),
            watchers: BTreeMap::new(),
            final_diffs: Vec::new(),
        })
    }

    pub(crate) fn prepare_snapshot(&mut self, settings: &Settings) -> io::Result<()> {
        self.preopened.warm_up();
        // It maps the pages of the clock.
        clock::tick()?;
        clock::set(clock::SNAPSHOT)?;
        self.baseline.rebase(clock::SNAPSHOT)?;
        self.baseline.prepare_snapshot();
        if !settings.has_scratch_disk {
            self.directories = Rc::new(save::read_directories(&self.baseline)?);
        }
        self.preopened.fill_source()
    }

    /// Call it with root's rights, while the processes are frozen.
    pub(crate) fn save(&self, stream: Stream, settings: &Settings) -> io::Result<Saver> {
        Saver::new(stream, &self.baseline, self.directories.clone(), settings.has_scratch_disk)
    }

    /// Undoes the last series of puts, if it was staged and not committed.
    pub(crate) fn restart_series(&mut self, is_staged: bool) -> io::Result<()> {
        access::as_account(self.writer_account.take().as_ref())?;
        self.writer = if is_staged { Writer::staged() } else { Writer::default() };
        Ok(())
    }

    pub(crate) fn stage_as(&mut self, user: &str) -> io::Result<()> {
        self.restart_series(true)?;
        match access::find(user) {
            Ok(account) => self.writer_account = Some(account),
            Err(error) => self.writer.fail(error),
        }
        Ok(())
    }

    pub(crate) fn put(&mut self, entry: &Entry) -> io::Result<()> {
        access::as_account(self.writer_account.as_ref())?;
        let made = self.writer.put(entry, &mut self.preopened);
        match (made, &mut self.new_files, NewFile::in_workspace(entry)) {
            (Made::Ignored, ..) => {}
            (Made::NewFile, Some(files), Some(file)) => files.push(file),
            _ => self.forget_new_files(),
        }
        Ok(())
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) {
        let path = self.writer.append(bytes);
        let last = self.new_files.as_mut().and_then(|files| files.last_mut());
        if let Some(file) = last.filter(|file| Some(&*file.path) == path) {
            file.append(bytes);
        }
    }

    /// Call it before anything but a put changes files.
    pub(crate) fn forget_new_files(&mut self) {
        self.new_files = None;
    }

    pub(crate) fn commit(&mut self) -> io::Result<()> {
        access::as_account(self.writer_account.take().as_ref())?;
        mem::take(&mut self.writer).commit()
    }

    /// Apart from any series of puts that is under way.
    pub(crate) fn write_inputs(&mut self, context: u32, bytes: &[u8]) -> io::Result<()> {
        if context > 0 {
            // The context's user owns the directory, and a link of that name must not be followed.
            let path = paths::in_context(context, paths::INPUTS);
            access::as_root()?;
            let _ = fs::remove_file(&*path);
            return fs::File::create_new(&*path)?.write_all(bytes);
        }
        access::as_user()?;
        let mut writer = Writer::default();
        writer.put(&Entry::file(paths::INPUTS.as_bytes(), bytes.len() as u64), &mut self.preopened);
        writer.append(bytes);
        writer.commit()
    }

    /// Puts the job's source where its relative imports find the files of its working directory.
    pub(crate) fn copy_source(&mut self, directory: &Path) -> io::Result<()> {
        let Some(source) = self.baseline.reserved_path().map(PathBuf::from) else { return Ok(()) };
        self.forget_new_files();
        access::as_root()?;
        let copy = directory.canonicalize()?.join(source.file_name().unwrap_or_default());
        if copy != source {
            // A link of that name must not be followed.
            let _ = fs::remove_file(&copy);
            fs::File::create_new(&copy)
                .and_then(|mut file| io::copy(&mut fs::File::open(&source)?, &mut file))
                .context(format_args!("write {}", copy.display()))?;
            self.baseline.source_copy = Some(copy);
        }
        Ok(())
    }

    pub(crate) fn rebase(&mut self) -> io::Result<()> {
        self.preopened.remove_unused_source()?;
        let now = clock::tick()?;
        if self.new_files.take().is_some_and(|files| self.baseline.add_to_workspace(files, now)) {
            return Ok(());
        }
        access::as_root()?;
        self.baseline.rebase(now)
    }

    pub(crate) fn read(
        &mut self,
        stream: Stream,
        source: &Source,
        account: Option<Rc<Account>>,
    ) -> io::Result<()> {
        let reader = Reader::open(source, account)?;
        match source {
            Source::FinalDiff(_, after) => self.final_diffs.push((stream, reader, *after)),
            Source::Layer(_) => self.final_diffs.push((stream, reader, None)),
            _ => self.readers.push((stream, reader)),
        }
        Ok(())
    }

    /// Whether a final diff can begin once all processes are killed.
    pub(crate) fn awaits_kill(&self, is_running: impl FnOnce(Tag) -> bool) -> bool {
        self.final_diffs.first().is_some_and(|(.., after)| !after.is_some_and(is_running))
    }

    pub(crate) fn start_final_diff(&mut self, unfinished: Vec<PathBuf>) {
        let (stream, mut reader, _) = self.final_diffs.remove(0);
        reader.unfinished = unfinished;
        self.readers.push((stream, reader));
    }

    pub(crate) fn stream(&mut self, id: Tag) -> Option<&mut Stream> {
        self.readers.iter_mut().map(|(stream, _)| stream).find(|stream| stream.tag == id)
    }

    pub(crate) fn close(&mut self, id: Tag, link: &mut Link) {
        let waiting = self.final_diffs.extract_if(.., |(stream, ..)| stream.tag == id).count();
        let reading = self.readers.extract_if(.., |(stream, _)| stream.tag == id).count();
        if waiting + reading > 0 {
            link.reply(id, Reply::Done);
        }
        self.stop_waiting(id, link);
    }

    pub(crate) fn drop_requests(&mut self) -> io::Result<()> {
        self.readers.clear();
        self.final_diffs.clear();
        for watcher in self.watchers.values_mut() {
            watcher.waiting.clear();
        }
        self.restart_series(false)
    }

    /// Sends one part for each reader that has credit.
    pub(crate) fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) {
        self.advance_watchers(link);
        self.readers.retain_mut(|(stream, reader)| {
            if !reader.may_send(stream) {
                return true;
            }
            let has_more = reader.send(&self.baseline, stream, link, buffer);
            match &has_more {
                Ok(true) => events::run_again(),
                Ok(false) if reader.is_complete() => stream.send(link, Reply::Done),
                Ok(false) => stream.send(link, Reply::Incomplete),
                Err(error) => link.fail(stream.tag, error),
            }
            has_more.unwrap_or(false)
        });
    }

    pub(crate) fn edit(
        &mut self,
        (path, edit): (&[u8], &PathEdit),
        account: Option<Rc<Account>>,
    ) -> io::Result<()> {
        self.forget_new_files();
        access::as_account(account.as_ref())?;
        edits::apply(as_path(path), edit)
    }

    pub(crate) fn remove(&mut self, path: &[u8], account: Option<Rc<Account>>) -> io::Result<()> {
        self.forget_new_files();
        let path = as_path(path);
        if self.baseline.reserved_path() == Some(path)
            && let Some(copy) = self.baseline.source_copy.take()
        {
            let _ = access::as_root().and_then(|()| fs::remove_file(copy));
        }
        access::as_account(account.as_ref())?;
        let removed = match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => fs::remove_dir_all(path),
            removed => removed,
        };
        removed.context(format_args!("remove {}", path.display()))
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
