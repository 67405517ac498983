//! Budgets and a rate for each caller, what people hear of them, and output limits that fit.

use futures_util::future::join_all;

use crate::harness::*;

/// Makes this many calls at once, each in a new session and over all gateways.
async fn burst(arrestor: &Deployment, key: &str, count: usize) -> Vec<Reply> {
    let call = async |number| {
        let session = uuid::Uuid::new_v4().to_string();
        arrestor
            .gateway_for(number)
            .agent(key, &session)
            .call("lookup")
            .await
    };
    join_all((0..count).map(call)).await
}

fn count_of(replies: &[Reply], status: u16) -> usize {
    replies
        .iter()
        .filter(|reply| reply.status == status)
        .count()
}

async fn caps_each_caller_exactly(arrestor: Deployment) {
    let admin = &arrestor.admin;
    let teammate = json!({ "name": "teammate", "secret": TEAMMATE_KEY, "budget": { "daily-calls": 1000, "calls-per-minute": 7 } });
    arrestor
        .import(json!({ "keys": [teammate], "settings": { "budget.key-daily-calls": 10 } }))
        .await;

    let replies = burst(&arrestor, ACME_KEY, 40).await;
    assert_eq!(
        [200, 402].map(|status| count_of(&replies, status)),
        [10, 30]
    );
    let replies = burst(&arrestor, TEAMMATE_KEY, 40).await;
    assert_eq!([200, 429].map(|status| count_of(&replies, status)), [7, 33]);
    let slowed = replies.iter().find(|reply| reply.status == 429).unwrap();
    let wait = &slowed.refused(429, "mcp_budget_exceeded")["retry_after_seconds"];
    assert_eq!(slowed.headers["retry-after"], wait.to_string());
    assert_eq!(arrestor.upstream.count(), 17);

    // Once every refusal is stored, each cap has been announced once.
    admin.events("MCP_TOOL_DENIED", 63).await;
    assert_has(
        &admin
            .events("BUDGET_EXCEEDED", 2)
            .await
            .into_iter()
            .find(|event| event["keyName"] == "agent")
            .unwrap(),
        json!({ "sessionId": null, "data": { "budget": "budget.key-daily-calls", "limit": 10, "used": 10 } }),
    );
    assert_eq!(admin.event("BUDGET_WARNING").await["keyName"], "agent");

    // What Postgres has by now is not counted a second time, and a higher cap is news again.
    admin.events("MCP_TOOL_RESULT", 17).await;
    arrestor
        .configure(json!({ "budget.key-daily-calls": 15 }))
        .await;
    assert_eq!(count_of(&burst(&arrestor, ACME_KEY, 20).await, 200), 5);
    admin.events("BUDGET_EXCEEDED", 3).await;
}

#[tokio::test]
async fn callers_are_capped_exactly_over_raft() {
    caps_each_caller_exactly(pods::plain_cluster(pods::patient()).await).await;
}

#[tokio::test]
async fn callers_are_capped_exactly_by_a_cluster_that_misses_its_timeout() {
    let hasty = Setup {
        config: "gateway.agentic.loop-detection.cluster-timeout: 1ms",
        ..Setup::default()
    };
    caps_each_caller_exactly(pods::plain_cluster(hasty).await).await;
}

#[tokio::test]
async fn callers_are_capped_exactly_over_redis() {
    let (arrestor, _redis) = pods::on_redis(pods::patient()).await;
    caps_each_caller_exactly(arrestor).await;
}

#[tokio::test]
async fn a_caller_over_its_own_cap_takes_no_room_from_a_teammate_over_redis() {
    let (arrestor, _redis) = pods::on_redis(pods::patient()).await;
    let _provider = arrestor.add_provider().await;
    let teammate =
        json!({ "name": "teammate", "secret": TEAMMATE_KEY, "budget": { "daily-usd": 10 } });
    let settings = json!({ "budget.key-daily-usd": 0, "budget.daily-usd": 2 });
    arrestor
        .import(json!({ "keys": [teammate], "settings": settings }))
        .await;

    // Each of these calls reserves $1.28, so the workspace has room for one at a time.
    let call = async |key, number| {
        let agent = arrestor.gateway_for(number).agent(key, "run");
        agent.chat(json!({ "max_tokens": 128_000 })).await
    };
    for _ in 0..10 {
        let capped = join_all((0..12).map(|number| call(ACME_KEY, number)));
        let (capped, teammate) = tokio::join!(capped, call(TEAMMATE_KEY, 0));
        assert_eq!(count_of(&capped, 402), 12);
        teammate.ok();
    }
}

#[tokio::test]
async fn a_callers_spend_outlasts_its_sessions_its_secret_and_its_gateway() {
    // A call reserves a little over a cent.
    let mut arrestor =
        Deployment::with(Setup::settings(json!({ "budget.key-daily-usd": 0.02 }))).await;
    let _provider = arrestor.add_provider().await;
    arrestor.add_teammate().await;
    for session in ["first", "second"] {
        arrestor.acme(session).chat(json!({})).await.ok();
    }
    let spent = "`budget.key-daily-usd` is $0.02 for 'agent': $0.0141 is spent";
    arrestor
        .acme("third")
        .chat(json!({}))
        .await
        .fails(402, spent);
    arrestor.acme("third").call("lookup").await.ok();
    arrestor.gateways[0]
        .agent(TEAMMATE_KEY, "third")
        .chat(json!({}))
        .await
        .ok();

    arrestor.admin.events("LLM_CALL_RESULT", 3).await;
    let secret = format!("{ACME_KEY}-2");
    arrestor
        .import(json!({ "keys": [{ "name": "agent", "secret": secret }] }))
        .await;
    arrestor.gateways[0].restart().await;
    let agent = arrestor.gateways[0].agent(&secret, "fourth");
    agent.chat(json!({})).await.fails(402, spent);
    arrestor.admin.events("LLM_CALL_DENIED", 2).await;
    arrestor.admin.event("BUDGET_EXCEEDED").await;

    let budget = json!({ "daily-usd": 1.0, "monthly-usd": 0.03 });
    let key = arrestor
        .admin
        .put("workspaces/acme/keys/agent", json!({ "budget": budget }))
        .await
        .ok();
    assert_eq!(key["budget"], budget);
    agent.chat(json!({})).await.ok();
    agent
        .chat(json!({}))
        .await
        .fails(402, "`budget.key-monthly-usd` is $0.03");

    let export = arrestor
        .admin
        .get("config/export?workspace_id=acme")
        .await
        .ok();
    assert_eq!(export["workspaces"][0]["keys"][0]["budget"], budget);
    assert_eq!(
        arrestor.admin.post("config/import", export).await.ok()["changes"],
        json!([])
    );
}

