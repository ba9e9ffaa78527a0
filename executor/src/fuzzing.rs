//! A stateful fuzz target: the executor's real calls, against an agent that the input drives.
//!
//! The agent reads the requests and tracks those that are open. Most of its replies fit one of them,
//! so that a call gets far before one does not.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncevm_grants::Connection;
use oncevm_protocol::{
    Change, Channel, Decoder, Ending, Entry, Exit, Kind, MAX_CHUNK, MAX_FRAME_TO_GUEST, NO_REPLY,
    Reply, Request, ResultFile, RunnerMode, Source, Tag, ToGuest,
};

use crate::guest::{
    Acceptor, Entries, Inbox, Incoming, Peer, ProgramRunner, Scope, Session, Step, Tunnel, encode,
};
use crate::job::outcome::{ResultForm, judge};
use crate::result::output::Capture;
use crate::sandbox::process_output::fetch;
use crate::scheduler::{Scheduler, block_on};
use crate::{Cancel, Ceilings, Changes, Error, OutputOffset, Run, lock};

const LIMIT: u64 = 100_000;
const TEXTS: [&[u8]; 8] = [
    b"1",
    b"",
    b"{\"type\":\"E\"}",
    b"E: \x1b[2J",
    b"a/b 1\nc",
    b"[[[",
    b"\xe2\x98",
    &[b'1'; MAX_CHUNK],
];
const PATHS: [&str; 8] = ["/a", "/a/b", "/b", "/a/c", "/a/../c", "c", "/c\0", "/c/"];

/// Makes calls until the input is used up or the session has ended, and checks what they return.
pub fn check_replies(input: &[u8]) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).and_then(|()| theirs.set_nonblocking(true)).unwrap();
    let (cancel, decoder) = (Cancel::new().unwrap(), Decoder::new(MAX_FRAME_TO_GUEST));
    let (open, unsent, has_cheated) = Default::default();
    let input = input.iter().rev().copied().collect();
    let state = Agent { input, theirs, decoder, open, unsent, cancel: cancel.clone(), has_cheated };
    let peer = Arc::new(ScriptedPeer { ours, agent: Mutex::new(state) });
    let session = Session::new(peer.clone(), 0);
    while session.ending().is_none() {
        let [call, variant] = [(); 2].map(|()| lock(&peer.agent).below(256));
        let outcome = match call % 8 {
            0..3 => run(&session, variant, &cancel),
            3 => diff(&session),
            4 => list(&session),
            5 => read_output(&session),
            6 => use_tunnel(&session, variant),
            _ if variant % 2 == 0 => session.frozen(None, || ()),
            _ => {
                let mut nowhere = File::options().write(true).open("/dev/null").unwrap();
                session.frozen(Some((&mut nowhere, LIMIT)), || ())
            }
        };
        assert!(outcome.err().is_none_or(|error| !error.to_string().contains(char::is_control)));
        // Its reply comes after whatever broke the rules.
        let has_cheated = lock(&peer.agent).has_cheated;
        assert!(!has_cheated || session.call(Request::Sync).is_err() && session.ending().is_some());
    }
}

fn run(session: &Arc<Session>, variant: usize, cancel: &Cancel) -> Result<(), Error> {
    let has = |bit: usize| variant >> bit & 1 == 1;
    let scope = if has(0) { Scope::Job { wants_diff: has(1) } } else { Scope::Sandbox };
    let (mut runner, large) = (ProgramRunner::new(session, scope), vec![0; 5 * MAX_CHUNK]);
    runner.put(|writer| writer.bytes("a".as_ref(), None, if has(2) { &large } else { b"a" }));
    runner.commit_if_large();
    let stdin = if has(3) { &large[..] } else { b"" };
    let mut step = Step { stdin, wall: Duration::MAX, cancel: Some(cancel), ..Step::default() };
    step.run.runner_mode = has(4).then_some(RunnerMode::Cell);
    (step.diff_bytes, step.run.cell) = (has(5).then_some(LIMIT), has(7).then_some(&b"1"[..]));
    let expected = (!has(6)).then_some((ResultFile::Value, LIMIT));
    let mut inbox = Inbox::new(|stream| Capture::new(stream, LIMIT, true), expected);
    inbox.displays.room = LIMIT;
    let end = runner.run(step, &mut inbox)?;
    runner.diff.take().map(|entries| Changes::read(entries, &Ceilings::default())).transpose()?;
    assert!(
        inbox.result.len() as u64 <= LIMIT && inbox.outputs.iter().all(|it| it.length <= LIMIT)
    );
    let mut run = Run::new(String::new(), "");
    judge(&mut run, end, inbox, ResultForm::default());
    assert!(run.displays.iter().map(|it| it.bytes.len() as u64).sum::<u64>() <= LIMIT);
    Ok(())
}

