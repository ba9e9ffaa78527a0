//! The control plane's routes for sandboxes and snapshots.

mod create;
mod description;
mod listing;
mod metrics;
mod page;
mod sandboxes;
mod snapshots;

use axum::http::Method;

use super::wire::refuse;
use crate::http::{Parameter, Route};

pub(super) fn routes() -> Vec<Route> {
    let with = |route: Route, names: &[&'static str]| {
        names.iter().fold(route, |route, name| route.parameter(Parameter::query(name, "")))
    };
    vec![
        Route::new(Method::POST, "/sandboxes", create::create),
        Route::new(Method::POST, "/v2/sandboxes", create::create),
        with(Route::new(Method::GET, "/v2/sandboxes", listing::list), &listing::PARAMETERS),
        Route::new(Method::GET, "/sandboxes/{sandbox}", sandboxes::describe),
        Route::new(Method::DELETE, "/sandboxes/{sandbox}", sandboxes::kill).bypass_limits(),
        Route::new(Method::POST, "/sandboxes/{sandbox}/connect", sandboxes::connect),
        Route::new(Method::POST, "/v2/sandboxes/{sandbox}/connect", sandboxes::connect),
        Route::new(Method::POST, "/sandboxes/{sandbox}/timeout", sandboxes::set_timeout),
        Route::new(Method::POST, "/sandboxes/{sandbox}/pause", sandboxes::pause),
        Route::new(Method::POST, "/sandboxes/{sandbox}/fork", sandboxes::fork),
        Route::new(Method::PUT, "/sandboxes/{sandbox}/network", sandboxes::update_network),
        with(
            Route::new(Method::GET, "/sandboxes/{sandbox}/metrics", metrics::get),
            &["start", "end"],
        ),
        Route::new(Method::POST, "/sandboxes/{sandbox}/snapshots", snapshots::create),
        with(Route::new(Method::GET, "/snapshots", snapshots::list), &snapshots::PARAMETERS),
        Route::proxy("/{*path}", refuse),
    ]
}