#[tokio::test]
async fn calls_count_on_every_plane_and_a_refused_one_does_not() {
    let settings = json!({ "budget.key-calls-per-minute": 4, "budget.key-daily-calls": 3 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let _upstreams = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    let statuses = async |session| {
        arrestor
            .acme(session)
            .on_each_plane("hi")
            .await
            .map(|reply| reply.status)
    };
    assert_eq!(statuses("first").await, [200; 3]);
    assert_eq!(statuses("second").await, [402; 3]);

    arrestor
        .configure(json!({ "budget.key-daily-calls": null }))
        .await;
    assert_eq!(statuses("third").await, [200, 429, 429]);
    // Trying again is no loop.
    for _ in 0..10 {
        arrestor
            .acme("third")
            .call("lookup")
            .await
            .refused(429, "mcp_budget_exceeded");
    }
}

#[tokio::test]
async fn every_kind_of_refusal_by_a_budget_is_announced_once() {
    let settings = json!({ "budget.session-calls": 0, "budget.daily-usd": 0 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let _provider = arrestor.add_provider().await;
    let people = Receiver::subscribe(&arrestor.admin, "people", "BUDGET_EXCEEDED").await;
    let agent = arrestor.acme("run");
    agent
        .call("lookup")
        .await
        .refused(402, "mcp_budget_exceeded");
    arrestor
        .configure(json!({ "budget.session-calls": null }))
        .await;
    // These use up the records that a session's refusals may have in a minute.
    for _ in 0..15 {
        agent
            .chat(json!({ "model": "gpt-unpriced" }))
            .await
            .fails(402, "has no price");
    }
    agent
        .chat(json!({}))
        .await
        .fails(402, "`budget.daily-usd` is $0");

    let notices = people.notices(3).await;
    let mut heard = Vec::from_iter(notices.iter().map(|notice| {
        json!([
            notice["data"]["budget"],
            notice["data"]["used"],
            notice["sessionId"]
        ])
        .to_string()
    }));
    heard.sort();
    assert_eq!(
        heard,
        [
            r#"["budget.daily-usd",0.0,null]"#,
            r#"["budget.daily-usd",null,null]"#,
            r#"["budget.session-calls",0,"run"]"#
        ]
    );
}

#[tokio::test]
async fn an_output_limit_is_lowered_to_what_the_tightest_budget_allows() {
    // Output costs a cent for 1000 tokens, so a little under 5000 fit.
    let settings = json!({ "budget.session-usd": 0.05, "budget.key-daily-usd": 1 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let provider = arrestor.add_provider().await;
    let sent_with = async |route: &str, extra: Value| {
        let agent = arrestor.acme(&uuid::Uuid::new_v4().to_string());
        Reply::to(agent.model_request(route, extra)).await.ok();
        provider.requests().await.pop().unwrap()["body"].take()
    };
    let assert_fits = |limit: &Value, most: u64| {
        assert!(
            (most - 50..most).contains(&limit.as_u64().unwrap()),
            "{limit}"
        )
    };
    let greedy = json!({ "max_tokens": 128_000 });
    arrestor
        .acme("off")
        .chat(greedy.clone())
        .await
        .refused(402, "budget_exceeded");
    arrestor
        .configure(json!({ "budget.limit-output": true, "budget.default-output-tokens": 9000 }))
        .await;

    let thinking = json!({ "max_tokens": 128_000, "thinking": { "type": "enabled", "budget_tokens": 31_999 } });
    let body = sent_with("messages", thinking).await;
    assert_fits(&body["max_tokens"], 5000);
    assert_fits(&body["thinking"]["budget_tokens"], 2500);
    let intent = arrestor.admin.event("LLM_CALL_INTENT").await;
    assert_eq!(intent["data"]["outputLimit"], body["max_tokens"]);

    let two_answers = json!({ "max_tokens": 128_000, "n": 2 });
    assert_fits(
        &sent_with("chat/completions", two_answers).await["max_tokens"],
        2500,
    );
    let no_limit = json!({ "max_tokens": null });
    assert_fits(
        &sent_with("chat/completions", no_limit).await["max_completion_tokens"],
        5000,
    );
    let response = json!({ "input": "hi", "max_output_tokens": 128_000 });
    assert_fits(
        &sent_with("responses", response).await["max_output_tokens"],
        5000,
    );
    assert_eq!(
        sent_with("chat/completions", json!({})).await["max_tokens"],
        1000
    );

    arrestor
        .configure(json!({ "budget.session-usd": 0.01 }))
        .await;
    arrestor
        .acme("under-the-floor")
        .chat(greedy)
        .await
        .refused(402, "budget_exceeded");
}
