//! The console, in a real browser.

use reqwest::Method;

use crate::harness::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>\"'";
const PAGES: [&str; 10] = [
    "",
    "sessions",
    "approvals",
    "approvals/history",
    "calls",
    "calls?plane=llm",
    "calls?plane=a2a",
    "audit",
    "settings",
    "connections",
];

/// Fails on any script error or breach of the content security policy, and returns the page's text.
async fn act(browser: &mut Driven, command: Value) -> String {
    let page = browser.ask(command.clone()).await;
    assert_has(&page, json!({ "problems": [], "overflows": false }));
    page["text"].as_str().unwrap().into()
}

async fn click(browser: &mut Driven, name: &str, then: &str) -> String {
    act(browser, json!({ "click": name })).await;
    act(browser, json!({ "waitFor": then })).await
}

async fn with_single_sign_on() -> (Deployment, Fixture) {
    let config = "oidc.roles: { oncall: 'admin:acme', auditors: 'viewer:acme' }";
    let mut arrestor = Deployment::with(Setup {
        config,
        ..Setup::settings(json!({ "approval.required-tools": "refund*" }))
    })
    .await;
    let provider = Fixture::start(|port| {
        let mut command = node("oidc_provider.mjs");
        command.args([
            "--port",
            port,
            "--redirect",
            &format!("{}/sign-in/callback", arrestor.flightdeck.url),
        ]);
        command
    })
    .await;
    let flags = [
        "--oidc-issuer",
        &provider.at(""),
        "--oidc-client-id",
        "arrestor",
        "--oidc-client-secret",
        "client-secret",
    ];
    arrestor.flightdeck.process.command.args(flags);
    arrestor.flightdeck.restart().await;
    (arrestor, provider)
}

async fn sign_in_as(browser: &mut Driven, login: &str) -> String {
    click(browser, "Continue with single sign-on", "Login").await;
    act(browser, json!({ "fill": "Login", "value": login })).await;
    click(browser, "Continue", "Arrestor").await
}

#[tokio::test]
async fn a_person_signs_in_approves_a_call_and_kills_a_session_and_the_gateway_obeys() {
    let (arrestor, _provider) = with_single_sign_on().await;
    let (url, agent, mut browser) = (
        &arrestor.flightdeck.url,
        arrestor.acme(MARKUP),
        Driven::browser(&[]),
    );
    agent.call(MARKUP).await.ok();
    arrestor.admin.event("MCP_TOOL_RESULT").await;
    act(&mut browser, json!({ "goto": format!("{url}/approvals") })).await;
    assert_says(
        &sign_in_as(&mut browser, "oncall").await,
        "Nothing waits for a decision",
    );

    // The queue fills by itself.
    let held = agent.begin(
        "refund<b>",
        json!({ "note": "</pre><script>alert(1)</script>" }),
    );
    let queue = act(&mut browser, json!({ "waitFor": "refund<b>" })).await;
    assert_eq!(queue.matches(MARKUP).count(), 2, "{queue}");
    assert_says(&queue, "</pre><script>alert(1)</script>");
    act(
        &mut browser,
        json!({ "fill": "Reason", "value": "checked" }),
    )
    .await;
    click(&mut browser, "Approve", "Decided.").await;
    held.await.unwrap().ok();
    let decided = json!({ "actor": "user:oncall@example.com", "data": { "channel": "console", "reason": "checked" } });
    assert_has(&arrestor.admin.event("MCP_APPROVAL_GRANTED").await, decided);

    assert_says(
        &click(&mut browser, "Overview", "most errors").await,
        MARKUP,
    );
    click(&mut browser, "Kill session", "Killed. Confirmed by g1.").await;
    agent
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
    click(&mut browser, MARKUP, "DENY 403").await;
    click(&mut browser, "Revive", "Done.").await;
    agent.call("lookup").await.ok();

    click(&mut browser, "MCP Sessions", "Kill a session by id").await;
    act(
        &mut browser,
        json!({ "fill": "Session id", "value": "never/seen?" }),
    )
    .await;
    click(&mut browser, "Kill by id", "Killed.").await;
    arrestor
        .acme("never/seen?")
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
    act(
        &mut browser,
        json!({ "fill": "Session id", "value": MARKUP }),
    )
    .await;
    click(&mut browser, "Kill by id", "Killed.").await;
    arrestor.admin.events("AGENT_SESSION_KILLED", 2).await;
    click(&mut browser, "Sign out", "Admin token").await;
}

