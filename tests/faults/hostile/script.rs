//! Scripts for the agent in `guest.c`. Their bytes come from the real protocol.

use oncevm_executor::Job;
use oncevm_protocol::session::{Reply, Request, Source, Spawn};
use oncevm_protocol::{Ending, Exit, Start, ToGuest, ToHost};

const AT_START: u8 = 254;
const ANY: u8 = 255;
pub(super) const FOR_EVER: u32 = 0;

/// What sets a rule off.
#[derive(Clone, Copy)]
pub(super) enum On {
    Boot,
    Prepare,
    Start,
    Spawn,
    Poll,
    Read,
    Next,
    Freeze,
    /// Any request that no other rule is for.
    Request,
}

pub(super) enum Act {
    /// These bytes, so many times.
    Send(Vec<u8>, u32),
    /// With the request's own tag.
    Reply(Vec<u8>),
    HangUp,
    Reboot,
    Die,
    Spin,
}

pub(super) fn frame(message: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    oncevm_protocol::encode(message, &mut bytes).unwrap();
    bytes
}

pub(super) fn send(message: ToHost) -> Act {
    flood(message, 1)
}

pub(super) fn flood(message: ToHost, times: u32) -> Act {
    Act::Send(frame(&message), times)
}

pub(super) fn reply(reply: Reply) -> Act {
    Act::Reply(frame(&ToHost::Reply(0, reply)).split_off(4))
}

pub(super) const SUCCESS: Exit = Exit { ending: Ending::Code(0), peak_memory_bytes: u64::MAX };

impl On {
    /// The first byte of the message, and that of the request in it.
    fn kinds(self) -> [u8; 2] {
        let message = |message: ToGuest| [frame(&message)[4], ANY];
        let request = |request| {
            let bytes = frame(&ToGuest::Request(0, request));
            [bytes[4], bytes[6]]
        };
        let (now, program, description, has_stdin, collect, terminal) = Default::default();
        match self {
            Self::Boot => [AT_START, ANY],
            Self::Prepare => message(ToGuest::Prepare { rehearse: false }),
            Self::Start => message(ToGuest::Start(Start {
                now,
                program,
                description,
                has_stdin,
                output_bytes: 0,
                collect,
            })),
            Self::Spawn => {
                let (output_bytes, is_job, is_alone) = Default::default();
                let spawn = Spawn {
                    program,
                    description,
                    has_stdin,
                    terminal,
                    output_bytes,
                    is_job,
                    is_alone,
                    dialogue: None,
                };
                request(Request::Spawn(0, spawn))
            }
            Self::Poll => request(Request::Poll(0)),
            Self::Read => request(Request::Read(0, Source::Diff(0))),
            Self::Next => request(Request::Next(0)),
            Self::Freeze => request(Request::Freeze),
            Self::Request => message(ToGuest::Request(0, Request::Sync)),
        }
    }
}

/// Other requests are answered with `Done`.
pub(super) fn encode(rules: impl IntoIterator<Item = (On, Act)>) -> Vec<u8> {
    let mut script = Vec::new();
    for (on, act) in rules.into_iter().chain([(On::Request, reply(Reply::Done))]) {
        let (action, times, bytes) = match act {
            Act::Send(bytes, times) => (0, times, bytes),
            Act::Reply(bytes) => (1, 0, bytes),
            Act::HangUp => (2, 0, Vec::new()),
            Act::Reboot => (3, 0, Vec::new()),
            Act::Die => (4, 0, Vec::new()),
            Act::Spin => (5, 0, Vec::new()),
        };
        script.extend(on.kinds().into_iter().chain([action]));
        script.extend([times, bytes.len() as u32].into_iter().flat_map(u32::to_le_bytes));
        script.extend(bytes);
    }
    script
}

/// A job that hands the agent its script as it starts.
pub(super) fn job(rules: impl IntoIterator<Item = (On, Act)>) -> Job {
    let digits: String = encode(rules).iter().map(|byte| format!("{byte:02x}")).collect();
    Job::command("hostile", [format!("SCRIPT={digits};")]).wall_time(super::AMPLE)
}
