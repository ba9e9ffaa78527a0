//! `oncevm mcp`: the executor as tools for a model, on standard input and output.

mod report;
mod tools;
mod workshop;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use oncevm_executor::{Cancel, Executor};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use self::workshop::Workshop;
use crate::Failure;

/// What the user allows the model.
pub struct Settings {
    /// The project to copy into each sandbox.
    pub dir: Option<PathBuf>,
    /// Whether the model may ask for packages.
    pub allow_packages: bool,
    /// How long a sandbox lasts.
    pub lifetime: Duration,
    /// The grants that every VM gets. The executor must define them.
    pub grants: Vec<String>,
}

struct Server(Arc<Workshop>);

/// Serves one client on standard input and output, until it disconnects.
pub fn serve(executor: Executor, settings: Settings) -> Result<(), Failure> {
    let workshop = Arc::new(Workshop::new(executor, settings)?);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        Server(workshop.clone()).serve(rmcp::transport::stdio()).await?.waiting().await?;
        Ok(())
    });
    workshop.close();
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
        let internal = |error: Failure| ErrorData::internal_error(error.to_string(), None);
        let cancel = Cancel::new().map_err(|error| internal(error.into()))?;
        let (workshop, stop) = (self.0.clone(), cancel.clone());
        let work = tokio::task::spawn_blocking(move || {
            // The model can often put such an error right, so it is a result.
            tool(&workshop, request.arguments.unwrap_or_default().into(), &stop).unwrap_or_else(
                |error| CallToolResult::error(vec![ContentBlock::text(error.to_string())]),
            )
        });
        let result = context.ct.run_until_cancelled(work).await;
        cancel.cancel();
        let result = result.ok_or_else(|| internal("it was cancelled".into()))?;
        Ok(result.map_err(|panic| internal(panic.into()))?.into())
    }
}
