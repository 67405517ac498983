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

pub async fn run(options: Options) -> anyhow::Result<()> {
    let stopping = crate::process::become_server("info")?;
    let listener = arrestor_net::listen(options.listen, "--listen")?;
    tracing::info!(address = %listener.local_addr()?, "demo upstreams listening");
    axum::serve(listener, routes())
        .with_graceful_shutdown(stopping.cancelled_owned())
        .await?;
    Ok(())
}

fn routes() -> axum::Router {
    crm::routes()
        .route("/healthz", axum::routing::get("ok\n"))
        .merge(model::routes())
        .merge(peer::routes())
        .layer(from_fn(unread_body::middleware))
}

/// A response that sends each message as one server-sent event.
fn event_stream(messages: Vec<String>) -> Response {
    let events = messages
        .into_iter()
        .map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Sse::new(futures_util::stream::iter(events)).into_response()
}

/// The text of the tour, with the gateway's URL and the demo key filled in.
pub fn tour(gateway_url: &str, key: &str) -> String {
    include_str!("tour.txt")
        .replace("GATEWAY", gateway_url)
        .replace("SECRET", key)
}
