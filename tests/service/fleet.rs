//! Three executors behind HAProxy, with the configuration in `deploy/`.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use rustix::process::Signal;

use crate::support::*;

const CLIENTS: usize = 4;

struct Proxy(Child, SocketAddr);

impl Proxy {
    fn start(servers: &[Server]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut command = Command::new("/usr/sbin/haproxy");
        command.args(["-db", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/haproxy.cfg")]);
        command.env("ONCEVM_BIND", "fd@0").stdin(OwnedFd::from(listener));
        for (number, server) in (1..).zip(servers) {
            command.env(format!("ONCEVM_{number}"), server.address.to_string());
        }
        Self(command.spawn().expect("install haproxy"), address)
    }

    fn ask(&self, route: &str, headers: &[&str], body: &str) -> Response {
        Client::connect(self.1).unwrap().ask(route, headers, body.as_bytes()).unwrap()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Calls `disturb` while the first server has a run in flight. Returns the status of each failure.
fn under_load(
    proxy: &Proxy,
    servers: &mut [Server],
    token: &str,
    disturb: fn(&mut Server),
) -> Vec<u16> {
    let (is_done, statuses) = (AtomicBool::new(false), Mutex::new(Vec::new()));
    let client = |client: usize| {
        for number in (client..).step_by(CLIENTS).take_while(|_| !is_done.load(SeqCst)) {
            let request =
                python(&format!("import time; time.sleep(1); print({number})")).to_string();
            let answer = proxy.ask(RUNS, &[JSON, token], &request);
            if answer.status == 200 {
                answer.assert_prints(&format!("{number}\n"));
            }
            statuses.lock().unwrap().push(answer.status);
        }
    };
    thread::scope(|scope| {
        let _stop = StopOnDrop(&is_done);
        for index in 0..CLIENTS {
            drop(scope.spawn(move || client(index)));
        }
        let answers = || statuses.lock().unwrap().len();
        wait_until(|| answers() >= CLIENTS);
        let starts = |server: &Server| server.read("audit").matches("\"start\"").count();
        let before = starts(&servers[0]);
        wait_until(|| starts(&servers[0]) > before);
        disturb(&mut servers[0]);
        let so_far = answers();
        wait_until(|| answers() >= so_far + 4 * CLIENTS);
    });
    statuses.into_inner().unwrap().into_iter().filter(|status| *status != 200).collect()
}

#[test]
fn a_drain_loses_nothing_and_a_kill_only_what_was_in_flight() {
    let (section, token) = tenant("platform");
    let config =
        format!("pools.python = 1\ndrain.delay_ms = 3000\naudit.path = 'audit'\n{section}");
    let mut servers = [(); 3].map(|()| serve(&config));
    for server in &servers {
        server.wait_until_ready();
    }
    let proxy = Proxy::start(&servers);

    let failures = under_load(&proxy, &mut servers, &token, Server::stop);
    assert_eq!(failures, [0; 0]);

    let failures =
        under_load(&proxy, &mut servers[1..], &token, |server| server.signal(Signal::KILL));
    let count = |event| servers[1].read("audit").matches(event).count();
    let in_flight = count("\"start\"") - count("\"end\"");
    println!("{in_flight} runs were in flight, and the failures were {failures:?}");
    // A request may have reached it without having started.
    assert!((in_flight..=CLIENTS).contains(&failures.len()));
    assert!(failures.iter().all(|status| *status == 502));
}

#[test]
#[ignore = "starts several VMs"]
fn a_sandboxs_id_leads_to_its_executor() {
    let servers =
        ["first", "second", "third"].map(|name| serve(&format!("executor.name = '{name}'")));
    let proxy = Proxy::start(&servers);
    for server in &servers {
        server.wait_until_ready();
    }
    for server in &servers {
        let sandbox = Remote::start(server, &[], serde_json::json!({"image": "bash"}));
        for _ in 0..3 {
            assert_eq!(proxy.ask(&format!("GET {}", sandbox.path), &[], "").status, 200);
        }
    }
}
