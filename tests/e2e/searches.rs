//! Finding sessions, calls and events, and learning why a call ended as it did.

use crate::harness::*;

fn members(items: &[Value], name: &str) -> Vec<String> {
    let mut found = Vec::from_iter(items.iter().map(|it| it[name].as_str().unwrap().to_owned()));
    found.sort();
    found
}

#[tokio::test]
async fn sessions_are_found_by_part_of_their_id_by_caller_and_by_state() {
    let settings = json!({ "approval.required-tools": "refund" });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let admin = &arrestor.admin;
    arrestor.add_teammate().await;

    arrestor.acme("Triage-ÄB_1").call("lookup").await.ok();
    arrestor.acme("triage-äbx1").call("lookup").await.ok();
    let teammate = arrestor.gateways[0].agent(TEAMMATE_KEY, "100%");
    teammate.call("lookup").await.ok();
    for _ in 0..6 {
        arrestor.acme("stuck").call("lookup").await;
    }
    let _held = arrestor.acme("patient").begin("refund", json!({}));
    admin.pending().await;
    admin.kill("triage-äbx1").await;
    admin.items("sessions", 5).await;

    for (query, expected) in [
        ("search=AGE-äb", vec!["Triage-ÄB_1", "triage-äbx1"]),
        // What is a wildcard to a database is plain text here.
        ("search=b_1", vec!["Triage-ÄB_1"]),
        ("search=%25", vec!["100%"]),
        ("search=.*", vec![]),
        ("key_name=teammate", vec!["100%"]),
        ("state=looping", vec!["stuck"]),
        ("state=waiting", vec!["patient"]),
        ("state=killed", vec!["triage-äbx1"]),
    ] {
        let found = admin
            .items(&format!("sessions?{query}"), expected.len())
            .await;
        assert_eq!(members(&found, "sessionId"), expected, "{query}");
    }
    admin
        .get("sessions?state=asleep")
        .await
        .fails(400, "one of running, idle");

    let command = [
        "sessions", "list", "--search", "STU", "--state", "looping", "--key", "agent",
    ];
    let table = run(&mut arrestor.cli(&command)).await.success();
    assert_eq!(table.lines().count(), 2, "{table}");
    assert_says(&table, "stuck");

    let problems = admin.items("problems", 2).await;
    assert_has(
        &problems[0],
        json!({ "kind": "looping_session", "subject": "stuck" }),
    );
    assert_has(
        &problems[1],
        json!({ "kind": "waiting_approvals", "workspaceId": "acme" }),
    );
    admin.items("problems?workspace_id=globex", 0).await;
}

