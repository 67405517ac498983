//! Picks the handler for a request.

use std::sync::Arc;

use arrestor_rules::refusal::Cause;
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use crate::Shared;
use crate::planes::{Body, Exchange, RequestBody, Response, a2a, llm, mcp};
use crate::server::Worker;

pub async fn answer(worker: &Arc<Worker>, request: http::Request<RequestBody>) -> Response {
    let (shared, (head, body)) = (&worker.shared, request.into_parts());
    let exchange = Exchange::new(worker, head);
    let (head, trace_id) = (&exchange.head, exchange.trace_id);
    let is_get = matches!(head.method, Method::GET | Method::HEAD);
    let mut segments = head.uri.path().trim_end_matches('/').splitn(4, '/').skip(1);

    let mut response = match [segments.next(), segments.next(), segments.next()] {
        [Some("mcp"), _, None] => mcp::endpoint::answer(exchange, body).await,
        [Some("mcp"), Some(server), Some("tools/call")] => Box::pin(mcp::rest::call_tool(&exchange, server, body)).await,
        [Some("mcp"), Some(server), Some("tools/list")] => Box::pin(mcp::rest::list_tools(&exchange, server)).await,
        [Some("v1"), ..] => Box::pin(llm::answer(&exchange, body)).await,
        [Some("a2a"), Some(_), None] => Box::pin(a2a::answer(exchange, body)).await,
        [Some("a2a"), Some(agent), Some(".well-known/agent-card.json" | ".well-known/agent.json")] => {
            Box::pin(a2a::show_card(&exchange, agent)).await
        }
        [Some("healthz"), None, _] if is_get => text(StatusCode::OK, "ok\n"),
        [Some("readyz"), None, _] if is_get => readiness(shared),
        [Some("metrics"), None, _] if is_get => scrape(shared, &head.headers),
        _ => exchange.refuse(&Cause::UnknownRoute.saying(
            "No such route. Tools are at /mcp and /mcp/{server}, models under /v1, and agents at /a2a/{agent}",
        )),
    };
    let trace_id = HeaderValue::from_str(trace_id.simple().encode_lower(&mut [0; 32]));
    response.headers_mut().insert(
        crate::planes::X_TRACE_ID,
        trace_id.expect("hex digits suit a header"),
    );
    response
}

fn scrape(shared: &Shared, headers: &HeaderMap) -> Response {
    let (metrics, spool) = (&shared.metrics, &shared.recorder.spool);
    metrics
        .list_age
        .set((shared.clock.now() - shared.containment.heard_at()).num_seconds());
    metrics
        .clock_skew
        .set(shared.clock.skew_ms().unwrap_or_default() as f64 / 1000.0);
    metrics.spool_bytes.set(spool.unshipped_bytes() as i64);
    metrics.spool_capacity.set(spool.capacity as i64);
    metrics.held_calls.set(shared.holds.count() as i64);
    metrics
        .cluster_healthy
        .set(shared.cluster.is_healthy().into());
    shared.scrape.answer(headers).map(Body::Left)
}

fn readiness(shared: &Shared) -> Response {
    let obstacles = [
        (shared.stopping.is_cancelled(), "stopping\n"),
        (!shared.is_ready(), "waiting for Flightdeck\n"),
        (
            shared.recorder.spool.is_stuck(),
            "the audit spool cannot be written\n",
        ),
        (
            !shared.recorder.spool.has_room(),
            "the audit spool is full\n",
        ),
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
