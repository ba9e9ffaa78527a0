//! The agent's main loop, which hands each of the host's requests to the part that serves it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::time::Duration;

use oncevm_protocol::{
    Batch, Decoder, MAX_CHUNK, MAX_FRAME_TO_GUEST, Program, READY, Reply, Request, Run, Settings,
    Tag, ToGuest,
};

use crate::error::Context;
use crate::files::{Baseline, Files, Saver, access};
use crate::freezer::Freezer;
use crate::link::{Link, Stream};
use crate::sockets::{MIN_SPLICED, Sockets};
use crate::supervisor::{Supervisor, Users};
use crate::{clock, events, freezer, sys, warm_up};

const RESET: [ErrorKind; 2] = [ErrorKind::ConnectionReset, ErrorKind::NotConnected];

pub(crate) struct Agent<'a> {
    link: &'a mut Link,
    settings: &'a Settings,
    random: File,
    freezer: Freezer,
    files: Files,
    supervisor: Supervisor,
    sockets: Sockets,
    frozen: Option<Frozen>,
    saver: Option<Saver>,
    /// Scratch space for every read.
    buffer: Vec<u8>,
}

/// What the user's processes wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Frozen {
    UntilSeed,
    /// Meanwhile the agent sends nothing but saved files.
    UntilThaw,
}

/// Whether a request has been served, or will get its reply from the part that took it.
enum Handled {
    Done,
    Pending,
}

impl<'a> Agent<'a> {
    /// Prepares the snapshot, and then serves requests. It returns only if it fails.
    pub(crate) fn start(
        link: &'a mut Link,
        settings: &'a Settings,
        saved: Option<Baseline>,
    ) -> io::Result<()> {
        let mut decoder = Decoder::new(MAX_FRAME_TO_GUEST);
        // Less than the longest `Send`, so that a stream of those is noticed in time to splice it.
        decoder.reserve(3 * MAX_CHUNK);
        sys::run_in_batches()?;
        let freezer = Freezer::new().context("set up the freezer")?;
        let random = File::open("/dev/urandom").context("open /dev/urandom")?;
        for path in &settings.cached {
            warm_up::cache(path.as_ref())?;
        }
        let users = Users::new(settings.user)?;
        let mut agent = Self {
            link,
            settings,
            random,
            freezer,
            files: Files::new(settings, saved)?,
            supervisor: Supervisor::new(users)?,
            sockets: Sockets::new()?,
            frozen: None,
            saver: None,
            buffer: vec![0; MAX_CHUNK],
        };
        if let Some(program) = &settings.start {
            let started = agent.supervisor.run_to_end(program).context("run machine.start");
            // Saved files may have broken it, and must be reachable all the same.
            if !settings.has_saved_files {
                started?;
            }
        }
        agent.prepare_snapshot(READY, settings.runner.as_ref())?;
        agent.run(decoder)
    }

    fn prepare_snapshot(&mut self, tag: Tag, runner: Option<&Program>) -> io::Result<()> {
        access::as_root()?;
        if let Some(runner) = runner {
            let started = self.supervisor.start_runner(runner, tag, self.link, &mut self.buffer);
            started.context("warm the runner up")?;
        } else {
            warm_up::populate_own_memory()?;
        }
        self.freeze_until_seed()?;
        if !self.settings.has_saved_files {
            self.files.prepare_snapshot(self.settings)?;
        }
        warm_up::prioritize_kernel_workers()?;
        access::as_user()?;
        self.link.reply(tag, Reply::Done);
        Ok(())
    }

    fn prepare_batch(&mut self, batch: &Batch) -> io::Result<()> {
        access::as_user()?;
        self.files.preopened.prepare_batch()?;
        self.supervisor.prepare_batch(batch)?;
        self.freeze_until_seed()?;
        access::as_user()
    }

    /// A runner sleeps until its job comes, but what `machine.start` left may wake at any time.
    fn freeze_until_seed(&mut self) -> io::Result<()> {
        if self.settings.start.is_some() {
            self.freezer.freeze()?;
            self.frozen = Some(Frozen::UntilSeed);
        }
        Ok(())
    }

    fn run(mut self, mut decoder: Decoder) -> io::Result<()> {
        loop {
            self.receive(&mut decoder)?;
            if self.frozen != Some(Frozen::UntilThaw) {
                self.supervisor.advance(self.link, &mut self.buffer)?;
                if self.files.awaits_kill(|id| self.supervisor.task(id).is_ok()) {
                    // The program's exit goes first, since its time limits run until the host has that.
                    self.link.flush();
                    let unfinished = self.supervisor.kill_all(self.link, &mut self.buffer)?;
                    self.files.start_final_diff(unfinished);
                    events::run_again();
                }
                self.files.advance(self.link, &mut self.buffer);
                self.sockets.advance(self.link, &mut self.buffer);
            }
            self.saver.take_if(|saver| saver.advance(self.link, &mut self.buffer));
            self.link.flush();
            self.supervisor.clean_up();
            events::wait()?;
        }
    }

