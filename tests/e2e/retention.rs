//! Retention: what goes, what must stay, and that what is left still verifies.

use std::fs;

use chrono::{TimeDelta, Utc};
use reqwest::Method;

use crate::harness::*;

fn old_call(session_id: &str) -> PastCall {
    PastCall::new(session_id, ago(TimeDelta::hours(2)))
}

async fn session_ids(arrestor: &Deployment, count: usize) -> Vec<String> {
    let sessions = arrestor
        .admin
        .items("sessions?workspace_id=acme", count)
        .await;
    let mut ids = Vec::from_iter(
        sessions
            .iter()
            .map(|it| it["sessionId"].as_str().unwrap().to_owned()),
    );
    ids.sort();
    ids
}

/// Waits for a later round, by which an earlier one has left all that it is going to leave.
async fn await_sweep(arrestor: &Deployment, session_id: &str) {
    arrestor.ship(&[old_call(session_id)]).await;
    arrestor
        .await_count("SELECT count(*) FROM unprojected_blocks", 0)
        .await;
    let listed = format!("SELECT count(*) FROM session_index WHERE session_id = '{session_id}'");
    arrestor.await_count(&listed, 0).await;
}

#[tokio::test]
async fn old_calls_go_but_no_total_stop_or_open_approval_does() {
    let settings = json!({ "budget.session-calls": 2, "approval.required-tools": "refund" });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let calls = [
        old_call("spent"),
        PastCall {
            dollars: Some(1.5),
            ..old_call("spent")
        },
        old_call("killed"),
        old_call("waiting"),
        PastCall {
            outcome: None,
            ..old_call("running")
        },
        PastCall {
            workspace_id: "globex",
            ..old_call("elsewhere")
        },
    ];
    arrestor.ship(&calls).await;
    arrestor.admin.items("calls", 6).await;
    arrestor.admin.kill("killed").await;
    let held = arrestor
        .acme("waiting")
        .begin("refund", json!({ "amount": 40 }));
    let approval_id = arrestor.admin.pending().await;
    let usage = arrestor
        .admin
        .get("usage?group_by=day,key,model")
        .await
        .ok();
    let totals =
        "SELECT (SELECT sum(cost) FROM spend)::bigint + (SELECT sum(calls) FROM key_spend)::bigint";
    let totals_before = arrestor.postgres.number(totals).await;

    arrestor
        .configure(json!({ "retention.calls": "1s", "retention.content": "1s" }))
        .await;
    await_sweep(&arrestor, "marker").await;
    assert_eq!(
        session_ids(&arrestor, 3).await,
        ["killed", "running", "waiting"]
    );
    arrestor
        .admin
        .await_empty("calls?workspace_id=acme&outcome=success")
        .await;
    arrestor.admin.items("calls?outcome=running", 1).await;
    arrestor.admin.items("calls?workspace_id=globex", 1).await;
    arrestor.admin.items("usage?session_id=spent", 0).await;
    assert_eq!(
        arrestor
            .admin
            .get("usage?group_by=day,key,model")
            .await
            .ok(),
        usage
    );
    assert_has(
        &arrestor.admin.get("usage?group_by=session").await.ok()["items"],
        json!([{ "sessionId": null, "costUsd": 1.5 }]),
    );
    // The marker's call has been added.
    assert_eq!(arrestor.postgres.number(totals).await, totals_before + 1);
    arrestor.admin.events("MCP_TOOL_INTENT", 6).await;

    arrestor
        .acme("spent")
        .call("lookup")
        .await
        .refused(402, "mcp_budget_exceeded");
    arrestor
        .acme("killed")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
    let approval = arrestor.admin.resolve(&approval_id, "approve").await.ok();
    assert_eq!(approval["arguments"], json!({ "amount": 40 }));
    held.await.unwrap().ok();
    arrestor.admin.await_empty("approvals").await;

    // Once no budget needs the totals, they go too.
    arrestor
        .configure(json!({ "budget.session-calls": null }))
        .await;
    let marker = "SELECT count(*) FROM sessions WHERE session_id = 'marker'";
    arrestor.await_count(marker, 0).await;
}

#[tokio::test]
async fn without_a_session_budget_nothing_is_left_of_old_sessions() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::settings(json!({ "retention.calls": "10s" }))
    })
    .await;
    // More than one step's worth.
    let mut calls = Vec::from_iter((0..2100).map(|number| old_call(&format!("run-{number}"))));
    calls.push(PastCall::new("recent", Utc::now() + TimeDelta::hours(1)));
    arrestor.ship(&calls).await;
    arrestor
        .await_count("SELECT count(*) FROM unprojected_blocks", 0)
        .await;
    for table in ["calls", "sessions", "session_index"] {
        arrestor
            .await_count(&format!("SELECT count(*) FROM {table}"), 1)
            .await;
    }
    assert_eq!(session_ids(&arrestor, 1).await, ["recent"]);
}

async fn verify(arrestor: &Deployment, flags: &[&str]) -> Outcome {
    arrestor
        .export("export.jsonl", &["--workspace", "acme"])
        .await;
    run(arrestor
        .cli(&["audit", "verify", "export.jsonl"])
        .args(flags))
    .await
}

