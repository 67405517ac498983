//! Flightdeck with a Postgres that fails over, is busy, or is migrated by a later release.

use futures_util::future::join_all;
use tokio::task::JoinSet;

use crate::harness::*;

const KILL: &str = "sessions/doomed/kill?workspace_id=acme&wait=true";

fn releasing_in_an_outage() -> Setup {
    Setup::settings(
        json!({ "approval.required-tools": "refund", "approval.default-action": "approve" }),
    )
}

async fn assert_shows_as_read_only(arrestor: &Deployment) {
    let flightdeck = &arrestor.flightdeck;
    flightdeck
        .process
        .await_log("the server is read-only")
        .await;
    until("the metric to follow the log", async || {
        metric(&flightdeck.url, "arrestor_database_up").await == 0
    })
    .await;
    Reply::to(client().get(format!("{}/readyz", flightdeck.url)))
        .await
        .fails(503, "read-only");
    assert!(flightdeck.answers("/readyz?tolerant", 200).await);
    arrestor.admin.act(KILL).await.fails(503, "read-only");
}

async fn assert_kills_recover(arrestor: &Deployment) {
    until("health", async || {
        metric(&arrestor.flightdeck.url, "arrestor_database_up").await == 1
    })
    .await;
    // More at once than there are connections, so that none of the old ones goes unused.
    for killed in join_all((0..20).map(|_| arrestor.admin.act(KILL))).await {
        killed.ok();
    }
    let is_refused = async || arrestor.acme("doomed").call("lookup").await.status == 403;
    until("the kill", is_refused).await;
}

#[tokio::test]
async fn an_address_that_leads_to_a_standby_for_a_while_shows_in_health_and_leaves_no_trace() {
    let mut arrestor = Deployment::with(releasing_in_an_outage()).await;
    let standby = arrestor.postgres.standby().await;
    let cable = Cable::to(&arrestor.postgres.address).await;
    arrestor.reach_postgres_through(&cable.address).await;

    cable.point_to(&standby.address);
    cable.close_connections();
    assert_shows_as_read_only(&arrestor).await;
    // Postgres answers, so this is no outage.
    arrestor
        .acme("run")
        .call("refund")
        .await
        .refused(403, "mcp_approval_unavailable");

    cable.point_to(&arrestor.postgres.address);
    assert_kills_recover(&arrestor).await;
}

#[tokio::test]
async fn a_server_that_turns_read_only_under_open_connections_shows_in_health() {
    let arrestor = Deployment::start().await;
    arrestor
        .postgres
        .execute("ALTER SYSTEM SET default_transaction_read_only = on")
        .await;
    arrestor.postgres.execute("SELECT pg_reload_conf()").await;
    assert_shows_as_read_only(&arrestor).await;
    arrestor
        .postgres
        .execute("ALTER SYSTEM RESET default_transaction_read_only")
        .await;
    arrestor.postgres.execute("SELECT pg_reload_conf()").await;
    assert_kills_recover(&arrestor).await;
}

#[tokio::test]
async fn connections_to_a_server_that_has_vanished_are_given_up() {
    let mut arrestor = Deployment::start().await;
    let cable = Cable::to(&arrestor.postgres.address).await;
    arrestor.reach_postgres_through(&cable.address).await;
    join_all((0..20).map(|_| arrestor.admin.act(KILL))).await;

    cable.strand_connections();
    until("a kill", async || {
        arrestor.admin.act(KILL).await.status == 200
    })
    .await;
    assert_kills_recover(&arrestor).await;
}

#[tokio::test]
async fn slow_reads_starve_no_kill_approval_or_budget_and_have_a_time_limit() {
    let arrestor = Deployment::with(releasing_in_an_outage()).await;
    arrestor
        .configure(json!({ "budget.session-calls": 1 }))
        .await;
    arrestor.postgres.execute(
        "INSERT INTO sessions (workspace_id, session_id, sent_count, first_seen, last_seen) VALUES ('acme', 'spent', 1, now(), now())",
    ).await;
    let _lock = arrestor.postgres.hold("LOCK TABLE usage").await;
    let mut reads = JoinSet::new();
    for _ in 0..30 {
        let admin = arrestor.admin.clone();
        reads.spawn(async move { admin.get("usage").await });
    }
    arrestor.postgres.await_blocked("FROM usage", 3).await;

    let held = arrestor.acme("run").begin("refund", json!({}));
    let approval = arrestor.admin.pending().await;
    assert_eq!(arrestor.upstream.count(), 0);
    assert_says(&arrestor.console_page("approvals").await, &approval);
    arrestor.admin.resolve(&approval, "approve").await.ok();
    held.await.unwrap().ok();
    assert_eq!(
        arrestor.admin.kill("doomed").await["confirmed"],
        json!(["g1"])
    );
    arrestor
        .acme("spent")
        .call("lookup")
        .await
        .refused(402, "mcp_budget_exceeded");

    let ended = reads.join_all().await;
    assert!(ended.iter().all(|read| read.status == 503));
    assert!(ended.iter().any(|read| read.text.contains("took too long")));
}

