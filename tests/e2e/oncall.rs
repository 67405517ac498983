//! The commands for the person on call, and the lists that they read.

use crate::harness::*;

#[tokio::test]
async fn a_runaway_is_found_and_stopped_from_a_terminal() {
    let config = "gateway.revocations.poll-interval: 1m";
    let mut arrestor = Deployment::with(Setup {
        config,
        ..Setup::settings(json!({ "approval.required-tools": "refund" }))
    })
    .await;
    let cli = async |words: &[&str]| run(&mut arrestor.cli(words)).await;
    let secret = cli(&["keys", "create", "night/shift", "--workspace", "acme"])
        .await
        .success();
    let agent = arrestor.gateways[0].agent(secret.trim(), "..");
    agent.call("clear\u{1b}[2J").await.ok();
    let held = agent.begin(
        "refund",
        json!({ "amount": 40, "note": "x".repeat(300), "to": "elsewhere" }),
    );
    let id = arrestor.admin.pending().await;
    assert_says(
        &cli(&["approvals", "list"]).await.success(),
        r#"{"amount":40,"#,
    );
    assert_says(
        &cli(&["approvals", "show", &id]).await.success(),
        r#""to": "elsewhere""#,
    );
    assert_says(
        &cli(&["approvals", "approve", &id, "--reason", "fine"])
            .await
            .success(),
        "refund is approved",
    );
    held.await.unwrap().ok();
    cli(&["approvals", "deny", &id])
        .await
        .fails(1, "already approved");

    arrestor.admin.events("MCP_TOOL_RESULT", 2).await;
    let listed = cli(&["sessions", "list", "--sort", "calls", "--active", "--json"])
        .await
        .success();
    assert_has(
        &serde_json::from_str(&listed).unwrap(),
        json!({ "items": [{ "sessionId": "..", "callCount": 2 }] }),
    );
    assert_says(
        &cli(&["sessions", "show", ".."]).await.success(),
        "clear␛[2J",
    );
    assert_says(
        &cli(&["sessions", "kill", ".."]).await.stderr,
        "Confirmed by: g1",
    );
    agent
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
    cli(&["sessions", "revive", ".."]).await.success();
    agent.call("lookup").await.ok();

    assert_says(
        &cli(&["sessions", "kill", "typo", "--workspace", "acme"])
            .await
            .success(),
        "No call is on record",
    );

    cli(&["keys", "list"]).await.fails(1, "acme, globex");
    cli(&["keys", "revoke", "night/shift", "--workspace", "acme"])
        .await
        .success();
    agent.call("lookup").await.refused(401, "invalid_api_key");
    assert_says(&cli(&["completions", "bash"]).await.success(), "revive");
    arrestor.gateways[0].process.signal(Signal::STOP);
    run(&mut arrestor.cli(&["sessions", "kill", ".."]))
        .await
        .fails(3, "NOT confirmed by: g1");
}

#[tokio::test]
async fn lists_of_a_million_calls_are_read_by_index() {
    let mut arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let fill = "INSERT INTO calls (id, boot, started_at, workspace_id, session_id, plane, server_id, tool_name, arguments_digest, outcome)
            SELECT lpad(to_hex(n), 32, '0')::uuid, lpad('', 32, '0')::uuid, now() + n * interval '1 ms',
                CASE WHEN n % 9000 = 0 THEN 'globex' ELSE 'acme' END, 'run-' || n / 20, CASE WHEN n % 7000 = 0 THEN 'a2a' ELSE 'mcp' END,
                'server-' || n / 50000, 'tool-' || n / 5000, sha256(''), 'success'
            FROM generate_series(1, 1000000) n;
        ANALYZE calls;
        ALTER DATABASE postgres SET session_preload_libraries = auto_explain;
        ALTER DATABASE postgres SET auto_explain.log_min_duration = 0";
    sqlx::raw_sql(fill)
        .execute(&mut arrestor.postgres.connect().await)
        .await
        .unwrap();
    arrestor.flightdeck.restart().await;
    for (route, index) in [
        ("mcp/tool-calls", "calls_by_time"),
        ("mcp/tool-calls?workspace_id=globex", "calls_by_workspace"),
        ("mcp/tool-calls?session_id=run-7", "calls_by_session"),
        ("mcp/tool-calls?server_id=server-20", "calls_by_server"),
        (
            "mcp/tool-calls?workspace_id=acme&tool_name=tool-3",
            "calls_by_tool",
        ),
        ("a2a/hops", "calls_by_plane"),
    ] {
        assert_ne!(
            arrestor.admin.get(route).await.ok()["items"],
            json!([]),
            "{route}"
        );
        arrestor.postgres.process.await_log(index).await;
    }
    assert!(
        !arrestor
            .postgres
            .process
            .log()
            .contains("Seq Scan on calls")
    );
}
