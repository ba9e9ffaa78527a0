//! Programs that use egress with no proxy, and sandboxes that give grants up.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use oncevm_executor::{Egress, Executor, Grant, Job, Network, Sandbox, SandboxSpec, Stage};
use oncevm_test_support::mock::{Mock, OneServer, reply};

use crate::support::*;

/// The port at which no server is.
const CLOSED: u16 = 9;
/// The port to which a connection is made only together with another.
const IN_PAIRS: u16 = 7;
const HELPERS: &str = "import _socket as s
def resolve(name):
    try: return s.getaddrinfo(name, None, 0, s.SOCK_STREAM, 0, s.AI_ADDRCONFIG)[0][4][0]
    except s.gaierror as error: return error.errno
def connect(host, port):
    it = s.socket(s.AF_INET6 if ':' in host else s.AF_INET)
    return it.connect_ex((host, port)) or it
def read(it):
    try: return it.recv(99)
    except OSError as error: return error.errno
";

type Log = Arc<Mutex<Vec<String>>>;

/// Like [`OneServer`], but it logs, and has a port that is closed.
struct Servers(SocketAddr, Log);

impl Network for Servers {
    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        self.1.lock().unwrap().push(format!("resolve {host}"));
        OneServer(self.0).resolve(host, port)
    }

    fn connect(&self, address: SocketAddr, _: Duration) -> io::Result<TcpStream> {
        static PAIR: Barrier = Barrier::new(2);
        if address.port() == IN_PAIRS {
            PAIR.wait();
        }
        match address.port() {
            CLOSED => Err(io::ErrorKind::ConnectionRefused.into()),
            _ => TcpStream::connect(self.0),
        }
    }
}

/// Its one server speaks first, and at the client's EOF says how much it has read.
fn executor<const N: usize>(grants: [(&str, Grant); N]) -> (Executor, Log) {
    let (listener, log) = (TcpListener::bind("127.0.0.1:0").unwrap(), Log::default());
    let mut builder =
        Executor::builder().network(Servers(listener.local_addr().unwrap(), log.clone()));
    let serve = |mut stream: TcpStream| {
        stream.write_all(b"hello")?;
        let count = stream.read_to_end(&mut Vec::new())?;
        stream.write_all(count.to_string().as_bytes())
    };
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || serve(stream));
        }
    });
    for (name, grant) in grants {
        builder = builder.grant(name, grant);
    }
    let records = log.clone();
    let builder = builder.on_use(move |used| {
        let stage = match used.stage {
            Stage::Refused { .. } => "refused",
            Stage::Withdrawn => "withdrawn",
            _ => return Ok(()),
        };
        records.lock().unwrap().push(format!("{stage} {} {}", used.kind, used.target));
        Ok(())
    });
    (builder.start().unwrap(), log)
}

fn to(hosts: &[&str]) -> Grant {
    Grant::egress(Egress::to(hosts).unwrap())
}

fn without_proxy(job: Job) -> Job {
    let names = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
    names.into_iter().fold(job, |job, name| job.env(name, ""))
}

#[track_caller]
fn prints(sandbox: &Sandbox, code: &str) -> String {
    succeeded(cell(sandbox, code)).stdout
}

#[test]
fn a_connection_that_waits_for_the_host_outlasts_the_start_of_another() {
    let (executor, _) = executor([("net", to(&["10.0.0.5:7"]))]);
    // When the lookup has its answer, the agent has taken the first connection.
    let program = "first = s.socket()
first.setblocking(False), first.connect_ex(('10.0.0.5', 7)), first.setblocking(True)
resolve(b'other.test')
print(read(connect('10.0.0.5', 7)), read(first))";
    let job = python(&format!("{HELPERS}{program}")).grants(["net"]);
    assert_eq!(succeeded(executor.run(job).unwrap()).stdout, "b'hello' b'hello'\n");
}

#[test]
fn a_program_connects_by_name_or_address_and_is_refused_what_is_not_granted() {
    let hosts = ["a.test:*", "10.0.0.5:22", "[2606:4700::1]:22", "127.0.0.1:5432"];
    let (executor, log) = executor([("net", to(&hosts)), ("tiny", to(&["b.test"]).max_bytes(9))]);
    let program = "address = resolve(b'A.test')
it = connect(address, 22)
print(read(it), it.getpeername() == (address, 22))
it.sendall(b'x' * 1000), it.shutdown(s.SHUT_WR)
print(read(it), read(it))
print([read(connect(*it)) for it in [('10.0.0.5', 22), ('2606:4700::1', 22), ('127.0.0.1', 5432)]])
print(resolve(b'secret.test'), [connect(*it) for it in [(address, 9), ('10.0.0.6', 22), ('127.0.0.1', 81)]])
own = s.socket()
own.bind(('0.0.0.0', 22)), own.listen()
print(read(connect(address, 22)))
it = connect(resolve(b'b.test'), 80)
read(it), it.sendall(b'too much')
print(read(it))";
    let job = python(&format!("{HELPERS}{program}")).grants(["net", "tiny"]);
    let expected = "b'hello' True\nb'1000' b''\n[b'hello', b'hello', b'hello']\n\
                    -2 [111, 111, 111]\nb'hello'\n104\n";
    assert_eq!(succeeded(executor.run(job).unwrap()).stdout, expected);
    let mut log = log.lock().unwrap();
    log.retain(|it| !["resolve a.test", "resolve b.test"].contains(&&**it));
    log.dedup();
    assert_eq!(*log, ["refused lookup secret.test", "refused egress 10.0.0.6:22"]);
}

