//! Pausing a caller, by hand and by itself.

use arrestor_wire::{self as wire, PollRequest};
use reqwest::Method;

use crate::harness::*;

const PAUSED: &str = "mcp_key_paused";
const MESSAGE: &str = "Ask #platform, at https://chat.example/platform";

async fn pause(admin: &Admin, body: Value) -> Value {
    admin
        .post("workspaces/acme/keys/agent/pause", body)
        .await
        .ok()
}

async fn resume(admin: &Admin) -> Value {
    admin.act("workspaces/acme/keys/agent/resume").await.ok()
}

#[tokio::test]
async fn a_pause_stops_one_caller_on_every_plane_and_tells_it_the_message_alone() {
    let arrestor = Deployment::with(Setup {
        gateways: 2,
        ..Setup::default()
    })
    .await;
    let _upstreams = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    arrestor.add_teammate().await;
    let command = [
        "keys",
        "pause",
        "agent",
        "--workspace",
        "acme",
        "--reason",
        "suspected fraud",
        "--message",
        MESSAGE,
    ];
    let paused = run(&mut arrestor.cli(&command)).await;
    assert_says(&paused.stderr, "Confirmed by: g1, g2");
    assert_eq!(paused.success(), "Paused agent in workspace acme.\n");

    for (number, gateway) in arrestor.gateways.iter().enumerate() {
        let agent = gateway.acme(&format!("new-{number}"));
        let replies = agent.on_each_plane("hi").await;
        assert_eq!(
            replies.each_ref().map(Reply::verdict),
            [PAUSED, "key_paused", "A2A_KEY_PAUSED"].map(|code| (403, code))
        );
        for reply in replies
            .into_iter()
            .chain([agent.call_natively("lookup").await])
        {
            assert!(
                reply.body["error"]["message"]
                    .as_str()
                    .unwrap()
                    .ends_with(MESSAGE),
                "{}",
                reply.text
            );
            assert!(!reply.text.contains("fraud"), "{}", reply.text);
        }
        let read = gateway
            .rpc("/mcp/crm")
            .ask("resources/read", json!({ "uri": "a:b" }))
            .await;
        assert_eq!(read["error"]["data"]["code"], PAUSED);

        gateway
            .agent(TEAMMATE_KEY, &format!("new-{number}"))
            .call("lookup")
            .await
            .ok();
        gateway
            .agent(GLOBEX_KEY, "same-name")
            .call("lookup")
            .await
            .ok();
    }
    assert_has(
        &arrestor.admin.event("API_KEY_PAUSED").await,
        json!({ "keyName": "agent", "data": { "source": "operator", "reason": "suspected fraud", "expiresAt": null } }),
    );
    let listed = run(&mut arrestor.cli(&["keys", "list", "--workspace", "acme"]))
        .await
        .success();
    assert_eq!(listed.matches("by owner").count(), 1, "{listed}");
    assert_says(
        &arrestor.console_page("callers?workspace_id=acme").await,
        "suspected fraud",
    );

    run(&mut arrestor.cli(&["keys", "resume", "agent", "--workspace", "acme"]))
        .await
        .success();
    for gateway in &arrestor.gateways {
        gateway.acme("again").call("lookup").await.ok();
    }
    assert_eq!(
        arrestor.admin.event("API_KEY_RESUMED").await["data"]["wasPaused"],
        true
    );
}

#[tokio::test]
async fn a_kills_message_reaches_held_and_later_calls_and_its_reason_does_not() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-tools": "refund" }),
    ))
    .await;
    let _provider = arrestor.add_provider().await;
    let agent = arrestor.acme("run");
    let held = agent.begin("refund", json!({}));
    arrestor.admin.pending().await;
    let kill = [
        "sessions",
        "kill",
        "run",
        "--reason",
        "suspected fraud",
        "--message",
        MESSAGE,
    ];
    run(&mut arrestor.cli(&kill)).await.success();
    // A second kill without a message keeps the first one's.
    assert_eq!(arrestor.admin.kill("run").await["kill"]["message"], MESSAGE);

    for reply in [
        held.await.unwrap(),
        agent.call("lookup").await,
        agent.chat(json!({})).await,
    ] {
        assert_eq!(
            reply.body["error"]["message"],
            format!("Agent session has been killed: run. {MESSAGE}")
        );
    }
}

