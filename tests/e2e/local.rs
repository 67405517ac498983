//! Local calls across gateways, and on the record. `tests/agents` tries them with real clients.

use axum::Json;
use axum::routing::post;
use reqwest::RequestBuilder;
use uuid::Uuid;

use crate::capture::{only_call, text};
use crate::harness::pods::{self, PATIENT};
use crate::harness::*;

fn recommended() -> Value {
    json!({ "local-tools.mode": "enforce", "session.when-missing": "conversation" })
}

/// A model that asks for the calls in the request's `ask`, each of which is a name and its arguments.
async fn answer(Json(request): Json<Value>) -> Json<Value> {
    let call = |asked: &Value| {
        let function = json!({ "name": asked[0], "arguments": asked[1].to_string() });
        json!({ "id": format!("call_{}x", Uuid::new_v4().simple()), "type": "function", "function": function })
    };
    let calls = Value::from_iter(request["ask"].as_array().unwrap().iter().map(call));
    let message = json!({ "role": "assistant", "content": "Working.", "tool_calls": calls });
    Json(json!({ "choices": [{ "index": 0, "message": message, "finish_reason": "tool_calls" }] }))
}

async fn add_model(arrestor: &Deployment) {
    let url = serve(axum::Router::new().route("/chat/completions", post(answer))).await;
    let provider = json!({ "id": "p", "api": "openai", "url": url, "models": ["*"] });
    arrestor.import(json!({ "providers": [provider] })).await;
}

async fn deployment(settings: Value) -> Deployment {
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    add_model(&arrestor).await;
    arrestor
}

/// An agent that names no session, and sends each request to the next gateway.
struct Run<'a> {
    gateways: &'a [Server],
    request_count: usize,
    messages: Vec<Value>,
}

impl<'a> Run<'a> {
    fn new(arrestor: &'a Deployment) -> Self {
        Self {
            gateways: &arrestor.gateways,
            request_count: 0,
            messages: vec![json!({ "role": "user", "content": "Go" })],
        }
    }

    fn post(&mut self, route: &str, body: Value) -> RequestBuilder {
        self.request_count += 1;
        let url = &self.gateways[self.request_count % self.gateways.len()].url;
        client()
            .post(format!("{url}{route}"))
            .bearer_auth(ACME_KEY)
            .json(&body)
    }

    fn request(&mut self, calls: Value) -> RequestBuilder {
        let body = json!({ "model": "m", "messages": self.messages, "ask": calls });
        self.post("/v1/chat/completions", body)
    }

    /// Adds an answer to the conversation, with this result for each call. Returns its message.
    fn take(&mut self, reply: Reply, result: &str) -> Value {
        let message = reply.ok()["choices"][0]["message"].take();
        self.messages.push(message.clone());
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            self.messages
                .push(json!({ "role": "tool", "tool_call_id": call["id"], "content": result }));
        }
        message
    }

    /// Returns the refusal's sentence, if the call was taken out.
    async fn turn(&mut self, tool: &str, arguments: Value, result: &str) -> Option<String> {
        let reply = Reply::to(self.request(json!([[tool, arguments]]))).await;
        let message = self.take(reply, result);
        let sentence = message["content"].as_str().unwrap().to_owned();
        message["tool_calls"].is_null().then_some(sentence)
    }

    fn mcp_call(&mut self, server: &str, tool: &str, arguments: Value) -> RequestBuilder {
        let body = json!({ "name": tool, "arguments": arguments });
        self.post(&format!("/mcp/{server}/tools/call"), body)
    }

    /// Has the model ask for a call, which a reviewer approves.
    async fn approved_turn(&mut self, admin: &Admin, tool: &str, arguments: Value) -> String {
        let held = tokio::spawn(Reply::to(self.request(json!([[tool, arguments]]))));
        let approval_id = admin.pending().await;
        admin.resolve(&approval_id, "approve").await.ok();
        let message = self.take(held.await.unwrap(), "done");
        assert_eq!(message["tool_calls"][0]["function"]["name"], tool);
        approval_id
    }
}

async fn only_session(admin: &Admin) -> Value {
    admin.items("sessions", 1).await.remove(0)
}

