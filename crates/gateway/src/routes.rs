//! Picks the handler for a request.

use std::sync::Arc;

use arrestor_rules::refusal::Cause;
use http::{HeaderValue, Method, StatusCode};
use hyper::body::Incoming;

use crate::Shared;
use crate::planes::{Body, Exchange, Response, mcp};
use crate::server::Worker;

pub async fn answer(worker: &Arc<Worker>, request: http::Request<Incoming>) -> Response {
    let (shared, (head, body)) = (&worker.shared, request.into_parts());
    let _busy = shared.busy.token();
    let exchange = Exchange::new(worker, &head);
    let path = head.uri.path();
    let mcp_route = path.strip_prefix("/mcp/").map(|rest| rest.split_once('/').unwrap_or((rest, "")));
    let is_get = matches!(head.method, Method::GET | Method::HEAD);

    let mut response = match (mcp_route, path) {
        (Some((server, "")), _) => mcp::native::answer(&exchange, server, body).await,
        (Some((server, "tools/call")), _) => mcp::rest::call_tool(&exchange, server, body).await,
        (Some((server, "tools/list")), _) => Box::pin(mcp::rest::list_tools(&exchange, server)).await,
        (_, "/healthz") if is_get => text(StatusCode::OK, "ok\n"),
        (_, "/readyz") if is_get => readiness(shared),
        (_, "/metrics") if is_get => shared.scrape.answer(&head.headers).map(Body::Left),
        _ => exchange.refuse(&Cause::UnknownRoute.saying(
            "No such route. Tools are at /mcp/{server}, /mcp/{server}/tools/call and /mcp/{server}/tools/list",
        )),
    };
    let trace_id = HeaderValue::from_str(exchange.trace_id.simple().encode_lower(&mut [0; 32]));
    response.headers_mut().insert(crate::planes::X_TRACE_ID, trace_id.expect("hex digits suit a header"));
    response
}

fn readiness(shared: &Shared) -> Response {
    let obstacles = [
        (shared.stopping.is_cancelled(), "stopping\n"),
        (!shared.is_ready(), "waiting for Flightdeck\n"),
        (!shared.cluster.has_settled(), "joining the cluster\n"),
    ];
    match obstacles.into_iter().find(|(applies, _)| *applies) {
        Some((_, obstacle)) => text(StatusCode::SERVICE_UNAVAILABLE, obstacle),
        None => text(StatusCode::OK, "ready\n"),
    }
}

fn text(status: StatusCode, text: &'static str) -> Response {
    let mut response = Response::new(Body::Left(text.into()));
    *response.status_mut() = status;
    response
}
