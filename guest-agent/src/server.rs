//! The agent's loop: messages from the host in, a program's output and exit out.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLLET, EPOLLIN, EPOLLOUT};
use oncevm_protocol::{
    Decoder, Ending, Exit, JobFile, MAX_CHUNK, MAX_ERROR_BYTES, MAX_FRAME_TO_GUEST, Program,
    Settings, Start, Stream, ToGuest, ToHost,
};

use crate::baseline::Baseline;
use crate::job_files::{self, JobFiles};
use crate::link::Link;
use crate::process::{self, Process};
use crate::session::{Processes, Session};
use crate::sys::{self, Attempt, Epoll};
use crate::{freezer, system, warmth};

const HOST: u64 = 1;
const CHILD: u64 = 1 << 1;
const KERNEL_LOG: u64 = 1 << 2;
const STDIN: u64 = 1 << 3;
const OUTPUTS: [(u64, Stream); 2] = [(1 << 4, Stream::Stdout), (1 << 5, Stream::Stderr)];
const ENDING: u64 = 1 << 6;

const CHUNKS_IN_A_PIPE: usize = process::LARGEST_PIPE / MAX_CHUNK;

pub(crate) struct Server<'a> {
    link: &'a mut Link,
    events: Epoll,
    child_signals: File,
    kernel_log: File,
    random: File,
    files: JobFiles,
    settings: &'a Settings,
    baseline: Baseline,
    buffer: Vec<u8>,
    process: Option<Process>,
    /// Input that the program's pipe had no room for. The host is not read while there is any.
    unwritten: Vec<u8>,
    output_left: [u64; 2],
    collect: Option<(JobFile, u64)>,
    /// Whether the processes wait for a clone's seed.
    is_frozen: bool,
}

impl<'a> Server<'a> {
    pub(crate) fn prepare(link: &'a mut Link, settings: &'a Settings) -> io::Result<Self> {
        let mut server = Self {
            link,
            events: Epoll::new()?,
            child_signals: sys::child_signals()?,
            kernel_log: File::open("/dev/kmsg").to("open the kernel's log")?,
            random: File::open("/dev/urandom").to("open /dev/urandom")?,
            files: JobFiles::create(settings.main_file.as_deref(), settings.user)?,
            settings,
            baseline: Baseline::default(),
            buffer: vec![0; MAX_CHUNK],
            process: None,
            unwritten: Vec::new(),
            output_left: [u64::MAX; 2],
            collect: None,
            is_frozen: false,
        };
        sys::run_in_batches()?;
        settings.cached.iter().try_for_each(|path| warmth::cache(path.as_ref()))?;
        server.events.control(EPOLL_CTL_ADD, &server.link.socket, EPOLLIN | EPOLLET, HOST)?;
        server.events.control(EPOLL_CTL_ADD, &server.child_signals, EPOLLIN, CHILD)?;
        if let Some(program) = &settings.start {
            process::run_to_its_end(program, settings).to("run machine.start")?;
        }
        if let Some(runner) = &settings.runner {
            server.warm_up(runner).to("warm the runner up")?;
        }
        server.settle()?;
        // The first signal that is ever queued makes the kernel set up memory for more.
        sys::raise_child_signal();
        server.reap()?;
        server.events.control(EPOLL_CTL_ADD, &server.kernel_log, EPOLLIN, KERNEL_LOG)?;
        Ok(server)
    }

    /// The last work before a snapshot.
    fn settle(&mut self) -> io::Result<()> {
        self.files.hold_place()?;
        self.baseline.rebase()?;
        // A runner sleeps until its job comes, but what `machine.start` left may wake at any time.
        if self.settings.start.is_some() {
            freezer::freeze()?;
            self.is_frozen = true;
        }
        warmth::hurry_kernel_workers()?;
        self.kernel_log.seek(SeekFrom::End(0)).map(drop)
    }

