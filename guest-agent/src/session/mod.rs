//! The agent's loop in a session: many processes and transfers, each driven by the host's requests.

mod backlog;
mod dialogue;
mod open_files;
mod output;
mod processes;
mod reader;
mod sockets;
mod staging;
mod tracked;
mod writer;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use oncevm_protocol::session::{NO_REPLY, Reply, Request, Tag};
use oncevm_protocol::{Decoder, Settings, ToGuest, ToHost};

pub(crate) use self::processes::Processes;
use self::reader::Reader;
use self::sockets::Sockets;
use self::writer::Writer;
use crate::baseline::Baseline;
use crate::link::Link;
use crate::sys::files::access_as;
use crate::{freezer, sys};

const ROOT: [u32; 2] = [0, 0];

pub(crate) struct Session<'a> {
    link: &'a mut Link,
    user: [u32; 2],
    random: File,
    baseline: Baseline,
    processes: Processes<'a>,
    writer: Writer,
    readers: HashMap<u32, Reader>,
    sockets: Sockets,
    is_frozen: bool,
}

impl<'a> Session<'a> {
    pub(crate) fn new(
        link: &'a mut Link,
        settings: &Settings,
        random: File,
        baseline: Baseline,
        processes: Processes<'a>,
    ) -> Self {
        let (user, writer, readers) = (settings.user, Writer::default(), HashMap::new());
        access_as(user);
        Self {
            link,
            user,
            random,
            baseline,
            processes,
            writer,
            readers,
            sockets: Sockets::default(),
            is_frozen: false,
        }
    }

    pub(crate) fn run(mut self, mut decoder: Decoder) -> io::Result<()> {
        loop {
            while let Some(message) = decoder.message().map_err(io::Error::other)? {
                match message {
                    ToGuest::Seed(entropy) => sys::reseed(&self.random, entropy)?,
                    ToGuest::Request(tag, request) => {
                        if let Err(error) = self.handle(tag, request) {
                            let errno = error.raw_os_error().unwrap_or_else(|| errno_of(&error));
                            answer(self.link, tag, Reply::Failed(errno, &error.to_string()))?;
                        }
                    }
                    _ => return Err(io::Error::other("a session is open")),
                }
            }
            if !self.is_frozen {
                self.processes.answer_waiting(self.link)?;
            }
            self.link.flush()?;
            if self.work_until_readable()? && decoder.fill(&self.link.socket)? == 0 {
                return Err(io::Error::other("the host hung up"));
            }
        }
    }

    /// Waits once, does what has become possible, and says whether the host has sent more.
    fn work_until_readable(&mut self) -> io::Result<bool> {
        let sockets = if self.is_frozen { Vec::new() } else { self.sockets.interests() };
        let host = (self.link.socket.as_raw_fd(), libc::POLLIN);
        let others = [host].into_iter().chain(sockets.iter().map(|it| (it.1, it.2)));
        let ready = self.processes.work_until_any(others)?;
        for ((event, ..), _) in sockets.iter().zip(&ready[1..]).filter(|(_, is_ready)| **is_ready) {
            self.sockets.handle(*event, self.link)?;
        }
        Ok(ready[0])
    }

    fn handle(&mut self, tag: Tag, request: Request) -> io::Result<()> {
        match request {
            Request::Stage => self.writer = Writer::staged(),
            Request::Abort => self.writer = Writer::default(),
            Request::Put(entry) => self.writer.put(&entry),
            Request::PutData(bytes) => self.writer.append(bytes),
            Request::Check => self.writer.check()?,
            Request::Remove(path) => writer::remove(path)?,
            Request::Commit => std::mem::take(&mut self.writer).commit()?,
            Request::Rebase => as_root(self.user, || self.baseline.rebase())?,
            Request::Read(number, source) => {
                self.readers.insert(number, Reader::open(&source)?);
                return self.read(tag, number);
            }
            Request::Next(number) => return self.read(tag, number),
            Request::Close(number) => drop(self.readers.remove(&number)),
            Request::Spawn(number, spawn) => self.processes.spawn(number, &spawn)?,
            Request::Poll(number) => return self.processes.poll(number, tag),
            Request::ReadOutput { process, offsets, waits } => {
                self.processes.read_output(process, tag, offsets)?;
                if !waits {
                    self.processes.stop_waiting(process, tag, self.link)?;
                }
                return Ok(());
            }
            Request::StopWaiting(number, read) => {
                self.processes.stop_waiting(number, read, self.link)?;
            }
            Request::Sync => self.processes.answer_waiting(self.link)?,
            Request::Input(number, bytes) => return self.processes.write(number, tag, bytes),
            Request::EndInput(number) => self.processes.end_input(number)?,
            Request::Signal(number, signal) => self.processes.signal(number, signal)?,
            Request::Resize(number, size) => self.processes.resize(number, size)?,
            Request::Forget(number) => self.processes.forget(number, self.link)?,
            Request::KillAll => {
                let unfinished = as_root(self.user, || self.processes.stop_writers())?;
                self.processes.kill_all()?;
                return answer(self.link, tag, Reply::Bytes(&unfinished, None));
            }
            Request::Freeze => {
                as_root(self.user, freezer::freeze)?;
                self.is_frozen = true;
            }
            Request::Thaw { now, is_copy } => {
                sys::set_time(now)?;
                if is_copy {
                    (self.writer, self.readers) = Default::default();
                    self.processes.drop_requests();
                    self.sockets.drop_connections();
                    as_root(self.user, freezer::announce_copy)?;
                }
                self.is_frozen = false;
                as_root(self.user, freezer::thaw)?;
            }
            Request::Listen(port) => self.sockets.listen(port)?,
            Request::Accept(number) => {
                self.sockets.accept(number, tag);
                return Ok(());
            }
            Request::Connect(number, port) => self.sockets.connect(number, port)?,
            Request::Receive(number) => return self.sockets.receive(number, tag),
            Request::Send(number, bytes) => {
                return self.sockets.send(number, tag, bytes, self.link);
            }
            Request::EndSending(number) => self.sockets.end_sending(number, self.link)?,
            Request::HangUp(number) => self.sockets.hang_up(number, self.link)?,
        }
        answer(self.link, tag, Reply::Done)
    }

    fn read(&mut self, tag: Tag, number: u32) -> io::Result<()> {
        let mut reader = self.readers.remove(&number).ok_or(io::ErrorKind::InvalidInput)?;
        let (bytes, end) = match reader.is_diff() {
            true => as_root(self.user, || reader.next(&self.baseline)),
            false => reader.next(&self.baseline),
        }?;
        if end.is_none() {
            self.readers.insert(number, reader);
        }
        answer(self.link, tag, Reply::Bytes(&bytes, end))
    }
}

fn as_root<T>(user: [u32; 2], work: impl FnOnce() -> T) -> T {
    access_as(ROOT);
    let outcome = work();
    access_as(user);
    outcome
}

fn answer(link: &mut Link, tag: Tag, reply: Reply) -> io::Result<()> {
    if tag == NO_REPLY { Ok(()) } else { link.queue(&ToHost::Reply(tag, reply)) }
}

/// For an error that has been given a message of its own.
fn errno_of(error: &io::Error) -> i32 {
    let is_same_kind = |errno: &i32| io::Error::from_raw_os_error(*errno).kind() == error.kind();
    (1..=libc::EDQUOT).find(is_same_kind).unwrap_or(libc::EIO)
}
