//! The HTTP service and the MCP server behind `oncevm serve` and `oncevm mcp`.
//!
//! Only the `oncevm` command uses this crate, so its API is not stable.

mod access;
mod api;
mod audit;
mod budget;
mod caller;
mod capacity;
mod config;
mod connections;
mod download;
mod e2b;
mod grant_uses;
mod http;
mod lifecycle;
mod log;
pub mod mcp;
mod progress;
mod proxy;
mod reload;
mod request_log;
mod runs;
mod sandbox_fusion;
mod sandboxes;
mod serve;
mod service;
mod settings;
mod step;
mod task_context;
mod telemetry;
mod text;
mod tls;
mod tokens;
mod turns;
mod usage;
mod util;

pub use config::{Config, resolve_address};
pub use log::log;
pub use progress::ProgressLines;
pub use serve::{Options, serve};
pub use text::{PLAIN_TEXT, describe_change, error_message, undisplayed_result};
pub use tokens::Token;
pub use util::{lock, read_file, set};
