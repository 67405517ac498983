//! Calls that wait for a person.

use futures_util::future::join_all;
use reqwest::Method;
use tokio::task::JoinHandle;

use crate::harness::*;

async fn requiring_approval(gateways: usize, mut settings: Value) -> Deployment {
    settings["approval.required-tools"] = "delete_*, payment_refund".into();
    Deployment::with(Setup {
        gateways,
        ..Setup::settings(settings)
    })
    .await
}

fn refund(agent: &Agent, amount: u32) -> JoinHandle<Reply> {
    agent.begin("payment_refund", json!({ "amount": amount }))
}

#[tokio::test]
async fn a_reviewer_sees_the_bytes_that_are_sent_and_the_call_runs_once() {
    let arrestor = requiring_approval(1, json!({})).await;
    let (admin, arguments) = (
        &arrestor.admin,
        r#"{"account": 12345678901234567890123, "note":"\u0000"}"#,
    );
    let request = arrestor
        .acme("run")
        .request(Method::POST, "/mcp/crm/tools/call");
    let held = tokio::spawn(Reply::to(request.body(format!(
        r#"{{"name":"delete_account","arguments":{arguments}}}"#
    ))));

    let id = admin.pending().await;
    let approval = admin.get(&format!("approvals/{id}")).await;
    assert_says(&approval.text, arguments);
    let rule = "approval.required-tools: delete_*";
    assert_has(
        &approval.body,
        json!({ "sessionId": "run", "tool": "delete_account", "rule": rule }),
    );
    arrestor.acme("run").call("lookup").await.ok();
    assert_eq!(arrestor.upstream.count(), 1);

    let decisions = join_all((0..8).map(|_| admin.resolve(&id, "approve"))).await;
    let statuses = |status| {
        decisions
            .iter()
            .filter(|reply| reply.status == status)
            .count()
    };
    assert_eq!((statuses(200), statuses(409)), (1, 7));
    held.await.unwrap().ok();
    assert_eq!(arrestor.upstream.count(), 2);
    assert_says(&arrestor.upstream.calls()[1].body, arguments);

    admin.event("MCP_APPROVAL_REQUESTED").await;
    assert_has(
        &admin.event("MCP_APPROVAL_GRANTED").await,
        json!({ "actor": "owner", "data": { "approvalId": id } }),
    );
    assert_has(
        &admin.events("MCP_TOOL_INTENT", 2).await[0]["data"],
        json!({ "approvalId": id, "releasedBy": "granted" }),
    );
    for counter in ["mcp_approval_requests_total", "mcp_approval_granted_total"] {
        assert_eq!(metric(&arrestor.gateways[0].url, counter).await, 1);
    }
}

#[tokio::test]
async fn a_denial_reaches_the_agent_with_its_reason() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-servers": "crm" }),
    ))
    .await;
    let (admin, held) = (
        &arrestor.admin,
        arrestor.acme("run").begin("any_tool", json!({})),
    );
    let id = admin.pending().await;
    admin
        .resolve(&id, "maybe")
        .await
        .fails(400, "approve, deny");
    admin
        .resolve("no-such-id", "deny")
        .await
        .fails(404, "no approval");
    admin
        .post(
            &format!("approvals/{id}/resolve?action=deny"),
            json!({ "reason": "too much" }),
        )
        .await
        .ok();

    let reply = held.await.unwrap();
    assert_eq!(reply.refused(403, "mcp_approval_denied")["approval_id"], id);
    reply.fails(403, "too much");
    admin
        .resolve(&id, "approve")
        .await
        .fails(409, "already denied");
    assert_eq!(
        admin.event("MCP_APPROVAL_DENIED").await["data"]["reason"],
        "too much"
    );
    assert_has(
        &admin.items("mcp/tool-calls", 1).await[0],
        json!({ "decision": "DENY", "status": 403 }),
    );
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn a_timeout_takes_the_default_action_and_is_never_recorded_as_a_grant() {
    let arrestor = requiring_approval(1, json!({ "approval.timeout-seconds": 3 })).await;
    let (admin, agent) = (&arrestor.admin, arrestor.acme("run"));
    let reply = agent.call("payment_refund").await;
    let id = reply.refused(408, "mcp_approval_timeout")["approval_id"]
        .as_str()
        .unwrap();
    admin.resolve(id, "approve").await.fails(409, "timed out");
    assert_eq!(arrestor.upstream.count(), 0);

    admin
        .put(
            "workspaces/acme/settings",
            json!({ "approval.default-action": "approve" }),
        )
        .await
        .ok();
    agent.call("payment_refund").await.ok();
    assert_eq!(
        admin.event("MCP_TOOL_INTENT").await["data"]["releasedBy"],
        "timeout"
    );
    admin.events("MCP_APPROVAL_TIMEOUT", 2).await;
    admin.events("MCP_APPROVAL_GRANTED", 0).await;
    assert_eq!(
        metric(&arrestor.gateways[0].url, "mcp_approval_timeout_total").await,
        2
    );
}