#[tokio::test]
async fn a_pause_voids_approvals_and_grants_and_can_interrupt() {
    let settings = json!({ "approval.required-tools": "refund", "approval.max-hold-seconds": 0 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let admin = &arrestor.admin;
    arrestor.add_teammate().await;
    arrestor
        .acme("granted")
        .call("refund")
        .await
        .refused(409, "mcp_approval_pending");
    let granted = admin.pending().await;
    admin.resolve(&granted, "approve").await.ok();

    arrestor
        .configure(json!({ "approval.max-hold-seconds": null }))
        .await;
    let held = arrestor.acme("held").begin("refund", json!({}));
    let _teammates = arrestor.gateways[0]
        .agent(TEAMMATE_KEY, "held")
        .begin("refund", json!({}));
    admin.items("approvals?status=pending", 2).await;
    let running = arrestor.acme("running").begin("wait", json!({}));
    until("the call to arrive", async || {
        arrestor.upstream.count() == 1
    })
    .await;

    pause(admin, json!({ "message": MESSAGE, "interrupt": true })).await;
    held.await.unwrap().fails(403, MESSAGE);
    running.await.unwrap().refused(403, PAUSED);
    for voided in admin.items("approvals?status=voided", 2).await {
        assert_has(
            &voided,
            json!({ "keyName": "agent", "voidedBy": "key_paused" }),
        );
    }
    let unknown_to_first_release = "SELECT count(*) FROM approvals WHERE voided_by = 'key_paused'";
    assert_eq!(arrestor.postgres.number(unknown_to_first_release).await, 0);
    assert_eq!(
        admin.items("approvals?status=pending", 1).await[0]["keyName"],
        "teammate"
    );

    resume(admin).await;
    let _asks_anew = arrestor.acme("granted").begin("refund", json!({}));
    admin.items("approvals?status=pending", 2).await;
    assert_eq!(arrestor.upstream.count(), 1);
}

#[tokio::test]
async fn only_a_resumption_or_its_own_end_lifts_a_pause() {
    let mut arrestor = Deployment::start().await;
    let admin = arrestor.admin.clone();
    let dump = arrestor.postgres.dump().await;
    pause(&admin, json!({ "message": MESSAGE })).await;
    assert_eq!(
        pause(&admin, json!({ "ttlSeconds": 1 })).await["pause"]["expiresAt"],
        Value::Null
    );

    // The key gets a new secret under its name.
    let renewed = json!({ "id": "acme", "keys": [{ "name": "agent", "secret": TEAMMATE_KEY }] });
    let applied = admin
        .post("config/import", json!({ "workspaces": [renewed] }))
        .await;
    assert_says(&applied.text, "key `agent` is paused");
    let agent = arrestor.gateways[0].agent(TEAMMATE_KEY, "run");
    agent.call("lookup").await.refused(403, PAUSED);

    arrestor.flightdeck.process.kill();
    arrestor.gateways[0].restart().await;
    agent.call("lookup").await.fails(403, MESSAGE);

    arrestor.postgres.restore(&dump).await;
    arrestor.flightdeck.restart().await;
    until("the gateway's poll", async || {
        admin.items("fleet", 1).await[0]["aheadOfDatabase"] == true
    })
    .await;
    admin.act("restored").await.ok();
    admin
        .post("config/import", json!({ "workspaces": [renewed] }))
        .await
        .ok();
    assert_eq!(
        admin.get("workspaces/acme/keys/agent").await.ok()["pause"]["message"],
        MESSAGE
    );
    let newcomer = arrestor.spawn_gateway("newcomer", &[]);
    newcomer.await_status("/readyz", 200).await;
    newcomer
        .agent(TEAMMATE_KEY, "run")
        .call("lookup")
        .await
        .fails(403, MESSAGE);

    resume(&admin).await;
    pause(&admin, json!({ "ttlSeconds": 1 })).await;
    until("the pause to end", async || {
        agent.call("lookup").await.status == 200
    })
    .await;
}

#[tokio::test]
async fn a_pause_of_nobody_or_with_a_bad_message_is_refused() {
    let arrestor = Deployment::start().await;
    let admin = &arrestor.admin;
    admin
        .act("workspaces/acme/keys/agnet/pause")
        .await
        .fails(404, "agnet");
    admin
        .act("workspaces/acme/keys/corp:alice/pause")
        .await
        .fails(404, "corp:alice");
    for (message, cause) in [
        ("\u{1b}[2J".to_owned(), "control"),
        ("a".repeat(1001), "longer"),
    ] {
        admin
            .post(
                "workspaces/acme/keys/agent/pause",
                json!({ "message": message }),
            )
            .await
            .fails(400, cause);
    }
    // The id under which the list keeps a pause is no session's.
    admin.kill("%09key%20agent").await;
    arrestor.acme("run").call("lookup").await.ok();
}

#[tokio::test]
async fn a_gateway_that_knows_no_pauses_confirms_one_only_with_the_rule_that_denies() {
    let arrestor = Deployment::start().await;
    let poll = async |gateway: &wire::Gateway, stamp: &Value| {
        let request = PollRequest {
            gateway: Some(gateway.clone()),
            stamp: stamp.as_str().unwrap_or_default().into(),
            ..Default::default()
        };
        let response = arrestor
            .as_gateway()
            .poll(request)
            .await
            .unwrap()
            .into_inner();
        let page: Value = serde_json::from_str(&response.revocations.unwrap().payload).unwrap();
        (page, response.configuration_version)
    };
    let mut old = wire::Gateway {
        name: "old".into(),
        boot: uuid::Uuid::new_v4().to_string(),
        epoch: 1,
        poll_interval_ms: 60_000,
        ..Default::default()
    };
    poll(&old, &Value::Null).await;

    let follow_list_alone = async {
        let (page, version) = eventually("the pause", async || {
            let polled = poll(&old, &Value::Null).await;
            (polled.0["entries"][0]["kind"] == "session").then_some(polled)
        })
        .await;
        old.list_version = page["version"].as_i64().unwrap();
        old.configuration_version = version - 1;
        poll(&old, &page["stamp"]).await;
    };
    let (paused, ()) = tokio::join!(pause(&arrestor.admin, json!({})), follow_list_alone);
    assert_has(
        &paused,
        json!({ "confirmed": ["g1"], "unconfirmed": ["old"] }),
    );

    let configuration = arrestor
        .as_gateway()
        .get_configuration(wire::Empty {})
        .await
        .unwrap();
    assert_says(&configuration.get_ref().payload, r#"key == \"agent\""#);
}

/// How a billing agent, whose refunds all fail, chooses its session ids and its arguments.
#[derive(Clone, Copy, Debug)]
enum Habit {
    RestartsWhenRefused,
    NewSessionForEachCall,
    NoSession,
    NewArguments,
    ChangesEverythingAndLooksThingsUp,
}

/// Runs the agent over all gateways until it is paused, and returns how many refunds were sent.
async fn refunds_until_paused(arrestor: &Deployment, habit: Habit) -> usize {
    let sent_before = arrestor.upstream.count();
    let mut refusals = 0;
    for number in 0..90 {
        let (session, arguments) = match habit {
            Habit::RestartsWhenRefused | Habit::NoSession => (refusals, 0),
            Habit::NewSessionForEachCall => (number, 0),
            Habit::NewArguments => (refusals, number),
            Habit::ChangesEverythingAndLooksThingsUp => (number, number),
        };
        let gateway = arrestor.gateway_for(number);
        let agent = gateway.acme(&format!("{habit:?}-{session}"));
        if matches!(habit, Habit::ChangesEverythingAndLooksThingsUp) {
            agent.call("lookup").await;
        }
        let mut refund = agent
            .tool_request("decline", json!({ "order": arguments }))
            .build()
            .unwrap();
        if matches!(habit, Habit::NoSession) {
            refund.headers_mut().remove("x-session-id");
        }
        match client().execute(refund).await.unwrap().status().as_u16() {
            200 => {}
            429 => refusals += 1,
            _ => break,
        }
        let teammate = gateway.agent(TEAMMATE_KEY, &uuid::Uuid::new_v4().to_string());
        teammate.call("lookup").await.ok();
    }

    for gateway in &arrestor.gateways {
        gateway
            .acme("yet-another")
            .call("decline")
            .await
            .fails(403, "kept looping");
        gateway
            .agent(TEAMMATE_KEY, &uuid::Uuid::new_v4().to_string())
            .call("lookup")
            .await
            .ok();
    }
    let calls = arrestor.upstream.calls();
    calls[sent_before..]
        .iter()
        .filter(|call| call.params["name"] == "decline")
        .count()
}

async fn stops_the_billing_agent(mut arrestor: Deployment) {
    let admin = arrestor.admin.clone();
    arrestor.add_teammate().await;
    arrestor
        .configure(json!({
            "agentic.loop-detection.match": "progress",
            "agentic.loop-detection.auto-kill": true,
            "agentic.loop-detection.pause-key-after": 3,
        }))
        .await;
    let people = Receiver::subscribe(&admin, "people", "API_KEY_PAUSED").await;

    let habits = [
        (
            Habit::RestartsWhenRefused,
            6,
            "Sessions that looped within an hour: 3",
        ),
        (
            Habit::NewSessionForEachCall,
            8,
            "calls to 'crm::decline' keep failing: 8",
        ),
        (Habit::NoSession, 8, "keep failing: 8"),
        (Habit::NewArguments, 8, "keep failing: 8"),
    ];
    for (earlier, (habit, refunds, reason)) in habits.into_iter().enumerate() {
        assert_eq!(
            refunds_until_paused(&arrestor, habit).await,
            refunds,
            "{habit:?}"
        );
        let notice = people.notices(earlier + 1).await.remove(earlier);
        assert_has(
            &notice,
            json!({ "keyName": "agent", "data": { "source": "auto" } }),
        );
        assert_says(notice["data"]["reason"].as_str().unwrap(), reason);
        resume(&admin).await;
    }

    // With Flightdeck down, the gateways pause it among themselves, and remember that.
    arrestor.flightdeck.process.kill();
    assert_eq!(
        refunds_until_paused(&arrestor, Habit::ChangesEverythingAndLooksThingsUp).await,
        8
    );
    for gateway in &mut arrestor.gateways {
        gateway.process.kill();
    }
    arrestor.gateways[0].process.restart();
    until("the restart", async || {
        let listing = Reply::try_to(arrestor.acme("run").request(Method::GET, "/v1/models")).await;
        listing.is_ok_and(|reply| reply.verdict() == (403, "key_paused"))
    })
    .await;
    arrestor.flightdeck.restart().await;
    admin.events("API_KEY_PAUSED", habits.len() + 1).await;
    assert_eq!(
        people.notices(habits.len() + 1).await.len(),
        habits.len() + 1
    );
}

#[tokio::test]
async fn a_billing_agent_is_paused_whatever_its_ids_over_raft() {
    stops_the_billing_agent(pods::plain_cluster(pods::patient()).await).await;
}

#[tokio::test]
async fn a_billing_agent_is_paused_whatever_its_ids_over_redis() {
    let (arrestor, _redis) = pods::on_redis(pods::patient()).await;
    stops_the_billing_agent(arrestor).await;
}

#[tokio::test]
async fn one_looping_session_or_observed_loops_pause_nobody() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "agentic.loop-detection.pause-key-after": 2 }),
    ))
    .await;
    for _ in 0..20 {
        arrestor.acme("stubborn").call("lookup").await;
    }
    arrestor.acme("other").call("lookup").await.ok();

    arrestor
        .configure(json!({ "agentic.loop-detection.mode": "observe" }))
        .await;
    for number in 0..30 {
        arrestor
            .acme(&format!("run-{}", number / 10))
            .call("decline")
            .await
            .ok();
    }
}