#[tokio::test]
async fn a_link_that_needs_sign_in_takes_only_a_person_who_may_decide() {
    let (arrestor, _provider) = with_single_sign_on().await;
    arrestor
        .configure(json!({ "approval.links": "sign-in" }))
        .await;
    arrestor
        .admin
        .post(
            "users",
            json!({ "name": "Desk@example.com", "role": "reviewer", "workspaceId": "acme" }),
        )
        .await
        .ok();
    let receiver = Receiver::subscribe(&arrestor.admin, "ops", "MCP_APPROVAL_REQUESTED").await;
    let held = arrestor.acme("run").begin("refund", json!({}));
    let [approve, _] = receiver.links(1).await;
    assert_eq!(Reply::to(client().post(&approve)).await.status, 401);
    let token = format!("token={}", arrestor.admin.token("reviewer").await);
    let signed_in = Reply::to(
        client()
            .post(format!("{}/sign-in", arrestor.flightdeck.url))
            .body(token),
    )
    .await;
    let cookie = signed_in.headers["set-cookie"]
        .to_str()
        .unwrap()
        .split(';')
        .next()
        .unwrap();
    assert_says(
        &Reply::to(client().post(&approve).header("cookie", cookie))
            .await
            .text,
        "decide on its page",
    );
    for (login, words) in [
        ("stranger", "in no group"),
        ("auditors", "yours is viewer"),
        ("desk", "Approve this call?"),
    ] {
        let mut browser = Driven::browser(&["--phone"]);
        act(&mut browser, json!({ "goto": approve })).await;
        click(&mut browser, "Sign in", "Admin token").await;
        assert_says(&sign_in_as(&mut browser, login).await, words);
        if login == "desk" {
            click(&mut browser, "Approve", "Approved").await;
        }
    }
    held.await.unwrap().ok();
    assert_eq!(
        arrestor.admin.event("MCP_APPROVAL_GRANTED").await["actor"],
        "user:Desk@example.com"
    );
}

#[tokio::test]
async fn every_page_fits_a_phone_and_settings_are_previewed_before_they_are_saved() {
    let arrestor = Deployment::start().await;
    let (url, mut phone) = (&arrestor.flightdeck.url, Driven::browser(&["--phone"]));
    for _ in 0..3 {
        arrestor.acme(&"long".repeat(60)).call(MARKUP).await.ok();
    }
    arrestor.admin.events("MCP_TOOL_RESULT", 3).await;
    act(&mut phone, json!({ "goto": format!("{url}/users") })).await;
    act(
        &mut phone,
        json!({ "fill": "Admin token", "value": arrestor.secrets["ARRESTOR_OWNER_TOKEN"] }),
    )
    .await;
    click(&mut phone, "Sign in", "Users and Tokens").await;
    for page in PAGES {
        assert_says(
            &act(&mut phone, json!({ "goto": format!("{url}/{page}") })).await,
            "Sign out",
        );
    }
    act(&mut phone, json!({ "fill": "Key name", "value": "second" })).await;
    let shown = click(&mut phone, "Create key", "Copy the secret").await;
    let secret = shown
        .split_whitespace()
        .find(|word| word.starts_with("ark_"))
        .unwrap();

    act(&mut phone, json!({ "goto": format!("{url}/settings") })).await;
    act(
        &mut phone,
        json!({ "fill": "agentic.loop-detection.repetition-threshold", "value": "2" }),
    )
    .await;
    click(
        &mut phone,
        "Preview on the last 7 days",
        "1 would be refused",
    )
    .await;
    assert_eq!(
        arrestor.admin.get("workspaces/acme/settings").await.ok(),
        json!({})
    );
    click(&mut phone, "Save settings", "Confirmed by g1").await;
    let agent = arrestor.gateways[0].agent(secret, "run");
    assert_eq!(
        [agent.call("a").await.status, agent.call("a").await.status],
        [200, 429]
    );
}

