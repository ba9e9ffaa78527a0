//! The requests that are open, and the rules for the replies to them. It does no I/O.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use oncevm_protocol::{Channel, Exit, MAX_CHUNK, NO_REPLY, Reply, Request, Tag, ToHost};

use super::outbox::Outbox;
use super::watchdog::{Action, Meters, StopReason, Watchdog};
use crate::event::Event;
use crate::text::printable;
use crate::{Cancel, Error};

/// The agent may send one reply and an exit beyond its credit.
const OVERDRAFT: u32 = MAX_CHUNK as u32 + 2 * Reply::OVERHEAD;
const TOO_MUCH: &str = "the guest sent more than it was asked for";
pub(super) const OUT_OF_TURN: &str = "a reply out of turn";

/// A reply that is not a failure, or a notice from the watchdog.
#[derive(Debug)]
pub(crate) enum Answer {
    Done,
    Incomplete,
    Progress {
        outputs: [Vec<u8>; 2],
        dropped: [u64; 2],
        exit: Option<Exit>,
    },
    Data(Channel, Vec<u8>),
    EndOfDisplay,
    Exit(Exit),
    Connected,
    Spawned(u32),
    /// The program has reached a limit, and is being stopped.
    Stopped(StopReason),
}

#[derive(Default)]
pub(super) struct Streams {
    pub(super) outbox: Outbox,
    open: HashMap<Tag, Stream>,
}

struct Stream {
    /// Where its request ends in the outbox.
    position: u64,
    window: u32,
    /// Whether the guest must be told if its caller gives up.
    needs_close: bool,
    /// Whether it holds the outbox, which its own credit must pass.
    is_saving: bool,
    /// How much more the guest may send.
    credit: u32,
    /// What the caller has taken, and the guest has not been given credit for.
    taken: u32,
    /// With the cost of each.
    answers: VecDeque<(Result<Answer, Error>, u32)>,
    /// Whether its final reply has come.
    has_ended: bool,
    /// Set while it has answers. `None` once its caller has given up. It then stays until its final
    /// reply, which is therefore not out of turn.
    event: Option<Arc<Event>>,
    watchdog: Option<Watchdog>,
}

impl Streams {
    /// Without `request`, it is one that the agent answers unasked.
    pub(super) fn open(
        &mut self,
        tag: Tag,
        request: Option<Request>,
        event: Arc<Event>,
        watchdog: Option<Watchdog>,
    ) {
        let window = request.as_ref().map_or(Request::WINDOW, Request::window);
        let needs_close = window > 0 || matches!(request, Some(Request::ReadOutput { .. }));
        let stream = Stream {
            is_saving: request == Some(Request::SaveFiles),
            position: request.map_or(0, |request| match request {
                Request::Freeze if self.outbox.is_held() => self.outbox.push_ahead(tag, request),
                request => self.outbox.push(tag, request),
            }),
            window,
            needs_close,
            credit: if window > 0 { window + OVERDRAFT } else { 0 },
            taken: 0,
            answers: VecDeque::new(),
            has_ended: false,
            event: Some(event),
            watchdog,
        };
        self.open.insert(tag, stream);
    }

    pub(super) fn len(&self) -> usize {
        self.open.len()
    }

    pub(super) fn is_sent(&self, tag: Tag) -> bool {
        self.open.get(&tag).is_none_or(|stream| self.outbox.has_written(stream.position))
    }

    /// Checks a reply, and keeps it for its caller. An error is why the session must end.
    pub(super) fn deliver(&mut self, (tag, reply): ToHost) -> Result<(), String> {
        if let (NO_REPLY, Reply::Failed(_, text)) = (tag, &reply) {
            return Err(format!("the guest's agent failed: {}", printable(text)));
        }
        // A guest that could answer what it has not read could make the outbox grow.
        let is_due = |it: &&mut Stream| !it.has_ended && self.outbox.has_written(it.position);
        let stream = self.open.get_mut(&tag).filter(is_due);
        let stream = stream.ok_or_else(|| format!("the guest sent {OUT_OF_TURN}"))?;
        if matches!(reply, Reply::Progress { stdout, stderr, .. } if stdout.len() + stderr.len() > MAX_CHUNK)
        {
            return Err(TOO_MUCH.into());
        }
        let cost = reply.cost();
        let left = stream.credit.checked_sub(cost.unwrap_or(0));
        stream.credit = left.ok_or(TOO_MUCH)?;
        stream.has_ended = cost.is_none();
        let is_exit = matches!(reply, Reply::Exit(_));
        stream.watchdog.take_if(|it| stream.has_ended || (is_exit && !it.kills_vm()));
        stream.push(to_answer(reply), cost.unwrap_or(0));
        if stream.has_ended && stream.event.is_none() {
            self.open.remove(&tag);
        }
        Ok(())
    }

