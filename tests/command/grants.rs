use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use oncevm_test_support::mock::{Mock, reply};

use crate::support::*;

const GET: &str = "import _socket, sys
for target in sys.argv[1:]:
    gateway = _socket.socket()
    gateway.connect(('127.0.0.1', 7879))
    gateway.sendall(f'GET {target} HTTP/1.0\\r\\n\\r\\n'.encode())
    print(b''.join(iter(lambda: gateway.recv(999), b'')).decode().splitlines()[-1])";

#[test]
fn flags_give_egress_and_a_configurations_grants() {
    let server = Mock::start(|request, stream| {
        reply(stream, "200 OK", if request.contains("X-Key: sesame") { "open" } else { "shut" });
    });
    let (dir, url) = (tempfile::tempdir().unwrap(), server.url());
    let config = format!(
        "grants.api = {{upstream = '{url}', allow = ['GET /*'], headers = [{{name = 'X-Key', file = 'key'}}]}}"
    );
    fs::write(dir.path().join("oncevm.toml"), config).unwrap();
    fs::write(dir.path().join("key"), "sesame\r\n").unwrap();
    let mut command = oncevm(&["run", "python", "-c", GET, "--config", "oncevm.toml", "-g", "api"]);
    command.current_dir(&dir).args(["--egress", &server.address.to_string(), "--"]);
    let finished = finish(command.args([&url, "/upstream/api/", "http://other.test/"]), "");
    finished.assert(0, "shut\nopen\n{\"error\":\"no grant allows other.test:80\"}\n");
    assert!(finished.stderr.contains("refused: no grant allows other.test:80"), "{finished:?}");

    call(&["run", "python", "-c", "", "--egress", "https://a.test/"]).assert_refused("not a host");
}

#[test]
#[ignore = "starts processes"]
fn a_shell_publishes_a_port() {
    let mut shell = oncevm(&["shell", "python", "--publish", "0:8000"]).spawn().unwrap();
    let serve = "import socket; server = socket.create_server(('', 8000)); print(flush=True)
client = server.accept()[0]; client.sendall(client.makefile('rb').read().upper()); client.close()";
    let mut commands = shell.stdin.take().unwrap();
    writeln!(commands, "python3 -c \"{serve}\"").unwrap();
    let mut notes = BufReader::new(shell.stderr.take().unwrap()).lines().map(Result::unwrap);
    let note = notes.find(|line| line.ends_with("leads to port 8000")).unwrap();
    shell.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

    let mut client = TcpStream::connect(note.rsplit(' ').nth(4).unwrap()).unwrap();
    client.write_all(b"both ways").unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(std::io::read_to_string(client).unwrap(), "BOTH WAYS");
    drop(commands);
    assert!(shell.wait().unwrap().success());
}
