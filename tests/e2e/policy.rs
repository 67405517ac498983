//! One ordered list of rules, for all planes.

use crate::harness::*;

const POLICIES: &str = "workspaces/acme/policies";

#[tokio::test]
async fn one_list_judges_every_plane_and_its_denials_are_listed() {
    let arrestor = Deployment::start().await;
    let _upstreams = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    let when = "tool == 'lookup' && server == 'crm' || model.startsWith('gpt-') || agent == 'pricing' && skill == 'refund'";
    let policies = json!([
        { "id": "watch", "planes": ["llm"], "action": "deny", "mode": "observe" },
        { "id": "trusted", "when": "session == 'trusted' && key == 'agent'", "action": "allow" },
        { "id": "rest", "when": when, "action": "deny", "message": "ask the desk" },
    ]);
    arrestor.import(json!({ "policies": policies })).await;
    assert_eq!(
        arrestor
            .acme("trusted")
            .on_each_plane("hi")
            .await
            .map(|reply| reply.status),
        [200; 3]
    );
    assert_eq!(
        arrestor.admin.event("POLICY_OBSERVED").await["data"]["toolName"],
        "gpt-test"
    );

    let agent = arrestor.acme("run");
    for (reply, code) in agent.on_each_plane("hi").await.iter().zip([
        "mcp_policy_denied",
        "policy_denied",
        "A2A_POLICY_DENIED",
    ]) {
        assert_eq!(reply.verdict(), (403, code));
        reply.fails(403, "ask the desk");
    }
    arrestor.admin.event("A2A_HOP_DENIED").await;
    assert_has(
        &arrestor.admin.get("sessions/run/export").await.ok()["timeline"],
        vec![json!({ "decision": "DENY", "status": 403 }); 3].into(),
    );
    agent.call("search").await.ok();
    Reply::to(
        agent
            .message("pricing", "hi")
            .header("x-a2a-skill", "quote"),
    )
    .await
    .ok();
}

#[tokio::test]
async fn a_rule_holds_a_call_fails_closed_and_is_asked_again_after_the_wait() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-tools": "delete_*" }),
    ))
    .await;
    let (admin, agent) = (&arrestor.admin, arrestor.acme("run"));
    let big = json!({ "id": "big-refunds", "tools": ["payment_refund"], "when": "args.amount * 2 > 1000", "action": "require-approval" });
    admin
        .put(POLICIES, json!([big, { "id": "all", "action": "allow" }]))
        .await
        .ok();
    let refund = |amount: Value| agent.begin("payment_refund", json!({ "amount": amount }));
    refund(499.5.into()).await.unwrap().ok();
    refund("9000".into())
        .await
        .unwrap()
        .fails(403, "Policy 'big-refunds' cannot judge");

    let held = refund(501.into());
    let approval = admin.resolve(&admin.pending().await, "approve").await.ok();
    assert_says(approval["rule"].as_str().unwrap(), "big-refunds");
    held.await.unwrap().ok();

    // `allow` skips no setting.
    let held = agent.begin("delete_user", json!({}));
    let id = admin.pending().await;
    admin
        .put(&format!("{POLICIES}/all"), json!({ "action": "deny" }))
        .await
        .ok();
    admin.resolve(&id, "approve").await.ok();
    held.await.unwrap().refused(403, "mcp_policy_denied");
    assert_eq!(arrestor.upstream.count(), 2);

    let mistake = json!({ "id": "third", "when": "true && arg.x", "action": "deny" });
    admin
        .post(POLICIES, mistake)
        .await
        .fails(400, "policy 3, `third`: `when`: line 1, column 9");
    admin.delete(&format!("{POLICIES}/all")).await.ok();
    admin.items(POLICIES, 1).await;
    agent.call("lookup").await.ok();
}
