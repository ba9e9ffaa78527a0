//! The OpenAPI document. Its schemas come from the types that the routes read and write.

use oncevm_executor::{ImageInfo, unstable};
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::problem::{PROBLEM_JSON, Problem};
use super::runs::{Event, NDJSON};
use super::{Images, JSON, METRICS};

pub(super) fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let mut reading = settings.clone().for_deserialize().into_generator();
    let mut writing = settings.for_serialize().into_generator();
    let (request, problem) =
        (reading.subschema_for::<unstable::Request>(), writing.subschema_for::<Problem>());

    let operation = |id: &str, summary: &str, content: Value| {
        json!({
            "operationId": id,
            "summary": summary,
            "responses": {
                "200": {"description": "Success", "content": content},
                "default": {
                    "description": "A refusal, or a fault of the host",
                    "headers": {"Retry-After": {"description": "Seconds, if it is retryable", "schema": {"type": "integer"}}},
                    "content": {PROBLEM_JSON: {"schema": problem}},
                },
            },
        })
    };
    let open = |id, summary, media_type: &str, kind: &str| {
        let mut operation = operation(id, summary, json!({media_type: {"schema": {"type": kind}}}));
        operation["security"] = json!([]);
        json!({"get": operation})
    };

    let mut run = operation(
        "run",
        "Run code in a fresh microVM. Code that fails is still a success here",
        json!({
            JSON: {"schema": writing.subschema_for::<unstable::Response>()},
            NDJSON: {"schema": writing.subschema_for::<Event>()},
        }),
    );
    let example =
        json!({"language": "python", "code": "def handler(n): return n * 2", "inputs": 21});
    run["requestBody"] =
        json!({"required": true, "content": {JSON: {"schema": request, "example": example}}});
    run["parameters"] = json!([{
        "name": "traceparent", "in": "header", "schema": {"type": "string"},
        "description": "The W3C trace context of the parent of the run's span",
    }]);
    let list = operation(
        "listImages",
        "List the images",
        json!({JSON: {"schema": writing.subschema_for::<Images>()}}),
    );
    let mut one = operation(
        "getImage",
        "Describe an image",
        json!({JSON: {"schema": writing.subschema_for::<ImageInfo>()}}),
    );
    one["parameters"] = json!([{
        "name": "name", "in": "path", "required": true, "schema": {"type": "string"},
        "example": "python", "description": "A name, alias or digest",
    }]);
    let mut metrics = open("metrics", "Prometheus metrics", METRICS, "string");
    metrics["get"]["security"] = json!([{}, {"bearer": []}]);

    let mut schemas = reading.take_definitions(true);
    schemas.extend(writing.take_definitions(true));
    json!({
        "openapi": "3.1.0",
        "info": {"title": "oncevm", "version": env!("CARGO_PKG_VERSION")},
        // A service on loopback may have no tokens.
        "security": [{"bearer": []}, {}],
        "paths": {
            "/v1/runs": {"post": run},
            "/v1/images": {"get": list},
            "/v1/images/{name}": {"get": one},
            "/healthz": open("health", "Whether the service answers", "text/plain", "string"),
            "/readyz": open("readiness", "Whether its pools are warm and it is not draining", "text/plain", "string"),
            "/metrics": metrics,
            "/openapi.json": open("openapi", "This document", JSON, "object"),
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    })
}
