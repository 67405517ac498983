//! Flightdeck behind a real PgBouncer.

use futures_util::future::join_all;

use crate::harness::*;

const AGENTS: usize = 30;

/// A call, a kill and the lists that show them. Many of these at once make the pooler swap its servers.
async fn kill_and_look(arrestor: &Deployment, number: usize) {
    let session = format!("run-{number}");
    arrestor.acme(&session).call("lookup").await.ok();
    assert_eq!(arrestor.admin.kill(&session).await["sessionId"], session);
    let calls = arrestor
        .admin
        .items(&format!("mcp/tool-calls?session_id={session}"), 1)
        .await;
    assert_eq!(calls[0]["sessionId"], session);
    for route in [
        "usage",
        "activity",
        "workspaces/acme",
        "fleet",
        "config/export",
    ] {
        arrestor.admin.get(route).await.ok();
    }
}

async fn works_whole(pooler_settings: &str) {
    let settings = json!({ "approval.required-tools": "refund*", "approval.default-action": "approve", "budget.session-calls": 9 });
    let mut arrestor = Deployment::with(Setup::settings(settings)).await;
    let pooler = Pooler::start(&arrestor.postgres, pooler_settings).await;
    arrestor.reach_postgres_through(&pooler.address).await;

    let review = async {
        let held = arrestor.acme("careful").begin("refund", json!({}));
        arrestor
            .admin
            .resolve(&arrestor.admin.pending().await, "approve")
            .await
            .ok();
        held.await.unwrap().ok();
    };
    // Flightdeck has been away, and an outage would release the call.
    arrestor.admin.kill("first").await;
    tokio::join!(
        review,
        join_all((0..AGENTS).map(|number| kill_and_look(&arrestor, number)))
    );
    arrestor.verified_events().await;
    assert!(
        !arrestor
            .flightdeck
            .process
            .log()
            .contains("prepared statement")
    );

    // The pooler still answers, but Postgres is down, and so this is an outage.
    arrestor.postgres.crash();
    let mut tools = (0..).map(|number| format!("refund_{number}"));
    let is_released = async || {
        arrestor
            .acme("late")
            .call(&tools.next().unwrap())
            .await
            .status
            == 200
    };
    until("the default action", is_released).await;
}

#[tokio::test]
async fn session_mode_works_as_it_comes() {
    works_whole("").await;
}

#[tokio::test]
async fn transaction_mode_works_whole() {
    works_whole("pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\nmax_prepared_statements = 200").await;
}

#[tokio::test]
async fn behind_a_pooler_that_cannot_work_flightdeck_does_not_start_and_says_why() {
    let (postgres, secrets) = tokio::join!(Postgres::start(), keygen());
    for settings in [
        "pool_mode = transaction\nmax_prepared_statements = 0",
        "pool_mode = transaction\nmax_prepared_statements = 0\nserver_round_robin = 1\nmin_pool_size = 5",
        "pool_mode = transaction\nmax_prepared_statements = 0\nserver_reset_query_always = 1",
        "pool_mode = statement",
    ] {
        let pooler = Pooler::start(&postgres, settings).await;
        let mut flightdeck = arrestor();
        flightdeck
            .args(["flightdeck", "--listen", "0", "--internal-listen", "0"])
            .envs(&secrets);
        flightdeck.env("ARRESTOR_DATABASE_URL", Postgres::url_at(&pooler.address));
        run(&mut flightdeck).await.fails(1, "a connection pooler");
    }
}