/// A decision that lasted only as long as such a timeout could lapse before the caller has heard of it.
#[tokio::test]
async fn a_decision_outlasts_a_very_short_timeout() {
    let approval =
        json!({ "timeout-seconds": 5, "max-hold-seconds": 1, "default-action": "approve" });
    let arrestor = requiring_approval(1, json!({ "approval": approval })).await;
    let leave_pending = async |session: &str| {
        let pending = arrestor.acme(session).call("payment_refund").await;
        pending.refused(409, "mcp_approval_pending")["approval_id"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let retry_one_timeout_after_the_decision = async |session: &str| {
        let is_due = format!(
            "SELECT count(*) FROM approvals WHERE session_id = '{session}' AND decided_at < now() - interval '5 s'"
        );
        until("one more timeout to pass", async || {
            arrestor.postgres.number(&is_due).await == 1
        })
        .await;
        arrestor.acme(session).call("payment_refund").await
    };

    let granted_by_a_reviewer = async {
        arrestor
            .admin
            .resolve(&leave_pending("approved").await, "approve")
            .await
            .ok();
        retry_one_timeout_after_the_decision("approved").await.ok();
    };
    let released_by_default = async {
        leave_pending("timed-out").await;
        retry_one_timeout_after_the_decision("timed-out").await.ok();
    };
    let denied_by_a_reviewer = async {
        arrestor
            .admin
            .resolve(&leave_pending("denied").await, "deny")
            .await
            .ok();
        retry_one_timeout_after_the_decision("denied")
            .await
            .refused(403, "mcp_approval_denied");
    };
    tokio::join!(
        granted_by_a_reviewer,
        released_by_default,
        denied_by_a_reviewer
    );
    assert_eq!(arrestor.upstream.count(), 2);
}

#[tokio::test]
async fn in_an_outage_a_new_call_gets_the_default_action_and_a_held_one_is_refused() {
    const UNAVAILABLE: &str = "mcp_approval_unavailable";
    let settings = json!({ "approval.default-action": "approve", "approval.timeout-seconds": 5 });
    let mut arrestor = requiring_approval(1, settings).await;
    arrestor
        .admin
        .put(
            "workspaces/globex/settings",
            json!({ "approval.required-tools": "*" }),
        )
        .await
        .ok();
    let held = refund(&arrestor.acme("held"), 1);
    let gateway_url = &arrestor.gateways[0].url;
    until("the hold", async || {
        metric(gateway_url, "mcp_approval_requests_total").await == 1
    })
    .await;
    arrestor.flightdeck.process.kill();

    let denying = arrestor.gateways[0].agent(GLOBEX_KEY, "run");
    denying
        .call("payment_refund")
        .await
        .refused(403, UNAVAILABLE);
    assert_eq!(
        denying.call_natively("payment_refund").await.ok()["error"]["code"],
        -32001
    );
    arrestor.acme("new").call("payment_refund").await.ok();
    // Someone may have denied it, so neither the call nor its retry may slip through.
    refund(&arrestor.acme("held"), 1)
        .await
        .unwrap()
        .refused(403, UNAVAILABLE);
    held.await.unwrap().refused(403, UNAVAILABLE);
    assert_eq!(arrestor.upstream.count(), 1);

    arrestor.flightdeck.restart().await;
    arrestor.admin.events("MCP_APPROVAL_UNAVAILABLE", 5).await;
    assert_eq!(
        arrestor.admin.event("MCP_TOOL_INTENT").await["data"]["releasedBy"],
        "outage"
    );
}

#[tokio::test]
async fn a_held_call_outlasts_a_restart_of_flightdeck() {
    let mut arrestor = requiring_approval(1, json!({})).await;
    let held = refund(&arrestor.acme("run"), 1);
    let gateway_url = &arrestor.gateways[0].url;
    until("the hold", async || {
        metric(gateway_url, "mcp_approval_requests_total").await == 1
    })
    .await;
    arrestor.flightdeck.restart().await;
    arrestor
        .admin
        .resolve(&arrestor.admin.pending().await, "approve")
        .await
        .ok();
    held.await.unwrap().ok();
}

#[tokio::test]
async fn a_kill_a_disabling_and_a_revocation_each_end_a_hold_for_good() {
    let arrestor = requiring_approval(1, json!({})).await;
    let admin = &arrestor.admin;
    let endings = [
        (
            Method::POST,
            "sessions/session_killed/kill",
            "session_killed",
            403,
            "mcp_session_killed",
        ),
        (
            Method::POST,
            "workspaces/acme/disable",
            "workspace_disabled",
            403,
            "mcp_workspace_disabled",
        ),
        (
            Method::DELETE,
            "workspaces/acme/keys/agent",
            "key_revoked",
            401,
            "invalid_api_key",
        ),
    ];
    for (method, route, cause, status, code) in endings {
        let held = refund(&arrestor.acme(cause), 1);
        let id = admin.pending().await;
        Reply::to(admin.request(method, route)).await.ok();
        admin.resolve(&id, "approve").await.fails(409, "void");
        held.await.unwrap().refused(status, code);
        assert_has(
            &admin.get(&format!("approvals/{id}")).await.ok(),
            json!({ "status": "voided", "voidedBy": cause }),
        );
        admin.act("workspaces/acme/enable").await.ok();
    }
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn a_gateway_that_has_not_heard_of_a_kill_can_neither_claim_nor_open() {
    let config = "gateway.revocations: { push: false, poll-interval: 1h, stale-after: 2h }";
    let settings = json!({ "approval.required-tools": "payment_refund" });
    let mut arrestor = Deployment::with(Setup {
        config,
        settings,
        gateways: 2,
    })
    .await;
    let held = refund(&arrestor.acme("run"), 1);
    let gateway_url = &arrestor.gateways[0].url;
    until("the hold", async || {
        metric(gateway_url, "mcp_approval_requests_total").await == 1
    })
    .await;

    arrestor.gateways[0].process.signal(Signal::STOP);
    arrestor
        .admin
        .resolve(&arrestor.admin.pending().await, "approve")
        .await
        .ok();
    arrestor.admin.act("sessions/run/kill").await.ok();
    arrestor.gateways[0].process.signal(Signal::CONT);
    held.await.unwrap().refused(403, "mcp_session_killed");

    refund(&arrestor.gateways[1].acme("run"), 2)
        .await
        .unwrap()
        .refused(403, "mcp_session_killed");
    arrestor.admin.items("approvals", 1).await;
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn retries_on_any_gateway_share_one_approval_and_one_execution() {
    let arrestor = requiring_approval(
        2,
        json!({ "agentic.loop-detection.repetition-threshold": 2 }),
    )
    .await;
    let mut waiting = refund(&arrestor.acme("run"), 10);
    let id = arrestor.admin.pending().await;
    for gateway in arrestor.gateways.iter().cycle().take(4) {
        let older = std::mem::replace(&mut waiting, refund(&gateway.acme("run"), 10));
        assert_eq!(
            older.await.unwrap().refused(409, "mcp_approval_pending")["approval_id"],
            id
        );
    }
    arrestor.admin.resolve(&id, "approve").await.ok();
    waiting.await.unwrap().ok();
    arrestor.admin.items("approvals", 1).await;
    assert_eq!(arrestor.upstream.count(), 1);
}

#[tokio::test]
async fn a_grant_waits_for_the_identical_call_and_is_used_once() {
    let mut arrestor = requiring_approval(1, json!({})).await;
    let lost = refund(&arrestor.acme("run"), 10);
    let granted = arrestor.admin.pending().await;
    lost.abort();
    arrestor.gateways[0].restart().await;
    let (admin, agent) = (&arrestor.admin, arrestor.acme("run"));
    admin.resolve(&granted, "approve").await.ok();

    let needs_its_own = async |call: JoinHandle<Reply>| {
        admin.resolve(&admin.pending().await, "deny").await.ok();
        call.await.unwrap().refused(403, "mcp_approval_denied");
    };
    needs_its_own(refund(&agent, 1000)).await;
    needs_its_own(refund(&arrestor.acme("another"), 10)).await;
    assert_eq!(arrestor.upstream.count(), 0);

    refund(&agent, 10).await.unwrap().ok();
    needs_its_own(refund(&agent, 10)).await;
    assert_eq!(arrestor.upstream.count(), 1);
}

#[tokio::test]
async fn a_workspace_that_is_locked_causes_no_outage_in_another() {
    let arrestor = requiring_approval(1, json!({ "approval.default-action": "approve" })).await;
    arrestor
        .admin
        .put(
            "workspaces/globex/settings",
            json!({ "approval.required-tools": "*" }),
        )
        .await
        .ok();
    let _lock = arrestor
        .postgres
        .hold("SELECT FROM audit_chains WHERE workspace_id = 'globex' FOR UPDATE")
        .await;
    let stuck: Vec<_> = (0..8)
        .map(|n| refund(&arrestor.gateways[0].agent(GLOBEX_KEY, &n.to_string()), 1))
        .collect();
    arrestor.postgres.await_blocked("audit_chains", 1).await;

    let bystander = refund(&arrestor.acme("run"), 1);
    arrestor.admin.pending().await;
    join_all(stuck).await;
    arrestor.admin.kill("run").await;
    bystander.await.unwrap().refused(403, "mcp_session_killed");
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn a_burst_of_approvals_in_many_workspaces_waits_for_a_slow_database() {
    let arrestor = Deployment::start().await;
    let keys: Vec<String> = (0..40)
        .map(|team| format!("team-{team}-key-0123456789abcdefghij"))
        .collect();
    let workspaces = keys.iter().enumerate().map(|(team, key)| {
        json!({
            "id": format!("team-{team}"),
            "settings": { "approval": { "required-tools": "*", "max-hold-seconds": 0 } },
            "keys": [{ "name": "agent", "secret": key }],
            "mcp-servers": [{ "id": "crm", "url": arrestor.upstream.url }],
        })
    });
    arrestor
        .admin
        .post(
            "config/import",
            json!({ "workspaces": Vec::from_iter(workspaces) }),
        )
        .await
        .ok();
    // At this pace, the whole burst takes Flightdeck longer than a gateway waits for one answer.
    let slow_inserts = "
        CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.04); RETURN NEW; END';
        CREATE TRIGGER wait BEFORE INSERT ON approvals FOR EACH ROW EXECUTE FUNCTION wait()";
    arrestor.postgres.execute(slow_inserts).await;

    let mut calls = Vec::new();
    for session in 0..8 {
        for key in &keys {
            calls.push(refund(
                &arrestor.gateways[0].agent(key, &session.to_string()),
                1,
            ));
        }
    }
    for call in calls {
        call.await.unwrap().refused(409, "mcp_approval_pending");
    }
}

#[tokio::test]
async fn a_workspace_that_is_locked_keeps_no_approval_of_another_from_timing_out() {
    let arrestor = requiring_approval(1, json!({ "approval.timeout-seconds": 3 })).await;
    let approval = json!({ "required-tools": "*", "timeout-seconds": 3, "max-hold-seconds": 0 });
    arrestor
        .admin
        .put(
            "workspaces/globex/settings",
            json!({ "approval": approval }),
        )
        .await
        .ok();
    let globex = arrestor.gateways[0].agent(GLOBEX_KEY, "run");
    globex
        .call("payment_refund")
        .await
        .refused(409, "mcp_approval_pending");
    let _lock = arrestor
        .postgres
        .hold("SELECT FROM audit_chains WHERE workspace_id = 'globex' FOR UPDATE")
        .await;

    arrestor
        .acme("run")
        .call("payment_refund")
        .await
        .refused(408, "mcp_approval_timeout");
}

#[tokio::test]
async fn long_arguments_are_left_out_of_a_list_but_never_out_of_the_approval() {
    let arrestor = requiring_approval(1, json!({})).await;
    let arguments = json!({ "text": "x".repeat(100_000) });
    let _held = arrestor.acme("run").begin("delete_text", arguments.clone());
    let id = arrestor.admin.pending().await;
    assert_has(
        &arrestor.admin.items("approvals", 1).await[0],
        json!({ "arguments": null, "argumentsBytes": 100_011 }),
    );
    assert_eq!(
        arrestor.admin.get(&format!("approvals/{id}")).await.ok()["arguments"],
        arguments
    );
}

#[tokio::test]
async fn after_the_longest_hold_the_answer_is_pending_and_the_approval_stays_open() {
    let arrestor = requiring_approval(1, json!({ "approval.max-hold-seconds": 1 })).await;
    let agent = arrestor.acme("run");
    let pending = agent.call("payment_refund").await;
    assert!(!pending.headers.contains_key("x-should-retry"));
    let id = pending.refused(409, "mcp_approval_pending")["approval_id"]
        .as_str()
        .unwrap();
    arrestor.admin.resolve(id, "approve").await.ok();
    agent.call("payment_refund").await.ok();
    assert_eq!(arrestor.upstream.count(), 1);
}

#[tokio::test]
async fn a_cancellation_on_another_gateway_ends_the_wait_and_nothing_is_sent_for_nobody() {
    let arrestor = requiring_approval(2, json!({})).await;
    let rpc = arrestor.gateways[0].rpc("/mcp").initialize().await;
    let mut held = rpc
        .begin("tools/call", json!({ "name": "crm__payment_refund" }))
        .await;
    let id = arrestor.admin.pending().await;
    let other = arrestor.gateways[0].rpc("/mcp").initialize().await;
    let mut bystander = other
        .begin("tools/call", json!({ "name": "crm__delete_user" }))
        .await;

    rpc.via(&arrestor.gateways[1])
        .notify("notifications/cancelled", json!({ "requestId": 1 }))
        .await;
    assert_eq!(
        held.last().await["error"]["data"]["code"],
        "mcp_call_cancelled"
    );
    arrestor.admin.resolve(&id, "approve").await.ok();
    arrestor
        .admin
        .resolve(&arrestor.admin.pending().await, "approve")
        .await
        .ok();
    assert!(bystander.last().await["result"].is_object());
    assert_eq!(
        Vec::from_iter(
            arrestor
                .upstream
                .calls()
                .iter()
                .map(|call| &call.params["name"])
        ),
        ["delete_user"]
    );
}

#[tokio::test]
async fn a_denial_between_two_retries_answers_the_next_one() {
    let settings = json!({ "approval.max-hold-seconds": 0, "approval.default-action": "approve" });
    let arrestor = requiring_approval(1, settings).await;
    let agent = arrestor.acme("run");
    agent
        .call("payment_refund")
        .await
        .refused(409, "mcp_approval_pending");
    arrestor
        .admin
        .resolve(&arrestor.admin.pending().await, "deny")
        .await
        .ok();
    agent
        .call("payment_refund")
        .await
        .refused(403, "mcp_approval_denied");
    // Having heard, the agent may ask anew.
    agent
        .call("payment_refund")
        .await
        .refused(409, "mcp_approval_pending");
    arrestor.admin.items("approvals", 2).await;
}