    fn receive(&mut self, decoder: &mut Decoder) -> io::Result<()> {
        if self.sockets.is_splicing() {
            return self.sockets.continue_splicing(self.link);
        }
        if self.link.is_readable() {
            match decoder.fill(&mut *self.link) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) if !RESET.contains(&error.kind()) => return Err(error),
                // Other VMMs, which the benchmarks compare with, reset connections at a restore.
                _ => self.link.reconnect().context("the host hung up")?,
            }
        }
        while let Some(message) = decoder.message().map_err(io::Error::other)? {
            self.serve(message)?;
        }
        if self.link.is_bulk()
            && let Some(start) = decoder.start_of_send(MIN_SPLICED)
        {
            self.sockets.start_splicing(&start, self.link)?;
        }
        Ok(())
    }

    fn serve(&mut self, (tag, request): ToGuest) -> io::Result<()> {
        // No program may run after one of these has failed.
        let is_essential = matches!(
            request,
            Request::Seed(_)
                | Request::SetTime(_)
                | Request::OpenSandbox { .. }
                | Request::Thaw { .. }
                | Request::Listen { .. }
        );
        match self.handle(tag, request) {
            Ok(Handled::Done) => self.link.reply(tag, Reply::Done),
            Ok(Handled::Pending) => {}
            Err(error) if is_essential => return Err(error),
            Err(error) => self.link.fail(tag, &error),
        }
        Ok(())
    }

    fn handle(&mut self, tag: Tag, request: Request) -> io::Result<Handled> {
        let Self { link, files, supervisor, sockets, .. } = self;
        let stream = Stream::new(tag, request.window());
        let done = |outcome: io::Result<()>| outcome.map(|()| Handled::Done);
        let pending = |outcome: io::Result<()>| outcome.map(|()| Handled::Pending);
        let find = |user: Option<&str>| user.map(access::find).transpose();
        match request {
            Request::Seed(seed) => done(self.seed(&seed)),
            Request::SetTime(nanoseconds) => done(clock::set(Duration::from_nanos(nanoseconds))),
            Request::Prepare { warms_up } => {
                if warms_up {
                    supervisor.warm_up_runner();
                }
                Ok(Handled::Done)
            }
            Request::StartRunner(runner) => {
                clock::set(clock::BOOT)?;
                files.preopened.empty_source()?;
                pending(self.prepare_snapshot(tag, Some(&runner)))
            }
            Request::OpenSandbox { keeps_runner } => {
                if !keeps_runner {
                    supervisor.kill_idle_runner();
                }
                warm_up::release_address_space();
                done(files.preopened.discard())
            }
            Request::SetUser(user) => {
                files.forget_new_files();
                done(supervisor.users.set(user))
            }
            Request::Sync => Ok(Handled::Done),
            Request::Credit(id, credit) => {
                let found = supervisor.stream(id).or(files.stream(id)).or(sockets.stream(id));
                let saving = self.saver.as_mut().map(|it| &mut it.stream).filter(|it| it.tag == id);
                if let Some(stream) = found.or(saving) {
                    stream.add_credit(credit);
                }
                Ok(Handled::Done)
            }
            Request::Close(id) => {
                supervisor.close(id, link);
                files.close(id, link);
                sockets.close(id, link);
                Ok(Handled::Done)
            }

            Request::Stage => done(files.restart_series(true)),
            Request::StageAs(user) => done(files.stage_as(user)),
            Request::Abort => done(files.restart_series(false)),
            Request::Put(entry) => done(files.put(&entry)),
            Request::PutData(bytes) => {
                files.append(bytes);
                Ok(Handled::Done)
            }
            Request::Check => done(files.writer.check()),
            Request::Commit => done(files.commit()),
            Request::Remove(path) => done(files.remove(path, None)),
            Request::RemoveAs(user, path) => done(files.remove(path, Some(access::find(user)?))),
            Request::Rebase => done(files.rebase()),
            Request::Read(source) => pending(files.read(stream, &source, None)),
            Request::ReadAs(user, source) => {
                pending(files.read(stream, &source, Some(access::find(user)?)))
            }
            Request::Ask(user, query) => pending(files.ask(stream, &query, find(user)?)),
            Request::Edit(user, path, edit) => done(files.edit((path, &edit), find(user)?)),
            Request::Watch(user, path, is_recursive) => {
                done(files.watch(tag, (path, is_recursive), find(user)?))
            }
            Request::Unwatch(id) => done(files.unwatch(id, link)),
            Request::StopWaiting(id) => {
                files.stop_waiting(id, link);
                Ok(Handled::Done)
            }

            Request::Run(run) => pending(self.run_program(stream, &run)),
            Request::Spawn(program, options) => {
                files.forget_new_files();
                let pid = supervisor.spawn(tag, &program, options, link)?;
                link.reply(tag, Reply::Spawned(pid));
                Ok(Handled::Pending)
            }
            Request::HoldOutput(id, holds) => {
                done(supervisor.background(id).map(|it| it.holds_output = holds))
            }
            Request::OpenContext(context, program) => {
                let account = supervisor.users.of_program(&program)?;
                done(supervisor.open_context(context, &account))
            }
            Request::ResetContext { context, removes } => {
                done(supervisor.reset_context(context, removes))
            }
            Request::ReadOutput { process, offsets, waits } => {
                let output = supervisor.background(process)?;
                output.read(tag, offsets)?;
                if !waits {
                    output.stop_waiting(tag, link);
                }
                Ok(Handled::Pending)
            }
            Request::Input(id, bytes) => {
                pending(supervisor.task(id).map(|it| it.write(tag, bytes)))
            }
            Request::EndInput(id) => done(supervisor.task(id).map(|it| it.end_input())),
            Request::Signal(id, signal) => {
                done(supervisor.running_task(id).map(|it| it.signal(signal)))
            }
            Request::Resize(id, size) => done(supervisor.task(id)?.resize(size)),

            Request::PrepareBatch(batch) => done(self.prepare_batch(&batch)),
            Request::CheckMemory { process, limit, written } => {
                done(supervisor.check_memory(process, [limit, written], link, &mut self.buffer))
            }

            Request::Freeze => done(self.freeze()),
            Request::SaveFiles => {
                self.freeze()?;
                self.saver = Some(self.files.save(stream, self.settings)?);
                Ok(Handled::Pending)
            }
            Request::Thaw { is_copy } => done(self.thaw(is_copy)),

            Request::Listen { port, egress } => {
                done(sockets.listen(port, egress).context("listen for grants"))
            }
            Request::StopListening => {
                sockets.stop_listening();
                Ok(Handled::Done)
            }
            Request::Admit(id) => done(sockets.admit(id, link)),
            Request::Reset(id) => {
                sockets.reset(id, link);
                Ok(Handled::Done)
            }
            Request::Accept => {
                sockets.accept(stream);
                Ok(Handled::Pending)
            }
            Request::Connect(port) => pending(sockets.connect(stream, port, link)),
            Request::Send(id, bytes) => pending(sockets.send(id, tag, bytes)),
            Request::EndSending(id) => done(sockets.end_sending(id)),
        }
    }

    fn seed(&mut self, seed: &[[u8; 32]; 2]) -> io::Result<()> {
        sys::reseed(&self.random, seed).context("reseed the kernel's generator")?;
        if self.frozen == Some(Frozen::UntilSeed) { self.thaw(false) } else { Ok(()) }
    }

    fn freeze(&mut self) -> io::Result<()> {
        access::as_root()?;
        self.freezer.freeze()?;
        self.frozen = Some(Frozen::UntilThaw);
        Ok(())
    }

    fn thaw(&mut self, is_copy: bool) -> io::Result<()> {
        // The host could not store the files.
        if let Some(saver) = self.saver.take() {
            self.link.reply(saver.stream.tag, Reply::Incomplete);
        }
        if is_copy {
            self.files.drop_requests()?;
            self.supervisor.drop_requests();
            self.sockets.drop_requests();
        }
        self.frozen = None;
        access::as_root()?;
        if is_copy {
            freezer::announce_copy()?;
        }
        self.freezer.thaw()
    }

    fn run_program(&mut self, stream: Stream, run: &Run) -> io::Result<()> {
        if run.cell.is_some() && run.description.is_none() && !self.supervisor.has_cell_runner(run)
        {
            return Err(ErrorKind::NotFound.into());
        } else if run.commits {
            self.files.commit()?;
        }
        if let Some(source) = run.cell.filter(|_| !self.supervisor.takes_inline_cell(run)) {
            self.files.write_inputs(run.context, source)?;
        }
        self.files.preopened.remove_unused_source()?;
        if run.program.is_some() {
            self.files.preopened.close_written();
        }
        let program = run.program.as_ref();
        let account = program.map(|it| self.supervisor.users.of_program(it)).transpose()?;
        if let Some(directory) = program.and_then(|it| it.directory.as_ref())
            && run.copies_source
        {
            self.files.copy_source(directory.as_ref())?;
        }
        if run.rebases {
            self.files.rebase()?;
        }
        self.files.forget_new_files();
        self.supervisor.run(stream, run, account, self.link, &mut self.buffer)
    }
}
