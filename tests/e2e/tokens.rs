//! Callers that come with a JWT in place of a key.

use base64::prelude::*;
use chrono::Utc;
use futures_util::future::join_all;
use jsonwebtoken::{EncodingKey, Header};
use reqwest::Method;

use crate::harness::*;

/// A deployment whose workspace `acme` has a new issuer, with these further fields.
async fn with_issuer(settings: Value, fields: Value) -> (Deployment, Issuer) {
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let issuer = Issuer::start().await;
    arrestor
        .import(json!({ "issuers": [issuer.spec(fields)] }))
        .await;
    (arrestor, issuer)
}

/// One call with this token, in a session of its own.
async fn call(arrestor: &Deployment, token: &str) -> Reply {
    let session = uuid::Uuid::new_v4().to_string();
    arrestor.gateways[0]
        .agent(token, &session)
        .call("lookup")
        .await
}

#[tokio::test]
async fn a_token_calls_on_every_plane_and_only_its_name_goes_upstream() {
    let (arrestor, issuer) =
        with_issuer(json!({ "upstream.tell-caller": "crm, pri*" }), json!({})).await;
    let (provider, peer) = tokio::join!(arrestor.add_provider(), arrestor.add_peer("python"));
    let token = issuer.token(json!({ "sub": "zoë 100%", "groups": ["billing"] }));
    let agent = arrestor.gateways[0].agent(&token, "run");
    assert_eq!(
        agent.on_each_plane("hi").await.map(|reply| reply.status),
        [200; 3]
    );
    let posing = agent
        .tool_request("other", json!({}))
        .header("x-arrestor-caller", "corp:root");
    Reply::to(posing).await.ok();

    let told = "corp:zo%C3%AB%20100%25";
    for call in arrestor.upstream.calls() {
        assert_eq!(call.headers["x-arrestor-caller"], told);
        assert!(!call.headers.contains_key("authorization"));
    }
    let seen_by_peer = json!(peer.requests().await).to_string();
    let seen_by_provider = json!(provider.requests().await).to_string();
    assert!(seen_by_peer.contains(told) && !seen_by_provider.contains("x-arrestor-caller"));
    assert!(!seen_by_peer.contains(&token) && !seen_by_provider.contains(&token));
    assert_eq!(
        arrestor.admin.event("LLM_CALL_RESULT").await["keyName"],
        "corp:zoë 100%"
    );
    assert!(!arrestor.postgres.dump().await.contains(&token));

    let rule = json!({
        "id": "billing-only", "tools": ["refund"], "action": "deny",
        "when": "!(has(claims.groups) && 'billing' in claims.groups && key.startsWith('corp:'))",
    });
    arrestor.import(json!({ "policies": [rule] })).await;
    agent.call("refund").await.ok();
    for other in [&issuer.token(json!({ "groups": ["sales"] })), ACME_KEY] {
        arrestor.gateways[0]
            .agent(other, "other")
            .call("refund")
            .await
            .fails(403, "denies");
    }
}

#[tokio::test]
async fn a_tokens_caller_has_budgets_and_pauses_by_its_name() {
    let (arrestor, issuer) = with_issuer(json!({ "budget.key-daily-calls": 1 }), json!({})).await;
    let admin = &arrestor.admin;
    let call_as = async |name: &str| {
        call(&arrestor, &issuer.token(json!({ "sub": name })))
            .await
            .status
    };
    let job = "repo:acme/billing:ref:refs/heads/main";
    let entry = json!({ "name": format!("corp:{job}"), "budget": { "daily-calls": 2 } });
    arrestor.import(json!({ "keys": [entry] })).await;
    for (name, status) in [
        ("alice", 200),
        ("alice", 402),
        (job, 200),
        (job, 200),
        (job, 402),
    ] {
        assert_eq!(call_as(name).await, status, "{name}");
    }

    let change = async |action| {
        let command = ["keys", action, "corp:ci/bob", "--workspace", "acme"];
        run(&mut arrestor.cli(&command)).await
    };
    change("pause").await.success();
    assert_eq!(call_as("ci/bob").await, 403);
    assert_eq!(call_as("carol").await, 200);
    assert_has(
        &admin.items("workspaces/acme/keys", 3).await[0],
        json!({ "name": "corp:ci/bob", "issuer": "corp" }),
    );
    change("revoke").await.fails(1, "pause it instead");
    change("resume").await.success();
    assert_eq!(call_as("ci/bob").await, 200);

    let export = admin.get("config/export").await.ok();
    assert_has(
        &export["workspaces"][0],
        json!({ "keys": [{}, entry], "issuers": [issuer.spec(json!({}))] }),
    );
    assert_eq!(
        admin.post("config/import?prune=true", export).await.ok()["changes"],
        json!([])
    );
}