#[tokio::test]
async fn a_tool_fails_however_it_says_so_but_not_by_asking_for_a_wait() {
    let settings = json!({ "agentic.loop-detection.pause-key-after-failures": 2 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let new_run = || arrestor.acme(&uuid::Uuid::new_v4().to_string());
    let rpc = arrestor.gateways[0].rpc("/mcp/crm").stateless();

    for order in 0..3 {
        new_run().call("busy").await.fails(502, "Call again in 1 s");
        let params = json!({ "name": "busy", "arguments": { "order": order } });
        assert_eq!(
            Reply::to(rpc.request("tools/call", params)).await.status,
            429
        );
    }

    for tool in ["crash", "vanish"] {
        for _ in 0..2 {
            let reply = new_run().call(tool).await;
            reply.refused(502, "mcp_upstream_outcome_unknown");
        }
        new_run().call(tool).await.refused(403, "mcp_key_paused");
        arrestor
            .admin
            .events("API_KEY_PAUSED", 1 + usize::from(tool == "vanish"))
            .await;
        resume(&arrestor.admin).await;
    }

    // The round that asks for a confirmation is no success.
    for order in 0..2 {
        let mut params = json!({ "name": "confirm_and_decline", "arguments": { "order": order } });
        let mut question = rpc.ask("tools/call", params.clone()).await;
        params["requestState"] = question["result"]["requestState"].take();
        params["inputResponses"] = json!({ "confirm": true });
        assert_eq!(
            rpc.ask("tools/call", params).await["result"]["isError"],
            true
        );
    }
    let reply = new_run().call("confirm_and_decline").await;
    reply.refused(403, "mcp_key_paused");
}
