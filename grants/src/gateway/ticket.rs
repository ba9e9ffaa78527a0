//! One use of a grant: it is recorded before it starts, and its traffic is metered.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use super::account::Account;
use super::{Accounts, Gateway, MAX_REFUSALS, lock};
use crate::http::{Failure, Url};
use crate::network::{self, Destination, Stream};
use crate::{Grant, Stage, Use};

const MAX_TARGET_CHARS: usize = 300;

/// The kind of use that only looks a name up.
pub(crate) const LOOKUP: &str = "lookup";

/// A request that has not been allowed or refused yet.
pub(crate) struct Attempt<'a> {
    gateway: &'a Gateway,
    pub(crate) accounts: Accounts,
    number: u64,
    kind: &'static str,
    target: String,
}

/// An allowed request, and its usage so far.
pub(crate) struct Ticket<'a> {
    pub(crate) gateway: &'a Gateway,
    pub(crate) account: &'a Account,
    number: u64,
    sent: AtomicU64,
    received: AtomicU64,
    address: OnceLock<SocketAddr>,
    pub(crate) status: OnceLock<u16>,
}

/// A socket whose bytes count against a grant.
#[derive(Clone, Copy)]
pub(crate) struct Metered<'a, S>(&'a Ticket<'a>, S);

impl Gateway {
    pub(crate) fn attempt(&self, kind: &'static str, target: &str) -> Attempt<'_> {
        let target = target.chars().take(MAX_TARGET_CHARS).collect();
        let (accounts, number) =
            (lock(&self.accounts).clone(), self.attempts.fetch_add(1, SeqCst) + 1);
        Attempt { gateway: self, accounts, number, kind, target }
    }
}

impl Attempt<'_> {
    /// Finds the holder's grant by name. `pick` returns `None` for a grant of the wrong kind.
    pub(crate) fn find<'a, T>(
        &'a self,
        name: &str,
        pick: impl FnOnce(&'a Grant) -> Option<T>,
    ) -> Result<(&'a Account, T), Failure> {
        let account = self.accounts.get(&name.to_ascii_lowercase());
        account.and_then(|account| Some((account, pick(&account.grant)?))).ok_or_else(|| {
            let reason = format!("there is no {} named {name:.64} among the grants", self.kind);
            self.refuse(None, Failure::forbidden(reason))
        })
    }

    pub(crate) fn refuse(&self, account: Option<&Account>, mut failure: Failure) -> Failure {
        if self.gateway.refusals.fetch_add(1, SeqCst) + 1 == MAX_REFUSALS {
            failure.reason += "; after so many refusals, no further request is answered";
        }
        let _ = self.record(account, Stage::Refused { reason: &failure.reason });
        failure
    }

    /// Counts the use and runs `check`. If that passes, records the use and then runs `work`.
    pub(crate) fn execute<T>(
        &self,
        account: &Account,
        check: impl FnOnce() -> Result<T, Failure>,
        work: impl FnOnce(&Ticket, T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let Self { gateway, number, .. } = *self;
        let checked = account.spend_use(self.kind == LOOKUP).and_then(|()| check());
        let checked = checked.map_err(|failure| self.refuse(Some(account), failure))?;
        gateway.update(|state| state.open.insert(number, None));
        let outcome = self.run_recorded(account, |ticket| work(ticket, checked));
        gateway.update(|state| state.open.remove(&number));
        outcome
    }

    fn run_recorded(
        &self,
        account: &Account,
        work: impl FnOnce(&Ticket) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.record(Some(account), Stage::Allowed)
            .map_err(|_| Failure::new(503, "the host cannot record this use"))?;
        let (started, sent, received) = (Instant::now(), 0.into(), 0.into());
        let (Self { gateway, number, .. }, address, status) =
            (self, OnceLock::new(), OnceLock::new());
        let ticket = Ticket { gateway, account, number: *number, sent, received, address, status };
        let outcome = work(&ticket);
        let ended = Stage::Ended {
            sent: ticket.sent.into_inner(),
            received: ticket.received.into_inner(),
            elapsed: started.elapsed(),
            address: ticket.address.into_inner(),
            status: ticket.status.into_inner(),
            problem: outcome.as_ref().err().map(|failure| &*failure.reason),
        };
        let _ = self.record(Some(account), ended);
        outcome
    }

    fn record(&self, account: Option<&Account>, stage: Stage) -> io::Result<()> {
        let Self { gateway, number, kind, target, .. } = self;
        let (holder, grant) = (&gateway.holder, account.map(|account| &*account.name));
        (gateway.broker.recorder)(&Use { holder, number: *number, kind, grant, target, stage })
    }
}

impl Ticket<'_> {
    pub(crate) fn charge_sent(&self, bytes: usize) -> io::Result<()> {
        self.charge(&self.sent, bytes as u64)
    }

    pub(crate) fn charge_received(&self, bytes: usize) -> io::Result<()> {
        self.charge(&self.received, bytes as u64)
    }

    fn charge(&self, own: &AtomicU64, bytes: u64) -> io::Result<()> {
        let Account { usage, grant, .. } = self.account;
        self.account.check_not_revoked()?;
        if bytes > 0 && usage.bytes.fetch_add(bytes, SeqCst).saturating_add(bytes) > grant.max_bytes
        {
            return Err(self.account.out_of_bytes());
        }
        own.fetch_add(bytes, SeqCst);
        Ok(())
    }

    /// Connects, and registers the socket so that closing the gateway or revoking the grant shuts it
    /// down.
    pub(crate) fn connect(&self, destination: &Destination) -> io::Result<TcpStream> {
        let (socket, address) = self.account.dialer.connect(destination)?;
        if let Some(address) = address {
            self.address.get_or_init(|| address);
        }
        let copy = socket.try_clone()?;
        self.gateway.update(|state| {
            state.open.insert(self.number, Some((self.account.usage.clone(), copy)));
            self.account.check_not_revoked()?;
            if state.is_closed { Err(io::Error::other("the VM has ended")) } else { Ok(socket) }
        })
    }

    pub(crate) fn disconnect(&self) {
        self.gateway.update(|state| {
            if let Some(Some((_, socket))) = state.open.get(&self.number) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
    }

    /// Opens a metered connection for one request, with TLS for an `https` URL.
    pub(crate) fn open(
        &self,
        url: &Url,
        destination: &Destination,
    ) -> io::Result<Box<dyn Stream + '_>> {
        let (socket, timeout) = (self.connect(destination)?, Some(self.account.grant.timeout));
        socket.set_read_timeout(timeout).and(socket.set_write_timeout(timeout))?;
        match url.is_https {
            true => network::start_tls(self.metered(socket), &url.authority),
            false => Ok(Box::new(self.metered(socket))),
        }
    }

    pub(crate) fn metered<S>(&self, socket: S) -> Metered<'_, S> {
        Metered(self, socket)
    }
}

impl<S: Read> Read for Metered<'_, S> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.1.read(into)?;
        self.0.charge_received(count).map(|()| count)
    }
}

impl<S: Write> Write for Metered<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.charge_sent(bytes.len())?;
        self.1.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}
