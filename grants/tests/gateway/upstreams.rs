use std::io::Write;

use oncevm_grants::{Grant, Secret, Upstream};

use crate::support::*;

const KEY: &str = "sk-4f/9a+77";

fn api(mock: &Mock) -> Vm {
    let server = Upstream::new("http://api.test/v1/").unwrap();
    let server = server.allow("get", "/items/*").unwrap().allow("*", "/echo").unwrap();
    let server = server.header("Authorization", Secret::new(KEY).unwrap().prefix("Bearer"));
    Vm::with(Grant::upstream(server.unwrap()), Some(mock))
}

#[test]
fn the_host_sets_the_credential_and_the_server() {
    let mock =
        Mock::start(|_, stream| reply(stream, "201 Made\r\nSet-Cookie: a=b\r\nX-A: b", "ok"));
    let vm = api(&mock);
    let headers = "Host: evil.test\r\nauthorization: mine\r\nConnection: Authorization\r\n\
                   X-HTTP-Method-Override: DELETE\r\nX_Original_URL: /admin\r\nRange: bytes=3-\r\n\
                   Accept-Encoding: gzip\r\nAccept: */*";
    let answer = vm.send(&format!("GET /upstream/it/items/7?q=../1 HTTP/1.1\r\n{headers}\r\n\r\n"));
    assert_eq!(
        answer,
        "HTTP/1.1 201 Made\r\nX-A: b\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok"
    );
    let expected = format!(
        "GET /v1/items/7?q=../1 HTTP/1.1\r\nHost: api.test\r\nAccept: */*\r\nAccept-Encoding: identity\r\n\
         Authorization: Bearer {KEY}\r\nConnection: close\r\n\r\n"
    );
    assert_eq!(mock.requests(), [expected]);
    assert_eq!(vm.events()[0], "allowed upstream it GET /items/7");
}

#[test]
fn no_path_or_method_leads_beyond_what_is_allowed() {
    let mock = Mock::start(|_, stream| reply(stream, "200 OK", ""));
    let vm = api(&mock);
    let tricks = "../admin %2e%2e/admin .%2E/admin ..%2fadmin %252e%252e/admin ..;/admin ..%5cadmin \
                  ..\\admin %c0%ae%c0%ae/admin %ef%bc%8e%ef%bc%8e/admin ..%20/admin a%00 a%0d%0aX:y /a ..";
    for trick in tricks.split(' ') {
        let answer = vm.ask(&format!("GET /upstream/it/items/{trick}"), "");
        assert_response(&answer, 403, "could be read as another");
    }
    for line in [
        "DELETE /upstream/it/items/7",
        "GET /upstream/it/items",
        "GET /upstream/it/echo/more",
        "GET /upstream/it/@evil.test/items/",
        "GET /upstream/it?/items/",
        "TRACE /upstream/it/echo",
    ] {
        assert_response(&vm.ask(line, ""), 403, "does not allow");
    }
    assert_response(&vm.ask("GET /upstream/others/echo", ""), 403, "no upstream named others");
    assert!(mock.requests().is_empty());
    assert!(vm.events().iter().all(|event| event.starts_with("refused upstream")));
}

#[test]
fn the_host_follows_no_redirect() {
    let mock = Mock::start(|request, stream| {
        let place = request.rsplit("\r\n").next().unwrap();
        reply(stream, &format!("307 Go\r\nLocation: {place}"), "");
    });
    let (vm, own) = (api(&mock), "http://127.0.0.1:7879/upstream/it/items/1");
    let elsewhere =
        ["http://evil.test/v1/items/1", "//evil.test/v1/a", "/v1x/a", "http://api.test:81/v1/a"];
    let here = [("/v1/items/1", own), ("http://API.test/v1/items/1", own)];
    for (place, seen) in here.into_iter().chain(elsewhere.map(|it| (it, it))) {
        let answer = vm.ask("POST /upstream/it/echo", place);
        assert_response(&answer, 307, &format!("Location: {seen}\r\n"));
    }
    assert_eq!(mock.requests().len(), 6);
}

#[test]
fn a_guest_can_follow_the_links_to_further_pages() {
    let mock = Mock::start(|request, stream| {
        let links = request.rsplit("\r\n").next().unwrap();
        reply(stream, &format!("200 OK\r\nLink: {links}"), "");
    });
    let (vm, own) = (api(&mock), "http://127.0.0.1:7879/upstream/it/items/1");
    let others = r#"; rel="next"; title="\"</v1/a>", <http://evil.test/v1/a>; rel=help"#;
    let links = format!("<http://api.test/v1/items/1?page=2,3>{others}, </v1/items/1>; rel=first");
    let seen = format!("Link: <{own}?page=2,3>{others}, <{own}>; rel=first\r\n");
    assert_response(&vm.ask("POST /upstream/it/echo", &links), 200, &seen);
}

#[test]
fn a_server_that_echoes_the_secret_does_not_reveal_it() {
    let mock = Mock::start(|request, mut stream| {
        if request.ends_with("zip") {
            return reply(stream, "200 OK\r\nContent-Encoding: gzip", request);
        }
        let chunks: String = KEY.chars().map(|letter| format!("1\r\n{letter}\r\n")).collect();
        let head = format!("HTTP/1.1 401 {KEY}\r\nX-Key: {KEY}\r\nTransfer-Encoding: chunked");
        let _ = write!(stream, "{head}\r\n\r\n{chunks}0\r\nX-Key: {KEY}\r\n\r\n");
    });
    let (vm, stars) = (api(&mock), "*".repeat(KEY.len()));
    let answer = vm.send("GET /upstream/it/echo HTTP/1.0\r\n\r\n");
    assert_eq!(
        answer,
        format!("HTTP/1.1 401 {stars}\r\nX-Key: {stars}\r\nConnection: close\r\n\r\n{stars}")
    );
    assert_response(&vm.ask("POST /upstream/it/echo", "zip"), 502, "compressed its answer");
    assert!(!vm.events().concat().contains(KEY));
}

#[test]
fn a_server_may_give_only_eight_interim_answers() {
    let mock = Mock::start(|request, mut stream| {
        let count = request.rsplit("\r\n").next().unwrap().parse().unwrap();
        let hints = "HTTP/1.1 103 Early Hints\r\n\r\n".repeat(count);
        let _ = write!(stream, "{hints}HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
    });
    let vm = api(&mock);
    assert_response(&vm.ask("POST /upstream/it/echo", "8"), 200, "ok");
    assert_response(&vm.ask("POST /upstream/it/echo", "9"), 502, "no final answer");
}

#[test]
fn a_second_request_cannot_ride_in_a_body() {
    let mock = Mock::start(|_, stream| reply(stream, "200 OK", ""));
    let (vm, rider) = (api(&mock), "DELETE /v1/admin HTTP/1.1\r\n\r\n");
    let head =
        "POST /upstream/it/echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue";
    for size in [1, 7, 4096] {
        let answer = vm
            .send_in_pieces(&format!("{head}\r\n\r\n1;a=b\r\nx\r\n0\r\nA: b\r\n\r\n{rider}"), size);
        assert_response(&answer, 100, "HTTP/1.1 200 OK");
    }
    assert!(mock.requests().iter().all(|it| it.ends_with("close\r\n\r\n1\r\nx\r\n0\r\n\r\n")));
}
