//! The hosts and ports of an egress grant.

mod addresses;

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

pub use self::addresses::CLOSED_NETWORKS;
pub(crate) use self::addresses::is_public_name;
use self::addresses::{canonical, is_public};
use crate::GrantError;
use crate::http::Authority;

const WEB_PORTS: [u16; 2] = [80, 443];

/// Where a guest may connect.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Egress {
    rules: Vec<Rule>,
    private: Vec<IpNet>,
}

#[derive(Clone, Debug)]
struct Rule {
    host: Hosts,
    /// `None` matches any port.
    ports: Option<Vec<u16>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Hosts {
    Any,
    /// Subdomains: the suffix, with its leading dot.
    Subdomains(String),
    Exact(String),
}

impl Egress {
    /// Each entry is a name, `*.name`, an address or `*`, and then `:port`, `:*`, or nothing for 80
    /// and 443. An address that is not public is refused, unless it is listed.
    pub fn to(hosts: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, GrantError> {
        let rule = |text: &str| {
            let example = "such as example.com, *.example.com:8443, 10.0.0.5:5432, [::1]:80 or *";
            Rule::parse(text.trim())
                .ok_or_else(|| GrantError::new(format!("{text:?} is not a host {example}")))
        };
        let rules = hosts.into_iter().map(|text| rule(text.as_ref())).collect::<Result<_, _>>()?;
        Ok(Self { rules, private: Vec::new() })
    }

    /// Ports 80 and 443 of every public address.
    pub fn public_web() -> Self {
        let rules = vec![Rule { host: Hosts::Any, ports: Some(WEB_PORTS.into()) }];
        Self { rules, private: Vec::new() }
    }

    /// Allows the listed hosts to resolve into a non-public network, such as `10.1.0.0/16`.
    pub fn private(mut self, network: &str) -> Result<Self, GrantError> {
        let network = network.trim();
        let parsed = network.parse().or_else(|_| network.parse::<IpAddr>().map(IpNet::from));
        let problem =
            |_| GrantError::new(format!("{network:?} is not a network such as 10.1.0.0/16"));
        self.private.push(parsed.map_err(problem)?);
        Ok(self)
    }

    /// How specific the best matching rule is, or `None` if no rule matches. A lookup has no port.
    pub(crate) fn specificity(&self, host: &str, port: Option<u16>) -> Option<usize> {
        let specificity = |rule: &Rule| match &rule.host {
            Hosts::Any => Some(0),
            Hosts::Subdomains(suffix) => {
                (host.parse::<IpAddr>().is_err() && host.ends_with(suffix)).then_some(suffix.len())
            }
            Hosts::Exact(listed) => (listed == host).then_some(usize::MAX),
        };
        self.rules.iter().filter(|rule| rule.has_port(port)).filter_map(specificity).max()
    }

    /// Whether the rules allow this address. The addresses in `closed` count as private.
    pub(crate) fn allows(&self, address: IpAddr, port: Option<u16>, closed: &[IpAddr]) -> bool {
        let address = canonical(address);
        let itself = Hosts::Exact(address.to_string());
        (is_public(address) && !closed.contains(&address))
            || self.private.iter().any(|network| network.contains(&address))
            || self.rules.iter().any(|rule| rule.host == itself && rule.has_port(port))
    }

    /// The servers on the host's loopback that are listed by their addresses. Port 0 is every port.
    pub(crate) fn on_loopback(&self) -> impl Iterator<Item = SocketAddr> {
        let listed = self.rules.iter().filter_map(|rule| match &rule.host {
            Hosts::Exact(host) => Some((host.parse().ok().filter(IpAddr::is_loopback)?, rule)),
            _ => None,
        });
        listed.flat_map(|(address, rule)| {
            let ports = rule.ports.as_deref().unwrap_or(&[0]);
            ports.iter().map(move |port| SocketAddr::new(address, *port))
        })
    }
}

impl Rule {
    fn parse(text: &str) -> Option<Self> {
        // Replace the wildcard with a letter, so that the rest is validated like any other name.
        let substituted = text.strip_prefix('*').map(|rest| format!("a{rest}"));
        let (name, port) = Authority::split(substituted.as_deref().unwrap_or(text))?;
        let host = match substituted.as_ref().and(name.strip_prefix('a')) {
            None => Hosts::Exact(name.clone()),
            Some("") => Hosts::Any,
            Some(suffix) => suffix.starts_with('.').then(|| Hosts::Subdomains(suffix.into()))?,
        };
        let ports = match port {
            None => Some(WEB_PORTS.into()),
            Some("*") => None,
            Some(digits) => Some(vec![digits.parse().ok().filter(|port| *port > 0)?]),
        };
        Some(Self { host, ports })
    }

    fn has_port(&self, port: Option<u16>) -> bool {
        self.ports.as_ref().zip(port).is_none_or(|(ports, port)| ports.contains(&port))
    }
}
