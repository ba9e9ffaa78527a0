//! The host's own curl, git and npm, with a guest's variables.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use oncevm_grants::{Broker, Connection, Egress, Grant, PORT};

use crate::support::*;

const COMMIT: &str = "0123456789012345678901234567890123456789";

struct Socket(TcpStream);

impl Connection for Socket {
    fn receive(&self) -> io::Result<Vec<u8>> {
        let mut buffer = [0; 4096];
        (&self.0).read(&mut buffer).map(|count| buffer[..count].into())
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.0).write_all(bytes)
    }

    fn end_sending(&self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }

    fn abort(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

#[test]
fn curl_git_and_npm_work_unchanged_and_say_why_they_were_refused() {
    let mock = Mock::start(|request, stream| match request.split(' ').nth(1).unwrap() {
        "/repo/info/refs?service=git-upload-pack" => {
            reply(stream, "200 OK", format!("{COMMIT}\trefs/heads/main\n"));
        }
        "/-/whoami" => reply(stream, "200 OK", r#"{"username": "someone"}"#),
        "/page" => reply(stream, "200 OK", "a page"),
        _ => reply(stream, "404 Not Found", ""),
    });
    let grant = Grant::egress(Egress::to(["a.test"]).unwrap());
    let broker = Broker { grants: [("it".into(), grant.clone())].into(), ..Broker::default() };
    let (vm, listener) = (Vm::with(grant, Some(&mock)), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.local_addr().unwrap().port().to_string();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            vm.gateway.serve(&Socket(stream));
        }
    });
    let home = tempfile::tempdir().unwrap();
    let npm = "npm whoami --no-update-notifier --registry http://a.test --//a.test/:_authToken=a";
    for (line, expected) in [
        ("curl -sS http://a.test/page", "a page"),
        ("curl -sS --proxytunnel http://a.test/page", "a page"),
        ("curl -sS http://b.test/page", "no grant allows b.test:80"),
        ("curl -sS https://b.test/page", "403"),
        ("git ls-remote http://a.test/repo", COMMIT),
        (npm, "someone"),
    ] {
        let mut command = Command::new("env");
        command.args(line.split(' ')).env_clear().current_dir(&home).env("HOME", home.path());
        command.env("PATH", std::env::var_os("PATH").unwrap());
        for (name, value) in broker.environment(&["it".into()]) {
            command.env(name, value.replace(&PORT.to_string(), &port));
        }
        let output = command.output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains(expected), "{line}: {text}");
    }
}
