//! The ledger, and the projections that are derived from it.

use arrestor_wire::{Spend, SpendRequest};
use chrono::{TimeDelta, Utc};
use uuid::Uuid;

use crate::harness::*;

const BREAK_ACME: &str =
    "ALTER TABLE finished_calls ADD CONSTRAINT broken CHECK (workspace_id <> 'acme') NOT VALID";
const MEND: &str = "ALTER TABLE finished_calls DROP CONSTRAINT broken";
const BLOCKS: &str = "SELECT count(*) FROM ledger_blocks";
const QUEUED_BLOCKS: &str = "SELECT count(*) FROM unprojected_blocks";

async fn without_gateways() -> Deployment {
    Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await
}

async fn spend(arrestor: &Deployment, session_id: &str) -> Result<Spend, String> {
    let request = SpendRequest {
        workspace_id: "acme".into(),
        session_id: Some(session_id.into()),
        key_name: Some("agent".into()),
        day: Utc::now().date_naive().to_string(),
    };
    let answer = arrestor.as_gateway().get_spend(request).await;
    let answer = answer.map_err(|status| status.message().to_owned())?;
    Ok(answer.into_inner())
}

#[tokio::test]
async fn a_projection_that_fails_blocks_no_spool_and_budgets_stay_exact() {
    let arrestor = Deployment::with(Setup::settings(json!({ "budget.session-calls": 3 }))).await;
    let agent = arrestor.acme("run");
    agent.call("first").await.ok();
    arrestor.admin.items("calls?outcome=success", 1).await;
    let before = spend(&arrestor, "run").await.unwrap();

    arrestor.postgres.execute(BREAK_ACME).await;
    agent.call("second").await.ok();
    agent.call("third").await.ok();
    let globex = arrestor.gateways[0].agent(GLOBEX_KEY, "other");
    globex.call("lookup").await.ok();
    arrestor.admin.events("MCP_TOOL_RESULT", 4).await;
    let warning = "cannot update the calls and totals of workspace `acme`";
    arrestor.flightdeck.process.await_log(warning).await;
    arrestor
        .admin
        .items("calls?workspace_id=globex&outcome=success", 1)
        .await;

    assert_eq!(spend(&arrestor, "run").await.unwrap().session_calls, 3);
    // A long and young queue is not read. The totals then say how far they reach, and the gateway
    // counts the other two calls itself.
    let heavy_load =
        "UPDATE unprojected_blocks SET records = 5000, queued_at = now() + interval '1 minute'";
    arrestor.postgres.execute(heavy_load).await;
    let during = spend(&arrestor, "run").await.unwrap();
    assert_eq!(during.session_calls, 1);
    let stored = "SELECT stored_bytes FROM shipments";
    let stored = arrestor.postgres.number(stored).await as u64;
    let (boot, reach) = during.shipped.iter().next().unwrap();
    assert!((before.shipped[boot]..stored).contains(reach), "{during:?}");
    agent
        .call("fourth")
        .await
        .refused(402, "mcp_budget_exceeded");
    arrestor.verified_events().await;

    // A kill knows of tool calls that only the ledger has.
    arrestor.acme("unlisted").call("lookup").await.ok();
    arrestor.admin.events("MCP_TOOL_RESULT", 5).await;
    arrestor.admin.kill("unlisted").await;
    arrestor.admin.event("MCP_SESSION_KILLED").await;

    let an_hour_passes = "UPDATE unprojected_blocks SET queued_at = queued_at - interval '1 hour'";
    arrestor.postgres.execute(an_hour_passes).await;
    // Once it is overdue, even a long queue is read.
    assert_eq!(spend(&arrestor, "run").await.unwrap().session_calls, 3);
    assert_has(
        &arrestor.admin.get("problems").await.ok()["items"][0],
        json!({ "kind": "lagging_lists", "workspaceId": "acme" }),
    );

    arrestor.postgres.execute(MEND).await;
    arrestor.admin.items("calls?workspace_id=acme", 5).await;
    assert_eq!(spend(&arrestor, "run").await.unwrap().session_calls, 3);
    arrestor.admin.event("BUDGET_EXCEEDED").await;
}

