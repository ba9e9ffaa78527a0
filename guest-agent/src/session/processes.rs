//! A session's processes: their input, their output until it is asked for, and their endings.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsRawFd, RawFd};

use libc::{POLLIN, POLLOUT, SIGKILL};
use oncevm_protocol::session::{MAX_PROGRESS, Reply, Spawn, Tag};
use oncevm_protocol::{Ending, Exit, MAX_CHUNK, Settings, paths};

use super::answer;
use crate::link::Link;
use crate::process::{self, Process, out_of_memory_kills};
use crate::sys;

/// Of each output. Past it a process waits, or in the background loses the oldest.
const MOST_UNREAD: usize = 1 << 20;
const END_OF_TRANSMISSION: u8 = 4;
const NO_SUCH_PROCESS: &str = "there is no such process";

pub(crate) struct Processes<'a> {
    settings: &'a Settings,
    warm_runner: Option<Process>,
    child_signals: File,
    kernel_log: File,
    known: BTreeMap<u32, Tracked>,
    /// Outputs of processes that have ended. What they left running must not die of writing there.
    leftovers: Vec<File>,
    kills: u64,
    buffer: Vec<u8>,
}

#[derive(Default)]
struct Tracked {
    process: Option<Process>,
    exit: Option<Exit>,
    unread: [VecDeque<u8>; 2],
    /// How much more of each output is kept. `None` in the background.
    room: Option<[u64; 2]>,
    has_gap: bool,
    unwritten: Vec<u8>,
    ends_input: bool,
    is_alone: bool,
    /// Only a warm runner announces its ending.
    may_announce: bool,
    kills_before: u64,
    poll: Option<Tag>,
    inputs: Vec<Tag>,
}

#[derive(Clone, Copy)]
enum Event {
    Child,
    KernelLog,
    Leftover(RawFd),
    Output(u32, usize),
    Input(u32),
    Announcement(u32),
}

impl<'a> Processes<'a> {
    pub(crate) fn new(
        settings: &'a Settings,
        warm_runner: Option<Process>,
        child_signals: File,
        kernel_log: File,
    ) -> Self {
        let (known, leftovers, buffer) = (BTreeMap::new(), Vec::new(), vec![0; MAX_CHUNK]);
        Self {
            settings,
            warm_runner,
            child_signals,
            kernel_log,
            known,
            leftovers,
            kills: 0,
            buffer,
        }
    }

    pub(super) fn spawn(&mut self, number: u32, spawn: &Spawn) -> io::Result<()> {
        if spawn.is_job {
            let _ = [paths::RESULT, paths::ERROR].map(fs::remove_file);
        }
        let mut tracked = Tracked {
            room: spawn.output_bytes.map(|bytes| [bytes; 2]),
            ends_input: !spawn.has_stdin,
            is_alone: spawn.is_alone,
            may_announce: spawn.program.is_none(),
            kills_before: self.kills,
            ..Tracked::default()
        };
        match (&spawn.program, self.warm_runner.take()) {
            (None, None) => return Err(io::Error::other("no runner is warm")),
            (None, runner) => tracked.process = runner,
            (Some(program), runner) => {
                runner.inspect(|runner| sys::signal(runner.pid, SIGKILL));
                let is_runner = spawn.description.is_some();
                match Process::start(program, is_runner, spawn.terminal, self.settings) {
                    Ok(process) => tracked.process = Some(process),
                    Err(error) => {
                        let (message, exit) = process::refusal(program, &error);
                        tracked.unread[usize::from(spawn.terminal.is_none())]
                            .extend(message.bytes());
                        tracked.exit = Some(exit);
                    }
                }
            }
        }
        tracked.write_input();
        if let (Some(process), Some(line)) = (&mut tracked.process, spawn.description) {
            process.tell_runner(line);
        }
        self.known.insert(number, tracked);
        Ok(())
    }

    pub(super) fn poll(&mut self, number: u32, tag: Tag) -> io::Result<()> {
        self.find(number).map(|tracked| tracked.poll = Some(tag))
    }

    pub(super) fn write(&mut self, number: u32, tag: Tag, bytes: &[u8]) -> io::Result<()> {
        let tracked = self.find(number)?;
        tracked.unwritten.extend_from_slice(bytes);
        tracked.inputs.push(tag);
        tracked.write_input();
        Ok(())
    }

