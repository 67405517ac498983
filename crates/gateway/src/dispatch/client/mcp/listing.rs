//! Lists a server's tools, page by page.

use std::collections::HashSet;
use std::time::Duration;

use arrestor_rules::json;
use arrestor_rules::refusal::{Cause, Refusal};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::McpClient;
use super::rpc::{RpcReply, RpcRequest};
use crate::heavy;
use crate::upstream::mcp::Tool;

const MAX_PAGES: usize = 1000;
const MAX_BYTES: usize = 64 << 20;
const TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    tools: Vec<Box<RawValue>>,
    next_cursor: Option<String>,
}

impl McpClient {
    /// Every page, each tool once.
    pub async fn list_tools(&self) -> Result<Vec<Tool>, Refusal> {
        let too_slow = |_| {
            self.upstream()
                .failed(format_args!("listed no tools within {TIMEOUT:?}"))
        };
        let tools = timeout(TIMEOUT, self.list_pages())
            .await
            .map_err(too_slow)??;
        heavy::step_aside_for(Tool::total_size(&tools)).await;
        self.server.catalogue.learn(&tools);
        Ok(tools)
    }

    async fn list_pages(&self) -> Result<Vec<Tool>, Refusal> {
        let upstream = self.upstream();
        let mut tools = Vec::new();
        let mut seen_names = HashSet::new();
        let mut seen_cursors = HashSet::new();
        let mut bytes = 0;
        let mut cursor = None;
        while seen_cursors.len() < MAX_PAGES && bytes < MAX_BYTES {
            let reply = self.ask_for_page(cursor.as_deref()).await?;
            // A server of resources or prompts alone has no such method.
            if reply.has_error_of(Cause::UnknownMethod) {
                return Ok(tools);
            }
            let result = reply.result(upstream)?;
            bytes += result.len();
            heavy::step_aside_for(result.len()).await;
            let page: Page = serde_json::from_str(result).map_err(|error| {
                upstream.failed(format_args!("sent an unreadable tool list: {error}"))
            })?;

            for tool in page.tools.into_iter().filter_map(Tool::read) {
                if seen_names.insert(tool.name.clone()) {
                    tools.push(tool);
                }
            }
            match page.next_cursor {
                Some(next) if seen_cursors.insert(next.clone()) => {
                    cursor = Some(json::quoted(&next))
                }
                _last_or_circular => return Ok(tools),
            }
        }
        let megabytes = MAX_BYTES >> 20;
        Err(upstream.failed(format_args!(
            "lists more than {MAX_PAGES} pages or {megabytes} MiB of tools"
        )))
    }

    /// `cursor` is JSON. If the server has lost the session, it is asked once more in a new one.
    async fn ask_for_page(&self, cursor: Option<&str>) -> Result<RpcReply, Refusal> {
        let params: Vec<_> = cursor
            .map(|cursor| ("cursor", cursor))
            .into_iter()
            .collect();
        let mut is_first_try = true;
        loop {
            let connection = self.connect().await?;
            let reply = self
                .ask(&connection.session, RpcRequest::new("tools/list", &params))
                .await?;
            let is_lost = self.has_lost(&connection.session, &reply).await;
            if !is_lost || !is_first_try {
                return Ok(reply);
            }
            is_first_try = false;
        }
    }
}