/// One conversation loops, is told to go on, uses an approved MCP tool, and is killed.
async fn follow_a_conversation_across_gateways(arrestor: &Deployment) {
    add_model(arrestor).await;
    arrestor
        .configure(json!({ "approval.required-tools": "refund" }))
        .await;
    let admin = &arrestor.admin;
    let mut run = Run::new(arrestor);
    let ls = json!({ "command": "ls" });
    for _ in 0..4 {
        assert_eq!(run.turn("bash", ls.clone(), "a").await, None);
    }
    assert_says(
        &run.turn("bash", ls.clone(), "a").await.unwrap(),
        "called 5 times",
    );
    run.messages
        .push(json!({ "role": "user", "content": "Go on" }));
    assert_eq!(run.turn("bash", ls, "a").await, None);

    let approval_id = run
        .approved_turn(admin, "m_crm__refund", json!({ "amount": 10.0 }))
        .await;
    Reply::to(run.mcp_call("crm", "refund", json!({ "amount": 10 })))
        .await
        .ok();
    assert_eq!(run.turn("job", json!({}), "started").await, None);
    admin.items("approvals", 1).await;

    let results = admin.events("LOCAL_TOOL_RESULT", 6).await;
    admin.events("LOCAL_TOOL_INTENT", 7).await;
    let mcp_row = admin.items("mcp/tool-calls", 1).await.remove(0);
    let session_id = results[0]["sessionId"].as_str().unwrap();
    assert_has(
        &mcp_row,
        json!({ "sessionId": session_id, "approvalId": approval_id }),
    );
    admin.event("AGENT_LOOP_DETECTED").await;
    let rows = admin.items("local/tool-calls", 7).await;
    assert_eq!(
        Value::from_iter(rows.iter().rev().map(|row| row["outcome"].clone())),
        json!([
            "success", "success", "success", "success", "refused", "success", null
        ])
    );
    admin.events("LLM_CALL_RESULT", 8).await;
    let counts =
        json!({ "localToolCallCount": 7, "toolCallCount": 1, "callCount": 9, "refusedCount": 0 });
    assert_has(&only_session(admin).await, counts);

    admin.kill(session_id).await;
    Reply::to(run.mcp_call("crm", "job", json!({})))
        .await
        .refused(403, "mcp_session_killed");
    Reply::to(run.request(json!([])))
        .await
        .refused(403, "session_killed");
    assert_eq!(arrestor.upstream.count(), 1);
    assert_eq!(
        Run::new(arrestor).turn("job", json!({}), "started").await,
        None
    );
}

#[tokio::test]
async fn a_conversation_is_one_session_on_three_raft_gateways() {
    let setup = Setup {
        settings: recommended(),
        ..pods::patient()
    };
    follow_a_conversation_across_gateways(&pods::plain_cluster(setup).await).await;
}

#[tokio::test]
async fn a_conversation_is_one_session_on_two_redis_gateways() {
    let setup = Setup {
        config: PATIENT,
        settings: recommended(),
        gateways: 0,
    };
    let mut arrestor = Deployment::with(setup).await;
    let redis = RedisServer::start(&arrestor, free_port());
    let url = format!("redis://:hunter2@127.0.0.1:{}", redis.port);
    for name in ["g1", "g2"] {
        let gateway = arrestor.spawn_gateway(name, &[("ARRESTOR_REDIS_URL", &url)]);
        gateway.await_status("/readyz", 200).await;
        arrestor.gateways.push(gateway);
    }
    follow_a_conversation_across_gateways(&arrestor).await;
}

#[tokio::test]
async fn a_conversation_keeps_its_session_and_results_when_the_cluster_is_slow() {
    let setup = Setup {
        config: "gateway.agentic.loop-detection.cluster-timeout: 1ms",
        ..Setup::settings(recommended())
    };
    let arrestor = pods::plain_cluster(setup).await;
    add_model(&arrestor).await;
    let converse = async |_| {
        let mut run = Run::new(&arrestor);
        for turn in 0..6 {
            assert_eq!(run.turn("step", json!({ "turn": turn }), "ok").await, None);
        }
    };
    futures_util::future::join_all((0..8).map(converse)).await;
    let mut fallbacks = 0;
    for gateway in &arrestor.gateways {
        fallbacks += metric(&gateway.url, pods::FALLBACKS).await;
    }
    assert!(fallbacks > 0, "the cluster was never too slow");
    arrestor.admin.events("LOCAL_TOOL_INTENT", 48).await;
    arrestor.admin.items("sessions", 8).await;
    arrestor.admin.events("LOCAL_TOOL_RESULT", 40).await;
}

