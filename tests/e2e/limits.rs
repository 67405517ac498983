//! Real sizes pass, and what is past a limit is refused by name.

use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::*;

#[tokio::test]
async fn a_10_mb_result_and_a_4_mb_argument_pass_even_through_an_approval() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-tools": "upload" }),
    ))
    .await;
    let arguments = json!({ "text": "x".repeat(4 << 20) });
    for (route, prefix) in [("/mcp/crm", ""), ("/mcp", "crm__")] {
        let rpc = arrestor.gateways[0].rpc(route);
        let image = rpc.call(&format!("{prefix}screenshot"), json!({})).await;
        assert_eq!(
            image["result"]["content"][0]["data"]
                .as_str()
                .unwrap()
                .len(),
            10 << 20
        );

        let mut held = rpc
            .begin(
                "tools/call",
                json!({ "name": format!("{prefix}upload"), "arguments": arguments }),
            )
            .await;
        arrestor
            .admin
            .resolve(&arrestor.admin.pending().await, "approve")
            .await
            .ok();
        assert!(held.last().await["result"]["structuredContent"] == arguments);
    }
}

#[tokio::test]
async fn a_request_that_is_too_large_or_too_slow_is_refused_before_it_ends() {
    let arrestor = Deployment::start().await;
    let head = format!(
        "POST /mcp/crm/tools/call HTTP/1.1\r\nhost: localhost\r\nx-api-key: {ACME_KEY}\r\n"
    );
    let refuses = async |unfinished: String, status: u16, words: &str| {
        let address = arrestor.gateways[0].url.replace("http://", "");
        let (mut stream, mut answer) = (
            tokio::net::TcpStream::connect(address).await.unwrap(),
            String::new(),
        );
        stream.write_all(unfinished.as_bytes()).await.unwrap();
        tokio::time::timeout(PATIENCE, stream.read_to_string(&mut answer))
            .await
            .unwrap()
            .unwrap();
        assert_says(&answer, &format!("HTTP/1.1 {status}"));
        assert_says(&answer, words);
    };
    tokio::join!(
        refuses(
            format!("{head}content-length: {}\r\n\r\n", 17 << 20),
            413,
            "larger than 16 MiB"
        ),
        refuses(
            format!("{head}content-length: 100\r\n\r\n{{"),
            408,
            "body paused for 10s"
        ),
        refuses(head.clone(), 408, "headers took over 10s"),
    );
}

#[tokio::test]
async fn too_many_held_calls_get_a_429_and_never_the_default_action() {
    const TOO_MANY: &str = "mcp_too_many_approvals";
    let settings = json!({ "approval": { "required-tools": "*", "default-action": "approve", "max-open-per-key": 2 } });
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::settings(settings)
    })
    .await;
    let gateway = arrestor.spawn_gateway("small", &[("ARRESTOR_MAX_HELD_SIZE", "1MiB")]);
    gateway.await_status("/readyz", 200).await;
    let agent = gateway.acme("run");
    let large = agent
        .begin("upload", json!({ "text": "x".repeat(600 << 10) }))
        .await
        .unwrap();
    large.refused(429, TOO_MANY);
    large.fails(429, "--max-held-size");

    let [first, _second] = ["a", "b"].map(|tool| agent.begin(tool, json!({})));
    let open = arrestor.admin.items("approvals?status=pending", 2).await;
    let third = agent.call("c").await;
    third.refused(429, TOO_MANY);
    third.fails(429, "approval.max-open-per-key");
    // A retry needs no room, and a decision makes some.
    let _retry = agent.begin("a", json!({}));
    first.await.unwrap().refused(409, "mcp_approval_pending");
    arrestor
        .admin
        .resolve(open[0]["id"].as_str().unwrap(), "deny")
        .await
        .ok();
    let _third = agent.begin("c", json!({}));
    arrestor.admin.items("approvals", 3).await;
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn a_silent_server_is_given_up_on() {
    let arrestor =
        Deployment::with(Setup::settings(json!({ "upstream.timeout-seconds": 1 }))).await;
    arrestor
        .acme("run")
        .call("wait")
        .await
        .fails(502, "upstream.timeout-seconds");
    assert_eq!(
        arrestor.admin.event("MCP_TOOL_RESULT").await["data"]["outcome"],
        "unknown"
    );
}

#[tokio::test]
async fn a_foreign_origin_or_host_is_refused() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let gateway = arrestor.spawn_gateway(
        "named",
        &[("ARRESTOR_PUBLIC_URL", "https://tools.example.com")],
    );
    gateway.await_status("/readyz", 200).await;
    for (header, value, status) in [
        ("origin", "https://evil.example", 403),
        ("origin", "null", 403),
        ("host", "evil.example", 403),
        ("origin", "https://tools.example.com", 200),
        ("origin", "http://localhost:3000", 200),
        ("host", "tools.example.com", 200),
    ] {
        for route in ["/mcp", "/mcp/crm"] {
            let reply = Reply::to(
                gateway
                    .rpc(route)
                    .with(header, value)
                    .request("tools/list", json!({})),
            )
            .await;
            assert_eq!(reply.status, status, "{header}: {value}: {}", reply.text);
        }
        let rest = gateway
            .acme("run")
            .request(Method::GET, "/mcp/crm/tools/list")
            .header(header, value);
        assert_eq!(Reply::to(rest).await.status, status);
    }
}
