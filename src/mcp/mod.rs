//! `oncevm mcp`: the executor as tools for a model, on standard input and output.

mod report;
mod tools;
mod workshop;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use oncevm_executor::{Cancel, Ceilings, Executor};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use self::workshop::Workshop;
use crate::progress::Lines;
use crate::run::duration;
use crate::{Failure, grants, workbench};

const EXAMPLES: &str = "\
Examples:
  oncevm mcp
  oncevm mcp --dir ~/project --allow-packages
  oncevm mcp --egress api.github.com

In a client's settings: {\"mcpServers\": {\"oncevm\": {\"command\": \"oncevm\", \"args\": [\"mcp\"]}}}";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// Copy this folder into each sandbox, without .git and what .gitignore names. It is only read
    #[arg(long, value_name = "PROJECT")]
    dir: Option<PathBuf>,
    /// Let the model name packages, which this host then downloads
    #[arg(long)]
    allow_packages: bool,
    /// End each sandbox after this time, such as 90s or 120m
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "60m")]
    lifetime: Duration,
    #[command(flatten)]
    grants: grants::Flags,
}

struct Server(Arc<Workshop>);

pub(crate) fn execute(arguments: Arguments) -> Result<(), Failure> {
    let mut ceilings = Ceilings::default();
    ceilings.lifetime_ms = u64::MAX;
    if arguments.dir.is_some() {
        workbench::make_room_for_a_project(&mut ceilings);
    }
    let builder = Executor::builder()
        .progress(Lines::default())
        .ceilings(ceilings)
        .allow_packages(arguments.allow_packages)
        // A client gives up on a call long before a build is done.
        .build_in_background()
        .warm_on_use(1);
    let executor = arguments.grants.define(builder)?.start()?;
    let workshop = Arc::new(Workshop::new(executor, arguments)?);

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
