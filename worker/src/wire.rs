//! The messages between executor, launcher and worker: one to a packet, with any descriptors.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::num::NonZero;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use oncevm_vmm::PageHints;
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Raise the last number when a message changes.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/6");

const MAX_PACKET: usize = 48 << 10;
/// The packet size for byte streams. A reader needs a buffer of this size.
pub(crate) const STREAM_PACKET: usize = 64 << 10;
/// 16 MiB of a guest's pages. Two lists of this many, or one of as many ranges, fit in one packet.
pub const MAX_PAGES: usize = 4096;
/// The end of a console, which fits in one packet.
pub(crate) const MAX_CONSOLE_BYTES: usize = 12 << 10;
const MAX_DESCRIPTORS: usize = 3;

/// A launcher's configuration.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    /// Without a guest, a worker only confines itself and says how.
    pub guest: Option<Guest>,
    /// For the guest's snapshot. Each list has at most [`MAX_PAGES`] entries.
    pub hints: PageHints,
    /// Whether the next worker, and its empty VM, are made ahead of demand.
    pub keeps_spare: bool,
    /// If there is one, the guest is booted and its snapshot is not used.
    pub boot: Option<Boot>,
    /// A delegated cgroup v2 directory, in which each worker gets a cgroup of its own.
    pub cgroup: Option<PathBuf>,
}

/// The VM that each worker restores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guest {
    /// The snapshot's directory.
    pub snapshot: PathBuf,
    /// Its disks, in order.
    pub disks: Vec<PathBuf>,
    /// Its memory, from which the worker's limits follow.
    pub memory_mib: u32,
    /// Its vCPU count, from which the worker's limits also follow.
    pub vcpus: u8,
    /// The size of its scratch disk, which is also the worker's file size limit.
    pub scratch_mib: Option<u32>,
}

/// How a [`Guest`] is booted. [`crate::BootFiles`] has the rest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Boot {
    /// The guest's kernel.
    pub kernel: PathBuf,
    /// The kernel parameters beyond the host's own.
    pub arguments: String,
    /// The rate of the scratch disk, if there is one.
    pub scratch_mib_per_second: NonZero<u32>,
}

/// A confinement mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LayerKind {
    /// An empty root and network.
    Namespaces,
    /// A cgroup of its own.
    Cgroup,
    /// A user other than root.
    User,
    /// No capabilities, and no way to gain any.
    Capabilities,
    /// No access to files, ports or other processes.
    Landlock,
    /// Resource limits.
    Limits,
    /// An allow-list of system calls.
    Seccomp,
}

/// Whether a layer is in force.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layer {
    /// The mechanism.
    pub kind: LayerKind,
    /// Why the layer is not in force, or `None` if it is.
    pub lack: Option<String>,
}

/// A request to the launcher. Requests follow the version, the [`Setup`] and any boot files.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Comes with the worker's control socket, its channel and any scratch file. The reply is its
    /// ID, with a pidfd.
    Fork,
    /// For a worker that has ended. The reply is the signal that killed it.
    Reap(i32),
    /// The reply only shows that the launcher has not been killed.
    Ping,
}

/// A command to a worker.
#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    /// There is no reply. If it fails, the channel ends.
    Resume,
    /// The reply is the first [`MAX_PAGES`] ranges of pages that the worker has mapped.
    MappedPages,
    /// The reply is the first [`MAX_PAGES`] that the guest has written.
    WrittenPages,
    /// Pauses when the guest is idle, or after this timeout. The reply says whether it was idle.
    Pause(Duration),
    /// The reply comes when the guest has stopped, or after this long.
    WaitForStop(Duration),
    /// The reply is the last [`MAX_CONSOLE_BYTES`] of a booted guest's console.
    Console,
    /// The reply is why the guest stopped, if it has.
    Explain,
    /// The reply is the stream of a snapshot, and the guest stays paused. A failure ends the
    /// worker.
    Save,
}

pub(crate) type Reply<T> = Result<T, String>;

/// A worker's first message.
pub(crate) type Started = Reply<Vec<Layer>>;

#[derive(Debug)]
pub(crate) struct Socket(pub(crate) OwnedFd);

impl Socket {
    pub(crate) fn pair() -> io::Result<(Self, Self)> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (ours, theirs) = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        Ok((Self(ours), Self(theirs)))
    }

    /// Never blocks: each end has at most a few messages in flight.
    pub(crate) fn send<T: Serialize>(&self, message: &T) -> io::Result<()> {
        let packet = postcard::to_stdvec(message).map_err(io::Error::other)?;
        net::send(&self.0, &packet, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// The kernel drops any descriptors that came with the message.
    pub(crate) fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut buffer = [MaybeUninit::uninit(); MAX_PACKET];
        loop {
            match net::recv(&self.0, &mut buffer, RecvFlags::empty()) {
                Ok(((packet, _), _)) => return decode(packet),
                Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(map_timeout(error)),
            }
        }
    }

    pub(crate) fn send_with(&self, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
        let packet = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        extra.push(SendAncillaryMessage::ScmRights(fds));
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(&self.0, &[IoSlice::new(&packet)], &mut extra, flags)?;
        Ok(())
    }

    pub(crate) fn receive_with<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut buffer = [0; 1024];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let received = retry_on_intr(|| {
            net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut buffer)], &mut extra, flags)
        })
        .map_err(map_timeout)?;
        let mut fds = Vec::new();
        for message in extra.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        Ok((decode(&buffer[..received.bytes])?, fds))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Write for &Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.0, &bytes[..bytes.len().min(STREAM_PACKET)], SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for &Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(&self.0, into, RecvFlags::empty()).map_err(map_timeout)?.0)
    }
}

fn decode<T: DeserializeOwned>(packet: &[u8]) -> io::Result<T> {
    if packet.is_empty() {
        return Err(io::Error::new(ErrorKind::UnexpectedEof, "the process has ended"));
    }
    postcard::from_bytes(packet).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

fn map_timeout(error: rustix::io::Errno) -> io::Error {
    if error == rustix::io::Errno::AGAIN { ErrorKind::TimedOut.into() } else { error.into() }
}

#[cfg(test)]
mod tests {
    use rustix::net::sockopt::{Timeout, set_socket_timeout};

    use super::*;

    #[test]
    fn a_hostile_answer_brings_no_descriptor_and_no_more_than_a_packet() {
        let (ours, theirs) = Socket::pair().unwrap();
        theirs.send(&"a".repeat(MAX_PACKET)).unwrap();
        assert_eq!(ours.receive::<String>().unwrap_err().kind(), ErrorKind::InvalidData);
        // As the length of a list.
        theirs.send(&(u64::MAX >> 8)).unwrap();
        assert_eq!(ours.receive::<Vec<u32>>().unwrap_err().kind(), ErrorKind::InvalidData);

        let (watcher, passed) = Socket::pair().unwrap();
        theirs.send_with(&7_u8, &[passed.as_fd()]).unwrap();
        drop(passed);
        assert_eq!(ours.receive::<u8>().unwrap(), 7);
        set_socket_timeout(&watcher, Timeout::Recv, Some(Duration::from_secs(60))).unwrap();
        assert_eq!(watcher.receive::<u8>().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}
