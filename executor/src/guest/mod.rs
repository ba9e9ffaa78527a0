//! The one client of the guest's agent. Nothing that the guest sends is trusted.

mod answers;
mod diff;
mod outbox;
mod peer;
mod process;
mod reading;
mod session;
mod streams;
#[cfg(test)]
mod tests;
mod tunnel;
mod watchdog;
mod writing;

pub(crate) use self::outbox::{encode, set_time};
pub(crate) use self::peer::{HUNG_UP, Peer};
pub(crate) use self::process::{End, Inbox, ProgramRunner, Scope, Step};
pub(crate) use self::reading::{Entries, Listed, Reader};
pub(crate) use self::session::{DESTROYED, Deadline, Owner, Pending, Session};
pub(crate) use self::streams::{Answer, refused};
pub(crate) use self::tunnel::{Acceptor, Incoming, Tunnel};
pub(crate) use self::watchdog::{GRACE, StopReason};
pub(crate) use self::writing::{MAX_PATH_BYTES, Upload, Writer};

const _: () = assert!(oncevm_protocol::PORT == oncevm_vmm::CHANNEL_PORT);
