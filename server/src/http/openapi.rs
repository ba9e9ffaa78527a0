//! Generates the OpenAPI document from route declarations.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::json::JSON;
use super::operation::{Auth, Content, Operation, Parameter};
use super::problem::{PROBLEM_JSON, Problem};

/// OpenAPI cannot say "any method", so a proxy is listed under each of these.
const PROXY_METHODS: [&str; 7] = ["get", "head", "post", "put", "patch", "delete", "options"];

/// Separate generators, since a field with a default is optional only in a request.
struct Schemas {
    requests: SchemaGenerator,
    responses: SchemaGenerator,
}

pub(crate) fn document(operations: impl IntoIterator<Item = Operation>) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let mut schemas = Schemas {
        requests: settings.clone().for_deserialize().into_generator(),
        responses: settings.for_serialize().into_generator(),
    };
    let mut paths = json!({});
    for operation in operations {
        let path = operation.path.replace("{*", "{");
        let mut object = operation_object(&operation, &path, &mut schemas);
        if let Some(method) = &operation.method {
            paths[&path][method.as_str().to_lowercase()] = object;
            continue;
        }
        object["responses"] =
            json!({"default": {"description": "The proxied server's response, or a problem"}});
        for method in PROXY_METHODS {
            object["operationId"] = json!(format!("{method}{}", operation.id));
            paths[&path][method] = object.clone();
        }
    }
    let mut definitions = schemas.requests.take_definitions(true);
    definitions.extend(schemas.responses.take_definitions(true));
    json!({
        "openapi": "3.1.0",
        "info": {"title": "oncevm", "version": env!("CARGO_PKG_VERSION")},
        // A service on loopback may have no tokens.
        "security": [{"bearer": []}, {}],
        "paths": paths,
        "components": {
            "schemas": definitions,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "basic": {"type": "http", "scheme": "basic", "description": "The password is the token"},
            },
        },
    })
}

fn operation_object(operation: &Operation, path: &str, schemas: &mut Schemas) -> Value {
    let string = json!({"type": "string"});
    let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let mut parameters: Vec<_> = names
        .map(|name| json!({"name": name, "in": "path", "required": true, "schema": string}))
        .collect();
    for Parameter { name, location, is_required, description } in &operation.parameters {
        parameters.push(json!({
            "name": name, "in": location, "required": is_required, "schema": string,
            "description": description,
        }));
    }
    let success = content_object(&operation.responses, &mut schemas.responses);
    let problem = content_object([&Content::of::<Problem>(PROBLEM_JSON)], &mut schemas.responses);
    let retry_after =
        json!({"description": "Seconds, if it is retryable", "schema": {"type": "integer"}});
    let mut object = json!({
        "operationId": operation.id,
        "summary": operation.summary,
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success", "content": success},
            "default": {
                "description": "The request was rejected, or the host failed",
                "headers": {"Retry-After": retry_after},
                "content": problem,
            },
        },
    });
    if let Some(request) = &operation.request {
        object["requestBody"] =
            json!({"content": content_object([request], &mut schemas.requests)});
        if request.media_type == JSON {
            object["requestBody"]["required"] = json!(true);
        }
    }
    match operation.auth {
        Auth::Tenant if operation.takes_basic_auth => {
            object["security"] = json!([{"bearer": []}, {"basic": []}, {}]);
        }
        Auth::Tenant => {}
        Auth::Metrics => object["security"] = json!([{}, {"bearer": []}]),
        Auth::Public | Auth::Probe => object["security"] = json!([]),
    }
    object
}

fn content_object<'a>(
    contents: impl IntoIterator<Item = &'a Content>,
    generator: &mut SchemaGenerator,
) -> Value {
    let mut object = json!({});
    for Content { media_type, schema, example } in contents {
        object[media_type]["schema"] = schema(generator);
        if let Some(example) = example {
            object[media_type]["example"] = example.clone();
        }
    }
    object
}
