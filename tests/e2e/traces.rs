//! One trace, from the caller through the gateway to the upstream.

use std::sync::Arc;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use prost::Message;

use crate::harness::*;

const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER_SPAN: &str = "00f067aa0ba902b7";

fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[track_caller]
fn assert_attribute(span: &Span, name: &str, value: &str) {
    let attribute = span
        .attributes
        .iter()
        .find(|attribute| attribute.key == name);
    assert_says(
        &format!("{:?}", attribute.map(|attribute| &attribute.value)),
        value,
    );
}

#[tokio::test]
async fn a_call_continues_its_callers_trace_and_a_refusals_id_finds_its_span_log_line_and_event() {
    let spans = Arc::new(Mutex::new(Vec::<Span>::new()));
    let received = spans.clone();
    let collect = async move |body: axum::body::Bytes| {
        let scopes = ExportTraceServiceRequest::decode(body)
            .unwrap()
            .resource_spans
            .into_iter()
            .flat_map(|it| it.scope_spans);
        received.lock().extend(scopes.flat_map(|scope| scope.spans));
    };
    let collector =
        serve(axum::Router::new().route("/v1/traces", axum::routing::post(collect))).await;
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let (provider, peer) = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    let mut gateway = arrestor.spawn_gateway(
        "traced",
        &[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector),
            ("ARRESTOR_LOG_FORMAT", "json"),
        ],
    );
    gateway.await_status("/readyz", 200).await;

    let agent = gateway.acme("run");
    for request in [
        agent.tool_request("lookup", json!({})),
        agent.model_request("chat/completions", json!({ "stream": true })),
        agent.message("pricing", "hi"),
    ] {
        let reply =
            Reply::to(request.header("traceparent", format!("00-{TRACE_ID}-{CALLER_SPAN}-01")))
                .await;
        assert_eq!(reply.headers["x-trace-id"], TRACE_ID);
    }
    arrestor.admin.kill("run").await;
    let trace_id = agent
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed")["trace_id"]
        .clone();
    gateway.process.signal(Signal::TERM);
    gateway.process.exit().await;

    let spans = spans.lock().clone();
    let [tool, model, hop, refusal] = &spans[..] else {
        panic!("{spans:#?}")
    };
    let sent = [
        arrestor.upstream.calls()[0].headers["traceparent"]
            .to_str()
            .unwrap()
            .into(),
        provider.requests().await[0]["headers"]["traceparent"].take(),
        peer.requests().await[0]["headers"]["traceparent"].take(),
    ];
    for ((span, name), sent) in [
        (tool, "tools/call lookup"),
        (model, "chat gpt-test"),
        (hop, "invoke_agent pricing"),
    ]
    .into_iter()
    .zip(sent)
    {
        assert_eq!(
            [&span.name, &hex(&span.trace_id), &hex(&span.parent_span_id)],
            [name, TRACE_ID, CALLER_SPAN]
        );
        assert_eq!(sent, format!("00-{TRACE_ID}-{}-01", hex(&span.span_id)));
        assert_attribute(span, "session.id", "run");
    }
    assert_attribute(model, "gen_ai.usage.output_tokens", "500");
    assert_attribute(refusal, "error.type", "mcp_session_killed");
    assert_eq!(hex(&refusal.trace_id), trace_id);
    assert_eq!(
        arrestor.admin.event("SESSION_KILL_ENFORCED").await["traceId"],
        trace_id
    );
    let lines = Vec::from_iter(
        gateway
            .process
            .log()
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert!(
        lines
            .iter()
            .any(|line| line["trace_id"] == trace_id && line["code"] == "mcp_session_killed")
    );
}
