//! Reads a guest's request, and dispatches it to the handler for its kind of grant.

mod egress;
mod function;
mod upstream;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::Connection;
use crate::connection::Client;
use crate::gateway::{Gateway, MAX_REFUSALS};
use crate::http::{Failure, MAX_HEAD_BYTES, MAX_HEADERS, Request};
use crate::routes::{CALL, UPSTREAM};

/// The maximum number of open connections per VM. Further ones wait in the guest.
pub const MAX_CONNECTIONS: usize = 64;

/// The fixed limits, which apply to every grant.
pub const LIMITS: [(&str, u64); 6] = [
    ("connections of a VM at once", MAX_CONNECTIONS as u64),
    ("bytes in a request's head", MAX_HEAD_BYTES as u64),
    ("headers", MAX_HEADERS as u64),
    ("calls of a VM at once", function::MAX_CALLS_PER_VM as u64),
    ("unfinished calls of a function", function::MAX_UNFINISHED as u64),
    ("refusals for a VM", MAX_REFUSALS),
];

impl Gateway {
    /// Answers the one request on a connection. The caller then closes it.
    pub fn serve(self: &Arc<Self>, connection: &dyn Connection) {
        if !self.answers() {
            return;
        }
        let mut client = Client::new(connection);
        if let Err(failure) = self.route(&mut client)
            && !client.has_responded
        {
            let _ = client.write_all(&failure.response());
        }
    }

    /// Joins `connection` to the `HOST:PORT` in `target`, if egress allows that, and calls
    /// `on_connected` before any byte passes. The caller then closes it.
    pub fn connect(&self, target: &[u8], connection: &dyn Connection, on_connected: impl FnOnce()) {
        if self.answers() {
            // The reason is in the record. The program learns only that it could not connect.
            let _ = egress::connect(self, target, &mut Client::new(connection), on_connected);
        }
    }

    /// Whether egress allows this name, and it has an address that may be reached.
    pub fn look_up(&self, name: &[u8]) -> bool {
        self.answers() && egress::look_up(self, name).is_ok()
    }

    fn answers(&self) -> bool {
        self.refusals.load(Ordering::SeqCst) < MAX_REFUSALS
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
}
