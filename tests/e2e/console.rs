//! The console, in a real browser.

use reqwest::Method;

use crate::harness::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>\"'";
const PAGES: [&str; 17] = [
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
    "connect",
    "callers",
    "policies",
    "policy",
    "spend",
    "webhook",
    "workspaces",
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
    click(&mut browser, "Kill session", "Kill this session?").await;
    click(&mut browser, "Kill session", "Killed. Confirmed by g1.").await;
    agent
        .call("lookup")
        .await
        .refused(403, "mcp_session_killed");
    click(&mut browser, MARKUP, "has been killed").await;
    click(&mut browser, "Revive", "Revive this session?").await;
    click(&mut browser, "Revive", "Revived.").await;
    agent.call("lookup").await.ok();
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
