use std::io::Read;
use std::sync::mpsc;

use oncevm_grants::{Egress, Grant};

use crate::support::*;

fn to(hosts: &[&str]) -> Grant {
    Grant::egress(Egress::to(hosts).unwrap())
}

fn dials(vm: &Vm, server: &str) -> Vec<String> {
    vm.ask(&format!("CONNECT {server}"), "");
    vm.events().iter().filter_map(|it| it.strip_prefix("dial ")).map(String::from).collect()
}

#[test]
fn the_public_web_has_no_address_of_the_host_or_its_network_in_any_form() {
    let vm = Vm::with(Grant::egress(Egress::public_web()), None);
    let short = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 \
                 172.31.255.255 192.0.0.192 192.168.0.1 224.0.0.1 255.255.255.255";
    let wrapped = |it| [format!("::ffff:{it}"), format!("64:ff9b::{it}"), format!("::{it}")];
    let long = ":: ::1 fe80::1 fc00::1 fd00:ec2::254 fec0::1 ff02::1 2002:7f00:1:: 2001::1 \
                64:ff9b:1::a00:1 ::ffff:0:7f00:1";
    let all = short.split(' ').chain(long.split(' ')).map(String::from);
    for address in all.chain(short.split(' ').flat_map(wrapped)) {
        let literal = if address.contains(':') { format!("[{address}]") } else { address.clone() };
        for host in [literal, format!("is-{}.test", address.replace(':', "_"))] {
            for line in [format!("CONNECT {host}:443"), format!("GET http://{host}/")] {
                assert_response(&vm.ask(&line, ""), 403, "has no public address");
            }
        }
    }
    assert!(!vm.events().iter().any(|event| event.starts_with("dial")));
    assert_eq!(dials(&vm, "172.32.0.1:443"), ["172.32.0.1:443"]);
    assert_eq!(dials(&vm, "[2606:4700::1]:80"), ["[2606:4700::1]:80"]);
    assert_response(&vm.ask("CONNECT a.test:22", ""), 403, "no grant allows a.test:22");
}

#[test]
fn the_hosts_own_public_address_is_reached_only_by_a_rule_that_names_it() {
    let vm = Vm::with(to(&["*", "is-9.9.9.1.test:8443"]), None);
    for server in ["9.9.9.1:443", "[::ffff:9.9.9.1]:80", "is-9.9.9.1.test:443"] {
        assert_response(&vm.ask(&format!("CONNECT {server}"), ""), 403, "has no public address");
    }
    assert_eq!(dials(&vm, "is-9.9.9.1.test:8443"), ["9.9.9.1:8443"]);
}

#[test]
fn a_name_is_resolved_once_and_only_its_checked_addresses_are_dialled() {
    let (vm, name) =
        (Vm::with(to(&["*.test"]), None), "is-127.0.0.1-and-8.8.8.8-and-10.0.0.1.test");
    assert_response(&vm.ask(&format!("CONNECT {name}:443"), ""), 502, "cannot connect");
    let allowed = format!("allowed egress {name}:443");
    assert_eq!(vm.events()[..3], [&format!("resolve {name}"), &allowed, "dial 8.8.8.8:443"]);
}

#[test]
fn a_host_that_is_not_listed_is_not_even_resolved() {
    let vm = Vm::with(to(&["Exact.test", "*.below.test:8443", "any.test:*"]), None);
    for server in ["exact.test:80", "EXACT.test.:443", "a.b.below.test:8443", "any.test:1"] {
        assert_eq!(dials(&vm, server).len(), 1, "{server}");
    }
    let others = "exact.test:81 a.exact.test:80 exact.test.a:80 below.test:8443 abelow.test:8443";
    for server in others.split(' ').chain(["a.below.test:443", "1.1.1.1:80"]) {
        assert_response(&vm.ask(&format!("CONNECT {server}"), ""), 403, "no grant allows");
        assert_eq!(vm.events(), [format!("refused egress {server}")]);
    }
    for line in ["GET http://exact.test@a.test/", "GET http://a.test\\.exact.test/", "CONNECT a"] {
        assert_response(&vm.ask(line, ""), 400, "ask for an http:// URL");
    }
}

#[test]
fn an_operator_can_list_a_private_address_or_network() {
    let rules = Egress::to(["10.0.0.5:5432", "*.test"]).unwrap().private("192.168.1.0/24").unwrap();
    let vm = Vm::with(Grant::egress(rules), None);
    assert_eq!(dials(&vm, "10.0.0.5:5432"), ["10.0.0.5:5432"]);
    assert_eq!(dials(&vm, "is-192.168.1.9.test:80"), ["192.168.1.9:80"]);
    for server in ["is-10.0.0.5.test:80", "is-192.168.2.9.test:80", "192.168.1.9:80"] {
        assert!(dials(&vm, server).is_empty(), "{server}");
    }
}