#[tokio::test]
async fn totals_include_the_queued_calls_of_a_gateway_that_has_gone() {
    let arrestor = without_gateways().await;
    let paid = |session: &str| PastCall {
        dollars: Some(1.0),
        ..PastCall::new(session, Utc::now())
    };
    arrestor.ship(&[paid("run")]).await;
    arrestor.await_count(QUEUED_BLOCKS, 0).await;
    arrestor.postgres.execute(BREAK_ACME).await;

    let mut spent = Spend::default();
    for calls in [2, 3] {
        // No gateway is left that could count these.
        let boot = arrestor.ship(&[paid("run"), paid("other")]).await;
        spent = spend(&arrestor, "run").await.unwrap();
        assert_eq!(
            (spent.session_calls, spent.key_day_calls),
            (calls, 2 * calls - 1)
        );
        assert!(spent.shipped[&boot.to_string()] > 0);
    }

    arrestor.postgres.execute(MEND).await;
    arrestor.await_count(QUEUED_BLOCKS, 0).await;
    assert_eq!(spend(&arrestor, "run").await.unwrap(), spent);
    assert_eq!(spent.month_cost, 5_000_000_000);
}

#[tokio::test]
async fn a_kill_and_an_approval_wait_for_no_projection() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-tools": "refund" }),
    ))
    .await;
    arrestor.acme("known").call("lookup").await.ok();
    arrestor.admin.items("calls?outcome=success", 1).await;
    let _batch = arrestor
        .postgres
        .hold(
            "UPDATE sessions SET cost = cost + 1;
             INSERT INTO sessions (workspace_id, session_id, first_seen, last_seen)
             VALUES ('acme', 'new', now(), now())",
        )
        .await;

    for session in ["known", "new"] {
        let held = arrestor.acme(session).begin("refund", json!({}));
        arrestor.admin.pending().await;
        assert_has(
            &arrestor.admin.kill(session).await,
            json!({ "sessionId": session, "active": false }),
        );
        held.await.unwrap().refused(403, "mcp_session_killed");
    }
}

#[tokio::test]
async fn a_late_result_counts_once_for_its_caller_too() {
    let arrestor = without_gateways().await;
    let mut call = PastCall::new("run", Utc::now());
    call.outcome = Some("unknown");
    let first = call.intent() + &call.result();
    let boot = Uuid::new_v4();
    arrestor.shipper()(boot, 0, &first).await;
    arrestor.admin.items("calls?outcome=unknown", 1).await;

    call.outcome = Some("success");
    arrestor.shipper()(boot, first.len(), &call.result()).await;
    arrestor.admin.items("calls?outcome=success", 1).await;
    arrestor.admin.items("calls", 1).await;
    let spent = spend(&arrestor, "run").await.unwrap();
    assert_eq!((spent.session_calls, spent.key_day_calls), (1, 1));
}

/// Every answer that comes from the projections.
async fn projected(arrestor: &Deployment) -> Vec<Value> {
    let mut answers = Vec::new();
    for route in [
        "calls",
        "sessions",
        "usage?group_by=day,key,model",
        "usage?group_by=session",
        "activity",
        "audit/events?session_id=run&kind=calls&from=2000-01-01",
    ] {
        answers.push(arrestor.admin.get(route).await.ok());
    }
    let spent = spend(arrestor, "run").await.unwrap();
    answers.push(json!([
        spent.session_calls,
        spent.session_cost,
        spent.day_cost,
        spent.key_day_calls
    ]));
    // The last hour moves on by the minute.
    let calls_by_minute = answers[4]["items"].as_array().unwrap().iter();
    answers[4] = json!(
        calls_by_minute
            .map(|it| it["calls"].as_i64().unwrap())
            .sum::<i64>()
    );
    answers
}

#[tokio::test]
async fn projections_that_were_lost_or_spoilt_are_rebuilt_as_they_were() {
    let arrestor = Deployment::with(Setup::settings(json!({ "pii.action": "block" }))).await;
    let refused = arrestor
        .acme("run")
        .begin("send", json!({ "to": "ann@example.com" }));
    assert_eq!(refused.await.unwrap().status, 403);
    let call = PastCall::new("run", ago(TimeDelta::minutes(2)));
    let calls = [
        PastCall {
            dollars: Some(0.25),
            ..call.clone()
        },
        PastCall {
            id: Uuid::new_v4(),
            outcome: None,
            ..call.clone()
        },
        PastCall {
            id: Uuid::new_v4(),
            outcome: Some("error"),
            ..call.clone()
        },
        PastCall {
            id: Uuid::new_v4(),
            workspace_id: "globex",
            ..call
        },
    ];
    arrestor.ship(&calls).await;
    arrestor.admin.kill("only-killed").await;
    arrestor.admin.items("calls", 5).await;
    let whole = projected(&arrestor).await;

    let spoil = "DELETE FROM calls WHERE workspace_id = 'acme'; DELETE FROM call_notes;
        UPDATE sessions SET tool_call_count = 99, cost = 0 WHERE session_id = 'run' AND workspace_id = 'acme';
        DELETE FROM usage; UPDATE usage_days SET calls = 7; UPDATE spend SET cost = 1;
        DELETE FROM key_spend; DELETE FROM activity WHERE workspace_id = 'acme';
        DELETE FROM block_index WHERE sequence IN (SELECT sequence FROM ledger_blocks WHERE workspace_id = 'acme')";
    arrestor.postgres.execute(spoil).await;
    assert_ne!(projected(&arrestor).await, whole);
    // The second time, all is there already.
    for _ in 0..2 {
        let rebuilt = run(&mut arrestor.cli(&["rebuild", "--workspace", "acme"])).await;
        assert_says(&rebuilt.success(), "Rebuilt");
        assert_eq!(projected(&arrestor).await, whole);
    }
    arrestor.admin.events("PROJECTIONS_REBUILT", 2).await;
}

