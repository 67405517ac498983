//! The demo workspace, its upstreams, and the tour that tries them.

mod crm;
mod model;
mod peer;

use std::convert::Infallible;

use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::admin::Admin;

/// Serves until the process ends, and returns the demo's fleet file.
pub async fn start(admin: &Admin, key: &str) -> anyhow::Result<Value> {
    let listener = arrestor_net::listen(([127, 0, 0, 1], 0).into(), "the demo upstreams")?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, routes()).into_future());

    // Settings are given only once, so that the user's changes to them last.
    let exists = admin.list("workspaces").await?.iter().any(|workspace| workspace["id"] == "demo");
    let settings = if exists { json!({}) } else { json!({ "approval.required-tools": "payment_refund" }) };
    let prices = json!({ model::NAME: { "input": 2.5, "output": 10 } });
    Ok(json!({ "workspaces": [{
        "id": "demo",
        "settings": settings,
        "keys": [{ "name": "demo", "secret": key }],
        "mcp-servers": [{ "id": "crm", "url": format!("{url}/mcp") }],
        "providers": [{ "id": "demo", "api": "openai", "url": format!("{url}/v1"), "models": model::NAME, "prices": prices }],
        "agents": [{ "id": "demo-pricing", "url": format!("{url}/pricing") }],
    }] }))
}

#[derive(clap::Args)]
pub struct Options {
    /// Address of the MCP server (/mcp), the model provider (/v1) and the A2A peer (/pricing)
    #[arg(long, env = "ARRESTOR_LISTEN", default_value = "127.0.0.1:9000", value_parser = arrestor_net::listen_address)]
    listen: std::net::SocketAddr,
}

pub async fn run(Options { listen }: Options) -> anyhow::Result<()> {
    let (stopping, listener) =
        (crate::process::become_server("info")?, arrestor_net::listen(listen, "--listen")?);
    tracing::info!(address = %listener.local_addr()?, "demo upstreams listening");
    Ok(axum::serve(listener, routes()).with_graceful_shutdown(stopping.cancelled_owned()).await?)
}

fn routes() -> axum::Router {
    crm::routes().route("/healthz", axum::routing::get("ok\n")).merge(model::routes()).merge(peer::routes())
}

fn event_stream(messages: Vec<String>) -> Response {
    let events = messages.into_iter().map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Sse::new(futures_util::stream::iter(events)).into_response()
}

pub fn tour(gateway_url: &str, key: &str) -> String {
    include_str!("tour.txt").replace("GATEWAY", gateway_url).replace("SECRET", key)
}
