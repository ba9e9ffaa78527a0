use oncevm_grants::Grant;

use crate::support::*;

fn echo() -> Vm {
    Vm::with(Grant::function(|call| Ok(call.arguments.clone())), None)
}

#[test]
fn what_two_parsers_could_read_differently_is_refused() {
    let (vm, many, long) = (echo(), "A: b\r\n".repeat(129), "b".repeat(64 << 10));
    for rest in [
        "Content-Length: 1\r\nContent-Length: 1\r\n\r\n1",
        "Content-Length: +1\r\n\r\n1",
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\n12\r\n0\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n\r\n\r\n",
        "A: b\r\n folded\r\n\r\n",
        "A: b\rB: c\r\n\r\n",
        "Content-Length: 5\r\n\r\n1",
        "A: b\r\n",
        &format!("{many}\r\n"),
        &format!("A: {long}\r\n\r\n"),
    ] {
        assert_response(&vm.send(&format!("POST /call/it HTTP/1.1\r\n{rest}")), 400, "");
        assert!(matches!(&vm.events()[..], [event] if event.starts_with("refused")), "{rest:.80}");
    }
    assert_response(&vm.ask("GET /", ""), 404, "only /call/ and /upstream/");
}

#[test]
fn a_flood_of_refusals_does_not_flood_the_record() {
    let vm = echo();
    let answers: Vec<_> = (0..1100).map(|_| vm.ask("GET /", "")).collect();
    assert!(answers[999].contains("no further request is answered") && answers[1000].is_empty());
    assert_eq!(vm.events().len(), 1000);
}
