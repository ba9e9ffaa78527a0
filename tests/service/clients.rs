//! Clients that disconnect, are slow, or are too many.

use std::io::{Read, Write};

use crate::support::*;

#[test]
fn a_client_that_disconnects_cancels_its_run() {
    let server = serve("executor.max_running = 3\naudit.path = 'audit'");
    let headers = [&[][..], &[NDJSON], &["Connection: close"]];
    let mut running = headers.map(|headers| server.submit(headers, &python(SLEEP)));
    wait_until(|| server.records("audit").len() == 3);
    running[0].0.get_mut().write_all(b"\r\nGET").unwrap();
    let queued = server.submit(&[], &python(SLEEP));
    server.wait_for_metric("queued", 1);
    drop(queued);
    server.wait_for_metric("queued", 0);
    drop(running);
    server.wait_for_metric("runs_total{image=\"python\",status=\"cancelled\"}", 3);
    server.wait_for_metric("guest_memory_bytes", 0);
}

#[test]
fn a_client_that_sends_slowly_is_cut_off() {
    let server = serve("http.client_timeout_ms = 1000");
    let (mut silent, mut in_head, mut in_body) =
        (server.connect(), server.connect(), server.connect());
    in_head.0.get_mut().write_all(b"POST /v1/runs HTTP/1.1\r\nHo").unwrap();
    in_body.send(RUNS, &[JSON, "Content-Length: 100"], b"{").unwrap();
    in_body.response().unwrap().assert_problem(408, "client_too_slow", "1000 ms");
    for client in [&mut silent, &mut in_head] {
        assert_eq!(client.0.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_client_that_does_not_read_loses_its_run() {
    let server = serve("http.client_timeout_ms = 1000");
    // Each of these bytes takes six in JSON, which soon fills the socket.
    let mut flood = python("import os\nwhile True: os.write(1, bytes(60_000))");
    flood["limits"]["output_bytes"] = (16 << 20).into();
    let _unread = server.submit(&[NDJSON], &flood);
    eventually(|| {
        let is_cancelled =
            server.metric("runs_total{image=\"python\",status=\"cancelled\"}") == 1.0;
        assert!(server.metric("buffered_bytes") < 32e6);
        is_cancelled.then_some(())
    });
    server.wait_for_metric("buffered_bytes", 0);
}

#[test]
fn a_full_queue_or_full_buffers_answer_429() {
    let server = serve("http.buffer_mib = 1\n[executor]\nmax_running = 1\nmax_queued = 1");
    let held = [(); 2].map(|()| server.submit(&[], &python(SLEEP)));
    server.wait_for_metric("queued", 1);
    server.post(&[], &python("")).assert_problem(429, "overloaded", "queue is full");
    drop(held);
    server.wait_for_metric("buffered_bytes", 0);

    let mut uploading = server.connect();
    uploading.send(RUNS, &[JSON, "Content-Length: 1000001"], &[b' '; 1_000_000]).unwrap();
    server.wait_for_metric("buffered_bytes", 1_000_000);
    server.post(&[], &python(&" ".repeat(100_000))).assert_problem(429, "overloaded", "buffers");
    server.post(&[], &python("print(1)")).assert_prints("1\n");
}

#[test]
fn idle_unauthenticated_connections_block_no_tenant() {
    let (section, token) = tenant("acme");
    let server =
        serve(&format!("http.max_connections = 4\nhttp.client_timeout_ms = 900_000\n{section}"));
    let mut known = server.connect();
    assert_eq!(known.ask("GET /v1/images/py", &[&token], b"").unwrap().status, 200);
    let mut strangers = [(); 20].map(|()| server.connect());
    server.post(&[&token], &python("print(1)")).assert_prints("1\n");
    strangers[0].response().unwrap().assert_problem(429, "overloaded", "connections");
    assert_eq!(strangers[0].0.read(&mut [0]).unwrap(), 0);
    assert_eq!(known.ask("GET /healthz", &[], b"").unwrap().status, 200);
}
