//! Connections in the guest whose other end is the host: to the gateway, to other machines, and to a
//! sandbox's ports.

mod connection;
mod egress;
mod routes;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::mem;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::os::fd::OwnedFd;
use std::time::Duration;

use oncevm_protocol::{Channel, NO_REPLY, Reply, SendStart, Tag, paths};
use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, accept_with, bind, connect, listen,
    socket_with, sockopt,
};

pub(crate) use self::connection::MIN_SPLICED;
use self::connection::{Connection, FLAGS, Origin};
use self::egress::Egress;
use crate::dns::Resolver;
use crate::events::{self, EventSet, Watched};
use crate::link::{Link, Stream};
use crate::sys;

/// Of TCP connections that have sent nothing yet. More wait in the kernel.
const MAX_IDLE: usize = 128;
/// On loopback, only a server whose backlog is full takes any time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Sockets {
    /// For TCP and for calls. They are made before the snapshot, and listen only if there are grants.
    listeners: [Watched; 2],
    state: State,
    resolver: Resolver,
    egress: Option<Egress>,
    /// New connections, and those between calls. The host is told of one when it sends something.
    idle: Vec<Connection>,
    accepts: VecDeque<Stream>,
    open: BTreeMap<Tag, Connection>,
    splicing: Option<Splicing>,
}

/// A `Send` whose bytes are next in the link.
struct Splicing {
    tag: Tag,
    connection: Tag,
    missing: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unbound,
    Listening,
    /// It has listened, but the host no longer accepts.
    Refusing,
}

impl Sockets {
    pub(crate) fn new() -> io::Result<Self> {
        // The first `bind` makes the kernel set up memory for more.
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let tcp = socket_with(AddressFamily::INET, SocketType::STREAM, FLAGS, None)?;
        sockopt::set_socket_reuseaddr(&tcp, true)?;
        // Accepted connections inherit it.
        sockopt::set_tcp_nodelay(&tcp, true)?;
        let calls = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        bind(&calls, &SocketAddrUnix::new_abstract_name(paths::CALLS.as_bytes())?)?;
        Ok(Self {
            listeners: [Watched::input(tcp)?, Watched::input(calls)?],
            state: State::Unbound,
            resolver: Resolver::new()?,
            egress: None,
            idle: Vec::new(),
            accepts: VecDeque::new(),
            open: BTreeMap::new(),
            splicing: None,
        })
    }

