//! The caps on a server's memory, connections and work, and how callers share them.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

async fn deployment_with(variable: &str, value: &str) -> (Deployment, Server) {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let gateway = arrestor.spawn_gateway("g1", &[(variable, value)]);
    gateway.await_status("/readyz", 200).await;
    (arrestor, gateway)
}

async fn connect(server: &Server) -> TcpStream {
    TcpStream::connect(server.url.trim_start_matches("http://"))
        .await
        .unwrap()
}

#[track_caller]
fn assert_busy(reply: &Reply) {
    reply.refused(503, "gateway_busy");
    assert_eq!(reply.headers["retry-after"], "1");
    assert!(!reply.headers.contains_key("x-should-retry"));
}

fn megabytes(count: usize) -> Value {
    json!({ "text": "x".repeat(count << 20) })
}

#[tokio::test]
async fn a_key_that_fills_its_share_of_the_memory_waits_and_leaves_room_for_others() {
    let (arrestor, gateway) = deployment_with("ARRESTOR_MAX_BUFFERED_SIZE", "32MiB").await;
    let greedy = gateway.acme("greedy");
    let running = greedy.begin("wait", megabytes(10));
    until("the first call to arrive", async || {
        arrestor.upstream.count() == 1
    })
    .await;

    assert_busy(&Reply::to(greedy.tool_request("second", megabytes(7))).await);
    greedy.call("small").await.ok();
    Reply::to(
        gateway
            .agent(GLOBEX_KEY, "other")
            .tool_request("large", megabytes(7)),
    )
    .await
    .ok();

    let waiting = greedy.begin("third", megabytes(7));
    arrestor.upstream.release.cancel();
    running.await.unwrap().ok();
    waiting.await.unwrap().ok();
    until("the memory to be free", async || {
        metric(&gateway.url, "arrestor_buffered_bytes").await == 0
    })
    .await;
}

#[tokio::test]
async fn replies_that_nobody_reads_are_not_all_fetched_and_none_is_lost() {
    let (arrestor, gateway) = deployment_with("ARRESTOR_MAX_BUFFERED_SIZE", "32MiB").await;
    let mut unread = Vec::new();
    for number in 0..4 {
        let request = gateway
            .acme(&number.to_string())
            .tool_request("screenshot", json!({}));
        unread.push(tokio::spawn(request.send()));
    }

    // One reply of 10 MB fits the key's half, and one more may pass the cap.
    let has_head = |reply: &&tokio::task::JoinHandle<_>| reply.is_finished();
    until("two replies", async || {
        unread.iter().filter(has_head).count() >= 2
    })
    .await;
    until("all calls to run", async || arrestor.upstream.count() == 4).await;
    arrestor.admin.events("MCP_TOOL_RESULT", 2).await;
    assert_eq!(
        metric(&gateway.url, "arrestor_buffered_bytes").await >> 20,
        10
    );

    let bodies = unread
        .into_iter()
        .map(async |reply| reply.await.unwrap().unwrap().bytes().await.unwrap());
    for body in futures_util::future::join_all(bodies).await {
        assert!(body.len() > 10 << 20);
    }
}

#[tokio::test]
async fn a_gateway_that_falls_idle_gives_back_the_memory_of_large_messages() {
    let (arrestor, gateway) = deployment_with("ARRESTOR_MAX_BUFFERED_SIZE", "256MiB").await;
    let process = &gateway.process;
    let when_idle = process.allocated_mebibytes();

    let mut calls = Vec::new();
    let mut unread_replies = Vec::new();
    for number in 0..4 {
        let agent = gateway.acme(&number.to_string());
        calls.push(agent.begin("wait", megabytes(10)));
        let screenshot = agent.tool_request("screenshot", json!({}));
        unread_replies.push(screenshot.send().await.unwrap());
    }
    until("all calls to run", async || arrestor.upstream.count() == 8).await;
    assert!(process.allocated_mebibytes() > when_idle + 40);

    arrestor.upstream.release.cancel();
    for call in calls {
        call.await.unwrap().ok();
    }
    drop(unread_replies);
    until("the memory to go back to the system", async || {
        process.allocated_mebibytes() < when_idle + 20
    })
    .await;
}

#[tokio::test]
async fn a_key_gets_half_of_the_connections_and_idle_ones_make_way() {
    let (arrestor, gateway) = deployment_with("ARRESTOR_MAX_CONNECTIONS", "8").await;
    let calls = ["a", "b", "c", "d"].map(|session| gateway.acme(session).begin("wait", json!({})));
    until("the calls to arrive", async || {
        arrestor.upstream.count() == 4
    })
    .await;
    // A call that runs on without its caller still counts.
    calls[0].abort();
    until("a caller to be gone", async || {
        metric(&gateway.url, "arrestor_open_connections").await == 4
    })
    .await;
    assert_busy(&gateway.acme("e").call("lookup").await);

    // Connections that send nothing fill the rest, and another key still gets through.
    let mut silent = Vec::new();
    for _ in 0..20 {
        silent.push(connect(&gateway).await);
    }
    let other = gateway.agent(GLOBEX_KEY, "other");
    until("room for another key", async || {
        other.call("lookup").await.status == 200
    })
    .await;
    assert_eq!(silent[0].read(&mut [0]).await.unwrap(), 0);

    arrestor.upstream.release.cancel();
    for call in calls.into_iter().skip(1) {
        call.await.unwrap().ok();
    }
}

#[tokio::test]
async fn flightdeck_ends_a_request_that_trickles_in() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let trickle = async |start: &str| {
        let mut connection = connect(&arrestor.flightdeck).await;
        connection.write_all(start.as_bytes()).await.unwrap();
        let mut answer = String::new();
        let reading = tokio::time::timeout(
            Duration::from_secs(40),
            connection.read_to_string(&mut answer),
        );
        reading.await.unwrap().unwrap();
        answer
    };
    let head = trickle("GET /sign-in HTTP/1.1\r\nhost: local");
    let body =
        trickle("POST /sign-in HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n\r\ntoken=");
    let (head, body) = tokio::join!(head, body);
    assert_says(&head, "408 Request Timeout");
    assert_says(&body, "paused for 10s");
}

#[tokio::test]
async fn a_policy_judges_a_long_list_and_denies_what_would_take_too_long() {
    let arrestor = Deployment::start().await;
    let rules = json!([
        { "id": "linear", "tools": ["send"], "when": "size(args.to.filter(to, to != '')) > 20000", "action": "deny" },
        { "id": "square", "tools": ["pair"], "when": "args.to.all(to, to in args.to)", "action": "allow" },
    ]);
    arrestor.import(json!({ "policies": rules })).await;
    let addresses: Vec<_> = (0..16_000).map(|number| format!("user{number}")).collect();
    let agent = arrestor.acme("run");
    Reply::to(agent.tool_request("send", json!({ "to": addresses })))
        .await
        .ok();
    Reply::to(agent.tool_request("pair", json!({ "to": addresses })))
        .await
        .fails(403, "steps on these arguments");
}
