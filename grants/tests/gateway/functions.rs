use std::io::Write;
use std::sync::{Arc, Mutex, RwLock, mpsc};
use std::thread;
use std::time::Duration;

use oncevm_grants::{Grant, Secret, Upstream};
use serde_json::{Value, json};

use crate::support::*;

const CALL: &str = "POST /call/it";

#[test]
fn a_closure_knows_its_caller_and_its_failures_are_answers() {
    let grant = Grant::function(|call| match call.arguments.as_str() {
        Some("fail") => Err("no\r\nrows".into()),
        Some("panic") => panic!("private"),
        _ => Ok(json!([call.name, call.holder.tenant, call.holder.run, call.arguments])),
    });
    let vm = Vm::with(grant, None);
    let answer = vm.ask("POST /call/IT", r#"{"a": 1}"#);
    assert_response(&answer, 200, r#"["it","acme","run-1",{"a":1}]"#);
    assert_eq!(vm.events(), ["allowed function IT", "ended"]);
    assert_response(&vm.ask(CALL, "\"fail\""), 500, "500 no??rows\r\n");
    let panicked = vm.ask(CALL, "\"panic\"");
    assert!(panicked.contains("the function panicked") && !panicked.contains("private"));
    assert_response(&vm.ask(CALL, &"[".repeat(100_000)), 400, "not JSON");
    assert_response(&vm.ask("GET /call/it", ""), 405, "POST");
    assert_response(&vm.ask("POST /call/others", ""), 403, "no function named others");
    assert_response(&vm.ask("GET /upstream/it", ""), 403, "no upstream named it");
    assert_response(&vm.ask("CONNECT a.test:443", ""), 403, "no grant allows");
}

#[test]
fn calls_are_limited_in_number_size_and_time() {
    let double = Grant::function(|call| Ok(json!([call.arguments, call.arguments])));
    let vm = Vm::with(double.max_uses(4).message_bytes(8), None);
    assert_response(&vm.ask(CALL, "12"), 200, "[12,12]");
    assert_response(&vm.ask(CALL, "123"), 502, "the result is over 8 bytes");
    let vast = format!("{CALL} HTTP/1.1\r\nContent-Length: {}\r\n\r\n", u64::MAX);
    assert_response(&vm.send(&vast), 413, "the arguments are over 8 bytes");
    let chunked = format!("{CALL} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nff\r\n1234567890");
    assert_response(&vm.send(&chunked), 413, "the arguments are over 8 bytes");
    assert_response(&vm.ask(CALL, "1"), 429, "has had its 4 uses");

    let (_never, held) = mpsc::channel::<Value>();
    let held = Mutex::new(held);
    let stuck = Grant::function(move |_| Ok(held.lock().unwrap().recv()?));
    let vm = Vm::with(stuck.timeout(Duration::from_millis(20)), None);
    assert_response(&vm.ask(CALL, ""), 504, "longer than 20 ms");
}

#[test]
fn calls_under_way_are_limited_for_a_vm_and_for_a_closure() {
    let gate = Arc::new(RwLock::new(()));
    let ((entered, entries), own) = (mpsc::channel(), gate.clone());
    let stuck = Grant::function(move |_| {
        entered.send(())?;
        drop(own.read());
        Ok(Value::Null)
    });
    let (vm, shut) = (Vm::with(stuck.clone(), None), gate.write().unwrap());
    thread::scope(|scope| {
        let calls = [(); 9].map(|()| scope.spawn(|| vm.ask(CALL, "")));
        assert_eq!(entries.iter().take(8).count(), 8);
        assert!(entries.recv_timeout(Duration::from_millis(200)).is_err());
        drop(shut);
        for call in calls {
            assert_response(&call.join().unwrap(), 200, "null");
        }
    });

    entries.recv().unwrap();
    let (hasty, _shut) = (Vm::with(stuck.clone().timeout(Duration::ZERO), None), gate.write());
    for _ in 0..256 {
        assert_response(&hasty.ask(CALL, ""), 504, "");
        entries.recv().unwrap();
    }
    assert_response(&Vm::with(stuck.clone(), None).ask(CALL, ""), 503, "too many calls under way");
    let another_tenant = Vm::of("other", stuck.timeout(Duration::ZERO), None, true);
    assert_response(&another_tenant.ask(CALL, ""), 504, "");
    entries.recv().unwrap();
}

#[test]
fn a_use_that_cannot_be_recorded_is_not_made() {
    let vm = Vm::of("acme", Grant::function(|_| Ok(Value::Null)), None, false);
    assert_response(&vm.ask(CALL, ""), 503, "cannot record");
    assert_eq!(vm.events(), ["allowed function it"]);
}

#[test]
fn a_webhook_is_told_the_tenant_and_the_run() {
    let mock = Mock::start(|request, mut stream| match request {
        _ if request.contains("\":1") => reply(stream, "200 OK", r#"{"key": "hook-key"}"#),
        _ if request.contains("\":2") => reply(stream, "422 No", r#"{"error": "no such table"}"#),
        _ if request.contains("\":3") => reply(stream, "302 Found\r\nLocation: /b", "private"),
        _ => {
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
            while stream.write_all(b" ").is_ok() {
                thread::sleep(Duration::from_millis(5));
            }
        }
    });
    let server = Upstream::new("http://hooks.test/a?b").unwrap();
    let grant = Grant::webhook(server.header("X-Key", Secret::new("hook-key").unwrap()).unwrap());
    let vm = Vm::with(grant.clone(), Some(&mock));
    assert_response(&vm.ask(CALL, "1"), 200, r#"{"key":"********"}"#);
    let request = &mock.requests()[0];
    assert!(request.starts_with("POST /a?b ") && request.contains("X-Key: hook-key\r\n"));
    let body: Value = serde_json::from_str(request.split("\r\n\r\n").nth(1).unwrap()).unwrap();
    let told = json!({"function": "it", "tenant": "acme", "run": "run-1", "sandbox": null, "arguments": 1});
    assert_eq!(body, told);
    assert_response(&vm.ask(CALL, "2"), 500, "no such table");
    assert_response(&vm.ask(CALL, "3"), 502, "answered with status 302");
    let hasty = Vm::with(grant.timeout(Duration::from_millis(100)), Some(&mock));
    assert_response(&hasty.ask(CALL, "4"), 504, "");
}
