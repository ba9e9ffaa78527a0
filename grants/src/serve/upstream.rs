//! Forwards requests to an upstream, with its secrets added.

use std::io::{BufRead, BufReader};

use crate::Upstream;
use crate::connection::Client;
use crate::gateway::Gateway;
use crate::gateway::ticket::Ticket;
use crate::grant::Kind;
use crate::http::{self, Body, Failure, Request, Response, Url};
use crate::network::Stream;
use crate::routes::upstream_url;
use crate::secret::Redactor;

/// Header name prefixes that could make a server reinterpret the request, or split or encode an
/// echo of the secret.
const DROPPED_HEADERS: [&str; 11] = [
    "accept-encoding",
    "destination",
    "forwarded",
    "if-range",
    "max-forwards",
    "range",
    "x-forwarded-",
    "x-http-method",
    "x-method-override",
    "x-original-",
    "x-rewrite-url",
];

type Reply<'a> = (Response, Body<BufReader<Box<dyn Stream + 'a>>>);

/// `rest` is the grant's name, and then the path and the query.
pub(crate) fn serve(
    gateway: &Gateway,
    rest: &str,
    mut request: Request,
    client: &mut Client,
) -> Result<(), Failure> {
    let (name, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let target = format!("/{}", rest.strip_prefix('/').unwrap_or(rest));
    let (method, path) = (request.method.clone(), target.split('?').next().unwrap_or_default());
    let attempt = gateway.attempt("upstream", &format!("{name:.64} {method:.20} {path}"));
    let (account, server) = attempt.find(name, |grant| match &grant.kind {
        Kind::Upstream(server) => Some(server),
        _ => None,
    })?;
    let check = || server.check(&method, path);
    attempt.execute(account, check, |ticket, ()| {
        client.send_continue(&request)?;
        let ((mut response, body), redactor) =
            server.send(ticket, &target, &mut request, &mut *client)?;
        // A cookie can be as good as the credential.
        response.headers.remove(|name| name == "set-cookie");
        let for_guest = |url: &str| Some(upstream_url(&account.name) + &server.below_base(url)?);
        for (name, value) in &mut response.headers.0 {
            let Ok(text) = str::from_utf8(value) else { continue };
            let rewritten = match &*name.to_ascii_lowercase() {
                "location" | "content-location" => for_guest(text),
                "link" => Some(rewrite_links(text, for_guest)),
                _ => None,
            };
            if let Some(text) = rewritten {
                *value = text.into();
            }
        }
        Ok(http::relay_response(&request, (response, body), redactor, client)?)
    })
}

/// Replaces each target in a `Link` header: what is in angle brackets, outside of quotes (RFC 8288).
fn rewrite_links(header: &str, rewrite: impl Fn(&str) -> Option<String>) -> String {
    let (mut rewritten, mut rest, mut is_quoted) = (String::new(), header.chars(), false);
    while let Some(next) = rest.next() {
        rewritten.push(next);
        match (next, is_quoted) {
            ('"', _) => is_quoted = !is_quoted,
            ('\\', true) => rewritten.extend(rest.next()),
            ('<', false) => {
                let text = rest.as_str();
                let (target, after) = text.split_at(text.find('>').unwrap_or(text.len()));
                rewritten += rewrite(target).as_deref().unwrap_or(target);
                rest = after.chars();
            }
            _ => {}
        }
    }
    rewritten
}

impl Upstream {
    /// Sends a request with the secrets added. The response must go through the returned redactor.
    pub(crate) fn send<'a>(
        &self,
        ticket: &'a Ticket,
        path: &str,
        request: &mut Request,
        body: impl BufRead,
    ) -> Result<(Reply<'a>, Redactor), Failure> {
        request.headers.remove(|name| DROPPED_HEADERS.iter().any(|start| name.starts_with(start)));
        for (ours, _) in &self.headers {
            request.headers.remove(|name| ours.replace('_', "-").eq_ignore_ascii_case(name));
        }
        request.headers.add("Accept-Encoding", "identity");
        let mut redactor = Redactor::default();
        for (name, secret) in &self.headers {
            let value =
                secret.read().map_err(|_| Failure::new(502, "the host cannot read its secret"))?;
            request.headers.add(name, format!("{}{value}", secret.prefix));
            redactor.add(&value);
        }
        let base = if path.is_empty() { &self.url.path } else { self.base_path() };
        let url = Url { path: format!("{base}{path}"), ..self.url.clone() };
        let socket = ticket.open(&url, &ticket.account.dialer.locate(&url.authority)?)?;
        let (response, body) = http::send_request(socket, &url, request, body)?;
        ticket.status.get_or_init(|| response.status);
        let is_encoded = |coding: &[u8]| !coding.eq_ignore_ascii_case(b"identity");
        if response.headers.values("content-encoding").any(is_encoded) {
            let reason = "the server compressed its answer, which hides what it holds";
            return Err(Failure::new(502, reason));
        }
        Ok(((response, body), redactor))
    }

    fn base_path(&self) -> &str {
        self.url.path.trim_end_matches('/')
    }

    /// Maps a redirect or a link to a path below the base URL, so that the guest can follow it through the
    /// gateway. The host never follows redirects.
    fn below_base(&self, location: &str) -> Option<String> {
        let is_here =
            |url: &Url| (url.is_https, &url.authority) == (self.url.is_https, &self.url.authority);
        let path = match location.starts_with('/') && !location.starts_with("//") {
            true => location.into(),
            false => Url::parse(location).filter(is_here)?.path,
        };
        path.strip_prefix(self.base_path())
            .filter(|rest| rest.starts_with(['/', '?']))
            .map(String::from)
    }
}
