//! One VM's way out: it reads a request, and finds the grant for it.

mod account;
mod broker;

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

pub(crate) use self::account::{Account, Ticket};
pub use self::broker::Broker;
use crate::connection::Client;
use crate::grant::Kind;
use crate::http::{Failure, MAX_HEAD_BYTES, MAX_HEADERS, Request};
use crate::{Connection, Holder, egress, function, lock, upstream};

/// Where the gateway is, on the guest's loopback.
pub const PORT: u16 = 7879;
/// That one VM has open at once. More wait in the guest.
pub const MAX_CONNECTIONS: usize = 64;
/// Each is recorded, so after this many a VM's gateway stops answering.
const MAX_REFUSALS: u64 = 1000;

const CALL: &str = "/call/";
const UPSTREAM: &str = "/upstream/";

/// The requests that [`Gateway::serve`] tells apart.
pub const ROUTES: [(&str, &str); 4] = [
    (CALL, "POST and a name: a host function"),
    (UPSTREAM, "a name and a path: an upstream"),
    ("http://", "egress, for one request"),
    ("CONNECT", "egress, as a tunnel"),
];

/// The bounds that no grant changes.
pub const LIMITS: [(&str, u64); 6] = [
    ("connections of a VM at once", MAX_CONNECTIONS as u64),
    ("bytes in a request's head", MAX_HEAD_BYTES as u64),
    ("headers", MAX_HEADERS as u64),
    ("calls of a VM at once", function::MAX_CALLS_OF_A_VM as u64),
    ("unfinished calls of a function", function::MAX_UNFINISHED as u64),
    ("refusals for a VM", MAX_REFUSALS),
];

/// The grants of one VM, and what it has used of them.
pub struct Gateway {
    pub(crate) broker: Arc<Broker>,
    pub(crate) holder: Holder,
    pub(crate) accounts: BTreeMap<String, Account>,
    attempts: AtomicU64,
    refusals: AtomicU64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) is_closed: bool,
    pub(crate) calls: usize,
    /// The uses that have not ended, by number, each with its socket once it has one.
    open: HashMap<u64, Option<TcpStream>>,
}

impl Gateway {
    /// Answers the one request on a connection. The caller then closes it.
    pub fn serve(self: &Arc<Self>, connection: &dyn Connection) {
        if self.refusals.load(Ordering::SeqCst) >= MAX_REFUSALS {
            return;
        }
        let mut client = Client::new(connection);
        if let Err(failure) = self.route(&mut client)
            && !client.has_answer
        {
            let _ = client.write_all(&failure.answer());
        }
    }

    fn route(self: &Arc<Self>, client: &mut Client) -> Result<(), Failure> {
        let refuse = |failure| self.attempt("unknown", "").refuse(None, failure);
        let request = Request::read(client).map_err(|error| {
            refuse(Failure::bad_request(format!("the request cannot be read: {error}")))
        })?;
        let target = request.target.clone();
        if request.method == "CONNECT" || !target.starts_with('/') {
            egress::serve(self, request, client)
        } else if let Some(name) = target.strip_prefix(CALL) {
            function::serve(self, name, &request, client)
        } else if let Some(rest) = target.strip_prefix(UPSTREAM) {
            upstream::serve(self, rest, request, client)
        } else {
            Err(refuse(Failure::new(404, "the gateway has only /call/ and /upstream/")))
        }
    }

    /// Ends its connections to servers, and waits a moment for their ends to be recorded.
    pub fn close(&self) {
        self.update(|state| {
            state.is_closed = true;
            state.open.values().flatten().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        });
        self.when(Duration::from_secs(1), |state| state.open.is_empty().then_some(()));
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut lock(&self.state));
        self.changed.notify_all();
        outcome
    }

    /// Calls `attempt` after each update until it gives something, or for `patience`.
    pub(crate) fn when<T>(
        &self,
        patience: Duration,
        mut attempt: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let must_wait = |state: &mut State| {
            found = attempt(state);
            found.is_none()
        };
        let waited = self.changed.wait_timeout_while(lock(&self.state), patience, must_wait);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        found
    }
}

fn local_url() -> String {
    format!("http://127.0.0.1:{PORT}")
}

/// Where a guest finds an upstream.
pub(crate) fn upstream_url(name: &str) -> String {
    format!("{}{UPSTREAM}{name}", local_url())
}

/// What tells a guest's programs of a grant.
fn variables(name: &str, kind: &Kind) -> Vec<(String, String)> {
    let mut all = vec![("ONCEVM_GATEWAY".to_owned(), local_url())];
    match kind {
        Kind::Function(_) => {}
        Kind::Upstream(server) => {
            let usual = format!("ONCEVM_URL_{}", name.to_uppercase().replace(['.', '-'], "_"));
            let names = [usual].into_iter().chain(server.url_env.clone());
            all.extend(names.map(|variable| (variable, upstream_url(name))));
        }
        Kind::Egress(_) => {
            let direct = "localhost,127.0.0.1,::1".to_owned();
            for (name, value) in
                [("HTTP_PROXY", local_url()), ("HTTPS_PROXY", local_url()), ("NO_PROXY", direct)]
            {
                all.extend([(name.to_lowercase(), value.clone()), (name.into(), value)]);
            }
        }
    }
    all
}
