use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncevm_grants::{Broker, Connection, Gateway, Grant, Holder, Network, Proxy, Stage, Use};
pub(crate) use oncevm_test_support::mock::{Mock, reply};

/// What was resolved, dialled and recorded, in order.
pub(crate) type Log = Arc<Mutex<Vec<String>>>;

/// `is-ADDRESS.test` resolves to that address, with `_` for `:` and `-and-` between several. Any
/// other name is public. Every connection goes to the mock.
struct FakeNetwork(Log, Option<SocketAddr>);

impl Network for FakeNetwork {
    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        self.0.lock().unwrap().push(format!("resolve {host}"));
        let listed = host.strip_prefix("is-").and_then(|it| it.strip_suffix(".test"));
        let address = |text: &str| SocketAddr::new(text.replace('_', ":").parse().unwrap(), port);
        Ok(listed.unwrap_or("1.1.1.1").split("-and-").map(address).collect())
    }

    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(vec![[9, 9, 9, 1].into()])
    }

    fn connect(&self, address: SocketAddr, _: Duration) -> io::Result<TcpStream> {
        self.0.lock().unwrap().push(format!("dial {address}"));
        TcpStream::connect(self.1.ok_or(io::ErrorKind::ConnectionRefused)?)
    }
}

/// A VM whose one grant is named `it`.
pub(crate) struct Vm {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) broker: Arc<Broker>,
    log: Log,
}

impl Vm {
    pub(crate) fn with(grant: Grant, mock: Option<&Mock>) -> Self {
        Self::of("acme", grant, mock, true)
    }

    pub(crate) fn of(tenant: &str, grant: Grant, mock: Option<&Mock>, can_record: bool) -> Self {
        Self::new(tenant, grant, mock, can_record, None)
    }

    /// The mock plays the proxy too.
    pub(crate) fn behind(proxy: Proxy, grant: Grant, mock: &Mock) -> Self {
        Self::new("acme", grant, Some(mock), true, Some(proxy))
    }

    fn new(
        tenant: &str,
        grant: Grant,
        mock: Option<&Mock>,
        can_record: bool,
        proxy: Option<Proxy>,
    ) -> Self {
        let (log, mut holder) = (Log::default(), Holder::default());
        (holder.tenant, holder.run) = (tenant.into(), Some("run-1".into()));
        let records = log.clone();
        let broker = Broker {
            grants: [("it".into(), grant.clone()), ("others".into(), grant)].into(),
            network: Arc::new(FakeNetwork(log.clone(), mock.map(|mock| mock.address))),
            proxy: proxy.map(Arc::new),
            recorder: Arc::new(move |used| {
                records.lock().unwrap().push(describe(used));
                if can_record { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
            }),
        };
        let broker = Arc::new(broker);
        Self { gateway: broker.gateway(holder, &["it".into()]), broker, log }
    }

    pub(crate) fn send_in_pieces(&self, request: &str, size: usize) -> String {
        let pieces = request.as_bytes().chunks(size).map(Vec::from).collect();
        let program = Program { unsent: Mutex::new(pieces), received: Mutex::default() };
        self.gateway.serve(&program);
        String::from_utf8(program.received.into_inner().unwrap()).unwrap()
    }

    pub(crate) fn send(&self, request: &str) -> String {
        self.send_in_pieces(request, 4096)
    }

    /// Connects as a program without a proxy does. `None` if that fails, and else what it receives.
    pub(crate) fn connect(&self, target: impl AsRef<[u8]>, request: &str) -> Option<String> {
        let unsent = Mutex::new([request.into()].into());
        let (program, mut is_connected) = (Program { unsent, received: Mutex::default() }, false);
        self.gateway.connect(target.as_ref(), &program, || is_connected = true);
        is_connected.then(|| String::from_utf8(program.received.into_inner().unwrap()).unwrap())
    }

    /// `line` is a method and a target.
    pub(crate) fn ask(&self, line: &str, body: &str) -> String {
        self.send(&format!("{line} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    /// What has happened since the last call.
    pub(crate) fn events(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

fn describe(Use { kind, target, stage, .. }: &Use) -> String {
    match stage {
        Stage::Refused { .. } => format!("refused {kind} {target}"),
        Stage::Ended { problem: None, .. } => "ended".into(),
        Stage::Ended { problem: Some(problem), .. } => format!("failed: {problem}"),
        Stage::Withdrawn => format!("withdrawn {kind} {target}"),
        _ => format!("allowed {kind} {target}"),
    }
}

struct Program {
    unsent: Mutex<VecDeque<Vec<u8>>>,
    received: Mutex<Vec<u8>>,
}

impl Connection for Program {
    fn receive(&self) -> io::Result<Vec<u8>> {
        Ok(self.unsent.lock().unwrap().pop_front().unwrap_or_default())
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.received.lock().unwrap().extend(bytes);
        Ok(())
    }

    fn end_sending(&self) {}

    fn abort(&self) {}
}

#[track_caller]
pub(crate) fn assert_response(answer: &str, status: u16, text: &str) {
    let is_right = answer.starts_with(&format!("HTTP/1.1 {status} ")) && answer.contains(text);
    assert!(is_right, "no {status} with {text:?} in {answer:.1000}");
}
