//! One span for each request, between the caller's and the upstream's, exported over OTLP.

use std::collections::HashMap;
use std::env;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Context as _, ensure};
use arrestor_net::outbound::Egress;
use arrestor_rules::audit::Outcome;
use arrestor_rules::call::{Call, Plane};
use arrestor_rules::json::{self, Object};
use arrestor_rules::usage::Usage;
use http::{HeaderMap, HeaderValue};
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::{
    SpanKind, SpanRef, Status, TraceContextExt, Tracer as _, TracerProvider,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use uuid::Uuid;

use crate::auth::Principal;

const TRACEPARENT: &str = "traceparent";

/// The exporter of spans. It is empty unless the `OTEL_*` variables name an endpoint.
pub struct Tracer(Option<(SdkTracerProvider, SdkTracer)>);

impl Tracer {
    pub fn from_environment(egress: &Egress, gateway: &str) -> anyhow::Result<Self> {
        let is_off = otel_variable("SDK_DISABLED").as_deref() == Some("true")
            || otel_variable("TRACES_EXPORTER").as_deref() == Some("none");
        if is_off || exporter_option("ENDPOINT").is_none() {
            return Ok(Self(None));
        }
        ensure!(
            exporter_option("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf"),
            "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf"
        );

        let mut resource = Resource::builder()
            .with_attribute(KeyValue::new("service.instance.id", gateway.to_owned()));
        let has_service_name = otel_variable("SERVICE_NAME").is_some()
            || otel_variable("RESOURCE_ATTRIBUTES")
                .is_some_and(|attributes| attributes.contains("service.name="));
        if !has_service_name {
            resource = resource.with_service_name("arrestor-gateway");
        }

        // The exporter blocks on a thread of its own, and its client cannot be made inside a runtime.
        let mut client = reqwest::blocking::Client::builder()
            .tls_backend_preconfigured(egress.trust.0.clone())
            .no_proxy();
        let endpoint = exporter_option("ENDPOINT").and_then(|url| url.parse().ok());
        if let Some(proxy) = endpoint.and_then(|uri| egress.proxies.for_target(&uri)) {
            let mut through = reqwest::Proxy::all(proxy.uri.to_string())?;
            if let Some(authorization) = &proxy.authorization {
                through = through.custom_http_auth(authorization.clone());
            }
            client = client.proxy(through);
        }
        let client = std::thread::spawn(|| client.build())
            .join()
            .expect("building a client does not panic")?;
        let exporter = SpanExporter::builder()
            .with_http()
            .with_http_client(client)
            .build()
            .context("OTEL_EXPORTER_OTLP_ENDPOINT")?;
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build();
        let tracer = provider.tracer("arrestor");
        Ok(Self(Some((provider, tracer))))
    }

    /// Begins a request's trace. Without `is_traced`, it only continues the caller's.
    pub fn begin(&self, headers: &HeaderMap, is_traced: bool) -> Trace {
        let recording = match &self.0 {
            Some((_, tracer)) if is_traced => Some((tracer.clone(), SystemTime::now())),
            _ => None,
        };
        let mut parent_in_headers = None;
        if headers.contains_key(TRACEPARENT) {
            parent_in_headers = parent_in(&Headers(headers));
        }
        Trace(Arc::new(RequestTrace {
            recording,
            parent_in_headers,
            settled: OnceLock::new(),
        }))
    }

    /// Sends the spans that are still queued.
    pub async fn stop(&self) {
        if let Some((provider, _)) = self.0.clone() {
            tokio::task::spawn_blocking(move || provider.shutdown())
                .await
                .ok();
        }
    }
}

/// Reads the variable `OTEL_{name}`, trimmed and in lower case. An empty one counts as unset.
fn otel_variable(name: &str) -> Option<String> {
    let value = env::var(format!("OTEL_{name}")).ok()?;
    let value = value.trim().to_lowercase();
    if value.is_empty() { None } else { Some(value) }
}

/// Reads an option of the OTLP exporter. The variable for traces comes before the general one.
fn exporter_option(name: &str) -> Option<String> {
    let for_traces = otel_variable(&format!("EXPORTER_OTLP_TRACES_{name}"));
    let general = otel_variable(&format!("EXPORTER_OTLP_{name}"));
    for_traces.or(general)
}

/// Reads the caller's span, if it has named a valid one.
fn parent_in(carrier: &dyn Extractor) -> Option<Context> {
    let context = TraceContextPropagator::new().extract(carrier);
    let is_valid = context.span().span_context().is_valid();
    is_valid.then_some(context)
}

/// One request's trace. Its span ends with its last clone, so that it covers a stream too.
#[derive(Clone, Default)]
pub struct Trace(Arc<RequestTrace>);

#[derive(Default)]
struct RequestTrace {
    /// If the request's span is exported: the tracer, and when the request came.
    recording: Option<(SdkTracer, SystemTime)>,
    parent_in_headers: Option<Context>,
    /// It is set at the first use, because an MCP request may name its parent in its body.
    settled: OnceLock<Settled>,
}

struct Settled {
    id: Uuid,
    /// The gateway's span, or else the caller's.
    context: Option<Context>,
}

impl RequestTrace {
    fn settle_under(&self, parent: Option<Context>) -> Settled {
        let mut context = parent;
        if let Some((tracer, began_at)) = &self.recording {
            let parent = context.unwrap_or_default();
            let span = tracer
                .span_builder("request")
                .with_kind(SpanKind::Server)
                .with_start_time(*began_at)
                .start_with_context(tracer, &parent);
            context = Some(parent.with_span(span));
        }
        let id = match &context {
            Some(context) => Uuid::from_bytes(context.span().span_context().trace_id().to_bytes()),
            None => Uuid::new_v4(),
        };
        Settled { id, context }
    }
}

impl Trace {
    /// Continues the trace that an MCP request names in its `_meta`, in place of its headers'.
    pub fn continue_from(&self, meta: &Object) {
        if meta.member(TRACEPARENT).is_none() {
            return;
        }
        let mut carrier = HashMap::new();
        for name in [TRACEPARENT, "tracestate"] {
            if let Some(value) = meta.member(name) {
                carrier.insert(name.to_owned(), json::unquoted(value.get()).into_owned());
            }
        }
        if let Some(parent) = parent_in(&carrier) {
            let settle = || self.0.settle_under(Some(parent));
            self.0.settled.get_or_init(settle);
        }
    }

    fn settled(&self) -> &Settled {
        let settle = || self.0.settle_under(self.0.parent_in_headers.clone());
        self.0.settled.get_or_init(settle)
    }

    pub fn id(&self) -> Uuid {
        self.settled().id
    }

    /// Adds the headers that continue this trace in the upstream.
    pub fn pass_on(&self, headers: &mut HeaderMap) {
        if let Some(context) = &self.settled().context {
            TraceContextPropagator::new().inject_context(context, &mut Headers(headers));
        }
    }

    /// The request's span, if it is being recorded.
    fn recording_span(&self) -> Option<SpanRef<'_>> {
        let span = self.settled().context.as_ref()?.span();
        span.is_recording().then_some(span)
    }

    /// Names the span and describes the call, in the terms of the GenAI and MCP conventions.
    pub fn describe(&self, principal: &Principal, call: &Call) {
        let Some(span) = self.recording_span() else {
            return;
        };
        let target = call.target.to_string();
        let operation = call.operation.clone();
        let (verb, name, plane_attributes) = match call.plane {
            Plane::Mcp | Plane::Local => (
                "execute_tool",
                format!("tools/call {operation}"),
                [("gen_ai.tool.name", operation), ("arrestor.server", target)],
            ),
            Plane::Llm => (
                "chat",
                format!("chat {operation}"),
                [
                    ("gen_ai.request.model", operation),
                    ("gen_ai.provider.name", target),
                ],
            ),
            Plane::A2a => (
                "invoke_agent",
                format!("invoke_agent {target}"),
                [("arrestor.skill", operation), ("gen_ai.agent.name", target)],
            ),
        };
        span.update_name(name);

        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", verb.to_owned()),
            KeyValue::new("arrestor.workspace", principal.workspace.id.to_string()),
            KeyValue::new("arrestor.key", principal.name.to_string()),
        ];
        if call.plane == Plane::Mcp {
            attributes.push(KeyValue::new("mcp.method.name", "tools/call".to_owned()));
        }
        if let Some(session) = &call.session {
            for name in ["session.id", "gen_ai.conversation.id"] {
                attributes.push(KeyValue::new(name, session.as_str().to_owned()));
            }
        }
        for (name, value) in plane_attributes {
            attributes.push(KeyValue::new(name, value));
        }
        span.set_attributes(attributes);
    }

    /// Marks the span as failed with this error code.
    pub fn fail(&self, code: &'static str) {
        if let Some(span) = self.recording_span() {
            span.set_attribute(KeyValue::new("error.type", code));
            span.set_status(Status::error(code));
        }
    }

    /// Records the call's outcome and its token counts on the span.
    pub fn record_outcome(&self, outcome: Outcome, usage: Option<Usage>) {
        let Some(span) = self.recording_span() else {
            return;
        };
        span.set_attribute(KeyValue::new("arrestor.outcome", outcome.name()));
        if outcome != Outcome::Success {
            span.set_status(Status::error(outcome.name()));
        }
        if let Some(usage) = usage {
            span.set_attributes([
                KeyValue::new("gen_ai.usage.input_tokens", usage.input_tokens as i64),
                KeyValue::new("gen_ai.usage.output_tokens", usage.output_tokens as i64),
            ]);
        }
    }
}

/// Lets the propagator read and write HTTP headers.
struct Headers<T>(T);

impl Extractor for Headers<&HeaderMap> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}

impl Injector for Headers<&mut HeaderMap> {
    fn set(&mut self, name: &str, value: String) {
        if !value.is_empty()
            && let Ok(name) = name.parse::<http::HeaderName>()
            && let Ok(value) = HeaderValue::from_str(&value)
        {
            self.0.insert(name, value);
        }
    }
}
