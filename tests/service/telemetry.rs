use std::net::TcpListener;

use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use serde_json::json;

use crate::collector::{Collector, Received};
use crate::support::*;

pub(crate) const TRACEPARENT: &str =
    "traceparent: 00-11111111111111111111111111111111-2222222222222222-01";

fn text(value: &Option<AnyValue>) -> &str {
    match value.as_ref().and_then(|value| value.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => text,
        other => panic!("{other:?} is no text"),
    }
}

#[track_caller]
pub(crate) fn attribute<'a>(attributes: &'a [KeyValue], key: &str) -> &'a str {
    text(&attributes.iter().find(|it| it.key == key).unwrap().value)
}

/// What the collector has after one request and a drain.
fn trace(protocol: &str, request: &serde_json::Value) -> (Received, serde_json::Value) {
    let collector = Collector::start(protocol == "grpc");
    let mut command = exporting_to(collector.address);
    command.env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
    command.env("OTEL_EXPORTER_OTLP_HEADERS", "key=value");
    let mut server = Server::start(&mut command, "");
    let response = server.post(&[TRACEPARENT], request).json();
    server.stop();
    let received = std::mem::take(&mut *collector.received.lock().unwrap());
    (received, response)
}

#[test]
fn a_run_is_a_span_under_the_callers_and_its_output_is_logs_of_that_span() {
    let mut request = python("import sys; print('one\\ntwo ☕'); sys.stderr.write('oops')");
    request["labels"] = json!({"job": "nightly"});
    for protocol in ["http/protobuf", "grpc"] {
        let (Received { spans, logs, resource, headers }, response) = trace(protocol, &request);
        assert_eq!(attribute(&resource, "service.name"), "oncevm");
        assert_eq!(headers["key"], "value");
        let [stages @ .., run] = &spans[..] else { panic!("no span over {protocol}") };
        assert_eq!((&run.trace_id[..], &run.parent_span_id[..]), (&[0x11; 16][..], &[0x22; 8][..]));
        assert_eq!(attribute(&run.attributes, "oncevm.run.id"), response["id"]);
        assert_eq!(attribute(&run.attributes, "oncevm.label.job"), "nightly");
        assert_eq!(attribute(&run.attributes, "oncevm.status"), "ok");

        assert_eq!(Vec::from_iter(stages.iter().map(|it| &it.name)), ["queue", "restore", "run"]);
        for stage in stages {
            assert_eq!((&stage.trace_id, &stage.parent_span_id), (&run.trace_id, &run.span_id));
            assert!(run.start_time_unix_nano <= stage.start_time_unix_nano);
            assert!(stage.end_time_unix_nano <= run.end_time_unix_nano);
        }
        let lines =
            logs.iter().map(|log| (attribute(&log.attributes, "log.iostream"), text(&log.body)));
        let expected = [("stdout", "one"), ("stdout", "two ☕"), ("stderr", "oops")];
        assert_eq!(Vec::from_iter(lines), expected);
        assert!(logs.iter().all(|it| it.trace_id == run.trace_id && it.span_id == run.span_id));
    }
}

#[test]
fn compiling_has_a_span_of_its_own() {
    let request = json!({"language": "go", "code": "never cached", "limits": {"compile_ms": 1}});
    let (Received { spans, .. }, _) = trace("http/protobuf", &request);
    let names = Vec::from_iter(spans.iter().map(|it| &it.name));
    assert_eq!(names, ["queue", "restore", "compile", "POST /v1/runs"]);
}

#[test]
fn a_collector_that_never_answers_holds_no_run_up() {
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = exporting_to(deaf.local_addr().unwrap());
    // A run that waited for an export would wait for an hour, and the queues overflow at once.
    command.env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000");
    for queue in ["BSP", "BLRP"] {
        command.env(format!("OTEL_{queue}_MAX_QUEUE_SIZE"), "2");
        command.env(format!("OTEL_{queue}_SCHEDULE_DELAY"), "1");
    }
    let mut server = Server::start(&mut command, "");
    let flood = || {
        server.post(&[], &python("print('y\\n' * 999)")).assert_prints(&("y\n".repeat(999) + "\n"))
    };
    flood();
    let _stuck = deaf.accept().unwrap();
    for _ in 0..3 {
        flood();
    }
    server.stop();
}

#[test]
fn a_collector_that_is_down_shows_in_a_metric_and_in_the_log() {
    let broken = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = exporting_to(broken.local_addr().unwrap());
    std::thread::spawn(move || broken.incoming().for_each(drop));
    let server = Server::start(command.env("OTEL_BSP_SCHEDULE_DELAY", "100"), "");
    server.post(&[], &python("print(1)")).assert_prints("1\n");
    for (signal, records) in [("logs", 1), ("traces", 4)] {
        let labels = format!("signal=\"{signal}\",reason=\"export_failed\"");
        server.wait_for_metric(&format!("telemetry_dropped_total{{{labels}}}"), records);
        assert!(server.read("stderr").contains(&format!("OTLP {signal} are being dropped")));
    }
}

#[test]
fn an_exporter_or_protocol_that_is_not_supported_gets_a_warning() {
    let collector = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = exporting_to(collector.local_addr().unwrap());
    command.envs([("OTEL_TRACES_EXPORTER", "console"), ("OTEL_LOGS_EXPORTER", "otlp, Zipkin")]);
    let server = Server::start(command.env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"), "");
    server.wait_until_ready();
    let log = server.read("stderr");
    assert!(
        ["\"console\"", "\"zipkin\"", "\"http/json\""].iter().all(|it| log.contains(it)),
        "{log}"
    );
}
