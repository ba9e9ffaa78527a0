//! Scripts for the agent in `guest.c`. Their bytes come from the real protocol.

use std::time::Duration;

use oncevm_executor::Job;
use oncevm_protocol::query::Query;
use oncevm_protocol::{Change, Channel, Ending, Entry, Exit, Reply, Request, Run, Source};

const AT_START: u8 = 254;
const ANY: u8 = 255;
pub(super) const FOR_EVER: u32 = 0;
pub(super) const SUCCESS: Reply = Reply::Exit(Exit::new(Ending::Code(0), u64::MAX));
/// The limit for runs that must not reach it.
pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(300);

/// What triggers a rule.
#[derive(Clone, Copy)]
pub(super) enum On {
    Boot,
    Prepare,
    Commit,
    Run,
    Read,
    Credit,
    Freeze,
    Ask,
    /// Any request with a tag that no other rule is for.
    Other,
}

pub(super) enum Act {
    /// These bytes, so many times.
    Send(Vec<u8>, u32),
    /// The same as a frame with the latest request's tag.
    Reply(Vec<u8>, u32),
    HangUp,
    Reboot,
    Die,
    Spin,
    /// Spins until the guest has run for this long.
    Work(Duration),
    /// Writes this many MiB of memory.
    Fill(u32),
    /// Sends every frame that it has had, since its boot, as standard output.
    Tell,
}

pub(super) fn frame(message: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    oncevm_protocol::encode(message, &mut bytes).unwrap();
    bytes
}

pub(super) fn reply(reply: Reply) -> Act {
    repeat(reply, 1)
}

pub(super) fn repeat(reply: Reply, times: u32) -> Act {
    Act::Reply(frame(&reply).split_off(4), times)
}

pub(super) fn success() -> impl Iterator<Item = (On, Act)> {
    [SUCCESS, Reply::Done].into_iter().map(|it| (On::Run, reply(it)))
}

/// Data without end, and always within the credit: each batch earns the credit for the next.
pub(super) fn endless(on: On, channel: Channel) -> [(On, Act); 2] {
    [on, On::Credit].map(|on| (on, repeat(Reply::Data(channel, &[b'1'; 1 << 12]), 32)))
}

/// Its program succeeds, and what the host then reads begins with `first` and never ends.
pub(super) fn endless_read(first: &[u8]) -> Job {
    let first = (On::Read, reply(Reply::Data(Channel::Bytes, first)));
    job(success().chain([first]).chain(endless(On::Read, Channel::Bytes)))
}

pub(super) fn file(path: &str, size: u64) -> Vec<u8> {
    let (mode, change) = (Some(0o644), Some(Change::Added));
    frame(&Entry { mode, has_content: true, change, ..Entry::file(path.as_bytes(), size) })
}

impl On {
    fn first_byte(self) -> u8 {
        let request = match self {
            Self::Boot => return AT_START,
            Self::Other => return ANY,
            Self::Prepare => Request::Prepare { warms_up: false },
            Self::Commit => Request::Commit,
            Self::Run => Request::Run(Run::default()),
            Self::Read => Request::Read(Source::Diff(0)),
            Self::Credit => Request::Credit(0, 0),
            Self::Freeze => Request::Freeze,
            Self::Ask => Request::Ask(None, Query::Usage),
        };
        frame(&request)[4]
    }
}

/// Other requests are answered with `Done`.
pub(super) fn encode(rules: impl IntoIterator<Item = (On, Act)>) -> Vec<u8> {
    let mut script = Vec::new();
    for (on, act) in rules.into_iter().chain([(On::Other, reply(Reply::Done))]) {
        let (action, times, bytes) = match act {
            Act::Send(bytes, times) => (0, times, bytes),
            Act::Reply(bytes, times) => (1, times, bytes),
            Act::HangUp => (2, 0, Vec::new()),
            Act::Reboot => (3, 0, Vec::new()),
            Act::Die => (4, 0, Vec::new()),
            Act::Spin => (5, 0, Vec::new()),
            Act::Work(time) => (6, time.as_millis() as u32, Vec::new()),
            Act::Fill(mib) => (7, mib, Vec::new()),
            // The reply's kind and its channel, without the length.
            Act::Tell => (8, 0, frame(&Reply::Data(Channel::Stdout, &[]))[4..6].into()),
        };
        script.extend([on.first_byte(), action]);
        script.extend([times, bytes.len() as u32].into_iter().flat_map(u32::to_le_bytes));
        script.extend(bytes);
    }
    script
}

/// The agent obeys this from the frame in which it finds it.
pub(super) fn script_text(rules: impl IntoIterator<Item = (On, Act)>) -> String {
    let digits: String = encode(rules).iter().map(|byte| format!("{byte:02x}")).collect();
    format!("SCRIPT={digits};")
}

/// A job that delivers the agent's script as it starts.
pub(super) fn job(rules: impl IntoIterator<Item = (On, Act)>) -> Job {
    Job::command("hostile", [script_text(rules)]).wall_time(LONG_TIMEOUT)
}
