//! Captured content: what is kept of a call, who may read it, and how it goes again.

use std::fs;

use crate::harness::*;

const STORED_PARTS: &str = "SELECT count(*) FROM captured_content";

async fn capturing(mode: &str, mut settings: Value) -> Deployment {
    settings["capture.content"] = mode.into();
    settings["agentic.loop-detection.enabled"] = false.into();
    Deployment::with(Setup::settings(settings)).await
}

async fn call(arrestor: &Deployment, session: &str, tool: &str, arguments: Value) -> Reply {
    Reply::to(arrestor.acme(session).tool_request(tool, arguments)).await
}

/// The page of the only call that has ended and matches a filter.
pub async fn only_call(admin: &Admin, filter: &str) -> Value {
    let ended = format!("calls?outcome=success,error,refused&{filter}");
    let id = admin.items(&ended, 1).await[0]["id"].take();
    admin
        .get(&format!("calls/{}", id.as_str().unwrap()))
        .await
        .ok()
}

/// The captured arguments or result of a call.
pub fn text<'a>(call: &'a Value, part: &str) -> &'a str {
    let text = call["content"][part]["text"].as_str();
    text.unwrap_or_else(|| panic!("no {part} in {call:#}"))
}

#[tokio::test]
async fn nothing_is_captured_by_default() {
    let arrestor = Deployment::start().await;
    call(&arrestor, "run", "fail", json!({ "customer": "C-17" })).await;
    let page = only_call(&arrestor.admin, "").await;
    assert_eq!(page["hasContent"], false);
    assert_eq!(arrestor.postgres.number(STORED_PARTS).await, 0);
}