#[test]
fn a_request_and_a_tunnel_carry_their_bytes() {
    let mock = Mock::start(|_, stream| reply(stream, "200 OK", "page"));
    let vm = Vm::with(to(&["a.test"]), Some(&mock));
    let headers = "Host: b.test\r\nProxy-Authorization: x\r\nAccept: *";
    let request = format!("GET http://a.test/p?q HTTP/1.1\r\n{headers}\r\n\r\n");
    assert_response(&vm.send(&request), 200, "\r\n\r\npage");
    let tunnelled = vm.send("CONNECT a.test:443 HTTP/1.1\r\n\r\nany bytes\r\n\r\n");
    assert!(
        tunnelled.contains("established\r\n\r\nHTTP/1.1 200 OK") && tunnelled.ends_with("page")
    );
    let passed_on = "GET /p?q HTTP/1.1\r\nHost: a.test\r\nAccept: *\r\nConnection: close\r\n\r\n";
    assert_eq!(mock.requests(), [passed_on, "any bytes\r\n\r\n"]);
}

#[test]
fn connections_and_bytes_are_capped() {
    let mock = Mock::start(|_, stream| reply(stream, "200 OK", "x".repeat(200_000)));
    let fetch = |vm: &Vm| vm.send("CONNECT a.test:443 HTTP/1.1\r\n\r\n\r\n");
    let vm = Vm::with(to(&["a.test"]).max_uses(1), Some(&mock));
    assert!(fetch(&vm).len() > 200_000);
    assert_response(&fetch(&vm), 429, "has had its 1 uses");
    let vm = Vm::with(to(&["a.test"]).max_bytes(100_000), Some(&mock));
    assert!(fetch(&vm).len() < 100_100);
    assert_eq!(vm.events().last().unwrap(), "failed: the grant it has had its 100000 bytes");
    assert_response(&fetch(&vm), 429, "has had its 100000 bytes");
}

#[test]
fn the_end_of_the_vm_ends_its_connections() {
    let (arrived, has_arrived) = mpsc::channel();
    let mock = Mock::start(move |_, mut stream| {
        arrived.send(()).unwrap();
        let _ = stream.read(&mut [0]);
    });
    let vm = Vm::with(to(&["a.test"]), Some(&mock));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_response(&vm.ask("GET http://a.test/", ""), 502, "connection ended"));
        has_arrived.recv().unwrap();
        vm.gateway.close();
    });
}

#[test]
fn a_lookup_is_recorded_and_leaves_the_host_only_for_a_name_that_is_listed() {
    let vm = Vm::with(to(&["a.test:22", "*.below.test", "is-10.0.0.1.test"]), None);
    assert!(vm.gateway.look_up(b"A.test."));
    assert_eq!(vm.events(), ["resolve a.test", "allowed lookup a.test", "ended"]);
    for name in ["b.test", "below.test", "x.a.test"] {
        assert!(!vm.gateway.look_up(name.as_bytes()));
        assert_eq!(vm.events(), [format!("refused lookup {name}")]);
    }
    let long = "a".repeat(250) + ".below.test";
    for name in [&b""[..], b"a.test:22", b"\xff.below.test", b"a\n.below.test", long.as_bytes()] {
        assert!(!vm.gateway.look_up(name));
        assert_eq!(vm.events(), ["refused lookup "]);
    }
    assert!(!vm.gateway.look_up(b"is-10.0.0.1.test"));
    assert_eq!(vm.events(), ["resolve is-10.0.0.1.test", "refused lookup is-10.0.0.1.test"]);
}

#[test]
fn lookups_are_capped_apart_from_connections() {
    let mock = Mock::start(|_, stream| reply(stream, "200 OK", "page"));
    let vm = Vm::with(to(&["*.test"]).max_uses(1), Some(&mock));
    assert!(vm.gateway.look_up(b"a.test") && !vm.gateway.look_up(b"b.test"));
    assert!(!vm.events().contains(&"resolve b.test".into()));
    assert!(vm.connect("a.test:80", "\r\n").unwrap().ends_with("page"));
    assert_eq!(vm.connect("a.test:80", "\r\n"), None);
}

#[test]
fn a_direct_connection_is_checked_as_a_tunnel_is_and_succeeds_only_if_the_hosts_does() {
    let mock = Mock::start(|_, stream| reply(stream, "200 OK", "page"));
    let vm = Vm::with(to(&["*", "[::1]:22"]), Some(&mock));
    for target in ["a.test:443", "1.1.1.1:80", "[::1]:22"] {
        assert!(vm.connect(target, "\r\n").unwrap().starts_with("HTTP/1.1 200 OK"), "{target}");
    }
    vm.events();
    let refused =
        "a.test:22 a.test a.test:0 10.0.0.1:80 [::1]:80 198.19.0.1:80 is-127.0.0.1.test:80";
    for target in refused.split(' ').map(str::as_bytes).chain([&b"\xff:80"[..], b"a\r\nb:80"]) {
        assert_eq!(vm.connect(target, "\r\n"), None);
        assert!(vm.events().last().unwrap().starts_with("refused egress"));
    }
    assert_eq!(mock.requests().len(), 3);
    assert_eq!(Vm::with(to(&["*"]), None).connect("a.test:443", ""), None);
}

#[test]
fn the_guest_is_told_only_of_the_loopback_addresses_that_are_listed() {
    let vm = Vm::with(to(&["*", "127.0.0.1:81", "[::1]:*", "10.0.0.1:1", "localhost:2"]), None);
    let expected = ["127.0.0.1:81", "[::1]:0"].map(|it| it.parse().unwrap());
    assert_eq!(vm.gateway.egress().unwrap(), expected);
    assert_eq!(Vm::with(Grant::function(|_| Ok(1.into())), None).gateway.egress(), None);
}
