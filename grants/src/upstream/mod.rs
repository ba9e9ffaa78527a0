//! An operator's server, to which the host adds a credential.

mod path;

use std::io::{BufRead, BufReader};

use crate::connection::Client;
use crate::gateway::{Gateway, Ticket, upstream_url};
use crate::grant::Kind;
use crate::http::{self, Body, Failure, Request, Response, Url, is_token};
use crate::network::{self, Stream};
use crate::secret::Censor;
use crate::{GrantError, Secret};

/// With these, a server might take the request for another, or split an echo of the secret.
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

/// A server that the operator trusts with a secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct Upstream {
    pub(crate) url: Url,
    /// Methods and paths.
    pub(crate) rules: Vec<(String, String)>,
    pub(crate) url_env: Option<String>,
    headers: Vec<(String, Secret)>,
}

type Answer<'a> = (Response, Body<BufReader<Box<dyn Stream + 'a>>>);

impl Upstream {
    /// An `http` or `https` URL, to which the guest's paths are added. It allows no request yet.
    pub fn new(url: &str) -> Result<Self, GrantError> {
        // It is not quoted, since it may hold a password.
        let problem = "the URL must be http:// or https://, with no user, password or fragment";
        let url = Url::parse(url.trim()).ok_or_else(|| GrantError(problem.into()))?;
        Ok(Self { url, rules: Vec::new(), url_env: None, headers: Vec::new() })
    }

    /// Allows a method, or `*` for any, on a path below the URL. A final `*` matches any ending.
    pub fn allow(mut self, method: &str, path: &str) -> Result<Self, GrantError> {
        let fixed = path.strip_suffix('*').unwrap_or(path);
        let is_path =
            fixed.starts_with('/') && !fixed.contains(['*', '?', ' ']) && path::is_plain(fixed);
        if !(is_path && (is_token(method) || method == "*")) {
            let example = "a method and a path such as GET /items/*";
            return Err(GrantError(format!("{:?} is not {example}", format!("{method} {path}"))));
        }
        self.rules.push((method.to_ascii_uppercase(), path.into()));
        Ok(self)
    }

    /// Sends this header with every request, in place of any that the guest has set.
    pub fn header(mut self, name: &str, mut secret: Secret) -> Result<Self, GrantError> {
        if !is_token(name) || secret.prefix.contains(char::is_control) {
            return Err(GrantError(
                "a header's name or prefix has a character that it cannot".into(),
            ));
        }
        if secret.prefix.ends_with(|last: char| last.is_ascii_alphanumeric()) {
            secret.prefix.push(' ');
        }
        self.headers.push((name.into(), secret));
        Ok(self)
    }

    /// One more variable for its URL in the guest, such as one that a client library reads.
    pub fn url_env(self, name: &str) -> Result<Self, GrantError> {
        match is_token(name) {
            true => Ok(Self { url_env: Some(name.into()), ..self }),
            false => Err(GrantError(format!("{name:?} cannot be a variable's name"))),
        }
    }

    fn check(&self, method: &str, path: &str) -> Result<(), Failure> {
        let allows = |(verb, pattern): &(String, String)| {
            // TRACE would echo the credential.
            let is_any =
                verb == "*" && is_token(method) && !method.to_uppercase().starts_with("TRAC");
            (verb == method || is_any)
                && pattern
                    .strip_suffix('*')
                    .map_or(pattern == path, |start| path.starts_with(start))
        };
        if !path::is_plain(path) {
            Err(Failure::forbidden("the path could be read as another"))
        } else if !self.rules.iter().any(allows) {
            Err(Failure::forbidden(format!("the grant does not allow {method:.20} {path:.200}")))
        } else {
            Ok(())
        }
    }

    /// Sends a request with the secrets. The answer must pass through the censor.
    pub(crate) fn send<'a>(
        &self,
        ticket: &'a Ticket,
        path: &str,
        request: &mut Request,
        body: impl BufRead,
    ) -> Result<(Answer<'a>, Censor), Failure> {
        request.headers.remove(|name| {
            DROPPED_HEADERS.iter().any(|start| name.starts_with(start))
                || self
                    .headers
                    .iter()
                    .any(|ours| ours.0.replace('_', "-").eq_ignore_ascii_case(name))
        });
        request.headers.add("Accept-Encoding", "identity");
        let mut censor = Censor::default();
        for (name, secret) in &self.headers {
            let value =
                secret.read().map_err(|_| Failure::new(502, "the host cannot read its secret"))?;
            request.headers.add(name, format!("{}{value}", secret.prefix));
            censor.add(&value);
        }
        let base = if path.is_empty() { &self.url.path } else { self.base_path() };
        let url = Url { path: format!("{base}{path}"), ..self.url.clone() };
        let addresses = network::resolve(&*ticket.gateway.broker.network, &url.authority)?;
        let answer = http::send_request(ticket.open(&url, &addresses)?, &url, request, body)?;
        ticket.status.get_or_init(|| answer.0.status);
        if answer
            .0
            .headers
            .values("content-encoding")
            .any(|it| !it.eq_ignore_ascii_case(b"identity"))
        {
            return Err(Failure::new(
                502,
                "the server compressed its answer, which hides what it holds",
            ));
        }
        Ok((answer, censor))
    }

    fn base_path(&self) -> &str {
        self.url.path.trim_end_matches('/')
    }

    /// The host follows no redirect. The guest may follow one that stays here, through the gateway.
    fn below_base(&self, location: &[u8]) -> Option<String> {
        let location = str::from_utf8(location).ok()?;
        let is_here =
            |url: &Url| (url.is_https, &url.authority) == (self.url.is_https, &self.url.authority);
        let path = match location.starts_with('/') && !location.starts_with("//") {
            true => location.into(),
            false => Url::parse(location).filter(is_here)?.path,
        };
        path.strip_prefix(self.base_path()).filter(|rest| rest.starts_with('/')).map(String::from)
    }
}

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
    attempt.carry_out(
        account,
        || server.check(&method, path),
        |ticket, ()| {
            client.invite_body(&request)?;
            let ((mut response, body), censor) =
                server.send(ticket, &target, &mut request, &mut *client)?;
            // A cookie can be as good as the credential.
            response.headers.remove(|name| name == "set-cookie");
            for (name, value) in &mut response.headers.0 {
                if name.eq_ignore_ascii_case("location")
                    && let Some(path) = server.below_base(value)
                {
                    *value = (upstream_url(&account.name) + &path).into();
                }
            }
            Ok(http::relay_response(&request, (response, body), censor, client)?)
        },
    )
}
