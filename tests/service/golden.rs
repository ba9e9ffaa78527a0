//! The audit log as a release has written it. `tests/golden/README.md` has the rule.

use std::collections::BTreeSet;
use std::mem::discriminant;

use oncevm_test_support::mock::{Mock, reply};
use serde_json::{Value, json};

use crate::support::*;

/// Whether `new` has each field of `old`, with its type. A null stands for any.
fn keeps_fields(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            old.iter().all(|(name, it)| new.get(name).is_some_and(|new| keeps_fields(it, new)))
        }
        _ => old.is_null() || discriminant(old) == discriminant(new),
    }
}

#[test]
fn every_audit_event_has_the_fields_of_the_golden_log() {
    let (mock, (section, token)) = (Mock::start(|_, it| reply(it, "200 OK", "7")), tenant("acme"));
    let config = format!("audit.path = 'audit'\ngrants.ask.webhook = '{}'\n", mock.url());
    let (server, headers) = (serve(&format!("{config}{section}\ngrants = ['ask']")), [&*token]);
    let spec = json!({"language": "python", "grants": ["ask"], "labels": {"team": "a"}});
    let sandbox = Remote::start(&server, &headers, spec);
    let mut cell = python("import oncevm; oncevm.call('ask')");
    cell["mode"] = json!("cell");
    assert_eq!(sandbox.json("POST", "/runs", cell)["result"], 7);
    sandbox.json("POST", "/processes", json!({"args": ["true"]}));
    sandbox.get("/ports/1/path");
    sandbox.ask("DELETE", "", &json!(null));
    let events = |all: &[Value]| BTreeSet::from_iter(all.iter().map(|it| it["event"].to_string()));
    let records = eventually(|| Some(server.records("audit")).filter(|it| events(it).len() >= 8));

    let golden = include_str!("../golden/audit.jsonl").lines();
    let golden: Vec<Value> = golden.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events(&golden) == events(&records), "it is now:\n{}", server.read("audit"));
    for old in &golden {
        let new = records.iter().find(|it| it["event"] == old["event"]).unwrap();
        assert!(new["format"] == 1 && keeps_fields(old, new), "{old} has become {new}");
    }
}
