//! Any request and any answer: the secret goes only to its server, and egress only to public ones.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncevm_grants::{Broker, Connection, Egress, Grant, Holder, Network, Secret, Upstream};
use oncevm_test_driver::model::Choices;

/// The input's own bytes are changed so that they cannot spell it.
const SECRET: &str = "k~y~s/cr~t";
const API: &str = "10.0.0.1:80";
const REQUESTS: [&str; 8] = [
    "",
    "POST /call/echo",
    "POST /call/hook",
    "GET /upstream/api/items/",
    "POST /upstream/api/echo",
    "GET http://",
    "CONNECT ",
    "CONNECT [",
];
const HEADERS: [&str; 6] = [
    "",
    "Content-Length: ",
    "Transfer-Encoding: chunked\r\n",
    "Expect: 100-continue\r\n",
    "Location: /v1/",
    "Connection: ",
];

/// It dials nothing: each server is a socket pair that holds its answer already.
struct Servers {
    answer: Vec<u8>,
    dialled: Arc<Mutex<Vec<(SocketAddr, UnixStream)>>>,
}

impl Network for Servers {
    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let all = ["127.0.0.1", "::ffff:169.254.169.254", "1.1.1.1"].into_iter();
        Ok(all.take(host.len()).map(|it| SocketAddr::new(it.parse().unwrap(), port)).collect())
    }

    fn own_addresses(&self) -> io::Result<Vec<std::net::IpAddr>> {
        Ok(Vec::new())
    }

    fn connect(&self, address: SocketAddr, _: Duration) -> io::Result<TcpStream> {
        let (ours, mut theirs) = UnixStream::pair()?;
        theirs.write_all(&self.answer).and_then(|()| theirs.shutdown(Shutdown::Write))?;
        self.dialled.lock().unwrap().push((address, theirs));
        Ok(OwnedFd::from(ours).into())
    }
}

struct Program(Mutex<std::vec::IntoIter<Vec<u8>>>, Mutex<Vec<u8>>);

impl Connection for Program {
    fn receive(&self) -> io::Result<Vec<u8>> {
        Ok(self.0.lock().unwrap().next().unwrap_or_default())
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.1.lock().unwrap().write_all(bytes)
    }

    fn end_sending(&self) {}

    fn abort(&self) {}
}

pub(crate) fn check(choices: &mut Choices<'_>) {
    let mut request = [choices.pick(&REQUESTS).as_bytes(), &text(choices)].concat();
    request
        .extend(choices.pick(&[" HTTP/1.1\r\n", " HTTP/1.0\r\n", ":443 HTTP/1.1\r\n", ""]).bytes());
    request.extend(headers_and_body(choices, ""));
    let mut answer: Vec<u8> = choices.pick(&["HTTP/1.1 200 OK\r\n", "HTTP/1.1 ", ""]).into();
    let is_to_the_api = request.windows(6).any(|it| it == b" /upst" || it == b" /call");
    let is_egress = request.windows(3).any(|it| it == b"://") || request.starts_with(b"CONNECT");
    answer.extend(headers_and_body(choices, if is_to_the_api && !is_egress { SECRET } else { "" }));

    let (dialled, grants) = (Arc::default(), grants(choices.pick(&[1 << 20, 300])));
    let names = grants.each_ref().map(|(name, _)| name.clone());
    let network = Arc::new(Servers { answer, dialled: Arc::clone(&dialled) });
    let broker = Arc::new(Broker { grants: grants.into(), network, ..Broker::default() });
    // A socket's buffer takes only so many writes.
    let piece = choices.pick(&[4096, 1, 13]).max(request.len() / 32);
    let pieces = Vec::from_iter(request.chunks(piece).map(Vec::from));
    let program = Program(pieces.into_iter().into(), Mutex::default());
    broker.gateway(Holder::default(), &names).serve(&program);

    assert!(!String::from_utf8_lossy(&program.1.lock().unwrap()).contains(SECRET));
    for (address, server) in dialled.lock().unwrap().iter_mut() {
        let mut sent = Vec::new();
        let _ = server.read_to_end(&mut sent);
        check_sent(*address, &String::from_utf8_lossy(&sent));
    }
}

fn check_sent(address: SocketAddr, sent: &str) {
    if address.to_string() != API {
        let is_local = match address.ip().to_canonical() {
            IpAddr::V4(it) => it.is_loopback() || it.is_private() || it.is_link_local(),
            IpAddr::V6(it) => {
                it.is_loopback() || it.is_unique_local() || it.is_unicast_link_local()
            }
        };
        assert!(!is_local && !address.ip().is_unspecified() && !sent.contains(SECRET));
    } else if let Some((head, _)) = sent.split_once("\r\n\r\n") {
        let line = head.split(['?', '\r']).next().unwrap().to_lowercase().replace("%2e", ".");
        let starts = ["get /v1/items/", "post /v1/echo", "post /v1 "];
        assert!(starts.iter().any(|it| line.starts_with(it)) && !line.contains("/../"), "{line}");
        for name in ["\nhost:", "\nauthorization:"] {
            assert_eq!(head.to_lowercase().matches(name).count(), 1, "{head}");
        }
    }
}

fn grants(max_bytes: u64) -> [(String, Grant); 4] {
    let server = Upstream::new(&format!("http://{API}/v1")).unwrap();
    let server = server.header("Authorization", Secret::new(SECRET).unwrap()).unwrap();
    let api = server.clone().allow("GET", "/items/*").unwrap().allow("POST", "/echo").unwrap();
    let grants = [
        ("api", Grant::upstream(api)),
        ("echo", Grant::function(|call| Ok(call.arguments.clone()))),
        ("hook", Grant::webhook(server)),
        ("web", Grant::egress(Egress::to(["*", "*.a:*", "b:1"]).unwrap())),
    ];
    grants.map(|(name, grant)| (name.into(), grant.max_bytes(max_bytes).message_bytes(100)))
}

/// `echo` may turn up anywhere in them.
fn headers_and_body(choices: &mut Choices<'_>, echo: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..choices.below(8) {
        bytes.extend(choices.pick(&HEADERS).bytes().chain(text(choices)));
        bytes.extend(choices.pick(&["\r\n", "\r\n\r\n", "", echo]).bytes());
    }
    bytes.extend(choices.pick(&["\r\n", ""]).bytes());
    bytes
}

fn text(choices: &mut Choices<'_>) -> Vec<u8> {
    let length = choices.below(64);
    choices.bytes(length).iter().copied().filter(|byte| *byte != b'~').collect()
}
