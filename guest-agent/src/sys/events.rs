//! Waiting for descriptors.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use libc::c_int;

use super::{check, own};

/// Waits until any of the descriptors has any of its events, and says which have.
pub(crate) fn poll(interests: impl Iterator<Item = (RawFd, i16)>) -> Vec<bool> {
    let mut files: Vec<_> =
        interests.map(|(fd, events)| libc::pollfd { fd, events, revents: 0 }).collect();
    // SAFETY: the pointer and the length describe `files`. After an interruption none is ready.
    unsafe { libc::poll(files.as_mut_ptr(), files.len() as _, -1) };
    files.iter().map(|file| file.revents != 0).collect()
}

pub(crate) struct Epoll(File);

impl Epoll {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: no pointer is passed.
        own(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) }).map(Self)
    }

    /// `operation` is `EPOLL_CTL_ADD` or `EPOLL_CTL_MOD`, and `mark` a bit for [`Self::wait`].
    pub(crate) fn control(
        &self,
        operation: c_int,
        file: &impl AsRawFd,
        events: c_int,
        mark: u64,
    ) -> io::Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: mark };
        // SAFETY: the pointer is valid.
        let result =
            unsafe { libc::epoll_ctl(self.0.as_raw_fd(), operation, file.as_raw_fd(), &mut event) };
        check(result).map(drop)
    }

    /// Returns the marks of what is ready, or-ed together.
    pub(crate) fn wait(&self) -> io::Result<u64> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 8];
        // SAFETY: the pointer and the length describe `events`.
        let count = unsafe { libc::epoll_wait(self.0.as_raw_fd(), events.as_mut_ptr(), 8, -1) };
        match check(count) {
            Ok(count) => Ok(events[..count as usize].iter().fold(0, |all, event| all | event.u64)),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
            Err(error) => Err(error),
        }
    }
}