#[tokio::test]
async fn events_are_listed_and_exported_alike_from_rows_and_blocks() {
    let arrestor = without_gateways().await;
    let start = ago(TimeDelta::hours(3));
    let at = |minute: i64| start + TimeDelta::minutes(minute);
    for round in 0..3_i64 {
        let call =
            |number: i64| PastCall::new(&format!("run-{}", number % 2), at(round * 60 + number));
        arrestor.ship(&Vec::from_iter((0..5).map(call))).await;
        arrestor.admin.kill(&format!("run-{round}")).await;
    }

    let exported = arrestor.export("all.jsonl", &["--workspace", "acme"]).await;
    let records = exported
        .iter()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let mut hashes = Vec::from_iter(records.filter_map(|line| line.get("hash").cloned()));
    hashes.reverse();
    let listed = arrestor
        .all_pages("audit/events?workspace_id=acme&limit=4")
        .await;
    assert_eq!(
        Vec::from_iter(listed.iter().map(|it| it["hash"].clone())),
        hashes
    );

    let time = |minute| at(minute).format("%FT%T%.3fZ").to_string();
    let (from, to) = (time(62), time(121));
    for (filter, count) in [
        ("session_id=run-1".to_owned(), 13),
        ("session_id=run-0&type=MCP_TOOL_RESULT".to_owned(), 9),
        ("workspace_id=globex&kind=calls".to_owned(), 0),
        (format!("from={from}&to={to}"), 10),
        (format!("to={from}&type=MCP_TOOL_INTENT"), 8),
    ] {
        let found = arrestor
            .all_pages(&format!("audit/events?limit=3&{filter}"))
            .await;
        assert_eq!(found.len(), count, "{filter}");
    }

    // The range begins and ends within blocks, and has a kill between them.
    let range = arrestor
        .export("range.jsonl", &["--from", &from, "--to", &to])
        .await;
    let verified = run(&mut arrestor.cli(&["audit", "verify", "range.jsonl"])).await;
    assert_says(&verified.success(), "Records: 11,");
    assert_says(&range[0], &from[..19]);
}

#[tokio::test]
async fn a_damaged_block_shows_in_the_export_and_holds_up_nothing() {
    let arrestor = without_gateways().await;
    for session in ["first", "second", "third"] {
        arrestor.ship(&[PastCall::new(session, Utc::now())]).await;
    }
    arrestor.await_count(QUEUED_BLOCKS, 0).await;
    let damage = "UPDATE ledger_blocks SET events = substr(events, 1, 20)
        WHERE sequence = (SELECT sequence FROM ledger_blocks ORDER BY 1 OFFSET 1 LIMIT 1)";
    arrestor.postgres.execute(damage).await;
    arrestor.admin.events("MCP_TOOL_RESULT", 2).await;
    arrestor.export("damaged.jsonl", &[]).await;
    run(&mut arrestor.cli(&["audit", "verify", "damaged.jsonl"]))
        .await
        .fails(1, "records were removed");

    // What is left of the chain would give lower totals than the true ones.
    let rebuild = arrestor.admin.act("workspaces/acme/rebuild").await;
    rebuild.fails(409, "acme/main is damaged after record 5");
    assert_eq!(spend(&arrestor, "second").await.unwrap().session_calls, 1);
}

