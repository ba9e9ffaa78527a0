//! The server that E2B has in each sandbox for cells of code. Here the host is that server.

mod contexts;
mod execute;
mod lines;
mod results;

use axum::http::Method;

use super::wire::refuse;
use crate::http::Route;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, execute::ROUTE, execute::execute),
        Route::new(Method::POST, "/contexts", contexts::create),
        Route::new(Method::GET, "/contexts", contexts::list),
        Route::new(Method::POST, "/contexts/{context}/restart", contexts::restart),
        Route::new(Method::DELETE, "/contexts/{context}", contexts::remove),
        Route::proxy("/{*path}", refuse),
    ]
}