#[tokio::test]
async fn tool_calls_and_hops_are_captured_whole_or_streamed_but_model_calls_are_not() {
    let arrestor = capturing("all", json!({ "capture.max-bytes": "2KiB" })).await;
    let _provider = arrestor.add_provider().await;
    let _peer = arrestor.add_peer("python").await;
    let admin = &arrestor.admin;
    for reply in arrestor.acme("run").on_each_plane("customer C-17").await {
        reply.ok();
    }
    let tool_call = only_call(admin, "plane=mcp").await;
    assert_eq!(text(&tool_call, "arguments"), r#"{"text":"customer C-17"}"#);
    assert_says(text(&tool_call, "result"), "customer C-17");
    let hop = only_call(admin, "plane=a2a").await;
    assert_says(text(&hop, "arguments"), "customer C-17");
    assert_says(text(&hop, "result"), "parts");
    assert_eq!(only_call(admin, "plane=llm").await["hasContent"], false);

    let agent = arrestor.acme("stream");
    let streamed = agent.hop_request("pricing", "SendStreamingMessage", "C-18", json!({}));
    let events = Events::of(streamed).await.rest().await;
    let hop = only_call(admin, "session_id=stream").await;
    let results = Vec::from_iter(
        events
            .iter()
            .filter_map(|event| event.get("result").cloned()),
    );
    let lines = text(&hop, "result").lines();
    assert_eq!(
        Vec::from_iter(lines.map(|line| line.parse::<Value>().unwrap())),
        results
    );

    // A native call's result is kept as the server wrote it, whether or not that came in a stream.
    arrestor
        .register("live", &arrestor.upstream.variant("streaming"))
        .await;
    for server in ["crm", "live"] {
        let client = arrestor.gateways[0].rpc(&format!("/mcp/{server}"));
        client.call("odd", json!({})).await;
        let page = only_call(admin, &format!("tool_name=odd&server_id={server}")).await;
        assert_eq!(text(&page, "result"), Upstream::ODD_RESULT);
    }

    call(&arrestor, "long", "echo", json!({ "t": "€".repeat(1000) }))
        .await
        .ok();
    let page = only_call(admin, "session_id=long").await;
    assert_has(
        &page["content"]["arguments"],
        json!({ "truncated": true, "bytes": 3008 }),
    );
    assert_eq!(text(&page, "arguments").len(), 2046);
}

#[tokio::test]
async fn errors_keeps_only_what_failed_and_as_the_content_rules_left_it() {
    let settings = json!({
        "pii.action": "redact",
        "guardrail.action": "block",
        "guardrail.patterns": ["forbidden"],
    });
    let arrestor = capturing("errors", settings).await;
    let admin = &arrestor.admin;
    let deny = json!({ "id": "no-deletes", "tools": ["delete"], "action": "deny" });
    arrestor.import(json!({ "policies": [deny] })).await;

    let arguments = json!({ "to": "ann@example.com", "order": 17 });
    for tool in ["lookup", "fail", "delete"] {
        call(&arrestor, "run", tool, arguments.clone()).await;
    }
    call(&arrestor, "run", "send", json!({ "text": "forbidden" })).await;
    call(
        &arrestor,
        "run",
        "reverse",
        json!({ "reversed": "neddibrof" }),
    )
    .await;

    assert_eq!(
        only_call(admin, "tool_name=lookup").await["hasContent"],
        false
    );
    assert_eq!(
        only_call(admin, "tool_name=send").await["hasContent"],
        false
    );
    for tool in ["fail", "delete"] {
        let page = only_call(admin, &format!("tool_name={tool}")).await;
        assert_says(text(&page, "arguments"), "[REDACTED:email]");
        assert_says(text(&page, "arguments"), "17");
        assert!(!page.to_string().contains("ann@"), "{page}");
    }
    let blocked = only_call(admin, "tool_name=reverse").await;
    assert_says(text(&blocked, "arguments"), "neddibrof");
    assert_eq!(blocked["content"]["result"], Value::Null);

    // Refusals that are only counted keep nothing, so a runaway cannot fill the spool.
    for _ in 0..40 {
        call(&arrestor, "runaway", "delete", json!({})).await;
    }
    call(&arrestor, "last", "fail", json!({})).await;
    only_call(admin, "session_id=last").await;
    let kept = format!("{STORED_PARTS} WHERE session_id = 'runaway'");
    assert!((10..=20).contains(&arrestor.postgres.number(&kept).await));
}

#[tokio::test]
async fn only_those_who_may_approve_or_kill_read_it_and_each_reading_is_on_record() {
    let arrestor = capturing("all", json!({})).await;
    let markup = "<script>alert(1)</script>";
    call(&arrestor, "run", "lookup", json!({ "note": markup }))
        .await
        .ok();
    let id = arrestor.admin.items("calls?outcome=success", 1).await[0]["id"].take();
    let id = id.as_str().unwrap();

    let mut readers = Vec::new();
    for (role, may_read) in [("viewer", false), ("reviewer", true), ("developer", true)] {
        let admin = Admin::new(&arrestor.flightdeck.url, &arrestor.admin.token(role).await);
        let page = admin.get(&format!("calls/{id}")).await.ok();
        let export = admin.get("sessions/run/export").await.ok();
        for call in [&page, &export["timeline"][0]] {
            assert_eq!(call["hasContent"], true);
            assert_eq!(
                call.to_string().contains(markup),
                may_read,
                "{role}: {call}"
            );
            if may_read {
                readers.push(json!({ "actor": format!("token:{role}"), "sessionId": "run", "data": { "callId": id } }));
            }
        }
    }
    let unread = arrestor
        .admin
        .get(&format!("calls/{id}?content=false"))
        .await;
    assert!(!unread.text.contains(markup));
    run(&mut arrestor.cli(&["sessions", "show", "run"]))
        .await
        .success();
    readers.reverse();
    assert_has(
        &arrestor.admin.events("CONTENT_READ", 4).await.into(),
        readers.into(),
    );

    assert_says(
        &run(&mut arrestor.cli(&["calls", "show", id]))
            .await
            .success(),
        markup,
    );
    let page = arrestor.console_page(&format!("call?id={id}")).await;
    assert_says(&page, "alert(1)");
    assert!(!page.contains(markup));
    arrestor.admin.events("CONTENT_READ", 6).await;
}

#[tokio::test]
async fn it_is_sealed_everywhere_and_an_erasure_reaches_what_is_still_in_a_spool() {
    let secret = "customer-number-4711";
    let mut arrestor = capturing("all", json!({})).await;
    arrestor.flightdeck.process.kill();
    for session in ["erased", "kept"] {
        call(&arrestor, session, "lookup", json!({ "customer": secret }))
            .await
            .ok();
    }
    let files = fs::read_dir(arrestor.path("g1/spool")).unwrap();
    let spool = String::from_iter(
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap_or_default()),
    );
    assert_eq!(spool.matches("capturedPart").count(), 4);
    assert!(!spool.contains(secret));

    arrestor.gateways[0].process.signal(Signal::STOP);
    arrestor.flightdeck.restart().await;
    arrestor
        .admin
        .delete("sessions/erased/content?workspace_id=acme")
        .await
        .ok();
    arrestor.gateways[0].process.signal(Signal::CONT);
    assert_eq!(
        only_call(&arrestor.admin, "session_id=erased").await["hasContent"],
        false
    );
    assert_says(
        text(
            &only_call(&arrestor.admin, "session_id=kept").await,
            "arguments",
        ),
        secret,
    );
    assert_eq!(arrestor.postgres.number(STORED_PARTS).await, 2);

    let dump = arrestor.postgres.dump().await;
    let in_hex = String::from_iter(secret.bytes().map(|byte| format!("{byte:02x}")));
    assert!(!dump.contains(secret) && !dump.contains(&in_hex));
    assert!(
        !json!(arrestor.verified_events().await)
            .to_string()
            .contains("capturedPart")
    );

    // A sealed part opens only in its own place.
    let swap = "UPDATE captured_content SET sealed = (SELECT sealed FROM captured_content WHERE part = 'result')";
    arrestor.postgres.execute(swap).await;
    assert_has(
        &only_call(&arrestor.admin, "session_id=kept").await["content"],
        json!({ "arguments": null, "unreadable": true }),
    );
}