fn diff(session: &Arc<Session>) -> Result<(), Error> {
    let ceilings = Ceilings { changes: 3, changes_bytes: 10, ..Ceilings::default() };
    let Changes { list, .. } = Changes::receive_final(session, &ceilings)?;
    let bytes: usize = list.iter().flat_map(|it| it.content.as_ref().map(Vec::len)).sum();
    assert!(list.len() <= 3 && bytes <= 10 && list.is_sorted_by(|a, b| a.path != b.path));
    assert!(list.iter().all(|it| it.path.is_absolute() && it.path.iter().all(|name| name != "..")));
    Ok(())
}

fn list(session: &Arc<Session>) -> Result<(), Error> {
    let mut entries = Entries::open(session, Source::Tree(b"/a"))?;
    while let Some(entry) = entries.next()? {
        assert!(entry.path.starts_with("/a") && entry.path.iter().all(|name| name != ".."));
    }
    Ok(())
}

fn read_output(session: &Arc<Session>) -> Result<(), Error> {
    let from = OutputOffset::new(7, u64::MAX - 1);
    let (output, _) = block_on(fetch(&Scheduler::Thread, session, 1, from, Duration::MAX))?;
    assert!(output.next_offset.stdout - from.stdout >= output.stdout.len() as u64);
    Ok(())
}

fn use_tunnel(session: &Arc<Session>, variant: usize) -> Result<(), Error> {
    let tunnel = match variant % 2 {
        0 => Tunnel::connect(session, 1)?,
        _ => {
            let mut acceptor = Acceptor::new(session)?;
            session.flush();
            match acceptor.accept()? {
                Incoming::Request(tunnel) | Incoming::Connection(_, tunnel) => tunnel,
                Incoming::Lookup(_, lookup) => {
                    lookup.admit();
                    return Ok(());
                }
            }
        }
    };
    while tunnel.receive().is_ok_and(|bytes| !bytes.is_empty() && tunnel.send(&bytes).is_ok()) {}
    Ok(())
}

struct ScriptedPeer {
    ours: UnixStream,
    agent: Mutex<Agent>,
}

/// The agent acts whenever the session uses its channel, so there is no thread and no race.
impl Peer for ScriptedPeer {
    fn channel(&self) -> &UnixStream {
        lock(&self.agent).act();
        &self.ours
    }
}

struct Agent {
    /// The last byte comes next.
    input: Vec<u8>,
    theirs: UnixStream,
    decoder: Decoder,
    /// Each request with the kinds of reply that fit it, as [`Agent::reply`] numbers them.
    open: Vec<(Tag, &'static [usize])>,
    unsent: Vec<u8>,
    cancel: Cancel,
    /// Whether it has sent what must end the session, whichever call is under way.
    has_cheated: bool,
}

impl Agent {
    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.input.pop().unwrap_or(0)) % limit
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn act(&mut self) {
        while let Ok(1..) = self.decoder.fill(&self.theirs) {
            while let Some((tag, request)) = self.decoder.message::<ToGuest>().unwrap() {
                let fitting: &[usize] = match request {
                    Request::Run(_) => &[0, 5, 5, 6, 7, 8, 9, 10, 11, 11],
                    Request::Read(_) => &[0, 2, 12, 12, 12, 12, 13],
                    Request::ReadOutput { .. } => &[3],
                    Request::Accept => &[0, 13, 13, 14],
                    Request::Connect(_) => &[0, 4, 13, 13],
                    _ => &[0],
                };
                self.open.extend((tag != NO_REPLY).then_some((tag, fitting)));
            }
        }
        if self.unsent.is_empty() && self.input.is_empty() {
            let _ = self.theirs.shutdown(Shutdown::Both);
        } else if self.unsent.is_empty() && !self.open.is_empty() {
            self.choose_frames();
        }
        let length = self.pick(&[usize::MAX, usize::MAX, usize::MAX, 3]).min(self.unsent.len());
        let count = self.theirs.write(&self.unsent[..length]).unwrap_or(0);
        self.unsent.drain(..count);
    }