    pub(crate) fn listen(&mut self, port: u16, egress: Option<Vec<SocketAddr>>) -> io::Result<()> {
        if mem::replace(&mut self.state, State::Listening) == State::Unbound {
            bind(&self.listeners[0].file, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))?;
            for listener in &mut self.listeners {
                listen(&listener.file, MAX_IDLE as i32)?;
                listener.wait_for(EventSet::IN)?;
            }
        }
        if egress.is_some() && self.egress.is_none() {
            self.egress = Some(Egress::open()?);
        }
        // Once there has been egress, the host refuses and records what is no longer allowed.
        self.resolver.set_egress(self.egress.is_some());
        self.egress.as_mut().map_or(Ok(()), |it| it.allow_on_host(egress.unwrap_or_default()))
    }

    pub(crate) fn stop_listening(&mut self) {
        if self.state == State::Listening {
            self.state = State::Refusing;
            self.resolver.set_egress(false);
        }
    }

    pub(crate) fn accept(&mut self, stream: Stream) {
        self.accepts.push_back(stream);
    }

    pub(crate) fn admit(&mut self, id: Tag, link: &mut Link) -> io::Result<()> {
        if self.resolver.finish(id, true) {
            link.reply(id, Reply::Done);
            return Ok(());
        }
        self.find(id)?.admit()
    }

    /// A server for "localhost" may listen on either address.
    pub(crate) fn connect(
        &mut self,
        mut stream: Stream,
        port: u16,
        link: &mut Link,
    ) -> io::Result<()> {
        let socket = connect_to_guest(Ipv4Addr::LOCALHOST.into(), port)
            .or_else(|_| connect_to_guest(Ipv6Addr::LOCALHOST.into(), port))?;
        let mut connection = Connection::new(Watched::input(socket)?, Origin::Host);
        stream.send(link, Reply::Connected);
        let id = connection.stream.insert(stream).tag;
        self.open.insert(id, connection);
        Ok(())
    }

    pub(crate) fn stream(&mut self, id: Tag) -> Option<&mut Stream> {
        self.open.get_mut(&id)?.stream.as_mut()
    }

    pub(crate) fn send(&mut self, id: Tag, tag: Tag, bytes: &[u8]) -> io::Result<()> {
        self.find(id).map(|connection| connection.send(tag, bytes))
    }

    pub(crate) fn is_splicing(&self) -> bool {
        self.splicing.is_some()
    }

    pub(crate) fn start_splicing(&mut self, start: &SendStart, link: &mut Link) -> io::Result<()> {
        let SendStart { tag, connection, mut bytes, missing } = *start;
        // A few bytes go with those that follow, since a write of their own would cost more.
        if bytes.len() > sys::PAGE {
            let _ = self.send(connection, NO_REPLY, mem::take(&mut bytes));
        }
        self.splice(Splicing { tag, connection, missing }, bytes, link)
    }

    pub(crate) fn continue_splicing(&mut self, link: &mut Link) -> io::Result<()> {
        let splicing = self.splicing.take_if(|_| link.is_readable());
        splicing.map_or(Ok(()), |splicing| self.splice(splicing, &[], link))
    }

    fn splice(&mut self, mut splicing: Splicing, start: &[u8], link: &mut Link) -> io::Result<()> {
        let (count, pipe) = link.receive_in_pipe(start, splicing.missing)?;
        match self.open.get_mut(&splicing.connection) {
            Some(connection) => connection.send_from(pipe)?,
            None => pipe.empty_into(&mut Vec::new())?,
        }
        splicing.missing -= count;
        if splicing.missing > 0 {
            self.splicing = Some(splicing);
        } else if let Err(error) = self.send(splicing.connection, splicing.tag, &[]) {
            link.fail(splicing.tag, &error);
        }
        Ok(())
    }

    pub(crate) fn end_sending(&mut self, id: Tag) -> io::Result<()> {
        self.find(id).map(|connection| connection.ends_sending = true)
    }

    pub(crate) fn close(&mut self, id: Tag, link: &mut Link) {
        if let Some(index) = self.accepts.iter().position(|stream| stream.tag == id) {
            self.accepts.remove(index);
            link.reply(id, Reply::Done);
        } else if let Some(connection) = self.open.get_mut(&id) {
            connection.close(false, link);
        } else if self.resolver.finish(id, false) {
            link.reply(id, Reply::Done);
        }
    }

    pub(crate) fn reset(&mut self, id: Tag, link: &mut Link) {
        if let Some(connection) = self.open.get_mut(&id) {
            connection.close(true, link);
        }
    }

    /// In a copy, the other ends are the original's.
    pub(crate) fn drop_requests(&mut self) {
        self.accepts.clear();
        self.resolver.ask_again();
        for connection in mem::take(&mut self.open).into_values() {
            if connection.origin != Origin::Host {
                connection.abort();
            }
        }
    }

    pub(crate) fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) {
        let finished = self.open.extract_if(.., |_, connection| !connection.advance(link, buffer));
        for (_, connection) in finished {
            if connection.is_reusable() {
                self.idle.push(Connection::new(connection.socket, Origin::Call));
            } else if connection.ends_with_reset() {
                connection.abort();
            }
        }
        self.resolver.advance(buffer);
        match self.state {
            State::Listening if !self.accepts.is_empty() => {
                self.report_lookups(link);
                self.report_destination(link);
                self.accept_new();
                self.report_first_bytes(link, buffer);
            }
            State::Refusing => self.refuse_new(),
            _ => {}
        }
    }

    fn report_lookups(&mut self, link: &mut Link) {
        while let Some(stream) = self.accepts.front_mut()
            && let Some(name) = self.resolver.next_lookup(stream.tag)
        {
            stream.send(link, Reply::Data(Channel::Lookup, name.as_bytes()));
            self.accepts.pop_front();
        }
    }

    fn report_destination(&mut self, link: &mut Link) {
        if !self.accepts.is_empty()
            && let Some((mut connection, address)) = self.egress.as_mut().and_then(Egress::accept)
            && let Some(mut stream) = self.accepts.pop_front()
        {
            let destination = match self.resolver.name_of(address.ip()) {
                Some(name) => format!("{name}:{}", address.port()),
                None => address.to_string(),
            };
            stream.send(link, Reply::Data(Channel::Destination, destination.as_bytes()));
            let id = connection.stream.insert(stream).tag;
            self.open.insert(id, connection);
        }
    }

    fn refuse_new(&mut self) {
        self.accept_new();
        let caught = self.egress.as_mut().and_then(Egress::accept).map(|(it, _)| it);
        self.idle.drain(..).chain(caught).for_each(Connection::abort);
    }

    fn accept_new(&mut self) {
        let is_full = self.idle.iter().filter(|it| it.origin != Origin::Call).count() >= MAX_IDLE;
        for (listener, origin) in self.listeners.iter_mut().zip([Origin::Gateway, Origin::Call]) {
            if !listener.is_readable() || (is_full && origin != Origin::Call) {
                continue;
            }
            if let Ok(socket) = accept_with(&listener.file, FLAGS) {
                self.idle.push(Connection::new(Watched::new(socket), origin));
            }
            listener.check_for_more();
        }
    }

    fn report_first_bytes(&mut self, link: &mut Link, buffer: &mut [u8]) {
        while !self.accepts.is_empty()
            && let Some(index) = self.idle.iter().position(|it| it.socket.is_readable())
        {
            let mut connection = self.idle.remove(index);
            match connection.socket.read(buffer) {
                Ok(count @ 1..) => {
                    let Some(mut stream) = self.accepts.pop_front() else { return };
                    let id = stream.tag;
                    if connection.origin == Origin::Call {
                        stream.send(link, Reply::Data(Channel::Call, &buffer[..count]));
                        stream.send(link, Reply::Done);
                    } else {
                        stream.send(link, Reply::Data(Channel::Bytes, &buffer[..count]));
                        connection.stream = Some(stream);
                    }
                    self.open.insert(id, connection);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.idle.push(connection),
                _ => events::run_again(),
            }
        }
    }

    fn find(&mut self, id: Tag) -> io::Result<&mut Connection> {
        self.open.get_mut(&id).ok_or_else(|| ErrorKind::ConnectionReset.into())
    }
}

fn connect_to_guest(address: IpAddr, port: u16) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // With a mark, a connection to a closed port is refused, and never leads back to the host.
    sys::set_socket_option(&socket, (libc::SOL_SOCKET, libc::SO_MARK), 1)?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(CONNECT_TIMEOUT))?;
    connect(&socket, &SocketAddr::new(address, port))?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    Ok(socket)
}
