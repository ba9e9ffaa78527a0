//! The HTTP service and the MCP server behind `oncevm serve` and `oncevm mcp`.
//!
//! Only the `oncevm` command uses this crate, so its API is not stable.

mod api;
mod audit;
mod budget;
mod call;
mod cancels;
mod capacity;
mod config;
mod connections;
mod http;
mod log;
pub mod mcp;
mod sandboxes;
mod serve;
mod telemetry;
mod text;
mod tokens;
mod uses;
mod util;

pub use config::{Config, resolve_address};
pub use serve::{Options, serve};
pub use text::{PLAIN_TEXT, describe_change, undisplayed_result};
pub use tokens::Token;
pub use util::{read_file, set};

use serve::Service;

type Failure = Box<dyn std::error::Error>;