#[tokio::test]
async fn a_cookie_changes_nothing_from_another_site_and_shows_only_its_own_workspace() {
    let arrestor = Deployment::start().await;
    arrestor.gateways[0]
        .agent(GLOBEX_KEY, "run")
        .call("lookup")
        .await
        .ok();
    arrestor.admin.event("MCP_TOOL_RESULT").await;
    let (url, token) = (
        &arrestor.flightdeck.url,
        arrestor.admin.token("admin").await,
    );
    let sign_in = |origin: &str| {
        client()
            .post(format!("{url}/sign-in"))
            .header("origin", origin)
            .body(format!("token={token}&next=//elsewhere.example"))
    };
    assert_eq!(
        Reply::to(sign_in("https://elsewhere.example")).await.status,
        403
    );
    let signed_in = Reply::to(sign_in(url)).await;
    assert_eq!(signed_in.headers["location"], "/");
    let (cookie, attributes) = signed_in.headers["set-cookie"]
        .to_str()
        .unwrap()
        .split_once(';')
        .unwrap();
    assert_says(attributes, "HttpOnly; SameSite=Lax");
    let visit = |method, page: &str| {
        Reply::to(
            client()
                .request(method, format!("{url}/{page}"))
                .header("cookie", cookie),
        )
    };

    assert_says(&visit(Method::GET, "audit").await.text, "acme · main");
    visit(Method::POST, "v1/admin/sessions/run/kill")
        .await
        .fails(403, "not the console's");
    for page in PAGES.into_iter().chain(["users", "session?session_id=run"]) {
        let own = visit(Method::GET, page).await;
        assert!(
            own.status < 500 && !own.text.contains("globex"),
            "{page}: {}",
            own.text
        );
        assert_says(
            own.headers["content-security-policy"].to_str().unwrap(),
            "script-src 'self';",
        );
        let foreign = format!(
            "{page}{}workspace_id=globex",
            if page.contains('?') { '&' } else { '?' }
        );
        assert_eq!(visit(Method::GET, &foreign).await.status, 403, "{foreign}");
        assert_eq!(
            Reply::to(client().get(format!("{url}/{page}")))
                .await
                .status,
            303
        );
    }
    let id = arrestor.admin.items("tokens", 1).await[0]["id"].take();
    arrestor
        .admin
        .delete(&format!("tokens/{}", id.as_str().unwrap()))
        .await
        .ok();
    assert_eq!(visit(Method::GET, "sessions").await.status, 303);
}

#[tokio::test]
async fn saving_a_form_loses_neither_stored_prices_nor_a_draft_in_another() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let prices = json!({ "m-*": { "input": 2.5, "output": 10.0 } });
    let provider = json!({ "url": arrestor.upstream.url, "api": "anthropic", "models": ["m-*"], "prices": prices });
    arrestor
        .admin
        .put("workspaces/acme/providers/main", provider)
        .await
        .ok();
    let (page, mut browser) = (
        format!("{}/connections?workspace_id=acme", arrestor.flightdeck.url),
        Driven::browser(&[]),
    );
    act(&mut browser, json!({ "goto": page })).await;
    act(
        &mut browser,
        json!({ "fill": "Admin token", "value": arrestor.admin.token("owner").await }),
    )
    .await;
    click(&mut browser, "Sign in", "Model providers").await;
    for (label, value) in [
        ("Key name", "drafted"),
        ("Provider id", "main"),
        ("API key", "rotated"),
    ] {
        act(&mut browser, json!({ "fill": label, "value": value })).await;
    }
    click(&mut browser, "Save provider", "Done.").await;
    arrestor.admin.event("PROVIDER_UPDATED").await;
    assert_has(
        &arrestor
            .admin
            .get("workspaces/acme/providers/main")
            .await
            .ok(),
        json!({ "api": "anthropic", "prices": prices }),
    );
    assert_says(
        &click(&mut browser, "Create key", "Copy the secret").await,
        "drafted",
    );

    let webhook = json!({ "format": "slack", "url": arrestor.upstream.url, "events": "*KILLED" });
    arrestor
        .admin
        .put("workspaces/acme/webhooks/chat", webhook)
        .await
        .ok();
    act(&mut browser, json!({ "goto": page })).await;
    for (label, value) in [("Events", "*LOOP*"), ("Webhook id", "chat")] {
        act(&mut browser, json!({ "fill": label, "value": value })).await;
    }
    click(
        &mut browser,
        "Save webhook",
        "slack to 127.0.0.1 for *LOOP*",
    )
    .await;
}
