//! Stdio servers behind `arrestor bridge`.

use std::path::Path;

use reqwest::Method;
use rustix::process::{Pid, kill_process, test_kill_process};

use crate::harness::*;

const TOKEN: &str = "bridge-token-0123456789abcdefghij";

/// The reference server, registered as `crm`. Each child adds its process id to `pids`.
async fn bridge(deployment: &Deployment, pids: &Path, flags: &[&str]) -> Fixture {
    let server = everything("stdio");
    let bridge = Fixture::start(|port| {
        let mut command = arrestor();
        command
            .args(["bridge", "--listen", port, "--token", TOKEN])
            .args(flags);
        command
            .args(["--", "/bin/sh", "-c", r#"echo $$ >>"$0"; exec "$@""#])
            .arg(pids);
        command.arg(server.get_program()).args(server.get_args());
        command
    })
    .await;
    let spec =
        json!({ "url": bridge.url, "headers": { "Authorization": format!("Bearer {TOKEN}") } });
    deployment
        .admin
        .put("workspaces/acme/mcp-servers/crm", spec)
        .await
        .ok();
    bridge
}

fn children(pids: &Path) -> Vec<Pid> {
    let lines = std::fs::read_to_string(pids).unwrap();
    lines
        .lines()
        .map(|line| Pid::from_raw(line.parse().unwrap()).unwrap())
        .collect()
}

async fn await_end(child: Pid) {
    until("a child to end", async || test_kill_process(child).is_err()).await;
}

#[tokio::test]
async fn the_reference_server_works_through_the_bridge_which_leaves_no_process_behind() {
    let arrestor = Deployment::start().await;
    let pids = arrestor.path("pids");
    let mut bridge = bridge(&arrestor, &pids, &[]).await;
    use_everything(&arrestor).await;

    assert_eq!(
        Reply::to(client().post(&bridge.url).body("{}"))
            .await
            .status,
        401
    );
    bridge.process.signal(Signal::TERM);
    assert!(bridge.process.exit().await.success());
    for child in children(&pids) {
        await_end(child).await;
    }
}

#[tokio::test]
async fn a_server_that_dies_is_started_again_and_its_call_is_not_repeated() {
    let arrestor = Deployment::start().await;
    let pids = arrestor.path("pids");
    let _bridge = bridge(&arrestor, &pids, &["--max-sessions", "1"]).await;
    let abandoned = arrestor.gateways[0].rpc("/mcp/crm").initialize().await;
    let rpc = arrestor.gateways[0]
        .rpc("/mcp/crm")
        .with("x-session-id", "run")
        .initialize()
        .await;
    assert_eq!(
        Reply::to(abandoned.request("ping", json!({}))).await.status,
        404
    );

    let slow = json!({ "name": "trigger-long-running-operation", "arguments": { "duration": 50, "steps": 500 }, "_meta": { "progressToken": 1 } });
    let mut running = rpc.begin("tools/call", slow).await;
    running.next().await.unwrap();
    let second = Reply::to(
        arrestor.gateways[0]
            .rpc("/mcp/crm")
            .request("initialize", json!({})),
    )
    .await;
    assert_eq!(
        (second.status, second.text.trim()),
        (503, "Too many sessions (--max-sessions)")
    );
    kill_process(children(&pids).pop().unwrap(), Signal::KILL).unwrap();
    assert_eq!(
        running.last().await["error"]["data"]["code"],
        "mcp_upstream_outcome_unknown"
    );

    assert_says(
        &rpc.call("echo", json!({ "message": "back" })).await["result"].to_string(),
        "back",
    );
    let [_shared, _abandoned, _killed, restarted] = children(&pids)[..] else {
        panic!("{:?}", children(&pids))
    };
    Reply::to(rpc.http(Method::DELETE)).await.ok();
    await_end(restarted).await;
    assert_eq!(Reply::to(rpc.request("ping", json!({}))).await.status, 404);
}

#[tokio::test]
async fn a_bridge_that_cannot_work_says_why_at_once() {
    run(arrestor().args(["bridge", "--listen", "0.0.0.0:0", "--", "/bin/cat"]))
        .await
        .fails(1, "--token");
    run(arrestor().args(["bridge", "--listen", "0", "--", "/no/such/server"]))
        .await
        .fails(1, "/no/such/server");
}
