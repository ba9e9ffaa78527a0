//! One program under way in a session: its input in, its output and displays out, and stopping it.

use std::io::Read;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use oncevm_protocol::session::{Dialogue, Request, Source};
use oncevm_protocol::{Exit, MAX_CHUNK, paths};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::Signal;

use super::{Answer, Pending, Reader, Session};
use crate::Error;
use crate::guest::conversation::Inbox;
use crate::guest::venue::Step;
use crate::guest::watchdog::{Guest, Watchdog};

/// What a guest has for stopping a program, and for handing over what it left.
pub(crate) const GRACE: Duration = Duration::from_secs(60);
pub(super) const TOO_SLOW: &str = "the guest did not finish within a minute of its program";
/// A cell is interrupted so often, and so far apart, before its interpreter is killed. One
/// interrupt could come before the cell has begun.
const INTERRUPTS: (u32, Duration) = (4, Duration::from_secs(5));

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The VM is this job's alone.
    Job {
        wants_diff: bool,
    },
    Sandbox,
}

pub(super) struct Running<'a> {
    session: &'a Arc<Session>,
    number: u32,
    scope: Scope,
    dialogue: Option<Dialogue>,
    /// Set when it is told to stop. Dropping the sender ends any interrupts.
    stopping: OnceLock<Option<Sender<()>>>,
}

impl<'a> Running<'a> {
    pub(super) fn new(
        session: &'a Arc<Session>,
        number: u32,
        scope: Scope,
        dialogue: Option<Dialogue>,
    ) -> Self {
        Self { session, number, scope, dialogue, stopping: OnceLock::new() }
    }

    /// Whether its process holds the variables of a sandbox's cells.
    pub(super) fn is_shared_cell(&self) -> bool {
        (self.scope, self.dialogue) == (Scope::Sandbox, Some(Dialogue::Cell))
    }

    pub(super) fn kill_request(&self) -> Request<'static> {
        signal(self.number, Signal::KILL)
    }

    pub(super) fn relay(
        &self,
        mut poll: Pending,
        step: &Step,
        watchdog: &Watchdog,
        inbox: &mut Inbox,
    ) -> Result<Exit, Error> {
        let Self { session, number, .. } = *self;
        let (mut given, mut live, mut is_open) =
            (step.stdin.chunks(MAX_CHUNK), step.live_stdin, step.has_stdin());
        let (mut input, mut grace) = (None::<Pending>, GRACE);
        loop {
            if is_open && input.as_ref().is_none_or(Pending::is_ready) {
                let request = given.next().map(|chunk| Request::Input(number, chunk));
                input = request.map(|request| session.ask(request)).transpose()?;
                if input.is_none() && live.is_none() {
                    is_open = false;
                    session.tell(Request::EndInput(number))?;
                }
            }
            let source = input.as_ref().map(Pending::event).or(live);
            let interests = [poll.event()].into_iter().chain(source).map(|fd| (fd, PollFlags::IN));
            let ready = watchdog.wait(&interests.collect::<Vec<_>>());
            if let (Some(ready), None, Some(file)) = (&ready, &input, live)
                && !ready[1].is_empty()
            {
                let mut chunk = vec![0; MAX_CHUNK];
                match rustix::io::read(file, &mut chunk[..]) {
                    Ok(count @ 1..) => {
                        input = Some(session.ask(Request::Input(number, &chunk[..count]))?);
                    }
                    Err(Errno::INTR | Errno::AGAIN) => {}
                    _ => live = None,
                }
            }
            // Past a limit, only what the program had written is left to wait for.
            if ready.is_none() || poll.is_ready() {
                // Only the guest's time counts, and not the listener's.
                let (limit, asked) =
                    (ready.is_none().then(|| session.deadline(grace, TOO_SLOW)), Instant::now());
                let answer = poll.answer()?;
                grace = limit.map_or(grace, |_| grace.saturating_sub(asked.elapsed()));
                match answer {
                    Answer::Progress { outputs, exit, .. } => {
                        for (capture, bytes) in inbox.outputs.iter_mut().zip(outputs) {
                            capture.accept(&bytes, &mut inbox.listener);
                        }
                        if let Some(exit) = exit {
                            return Ok(exit);
                        }
                    }
                    Answer::Display if self.dialogue.is_some() => {
                        inbox.displays.is_truncated |= ready.is_none();
                        self.take_display(inbox)?;
                    }
                    _ => return Err(session.broken("a reply out of turn")),
                }
                poll = session.ask(Request::Poll(number))?;
            }
        }
    }

    fn take_display(&self, inbox: &mut Inbox) -> Result<(), Error> {
        if inbox.displays.is_truncated {
            return Ok(());
        }
        // With a diff, the program's limit does not end the session. A sandbox has its lifetime.
        let limit = (self.scope == Scope::Job { wants_diff: true })
            .then(|| self.session.deadline(GRACE, "the guest took over a minute for a display"));
        let mut file = Vec::new();
        // One that is missing or unreadable counts as malformed.
        if let Ok(reader) = Reader::open(self.session, Source::File(paths::DISPLAY.as_bytes())) {
            let mut reader = reader.take(inbox.displays.room.saturating_add(1));
            let _ = reader.read_to_end(&mut file).inspect_err(|_| file.clear());
        }
        drop(limit);
        inbox.displays.accept(&file, inbox.outputs[0].length);
        self.session.check()
    }

    /// From a thread of its own, since ours may be held up by a listener.
    fn interrupt(&self) -> Option<Sender<()>> {
        let (session, number, (sender, ended)) =
            (self.session.clone(), self.number, mpsc::channel());
        let insist = move || {
            let is_stubborn = (0..INTERRUPTS.0).all(|_| {
                let _ = session.tell(signal(number, Signal::INT));
                ended.recv_timeout(INTERRUPTS.1) == Err(RecvTimeoutError::Timeout)
            });
            let _ = is_stubborn.then(|| session.tell(signal(number, Signal::KILL)));
        };
        thread::Builder::new().name("oncevm-interrupt".into()).spawn(insist).ok().map(|_| sender)
    }
}

impl Guest for Running<'_> {
    fn vcpus(&self) -> u8 {
        self.session.peer.vcpus()
    }

    fn cpu_time(&self) -> Duration {
        self.session.peer.cpu_time()
    }

    fn kill(&self) {
        self.stopping.get_or_init(|| {
            let kill = self.kill_request();
            let interrupts = self.is_shared_cell().then(|| self.interrupt()).flatten();
            match self.scope {
                Scope::Job { wants_diff: false } => self.session.end("it passed a limit"),
                Scope::Job { wants_diff: true } => {
                    let _limit = self.session.deadline(GRACE, TOO_SLOW);
                    let _ = self.session.call(kill);
                }
                Scope::Sandbox if interrupts.is_some() => {}
                Scope::Sandbox => _ = self.session.tell(kill),
            }
            interrupts
        });
    }
}

fn signal(number: u32, signal: Signal) -> Request<'static> {
    Request::Signal(number, signal.as_raw() as u8)
}