/// `tests/upgrade` has the release itself do this, and waits for the switch.
#[tokio::test]
async fn the_format_follows_a_replica_of_the_first_release_and_the_chain_stays_whole() {
    let mut arrestor = without_gateways().await;
    let first_format = "arrestor_storage_first_format";
    let ship =
        async |arrestor: &Deployment| arrestor.ship(&[PastCall::new("run", Utc::now())]).await;
    ship(&arrestor).await;
    arrestor.await_count(QUEUED_BLOCKS, 0).await;
    assert_eq!(arrestor.postgres.number(BLOCKS).await, 1);
    let in_blocks = arrestor
        .export("blocks.jsonl", &["--workspace", "acme"])
        .await;

    // This is how such a replica shows itself.
    let look_for_checkpoints = "UPDATE webhooks SET checkpoint_due_at = now() WHERE false";
    arrestor.postgres.execute(look_for_checkpoints).await;
    arrestor.await_count(BLOCKS, 0).await;
    let in_rows = arrestor
        .export("rows.jsonl", &["--workspace", "acme"])
        .await;
    assert_eq!(
        in_rows[..in_rows.len() - 1],
        in_blocks[..in_blocks.len() - 1]
    );

    // It takes whatever is stored to be in the totals.
    ship(&arrestor).await;
    assert_eq!(
        arrestor
            .postgres
            .number("SELECT sent_count FROM sessions")
            .await,
        2
    );
    assert_eq!(arrestor.postgres.number(BLOCKS).await, 0);
    arrestor
        .admin
        .act("workspaces/acme/rebuild")
        .await
        .fails(409, "first release");

    let it_has_gone = "UPDATE storage_state SET first_release_seen_at = NULL";
    arrestor.postgres.execute(it_has_gone).await;
    ship(&arrestor).await;
    assert_eq!(arrestor.postgres.number(BLOCKS).await, 1);
    arrestor.admin.items("calls", 3).await;
    arrestor.admin.events("MCP_TOOL_RESULT", 3).await;
    arrestor.verified_events().await;

    arrestor
        .flightdeck
        .process
        .command
        .arg("--keep-first-format");
    arrestor.flightdeck.restart().await;
    arrestor.await_count(BLOCKS, 0).await;
    let url = &arrestor.flightdeck.url;
    until("the gauge", async || metric(url, first_format).await == 1).await;
    arrestor.verified_events().await;
}

#[tokio::test]
async fn what_the_first_release_has_written_is_taken_in_and_no_answer_changes() {
    let arrestor = without_gateways().await;
    let as_released = "UPDATE storage_state SET first_release_seen_at = now(),
            usage_unsummed_from = '-infinity';
        INSERT INTO calls (id, boot, started_at, workspace_id, session_id, key_name, plane, server_id,
            tool_name, arguments_digest, outcome)
        SELECT gen_random_uuid(), gen_random_uuid(), now() - n * interval '1 hour', 'acme', 'run', 'agent',
            'llm', 'openai', 'gpt', sha256(''), 'success' FROM generate_series(1, 50) n;
        INSERT INTO sessions (workspace_id, session_id, first_seen, last_seen)
        SELECT 'acme', 'old-' || n, '2026-01-01', '2026-01-01' FROM generate_series(1, 2500) n;
        DELETE FROM session_index; UPDATE storage_state SET sessions_unindexed_after = '';
        INSERT INTO usage SELECT 'acme', current_date - n, 'run', 'agent', 'openai', 'gpt', 1, 0, 0, 1, 1, 0, 0, 5
        FROM generate_series(1, 3) n;
        INSERT INTO spend SELECT workspace_id, day, cost FROM usage";
    arrestor.postgres.execute(as_released).await;
    let before = projected(&arrestor).await;
    assert_eq!(before[2]["items"].as_array().unwrap().len(), 3);

    let it_has_gone = "UPDATE storage_state SET first_release_seen_at = NULL";
    arrestor.postgres.execute(it_has_gone).await;
    let left_to_do = "SELECT (SELECT count(*) FROM ONLY calls)
        + (SELECT count(*) FROM session_index WHERE last_seen IS NULL)
        + num_nonnulls(usage_unsummed_from, sessions_unindexed_after) FROM storage_state";
    arrestor.await_count(left_to_do, 0).await;
    assert_eq!(
        arrestor
            .postgres
            .number("SELECT count(*) FROM session_index")
            .await,
        2500
    );
    assert_eq!(projected(&arrestor).await, before);
}

#[tokio::test]
async fn a_replay_leaves_out_old_calls_that_were_shipped_late() {
    let arrestor = without_gateways().await;
    let mut lines = String::new();
    for call in [
        PastCall::new("recent", Utc::now()),
        PastCall::new("old", ago(TimeDelta::days(30))),
    ] {
        let digest = format!(r#""argumentsDigest":"{}","callId""#, "0".repeat(64));
        lines += &call.intent().replace(r#""callId""#, &digest);
    }
    arrestor.shipper()(Uuid::new_v4(), 0, &lines).await;
    let since = ago(TimeDelta::days(1)).date_naive();
    let request = json!({ "settings": {} });
    let route = format!("replay?workspace_id=acme&since={since}");
    assert_has(
        &arrestor.admin.post(&route, request).await.ok(),
        json!({ "sessions": 1 }),
    );
}
