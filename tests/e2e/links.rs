//! Approve and deny links, and the clients that wait for them.

use reqwest::Method;

use crate::harness::*;

async fn with_webhook(gateways: usize) -> (Deployment, Receiver) {
    let settings = json!({ "approval.required-tools": "payment_refund" });
    let arrestor = Deployment::with(Setup {
        gateways,
        ..Setup::settings(settings)
    })
    .await;
    let receiver = Receiver::subscribe(&arrestor.admin, "ops", "MCP_APPROVAL_REQUESTED").await;
    (arrestor, receiver)
}

async fn visit(method: Method, link: &str) -> Reply {
    Reply::to(client().request(method, link)).await
}

#[tokio::test]
async fn the_typescript_client_times_out_retries_and_gets_its_result_after_a_link_is_used() {
    let (arrestor, receiver) = with_webhook(2).await;
    let _server = sdk_server(&arrestor, "python").await;
    let balancer = Balancer::over(&arrestor.gateways).await;
    let clients = [
        (Sdk::TypeScript1, "/mcp/crm", "payment_refund"),
        (Sdk::TypeScript2("auto"), "/mcp", "crm__payment_refund"),
    ];
    for (done, (sdk, route, name)) in clients.into_iter().enumerate() {
        let (mut client, _) = sdk
            .connect(&format!("{}{route}", balancer.url), Some(name))
            .await;
        let mut call = json!({ "name": name, "arguments": { "invoice_id": "INV-1", "amount": 40 }, "timeoutMs": 500 });
        for _ in 0..6 {
            assert_eq!(client.ask(call.clone()).await, json!({ "timeout": true }));
        }
        let [approve, _] = receiver.links(done + 1).await;
        assert_eq!(visit(Method::POST, &approve).await.status, 200);

        call["timeoutMs"] = 50_000.into();
        assert_says(&client.ask(call).await["result"].to_string(), "refunded 40");
        assert_eq!(executed(&arrestor, "payment_refund"), done + 1);
        arrestor.admin.items("approvals", done + 1).await;
    }
}

#[tokio::test]
async fn a_scanner_decides_nothing_and_a_link_decides_once() {
    let (arrestor, receiver) = with_webhook(1).await;
    let (admin, held) = (
        &arrestor.admin,
        arrestor.acme("run").begin("payment_refund", json!({})),
    );
    let [approve, deny] = receiver.links(1).await;
    for link in [&approve, &deny] {
        for method in [Method::GET, Method::HEAD] {
            assert_eq!(visit(method, link).await.status, 200);
        }
    }
    // The signature of one link, on what the other one says.
    let signed = approve.find("/links/").unwrap() + "/links/".len() + 42;
    for forged in [
        format!("{}{}", &deny[..signed], &approve[signed..]),
        approve[..approve.len() - 4].into(),
    ] {
        assert_eq!(visit(Method::POST, &forged).await.status, 404);
    }
    let id = admin.pending().await;
    assert_eq!(receiver.notices(1).await[0]["data"]["eventId"], id);

    Reply::to(client().post(&deny).json(&json!({ "reason": "not today" })))
        .await
        .ok();
    assert_eq!(visit(Method::POST, &approve).await.status, 409);
    let refused = held.await.unwrap();
    refused.fails(403, "not today");
    let decided =
        json!({ "actor": "link:ops", "data": { "channel": "link", "reason": "not today" } });
    let event = admin.event("MCP_APPROVAL_DENIED").await;
    assert_has(&event, decided);
    assert!(event["data"]["waitedMs"].as_u64().unwrap() > 0);

    let kept = [
        refused.text,
        arrestor.flightdeck.process.log(),
        arrestor.gateways[0].process.log(),
        arrestor.export("audit.jsonl", &[]).await.concat(),
        admin
            .get("workspaces/acme/webhooks/ops/deliveries")
            .await
            .text,
        admin.get("workspaces/acme/webhooks").await.text,
        admin.get("config/export").await.text,
    ];
    for secret in [
        &approve[signed - 42..signed],
        &deny[signed - 42..signed],
        "secret-path",
        Receiver::SECRET,
    ] {
        assert!(!kept.concat().contains(secret), "{secret}");
    }
}

#[tokio::test]
async fn a_link_ends_with_its_approval_and_links_can_be_turned_off() {
    let (arrestor, receiver) = with_webhook(1).await;
    let _held = arrestor.acme("a").begin("payment_refund", json!({}));
    let [earlier, _] = receiver.links(1).await;
    arrestor
        .configure(json!({ "approval.timeout-seconds": 1 }))
        .await;
    arrestor
        .acme("b")
        .call("payment_refund")
        .await
        .refused(408, "mcp_approval_timeout");
    assert_eq!(
        visit(Method::POST, &receiver.links(2).await[0])
            .await
            .status,
        410
    );

    arrestor.configure(json!({ "approval.links": "off" })).await;
    assert_eq!(visit(Method::POST, &earlier).await.status, 403);
    let _held = arrestor.acme("c").begin("payment_refund", json!({}));
    assert_has(
        &receiver.notices(3).await[2],
        json!({ "sessionId": "c", "data": { "approveUrl": null } }),
    );
    assert_eq!(arrestor.upstream.count(), 0);
}

#[tokio::test]
async fn a_person_reads_the_call_as_text_and_approves_it_on_a_phone() {
    let (arrestor, receiver) = with_webhook(1).await;
    let (markup, long) = ("<img src=x onerror=alert(1)>", "w".repeat(200));
    let held = arrestor.acme(&long).begin(
        "payment_refund",
        json!({ "amount": 40, "note": markup, "ref": long }),
    );
    let [approve, _] = receiver.links(1).await;

    let mut phone = Driven::browser(&["--phone"]);
    let page = phone.ask(json!({ "goto": approve })).await;
    assert_has(
        &page,
        json!({ "status": 200, "overflows": false, "problems": [] }),
    );
    for words in ["Approve this call?", "payment_refund", "amount\n40", markup] {
        assert_says(page["text"].as_str().unwrap(), words);
    }
    phone
        .ask(json!({ "fill": "Reason (optional)", "value": "geprüft & ok" }))
        .await;
    let page = phone.ask(json!({ "click": "Approve" })).await;
    assert_has(
        &page,
        json!({ "title": "Approved · Arrestor", "problems": [] }),
    );
    held.await.unwrap().ok();
    assert_eq!(
        arrestor.admin.event("MCP_APPROVAL_GRANTED").await["data"]["reason"],
        "geprüft & ok"
    );
}
