//! The operator's HTTP proxy, through which the host reaches servers.

use std::fmt;
use std::io::{self, BufReader, Write};
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use crate::http::{Authority, Response, Url};
use crate::{GrantError, Secret};

/// The proxy answers only once it has connected.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// An HTTP proxy that the host asks for each connection, with `CONNECT`.
///
/// By default the host still resolves names, and gives the proxy only addresses that it has checked.
/// The host's loopback is always reached directly.
#[derive(Clone)]
#[must_use]
pub struct Proxy {
    pub(crate) server: Authority,
    credentials: Option<Secret>,
    exceptions: Vec<Exception>,
    resolves_names: bool,
}

#[derive(Clone)]
enum Exception {
    /// A name and its subdomains.
    Domain(String),
    Network(IpNet),
}

impl Proxy {
    /// The URL is `http://HOST[:PORT]`, and may have a percent-encoded `USER:PASSWORD@`.
    pub fn new(url: &str) -> Result<Self, GrantError> {
        // It may have a password, so no message quotes it.
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err(GrantError::new("a proxy's URL must begin with http://"));
        }
        let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
        let url = Url::parse(&format!("http://{rest}")).filter(|url| url.path.len() <= 1);
        let url = url.ok_or(GrantError::new("a proxy's URL is like http://proxy.example:3128"))?;
        let credentials = login.map(|login| {
            let text = percent_decode_str(login).decode_utf8();
            let text = text.map_err(|_| GrantError::new("a proxy's login must be UTF-8"))?;
            Secret::new(if login.contains(':') { text } else { text + ":" })
        });
        Ok(Self {
            server: url.authority,
            credentials: credentials.transpose()?,
            exceptions: Vec::new(),
            resolves_names: false,
        })
    }

    /// Logs in with Basic authentication. The secret is `USER:PASSWORD`.
    pub fn credentials(self, login: Secret) -> Result<Self, GrantError> {
        if !login.read().is_ok_and(|text| text.contains(':')) {
            return Err(GrantError::new("a proxy's credentials are USER:PASSWORD"));
        }
        Ok(Self { credentials: Some(login), ..self })
    }

    /// Reaches these directly: a name with its subdomains, an address, or a network such as
    /// `10.0.0.0/8`. An exception allows nothing that a grant does not.
    pub fn except(
        mut self,
        hosts: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, GrantError> {
        for host in hosts {
            let host = host.as_ref().trim();
            let example = "such as example.com, 10.0.0.5 or 10.0.0.0/8";
            let problem = || GrantError::new(format!("{host:?} is not an exception {example}"));
            self.exceptions.push(Exception::parse(host).ok_or_else(problem)?);
        }
        Ok(self)
    }

    /// Gives the proxy names in place of addresses, for a host that cannot resolve them or a proxy
    /// that filters by name. **The proxy must then refuse the addresses that guests may not reach**,
    /// since the host never sees them.
    pub fn resolves_names(self, resolves: bool) -> Self {
        Self { resolves_names: resolves, ..self }
    }

    /// Whether the proxy gets this name, so that the host does not resolve it.
    pub(crate) fn resolves(&self, host: &str) -> bool {
        self.resolves_names && host.parse::<IpAddr>().is_err() && !self.excepts_name(host)
    }

    /// Whether a connection to this address of `host` goes through the proxy.
    pub(crate) fn carries(&self, host: &str, address: IpAddr) -> bool {
        let address = address.to_canonical();
        let has_it = |it: &Exception| matches!(it, Exception::Network(it) if it.contains(&address));
        // At the proxy, these would be its own.
        let is_local = address.is_loopback() || address.is_unspecified();
        !is_local && !self.excepts_name(host) && !self.exceptions.iter().any(has_it)
    }

    fn excepts_name(&self, host: &str) -> bool {
        let is_in = |domain: &str| {
            host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        let has_it = |it: &Exception| matches!(it, Exception::Domain(domain) if is_in(domain));
        is_in("localhost") || self.exceptions.iter().any(has_it)
    }

    /// Makes `socket`, which leads to the proxy, a tunnel to `target`.
    pub(crate) fn open_tunnel(&self, mut socket: &TcpStream, target: &str) -> io::Result<()> {
        let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
        if let Some(login) = &self.credentials {
            let login =
                login.read().map_err(|_| io::Error::other("its credentials are unreadable"));
            request +=
                &format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login?));
        }
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        socket.write_all((request + "\r\n").as_bytes())?;
        // A byte at a time, since the server's first bytes may follow at once.
        let response = Response::read(&mut BufReader::with_capacity(1, socket), "CONNECT")?;
        // The guest learns only the status, since the rest could quote the credentials.
        match response.status {
            200..300 => socket.set_read_timeout(None),
            status => Err(io::Error::other(format!("it answered {status}"))),
        }
    }
}

impl Exception {
    fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
        if let Ok(network) = bare.parse().or_else(|_| bare.parse::<IpAddr>().map(IpNet::from)) {
            return Some(Self::Network(network));
        }
        let domain = text.strip_prefix("*.").or(text.strip_prefix('.')).unwrap_or(text);
        let (domain, None) = Authority::split(domain)? else { return None };
        Some(Self::Domain(domain))
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Proxy").field("server", &self.server).finish_non_exhaustive()
    }
}
