//! The server that E2B has in each sandbox for commands and files. Here the host is that server.

mod entries;
mod filesystem;
mod multipart;
mod output;
mod processes;
mod rpc;
mod transfer;
mod user;
mod watch;

use axum::http::Method;

pub(super) use self::transfer::IsSigned;
use super::wire::refuse;
use super::wire::{Answer, no_content};
use crate::access::SandboxAccess;
use crate::http::Route;

pub(super) fn routes() -> Vec<Route> {
    let with_parameters = |route| transfer::PARAMETERS.into_iter().fold(route, Route::parameter);
    vec![
        Route::new(Method::GET, "/health", health).bypass_limits(),
        with_parameters(Route::new(Method::GET, "/files", transfer::read)),
        with_parameters(Route::new(Method::POST, "/files", transfer::write)),
        Route::new(Method::POST, "/process.Process/Start", processes::start),
        Route::new(Method::POST, "/process.Process/Connect", processes::connect),
        Route::new(Method::POST, "/process.Process/List", processes::list),
        Route::new(Method::POST, "/process.Process/Update", processes::resize),
        Route::new(Method::POST, "/process.Process/SendInput", processes::send_input),
        Route::new(Method::POST, "/process.Process/StreamInput", processes::stream_input),
        Route::new(Method::POST, "/process.Process/CloseStdin", processes::close_stdin),
        Route::new(Method::POST, "/process.Process/SendSignal", processes::signal),
        Route::new(Method::POST, "/filesystem.Filesystem/Stat", filesystem::stat),
        Route::new(Method::POST, "/filesystem.Filesystem/ListDir", filesystem::list),
        Route::new(Method::POST, "/filesystem.Filesystem/MakeDir", filesystem::create_directory),
        Route::new(Method::POST, "/filesystem.Filesystem/Move", filesystem::rename),
        Route::new(Method::POST, "/filesystem.Filesystem/Remove", filesystem::remove),
        Route::new(Method::POST, "/filesystem.Filesystem/WatchDir", watch::stream),
        Route::new(Method::POST, "/filesystem.Filesystem/CreateWatcher", watch::create),
        Route::new(Method::POST, "/filesystem.Filesystem/GetWatcherEvents", watch::take),
        Route::new(Method::POST, "/filesystem.Filesystem/RemoveWatcher", watch::remove),
        Route::proxy("/{*path}", refuse),
    ]
}

async fn health(_running: SandboxAccess) -> Answer {
    no_content()
}