    /// The next answer, if there is one. The flag says whether credit was queued for the guest.
    pub(super) fn take(&mut self, tag: Tag) -> Option<(Result<Answer, Error>, bool)> {
        let stream = self.open.get_mut(&tag)?;
        let (answer, cost) = stream.answers.pop_front()?;
        stream.taken += cost;
        let gives_credit = !stream.has_ended && cost > 0 && stream.taken >= stream.window / 2;
        if gives_credit {
            stream.credit += stream.taken;
            let credit = Request::Credit(tag, std::mem::take(&mut stream.taken));
            match stream.is_saving {
                true => self.outbox.push_ahead(NO_REPLY, credit),
                false => self.outbox.push(NO_REPLY, credit),
            };
        }
        Some((answer, gives_credit))
    }

    pub(super) fn has_answer(&self, tag: Tag) -> bool {
        self.open.get(&tag).is_some_and(|stream| !stream.answers.is_empty())
    }

    /// The caller has given up. Returns whether the guest must be told.
    pub(super) fn abandon(&mut self, tag: Tag) -> bool {
        let Some(stream) = self.open.get_mut(&tag).filter(|it| !it.has_ended) else {
            self.open.remove(&tag);
            return false;
        };
        (stream.event, stream.watchdog, stream.answers) = Default::default();
        if stream.needs_close {
            self.outbox.push(NO_REPLY, Request::Close(tag));
        }
        stream.needs_close
    }

    pub(super) fn wake_all(&self) {
        for event in self.open.values().filter_map(|stream| stream.event.as_ref()) {
            event.set();
        }
    }

    pub(super) fn has_cpu_limit(&self) -> bool {
        self.watchdogs().any(|watchdog| watchdog.cpu.is_some())
    }

    pub(super) fn has_memory_limit(&self) -> bool {
        self.watchdogs().any(|watchdog| watchdog.memory.is_some())
    }

    pub(super) fn cancels(&self) -> impl Iterator<Item = &Cancel> {
        self.watchdogs().filter_map(|watchdog| watchdog.cancel.as_ref())
    }

    fn watchdogs(&self) -> impl Iterator<Item = &Watchdog> {
        self.open.values().filter_map(|stream| stream.watchdog.as_ref())
    }

    /// Signals the programs that are past a limit. Returns the time until it must be called again,
    /// and anything that must be done to the whole VM.
    pub(super) fn enforce(&mut self, meters: Meters, vcpus: u8) -> (Duration, Option<Action>) {
        let (mut timeout, mut for_vm) = (Duration::MAX, None);
        for (tag, stream) in &mut self.open {
            while let Some(watchdog) = &mut stream.watchdog {
                if let Some(request) =
                    watchdog.memory.as_mut().and_then(|it| it.request(*tag, meters))
                {
                    self.outbox.push(NO_REPLY, request);
                    self.outbox.release();
                }
                let left = match watchdog.stopped.map(|stopped| watchdog.next_action(stopped)) {
                    None => match watchdog.check(meters.cpu_time, vcpus) {
                        Ok(left) => left,
                        Err(reason) => {
                            watchdog.stop();
                            stream.push(Ok(Answer::Stopped(reason)), 0);
                            continue;
                        }
                    },
                    Some(Ok(Action::Signal(signal))) => {
                        self.outbox.push(NO_REPLY, Request::Signal(*tag, signal.as_raw() as u8));
                        self.outbox.release();
                        continue;
                    }
                    Some(Ok(action)) => {
                        for_vm = Some(action);
                        continue;
                    }
                    Some(Err(left)) => left,
                };
                timeout = timeout.min(left);
                break;
            }
        }
        (timeout, for_vm)
    }
}

impl Stream {
    fn push(&mut self, answer: Result<Answer, Error>, cost: u32) {
        if let Some(event) = &self.event {
            self.answers.push_back((answer, cost));
            event.set();
        }
    }
}

/// For something that the guest's system refused.
pub(crate) fn refused(kind: io::ErrorKind, problem: impl ToString) -> Error {
    Error::Guest { kind, problem: problem.to_string() }
}

fn to_answer(reply: Reply) -> Result<Answer, Error> {
    Ok(match reply {
        Reply::Failed(errno, text) => {
            return Err(refused(io::Error::from_raw_os_error(errno).kind(), printable(text)));
        }
        Reply::Done => Answer::Done,
        Reply::Incomplete => Answer::Incomplete,
        Reply::Progress { stdout, stderr, dropped, exit } => {
            Answer::Progress { outputs: [stdout.into(), stderr.into()], dropped, exit }
        }
        Reply::Data(channel, bytes) => Answer::Data(channel, bytes.into()),
        Reply::EndOfDisplay => Answer::EndOfDisplay,
        Reply::Exit(exit) => Answer::Exit(exit),
        Reply::Connected => Answer::Connected,
        Reply::Spawned(pid) => Answer::Spawned(pid),
    })
}
