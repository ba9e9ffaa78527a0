//! The hosts and ports of an egress grant.

use std::net::IpAddr;

use ipnet::IpNet;

use super::addresses::{is_public, unwrapped};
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
    /// `None` is any.
    ports: Option<Vec<u16>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Hosts {
    Any,
    /// The ending, with its dot.
    Below(String),
    Exactly(String),
}

impl Egress {
    /// Each entry is a name, `*.name`, an address or `*`, and then `:port`, `:*`, or nothing for 80
    /// and 443. An address that is not public is refused, unless it is listed.
    pub fn to(hosts: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, GrantError> {
        let rule = |text: &str| {
            let example = "such as example.com, *.example.com:8443, 10.0.0.5:5432, [::1]:80 or *";
            Rule::parse(text.trim())
                .ok_or_else(|| GrantError(format!("{text:?} is not a host {example}")))
        };
        let rules = hosts.into_iter().map(|text| rule(text.as_ref())).collect::<Result<_, _>>()?;
        Ok(Self { rules, private: Vec::new() })
    }

    /// Ports 80 and 443 of every public address.
    pub fn public_web() -> Self {
        let rules = vec![Rule { host: Hosts::Any, ports: Some(WEB_PORTS.into()) }];
        Self { rules, private: Vec::new() }
    }

    /// Lets its hosts have addresses in a network that is not public, such as `10.1.0.0/16`.
    pub fn private(mut self, network: &str) -> Result<Self, GrantError> {
        let network = network.trim();
        let parsed = network.parse().or_else(|_| network.parse::<IpAddr>().map(IpNet::from));
        let problem = |_| GrantError(format!("{network:?} is not a network such as 10.1.0.0/16"));
        self.private.push(parsed.map_err(problem)?);
        Ok(self)
    }

    /// `None` if no rule lists it. A rule that says more of its name gives more.
    pub(super) fn closeness(&self, server: &Authority) -> Option<usize> {
        let closeness = |rule: &Rule| match &rule.host {
            Hosts::Any => Some(0),
            Hosts::Below(ending) => (server.address().is_none() && server.host.ends_with(ending))
                .then_some(ending.len()),
            Hosts::Exactly(host) => (*host == server.host).then_some(usize::MAX),
        };
        self.rules.iter().filter(|rule| rule.has_port(server.port)).filter_map(closeness).max()
    }

    /// The addresses in `closed` count as private.
    pub(super) fn admits(&self, address: IpAddr, port: u16, closed: &[IpAddr]) -> bool {
        let address = unwrapped(address);
        let itself = Hosts::Exactly(address.to_string());
        (is_public(address) && !closed.contains(&address))
            || self.private.iter().any(|network| network.contains(&address))
            || self.rules.iter().any(|rule| rule.host == itself && rule.has_port(port))
    }
}

impl Rule {
    fn parse(text: &str) -> Option<Self> {
        // A letter takes the place of the star, so that the rest is checked as any name is.
        let stand_in = text.strip_prefix('*').map(|rest| format!("a{rest}"));
        let (name, port) = Authority::split(stand_in.as_deref().unwrap_or(text))?;
        let host = match stand_in.as_ref().and(name.strip_prefix('a')) {
            None => Hosts::Exactly(name.clone()),
            Some("") => Hosts::Any,
            Some(ending) => ending.starts_with('.').then(|| Hosts::Below(ending.into()))?,
        };
        let ports = match port {
            None => Some(WEB_PORTS.into()),
            Some("*") => None,
            Some(digits) => Some(vec![digits.parse().ok().filter(|port| *port > 0)?]),
        };
        Some(Self { host, ports })
    }

    fn has_port(&self, port: u16) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }
}
