//! The events that are reported for audit logs and traces.

use std::net::SocketAddr;
use std::time::Duration;

/// The VM that has grants, or the request that asks for them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// Empty if the job names none.
    pub tenant: String,
    /// The id of the run, if it has a VM to itself.
    pub run: Option<String>,
    /// The id of the sandbox. All its runs and processes share its grants.
    pub sandbox: Option<String>,
}

/// One stage of one use of a grant.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Use<'a> {
    /// Who made the request.
    pub holder: &'a Holder,
    /// The sequence number among the holder's uses, from 1.
    pub number: u64,
    /// `function`, `upstream`, `egress`, `lookup`, or `unknown` for a request that is none of those.
    pub kind: &'static str,
    /// The grant's name, if the holder has one for it.
    pub grant: Option<&'a str>,
    /// What was asked for: a name, a name with a method and a path, or a host and a port. It has no
    /// query, header or body.
    pub target: &'a str,
    /// The stage that is being reported.
    pub stage: Stage<'a>,
}

/// A use is refused, or else it is allowed and later ends. A grant can also be withdrawn.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Stage<'a> {
    /// The request was refused, and had no effect.
    #[non_exhaustive]
    Refused {
        /// What the guest is told.
        reason: &'a str,
    },
    /// The request was allowed, and is about to be executed.
    Allowed,
    /// The request has finished.
    #[non_exhaustive]
    Ended {
        /// The bytes from the guest.
        sent: u64,
        /// The bytes for the guest.
        received: u64,
        /// How long it took.
        elapsed: Duration,
        /// The address that the host connected to.
        address: Option<SocketAddr>,
        /// The HTTP status of the server's answer.
        status: Option<u16>,
        /// Why it failed, if it did.
        problem: Option<&'a str>,
    },
    /// A sandbox has given the grant up. The target is its name.
    Withdrawn,
}