#[tokio::test]
async fn conversations_that_were_refused_alike_stay_apart_and_a_sub_agent_stays_with_its_parent() {
    let arrestor = deployment(recommended()).await;
    let rule = json!({ "id": "no-wipe", "tools": ["wipe"], "action": "deny" });
    arrestor.import(json!({ "policies": [rule] })).await;
    let mut runs = [Run::new(&arrestor), Run::new(&arrestor)];
    for run in &mut runs {
        assert!(run.turn("wipe", json!({}), "").await.is_some());
        run.messages
            .push(json!({ "role": "user", "content": "Go on" }));
    }
    for run in &mut runs {
        assert_eq!(run.turn("look", json!({}), "").await, None);
    }
    arrestor.admin.events("LOCAL_TOOL_INTENT", 2).await;
    let sessions = arrestor.admin.items("sessions", 2).await;
    assert!(
        sessions
            .iter()
            .all(|session| session["localToolCallCount"] == 2)
    );

    arrestor.admin.kill("parent").await;
    let request = Run::new(&arrestor)
        .request(json!([]))
        .header("x-session-id", "child");
    Reply::to(request.header("x-parent-session-id", "parent"))
        .await
        .refused(403, "session_killed");
}

#[tokio::test]
async fn each_sub_agent_has_a_loop_history_of_its_own() {
    let arrestor = deployment(recommended()).await;
    let finish_reason = async |agent: u32| {
        let request = Run::new(&arrestor).request(json!([["status", {}]]));
        let request = request.header("x-claude-code-session-id", "run");
        let reply = Reply::to(request.header("x-claude-code-agent-id", agent)).await;
        reply.ok()["choices"][0]["finish_reason"].take()
    };
    for agent in [1, 2, 3, 4, 5, 6, 1, 1, 1] {
        assert_eq!(finish_reason(agent).await, "tool_calls");
    }
    assert_eq!(finish_reason(1).await, "stop");
    assert_eq!(
        arrestor.admin.event("AGENT_LOOP_DETECTED").await["sessionId"],
        "run"
    );
}

#[tokio::test]
async fn a_local_approval_releases_one_mcp_call_and_only_the_one_that_was_shown() {
    let arrestor = deployment(recommended()).await;
    let settings =
        json!({ "approval.required-tools": "lookup_invoice", "approval.max-hold-seconds": 30 });
    arrestor.configure(settings).await;
    arrestor.register("prod", &arrestor.upstream.url).await;
    let admin = &arrestor.admin;
    let mut run = Run::new(&arrestor);
    let first = json!({ "id": 1 });
    let second = json!({ "id": 2 });
    run.approved_turn(admin, "mcp__crm__lookup_invoice", first.clone())
        .await;
    // Both servers list this tool, so its bare name says neither.
    run.messages.pop();
    run.approved_turn(admin, "lookup_invoice", second.clone())
        .await;

    arrestor
        .configure(json!({ "approval.max-hold-seconds": 0 }))
        .await;
    for (server, arguments, status) in [
        ("prod", first.clone(), 409),
        ("crm", json!({ "id": 3 }), 409),
        ("crm", second, 409),
        ("crm", first.clone(), 200),
        ("crm", first, 409),
    ] {
        let reply = Reply::to(run.mcp_call(server, "lookup_invoice", arguments)).await;
        assert_eq!(reply.status, status, "{}", reply.text);
    }
    assert_eq!(arrestor.upstream.count(), 1);
}

#[tokio::test]
async fn a_kill_during_a_hold_stops_the_calls_beside_it_and_a_used_grant_stays_on_record() {
    let arrestor = deployment(recommended()).await;
    arrestor
        .configure(json!({ "approval.required-tools": "pay*" }))
        .await;
    let admin = &arrestor.admin;
    let calls = json!([["look", {}], ["pay_one", {}], ["pay_two", {}]]);
    let held = tokio::spawn(Reply::to(Run::new(&arrestor).request(calls)));
    let approval = admin.items("approvals?status=pending", 2).await.remove(0);
    admin
        .resolve(approval["id"].as_str().unwrap(), "approve")
        .await
        .ok();
    let granted = "mcp_approval_granted_total";
    until("the claim", async || {
        metric(&arrestor.gateways[0].url, granted).await == 1
    })
    .await;
    admin.kill(approval["sessionId"].as_str().unwrap()).await;

    let choice = held.await.unwrap().ok()["choices"][0].take();
    assert_has(
        &choice,
        json!({ "finish_reason": "stop", "message": { "tool_calls": null } }),
    );
    let rows = admin.items("local/tool-calls", 3).await;
    assert!(
        rows.iter().all(|row| row["code"] == "local_session_killed"),
        "{rows:#?}"
    );
    assert!(rows.iter().any(|row| row["approvalId"] == approval["id"]));
}

