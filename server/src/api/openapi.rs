//! The OpenAPI document. Its schemas come from the types that the routes read and write.

use oncevm_executor::{Changes, ImageInfo, unstable};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use super::runs::{Event, NDJSON};
use super::sandboxes::files::{BYTES, Entries, TAR};
use super::sandboxes::{self, Done, ForkRequest, Sandboxes, processes};
use super::{Images, JSON, METRICS};
use crate::http::problem::{PROBLEM_JSON, Problem};

struct Builder {
    reading: SchemaGenerator,
    writing: SchemaGenerator,
    paths: Value,
}

pub(crate) fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let mut api = Builder {
        reading: settings.clone().for_deserialize().into_generator(),
        writing: settings.for_serialize().into_generator(),
        paths: json!({}),
    };
    let example =
        json!({"language": "python", "code": "def handler(n): return n * 2", "inputs": 21});
    api.run(
        "/v1/runs",
        "run",
        "Run code in a fresh microVM. Code that fails is still a success here",
        example,
    );
    api.add::<Images>("get /v1/images", "listImages", "List the tenant's images");
    api.add::<ImageInfo>(
        "get /v1/images/{name}",
        "getImage",
        "Describe an image by name, alias or digest",
    );
    api.sandboxes();
    api.files();
    api.processes();
    api.ports();
    for (route, id, summary, media_type, kind) in [
        ("get /healthz", "health", "Whether the service answers", "text/plain", "string"),
        (
            "get /readyz",
            "readiness",
            "Whether its pools are warm, its audit log can be written and it is not draining",
            "text/plain",
            "string",
        ),
        ("get /metrics", "metrics", "Prometheus metrics", METRICS, "string"),
        ("get /openapi.json", "openapi", "This document", JSON, "object"),
    ] {
        api.operation(route, id, summary, json!({media_type: {"schema": {"type": kind}}}))["security"] =
            json!([]);
    }
    api.paths["/metrics"]["get"]["security"] = json!([{}, {"bearer": []}]);

    let mut schemas = api.reading.take_definitions(true);
    schemas.extend(api.writing.take_definitions(true));
    json!({
        "openapi": "3.1.0",
        "info": {"title": "oncevm", "version": env!("CARGO_PKG_VERSION")},
        // A service on loopback may have no tokens.
        "security": [{"bearer": []}, {}],
        "paths": api.paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    })
}

impl Builder {
    fn sandboxes(&mut self) {
        let body = self.body::<unstable::SandboxRequest>(json!({"language": "python"}));
        self.add::<sandboxes::Description>(
            "post /v1/sandboxes",
            "createSandbox",
            "Start a sandbox",
        )["requestBody"] = body;
        self.add::<Sandboxes>(
            "get /v1/sandboxes",
            "listSandboxes",
            "List the tenant's sandboxes on this executor",
        );
        self.add::<sandboxes::Description>("get ~", "getSandbox", "Describe a sandbox");
        self.add::<Done>("delete ~", "deleteSandbox", "Destroy a sandbox");
        self.run(
            "~/runs",
            "runInSandbox",
            "Run a command or code in a sandbox",
            json!({"args": ["ls"]}),
        );
        let body = self.body::<ForkRequest>(json!({"count": 2}));
        self.add::<Sandboxes>("post ~/forks", "forkSandbox", "Start copies of a sandbox")["requestBody"] =
            body;
    }

    fn files(&mut self) {
        let file = || query("path", true, "Absolute, or from /workspace");
        let folder = || query("path", false, "By default /workspace");
        with(self.operation("get ~/file", "readFile", "Read a file", raw(BYTES)), file());
        let write =
            self.add::<Done>("put ~/file", "writeFile", "Write a whole file, or change nothing");
        with(with(write, file()), query("mode", false, "In octal, such as 755"))["requestBody"] =
            json!({"content": raw(BYTES)});
        with(self.add::<Done>("delete ~/file", "removeFile", "Remove a file or a folder"), file());
        with(self.add::<Entries>("get ~/entries", "listFolder", "List a folder"), folder());
        with(
            self.operation("get ~/archive", "readTree", "Read all below a folder", raw(TAR)),
            folder(),
        );
        with(
            self.add::<Done>(
                "put ~/archive",
                "writeTree",
                "Unpack a whole tar file, or change nothing",
            ),
            folder(),
        )["requestBody"] = json!({"content": raw(TAR)});
        self.add::<Changes>("get ~/changes", "diff", "What differs from the baseline");
        self.add::<Done>(
            "delete ~/changes",
            "resetDiff",
            "Make the files as they are the baseline",
        );
    }

