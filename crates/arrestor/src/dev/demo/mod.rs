//! The demo upstreams, and the tour that tries them.

mod crm;
mod model;
mod peer;
pub mod workspace;

use std::convert::Infallible;

use arrestor_net::unread_body;
use axum::middleware::from_fn;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};

#[derive(clap::Args)]
pub struct Options {
    /// Address of the MCP server (/mcp), the model provider (/v1) and the A2A peer (/pricing)
    #[arg(long, env = "ARRESTOR_LISTEN", default_value = "127.0.0.1:9000", value_parser = arrestor_net::listen_address)]
    listen: std::net::SocketAddr,
}

pub async fn run(Options { listen }: Options) -> anyhow::Result<()> {
    let (stopping, listener) = (
        crate::process::become_server("info")?,
        arrestor_net::listen(listen, "--listen")?,
    );
    tracing::info!(address = %listener.local_addr()?, "demo upstreams listening");
    Ok(axum::serve(listener, routes())
        .with_graceful_shutdown(stopping.cancelled_owned())
        .await?)
}

fn routes() -> axum::Router {
    crm::routes()
        .route("/healthz", axum::routing::get("ok\n"))
        .merge(model::routes())
        .merge(peer::routes())
        .layer(from_fn(unread_body::middleware))
}

fn event_stream(messages: Vec<String>) -> Response {
    let events = messages
        .into_iter()
        .map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Sse::new(futures_util::stream::iter(events)).into_response()
}

pub fn tour(gateway_url: &str, key: &str) -> String {
    include_str!("tour.txt")
        .replace("GATEWAY", gateway_url)
        .replace("SECRET", key)
}
