//! One span for each request, between the caller's and the upstream's, exported over OTLP.

use std::env;
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use arrestor_net::outbound::Trust;
use arrestor_rules::audit::Outcome;
use arrestor_rules::call::{Call, Plane};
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

use crate::snapshot::Caller;

/// Empty unless the `OTEL_*` variables name an endpoint.
pub struct Tracer(Option<(SdkTracerProvider, SdkTracer)>);

impl Tracer {
    pub fn from_environment(trust: &Trust, gateway: &str) -> anyhow::Result<Self> {
        let variable = |name: &str| {
            env::var(format!("OTEL_{name}"))
                .ok()
                .map(|it| it.trim().to_lowercase())
                .filter(|it| !it.is_empty())
        };
        let option = |name| {
            variable(&format!("EXPORTER_OTLP_TRACES_{name}"))
                .or(variable(&format!("EXPORTER_OTLP_{name}")))
        };
        let is_off = variable("SDK_DISABLED").as_deref() == Some("true")
            || variable("TRACES_EXPORTER").as_deref() == Some("none");
        if is_off || option("ENDPOINT").is_none() {
            return Ok(Self(None));
        }
        ensure!(
            option("PROTOCOL").is_none_or(|it| it == "http/protobuf"),
            "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf"
        );

        let mut resource = Resource::builder()
            .with_attribute(KeyValue::new("service.instance.id", gateway.to_owned()));
        if variable("SERVICE_NAME").is_none()
            && !variable("RESOURCE_ATTRIBUTES").is_some_and(|it| it.contains("service.name="))
        {
            resource = resource.with_service_name("arrestor-gateway");
        }
        // The exporter blocks on a thread of its own, and its client cannot be made inside a runtime.
        let client =
            reqwest::blocking::Client::builder().tls_backend_preconfigured(trust.0.clone());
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

    /// Without `is_traced`, it only continues the caller's trace.
    pub fn begin(&self, headers: &HeaderMap, is_traced: bool) -> Trace {
        let tracer = self
            .0
            .as_ref()
            .filter(|_| is_traced)
            .map(|(_, tracer)| tracer);
        if tracer.is_none() && !headers.contains_key("traceparent") {
            return Trace(None);
        }
        let mut context = TraceContextPropagator::new().extract(&Headers(headers));
        if let Some(tracer) = tracer {
            context = context.with_span(
                tracer
                    .span_builder("request")
                    .with_kind(SpanKind::Server)
                    .start_with_context(tracer, &context),
            );
        }
        let is_valid = context.span().span_context().is_valid();
        Trace(is_valid.then(|| context.into()))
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

/// Its span ends with its last clone, so that it covers a stream too.
#[derive(Clone, Default)]
pub struct Trace(Option<Arc<Context>>);

impl Trace {
    pub fn id(&self) -> Option<Uuid> {
        Some(Uuid::from_bytes(
            self.0.as_ref()?.span().span_context().trace_id().to_bytes(),
        ))
    }

    pub fn pass_on(&self, headers: &mut HeaderMap) {
        if let Some(context) = &self.0 {
            TraceContextPropagator::new().inject_context(context, &mut Headers(headers));
        }
    }

    fn recording(&self) -> Option<SpanRef<'_>> {
        self.0
            .as_ref()
            .map(|context| context.span())
            .filter(SpanRef::is_recording)
    }

    /// In the terms of the GenAI and MCP conventions.
    pub fn describe(&self, caller: &Caller, call: &Call) {
        let Some(span) = self.recording() else { return };
        let (target, operation) = (call.target.to_string(), call.operation.clone());
        let (verb, name, own) = match call.plane {
            Plane::Mcp => (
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
        let common = [
            ("gen_ai.operation.name", verb),
            ("arrestor.workspace", &caller.workspace.id),
            ("arrestor.key", &caller.key_name),
        ];
        let method = (call.plane == Plane::Mcp).then_some(("mcp.method.name", "tools/call"));
        let session = call.session.iter().flat_map(|id| {
            ["session.id", "gen_ai.conversation.id"].map(|name| (name, id.as_str()))
        });
        let borrowed = common
            .into_iter()
            .chain(method)
            .chain(session)
            .map(|(name, value)| (name, value.to_owned()));
        span.set_attributes(
            borrowed
                .chain(own)
                .map(|(name, value)| KeyValue::new(name, value)),
        );
    }

    pub fn fail(&self, code: &'static str) {
        if let Some(span) = self.recording() {
            span.set_attribute(KeyValue::new("error.type", code));
            span.set_status(Status::error(code));
        }
    }

    pub fn conclude(&self, outcome: Outcome, usage: Option<Usage>) {
        let Some(span) = self.recording() else { return };
        span.set_attribute(KeyValue::new("arrestor.outcome", outcome.name()));
        if outcome != Outcome::Success {
            span.set_status(Status::error(outcome.name()));
        }
        let tokens = usage.into_iter().flat_map(|it| {
            [
                ("gen_ai.usage.input_tokens", it.input_tokens),
                ("gen_ai.usage.output_tokens", it.output_tokens),
            ]
        });
        span.set_attributes(tokens.map(|(name, count)| KeyValue::new(name, count as i64)));
    }
}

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
        if let (Ok(name), Ok(value), false) = (
            name.parse::<http::HeaderName>(),
            HeaderValue::from_str(&value),
            value.is_empty(),
        ) {
            self.0.insert(name, value);
        }
    }
}