    pub(super) fn end_input(&mut self, number: u32) -> io::Result<()> {
        let tracked = self.find(number)?;
        match tracked.terminal() {
            Some(_) => tracked.unwritten.push(END_OF_TRANSMISSION),
            None => tracked.ends_input = true,
        }
        tracked.write_input();
        Ok(())
    }

    pub(super) fn signal(&mut self, number: u32, signal: u8) -> io::Result<()> {
        self.find(number)?.process.iter().for_each(|it| sys::signal(-it.pid, signal.into()));
        Ok(())
    }

    pub(super) fn resize(&mut self, number: u32, size: [u16; 2]) -> io::Result<()> {
        self.find(number)?.terminal().map_or(Ok(()), |it| sys::terminal::resize(it, size))
    }

    pub(super) fn forget(&mut self, number: u32, link: &mut Link) -> io::Result<()> {
        let Tracked { process, poll, inputs, .. } = self.known.remove(&number).unwrap_or_default();
        self.leftovers.extend(process.into_iter().flat_map(|process| process.outputs));
        let gone = || Reply::Failed(libc::ENOENT, NO_SUCH_PROCESS);
        poll.into_iter().chain(inputs).try_for_each(|tag| answer(link, tag, gone()))
    }

    pub(super) fn kill_all(&mut self) -> io::Result<()> {
        sys::signal(-1, SIGKILL);
        while self.reap().map(|()| sys::has_children())? {
            sys::poll([(self.child_signals.as_raw_fd(), POLLIN)].into_iter());
        }
        Ok(())
    }

    /// In a copy, a command that the original's caller waits for runs on in the background.
    pub(super) fn drop_requests(&mut self) {
        for tracked in self.known.values_mut() {
            (tracked.poll, tracked.inputs, tracked.room) = (None, Vec::new(), None);
        }
    }

    pub(super) fn answer_waiting(&mut self, link: &mut Link) -> io::Result<()> {
        for tracked in self.known.values_mut() {
            if tracked.unwritten.is_empty() {
                tracked.inputs.drain(..).try_for_each(|tag| answer(link, tag, Reply::Done))?;
            }
            let has_news = tracked.exit.is_some() || tracked.unread.iter().any(|it| !it.is_empty());
            if let Some(tag) = tracked.poll.take_if(|_| has_news) {
                let [stdout, stderr] = &tracked.unread.each_mut().map(|unread| {
                    unread.drain(..unread.len().min(MAX_PROGRESS)).collect::<Vec<u8>>()
                });
                let exit = tracked.exit.filter(|_| tracked.unread.iter().all(VecDeque::is_empty));
                let has_gap = std::mem::take(&mut tracked.has_gap);
                answer(link, tag, Reply::Progress { stdout, stderr, has_gap, exit })?;
            }
        }
        Ok(())
    }

    /// Waits once, does what has become possible, and says which of `others` are ready.
    pub(super) fn work_until_any(
        &mut self,
        others: impl Iterator<Item = (RawFd, i16)>,
    ) -> io::Result<Vec<bool>> {
        let interests = self.interests();
        let own = interests.iter().map(|(event, fd)| {
            (*fd, if matches!(event, Event::Input(_)) { POLLOUT } else { POLLIN })
        });
        let mut ready = sys::poll(own.chain(others));
        for ((event, _), _) in interests.iter().zip(&ready).filter(|(_, is_ready)| **is_ready) {
            match *event {
                Event::Child => self.reap()?,
                Event::KernelLog => self.count_kills()?,
                Event::Leftover(fd) => self.leftovers.retain_mut(|file| {
                    file.as_raw_fd() != fd || is_open(file.read(&mut self.buffer))
                }),
                Event::Output(number, index) => {
                    self.known.get_mut(&number).map(|it| it.read_output(index, &mut self.buffer));
                }
                Event::Input(number) => self.find(number)?.write_input(),
                Event::Announcement(number) => {
                    let Some(process) = &mut self.find(number)?.process else { continue };
                    match process.announced_ending() {
                        Some(exit) => self.finish(number, exit),
                        None => process.ready = None,
                    }
                }
            }
        }
        Ok(ready.split_off(interests.len()))
    }

