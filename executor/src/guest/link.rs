//! A session's two directions of bytes.

use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use oncevm_protocol::session::Reply;
use oncevm_protocol::{Decoder, MAX_FRAME_TO_HOST, ToHost};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Answer, Session, refused};
use crate::guest::watchdog::Guest;
use crate::text::printable;
use crate::{Error, lock};

/// The guest's end of a session.
pub(crate) trait Peer: Guest + Send {
    /// It does not block.
    fn channel(&self) -> &UnixStream;

    /// Why the channel ended.
    fn cause_of_death(&self) -> String;
}

impl Session {
    /// A guest that does not read holds this up until a deadline ends it.
    pub(super) fn write(&self, _: &MutexGuard<()>, mut bytes: &[u8]) -> Result<(), Error> {
        let mut channel = self.peer.channel();
        while self.check().map(|()| !bytes.is_empty())? {
            match channel.write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(channel, PollFlags::OUT)], None);
                }
                // The reading thread is finding out why.
                Err(_) => _ = self.ending.wait(),
            }
        }
        Ok(())
    }

    /// Hands each reply to its caller, and returns why the session is over.
    pub(super) fn listen(&self) -> String {
        let (channel, mut decoder) = (self.peer.channel(), Decoder::new(MAX_FRAME_TO_HOST));
        loop {
            let next = lock(&self.state).deadlines.values().min().copied();
            let timeout = next.map(|(at, _)| at.saturating_duration_since(Instant::now()));
            if let (Some(Duration::ZERO), Some((_, reason))) = (timeout, next) {
                return reason.into();
            }
            let files = [channel.as_fd(), self.alarm.as_fd()];
            let mut files = files.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = poll(&mut files, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref());
            if !files[1].revents().is_empty() {
                let _ = rustix::io::read(&self.alarm, &mut [0; 8]);
            }
            if !crate::guest::frames::is_open(decoder.fill(channel)) {
                return self.ending().map_or_else(|| self.peer.cause_of_death(), String::from);
            }
            if let Err(reason) = self.deliver(&mut decoder) {
                return reason;
            }
        }
    }

    fn deliver(&self, decoder: &mut Decoder) -> Result<(), String> {
        let out_of_turn = || "the guest sent a message out of turn".to_owned();
        let garbled = |error| format!("the guest broke the protocol: {error}");
        while let Some(message) = decoder.message().map_err(garbled)? {
            let (tag, reply) = match message {
                ToHost::Reply(tag, reply) => (tag, reply),
                ToHost::Failure(text) => {
                    return Err(format!("the guest's agent failed: {}", printable(text)));
                }
                _ => return Err(out_of_turn()),
            };
            if let Some(slot) = lock(&self.state).asked.remove(&tag).ok_or_else(out_of_turn)? {
                *lock(&slot.answer) = Some(own(reply));
                slot.event.set();
            }
        }
        Ok(())
    }
}

fn own(reply: Reply) -> Result<Answer, Error> {
    match reply {
        Reply::Done => Ok(Answer::Done),
        Reply::Display => Ok(Answer::Display),
        Reply::Failed(errno, text) => {
            Err(refused(io::Error::from_raw_os_error(errno).kind(), printable(text)))
        }
        Reply::Bytes(bytes, end) => Ok(Answer::Bytes(bytes.into(), end)),
        Reply::Progress { stdout, stderr, dropped, exit } => {
            Ok(Answer::Progress { outputs: [stdout.into(), stderr.into()], dropped, exit })
        }
    }
}
