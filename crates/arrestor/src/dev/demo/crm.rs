//! The demo MCP server.

use std::sync::Arc;

use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{ServerCapabilities, ServerConfig};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ServerHandler, schemars, tool, tool_handler, tool_router};
use serde::Deserialize;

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
    fn payment_refund(
        &self,
        Parameters(Refund { invoice_id, amount }): Parameters<Refund>,
    ) -> String {
        format!("Refunded {amount:.2} USD on invoice {invoice_id}")
    }
}

#[tool_handler]
impl ServerHandler for Crm {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
    }
}

/// Serves the tools at `/mcp`, with no transport sessions.
pub fn routes() -> axum::Router {
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts();
    let service =
        StreamableHttpService::new(|| Ok(Crm), Arc::new(LocalSessionManager::default()), config);
    axum::Router::new().nest_service("/mcp", service)
}