#[tokio::test]
async fn a_killed_conversation_stays_killed_after_an_answer_that_was_cut_short() {
    let arrestor = deployment(recommended()).await;
    let mut run = Run::new(&arrestor);
    let reply = Reply::to(run.request(json!([]))).await;
    run.take(reply, "");
    let session = only_session(&arrestor.admin).await;
    arrestor
        .admin
        .kill(session["sessionId"].as_str().unwrap())
        .await;

    for (role, text) in [("user", "More"), ("assistant", "Wor"), ("user", "Go on")] {
        run.messages
            .push(json!({ "role": role, "content": [{ "type": "text", "text": text }] }));
    }
    Reply::to(run.request(json!([])))
        .await
        .refused(403, "session_killed");
}

#[tokio::test]
async fn the_retry_of_a_first_request_joins_the_approval_that_its_client_left() {
    let arrestor = deployment(recommended()).await;
    arrestor
        .configure(json!({ "approval.required-tools": "pay" }))
        .await;
    let admin = &arrestor.admin;
    let request = || Run::new(&arrestor).request(json!([["pay", {}]]));
    let left = tokio::spawn(Reply::to(request()));
    let approval_id = admin.pending().await;
    left.abort();
    let held = async || metric(&arrestor.gateways[0].url, "arrestor_held_calls").await;
    until("the hold to end", async || held().await == 0).await;

    admin.resolve(&approval_id, "approve").await.ok();
    assert_eq!(
        Reply::to(request()).await.ok()["choices"][0]["finish_reason"],
        "tool_calls"
    );
    admin.items("approvals", 1).await;
}

#[tokio::test]
async fn a_read_only_mcp_tool_may_poll_through_a_model() {
    let arrestor = deployment(recommended()).await;
    let mut run = Run::new(&arrestor);
    for percent in 0..8 {
        let status = format!("{percent}%");
        assert_eq!(run.turn("m_job_status", json!({}), &status).await, None);
        Reply::to(run.mcp_call("crm", "job_status", json!({})))
            .await
            .ok();
    }
}

#[tokio::test]
async fn a_failing_refund_with_fresh_keys_is_stopped_on_both_planes() {
    let mut settings = recommended();
    settings["agentic.loop-detection.match"] = "progress".into();
    let arrestor = deployment(settings).await;
    let failure = "Exit code: 1\nWall time: 0 seconds\nOutput:\ndeclined";
    let ignoring = json!({ "agentic.loop-detection.ignore-arguments": ["key"] });

    for (settings, allowed, loop_type) in [(json!({}), 10, "stall"), (ignoring, 2, "repetition")] {
        arrestor.configure(settings).await;
        let agent = arrestor.acme(loop_type);
        let mut run = Run::new(&arrestor);
        for key in 0..=allowed {
            let arguments = json!({ "meta": { "key": key } });
            let reply = Reply::to(agent.tool_request("decline", arguments.clone())).await;
            let sentence = run.turn("refund", arguments, failure).await;
            assert_eq!(sentence.is_some(), key == allowed, "{loop_type} {key}");
            if key < allowed {
                reply.ok();
            } else {
                assert_eq!(
                    reply.refused(429, "mcp_agent_loop_detected")["loop_type"],
                    loop_type
                );
            }
        }
    }
    let stalls = r#"mcp_agent_loop_detected_total{loop_type="stall"}"#;
    assert_eq!(metric(&arrestor.gateways[0].url, stalls).await, 2);
}

