//! The guest's name server. It asks the host whether a name is allowed, and answers with an address
//! that stands for that name.

mod message;
mod names;
mod system;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};

use oncevm_protocol::Tag;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use self::message::{A, AAAA, Answer, PTR, Query};
use self::names::Names;
pub(crate) use self::system::configure_system;
use crate::events::{self, EventSet, Watched};
use crate::sys::{self, ReturnPath};

/// As with systemd's, which leaves 127.0.0.1 to a program's own server.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
const PORT: u16 = 53;
/// Of queries that wait for the host. More are dropped, and their senders ask again.
const MAX_WAITING: usize = 512;
const MAX_READS_PER_TURN: usize = 16;

pub(crate) struct Resolver {
    /// On [`ADDRESS`], and with egress also on every other address.
    sockets: Vec<Watched>,
    has_egress: bool,
    names: Names,
    /// By name.
    lookups: BTreeMap<String, Lookup>,
}

#[derive(Default)]
struct Lookup {
    /// Once the host has been asked.
    tag: Option<Tag>,
    queries: Vec<Received>,
}

struct Received {
    query: Query,
    socket: usize,
    path: ReturnPath,
}

impl Resolver {
    /// It answers without egress too, since some resolvers would wait seconds for a closed port.
    pub(crate) fn new() -> io::Result<Self> {
        let sockets = vec![open(ADDRESS.to_ipv6_mapped())?];
        Ok(Self { sockets, has_egress: false, names: Names::default(), lookups: BTreeMap::new() })
    }

    pub(crate) fn set_egress(&mut self, has_egress: bool) {
        self.has_egress = has_egress;
        self.names.forget_what_is_allowed();
        if !has_egress {
            for lookup in std::mem::take(&mut self.lookups).into_values() {
                self.answer_all(lookup, Answer::NoSuchName);
            }
        } else if self.sockets.len() == 1 {
            // For programs that name a server of their own. One in the guest may have the port.
            self.sockets.extend(open(Ipv6Addr::UNSPECIFIED));
        }
    }

    pub(crate) fn name_of(&self, address: IpAddr) -> Option<&str> {
        if let IpAddr::V4(address) = address { self.names.name_of(address) } else { None }
    }

    /// Reads all that has come, so that a name's two queries make one lookup.
    pub(crate) fn advance(&mut self, buffer: &mut [u8]) {
        for socket in 0..self.sockets.len() {
            for _ in 0..MAX_READS_PER_TURN {
                let watched = &mut self.sockets[socket];
                if !watched.is_readable() {
                    break;
                }
                match ReturnPath::receive(&watched.file, buffer) {
                    Ok((count, path)) => {
                        if let Some(query) = Query::parse(&buffer[..count]) {
                            self.take(Received { query, socket, path });
                        }
                    }
                    Err(_) => _ = watched.wait_for(EventSet::IN),
                }
            }
            if self.sockets[socket].is_readable() {
                events::run_again();
            }
        }
    }

    /// The next name to ask the host about, which will answer under `tag`.
    pub(crate) fn next_lookup(&mut self, tag: Tag) -> Option<&str> {
        let (name, lookup) = self.lookups.iter_mut().find(|(_, it)| it.tag.is_none())?;
        lookup.tag = Some(tag);
        Some(name)
    }

    /// Returns whether the tag is a lookup's.
    pub(crate) fn finish(&mut self, tag: Tag, is_allowed: bool) -> bool {
        let found = self.lookups.extract_if(.., |_, it| it.tag == Some(tag)).next();
        let Some((name, lookup)) = found else { return false };
        let answer = match is_allowed.then(|| self.names.allow(&name)) {
            Some(Some(address)) => Answer::Address(address.into()),
            Some(None) => Answer::Failure,
            None => Answer::NoSuchName,
        };
        self.answer_all(lookup, answer);
        true
    }

    /// A copy's host has heard of none of them.
    pub(crate) fn ask_again(&mut self) {
        for lookup in self.lookups.values_mut() {
            lookup.tag = None;
        }
    }

    fn take(&mut self, received: Received) {
        let Query { name, kind, .. } = &received.query;
        let answer = match (name.as_deref(), *kind) {
            (Some(name), _) if name.rsplit('.').next() == Some("localhost") => match *kind {
                AAAA => Answer::Address(Ipv6Addr::LOCALHOST.into()),
                _ => Answer::Address(Ipv4Addr::LOCALHOST.into()),
            },
            (None, _) => Answer::NoSuchName,
            _ if !self.has_egress => Answer::NoSuchName,
            (_, PTR) => (received.query.reversed_address())
                .and_then(|address| self.names.name_of(address))
                .map_or(Answer::NoSuchName, Answer::Name),
            (Some(name), A | AAAA) => match self.names.address_if_allowed(name) {
                Some(address) => Answer::Address(address.into()),
                None => {
                    let waiting: usize = self.lookups.values().map(|it| it.queries.len()).sum();
                    if waiting < MAX_WAITING {
                        self.lookups.entry(name.into()).or_default().queries.push(received);
                    }
                    return;
                }
            },
            _ => Answer::NoData,
        };
        self.answer(received, answer);
    }

    fn answer_all(&self, lookup: Lookup, answer: Answer) {
        for received in lookup.queries {
            self.answer(received, answer);
        }
    }

    fn answer(&self, Received { query, socket, path }: Received, answer: Answer) {
        // As on any network, a datagram may be lost.
        let _ = path.reply(&self.sockets[socket].file, &query.response(answer));
    }
}

fn open(address: Ipv6Addr) -> io::Result<Watched> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::INET6, SocketType::DGRAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    for option in [libc::IPV6_RECVPKTINFO, libc::IPV6_TRANSPARENT] {
        sys::set_socket_option(&socket, (libc::IPPROTO_IPV6, option), 1)?;
    }
    bind(&socket, &SocketAddrV6::new(address, PORT, 0, 0))?;
    Watched::input(socket)
}
