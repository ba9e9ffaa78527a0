//! The tool that talks to a server in a sandbox. Its responses are untrusted.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::{Request, header};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};

use super::{Outcome, ToolCall};
use crate::mcp::results::{self, MAX_IMAGE_BYTES};
use crate::mcp::state::State;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct FetchPage {
    /// A name from start_sandbox.
    sandbox: String,
    /// The port that the server listens on.
    port: u16,
    /// The path and any query, such as /items?page=2. By default /.
    path: Option<String>,
    /// By default GET, or POST if there is a body.
    method: Option<String>,
    /// Headers for the request.
    headers: Option<BTreeMap<String, String>>,
    /// The request's body.
    body: Option<String>,
    /// By default 30, and at most 600. What has arrived by then is returned.
    timeout_seconds: Option<u16>,
}

impl FetchPage {
    fn request(&self) -> Result<Request<Full<Bytes>>> {
        let path = self.path.as_deref().unwrap_or_default().trim().replace(' ', "%20");
        let default = if self.body.is_some() { "POST" } else { "GET" };
        let mut request = Request::builder()
            .method(&*self.method.as_deref().unwrap_or(default).to_uppercase())
            .uri(format!("/{}", path.trim_start_matches('/')));
        for (name, value) in self.headers.iter().flatten() {
            request = request.header(name, value);
        }
        let body = Full::from(self.body.clone().unwrap_or_default());
        let mut request =
            request.body(body).context("the method, the path or a header is invalid")?;
        // Development servers reject any other Host.
        let host = format!("localhost:{}", self.port).try_into()?;
        request.headers_mut().entry(header::HOST).or_insert(host);
        Ok(request)
    }
}

impl ToolCall for FetchPage {
    const NAME: &str = "fetch_page";
    const DESCRIPTION: &str = "Send an HTTP request to a server that runs in a sandbox, and get \
        the status, the headers, and the text or image. Redirects are not followed.";

    async fn execute(self, state: &State) -> Outcome {
        let (request, seconds) = (self.request()?, self.timeout_seconds.unwrap_or(30));
        anyhow::ensure!(seconds <= 600, "timeout_seconds: it must be at most 600");
        let deadline = Instant::now() + Duration::from_secs(seconds.into());
        let port = state.find(&self.sandbox).await?.sandbox.connect_async(self.port).await?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(port)).await?;
        // It ends when the request or the body is dropped.
        tokio::spawn(connection);
        let response = timeout_at(deadline, sender.send_request(request)).await;
        let response =
            response.ok().with_context(|| format!("no answer came in {seconds} seconds"))?;
        let (head, mut body) = response?.into_parts();

        let mut bytes = Vec::new();
        let is_whole = loop {
            match timeout_at(deadline, body.frame()).await {
                Ok(None) => break true,
                Ok(Some(Ok(frame))) => bytes.extend(frame.into_data().unwrap_or_default()),
                _ => break false,
            }
            if bytes.len() > MAX_IMAGE_BYTES || Instant::now() >= deadline {
                break false;
            }
        };
        let mut text = head.status.to_string();
        for (name, value) in &head.headers {
            text += &format!("\n{name}: {}", String::from_utf8_lossy(value.as_bytes()));
        }
        let mut result = results::text(text);
        if !bytes.is_empty() {
            result.content.extend(block_in_place(|| results::file(&bytes)).content);
        }
        if !is_whole {
            result.content.extend(results::text("[The body had not ended.]").content);
        }
        Ok(result)
    }
}
