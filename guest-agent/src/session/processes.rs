//! A session's processes: starting them, waiting on all at once, and their endings.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::{AsRawFd, RawFd};

use libc::{POLLIN, POLLOUT, SIGKILL};
use oncevm_protocol::session::{Dialogue, Reply, Spawn, Tag};
use oncevm_protocol::{Ending, Exit, MAX_CHUNK, Settings, paths};

use super::answer;
use super::backlog::Backlog;
use super::dialogue::{Fifos, Note};
use super::open_files::being_written;
use super::output::Output;
use super::tracked::{Handover, Tracked};
use crate::link::Link;
use crate::process::{self, Process, out_of_memory_kills};
use crate::{freezer, sys};

const END_OF_TRANSMISSION: u8 = 4;
const NO_SUCH_PROCESS: &str = "there is no such process";
/// Of all that ended processes wrote and the host has read, so much can be read again.
const MAX_REREADABLE: usize = 8 << 20;

pub(crate) struct Processes<'a> {
    settings: &'a Settings,
    /// It waits for its first job, or for another cell.
    warm_runner: Option<Process>,
    /// It has announced its ending, and may not be gone yet.
    ending_runner: Option<i32>,
    backlog: Backlog,
    fifos: Option<Fifos>,
    child_signals: File,
    kernel_log: File,
    known: BTreeMap<u32, Tracked>,
    /// Outputs of processes that have ended. What they left running must not die of writing there.
    leftovers: Vec<File>,
    kills: u64,
    buffer: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Event {
    Child,
    KernelLog,
    Leftover(RawFd),
    Output(u32, usize),
    Input(u32),
    Announcement(u32),
    Note(u32),
    WaitingRunner(usize),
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
            ending_runner: None,
            backlog: Backlog::default(),
            fifos: None,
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
        if spawn.dialogue.is_some() {
            match &self.fifos {
                Some(fifos) => fifos.clear(&mut self.buffer),
                None => self.fifos = Some(Fifos::create()?),
            }
        }
        let mut tracked = Tracked {
            room: spawn.output_bytes.map(|bytes| [bytes; 2]),
            ends_input: !spawn.has_stdin,
            is_alone: spawn.is_alone,
            may_announce: spawn.program.is_none(),
            kills_before: self.kills,
            dialogue: spawn.dialogue,
            ..Tracked::default()
        };
        let is_cell = spawn.dialogue == Some(Dialogue::Cell);
        if is_cell {
            std::mem::take(&mut self.backlog).move_to(&mut tracked);
        }
        match (&spawn.program, self.warm_runner.take_if(|_| spawn.is_alone || is_cell)) {
            (None, None) => return Err(io::Error::other("no runner is warm")),
            (None, runner) => tracked.process = runner,
            (Some(_), Some(runner)) if !spawn.is_alone => tracked.process = Some(runner),
            (Some(program), runner) => {
                runner.inspect(|runner| sys::signal(runner.pid, SIGKILL));
                let is_runner = spawn.description.is_some();
                match Process::start(program, is_runner, spawn.terminal, self.settings) {
                    Ok(process) => tracked.process = Some(process),
                    Err(error) => {
                        let (message, exit) = process::refusal(program, &error);
                        tracked.outputs[usize::from(spawn.terminal.is_none())]
                            .push(message.as_bytes());
                        tracked.exit = Some(exit);
                    }
                }
            }
        }
        let mut has_had_a_cell = false;
        if let Some(process) = tracked.process.as_mut().filter(|_| is_cell) {
            has_had_a_cell = process.job.is_none();
            let had_input = std::mem::replace(&mut process.has_cell_input, spawn.has_stdin);
            if has_had_a_cell && (had_input || spawn.has_stdin) {
                // Without /proc the cell has no input, and its variables are still there.
                let _ = process.renew_input(&mut self.buffer);
            }
        }
        tracked.write_input();
        match (&mut tracked.process, spawn.description, &self.fifos) {
            (_, _, Some(fifos)) if has_had_a_cell => fifos.cue_next_cell(),
            (Some(process), Some(line), _) => process.tell_runner(line),
            _ => {}
        }
        self.known.insert(number, tracked);
        self.free_old_output();
        Ok(())
    }

    fn free_old_output(&mut self) {
        let ended = self.known.values_mut().rev().filter(|it| it.exit.is_some());
        let mut total = 0;
        for output in ended.flat_map(|it| &mut it.outputs) {
            total += output.acknowledged_len();
            if total > MAX_REREADABLE {
                output.free_acknowledged();
            }
        }
    }

    pub(super) fn read_output(
        &mut self,
        number: u32,
        tag: Tag,
        offsets: [u64; 2],
    ) -> io::Result<()> {
        let tracked = self.find(number)?;
        if tracked.outputs.iter().zip(offsets).any(|(output, offset)| offset > output.end()) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is past the output's end"));
        }
        for (output, offset) in tracked.outputs.iter_mut().zip(offsets) {
            output.acknowledge(offset);
        }
        tracked.reads.push((tag, offsets));
        Ok(())
    }

    pub(super) fn stop_waiting(
        &mut self,
        number: u32,
        tag: Tag,
        link: &mut Link,
    ) -> io::Result<()> {
        let tracked = self.find(number)?;
        let Some(index) = tracked.reads.iter().position(|it| it.0 == tag) else { return Ok(()) };
        let (_, offsets) = tracked.reads.remove(index);
        tracked.answer_read(tag, offsets, link)
    }

    pub(super) fn poll(&mut self, number: u32, tag: Tag) -> io::Result<()> {
        let tracked = self.find(number)?;
        tracked.poll = Some(tag);
        if tracked.display.take_if(|it| *it == Handover::HostIsTold).is_some() {
            self.fifos.iter().for_each(Fifos::cue_seen);
        }
        Ok(())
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
        let Tracked { process, poll, reads, inputs, .. } =
            self.known.remove(&number).unwrap_or_default();
        self.leftovers.extend(process.into_iter().flat_map(|process| process.outputs));
        let gone = || Reply::Failed(libc::ENOENT, NO_SUCH_PROCESS);
        let reads = reads.into_iter().map(|(tag, _)| tag);
        poll.into_iter().chain(reads).chain(inputs).try_for_each(|tag| answer(link, tag, gone()))
    }

    /// Stops every process, and returns the files that they were writing.
    pub(super) fn stop_writers(&self) -> io::Result<Vec<u8>> {
        if !sys::has_children() {
            return Ok(Vec::new());
        }
        sys::signal(-1, libc::SIGSTOP);
        // These have run their code to its end, and may only have left a file open.
        let finished = [self.ending_runner, self.warm_runner.as_ref().map(|it| it.pid)];
        let all = freezer::processes()?.into_iter();
        Ok(being_written(all.filter(|pid| !finished.contains(&Some(*pid)))))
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
            // A terminal's output is never dropped.
            let room = tracked.room.filter(|_| tracked.terminal().is_some());
            (tracked.poll, tracked.inputs, tracked.room) = (None, Vec::new(), room);
            tracked.reads.clear();
        }
    }

    pub(super) fn answer_waiting(&mut self, link: &mut Link) -> io::Result<()> {
        for tracked in self.known.values_mut() {
            if tracked.unwritten.is_empty() {
                tracked.inputs.drain(..).try_for_each(|tag| answer(link, tag, Reply::Done))?;
            }
            for (tag, offsets) in std::mem::take(&mut tracked.reads) {
                match tracked.has_news_at(offsets) {
                    true => tracked.answer_read(tag, offsets, link)?,
                    false => tracked.reads.push((tag, offsets)),
                }
            }
            let has_news =
                tracked.exit.is_some() || tracked.outputs.iter().any(|it| !it.is_empty());
            if let Some(tag) = tracked.poll.take_if(|_| !has_news && tracked.display.is_some()) {
                tracked.display = Some(Handover::HostIsTold);
                answer(link, tag, Reply::Display)?;
            } else if let Some(tag) = tracked.poll.take_if(|_| has_news) {
                let [stdout, stderr] = &tracked.outputs.each_mut().map(Output::take);
                let exit = tracked.exit.filter(|_| tracked.outputs.iter().all(Output::is_empty));
                answer(link, tag, Reply::Progress { stdout, stderr, dropped: [0; 2], exit })?;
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
                Event::Note(number) => self.take_note(number),
                Event::WaitingRunner(index) => {
                    if let Some(runner) = &self.warm_runner {
                        self.backlog.read(index, &runner.outputs[index], &mut self.buffer);
                    }
                }
                Event::Announcement(number) => {
                    let Some(process) = &mut self.find(number)?.process else { continue };
                    match process.announced_ending() {
                        Some(exit) => {
                            self.ending_runner = Some(process.pid);
                            self.finish(number, exit);
                        }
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
        let outputs = self.warm_runner.iter().flat_map(|it| it.outputs.iter().enumerate());
        all.extend(outputs.map(|(index, it)| (Event::WaitingRunner(index), it.as_raw_fd())));
        for (&number, tracked) in &self.known {
            let Some(process) = &tracked.process else { continue };
            for (index, output) in process.outputs.iter().enumerate() {
                if tracked.has_room(index) {
                    all.push((Event::Output(number, index), output.as_raw_fd()));
                }
            }
            let stdin = process.stdin.as_ref().filter(|_| !tracked.unwritten.is_empty());
            all.extend(stdin.map(|file| (Event::Input(number), file.as_raw_fd())));
            let ready = process.ready.iter().filter(|_| tracked.may_announce);
            all.extend(ready.map(|it| (Event::Announcement(number), it.as_raw_fd())));
            let fifos = self.fifos.iter().filter(|_| tracked.dialogue.is_some());
            all.extend(fifos.map(|it| (Event::Note(number), it.notes_fd())));
        }
        all
    }

    fn take_note(&mut self, number: u32) {
        let note = self.fifos.as_ref().and_then(|fifos| fifos.take_note(&mut self.buffer));
        let Some(tracked) = self.known.get_mut(&number) else { return };
        let Some(process) = &tracked.process else { return };
        match note {
            Some(Note::Display) => {
                tracked.drain_outputs(&mut self.buffer);
                tracked.display = Some(Handover::BehindOutput);
            }
            Some(Note::Ended(code, peak_kib)) if tracked.dialogue == Some(Dialogue::Cell) => {
                let peak_memory_bytes =
                    peak_kib.unwrap_or_else(|| process.peak_kib()).saturating_mul(1024);
                let exit = Exit { ending: Ending::Code(code), peak_memory_bytes };
                let runner = tracked.end(exit, &mut self.buffer);
                self.warm_runner = runner.map(Process::between_cells);
            }
            _ => {}
        }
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
            if let Some(runner) = self.warm_runner.take_if(|it| it.pid == child.pid) {
                for (index, output) in runner.outputs.iter().enumerate() {
                    self.backlog.read(index, output, &mut self.buffer);
                }
                self.leftovers.extend(runner.outputs);
            }
            let is_it = |it: &Tracked| it.process.as_ref().is_some_and(|it| it.pid == child.pid);
            let Some((&number, tracked)) = self.known.iter().find(|(_, it)| is_it(it)) else {
                continue;
            };
            let exit = child.exit(|| Ok(tracked.kills_before < self.kills))?;
            self.finish(number, exit);
        }
        Ok(())
    }

    fn finish(&mut self, number: u32, exit: Exit) {
        let process = self.known.get_mut(&number).and_then(|it| it.end(exit, &mut self.buffer));
        self.leftovers.extend(process.into_iter().flat_map(|it| it.outputs));
    }

    fn find(&mut self, number: u32) -> io::Result<&mut Tracked> {
        let missing = || io::Error::new(ErrorKind::NotFound, NO_SUCH_PROCESS);
        self.known.get_mut(&number).ok_or_else(missing)
    }
}

fn is_open(read: io::Result<usize>) -> bool {
    read.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |count| count > 0)
}
