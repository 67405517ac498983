//! A log that nobody takes harms nothing.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use crate::harness::*;

#[tokio::test]
async fn servers_whose_log_is_closed_go_on_delivering_kills() {
    let mut arrestor = Deployment::start().await;
    for server in [&mut arrestor.gateways[0], &mut arrestor.flightdeck] {
        server.process.restart_with_unread_log();
        server.await_status("/readyz", 200).await;
        server.process.break_log();
    }
    // Both servers log this, from the tasks that poll and that watch the database.
    arrestor.postgres.crash();
    arrestor.flightdeck.await_status("/readyz", 503).await;
    arrestor.postgres.restart().await;
    arrestor.flightdeck.await_status("/readyz", 200).await;
    arrestor.admin.kill("first").await;

    arrestor.flightdeck.restart().await;
    assert_eq!(
        arrestor.admin.kill("doomed").await["confirmed"],
        json!(["g1"])
    );
    arrestor
        .acme("doomed")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
    arrestor.gateways[0].process.signal(Signal::TERM);
    assert!(arrestor.gateways[0].process.exit().await.success());
}

#[tokio::test]
async fn a_gateway_whose_log_is_never_read_goes_on_serving_and_stops_when_told() {
    let rule = json!({ "id": "none", "tools": ["forbidden"], "action": "deny" });
    let mut arrestor = Deployment::start().await;
    arrestor.import(json!({ "policies": [rule] })).await;
    arrestor.gateways[0].process.restart_with_unread_log();
    arrestor.gateways[0].await_status("/readyz", 200).await;
    // Each refusal logs its long session id, and together they overfill the pipe's 64 KiB.
    for number in 0..400 {
        arrestor
            .acme(&format!("{number:0250}"))
            .call("forbidden")
            .await
            .refused(403, "mcp_policy_denied");
    }
    assert_eq!(
        arrestor.admin.kill("doomed").await["confirmed"],
        json!(["g1"])
    );
    arrestor.gateways[0].process.signal(Signal::TERM);
    assert!(arrestor.gateways[0].process.exit().await.success());
}

#[tokio::test]
async fn a_server_that_fails_ends_though_its_log_is_full() {
    let mut arrestor = Deployment::start().await;
    let (mut log, _reader) = UnixStream::pair().unwrap();
    log.set_nonblocking(true).unwrap();
    while log.write(b"x").is_ok() {}
    log.set_nonblocking(false).unwrap();

    let gateway = &mut arrestor.gateways[0].process;
    gateway
        .command
        .env("ARRESTOR_FLIGHTDECK", "not an address")
        .stderr(OwnedFd::from(log));
    gateway.restart();
    assert_eq!(gateway.exit().await.code(), Some(1));
}