    fn choose_frames(&mut self) {
        let index = self.below(self.open.len());
        let ((tag, fitting), mut data) = (self.open[index], Vec::new());
        let kind = match self.below(64) {
            0..56 => self.pick(fitting),
            56..59 => self.below(15),
            59 => {
                self.cancel.cancel();
                self.pick(fitting)
            }
            cheat => {
                self.has_cheated = true;
                match cheat {
                    60 => encode(&(Tag::MAX, Reply::Done), &mut self.unsent),
                    61 => encode(&(NO_REPLY, Reply::Failed(0, "\x1b")), &mut self.unsent),
                    62 => self.unsent.extend([0xff; 4]),
                    _ => (0..2).for_each(|_| encode(&(tag, Reply::Done), &mut self.unsent)),
                }
                return;
            }
        };
        let reply = self.reply(kind, &mut data);
        if reply.cost().is_none() {
            self.open.remove(index);
            return encode(&(tag, reply), &mut self.unsent);
        }
        // It keeps no account of its credit, so it sometimes sends too much.
        for _ in 0..self.pick(&[1, 1, 1, 1, 1, 1, 2, 7]) {
            encode(&(tag, &reply), &mut self.unsent);
        }
    }

    fn reply<'a>(&mut self, kind: usize, data: &'a mut Vec<u8>) -> Reply<'a> {
        let endings = [Ending::Code(0), Ending::Code(1), Ending::Signal(9), Ending::OutOfMemory];
        let exit =
            Exit { base_memory_bytes: Some(u64::MAX), ..Exit::new(self.pick(&endings), u64::MAX) };
        match self.below(TEXTS.len() + 1) {
            _ if kind == 12 => self.entry(data),
            index if index < TEXTS.len() => data.extend(TEXTS[index]),
            _ => data.extend(self.input.drain(self.input.len().saturating_sub(12)..)),
        }
        match kind {
            0 => Reply::Done,
            1 => Reply::Failed(self.pick(&[2, 22, 28, -1]), "\x1b[2J\n"),
            2 => Reply::Incomplete,
            3 => {
                let (stdout, stderr) = data.split_at(data.len() / 2);
                let dropped = [(); 2].map(|()| self.pick(&[0, 0, 1, u64::MAX]));
                Reply::Progress { stdout, stderr, dropped, exit: self.pick(&[None, Some(exit)]) }
            }
            4 if self.pick(&[true, false]) => Reply::Connected,
            4 => Reply::Spawned(1),
            5 => Reply::Exit(exit),
            6 => Reply::EndOfDisplay,
            7 => Reply::Data(Channel::Display, data),
            8 => Reply::Data(Channel::Result, data),
            9 => Reply::Data(Channel::Error, data),
            10 => Reply::Data(Channel::Stderr, data),
            11 => Reply::Data(Channel::Stdout, data),
            14 => Reply::Data(
                self.pick(&[Channel::Call, Channel::Destination, Channel::Lookup]),
                data,
            ),
            _ => Reply::Data(Channel::Bytes, data),
        }
    }

    fn entry(&mut self, out: &mut Vec<u8>) {
        let entry = Entry {
            path: self.pick(&PATHS).as_bytes(),
            kind: self.pick(&[Kind::File, Kind::File, Kind::Directory, Kind::Symlink, Kind::Other]),
            mode: self.pick(&[Some(0o644), Some(u32::MAX), Some(0), None]),
            owner: self.pick(&[[0, 0], [1000, 1000], [1000, 1000], [u32::MAX, 0]]),
            target: self.pick(&PATHS).as_bytes(),
            size: self.pick(&[0, 4, 4, u64::MAX]),
            is_unfinished: self.below(2) == 1,
            has_content: self.below(2) == 1,
            change: self.pick(&[
                Some(Change::Added),
                Some(Change::Modified),
                Some(Change::Deleted),
                None,
            ]),
        };
        encode(&entry, out);
        let content = if entry.has_content { entry.size.min(4) } else { 0 };
        std::io::repeat(7).take(content).read_to_end(out).unwrap();
    }
}

#[test]
fn pseudo_random_agents_break_no_rule() {
    for seed in 0..3000u32 {
        let mut input = [0; 400];
        blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut input);
        check_replies(&input);
    }
}
