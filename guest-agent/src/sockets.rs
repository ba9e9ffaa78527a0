//! Connections in the guest whose other end is the host: to the gateway, and to a sandbox's ports.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, TcpListener, TcpStream};
use std::time::Duration;

use oncevm_protocol::{Channel, Reply, Tag, paths};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType, accept_with, bind, listen,
    shutdown, socket_with, sockopt,
};

use crate::events::{self, EventSet, Watched};
use crate::link::{Link, Stream};

/// Of TCP connections that have sent nothing yet. More wait in the kernel.
const MAX_IDLE: usize = 128;
/// On loopback, only a server whose backlog is full takes any time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BROKEN: Reply = Reply::Failed(libc::ECONNRESET, "the guest's program has hung up");

pub(crate) struct Sockets {
    /// For TCP and for calls. They are made before the snapshot, and listen only if there are grants.
    listeners: [Watched; 2],
    is_listening: bool,
    /// New connections, and those between calls. The host is told of one when it sends something.
    idle: Vec<Connection>,
    accepts: VecDeque<Stream>,
    open: BTreeMap<Tag, Connection>,
}

struct Connection {
    socket: Watched,
    /// Whether it is to [`paths::CALLS`].
    is_call: bool,
    /// `None` after its EOF.
    stream: Option<Stream>,
    unwritten: Vec<u8>,
    sends: Vec<Tag>,
    has_answer: bool,
    ends_sending: bool,
    /// It is read to its end first, or a reset could overtake what was sent.
    is_closed: bool,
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
            is_listening: false,
            idle: Vec::new(),
            accepts: VecDeque::new(),
            open: BTreeMap::new(),
        })
    }

    pub(crate) fn listen(&mut self, port: u16) -> io::Result<()> {
        bind(&self.listeners[0].file, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))?;
        for listener in &mut self.listeners {
            listen(&listener.file, MAX_IDLE as i32)?;
            listener.wait_for(EventSet::IN)?;
        }
        self.is_listening = true;
        Ok(())
    }

    pub(crate) fn accept(&mut self, stream: Stream) {
        self.accepts.push_back(stream);
    }

    /// A server for "localhost" may listen on either address.
    pub(crate) fn connect(
        &mut self,
        mut stream: Stream,
        port: u16,
        link: &mut Link,
    ) -> io::Result<()> {
        let connect = |address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT);
        let socket = connect((Ipv4Addr::LOCALHOST, port).into())
            .or_else(|_| connect((Ipv6Addr::LOCALHOST, port).into()))?;
        socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true))?;
        let connection = Connection::new(Watched::input(socket)?, false);
        stream.send(link, Reply::Connected);
        self.open.insert(stream.tag, Connection { stream: Some(stream), ..connection });
        Ok(())
    }

    pub(crate) fn stream(&mut self, id: Tag) -> Option<&mut Stream> {
        self.open.get_mut(&id)?.stream.as_mut()
    }

    pub(crate) fn send(&mut self, id: Tag, tag: Tag, bytes: &[u8]) -> io::Result<()> {
        let connection = self.find(id)?;
        connection.unwritten.extend_from_slice(bytes);
        connection.sends.push(tag);
        connection.has_answer = true;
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
            let stream = connection.stream.take().map(|stream| stream.tag);
            for tag in stream.into_iter().chain(connection.sends.drain(..)) {
                link.reply(tag, Reply::Done);
            }
            connection.is_closed = true;
            if !connection.is_reusable() {
                connection.ends_sending = true;
                connection.socket.assume_readable();
            }
        }
    }

    /// In a copy, the other ends are the original's.
    pub(crate) fn drop_requests(&mut self) {
        self.accepts.clear();
        self.open.clear();
    }

    pub(crate) fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) {
        let finished = self.open.extract_if(.., |_, connection| !connection.advance(link, buffer));
        for (_, connection) in finished {
            if connection.is_reusable() {
                self.idle.push(Connection::new(connection.socket, true));
            }
        }
        if self.is_listening && !self.accepts.is_empty() {
            self.accept_new();
            self.report_first_bytes(link, buffer);
        }
    }

    fn accept_new(&mut self) {
        let is_full = self.idle.iter().filter(|it| !it.is_call).count() >= MAX_IDLE;
        for (listener, is_call) in self.listeners.iter_mut().zip([false, true]) {
            if !listener.is_readable() || (is_full && !is_call) {
                continue;
            }
            if let Ok(socket) = accept_with(&listener.file, FLAGS) {
                self.idle.push(Connection::new(Watched::new(socket), is_call));
            }
            // This costs far less than an `accept` that finds nothing.
            match poll(
                &mut [PollFd::new(&listener.file, PollFlags::IN)],
                Some(&Timespec::default()),
            ) {
                Ok(0) => _ = listener.wait_for(EventSet::IN),
                _ => events::run_again(),
            }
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
                    if connection.is_call {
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

impl Connection {
    fn new(socket: Watched, is_call: bool) -> Self {
        let (unwritten, sends, has_answer, ends_sending, is_closed) = Default::default();
        Self {
            socket,
            is_call,
            stream: None,
            unwritten,
            sends,
            has_answer,
            ends_sending,
            is_closed,
        }
    }

    /// A caller that got no answer must see an EOF.
    fn is_reusable(&self) -> bool {
        self.is_call && self.has_answer
    }

    /// Returns whether the host still has it, or it has more to do.
    fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) -> bool {
        let is_broken = self.socket.write(&mut self.unwritten).is_err();
        if is_broken {
            self.unwritten.clear();
        }
        if self.unwritten.is_empty() {
            for tag in self.sends.drain(..) {
                link.reply(tag, if is_broken { BROKEN } else { Reply::Done });
            }
            if std::mem::take(&mut self.ends_sending) {
                let _ = shutdown(&self.socket.file, Shutdown::Write);
            }
            if self.is_closed {
                return !self.is_reusable() && self.socket.discard_input(buffer);
            }
        }
        if let Some(stream) = self.stream.as_mut().filter(|stream| stream.has_credit()) {
            let reply = match self.socket.read(buffer) {
                Ok(0) => Reply::Done,
                Ok(count) => Reply::Data(Channel::Bytes, &buffer[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Err(_) => BROKEN,
            };
            let is_final = reply.cost().is_none();
            stream.send(link, reply);
            self.stream.take_if(|_| is_final);
        }
        true
    }
}