#[tokio::test]
async fn erasing_takes_content_and_approvals_arguments_and_the_audit_still_verifies() {
    let arrestor = capturing("all", json!({ "approval.required-tools": "refund" })).await;
    let admin = &arrestor.admin;
    let refund = |amount: u32| {
        arrestor
            .acme("run")
            .begin("refund", json!({ "amount": amount }))
    };
    let approved = refund(4711);
    let ended_id = admin.pending().await;
    admin.resolve(&ended_id, "approve").await.ok();
    approved.await.unwrap().ok();
    let waiting = refund(4712);
    let open_id = admin.pending().await;
    call(&arrestor, "other", "lookup", json!({})).await.ok();
    only_call(admin, "session_id=other").await;

    for (session, workspace, advice) in [
        ("Run", "acme", "check its spelling"),
        ("run", "globex", "workspace `acme` has one"),
    ] {
        let slip = ["erase", "--session", session, "--workspace", workspace];
        assert_says(&run(&mut arrestor.cli(&slip)).await.success(), advice);
    }

    let erase = ["erase", "--session", "run", "--reason", "a customer asked"];
    let erased = run(&mut arrestor.cli(&erase)).await.success();
    assert_says(&erased, "Calls: 1, approvals: 1");
    assert_says(&erased, "keep their arguments until they end: 1");
    assert!(!erased.contains("no session"), "{erased}");
    assert_has(
        &admin.events("CONTENT_ERASED", 3).await[0],
        json!({ "actor": "owner", "sessionId": "run", "data": { "openApprovals": 1, "reason": "a customer asked" } }),
    );
    assert_eq!(
        only_call(admin, "session_id=run").await["hasContent"],
        false
    );
    assert_eq!(
        only_call(admin, "session_id=other").await["hasContent"],
        true
    );
    let ended = admin.get(&format!("approvals/{ended_id}")).await.ok();
    assert_has(
        &ended,
        json!({ "arguments": null, "argumentsErased": true, "argumentsBytes": 0 }),
    );
    let list = ["approvals", "list", "--status", "all"];
    assert_says(&run(&mut arrestor.cli(&list)).await.success(), "erased");
    assert_says(
        &arrestor
            .console_page(&format!("approval?id={ended_id}"))
            .await,
        "were erased",
    );

    // The reviewer of the open one still sees what it would send. It is erased once it has ended.
    let approval = admin.resolve(&open_id, "approve").await.ok();
    assert_eq!(approval["arguments"], json!({ "amount": 4712 }));
    waiting.await.unwrap().ok();
    admin.items("calls?session_id=run&outcome=success", 2).await;
    arrestor
        .await_count(
            "SELECT count(*) FROM approvals WHERE arguments LIKE '%471%'",
            0,
        )
        .await;
    assert_eq!(arrestor.postgres.number(STORED_PARTS).await, 2);

    run(&mut arrestor.cli(&["erase"]))
        .await
        .fails(2, "--session");
    run(&mut arrestor.cli(&["erase", "--all"]))
        .await
        .fails(1, "--workspace");
    admin
        .delete("workspaces/acne/content")
        .await
        .fails(404, "acne");
    run(&mut arrestor.cli(&["erase", "--all", "--workspace", "acme"]))
        .await
        .success();
    assert_eq!(arrestor.postgres.number(STORED_PARTS).await, 0);
    arrestor.verified_events().await;

    call(&arrestor, "run", "later", json!({})).await.ok();
    assert_eq!(
        only_call(admin, "tool_name=later").await["hasContent"],
        true
    );
}

#[tokio::test]
async fn content_expires_after_a_week_and_approvals_arguments_only_if_that_is_set() {
    let mut arrestor = capturing("all", json!({ "approval.required-tools": "refund" })).await;
    let held = arrestor
        .acme("old")
        .begin("refund", json!({ "amount": 40 }));
    let approval_id = arrestor.admin.pending().await;
    arrestor.admin.resolve(&approval_id, "approve").await.ok();
    held.await.unwrap().ok();
    call(&arrestor, "recent", "lookup", json!({})).await.ok();
    arrestor.await_count(STORED_PARTS, 4).await;

    let days_pass = "UPDATE captured_content
            SET captured_at = now() - CASE session_id WHEN 'old' THEN 8 ELSE 6 END * interval '1 day';
        UPDATE approvals SET requested_at = requested_at - interval '8 days'";
    arrestor.postgres.execute(days_pass).await;
    arrestor.flightdeck.restart().await;
    arrestor.await_count(STORED_PARTS, 2).await;
    let route = format!("approvals/{approval_id}");
    assert_eq!(
        arrestor.admin.get(&route).await.ok()["argumentsErased"],
        false
    );

    arrestor
        .configure(json!({ "retention.content": "2s" }))
        .await;
    arrestor.await_count(STORED_PARTS, 0).await;
    let is_erased = async || arrestor.admin.get(&route).await.ok()["argumentsErased"] == true;
    until("the arguments to expire", is_erased).await;
    arrestor.admin.items("calls", 2).await;
    arrestor.verified_events().await;
}
