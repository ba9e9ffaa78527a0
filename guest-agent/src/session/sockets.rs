//! A session's connections on the guest's loopback, whose other end is the host.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::{POLLIN, POLLOUT};
use oncevm_protocol::MAX_CHUNK;
use oncevm_protocol::session::{Reply, Tag};

use super::answer;
use crate::link::Link;

/// More wait in the kernel.
const MAX_ARRIVALS: usize = 128;
/// On loopback, only a server whose backlog is full takes any time.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Sockets {
    listener: Option<TcpListener>,
    /// Connections that have said nothing yet, and so are none of the host's business.
    arrivals: Vec<TcpStream>,
    accept: Option<(u32, Tag)>,
    open: BTreeMap<u32, Socket>,
    buffer: Vec<u8>,
}

struct Socket {
    stream: TcpStream,
    unwritten: Vec<u8>,
    sends: Vec<Tag>,
    receive: Option<Tag>,
    ends_sending: bool,
    /// It is read to its end first, or a reset could overtake what was sent.
    is_abandoned: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    Listener,
    Arrival(RawFd),
    Readable(u32),
    Writable(u32),
}

impl Sockets {
    pub(super) fn listen(&mut self, port: u16) -> io::Result<()> {
        self.listener.insert(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?).set_nonblocking(true)
    }

    pub(super) fn accept(&mut self, number: u32, tag: Tag) {
        self.accept = Some((number, tag));
    }

    /// A server for "localhost" may listen on either address.
    pub(super) fn connect(&mut self, number: u32, port: u16) -> io::Result<()> {
        let connect = |address| TcpStream::connect_timeout(&address, CONNECT_PATIENCE);
        let stream = connect((Ipv4Addr::LOCALHOST, port).into())
            .or_else(|_| connect((Ipv6Addr::LOCALHOST, port).into()))?;
        self.open.insert(number, Socket::new(hurried(stream)?));
        Ok(())
    }

    pub(super) fn receive(&mut self, number: u32, tag: Tag) -> io::Result<()> {
        self.find(number).map(|socket| socket.receive = Some(tag))
    }

    pub(super) fn send(
        &mut self,
        number: u32,
        tag: Tag,
        bytes: &[u8],
        link: &mut Link,
    ) -> io::Result<()> {
        let socket = self.find(number)?;
        socket.unwritten.extend_from_slice(bytes);
        socket.sends.push(tag);
        socket.write(link)
    }

    pub(super) fn end_sending(&mut self, number: u32, link: &mut Link) -> io::Result<()> {
        let socket = self.find(number)?;
        socket.ends_sending = true;
        socket.write(link)
    }

    pub(super) fn hang_up(&mut self, number: u32, link: &mut Link) -> io::Result<()> {
        let socket = self.find(number)?;
        socket.is_abandoned = true;
        let waiting = socket.receive.take().into_iter().chain(std::mem::take(&mut socket.sends));
        waiting.into_iter().try_for_each(|tag| answer(link, tag, Reply::Done))?;
        self.end_sending(number, link)
    }

    /// In a copy, the other ends are the original's.
    pub(super) fn drop_connections(&mut self) {
        self.accept = None;
        self.open.clear();
    }

    pub(super) fn interests(&self) -> Vec<(Event, RawFd, i16)> {
        let mut all = Vec::new();
        if self.accept.is_some() {
            let arrivals = self.arrivals.iter().map(AsRawFd::as_raw_fd);
            all.extend(arrivals.map(|fd| (Event::Arrival(fd), fd, POLLIN)));
            let listener = self.listener.iter().filter(|_| self.arrivals.len() < MAX_ARRIVALS);
            all.extend(listener.map(|it| (Event::Listener, it.as_raw_fd(), POLLIN)));
        }
        for (&number, socket) in &self.open {
            let (fd, is_flushed) = (socket.stream.as_raw_fd(), socket.unwritten.is_empty());
            if socket.receive.is_some() || (socket.is_abandoned && is_flushed) {
                all.push((Event::Readable(number), fd, POLLIN));
            }
            all.extend((!is_flushed).then_some((Event::Writable(number), fd, POLLOUT)));
        }
        all
    }

    pub(super) fn handle(&mut self, event: Event, link: &mut Link) -> io::Result<()> {
        self.buffer.resize(MAX_CHUNK, 0);
        match event {
            Event::Listener => {
                let accepted = self.listener.as_ref().and_then(|it| it.accept().ok());
                let Some(Ok(stream)) = accepted.map(|it| hurried(it.0)) else { return Ok(()) };
                self.hear(stream, link)
            }
            Event::Arrival(fd) => {
                let found = self.arrivals.extract_if(.., |it| it.as_raw_fd() == fd).next();
                found.map_or(Ok(()), |stream| self.hear(stream, link))
            }
            Event::Readable(number) => self.read(number, link),
            Event::Writable(number) => {
                self.open.get_mut(&number).map_or(Ok(()), |it| it.write(link))
            }
        }
    }

    /// Hands a connection to the host, if that waits for one and this has its first bytes.
    fn hear(&mut self, mut stream: TcpStream, link: &mut Link) -> io::Result<()> {
        match self.accept.map(|accept| (accept, stream.read(&mut self.buffer))) {
            Some(((number, tag), Ok(count @ 1..))) => {
                self.accept = None;
                self.open.insert(number, Socket::new(stream));
                return answer(link, tag, Reply::Bytes(&self.buffer[..count], None));
            }
            Some((_, Err(error))) if error.kind() == ErrorKind::WouldBlock => {
                self.arrivals.push(stream)
            }
            None => self.arrivals.push(stream),
            Some(_) => {}
        }
        Ok(())
    }

    fn read(&mut self, number: u32, link: &mut Link) -> io::Result<()> {
        let Some(socket) = self.open.get_mut(&number) else { return Ok(()) };
        let reply = match socket.stream.read(&mut self.buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            Ok(0) | Err(_) if socket.is_abandoned => {
                self.open.remove(&number);
                return Ok(());
            }
            Ok(count) => Reply::Bytes(&self.buffer[..count], None),
            Err(_) => BROKEN,
        };
        socket.receive.take().map_or(Ok(()), |tag| answer(link, tag, reply))
    }

    fn find(&mut self, number: u32) -> io::Result<&mut Socket> {
        self.open.get_mut(&number).ok_or_else(|| ErrorKind::ConnectionReset.into())
    }
}

const BROKEN: Reply = Reply::Failed(libc::ECONNRESET, "the guest's program has hung up");

impl Socket {
    fn new(stream: TcpStream) -> Self {
        let (unwritten, sends) = (Vec::new(), Vec::new());
        Self { stream, unwritten, sends, receive: None, ends_sending: false, is_abandoned: false }
    }

    fn write(&mut self, link: &mut Link) -> io::Result<()> {
        let written =
            if self.unwritten.is_empty() { Ok(0) } else { self.stream.write(&self.unwritten) };
        let is_broken = written.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock);
        self.unwritten.drain(..if is_broken { self.unwritten.len() } else { written.unwrap_or(0) });
        if !self.unwritten.is_empty() {
            return Ok(());
        }
        if self.ends_sending {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
        let reply = || if is_broken { BROKEN } else { Reply::Done };
        self.sends.drain(..).try_for_each(|tag| answer(link, tag, reply()))
    }
}

fn hurried(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).map(|()| stream)
}
