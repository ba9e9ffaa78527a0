//! The description of a route. The router, the OpenAPI document and spans all read it.

use axum::http::{Method, StatusCode};
use axum::response::Response;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use super::json::{JSON, Json};

/// Handlers and middleware find their route's `Arc<Operation>` in the request's extensions.
#[derive(Default)]
pub(crate) struct Operation {
    /// `None` for a proxy, which takes any method.
    pub(crate) method: Option<Method>,
    pub(crate) path: &'static str,
    pub(crate) id: &'static str,
    pub(crate) summary: &'static str,
    pub(crate) auth: Auth,
    /// Whether it is served even when the tenant or the sandbox is at a limit.
    pub(crate) bypasses_limits: bool,
    /// Whether the token may be the password of a URL, for clients that can set no header.
    pub(crate) takes_basic_auth: bool,
    /// The status of every problem that may be retried, for clients that retry no other.
    pub(crate) retry_status: Option<StatusCode>,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) request: Option<Content>,
    pub(crate) responses: Vec<Content>,
}

/// Whose bearer token a route needs, if such tokens are configured.
#[derive(Default)]
pub(crate) enum Auth {
    #[default]
    Tenant,
    Metrics,
    Public,
    /// Public, and answered without TLS too, so that one probe suits every configuration.
    Probe,
}

/// A query parameter or a header. Path parameters come from the path.
#[derive(Clone, Copy)]
pub(crate) struct Parameter {
    pub(crate) name: &'static str,
    pub(crate) location: &'static str,
    pub(crate) is_required: bool,
    pub(crate) description: &'static str,
}

impl Parameter {
    pub(crate) const fn query(name: &'static str, description: &'static str) -> Self {
        Self { name, location: "query", is_required: false, description }
    }

    pub(crate) const fn header(name: &'static str, description: &'static str) -> Self {
        Self { location: "header", ..Self::query(name, description) }
    }

    pub(crate) const fn required(self) -> Self {
        Self { is_required: true, ..self }
    }
}

/// The media type and schema of a body.
pub(crate) struct Content {
    pub(crate) media_type: &'static str,
    pub(crate) schema: fn(&mut SchemaGenerator) -> Value,
    pub(crate) example: Option<Value>,
}

impl Content {
    pub(crate) fn of<T: JsonSchema>(media_type: &'static str) -> Self {
        Self::new(media_type, |generator| generator.subschema_for::<T>().into())
    }

    pub(crate) fn binary(media_type: &'static str) -> Self {
        Self::new(media_type, |_| json!({"type": "string", "format": "binary"}))
    }

    pub(crate) fn new(media_type: &'static str, schema: fn(&mut SchemaGenerator) -> Value) -> Self {
        Self { media_type, schema, example: None }
    }
}

/// A handler's return type, which says what a successful response contains.
pub(crate) trait ResponseType {
    fn contents() -> Vec<Content>;
}

impl<T: JsonSchema> ResponseType for Json<T> {
    fn contents() -> Vec<Content> {
        vec![Content::of::<T>(JSON)]
    }
}

impl ResponseType for &'static str {
    fn contents() -> Vec<Content> {
        vec![Content::of::<String>("text/plain")]
    }
}

/// The route's declaration names the contents of an untyped response.
impl ResponseType for Response {
    fn contents() -> Vec<Content> {
        Vec::new()
    }
}

impl<T: ResponseType, E> ResponseType for Result<T, E> {
    fn contents() -> Vec<Content> {
        T::contents()
    }
}

/// A handler whose return type is a [`ResponseType`].
pub(crate) trait TypedHandler<Arguments> {
    type Response: ResponseType;
}

macro_rules! typed_handler {
    ($($argument:ident),*) => {
        impl<F, R, $($argument),*> TypedHandler<($($argument,)*)> for F
        where
            F: FnOnce($($argument),*) -> R,
            R: Future<Output: ResponseType>,
        {
            type Response = R::Output;
        }
    };
}

typed_handler!();
typed_handler!(A);
typed_handler!(A, B);
typed_handler!(A, B, C);
typed_handler!(A, B, C, D);
