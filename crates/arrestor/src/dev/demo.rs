//! The demo workspace, its `crm` MCP server, and the tour that tries them.

use std::net::SocketAddr;
use std::sync::Arc;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{ServerCapabilities, ServerConfig};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ServerHandler, schemars, tool, tool_handler, tool_router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin::Admin;

#[derive(Deserialize, schemars::JsonSchema)]
struct Lookup {
    invoice_id: String,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Refund {
    invoice_id: String,
    amount: f64,
}

#[derive(Clone)]
struct Crm;

#[tool_router]
impl Crm {
    #[tool(description = "Look up an invoice", annotations(read_only_hint = true))]
    fn lookup_invoice(&self, Parameters(Lookup { invoice_id }): Parameters<Lookup>) -> String {
        format!("Invoice {invoice_id}: 120.00 USD, paid")
    }

    #[tool(description = "Refund a payment", annotations(destructive_hint = true))]
    fn payment_refund(&self, Parameters(Refund { invoice_id, amount }): Parameters<Refund>) -> String {
        format!("Refunded {amount:.2} USD on invoice {invoice_id}")
    }
}

#[tool_handler]
impl ServerHandler for Crm {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
    }
}

/// Serves on a free port until the process ends.
fn serve_crm() -> anyhow::Result<SocketAddr> {
    let listener = arrestor_net::listen(([127, 0, 0, 1], 0).into(), "the demo server")?;
    let address = listener.local_addr()?;
    let config =
        StreamableHttpServerConfig::default().with_legacy_session_mode(false).with_json_response(true);
    let service = StreamableHttpService::new(|| Ok(Crm), Arc::new(LocalSessionManager::default()), config);
    tokio::spawn(axum::serve(listener, axum::Router::new().nest_service("/mcp", service)).into_future());
    Ok(address)
}

/// Returns the demo's fleet file. Its settings are given only once, so that the user's changes to them last.
pub async fn start(admin: &Admin, key: &str) -> anyhow::Result<Value> {
    let crm = serve_crm()?;
    let exists = admin.list("workspaces").await?.iter().any(|workspace| workspace["id"] == "demo");
    let settings = if exists { json!({}) } else { json!({ "approval.required-tools": "payment_refund" }) };
    Ok(json!({ "workspaces": [{
        "id": "demo",
        "settings": settings,
        "keys": [{ "name": "demo", "secret": key }],
        "mcp-servers": [{ "id": "crm", "url": format!("http://{crm}/mcp") }],
    }] }))
}

pub fn tour(gateway_url: &str, key: &str) -> String {
    include_str!("tour.txt").replace("GATEWAY", gateway_url).replace("SECRET", key)
}