#[test]
fn without_egress_a_lookup_gets_an_answer_and_a_connection_has_no_route() {
    // As musl asks: it would not notice a closed port.
    let program = r"udp = s.socket(s.AF_INET, s.SOCK_DGRAM)
server = open('/etc/resolv.conf').read().split()[1]
udp.sendto(b'ID\1\0\0\1\0\0\0\0\0\0\1a\4test\0\0\1\0\1', (server, 53))
print(udp.recv(99)[3] & 15, resolve(b'a.test'), connect('10.0.0.5', 22), connect('127.0.0.1', 22))";
    assert_eq!(output(python(&format!("{HELPERS}{program}"))), "3 -2 101 111\n");
}

#[test]
fn narrowing_cuts_connections_and_copies_keep_their_addresses_and_the_narrowed_grants() {
    let grants = [("a", to(&["a.test"])), ("b", to(&["b.test", "127.0.0.1:81"]))];
    let (executor, log) = executor([grants[0].clone(), grants[1].clone(), ("c", to(&["c.test"]))]);
    let sandbox = executor.sandbox(SandboxSpec::new("python").grants(["a", "b"])).unwrap();
    let open = "a, b = resolve(b'a.test'), resolve(b'b.test')
to_a, to_b = connect(a, 80), connect(b, 80)
print(read(to_a), read(to_b))";
    assert_eq!(prints(&sandbox, &format!("{HELPERS}{open}")), "b'hello' b'hello'\n");
    assert_refused(sandbox.connect(81), "nothing listens on port 81");

    assert_refused(sandbox.narrow_grants(["a", "c"]), "none named \"c\", and can only lose");
    assert_eq!(sandbox.grants(), ["a", "b"]);
    sandbox.narrow_grants(["A"]).unwrap();
    assert_refused(sandbox.narrow_grants(["b"]), "none named \"b\"");
    let use_b = "print(read(to_b), resolve(b'b.test'), connect(b, 80), connect('127.0.0.1', 81))";
    assert_eq!(prints(&sandbox, use_b), "104 -2 111 111\n");
    assert!(log.lock().unwrap().contains(&"withdrawn egress b".into()));

    let copy = sandbox.fork().unwrap();
    assert_eq!(copy.grants(), ["a"]);
    let again = "print(read(to_a), read(connect(a, 80)), connect(b, 80))";
    assert_eq!(prints(&copy, again), "104 b'hello' 111\n");
    assert_eq!(prints(&sandbox, "to_a.shutdown(s.SHUT_WR); print(read(to_a))"), "b'0'\n");

    copy.narrow_grants([""; 0]).unwrap();
    let offline = "print(resolve(b'a.test'), connect(a, 80))";
    assert_eq!(prints(&copy.fork().unwrap(), offline), "-2 111\n");
}

#[test]
#[ignore = "starts programs, and compiles Go and Java"]
fn every_language_fetches_a_page_with_no_proxy() {
    let mock = Mock::start(|_, stream| reply(stream, "200 OK", "page"));
    let builder = Executor::builder().grant("web", to(&["a.test"]));
    let executor = builder.network(OneServer(mock.address)).start().unwrap();
    let javascript = "import dns from 'node:dns/promises';
        const other = new dns.Resolver();
        other.setServers(['10.0.0.53']);
        const [[first], [second]] = [await dns.resolve4('a.test'), await other.resolve4('a.test')];
        if (first === second) console.log(await (await fetch('http://a.test/')).text());";
    let go = r#"package main
        import ("bufio"; "fmt"; "io"; "net")
        func main() {
            server, err := net.Dial("tcp", "a.test:80")
            if err != nil { panic(err) }
            fmt.Fprint(server, "GET / HTTP/1.0\r\n\r\n")
            answer, _ := io.ReadAll(bufio.NewReader(server))
            fmt.Println(string(answer[len(answer)-4:]))
        }"#;
    let java = r#"public class Main { public static void main(String[] args) throws Exception {
        var page = java.net.URI.create("http://a.test/").toURL().openConnection(java.net.Proxy.NO_PROXY);
        System.out.println(new String(page.getInputStream().readAllBytes()));
    } }"#;
    let bash = "curl -sS http://a.test/; echo";
    for (language, code) in [("bash", bash), ("js", javascript), ("go", go), ("java", java)] {
        let run = executor.run(without_proxy(job(language, code)).grants(["web"])).unwrap();
        assert_eq!(succeeded(run).stdout, "page\n", "{language}");
    }
}

#[test]
#[ignore = "starts programs"]
fn curl_moves_megabytes_to_and_from_a_granted_port_of_the_hosts_loopback() {
    let mock = Mock::start(|request, stream| match request.split_once("\r\n\r\n").unwrap() {
        (_, "") => reply(stream, "200 OK", "0123456789".repeat(200_000)),
        (_, body) => reply(stream, "200 OK", body),
    });
    let executor = Executor::builder().grant("host", to(&[&mock.address.to_string()]));
    let script = format!(
        "set -e
        curl -sS {0} >first
        curl -sS -H Expect: --data-binary @first localhost:{1} | cmp - first
        wc -c <first",
        mock.url(),
        mock.address.port()
    );
    let run = executor.start().unwrap().run(job("bash", &script).grants(["host"])).unwrap();
    assert_eq!(succeeded(run).stdout, "2000000\n");
}
