//! The admin API.

use reqwest::Method;

use crate::harness::*;

#[tokio::test]
async fn a_workspace_is_built_changed_and_deleted_with_each_step_on_record() {
    let arrestor = Deployment::start().await;
    let (admin, server) = (
        &arrestor.admin,
        json!({ "id": "crm", "url": arrestor.upstream.url }),
    );
    assert_eq!(
        admin
            .post("workspaces", json!({ "id": "new" }))
            .await
            .status,
        201
    );
    admin
        .post("workspaces", json!({ "id": "new" }))
        .await
        .fails(409, "already exists");
    admin
        .post("workspaces/new/mcp-servers", server.clone())
        .await
        .ok();
    admin
        .post("workspaces/new/mcp-servers", server)
        .await
        .fails(409, "already has");
    let key = admin
        .post("workspaces/new/keys", json!({ "name": "bot" }))
        .await
        .ok();
    let agent = arrestor.gateways[0].agent(key["secret"].as_str().unwrap(), "run");
    agent.call("a").await.ok();
    assert_eq!(
        admin.get("workspaces/new/keys/bot").await.ok()["secret"],
        Value::Null
    );

    admin
        .put(
            "workspaces/new/settings",
            json!({ "approval": { "timeout-seconds": "60" } }),
        )
        .await
        .ok();
    assert_eq!(
        admin.get("workspaces/new/settings").await.ok(),
        json!({ "approval.timeout-seconds": 60 })
    );
    admin
        .delete("workspaces/new/settings/approval.timeout-seconds")
        .await
        .ok();

    admin
        .put(
            "workspaces/new/keys/bot",
            json!({ "expiresAt": "2020-01-01T00:00:00Z" }),
        )
        .await
        .ok();
    agent.call("b").await.refused(401, "invalid_api_key");
    admin.put("workspaces/new/keys/bot", json!({})).await.ok();
    admin
        .put(
            "workspaces/new/mcp-servers/crm",
            json!({ "url": "http://127.0.0.1:1/" }),
        )
        .await
        .ok();
    admin.delete("workspaces/new/mcp-servers/crm").await.ok();
    agent.call("c").await.refused(404, "mcp_server_not_found");
    for step in ["disable", "disable", "enable"] {
        admin.act(&format!("workspaces/new/{step}")).await.ok();
    }
    admin.delete("workspaces/new").await.ok();
    agent.call("d").await.refused(401, "invalid_api_key");
    admin.get("workspaces/new").await.fails(404, "no workspace");

    let events = arrestor.verified_events().await;
    let changes = events
        .iter()
        .filter(|event| event["workspaceId"] == "new" && event["actor"] == "owner");
    let expected = "WORKSPACE_CREATED MCP_SERVER_CREATED API_KEY_CREATED WORKSPACE_SETTING_CHANGED \
        WORKSPACE_SETTING_CHANGED API_KEY_UPDATED API_KEY_UPDATED MCP_SERVER_UPDATED MCP_SERVER_DELETED \
        WORKSPACE_DISABLED WORKSPACE_ENABLED API_KEY_REVOKED WORKSPACE_DELETED";
    assert_eq!(
        changes
            .map(|event| event["type"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" "),
        expected
    );
}

#[tokio::test]
async fn an_import_with_a_mistake_changes_nothing_and_names_the_place() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let (admin, owner_token) = (&arrestor.admin, &arrestor.secrets["ARRESTOR_OWNER_TOKEN"]);
    let before = admin.get("config/export").await.ok();
    let key = |secret: &str| json!({ "id": "acme", "keys": [{ "name": "bot", "secret": secret }] });
    let mistakes = [
        (
            json!({ "id": "acme", "settings": { "approval.timeout": 5 } }),
            "`approval.timeout-seconds`",
        ),
        (
            json!({ "id": "acme", "settings": { "pii.colour": "red" } }),
            "`pii.colour` is not a setting",
        ),
        (
            json!({ "id": "acme", "settings": { "agentic.loop-detection.repetition-threshold": 500 } }),
            "history-size",
        ),
        (
            json!({ "id": "acme", "mcp-servers": [{ "id": "erp", "url": "ftp://erp" }] }),
            "MCP server `erp`",
        ),
        (
            json!({ "id": "acme", "keys": [{ "name": "bot" }] }),
            "needs a `secret`",
        ),
        (json!({ "id": "acme", "rules": [] }), "rules"),
        (json!({ "id": "_platform" }), "starts with a letter"),
        (key("short"), "24 or more"),
        (key("${NEVER_EXPANDED_BY_THE_SERVER}"), "unexpanded"),
        (
            key(GLOBEX_KEY),
            "same secret as key `agent` of workspace `globex`",
        ),
        (key(owner_token), "owner token"),
    ];
    for (mistake, words) in mistakes {
        admin
            .post(
                "config/import",
                json!({ "workspaces": [{ "id": "a-good-one" }, mistake] }),
            )
            .await
            .fails(400, words);
    }
    assert_eq!(admin.get("config/export").await.ok(), before);
    assert_eq!(
        admin.post("config/import?prune=true", before).await.ok()["changes"],
        json!([])
    );
}

