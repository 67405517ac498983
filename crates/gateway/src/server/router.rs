//! Picks the handler for a request.

use std::sync::Arc;

use arrestor_rules::call::Plane;
use arrestor_rules::refusal::Cause;
use futures_util::future::BoxFuture;
use http::{HeaderName, HeaderValue, Method};
use uuid::Uuid;

use super::Health;
use crate::boxed;
use crate::dispatch::{Dispatcher, outlet};
use crate::heavy;
use crate::protocols::{Exchange, RequestBody, Services, a2a, mcp, models};
use crate::response::{Response, WireBody};

const X_TRACE_ID: HeaderName = HeaderName::from_static("x-trace-id");

/// Answers the requests of one worker.
pub struct Router {
    pub services: Arc<Services>,
    pub dispatcher: Arc<Dispatcher>,
    pub health: Arc<Health>,
}

#[derive(Clone, Copy)]
enum Route {
    McpEndpoint,
    RestToolCall,
    RestToolList,
    Models,
    Agent,
    AgentCard,
    ResourceMetadata,
    Liveness,
    Readiness,
    Metrics,
    Unknown,
}

impl Router {
    pub async fn answer(
        &self,
        request: http::Request<RequestBody>,
        is_over_limit: bool,
    ) -> http::Response<WireBody> {
        let (head, body) = request.into_parts();
        let (plane, route) = find_route(&head.method, head.uri.path());
        let (outlet, responder) = outlet();
        let mut exchange = Exchange::new(&self.services, &self.dispatcher, plane, head, outlet);
        exchange.is_over_connection_limit = is_over_limit;

        let trace = exchange.trace.clone();
        let handler = heavy::movable(self.handler(route, exchange, body));
        let mut response = responder.respond(handler).await;
        let trace_id = trace_id_header(trace.id());
        response.headers_mut().insert(X_TRACE_ID, trace_id);
        response
    }

    fn handler(
        &self,
        route: Route,
        exchange: Exchange,
        body: RequestBody,
    ) -> BoxFuture<'static, Response> {
        let response = match route {
            Route::McpEndpoint => return boxed::in_place(|| mcp::answer(exchange, body)),
            Route::RestToolCall => return boxed::in_place(|| mcp::rest::call_tool(exchange, body)),
            Route::RestToolList => return Box::pin(mcp::rest::list_tools(exchange)),
            Route::Models => return boxed::in_place(|| models::answer(exchange, body)),
            Route::Agent => return boxed::in_place(|| a2a::answer(exchange, body)),
            Route::AgentCard => return Box::pin(a2a::show_card(exchange)),
            Route::ResourceMetadata => exchange.show_resource_metadata(),
            Route::Liveness => Health::liveness(),
            Route::Readiness => self.health.readiness(),
            Route::Metrics => self.health.metrics(&exchange.head.headers),
            Route::Unknown => exchange.refuse(&Cause::UnknownRoute.saying(
                "No such route. Tools are at /mcp and /mcp/{server}, models under /v1 and /v1beta, \
                 and agents at /a2a/{agent}",
            )),
        };
        Box::pin(std::future::ready(response))
    }
}

fn find_route(method: &Method, path: &str) -> (Option<Plane>, Route) {
    let is_get = matches!(*method, Method::GET | Method::HEAD);
    let mut segments = path.trim_end_matches('/').splitn(4, '/').skip(1);
    let first = segments.next().unwrap_or_default();
    let plane = match first {
        "mcp" => Some(Plane::Mcp),
        "v1" | "v1beta" | "v1alpha" | "openai" => Some(Plane::Llm),
        "a2a" => Some(Plane::A2a),
        _ => None,
    };
    let route = match (first, segments.next(), segments.next()) {
        ("mcp", _, None) => Route::McpEndpoint,
        ("mcp", _, Some("tools/call")) => Route::RestToolCall,
        ("mcp", _, Some("tools/list")) => Route::RestToolList,
        _ if plane == Some(Plane::Llm) => Route::Models,
        ("a2a", Some(_), None) => Route::Agent,
        ("a2a", _, Some(".well-known/agent-card.json" | ".well-known/agent.json")) => {
            Route::AgentCard
        }
        (".well-known", Some("oauth-protected-resource"), _) if is_get => Route::ResourceMetadata,
        ("healthz", None, _) if is_get => Route::Liveness,
        ("readyz", None, _) if is_get => Route::Readiness,
        ("metrics", None, _) if is_get => Route::Metrics,
        _ => Route::Unknown,
    };
    (plane, route)
}

fn trace_id_header(trace_id: Uuid) -> HeaderValue {
    let mut buffer = Uuid::encode_buffer();
    let digits = trace_id.simple().encode_lower(&mut buffer);
    HeaderValue::from_str(digits).expect("hex digits suit a header")
}