async fn hold_checkpoint(arrestor: &Deployment, name: &str) {
    let checkpoints = arrestor.admin.get("audit/checkpoint").await.text;
    fs::write(arrestor.path(name), checkpoints).unwrap();
}

/// Has all records so far expire, and waits until they are gone.
async fn cut_everything(arrestor: &Deployment) {
    arrestor.configure(json!({ "retention.audit": "1s" })).await;
    let uncut = "SELECT (SELECT count(*) FROM ledger_blocks WHERE workspace_id = 'acme')
        + (SELECT count(*) FROM audit_records WHERE workspace_id = 'acme' AND type NOT LIKE '%AUDIT_CUT')";
    arrestor.await_count(uncut, 0).await;
    arrestor.configure(json!({ "retention.audit": null })).await;
}

#[tokio::test]
async fn a_cut_chain_verifies_and_a_cut_that_was_not_announced_shows() {
    let mut arrestor = Deployment::start().await;
    arrestor
        .ship(&[PastCall {
            dollars: Some(2.0),
            ..old_call("run")
        }])
        .await;
    let hop = old_call("run")
        .intent()
        .replace("MCP_TOOL", "A2A_HOP")
        .replace("mcp", "a2a");
    hold_checkpoint(&arrestor, "early.json").await;
    arrestor.shipper()(uuid::Uuid::new_v4(), 0, &hop).await;
    arrestor.admin.kill("stopped").await;
    let globex = arrestor
        .export("globex.jsonl", &["--workspace", "globex"])
        .await;

    cut_everything(&arrestor).await;
    arrestor.acme("run").call("lookup").await.ok();
    arrestor.admin.event("MCP_TOOL_RESULT").await;
    hold_checkpoint(&arrestor, "late.json").await;
    let verified = verify(
        &arrestor,
        &["--checkpoint", "early.json", "--checkpoint", "late.json"],
    )
    .await
    .success();
    for words in [
        "chains: 2, held checkpoints: 2",
        "removed acme/main up to",
        "cannot be checked: 1",
    ] {
        assert_says(&verified, words);
    }
    verify(&arrestor, &["--checkpoint", "early.json"])
        .await
        .fails(2, "retention has removed");
    // An archive job that comes too late fails, and one for a later period does not.
    let late = [
        "audit",
        "export",
        "--workspace",
        "acme",
        "--from",
        "2020-01-01",
    ];
    run(&mut arrestor.cli(&late))
        .await
        .fails(3, "Retention has removed records from before");
    let now = Utc::now().to_rfc3339();
    arrestor.export("now.jsonl", &["--from", &now]).await;

    let mut in_python = python("python", "verify_export.py");
    in_python
        .arg(arrestor.path("export.jsonl"))
        .arg(&arrestor.secrets["ARRESTOR_VERIFY_KEY"]);
    run(&mut in_python).await.success();
    assert_eq!(
        arrestor.admin.event("A2A_AUDIT_CUT").await["actor"],
        "retention"
    );
    let globex_now = arrestor
        .export("globex.jsonl", &["--workspace", "globex"])
        .await;
    assert_eq!(globex_now[..globex.len() - 1], globex[..globex.len() - 1]);

    // Neither the cut nor a rebuild from what is left lowers a total, or lifts a kill.
    arrestor.admin.act("workspaces/acme/rebuild").await.ok();
    assert_has(
        &arrestor.admin.get("sessions/run").await.ok(),
        json!({ "callCount": 3, "costUsd": 2.0 }),
    );
    assert_has(
        &arrestor.admin.items("usage", 1).await[0],
        json!({ "costUsd": 2.0 }),
    );
    arrestor.admin.items("calls", 3).await;
    arrestor
        .acme("stopped")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");

    // The cut outlasts the master key that sealed it.
    let old_key = arrestor.secrets["ARRESTOR_MASTER_KEY"].clone();
    let new_key = keygen().await["ARRESTOR_MASTER_KEY"].clone();
    for keys in [format!("{new_key},{old_key}"), new_key] {
        arrestor
            .flightdeck
            .process
            .command
            .env("ARRESTOR_MASTER_KEY", keys);
        arrestor.flightdeck.restart().await;
    }
    verify(&arrestor, &[]).await.success();

    let cut_further = "DELETE FROM audit_records WHERE workspace_id = 'acme' AND chain = 'main'
        AND position = (SELECT min(position) FROM audit_records WHERE type = 'AUDIT_CUT')";
    arrestor.postgres.execute(cut_further).await;
    verify(&arrestor, &[]).await.fails(1, "acme/main");
}

#[tokio::test]
async fn a_shorter_retention_says_what_it_will_delete() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::settings(json!({ "retention.calls": "30d" }))
    })
    .await;
    let settings = json!({ "retention.calls": "90d", "retention.audit": "1y" });
    let fleet = json!({ "workspaces": [{ "id": "acme", "settings": settings }] });
    let report = arrestor
        .admin
        .post("config/import?dry_run=true", fleet)
        .await;
    assert_eq!(
        report.ok()["notes"],
        json!(["workspace `acme`: audit records older than 1y will be deleted for good"])
    );
}