    fn processes(&mut self) {
        let body = self.body::<unstable::Request>(json!({"args": ["sleep", "60"]}));
        self.add::<processes::Description>(
            "post ~/processes",
            "spawn",
            "Start a command in the background",
        )["requestBody"] = body;
        self.add::<processes::Processes>(
            "get ~/processes",
            "listProcesses",
            "List the background processes",
        );
        self.add::<Done>(
            "delete ~/processes/{process}",
            "removeProcess",
            "Kill and forget a process",
        );
        let body = self.body::<processes::OutputRequest>(json!({"wait_ms": 1000}));
        self.add::<processes::Output>(
            "post ~/processes/{process}/output",
            "readProcess",
            "Read its output, from an offset or from where the last read ended",
        )["requestBody"] = body;
        let write = self.add::<Done>(
            "post ~/processes/{process}/input",
            "writeProcess",
            "Write to its input",
        );
        with(write, query("close", false, "true ends the input after this"))["requestBody"] =
            json!({"content": raw(BYTES)});
        let body = self.body::<processes::SignalRequest>(json!({"signal": 15}));
        self.add::<Done>(
            "post ~/processes/{process}/signal",
            "signalProcess",
            "Signal its process group",
        )["requestBody"] = body;
    }

    fn ports(&mut self) {
        for method in ["get", "head", "post", "put", "patch", "delete", "options"] {
            let (route, id) =
                (format!("{method} ~/ports/{{port}}/{{path}}"), format!("{method}Port"));
            let summary = "Pass a request to a server in the sandbox. The path may have slashes";
            let responses = &mut self.operation(&route, &id, summary, Value::Null)["responses"];
            *responses = json!({"default": {"description": "That server's answer, or a problem"}});
        }
    }

    fn run(&mut self, path: &str, id: &str, summary: &str, example: Value) {
        let content = json!({
            JSON: {"schema": self.writing.subschema_for::<unstable::Response>()},
            NDJSON: {"schema": self.writing.subschema_for::<Event>()},
        });
        let body = self.body::<unstable::Request>(example);
        let parent = json!({
            "name": "traceparent", "in": "header", "schema": {"type": "string"},
            "description": "The W3C trace context of the parent of the run's span",
        });
        with(self.operation(&format!("post {path}"), id, summary, content), parent)["requestBody"] =
            body;
    }

    fn body<T: JsonSchema>(&mut self, example: Value) -> Value {
        json!({"required": true, "content": {JSON: {"schema": self.reading.subschema_for::<T>(), "example": example}}})
    }

    /// An operation that answers with a `T`.
    fn add<T: JsonSchema>(&mut self, route: &str, id: &str, summary: &str) -> &mut Value {
        let content = json!({JSON: {"schema": self.writing.subschema_for::<T>()}});
        self.operation(route, id, summary, content)
    }

    /// `route` is a method and a path, in which `~` stands for that of a sandbox.
    fn operation(&mut self, route: &str, id: &str, summary: &str, content: Value) -> &mut Value {
        let route = route.replace('~', "/v1/sandboxes/{id}");
        let (method, path) = route.split_once(' ').expect("a route has a method");
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameter = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        let operation = &mut self.paths[path][method];
        *operation = json!({
            "operationId": id,
            "summary": summary,
            "parameters": names.map(parameter).collect::<Value>(),
            "responses": {
                "200": {"description": "Success", "content": content},
                "default": {
                    "description": "A refusal, or a fault of the host",
                    "headers": {"Retry-After": {"description": "Seconds, if it is retryable", "schema": {"type": "integer"}}},
                    "content": {PROBLEM_JSON: {"schema": self.writing.subschema_for::<Problem>()}},
                },
            },
        });
        operation
    }
}

fn with(operation: &mut Value, parameter: Value) -> &mut Value {
    operation["parameters"].as_array_mut().expect("every operation has them").push(parameter);
    operation
}

fn query(name: &str, required: bool, description: &str) -> Value {
    json!({"name": name, "in": "query", "required": required, "schema": {"type": "string"}, "description": description})
}

fn raw(media_type: &str) -> Value {
    json!({media_type: {"schema": {"type": "string", "format": "binary"}}})
}
