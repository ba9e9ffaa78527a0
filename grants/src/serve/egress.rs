//! An HTTP proxy that connects only to addresses that it has checked.

use std::io::{self, BufRead, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::thread;

use crate::connection::Client;
use crate::gateway::Gateway;
use crate::gateway::ticket::Ticket;
use crate::grant::Kind;
use crate::http::{self, Authority, CHUNK_BYTES, Failure, Request, Url};
use crate::network;
use crate::secret::Redactor;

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
    let attempt = gateway.attempt("egress", &server.to_string());
    let matching = attempt.accounts.values().filter_map(|account| match &account.grant.kind {
        Kind::Egress(rules) => Some((rules.specificity(&server)?, account, rules)),
        _ => None,
    });
    // Match before resolving the name, since even a DNS lookup can leak data.
    let Some((specificity, account, rules)) = matching.max_by_key(|it| it.0) else {
        return Err(attempt.refuse(None, Failure::forbidden(format!("no grant allows {server}"))));
    };
    let check = || {
        let mut addresses = network::resolve(&*gateway.broker.network, &server)?;
        // An external firewall does not see the host's connections to itself, so `*` does not allow
        // the host's own addresses. Only a rule that names the host does.
        let own =
            if specificity == 0 { gateway.broker.network.own_addresses()? } else { Vec::new() };
        addresses.retain(|address| rules.allows(address.ip(), server.port, &own));
        let refusal = || Failure::forbidden(format!("{server} has no public address"));
        (!addresses.is_empty()).then_some(addresses).ok_or_else(refusal)
    };
    attempt.execute(account, check, |ticket, addresses| {
        let Some(url) = url else { return Ok(tunnel_to(&addresses, ticket, client)?) };
        let socket = ticket.open(&url, &addresses)?;
        client.send_continue(&request)?;
        let response = http::send_request(socket, &url, &mut request, &mut *client)?;
        ticket.status.get_or_init(|| response.0.status);
        Ok(http::relay_response(&request, response, Redactor::default(), client)?)
    })
}

fn tunnel_to(addresses: &[SocketAddr], ticket: &Ticket, client: &mut Client) -> io::Result<()> {
    let (socket, connection) = (ticket.connect(addresses)?, client.connection);
    client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")?;
    let abort = |_: &io::Error| {
        connection.abort();
        ticket.disconnect();
    };
    let download = || -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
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