#[tokio::test]
async fn a_call_is_found_by_its_outcome_and_says_why_it_ended_so() {
    let settings = json!({ "approval.required-tools": "refund", "pii.action": "block" });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let admin = &arrestor.admin;
    let rule = json!({ "id": "no-deletes", "tools": "delete", "action": "deny", "message": "Open a ticket" });
    arrestor.import(json!({ "policies": [rule] })).await;

    let agent = arrestor.acme("run");
    for tool in ["lookup", "fail", "delete", "delete"] {
        agent.call(tool).await;
    }
    let leaks = agent.tool_request("reverse", json!({ "reversed": "moc.elpmaxe@mas" }));
    assert_eq!(Reply::to(leaks).await.status, 403);
    let held = agent.begin("refund", json!({}));
    let approval_id = admin.pending().await;
    admin.items("calls", 6).await;

    for (query, expected) in [
        ("outcome=error", vec!["fail"]),
        ("outcome=refused,error", vec!["delete", "delete", "fail"]),
        ("outcome=blocked", vec!["reverse"]),
        ("outcome=held", vec!["refund"]),
        ("code=MCP_POLICY_DENIED", vec!["delete", "delete"]),
        ("search=OOKU&key_name=agent&from=2020-01-01", vec!["lookup"]),
        ("to=2020-01-01", vec![]),
        ("plane=llm", vec![]),
    ] {
        let found = admin.items(&format!("calls?{query}"), expected.len()).await;
        assert_eq!(members(&found, "toolName"), expected, "{query}");
    }
    // The released list has no held calls, unless it is asked for them.
    admin.items("mcp/tool-calls", 5).await;
    admin
        .get("calls?from=2030-01-01&to=2020-01-01")
        .await
        .fails(400, "later than");

    let second_denial = &admin.items("calls?outcome=refused", 2).await[0];
    let id = second_denial["id"].as_str().unwrap();
    let repetition = json!({ "sameTool": 1, "sameArguments": 1 });
    let explained = admin.get(&format!("calls/{id}")).await.ok();
    assert_has(
        &explained,
        json!({ "rule": "policy no-deletes", "repetition": repetition }),
    );
    admin
        .get(&format!("calls/{id}?workspace_id=globex"))
        .await
        .fails(404, "no call");
    let shown = run(&mut arrestor.cli(&["calls", "show", id]))
        .await
        .success();
    assert_says(&shown, "Open a ticket");
    let command = ["calls", "list", "--outcome", "blocked", "--json"];
    let blocked = run(&mut arrestor.cli(&command)).await.success();
    assert_says(&blocked, "so the answer was blocked");

    admin.resolve(&approval_id, "approve").await.ok();
    held.await.unwrap().ok();
    let ran = admin.items("calls?outcome=success&search=refund", 1).await;
    let approval = admin.get(&format!("approvals/{approval_id}")).await.ok();
    assert_has(
        &approval,
        json!({ "callId": ran[0]["id"], "outcome": "success" }),
    );
    admin.items("calls", 6).await;
}

#[tokio::test]
async fn refusals_that_are_only_counted_are_rows_that_add_up_to_the_session() {
    let arrestor = Deployment::start().await;
    for _ in 0..40 {
        arrestor.acme("stuck").call("lookup").await;
    }

    let calls_in = |export: &Value| -> u64 {
        let rows = export["timeline"].as_array().unwrap().iter();
        rows.map(|row| row["count"].as_u64().unwrap_or(1)).sum()
    };
    let export = eventually("all 40 calls in the timeline", async || {
        let export = arrestor.admin.get("sessions/stuck/export").await;
        let is_whole = export.body["callCount"] == 40 && calls_in(&export.body) == 40;
        is_whole.then_some(export.body)
    })
    .await;
    assert_has(&export, json!({ "refusedCount": 36, "state": "looping" }));
    let shown = run(&mut arrestor.cli(&["sessions", "show", "stuck"]))
        .await
        .success();
    assert_says(&shown, "more refusals");
}

#[tokio::test]
async fn events_are_found_by_kind_actor_and_date_and_exported_as_found() {
    let arrestor = Deployment::start().await;
    let owner = &arrestor.admin;
    let admin = Admin::new(&arrestor.flightdeck.url, &owner.token("admin").await);
    let settings = json!({ "approval.timeout-seconds": 60 });
    admin
        .put("workspaces/acme/settings?reason=too+slow", settings)
        .await
        .ok();
    arrestor.acme("with-tools").call("lookup").await.ok();
    owner.items("sessions", 1).await;
    owner.kill("with-tools").await;
    admin.kill("typed").await;

    let kills = owner.items("audit/events?kind=kills", 2).await;
    assert_eq!(
        members(&kills, "summary"),
        ["Killed session typed", "Killed session with-tools"]
    );
    owner
        .items(
            "audit/events?type=MCP_SESSION_KILLED&type=AGENT_SESSION_KILLED",
            2,
        )
        .await;
    owner
        .items("audit/events?kind=kills&to=2020-01-01", 0)
        .await;
    owner
        .items("audit/events?actor=admin&from=2020-01-01", 2)
        .await;

    let export = owner
        .get("audit/events/export?actor=token:admin&kind=changes")
        .await
        .text;
    assert_eq!(export.lines().count(), 1, "{export}");
    let command = ["audit", "events", "--actor", "admin", "--kind", "changes"];
    let table = run(&mut arrestor.cli(&command)).await.success();
    for text in [export, table] {
        assert_says(&text, "Set approval.timeout-seconds to 60: too slow");
    }
}
