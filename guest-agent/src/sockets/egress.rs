//! Takes the connections that programs make to other machines.
//!
//! `kernel-config/patches/catch-all.patch` brings them to one listener, each before its handshake is
//! answered. So a program's `connect` ends as the host's does.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsFd;

use rustix::net::{
    AddressFamily, SocketType, accept_with, bind, getsockname, listen, socket_with, sockopt,
};

use super::connection::{Connection, FLAGS, Origin};
use super::routes;
use crate::events::Watched;
use crate::sys;

const TCP_CATCH_ALL: (i32, i32) = (libc::IPPROTO_TCP, 1000);
/// No program uses it, so the listener is in nobody's way.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
const BACKLOG: i32 = 1024;

pub(super) struct Egress {
    listener: Watched,
    /// The servers on the host's loopback that are allowed. Port 0 is every port.
    on_host: Vec<SocketAddr>,
}

impl Egress {
    pub(super) fn open() -> io::Result<Self> {
        let listener = socket_with(AddressFamily::INET6, SocketType::STREAM, FLAGS, None)?;
        sockopt::set_tcp_nodelay(&listener, true)?;
        bind(&listener, &SocketAddrV6::new(ADDRESS.to_ipv6_mapped(), 0, 0, 0))?;
        listen(&listener, BACKLOG)?;
        sys::set_socket_option(&listener, TCP_CATCH_ALL, 0)?;
        routes::add()?;
        Ok(Self { listener: Watched::input(listener)?, on_host: Vec::new() })
    }

    /// A server in the guest still comes before one of these.
    pub(super) fn allow_on_host(&mut self, servers: Vec<SocketAddr>) -> io::Result<()> {
        if servers.is_empty() != self.on_host.is_empty() {
            let catches_closed_ports = !servers.is_empty();
            sys::set_socket_option(
                &self.listener.file,
                TCP_CATCH_ALL,
                catches_closed_ports.into(),
            )?;
        }
        self.on_host = servers;
        Ok(())
    }

    /// The next connection that the host must decide on, and where it leads.
    pub(super) fn accept(&mut self) -> Option<(Connection, SocketAddr)> {
        if !self.listener.is_readable() {
            return None;
        }
        let accepted = accept_with(&self.listener.file, FLAGS);
        self.listener.check_for_more();
        let socket = accepted.ok()?;
        let destination = local_address(&socket);
        let connection = Connection::new(Watched::new(socket), Origin::Egress);
        match destination.filter(|it| self.is_for_host(it)) {
            Some(destination) => Some((connection, destination)),
            None => {
                connection.abort();
                None
            }
        }
    }

    /// A closed port of the guest's own is no business of the host's.
    fn is_for_host(&self, destination: &SocketAddr) -> bool {
        let is_it = |server: &SocketAddr| {
            server.ip() == destination.ip() && [0, destination.port()].contains(&server.port())
        };
        !(destination.ip().is_loopback() || routes::is_own(destination.ip()))
            || self.on_host.iter().any(is_it)
    }
}

fn local_address(socket: impl AsFd) -> Option<SocketAddr> {
    let address = SocketAddr::try_from(getsockname(socket).ok()?).ok()?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}
