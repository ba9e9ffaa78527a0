//! What a session needs of a VM.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// The cause of death that a bare channel gives.
pub(crate) const HUNG_UP: &str = "the guest's agent closed its connection";

pub(crate) trait Peer: Send + Sync {
    /// It does not block.
    fn channel(&self) -> &UnixStream;

    /// What the guest sent before this can still be read, up to an EOF.
    fn kill(&self) {
        let _ = self.channel().shutdown(Shutdown::Both);
    }

    /// Why the channel ended.
    fn cause_of_death(&self) -> String {
        HUNG_UP.into()
    }

    fn vcpus(&self) -> u8 {
        1
    }

    /// As the host's kernel counts it, not the worker or the guest.
    fn cpu_time(&self) -> Duration {
        Duration::ZERO
    }

    /// How much of its memory has been written, likewise.
    fn written_bytes(&self) -> Option<u64> {
        None
    }
}

/// For a session that must leave its VM alive when it fails.
impl Peer for UnixStream {
    fn channel(&self) -> &UnixStream {
        self
    }
}
