use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn a_run_is_recorded_without_its_token_and_cannot_forge_a_record() {
    let (section, token) = tenant("acme");
    let server = serve(&format!("audit.path = 'audit'\n{section}"));
    let forged = "\"}\n{\"format\":1,\"event\":\"end\"}\u{2028}\u{85}\r";
    let mut request = python("import sys; raise type(sys.argv[1], (Exception,), {})('private')");
    (request["args"], request["labels"]) = (json!([forged]), json!({forged: "label"}));
    request["env"] = json!({"KEY": "hidden"});
    let response = server.post(&[&token], &request).json();

    let [start, end] = &server.records("audit")[..] else { panic!("{}", server.read("audit")) };
    for (record, event) in [(start, "start"), (end, "end")] {
        let expected = json!([1, event, "acme", response["id"]]);
        assert_eq!(json!(["format", "event", "tenant", "id"].map(|key| &record[key])), expected);
        assert!(record["time"].as_str().unwrap().ends_with('Z'));
    }
    for field in ["code", "args", "labels"] {
        assert_eq!(start[field], request[field]);
    }
    assert_eq!(start["image"], response["image"]);
    assert_eq!(start["limits"]["wall_ms"], 600_000);
    assert_eq!([&end["status"], &end["error_type"]], ["error", forged]);
    assert_eq!(end["usage"], response["usage"]);

    let text = server.read("audit") + &server.read("stderr");
    for absent in [token.rsplit(' ').next().unwrap(), "hidden", "\u{2028}", "\u{85}", "\r"] {
        assert!(!text.contains(absent), "{absent:?}");
    }
    let mode = fs::metadata(server.dir.path().join("audit")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn a_crash_leaves_the_start_and_the_code_can_be_left_out() {
    let mut server = serve("[audit]\npath = 'audit'\nhash_only = true\nsync = true");
    let mut client = server.submit(&[NDJSON], &python(SLEEP));
    client.response().unwrap();
    server.process.kill().unwrap();
    let [start] = &server.records("audit")[..] else { panic!("{}", server.read("audit")) };
    assert_eq!(start["code_hash"], format!("blake3:{}", blake3::hash(SLEEP.as_bytes())));
    assert!(!server.read("audit").contains("sleep"));
}

#[test]
fn the_log_follows_a_rotation_and_no_run_goes_unrecorded() {
    let server = serve("audit.path = 'audit'");
    let at = |name| server.dir.path().join(name);
    server.post(&[], &python("print(1)")).assert_prints("1\n");
    fs::rename(at("audit"), at("audit.1")).unwrap();
    fs::write(at("audit"), "{\"half a record").unwrap();
    server.signal(Signal::HUP);
    server.post(&[], &python("print(2)")).assert_prints("2\n");
    assert_eq!(server.records("audit.1").len(), 2);
    let text = server.read("audit");
    assert_eq!(text.lines().filter(|line| line.starts_with("{\"format\"")).count(), 2, "{text}");

    fs::remove_file(at("audit")).unwrap();
    symlink("/dev/full", at("audit")).unwrap();
    server.post(&[], &python("print(3)")).assert_problem(500, "host_fault", "had no effect");
    assert!(server.read("stderr").contains("No space left"));
    server.get("/readyz").assert_problem(503, "not_ready", "");
    fs::remove_file(at("audit")).unwrap();
    server.wait_until_ready();
}

#[test]
fn a_tenant_can_have_a_share_of_its_own_and_escapes_do_not_inflate_a_record() {
    let (section, token) = tenant("acme");
    let server = serve(&format!("audit.path = 'audit'\n{section}audit_mib = 1"));
    let mut request = python("print(1)");
    request["args"] = json!(["\u{1}".repeat(3000)]);
    server.post(&[&token], &request).assert_prints("1\n");
    let start = server.records("audit").remove(0);
    let recorded = json!([start["code"], start["args"], start["args_base64"]]);
    assert_eq!(recorded, json!(["print(1)", null, ["AQEB".repeat(1000)]]));
    let large = python(&" ".repeat(1 << 20));
    server.post(&[&token], &large).assert_problem(429, "overloaded", "share of the audit log");
    assert_eq!((server.records("audit").len(), server.get("/readyz").status), (2, 200));

    // Now no tenant has room.
    server.post(&[&token], &python(&" ".repeat(1000 << 10))).assert_prints("");
    retry_while(200, || server.get("/readyz")).assert_problem(503, "not_ready", "audit log");
    fs::remove_file(server.dir.path().join("audit")).unwrap();
    server.wait_until_ready();
}