#[tokio::test]
async fn by_default_rules_only_tell_what_they_would_do_and_a_replay_agrees() {
    let arrestor = deployment(json!({ "session.when-missing": "conversation" })).await;
    let rule = json!({ "id": "no-shell", "tools": ["Bash"], "action": "deny" });
    let settings = json!({ "budget.session-calls": 6 });
    let fleet =
        json!({ "workspaces": [{ "id": "acme", "settings": settings, "policies": [rule] }] });
    let admin = &arrestor.admin;
    let report = admin.post("config/import", fleet).await.ok();
    assert_says(
        &report["notes"].to_string(),
        "policy `no-shell` names the tool `Bash`",
    );
    assert_says(
        &arrestor.console_page("policies?workspace_id=acme").await,
        "Check this rule",
    );

    let mut run = Run::new(&arrestor);
    for _ in 0..6 {
        assert_eq!(
            run.turn("Bash", json!({ "command": "ls" }), "a").await,
            None
        );
    }
    admin.events("LOCAL_TOOL_INTENT", 6).await;
    admin.events("POLICY_OBSERVED", 6).await;
    let loops = admin.events("AGENT_LOOP_DETECTED", 2).await;
    assert_has(
        &loops[0]["data"],
        json!({ "plane": "local", "observed": true }),
    );

    let enforce = json!({ "local-tools.mode": "enforce" });
    let replay = |settings| admin.post("replay?workspace_id=acme", json!({ "settings": settings }));
    assert_has(
        &replay(json!({})).await.ok(),
        json!({ "items": [], "calls": 12 }),
    );
    assert_has(
        &replay(enforce.clone()).await.ok(),
        json!({ "items": [{ "refusedAt": 10 }] }),
    );
    let ignoring = json!({ "agentic.loop-detection.ignore-arguments": "key" });
    replay(ignoring)
        .await
        .fails(400, "the audit keeps no arguments");

    arrestor.configure(enforce).await;
    admin.items("workspaces/acme/idle-rules", 0).await;
}

#[tokio::test]
async fn a_rule_on_a_tool_is_noted_once_every_server_has_listed_without_it() {
    let arrestor = deployment(json!({ "approval.required-tools": "lookup_invoice, wipe" })).await;
    arrestor.admin.items("workspaces/acme/idle-rules", 0).await;
    let list = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/list" });
    Reply::to(Run::new(&arrestor).post("/mcp/crm", list))
        .await
        .ok();
    let notes = arrestor.admin.items("workspaces/acme/idle-rules", 1).await;
    assert_says(notes[0]["note"].as_str().unwrap(), "names the tool `wipe`");
}

#[tokio::test]
async fn a_result_that_does_not_come_is_unknown_and_a_late_one_replaces_that() {
    let mut arrestor = deployment(recommended()).await;
    let admin = arrestor.admin.clone();
    let mut run = Run::new(&arrestor);
    run.turn("slow", json!({}), "done").await;
    admin.items("local/tool-calls", 1).await;
    let age = "UPDATE calls SET started_at = started_at - interval '61 minutes'";
    arrestor.postgres.execute(age).await;
    assert_eq!(
        admin.event("LOCAL_TOOL_RESULT").await["data"]["outcome"],
        "unknown"
    );

    run.turn("forgotten", json!({}), "done").await;
    arrestor.gateways[0].process.signal(Signal::TERM);
    admin.events("LOCAL_TOOL_RESULT", 3).await;
    let rows = admin.items("local/tool-calls", 2).await;
    assert_has(
        &rows.into(),
        json!([{ "outcome": "unknown" }, { "outcome": "success" }]),
    );
    assert_has(
        &only_session(&admin).await,
        json!({ "errorCount": 0, "localToolCallCount": 2 }),
    );
}