    fn thaw(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_frozen) { freezer::thaw() } else { Ok(()) }
    }

    fn warm_up(&mut self, runner: &Program) -> io::Result<()> {
        let process = self.spawn(runner, true).to(format_args!("start {:?}", runner.arguments))?;
        let ready =
            process.ready.take().filter(|mut pipe: &File| pipe.read_exact(&mut [0]).is_ok());
        let pid = process.pid;
        // Output from before the job would show up in every run, so the host refuses it.
        self.drain_outputs()?;
        let mut ready = ready.ok_or_else(|| io::Error::other("it exited"))?;
        let has_imports = runner.environment.iter().any(|(name, _)| name == "ONCEVM_IMPORT");
        warmth::prepare(pid, has_imports)?;
        sys::set_flags(&ready, libc::O_NONBLOCK | libc::O_NOATIME)?;
        // A runner that has kept its end open may announce its ending there.
        if ready.read_to_end(&mut Vec::new()).is_err_and(|it| it.kind() == ErrorKind::WouldBlock) {
            self.events.control(EPOLL_CTL_ADD, &ready, EPOLLIN | EPOLLET, ENDING)?;
            if let Some(process) = &mut self.process {
                process.ready = Some(ready);
            }
        }
        Ok(())
    }

    pub(crate) fn run(mut self) -> io::Result<()> {
        let mut decoder = Decoder::new(MAX_FRAME_TO_GUEST);
        decoder.reserve(2 * MAX_CHUNK);
        if self.process.is_none() {
            sys::populate_own_memory()?;
        }
        self.link.queue(&ToHost::Ready)?;
        loop {
            self.link.flush()?;
            let ready = self.events.wait()?;
            if ready & HOST != 0 {
                self.receive(&mut decoder)?;
            }
            if ready & STDIN != 0 {
                self.write_held_input()?;
            }
            if ready & KERNEL_LOG != 0 && self.ran_out_of_memory()? {
                self.finish(Exit { ending: Ending::OutOfMemory, peak_memory_bytes: 0 })?;
            }
            if ready & ENDING != 0 {
                let announced = self.process.as_mut().and_then(Process::announced_ending);
                announced.map_or(Ok(()), |exit| self.finish(exit))?;
            }
            if ready & CHILD != 0 {
                self.reap()?;
            }
            for (index, (mark, _)) in OUTPUTS.iter().enumerate() {
                if ready & mark != 0 {
                    self.forward_output(index)?;
                }
            }
            while self.unwritten.is_empty() {
                let Some(message) = decoder.message().map_err(io::Error::other)? else { break };
                if let ToGuest::OpenSession { now, keeps_runner, keeps_source } = message {
                    sys::set_time(now).to("set the time")?;
                    return self.into_session(keeps_runner, keeps_source)?.run(decoder);
                }
                self.handle(message)?;
            }
        }
    }

    fn into_session(mut self, keeps_runner: bool, keeps_source: bool) -> io::Result<Session<'a>> {
        self.files.finish()?;
        if !keeps_runner {
            self.process.take().inspect(|runner| sys::signal(runner.pid, libc::SIGKILL));
        }
        if !keeps_source {
            self.files.main_path().inspect(|path| self.baseline.forget(path));
            self.files.remove_main()?;
            sys::end_reading();
        }
        let Self { link, settings, child_signals, kernel_log, random, baseline, process, .. } =
            self;
        link.settle()?;
        let processes = Processes::new(settings, process, child_signals, kernel_log);
        Ok(Session::new(link, settings, random, baseline, processes))
    }

    fn receive(&mut self, decoder: &mut Decoder) -> io::Result<()> {
        match decoder.fill(&mut *self.link) {
            Ok(0) => Err(io::Error::other("the host hung up")),
            Ok(_) if !self.link.is_caught_up() => self.listen_to_host(),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// It also reports what has arrived already.
    fn listen_to_host(&self) -> io::Result<()> {
        self.events.control(EPOLL_CTL_MOD, &self.link.socket, EPOLLIN | EPOLLET, HOST)
    }

    fn handle(&mut self, message: ToGuest) -> io::Result<()> {
        match message {
            ToGuest::Seed(entropy) => {
                sys::reseed(&self.random, entropy).to("reseed the kernel's generator")?;
                self.thaw()
            }
            ToGuest::Prepare { rehearse } => self.prepare_to_wait(rehearse),
            ToGuest::Append(file, bytes) => self.files.append(file, bytes),
            ToGuest::NoSource => self.files.remove_main(),
            ToGuest::Start(start) => self.start(start),
            ToGuest::Stdin(bytes) => self.write_input(bytes),
            ToGuest::StdinEnd => {
                self.close_input();
                Ok(())
            }
            ToGuest::WarmUp(runner) => {
                self.thaw()?;
                self.files.finish()?;
                self.warm_up(&runner).to("warm the runner up")?;
                self.settle()?;
                self.link.queue(&ToHost::Ready)
            }
            ToGuest::OpenSession { .. } | ToGuest::Request(..) => {
                Err(io::Error::other("no session is open"))
            }
        }
    }

    fn prepare_to_wait(&mut self, rehearse: bool) -> io::Result<()> {
        // The kernel stirs the time into its entropy pool, which after a reseed is due to be hashed.
        system::reset_time()?;
        if rehearse && let Some(runner) = &mut self.process {
            runner.tell_runner("\n");
        }
        self.link.queue(&ToHost::Ready)
    }

    fn start(&mut self, start: Start) -> io::Result<()> {
        sys::set_time(start.now).to("set the time")?;
        self.output_left = [start.output_bytes; 2];
        self.collect = start.collect;
        self.files.finish()?;
        if let Some(program) = &start.program {
            if let Some(runner) = self.process.take() {
                sys::signal(runner.pid, libc::SIGKILL);
                sys::reap(runner.pid);
            }
            if let Err(error) = self.spawn(program, start.description.is_some()) {
                let (message, exit) = process::refusal(program, &error);
                self.link.queue(&ToHost::Output(Stream::Stderr, message.as_bytes()))?;
                return self.link.queue(&ToHost::Exit(exit));
            }
        }
        if !start.has_stdin {
            self.close_input();
        }
        let process = self.process.as_mut().ok_or_else(|| io::Error::other("no runner is warm"))?;
        start.description.inspect(|line| process.tell_runner(line));
        Ok(())
    }

    fn spawn(&mut self, program: &Program, is_runner: bool) -> io::Result<&mut Process> {
        let process = Process::start(program, is_runner, None, self.settings)?;
        for (pipe, (mark, _)) in process.outputs.iter().zip(OUTPUTS) {
            self.events.control(EPOLL_CTL_ADD, pipe, EPOLLIN, mark)?;
        }
        Ok(self.process.insert(process))
    }

    fn close_input(&mut self) {
        if let Some(process) = &mut self.process {
            process.stdin = None;
        }
    }

    fn write_input(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(Process { stdin: Some(stdin), .. }) = &mut self.process else { return Ok(()) };
        let written = stdin.write(bytes).unwrap_or(0);
        if written < bytes.len() {
            self.unwritten.extend_from_slice(&bytes[written..]);
            self.events.control(EPOLL_CTL_MOD, &self.link.socket, 0, HOST)?;
            // It stays registered from the first time on.
            let _ = self.events.control(EPOLL_CTL_ADD, stdin, EPOLLOUT | EPOLLET, STDIN);
        }
        Ok(())
    }

    fn write_held_input(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let written = match &mut self.process {
            Some(Process { stdin: Some(stdin), .. }) => stdin.write(&self.unwritten).unwrap_or(0),
            _ => self.unwritten.len(),
        };
        self.unwritten.drain(..written);
        if self.unwritten.is_empty() {
            self.listen_to_host()?;
        }
        Ok(())
    }

    /// Returns whether the pipe may hold more.
    fn forward_output(&mut self, index: usize) -> io::Result<bool> {
        let Some(process) = &mut self.process else { return Ok(false) };
        let count = process.outputs[index].read(&mut self.buffer).unwrap_or(0);
        let kept = self.output_left[index].min(count as u64);
        self.output_left[index] -= kept;
        if kept > 0 {
            self.link.queue(&ToHost::Output(OUTPUTS[index].1, &self.buffer[..kept as usize]))?;
        }
        Ok(count == self.buffer.len())
    }

    fn drain_outputs(&mut self) -> io::Result<()> {
        for index in 0..OUTPUTS.len() {
            for _ in 0..CHUNKS_IN_A_PIPE {
                if !self.forward_output(index)? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Any kill is logged, so the counters need reading only after the log has grown.
    fn ran_out_of_memory(&mut self) -> io::Result<bool> {
        self.kernel_log.seek(SeekFrom::End(0))?;
        Ok(process::out_of_memory_kills()? > 0 && self.process.is_some())
    }

    /// Orphans are our children too, and count against the process limit until they are reaped.
    fn reap(&mut self) -> io::Result<()> {
        let mut signal_taken = false;
        loop {
            match sys::ended_child() {
                Some(child) if self.process.as_ref().is_some_and(|own| own.pid == child.pid) => {
                    let exit = child.exit(|| self.ran_out_of_memory())?;
                    self.finish(exit)?;
                    sys::reap(child.pid);
                }
                Some(orphan) => sys::reap(orphan.pid),
                None if signal_taken => return Ok(()),
                // Taken late, which spares the usual run a call. Then look once more.
                None => {
                    let _ = self.child_signals.read(&mut self.buffer);
                    signal_taken = true;
                }
            }
        }
    }

    fn finish(&mut self, exit: Exit) -> io::Result<()> {
        self.drain_outputs()?;
        let wanted = match exit.ending {
            Ending::Code(0) => self.collect,
            Ending::OutOfMemory => None,
            _ => Some((JobFile::Error, MAX_ERROR_BYTES)),
        };
        if let Some((file, limit)) = wanted {
            job_files::send(self.link, file, limit, &mut self.buffer)?;
        }
        self.link.queue(&ToHost::Exit(exit))?;
        self.link.flush()?;
        // The kernel's own thread sends the frame. Let it, before we close pipes.
        std::thread::yield_now();
        self.process = None;
        self.write_held_input()
    }
}
