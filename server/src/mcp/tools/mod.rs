//! The tools. A model reads the doc comments of their arguments.

mod commands;
mod files;
mod ports;
mod sandboxes;

use std::pin::Pin;

use oncevm_executor::unstable;
use rmcp::model::{CallToolResult, Tool, ToolAnnotations};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::state::State;

type Outcome = anyhow::Result<CallToolResult>;
type Handler = fn(&State, Value) -> Pin<Box<dyn Future<Output = Outcome> + Send + '_>>;

/// A tool, as the type of its arguments.
trait ToolCall: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const IS_READ_ONLY: bool = false;

    /// Dropping the future cancels the call.
    fn execute(self, state: &State) -> impl Future<Output = Outcome> + Send;
}

fn table() -> Vec<(Tool, Handler)> {
    fn entry<T: ToolCall>() -> (Tool, Handler) {
        let tool = Tool::new(T::NAME, T::DESCRIPTION, serde_json::Map::new());
        let hints = ToolAnnotations::new().read_only(T::IS_READ_ONLY);
        (tool.with_input_schema::<T>().annotate(hints), |state, arguments| {
            let call = unstable::parse::<T>(arguments.to_string().as_bytes());
            Box::pin(async move { call?.execute(state).await })
        })
    }
    vec![
        entry::<commands::RunCode>(),
        entry::<sandboxes::StartSandbox>(),
        entry::<commands::RunCommand>(),
        entry::<commands::CheckJob>(),
        entry::<files::ReadFile>(),
        entry::<files::WriteFile>(),
        entry::<files::EditFile>(),
        entry::<ports::FetchPage>(),
        entry::<sandboxes::InstallPackages>(),
        entry::<files::Diff>(),
        entry::<sandboxes::SaveSnapshot>(),
        entry::<sandboxes::StopSandbox>(),
    ]
}

pub(crate) fn descriptions(has_grants: bool) -> Vec<Tool> {
    let describe = |(tool, _): (Tool, _)| {
        let hints = tool.annotations.clone().unwrap_or_default().open_world(has_grants);
        tool.annotate(hints)
    };
    table().into_iter().map(describe).collect()
}

pub(crate) fn find(name: &str) -> Option<Handler> {
    table().into_iter().find(|(tool, _)| tool.name == name).map(|(_, handler)| handler)
}