#[tokio::test]
async fn run_points_a_command_at_the_gateway_and_keeps_the_admin_token_from_it() {
    let start = |flags: &[&str]| {
        let mut command = arrestor();
        command
            .arg("run")
            .args(flags)
            .args(["--", "/bin/sh", "-c", "env; exit 7"]);
        command
            .env("ARRESTOR_TOKEN", "admin-secret")
            .env("CLAUDE_CODE_USE_BEDROCK", "1");
        command.env("OPENCODE_CONFIG_CONTENT", r#"{"model":"mine"}"#);
        command
    };
    let outcome = run(&mut start(&[
        "--gateway",
        "https://gw.example/v1/",
        "--key",
        "k",
    ]))
    .await;
    assert_eq!(outcome.code, Some(7));
    for line in [
        "ANTHROPIC_BASE_URL=https://gw.example\n",
        "OPENAI_BASE_URL=https://gw.example/v1\n",
    ] {
        assert_says(&outcome.stdout, line);
    }
    assert_says(&outcome.stdout, r#""model":"mine""#);
    assert!(!outcome.stdout.contains("admin-secret") && !outcome.stdout.contains("BEDROCK"));

    let help = run(arrestor().args(["run", "--help"])).await.success();
    let names = outcome
        .stdout
        .lines()
        .filter_map(|line| line.split('=').next());
    for name in names.filter(|name| name.contains('_') && name.len() > 1) {
        assert_says(&help, name);
    }
    assert_says(&run(&mut start(&[])).await.stderr, "a key is needed");
    assert_says(
        &run(&mut start(&["--key", "aro_1"])).await.stderr,
        "an agent must not get",
    );
    let mistyped = run(&mut start(&["--key", "k", "--gateway", "gw:8080"])).await;
    assert_says(&mistyped.stderr, "--gateway must look like");
}

#[tokio::test]
async fn local_loops_and_failures_count_toward_pausing_their_caller() {
    const DECLINED: &str = "An error occurred while running the tool. Please try again.";
    let mut settings = recommended();
    settings["agentic.loop-detection.pause-key-after"] = 2.into();
    let arrestor = deployment(settings).await;
    let assert_paused_and_resume = async || {
        let next_run = Reply::to(Run::new(&arrestor).request(json!([]))).await;
        next_run.refused(403, "key_paused");
        arrestor
            .admin
            .act("workspaces/acme/keys/agent/resume")
            .await
            .ok();
    };

    for _ in 0..2 {
        let mut run = Run::new(&arrestor);
        while run
            .turn("Bash", json!({ "command": "ls" }), "a")
            .await
            .is_none()
        {}
    }
    assert_paused_and_resume().await;

    // Each run has a new session and new arguments, and reports its one failure.
    for order in 0..8 {
        let mut run = Run::new(&arrestor);
        let refund = run
            .turn("refund", json!({ "order": order }), DECLINED)
            .await;
        assert_eq!(refund, None);
        Reply::to(run.request(json!([]))).await.ok();
    }
    let sentence = Run::new(&arrestor).turn("refund", json!({}), "").await;
    assert_says(&sentence.unwrap(), "is paused");
    assert_paused_and_resume().await;
}

#[tokio::test]
async fn an_error_that_the_gateway_gave_an_mcp_call_is_no_failure_of_its_local_call() {
    let mut settings = recommended();
    settings["agentic.loop-detection.pause-key-after-failures"] = 1.into();
    let arrestor = deployment(settings).await;
    let mut run = Run::new(&arrestor);
    let told_to_wait = "An error occurred while running the tool. Call again in 1 s";
    for order in 0..3 {
        let arguments = json!({ "order": order });
        let refusal = run.turn("busy", arguments.clone(), told_to_wait).await;
        assert_eq!(refusal, None);
        let reply = Reply::to(run.mcp_call("crm", "busy", arguments)).await;
        reply.fails(502, "Call again in 1 s");
    }
}

#[tokio::test]
async fn local_calls_are_captured_with_the_results_that_their_client_reports() {
    let failure = "Exit code: 1\nOutput: no mailbox ann@example.com";
    for (local_mode, capture) in [
        ("observe", "all"),
        ("enforce", "all"),
        ("enforce", "errors"),
    ] {
        let arrestor = deployment(json!({
            "local-tools.mode": local_mode,
            "session.when-missing": "conversation",
            "capture.content": capture,
            "pii.action": "redact",
        }))
        .await;
        let mut run = Run::new(&arrestor);
        run.turn("read", json!({ "path": "a.txt" }), "the text of a")
            .await;
        run.turn("mail", json!({ "order": 17 }), failure).await;
        run.turn("finish", json!({}), "").await;

        let failed = only_call(&arrestor.admin, "tool_name=mail").await;
        assert_eq!(text(&failed, "arguments"), r#"{"order":17}"#);
        assert_says(text(&failed, "result"), "no mailbox [REDACTED:email]");
        let read = only_call(&arrestor.admin, "tool_name=read").await;
        if capture == "all" {
            assert_eq!(text(&read, "arguments"), r#"{"path":"a.txt"}"#);
            assert_eq!(text(&read, "result"), "the text of a");
        } else {
            assert_eq!(read["hasContent"], false);
        }
    }
}
