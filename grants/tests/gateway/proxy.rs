use std::io::Write;

use oncevm_grants::{Egress, Grant, Proxy, Secret, Upstream};

use crate::support::*;

const URL: &str = "http://10.9.9.9:3128";
const DIAL_PROXY: &str = "dial 10.9.9.9:3128";

/// The server's greeting comes in one write with the proxy's answer.
fn mock() -> Mock {
    Mock::start(|request, mut stream| {
        let answer = match request.starts_with("CONNECT") {
            true => "HTTP/1.1 200 Connected\r\n\r\nhello",
            false => "direct",
        };
        stream.write_all(answer.as_bytes()).unwrap();
        let _ = std::io::copy(&mut stream, &mut std::io::sink());
    })
}

fn to(hosts: &[&str]) -> Grant {
    Grant::egress(Egress::to(hosts).unwrap())
}

fn dials(vm: &Vm, target: &str) -> Vec<String> {
    vm.connect(target, "\r\n");
    let is_on_network = |it: &String| it.starts_with("dial") || it.starts_with("resolve");
    vm.events().into_iter().filter(is_on_network).collect()
}

#[test]
fn by_default_a_proxy_gets_only_addresses_that_the_host_has_checked() {
    let mock = mock();
    let proxy = Proxy::new("HTTP://me:p%40ss@10.9.9.9:3128/").unwrap();
    assert!(!format!("{proxy:?}").contains("ss"));
    let vm = Vm::behind(proxy, to(&["*"]), &mock);
    assert_eq!(vm.connect("is-10.0.0.1-and-8.8.8.8.test:443", "").unwrap(), "hello");
    let expected = "CONNECT 8.8.8.8:443 HTTP/1.1\r\nHost: 8.8.8.8:443\r\n\
                    Proxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n";
    assert_eq!(mock.requests(), [expected]);
    assert!(vm.events().contains(&DIAL_PROXY.into()));
    assert_eq!(dials(&vm, "is-10.0.0.1.test:443"), ["resolve is-10.0.0.1.test"]);
    assert!(dials(&vm, "10.9.9.9:3128").is_empty());
}

#[test]
fn a_proxy_that_resolves_gets_only_names_that_are_listed_or_could_be_public() {
    let mock = mock();
    let proxy = Proxy::new(URL).unwrap().resolves_names(true);
    let vm = Vm::behind(proxy, to(&["*", "wiki", "*.corp:22"]), &mock);
    assert!(vm.gateway.look_up(b"a.test"));
    for target in ["a.test:443", "wiki:80", "git.corp:22"] {
        assert_eq!(dials(&vm, target), [DIAL_PROXY]);
        assert!(mock.requests().last().unwrap().starts_with(&format!("CONNECT {target} ")));
    }
    for host in "intranet a.internal 2130706433 0x7f.1 127.1 10.0.0.1 [::1]".split(' ') {
        assert!(dials(&vm, &format!("{host}:80")).is_empty(), "{host}");
    }
}

#[test]
fn exceptions_and_loopback_are_reached_directly_and_are_still_checked() {
    let mock = mock();
    let proxy = Proxy::new(URL).unwrap().except([".Own.test", "8.8.0.0/16", "is-10.0.0.1.test"]);
    let grant = to(&["*", "127.0.0.1:81"]);
    let vm = Vm::behind(proxy.unwrap().resolves_names(true), grant, &mock);
    assert_eq!(dials(&vm, "own.test:80"), ["resolve own.test", "dial 1.1.1.1:80"]);
    assert_eq!(dials(&vm, "a.own.test:80"), ["resolve a.own.test", "dial 1.1.1.1:80"]);
    assert_eq!(dials(&vm, "known.test:80"), [DIAL_PROXY]);
    assert_eq!(dials(&vm, "8.8.4.4:80"), ["dial 8.8.4.4:80"]);
    assert_eq!(dials(&vm, "127.0.0.1:81"), ["dial 127.0.0.1:81"]);
    assert_eq!(dials(&vm, "is-10.0.0.1.test:80"), ["resolve is-10.0.0.1.test"]);
}

#[test]
fn a_guest_learns_only_the_status_of_a_proxys_refusal() {
    let mock = Mock::start(|request, stream| reply(stream, "407 me:secret", request));
    let proxy = Proxy::new(URL).unwrap().credentials(Secret::new("me:secret").unwrap()).unwrap();
    let vm = Vm::behind(proxy.clone(), to(&["a.test"]), &mock);
    assert_eq!(vm.connect("a.test:443", ""), None);
    let api = Grant::upstream(Upstream::new("http://a.test").unwrap().allow("GET", "/*").unwrap());
    for answer in [
        vm.ask("GET http://a.test/", ""),
        Vm::behind(proxy, api, &mock).ask("GET /upstream/it/", ""),
    ] {
        assert_response(&answer, 502, "the host's proxy: it answered 407");
        assert!(!answer.contains("secret") && !answer.contains("Basic"), "{answer}");
    }
}

#[test]
fn bad_settings_are_refused_without_their_password() {
    for url in ["https://u:secret@a.test", "socks5://a.test", "http://u:secret@a.test:x", "", "a/b"]
    {
        let message = Proxy::new(url).unwrap_err().to_string();
        assert!(message.contains("http://") && !message.contains("secret"), "{message}");
    }
    let proxy = Proxy::new("proxy.test:3128").unwrap();
    for exception in ["", "*", "a.test:80", "10.0.0.0/33"] {
        assert!(proxy.clone().except([exception]).is_err(), "{exception}");
    }
    assert!(proxy.credentials(Secret::new("token").unwrap()).is_err());
}