    fn interests(&self) -> Vec<(Event, RawFd)> {
        let mut all = vec![
            (Event::KernelLog, self.kernel_log.as_raw_fd()),
            (Event::Child, self.child_signals.as_raw_fd()),
        ];
        all.extend(self.leftovers.iter().map(File::as_raw_fd).map(|fd| (Event::Leftover(fd), fd)));
        for (&number, tracked) in &self.known {
            let Some(process) = &tracked.process else { continue };
            for (index, output) in process.outputs.iter().enumerate() {
                if tracked.room.is_none() || tracked.unread[index].len() < MOST_UNREAD {
                    all.push((Event::Output(number, index), output.as_raw_fd()));
                }
            }
            let stdin = process.stdin.as_ref().filter(|_| !tracked.unwritten.is_empty());
            all.extend(stdin.map(|file| (Event::Input(number), file.as_raw_fd())));
            let ready = process.ready.iter().filter(|_| tracked.may_announce);
            all.extend(ready.map(|it| (Event::Announcement(number), it.as_raw_fd())));
        }
        all
    }

    fn count_kills(&mut self) -> io::Result<()> {
        self.kernel_log.seek(SeekFrom::End(0))?;
        self.kills = out_of_memory_kills()?;
        let is_hit = |tracked: &Tracked| tracked.is_alone && tracked.kills_before < self.kills;
        if let Some((&number, _)) =
            self.known.iter().find(|(_, it)| is_hit(it) && it.exit.is_none())
        {
            self.finish(number, Exit { ending: Ending::OutOfMemory, peak_memory_bytes: 0 });
        }
        Ok(())
    }

    fn reap(&mut self) -> io::Result<()> {
        let _ = self.child_signals.read(&mut self.buffer);
        while let Some(child) = sys::ended_child() {
            sys::reap(child.pid);
            if child.was_killed {
                self.count_kills()?;
            }
            let is_it = |it: &Tracked| it.process.as_ref().is_some_and(|it| it.pid == child.pid);
            let Some((&number, tracked)) = self.known.iter().find(|(_, it)| is_it(it)) else {
                continue;
            };
            let ending = match (child.was_killed, child.number.into()) {
                (true, SIGKILL) if tracked.kills_before < self.kills => Ending::OutOfMemory,
                (true, _) => Ending::Signal(child.number),
                (false, _) => Ending::Code(child.number),
            };
            self.finish(number, Exit { ending, peak_memory_bytes: child.peak_memory_bytes });
        }
        Ok(())
    }

    fn finish(&mut self, number: u32, exit: Exit) {
        let Some(tracked) = self.known.get_mut(&number) else { return };
        for index in 0..tracked.unread.len() {
            // A pipe holds at most this much. More is from a process that has outlived this one.
            let mut left = MOST_UNREAD;
            while let count @ 1.. = tracked.read_output(index, &mut self.buffer).min(left) {
                left -= count;
            }
        }
        self.leftovers.extend(tracked.process.take().into_iter().flat_map(|it| it.outputs));
        (tracked.exit, tracked.unwritten) = (Some(exit), Vec::new());
    }

    fn find(&mut self, number: u32) -> io::Result<&mut Tracked> {
        let missing = || io::Error::new(ErrorKind::NotFound, NO_SUCH_PROCESS);
        self.known.get_mut(&number).ok_or_else(missing)
    }
}

impl Tracked {
    fn terminal(&self) -> Option<&File> {
        self.process.as_ref().filter(|it| it.outputs.len() == 1).map(|it| &it.outputs[0])
    }

    fn read_output(&mut self, index: usize, buffer: &mut [u8]) -> usize {
        let output = self.process.as_mut().and_then(|process| process.outputs.get_mut(index));
        let count = output.and_then(|output| output.read(buffer).ok()).unwrap_or(0);
        let unread = &mut self.unread[index];
        match &mut self.room {
            Some(room) => {
                let kept = room[index].min(count as u64);
                room[index] -= kept;
                unread.extend(&buffer[..kept as usize]);
            }
            None => {
                let surplus = (unread.len() + count).saturating_sub(MOST_UNREAD);
                self.has_gap |= unread.drain(..surplus).len() > 0;
                unread.extend(&buffer[..count]);
            }
        }
        count
    }

    /// Input for a process that has ended, or whose input has, is dropped.
    fn write_input(&mut self) {
        let Some(Process { stdin: slot @ Some(_), .. }) = &mut self.process else {
            return self.unwritten.clear();
        };
        if !self.unwritten.is_empty() {
            let written = slot.as_ref().and_then(|mut stdin| stdin.write(&self.unwritten).ok());
            self.unwritten.drain(..written.unwrap_or(0));
        }
        if self.unwritten.is_empty() && self.ends_input {
            *slot = None;
        }
    }
}

fn is_open(read: io::Result<usize>) -> bool {
    read.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |count| count > 0)
}