#[tokio::test]
async fn kills_that_wait_for_one_workspaces_lock_delay_no_others() {
    let arrestor = Deployment::with(releasing_in_an_outage()).await;
    let lock = arrestor
        .postgres
        .hold("SELECT FROM audit_chains WHERE workspace_id = 'globex' FOR UPDATE")
        .await;
    let mut waiting = JoinSet::new();
    for number in 0..20 {
        let admin = arrestor.admin.clone();
        waiting.spawn(async move {
            admin
                .act(&format!("sessions/run-{number}/kill?workspace_id=globex"))
                .await
        });
    }
    arrestor.postgres.await_blocked("audit_chains", 1).await;

    let held = arrestor.acme("run").begin("refund", json!({}));
    arrestor
        .admin
        .resolve(&arrestor.admin.pending().await, "approve")
        .await
        .ok();
    held.await.unwrap().ok();
    assert_eq!(
        arrestor.admin.kill("doomed").await["confirmed"],
        json!(["g1"])
    );
    drop(lock);
    assert!(
        waiting
            .join_all()
            .await
            .iter()
            .all(|killed| killed.status == 200)
    );
}

#[tokio::test]
async fn a_database_that_is_only_busy_releases_no_call() {
    let arrestor = Deployment::with(releasing_in_an_outage()).await;
    let _lock = arrestor.postgres.hold("LOCK TABLE approvals").await;
    // Enough to take every connection.
    let calls = (0..20).map(|number| {
        arrestor
            .acme(&format!("run-{number}"))
            .begin("refund", json!({}))
    });
    for refusal in join_all(calls).await {
        refusal.unwrap().refused(403, "mcp_approval_unavailable");
    }
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn a_budget_whose_total_cannot_be_read_lets_calls_through_only_in_an_outage() {
    let mut arrestor =
        Deployment::with(Setup::settings(json!({ "budget.session-calls": 1 }))).await;
    arrestor.acme("spent").call("lookup").await.ok();
    arrestor.admin.event("MCP_TOOL_RESULT").await;
    arrestor.gateways[0].restart().await;

    let lock = arrestor.postgres.hold("LOCK TABLE spend").await;
    arrestor
        .acme("spent")
        .call("lookup")
        .await
        .refused(503, "gateway_not_ready");
    drop(lock);
    arrestor
        .acme("spent")
        .call("lookup")
        .await
        .refused(402, "mcp_budget_exceeded");

    arrestor.postgres.crash();
    arrestor
        .flightdeck
        .await_status("/readyz?tolerant", 503)
        .await;
    arrestor.acme("new").call("lookup").await.ok();
}

#[tokio::test]
async fn reads_of_single_sessions_that_hang_starve_no_revocation_or_poll() {
    let arrestor = Deployment::start().await;
    let _lock = arrestor.postgres.hold("LOCK TABLE sessions").await;
    let mut reads = JoinSet::new();
    for _ in 0..30 {
        let admin = arrestor.admin.clone();
        reads.spawn(async move { admin.get("sessions/run?workspace_id=acme").await });
    }
    arrestor.postgres.await_blocked("session_id", 2).await;

    let revoked = arrestor
        .admin
        .delete("workspaces/acme/keys/agent?wait=true")
        .await
        .ok();
    assert_eq!(revoked["confirmed"], json!(["g1"]));
    arrestor
        .acme("run")
        .call("lookup")
        .await
        .refused(401, "invalid_api_key");
}

#[tokio::test]
async fn a_call_that_was_refused_for_the_cap_leaves_no_note_of_an_approval() {
    let mut arrestor = Deployment::with(releasing_in_an_outage()).await;
    arrestor
        .configure(json!({ "approval.max-open-per-key": 1, "approval.max-hold-seconds": 0 }))
        .await;
    assert_says(
        &arrestor.acme("held").call("refund").await.text,
        "approval_pending",
    );
    arrestor
        .acme("surplus")
        .call("refund")
        .await
        .refused(429, "mcp_too_many_approvals");

    arrestor.flightdeck.process.kill();
    arrestor
        .acme("held")
        .call("refund")
        .await
        .refused(403, "mcp_approval_unavailable");
    // One more header does not make the held call a new one.
    let message = json!({ "name": "refund" });
    let varied = arrestor.gateways[0]
        .rpc("/mcp/crm")
        .with("x-session-id", "held")
        .with("mcp-param-region", "eu");
    assert_says(
        &Reply::to(varied.request("tools/call", message)).await.text,
        "mcp_approval_unavailable",
    );
    arrestor.acme("surplus").call("refund").await.ok();
}

#[tokio::test]
async fn a_gateway_of_the_first_release_is_given_no_error_for_a_busy_database() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let _lock = arrestor.postgres.hold("LOCK TABLE approvals").await;
    let request = arrestor_wire::JoinRequest {
        call_id: uuid::Uuid::new_v4().to_string(),
        ..Default::default()
    };
    let answer = tokio::time::timeout(PATIENCE, arrestor.as_gateway().join_approval(request)).await;
    assert_eq!(answer.unwrap().unwrap().into_inner().hold, None);
}