#[tokio::test]
async fn bad_admin_requests_get_json_errors_that_name_the_cause() {
    let mut arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let admin = &arrestor.admin;
    for (route, status, words) in [
        ("sessions?limit=0", 400, "1 to 1000"),
        ("sessions?cursor=abc", 400, "`cursor`"),
        ("sessions?sort=size", 400, "lastSeen"),
        ("sessions?since=yesterday", 400, "2026-03-01"),
        ("sessions?workspace=acme", 400, "workspace_id"),
        ("sessions?workspace_id=acme&tenant_id=globex", 400, "twice"),
        ("sessions/%FF", 400, "UTF-8"),
        ("sessions/unknown", 404, "no session"),
        ("mcp/tool-calls?server_id=%00", 400, "invalid"),
        ("audit/export?from=2026-02-01&to=2026-01-01", 400, "later"),
        ("sessions/x/kill", 405, "method"),
        ("nothing", 404, "no such route"),
    ] {
        admin.get(route).await.fails(status, words);
    }
    admin
        .post("config/import?dryrun=true", json!({ "workspaces": [] }))
        .await
        .fails(400, "dry_run");
    Reply::to(admin.request(Method::POST, "workspaces").body("{\"id\":"))
        .await
        .fails(400, "JSON");

    arrestor.postgres.crash();
    admin
        .act("sessions/x/kill")
        .await
        .refused(503, "database_unavailable");
    arrestor.flightdeck.await_status("/healthz", 200).await;
    arrestor.postgres.restart().await;
    admin.kill("x").await;
}

#[tokio::test]
async fn a_session_sums_up_its_calls_and_lists_them_in_order() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "agentic.loop-detection.repetition-threshold": 2 }),
    ))
    .await;
    let (admin, agent) = (&arrestor.admin, arrestor.acme("busy"));
    agent.call("search").await.ok();
    admin.events("MCP_TOOL_RESULT", 1).await;
    for tool in ["fail", "lookup", "lookup"] {
        agent.call(tool).await;
    }
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "busy")
        .call("lookup")
        .await
        .ok();
    admin.events("MCP_TOOL_RESULT", 4).await;

    admin.get("sessions/busy").await.fails(400, "acme, globex");
    let call = |tool, decision, status| json!({ "toolName": tool, "decision": decision, "status": status });
    let summary = json!({
        "sessionId": "busy", "tenantId": "acme", "active": true, "keyNames": ["agent"],
        "toolCallCount": 4, "errorCount": 2, "refusedCount": 1,
        "distinctServers": ["crm"], "distinctTools": ["fail", "lookup", "search"],
        "timeline": [call("search", "ALLOW", 200), call("fail", "ALLOW", 200), call("lookup", "ALLOW", 200), call("lookup", "DENY", 429)],
    });
    assert_has(
        &admin.get("sessions/busy/export?tenant_id=acme").await.ok(),
        summary,
    );

    admin
        .items(
            "mcp/tool-calls?workspace_id=acme&server_id=crm&tool_name=lookup",
            2,
        )
        .await;
    admin.items("sessions?since=2999-01-01", 0).await;
    assert_eq!(
        admin.items("sessions?plane=mcp", 2).await[0]["workspaceId"],
        "globex"
    );
    assert_eq!(
        admin.items("sessions?sort=calls", 2).await[0]["workspaceId"],
        "acme"
    );

    for list in [
        "sessions?",
        "sessions?sort=errors&",
        "mcp/tool-calls?",
        "audit/events?",
        "workspaces?",
    ] {
        let (mut paged, mut cursor) = (Vec::new(), Some(String::new()));
        while let Some(after) = cursor {
            let page = admin
                .get(&format!("{list}limit=1&cursor={after}"))
                .await
                .ok();
            paged.push(page["items"][0].clone());
            cursor = page["nextCursor"].as_str().map(Into::into);
        }
        assert_eq!(admin.get(list).await.ok()["items"], json!(paged), "{list}");
    }
}

#[tokio::test]
async fn replicas_migrate_an_empty_database_side_by_side() {
    let (postgres, secrets) = (Postgres::start().await, keygen().await);
    for (replica, _) in [(); 4].map(|()| spawn_flightdeck(&postgres, &secrets, None)) {
        replica.await_status("/readyz", 200).await;
    }
}
