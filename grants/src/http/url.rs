//! A strict URL parser, which accepts only forms that name a server unambiguously.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

const MAX_NAME_BYTES: usize = 253;

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Authority {
    /// A name in lower case without a final dot, or an address without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
}

#[derive(Clone, Debug)]
pub(crate) struct Url {
    pub(crate) is_https: bool,
    pub(crate) authority: Authority,
    /// With any query. It is empty or begins with a slash.
    pub(crate) path: String,
}

impl Authority {
    pub(crate) fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = Self::split(text)?;
        let number = |digits: &str| digits.parse().ok().filter(|_| !digits.starts_with('+'));
        Some(Self { host, port: port.map_or(default_port, number).filter(|port| *port > 0)? })
    }

    /// The host, and the text after its colon.
    pub(crate) fn split(text: &str) -> Option<(String, Option<&str>)> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, Some(port)),
            None => (text, None),
        };
        if let Some(address) = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            return Some((address.parse::<Ipv6Addr>().ok()?.to_canonical().to_string(), port));
        }
        let name = host.strip_suffix('.').unwrap_or(host);
        let is_name = name.len() <= MAX_NAME_BYTES && name.split('.').all(super::is_token);
        is_name.then(|| (name.to_ascii_lowercase(), port))
    }

    pub(crate) fn address(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl fmt::Display for Authority {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(formatter, "[{}]:{}", self.host, self.port),
            false => write!(formatter, "{}:{}", self.host, self.port),
        }
    }
}

impl Url {
    /// Rejects a URL with a user, a password or a fragment.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split_once("://")?;
        let is_https = scheme.eq_ignore_ascii_case("https");
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#');
        let authority = Authority::parse(authority, Some(if is_https { 443 } else { 80 }))?;
        let path = if path.starts_with('?') { format!("/{path}") } else { path.into() };
        let is_http = is_https || scheme.eq_ignore_ascii_case("http");
        (is_plain && is_http).then_some(Self { is_https, authority, path })
    }

    /// The value of its `Host` header.
    pub(crate) fn host(&self) -> String {
        let full = self.authority.to_string();
        full.strip_suffix(if self.is_https { ":443" } else { ":80" }).unwrap_or(&full).into()
    }
}
