//! Frames on their way to the agent, and the end of the channel that carries them.

use std::io::{self, ErrorKind};
use std::time::SystemTime;

use oncevm_protocol::{JobFile, MAX_CHUNK, ToGuest};

const _: () = assert!(oncevm_protocol::PORT == oncevm_vmm::CHANNEL_PORT);

pub(crate) fn file_frames(file: JobFile, bytes: &[u8], out: &mut Vec<u8>) {
    bytes.chunks(MAX_CHUNK).for_each(|chunk| push(out, &ToGuest::Append(file, chunk)));
}

pub(crate) fn open_session(keeps_runner: bool, keeps_source: bool, out: &mut Vec<u8>) {
    push(out, &ToGuest::OpenSession { now: now(), keeps_runner, keeps_source });
}

pub(crate) fn now() -> u64 {
    let since_1970 = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
    since_1970.unwrap_or_default().as_nanos() as u64
}

pub(crate) fn push(out: &mut Vec<u8>, message: &impl serde::Serialize) {
    oncevm_protocol::encode(message, out).expect("our own messages are bounded and well formed");
}

/// Whether a channel may have more, after a read that went so.
pub(crate) fn is_open(read: io::Result<usize>) -> bool {
    let is_passing = |kind| matches!(kind, ErrorKind::WouldBlock | ErrorKind::Interrupted);
    read.map_or_else(|error| is_passing(error.kind()), |count| count > 0)
}