#[tokio::test]
async fn a_bad_token_is_told_what_is_wrong_and_floods_no_issuer() {
    let (arrestor, issuer) =
        with_issuer(json!({}), json!({ "require": { "team": "billing" } })).await;
    let token = |mut changes: Value| {
        changes["team"] = "billing".into();
        issuer.token(changes)
    };
    let good = token(json!({}));
    call(&arrestor, &good).await.ok();

    let now = Utc::now().timestamp();
    let claims = issuer.claims(json!({ "team": "billing", "sub": "root" }));
    let encode = |json: &Value| BASE64_URL_SAFE_NO_PAD.encode(json.to_string());
    let parts = Vec::from_iter(good.split('.'));
    let with_header = |header: Value| [&encode(&header), parts[1], parts[2]].join(".");
    let shared_secret = EncodingKey::from_secret(b"a public key").unwrap();
    for (bad, cause) in [
        (token(json!({ "exp": now - 1 })), "expired at"),
        (token(json!({ "exp": null })), "no expiry"),
        (token(json!({ "nbf": now + 600 })), "not valid yet"),
        (token(json!({ "aud": "other" })), r#"audience "other""#),
        (token(json!({ "aud": null })), "audience null"),
        (
            token(json!({ "iss": "https://other.example" })),
            r#"issuer "https://other.example""#,
        ),
        (token(json!({ "sub": null })), "no claim `sub`"),
        (issuer.token(json!({ "team": "sales" })), "claim `team`"),
        (
            [parts[0], &encode(&claims), parts[2]].join("."),
            "wrong signature",
        ),
        (
            format!("{}.{}.", encode(&json!({ "alg": "none" })), encode(&claims)),
            r#"algorithm "none""#,
        ),
        (
            jsonwebtoken::encode(&Header::default(), &claims, &shared_secret).unwrap(),
            r#"algorithm "HS256""#,
        ),
        (
            with_header(json!({ "alg": "RS256" })),
            "algorithm that its issuer's key is not for",
        ),
        (parts[..2].join("."), "cut short"),
        ("no.such.token".into(), "The API key is missing"),
    ] {
        let reply = call(&arrestor, &bad).await;
        reply.refused(401, "invalid_api_key");
        reply.fails(401, cause);
        assert_says(
            reply.headers["www-authenticate"].to_str().unwrap(),
            r#"error="invalid_token""#,
        );
    }

    let started = std::time::Instant::now();
    let fetches_before = issuer.key_fetches();
    let made_up = async |number: usize| {
        call(
            &arrestor,
            &with_header(json!({ "alg": "ES256", "kid": number.to_string() })),
        )
        .await
    };
    for reply in join_all((0..200).map(made_up)).await {
        reply.fails(401, "which its issuer does not publish");
    }
    // One fetch in ten seconds is allowed, and a regular one may fall in between.
    let allowed = 2 + started.elapsed().as_secs() as usize / 10;
    assert!(issuer.key_fetches() - fetches_before <= allowed);
    assert_eq!(arrestor.upstream.count(), 1);
}

#[tokio::test]
async fn keys_are_followed_through_a_rotation_and_kept_through_an_outage_and_a_restart() {
    let (mut arrestor, issuer) = with_issuer(json!({}), json!({})).await;
    let old = issuer.token(json!({}));
    call(&arrestor, &old).await.ok();
    let saved_keys = || std::fs::read(arrestor.path("g1/issuer-keys.v1")).ok();
    let old_keys = eventually("the keys to be saved", async || saved_keys()).await;

    issuer.add_key();
    issuer.withdraw_oldest_key();
    call(&arrestor, &issuer.token(json!({}))).await.ok();
    call(&arrestor, &old).await.fails(401, "does not publish");
    until("the new keys to be saved", async || {
        saved_keys().unwrap() != old_keys
    })
    .await;

    issuer.set_down(true);
    let newcomer = arrestor.spawn_gateway("newcomer", &[]);
    newcomer.await_status("/readyz", 200).await;
    let on_newcomer = newcomer.agent(&issuer.token(json!({})), "run");
    on_newcomer
        .call("lookup")
        .await
        .fails(503, "cannot fetch the keys");
    until("the fleet to say why", async || {
        let fleet = arrestor.admin.get("fleet").await.text;
        fleet.contains("so its tokens are refused") && fleet.contains("HTTP 503")
    })
    .await;

    arrestor.flightdeck.process.kill();
    arrestor.gateways[0].restart().await;
    call(&arrestor, &issuer.token(json!({}))).await.ok();
    issuer.set_down(false);
    until("the newcomer to recover", async || {
        on_newcomer.call("lookup").await.status == 200
    })
    .await;
}

#[tokio::test]
async fn a_renewed_token_keeps_its_approval_and_its_mcp_session_and_nobody_else_gets_them() {
    let settings = json!({ "approval.required-tools": "refund" });
    let (arrestor, issuer) = with_issuer(settings, json!({})).await;
    arrestor
        .register("stateful", &arrestor.upstream.variant("stateful"))
        .await;
    let admin = &arrestor.admin;
    let gateway = &arrestor.gateways[0];
    let bearer = |changes| format!("Bearer {}", issuer.token(changes));

    let rpc = gateway
        .rpc("/mcp/stateful")
        .with("authorization", &bearer(json!({})))
        .initialize()
        .await;
    let renewed = rpc.clone().with("authorization", &bearer(json!({})));
    assert_eq!(
        renewed.call("lookup", json!({})).await["result"]["isError"],
        false
    );
    let other = rpc.with("authorization", &bearer(json!({ "sub": "mallory" })));
    assert_eq!(
        other.call("lookup", json!({})).await["error"]["data"]["code"],
        "mcp_transport_session_not_found"
    );

    // One call waits past its token's expiry. Another gives up, and is retried with a new token.
    let brief = issuer.token(json!({ "exp": Utc::now().timestamp() + 5 }));
    let patient = gateway.agent(&brief, "patient").begin("refund", json!({}));
    let impatient = gateway
        .agent(&brief, "impatient")
        .begin("refund", json!({}));
    let approvals = admin.items("approvals?status=pending", 2).await;
    impatient.abort();
    until("the token to expire", async || {
        call(&arrestor, &brief).await.status == 401
    })
    .await;
    for approval in approvals {
        admin
            .resolve(approval["id"].as_str().unwrap(), "approve")
            .await
            .ok();
    }
    patient.await.unwrap().ok();

    let mallory = issuer.token(json!({ "sub": "mallory" }));
    let held = gateway
        .agent(&mallory, "impatient")
        .begin("refund", json!({}));
    admin.pending().await;
    gateway
        .agent(&issuer.token(json!({})), "impatient")
        .call("refund")
        .await
        .ok();

    admin.delete("workspaces/acme/issuers/corp").await.ok();
    held.await.unwrap().refused(401, "invalid_api_key");
    admin.items("approvals?status=voided", 1).await;
    call(&arrestor, &mallory)
        .await
        .fails(401, "no workspace lists");
}

#[tokio::test]
async fn a_token_leads_to_one_workspace_and_a_name_to_one_caller() {
    let team = |name: &str| json!({ "require": { "teams": name } });
    let (arrestor, issuer) = with_issuer(json!({}), team("acme")).await;
    let owner = &arrestor.admin;
    let route = "workspaces/globex/issuers";
    owner
        .post(route, issuer.spec(team("acme")))
        .await
        .fails(400, "its own `audience` or `require`");
    assert_says(
        &owner.post(route, issuer.spec(team("globex"))).await.text,
        "suits both is refused",
    );
    let of_teams = |teams: Value| issuer.token(json!({ "teams": teams }));
    call(&arrestor, &of_teams(json!(["globex"]))).await.ok();
    assert_eq!(
        owner.event("MCP_TOOL_RESULT").await["workspaceId"],
        "globex"
    );
    call(&arrestor, &of_teams(json!(["acme", "globex"])))
        .await
        .fails(401, "several workspaces");

    let admin = Admin::new(&arrestor.flightdeck.url, &owner.token("admin").await);
    // One token may have both this audience and that of the other workspace.
    let second_audience = issuer.spec(json!({ "audience": "account" }));
    admin
        .put("workspaces/acme/issuers/corp", second_audience)
        .await
        .fails(403, "platform role");
    let private = json!({ "id": "own", "issuer": "https://10.0.0.1", "audience": "other" });
    admin
        .post("workspaces/acme/issuers", private)
        .await
        .fails(400, "private address");

    let posing = json!({ "name": "corp:alice", "secret": TEAMMATE_KEY });
    owner
        .put("workspaces/acme", json!({ "keys": [posing] }))
        .await
        .fails(400, "takes no `secret`");
    owner
        .post("workspaces/acme/keys", json!({ "name": "ci:job" }))
        .await
        .ok();
    let clashing = issuer.spec(json!({ "id": "ci", "audience": "other" }));
    owner
        .post("workspaces/acme/issuers", clashing)
        .await
        .fails(400, "key `ci:job`");
    let orphan = json!({ "name": "corp:alice", "budget": { "daily-calls": 1 } });
    let without_issuer = json!({ "workspaces": [{ "id": "acme", "keys": [orphan] }] });
    owner
        .post("config/import?prune=true", without_issuer)
        .await
        .fails(400, "its issuer `corp` would be deleted");

    let paused = owner.act("workspaces/acme/keys/corp:alice/pause").await;
    assert_says(&paused.text, "check its spelling");
    let second_name = issuer.spec(json!({ "id": "again", "audience": "other" }));
    assert_says(
        &owner
            .post("workspaces/acme/issuers", second_name)
            .await
            .text,
        "`corp:alice` is paused, but issuer `again` gives it another name",
    );
}

#[tokio::test]
async fn a_401_names_the_metadata_only_if_there_is_an_issuer() {
    let arrestor = Deployment::start().await;
    let url = &arrestor.gateways[0].url;
    let metadata_url = format!("{url}/.well-known/oauth-protected-resource/mcp/crm");
    let challenge = async || {
        let reply = Reply::to(client().request(Method::POST, format!("{url}/mcp/crm"))).await;
        assert_eq!(reply.status, 401);
        reply.headers["www-authenticate"]
            .to_str()
            .unwrap()
            .to_owned()
    };
    assert_eq!(challenge().await, "Bearer");
    Reply::to(client().get(&metadata_url))
        .await
        .fails(404, "No workspace has an issuer");

    let machines = Issuer::start().await;
    let people = Issuer::start().await;
    let for_people = json!({ "id": "people", "audience": format!("{url}/mcp"), "scopes": "tools" });
    arrestor
        .import(json!({ "issuers": [machines.spec(json!({})), people.spec(for_people)] }))
        .await;
    assert_eq!(
        challenge().await,
        format!(r#"Bearer resource_metadata="{metadata_url}""#)
    );
    assert_has(
        &Reply::to(client().get(&metadata_url)).await.ok(),
        json!({
            "resource": format!("{url}/mcp"),
            "authorization_servers": [people.url(), machines.url()],
            "scopes_supported": ["tools"],
        }),
    );

    // An issuer that a workspace's own admin has set suits better, and still does not come first.
    let confine = "UPDATE issuers SET confined = true WHERE id = 'people'";
    arrestor.postgres.execute(confine).await;
    arrestor.configure(json!({ "budget.daily-usd": 1 })).await;
    assert_eq!(
        Reply::to(client().get(&metadata_url)).await.ok()["authorization_servers"],
        json!([machines.url(), people.url()])
    );
}

#[tokio::test]
async fn the_official_python_client_signs_in_and_has_a_held_call_approved() {
    let arrestor = Deployment::with(Setup::settings(
        json!({ "approval.required-tools": "refund" }),
    ))
    .await;
    let provider = Fixture::start(|port| {
        let mut command = node("oidc_provider.mjs");
        command.args(["--port", port]);
        command
    })
    .await;
    let url = &arrestor.gateways[0].url;
    let issuer =
        json!({ "id": "corp", "issuer": provider.at(""), "audience": url, "name-claim": "email" });
    arrestor.import(json!({ "issuers": [issuer] })).await;

    for (environment, route, tool) in [
        ("python", "/mcp/crm", "refund"),
        ("python-mcp1", "/mcp", "crm__refund"),
    ] {
        let mut command = python(environment, "mcp_client.py");
        command.args([&format!("{url}{route}"), "--login", "alice"]);
        let mut client = Driven::spawn(command);
        client.answer().await;
        client
            .send(json!({ "name": tool, "arguments": { "order": 7 } }))
            .await;

        let approval = arrestor
            .admin
            .items("approvals?status=pending", 1)
            .await
            .remove(0);
        assert_eq!(approval["keyName"], "corp:alice@example.com");
        arrestor
            .admin
            .resolve(approval["id"].as_str().unwrap(), "approve")
            .await
            .ok();
        assert_eq!(
            client.answer().await["result"]["structuredContent"],
            json!({ "order": 7 })
        );
    }
    assert_eq!(arrestor.upstream.count(), 2);
}
