//! Lookups, connections and an HTTP proxy, which reach only addresses that have been checked.

use std::io::{self, BufRead, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use crate::Egress;
use crate::connection::Client;
use crate::egress::is_public_name;
use crate::gateway::Gateway;
use crate::gateway::account::Account;
use crate::gateway::ticket::{Attempt, LOOKUP, Ticket};
use crate::grant::Kind;
use crate::http::{self, Authority, Failure, Request, Url};
use crate::network::Destination;
use crate::secret::Redactor;

/// Much of the guest's work goes by the message. With its header, this fits the guest's window.
const RELAY_BYTES: usize = 250 << 10;

/// A grant that lists a server.
struct Match<'a> {
    specificity: usize,
    account: &'a Account,
    rules: &'a Egress,
}

pub(crate) fn serve(
    gateway: &Gateway,
    mut request: Request,
    client: &mut Client,
) -> Result<(), Failure> {
    let url =
        Url::parse(&request.target).filter(|url| !url.is_https && request.method != "CONNECT");
    let tunnel = || Authority::parse(&request.target, None).filter(|_| request.method == "CONNECT");
    let Some(server) = url.as_ref().map(|url| url.authority.clone()).or_else(tunnel) else {
        let advice = "ask for an http:// URL without a user, or to CONNECT to a host and a port";
        return Err(gateway.attempt("egress", "").refuse(None, Failure::bad_request(advice)));
    };
    if_allowed(gateway, &server, |ticket, destination| {
        let Some(url) = url else {
            let socket = ticket.connect(&destination)?;
            client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")?;
            return Ok(relay(socket, ticket, client)?);
        };
        let socket = ticket.open(&url, &destination)?;
        client.send_continue(&request)?;
        let response = http::send_request(socket, &url, &mut request, &mut *client)?;
        ticket.status.get_or_init(|| response.0.status);
        Ok(http::relay_response(&request, response, Redactor::default(), client)?)
    })
}

pub(crate) fn connect(
    gateway: &Gateway,
    target: &[u8],
    client: &mut Client,
    on_connected: impl FnOnce(),
) -> Result<(), Failure> {
    let Some(server) = str::from_utf8(target).ok().and_then(|it| Authority::parse(it, None)) else {
        let failure = Failure::bad_request("the destination is not a host and a port");
        return Err(gateway.attempt("egress", "").refuse(None, failure));
    };
    if_allowed(gateway, &server, |ticket, destination| {
        let socket = ticket.connect(&destination)?;
        on_connected();
        Ok(relay(socket, ticket, client)?)
    })
}

/// Succeeds if a connection to some port of this name could.
pub(crate) fn look_up(gateway: &Gateway, name: &[u8]) -> Result<(), Failure> {
    let Some((host, None)) = str::from_utf8(name).ok().and_then(Authority::split) else {
        let failure = Failure::bad_request("that is not a host's name");
        return Err(gateway.attempt(LOOKUP, "").refuse(None, failure));
    };
    let attempt = gateway.attempt(LOOKUP, &host);
    let matches = Vec::from_iter(matches(&attempt, &host, None));
    let Some(Match { account, .. }) = matches.iter().max_by_key(|it| it.specificity) else {
        return Err(attempt.refuse(None, Failure::forbidden(format!("no grant allows {host}"))));
    };
    let check = || {
        let server = Authority { host, port: 0 };
        let destination = account.dialer.locate(&server)?;
        for found in &matches {
            if found.filter(destination.clone(), None)?.is_some() {
                return Ok(());
            }
        }
        Err(Failure::forbidden(format!("{} has no public address", server.host)))
    };
    attempt.execute(account, check, |_, ()| Ok(()))
}

/// Runs `work` as one use of the grant that lists `server` most exactly.
fn if_allowed(
    gateway: &Gateway,
    server: &Authority,
    work: impl FnOnce(&Ticket, Destination) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (attempt, port) = (gateway.attempt("egress", &server.to_string()), Some(server.port));
    let Some(found) = matches(&attempt, &server.host, port).max_by_key(|it| it.specificity) else {
        return Err(attempt.refuse(None, Failure::forbidden(format!("no grant allows {server}"))));
    };
    let check = || {
        let allowed = found.filter(found.account.dialer.locate(server)?, port)?;
        allowed.ok_or_else(|| Failure::forbidden(format!("{server} has no public address")))
    };
    attempt.execute(found.account, check, work)
}

/// This comes before the name is resolved, since even a DNS lookup can leak data.
fn matches<'a>(
    attempt: &'a Attempt,
    host: &str,
    port: Option<u16>,
) -> impl Iterator<Item = Match<'a>> {
    attempt.accounts.values().filter_map(move |account| match &account.grant.kind {
        Kind::Egress(rules) => {
            Some(Match { specificity: rules.specificity(host, port)?, account, rules })
        }
        _ => None,
    })
}

impl Match<'_> {
    /// Keeps the addresses that the grant allows. `None` if there are none.
    fn filter(&self, mut to: Destination, port: Option<u16>) -> io::Result<Option<Destination>> {
        let is_wildcard = self.specificity == 0;
        let Some(addresses) = &mut to.addresses else {
            return Ok((!is_wildcard || is_public_name(&to.server.host)).then_some(to));
        };
        // An external firewall does not see the host's connections to itself, so `*` does not allow
        // the host's own addresses. Only a rule that names the host does.
        let own =
            if is_wildcard { self.account.dialer.network.own_addresses()? } else { Vec::new() };
        addresses.retain(|address| self.rules.allows(address.ip(), port, &own));
        Ok((!addresses.is_empty()).then_some(to))
    }
}

/// Carries bytes both ways until each direction has ended, or one fails.
fn relay(socket: TcpStream, ticket: &Ticket, client: &mut Client) -> io::Result<()> {
    let connection = client.connection;
    let abort = |_: &io::Error| {
        connection.abort();
        ticket.disconnect();
    };
    let download = || -> io::Result<()> {
        let mut buffer = vec![0; RELAY_BYTES];
        while let count @ 1.. = ticket.metered(&socket).read(&mut buffer)? {
            connection.send(buffer.get(..count).unwrap_or_default())?;
        }
        connection.end_sending();
        Ok(())
    };
    let mut upload = || -> io::Result<()> {
        while let bytes @ [_, ..] = client.fill_buf()? {
            let count = ticket.metered(&socket).write(bytes)?;
            client.consume(count);
        }
        // It fails only if the server has gone.
        let _ = socket.shutdown(Shutdown::Write);
        Ok(())
    };
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("oncevm-gateway".into());
        let downloading = builder.spawn_scoped(scope, || download().inspect_err(abort))?;
        let uploaded = upload().inspect_err(abort);
        downloading.join().unwrap_or(Ok(())).and(uploaded)
    })
}