#[tokio::test]
async fn a_database_that_takes_no_more_connections_releases_no_call() {
    let arrestor = Deployment::with(releasing_in_an_outage()).await;
    let mut connection = arrestor.postgres.connect().await;
    let shut_out = "UPDATE pg_database SET datallowconn = false WHERE datname = 'postgres'; COMMIT;
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'arrestor'";
    sqlx::raw_sql(shut_out)
        .execute(&mut connection)
        .await
        .unwrap();
    arrestor.flightdeck.await_status("/readyz", 503).await;
    arrestor
        .acme("run")
        .call("refund")
        .await
        .refused(403, "mcp_approval_unavailable");
}

/// Uses the statements that people and gateways wait for.
async fn work(arrestor: &Deployment, round: &str) {
    let admin = &arrestor.admin;
    let held = arrestor.acme(round).begin("refund", json!({}));
    admin.resolve(&admin.pending().await, "approve").await.ok();
    held.await.unwrap().ok();
    admin
        .items(&format!("mcp/tool-calls?session_id={round}"), 1)
        .await;
    assert_eq!(admin.kill(round).await["confirmed"], json!(["g1"]));
    let key = json!({ "name": round, "secret": format!("{ACME_KEY}-{round}") });
    arrestor.import(json!({ "keys": [key] })).await;
    let token = admin
        .post("tokens", json!({ "name": round, "role": "owner" }))
        .await
        .ok();
    admin
        .delete(&format!("tokens/{}", token["id"].as_str().unwrap()))
        .await
        .ok();
    admin.get("audit/checkpoint").await.ok();
}

#[tokio::test]
async fn a_running_replica_survives_a_new_column_in_every_table() {
    let mut arrestor = Deployment::with(releasing_in_an_outage()).await;
    // With one connection, every statement meets the plan that was prepared before.
    arrestor
        .flightdeck
        .process
        .command
        .env("ARRESTOR_DATABASE_CONNECTIONS", "1");
    arrestor.flightdeck.restart().await;
    work(&arrestor, "before").await;
    let later_migration = "DO $$ DECLARE name text; BEGIN
        FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'public' LOOP
            EXECUTE format('ALTER TABLE %I ADD COLUMN IF NOT EXISTS from_the_future text', name);
            COMMIT;
        END LOOP; END $$";
    arrestor.postgres.execute(later_migration).await;
    work(&arrestor, "after").await;
}

#[tokio::test]
async fn a_migration_that_waits_for_a_lock_holds_up_no_kill() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let as_released = "DELETE FROM _sqlx_migrations WHERE version = 4;
        DROP TABLE gateway_reports, approval_extras, approval_voidings; DROP FUNCTION advance_configuration CASCADE";
    arrestor.postgres.execute(as_released).await;
    let long_transaction = arrestor
        .postgres
        .hold("LOCK TABLE revocations IN ROW EXCLUSIVE MODE")
        .await;

    let (replica, _) = spawn_flightdeck(&arrestor.postgres, &arrestor.secrets, None);
    replica.process.await_log("needs a lock").await;
    let unconfirmed_kill = "sessions/doomed/kill?workspace_id=acme&wait=false";
    arrestor.admin.act(unconfirmed_kill).await.ok();
    drop(long_transaction);
    replica.await_status("/readyz", 200).await;
}

#[tokio::test]
async fn a_migration_is_committed_before_the_next_one_begins() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let as_released = "DELETE FROM _sqlx_migrations WHERE version IN (4, 6);
        DROP TABLE gateway_reports, approval_extras, approval_voidings; DROP FUNCTION advance_configuration CASCADE;
        DROP TABLE issuers, key_budgets, token_callers, pauses, key_spend, exceeded_budgets";
    arrestor.postgres.execute(as_released).await;
    let slow_reading = arrestor.postgres.hold("LOCK TABLE usage").await;

    // The earlier one locks `revocations`, which kills need, and the later one reads `usage`.
    let (replica, _) = spawn_flightdeck(&arrestor.postgres, &arrestor.secrets, None);
    replica.process.await_log("migration 6 needs a lock").await;
    arrestor.postgres.execute("TABLE gateway_reports").await;
    drop(slow_reading);
    replica.await_status("/readyz", 200).await;
}
