//! The MCP server: the executor as tools for a model, on standard input and output.

mod pictures;
mod results;
mod snapshots;
mod state;
mod tools;

use std::convert::Infallible;
use std::future;
use std::sync::Arc;
use std::time::Duration;

use oncevm_executor::Executor;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities,
    ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::time::timeout;

pub use self::state::Settings;
use self::state::State;
use crate::text::error_message;

/// A client that asks for progress hears this often that its call goes on.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

struct Server(Arc<State>);

/// Serves one client on standard input and output, until it disconnects.
pub fn serve(executor: Executor, settings: Settings) -> anyhow::Result<()> {
    let state = Arc::new(State::new(executor, settings)?);

    // Tools call `block_in_place`, which needs this kind of runtime.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let served = runtime.block_on(async {
        Server(state.clone()).serve(rmcp::transport::stdio()).await?.waiting().await?;
        Ok(())
    });
    state.close();
    runtime.shutdown_background();
    served
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("oncevm", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.0.instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::descriptions(self.0.has_grants())))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown = || ErrorData::invalid_params(format!("no tool {:?}", request.name), None);
        let tool = tools::find(&request.name).ok_or_else(unknown)?;
        let call = tool(&self.0, request.arguments.unwrap_or_default().into());
        let call = async {
            tokio::select! {
                result = call => result,
                never = report_progress(&self.0, &context) => match never {},
            }
        };
        let result = context.ct.run_until_cancelled(call).await;
        let result =
            result.ok_or_else(|| ErrorData::internal_error("the call was cancelled", None))?;
        // The model can often correct such an error, so it is a result, not a protocol error.
        let failure = |error: anyhow::Error| {
            CallToolResult::error(vec![ContentBlock::text(error_message(&*error))])
        };
        Ok(result.unwrap_or_else(failure).into())
    }
}

/// Sends each step of a build, and a sign of life while a call runs.
async fn report_progress(state: &State, context: &RequestContext<RoleServer>) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else { return future::pending().await };
    let (mut steps, mut message, mut count) = (state.latest_step.0.subscribe(), String::new(), 0.0);
    loop {
        let _ = timeout(PROGRESS_INTERVAL, steps.wait_for(|it| it.step != message)).await;
        message = steps.borrow_and_update().step.clone();
        count += 1.0;
        let text = if message.is_empty() { "Running" } else { &message };
        let progress = ProgressNotificationParam::new(token.clone(), count).with_message(text);
        let _ = context.peer.notify_progress(progress).await;
    }
}