#[tokio::test]
async fn a_deleted_workspace_keeps_its_retention() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::settings(json!({ "retention.calls": "1s" }))
    })
    .await;
    arrestor.admin.delete("workspaces/acme").await.ok();
    await_sweep(&arrestor, "run").await;
    arrestor.admin.await_empty("calls").await;
}

#[tokio::test]
async fn records_that_were_backdated_in_the_database_are_not_cut() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    arrestor.admin.kill("embarrassing").await;
    let backdate = r#"UPDATE audit_records SET occurred_at = '2001-01-01' WHERE workspace_id = 'acme';
        UPDATE workspaces SET settings = '{"retention.audit": "30d", "retention.content": "1s"}'"#;
    arrestor.postgres.execute(backdate).await;
    arrestor
        .flightdeck
        .process
        .await_log("of acme/main was altered")
        .await;
    arrestor.admin.event("AGENT_SESSION_KILLED").await;
}

#[tokio::test]
async fn nothing_is_deleted_from_under_an_export_or_a_delivery() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    // It is more than the connection can buffer, so the export waits for its reader.
    let long_call = || PastCall {
        tool: "x".repeat(1000),
        ..old_call("run")
    };
    arrestor
        .ship(&Vec::from_iter((0..8000).map(|_| long_call())))
        .await;
    let export = arrestor
        .admin
        .request(Method::GET, "audit/export?workspace_id=acme");
    let export = export.send().await.unwrap();

    let nowhere = format!("http://127.0.0.1:{}/", free_port());
    let webhook = json!({ "url": nowhere, "format": "json", "secret": Receiver::SECRET, "events": ["AGENT_SESSION_KILLED"] });
    arrestor
        .admin
        .put("workspaces/acme/webhooks/down", webhook)
        .await
        .ok();
    arrestor.admin.kill("undelivered").await;
    arrestor.configure(json!({ "retention.audit": "1s" })).await;
    let cut_before_kill = "SELECT count(*) FROM audit_records cut, audit_records kill
        WHERE cut.type = 'AUDIT_CUT' AND kill.type = 'AGENT_SESSION_KILLED'
            AND (convert_from(cut.event, 'UTF8')::jsonb #>> '{data,position}')::bigint = kill.position - 1";
    arrestor.await_count(cut_before_kill, 1).await;

    fs::write(arrestor.path("slow.jsonl"), export.bytes().await.unwrap()).unwrap();
    let verified = run(&mut arrestor.cli(&["audit", "verify", "slow.jsonl"])).await;
    assert_says(&verified.success(), "Records: 1600");
    arrestor
        .await_count("SELECT count(*) FROM ledger_blocks", 0)
        .await;
    arrestor.admin.event("AGENT_SESSION_KILLED").await;
}

#[tokio::test]
async fn bookkeeping_is_bounded_and_a_gateway_with_a_forgotten_stamp_catches_up() {
    let mut arrestor = Deployment::start().await;
    let for_ever = json!({ "ttlSeconds": 0 });
    let kill = "sessions/for-ever/kill?workspace_id=acme&wait=true";
    arrestor.admin.post(kill, for_ever).await.ok();
    arrestor.admin.kill("lapsed").await;
    arrestor.gateways[0].process.kill();

    let years_pass = "UPDATE kills SET ends_at = '2020-01-01' WHERE session_id = 'lapsed';
        UPDATE revocations SET lapses_at = '2020-01-01' WHERE lapses_at IS NOT NULL;
        UPDATE deployment SET list_version = list_version + 200000;
        INSERT INTO list_stamps (version) SELECT list_version FROM deployment;
        UPDATE gateways SET seen_at = '2020-01-01';
        INSERT INTO shipments VALUES (gen_random_uuid(), 1, '2020-01-01');
        INSERT INTO key_spend VALUES ('acme', 'agent', '2020-01-01', 1, 1), ('acme', 'agent', current_date, 1, 1);
        INSERT INTO exceeded_budgets VALUES ('acme', 'old', '2020-01-01'), ('acme', 'new', now());
        INSERT INTO call_notes VALUES ('01700000-0000-7000-8000-000000000000', '{}')";
    arrestor.postgres.execute(years_pass).await;
    arrestor.flightdeck.restart().await;
    for (rows, count) in [
        ("call_notes", 0),
        ("exceeded_budgets", 1),
        ("gateway_reports", 0),
        ("gateways", 0),
        ("key_spend", 1),
        ("kills", 1),
        ("list_stamps", 1),
        ("revocations", 1),
        ("shipments WHERE shipped_at < current_date - 1", 0),
    ] {
        arrestor
            .await_count(&format!("SELECT count(*) FROM {rows}"), count)
            .await;
    }

    arrestor.gateways[0].restart().await;
    assert_eq!(arrestor.admin.kill("new").await["confirmed"], json!(["g1"]));
    for session in ["for-ever", "new"] {
        arrestor
            .acme(session)
            .call("lookup")
            .await
            .refused(403, "mcp_session_killed");
    }
}
