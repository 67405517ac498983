//! Every admin route, as the OpenAPI file lists them, against every role.

use reqwest::Method;

use crate::harness::*;

const ROLES: [&str; 6] = [
    "owner",
    "policy-admin",
    "admin",
    "developer",
    "reviewer",
    "viewer",
];

async fn openapi(arrestor: &Deployment) -> Reply {
    Reply::to(client().get(format!("{}/openapi.json", arrestor.flightdeck.url))).await
}

/// Each method with its route.
async fn operations(arrestor: &Deployment) -> Vec<(Method, String)> {
    let paths = openapi(arrestor).await.ok()["paths"].take();
    let of_path = |(path, methods): (&String, &Value)| {
        let methods = methods.as_object().unwrap().keys();
        Vec::from_iter(methods.map(|method| {
            (
                method.to_uppercase().parse().unwrap(),
                path.replace("/v1/admin/", ""),
            )
        }))
    };
    paths
        .as_object()
        .unwrap()
        .iter()
        .flat_map(of_path)
        .collect()
}

/// Stated apart from the server's own table.
fn allowed(method: &Method, route: &str) -> &'static [&'static str] {
    match (method.as_str(), route) {
        _ if route.starts_with("tokens") || route.starts_with("users") => &ROLES[..1],
        _ if route.starts_with("sign-ins") => &ROLES[..1],
        (_, "revocations" | "restored" | "workspaces/{id}/enable" | "workspaces/{id}/rebuild")
        | ("POST", "workspaces" | "prices/import")
        | ("DELETE", "workspaces/{id}") => &ROLES[..2],
        ("GET", _) => &ROLES,
        (_, "replay" | "config/check" | "workspaces/{id}/policy-trial" | "actions/{id}/settle") => {
            &ROLES
        }
        _ if route.ends_with("/pause") || route.ends_with("/resume") => &ROLES[..4],
        _ if route.ends_with("/content") => &ROLES[..3],
        _ if route.starts_with("sessions") => &ROLES[..4],
        _ if route.starts_with("approvals") => &["owner", "policy-admin", "admin", "reviewer"],
        _ => &ROLES[..3],
    }
}

fn filled(route: &str, id: &str) -> String {
    route
        .replace("{id}", id)
        .replace("{name}", "crm")
        .replace("{workspace}", id)
        .replace("{delivery}", "1")
}

#[tokio::test]
async fn the_committed_openapi_file_is_the_one_that_is_served() {
    let served = openapi(
        &Deployment::with(Setup {
            gateways: 0,
            ..Setup::default()
        })
        .await,
    )
    .await
    .text;
    let committed = std::fs::read_to_string(repository().join("docs/openapi.json")).unwrap();
    assert!(
        served == committed,
        "save /openapi.json as docs/openapi.json, and check that the change only adds"
    );
}

#[tokio::test]
async fn every_route_needs_its_role() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let operations = operations(&arrestor).await;
    assert!(operations.len() > 70);
    for role in ROLES {
        let admin = Admin::new(&arrestor.flightdeck.url, &arrestor.admin.token(role).await);
        for (method, route) in &operations {
            // The unknown parameter keeps a request that is let through from changing anything.
            let reply =
                Reply::to(admin.request(method.clone(), &(filled(route, "acme") + "?unknown=1")))
                    .await;
            assert_eq!(
                reply.status == 403,
                !allowed(method, route).contains(&role),
                "{role}: {method} {route}: {}",
                reply.text
            );
            assert!(
                reply.status != 401 && reply.status < 500,
                "{method} {route}: {}",
                reply.text
            );
        }
    }
    for token in ["", ACME_KEY, &arrestor.secrets["ARRESTOR_FLEET_TOKEN"]] {
        let stranger = Admin::new(&arrestor.flightdeck.url, token);
        for (method, route) in &operations {
            let request = stranger.request(method.clone(), &filled(route, "acme"));
            Reply::to(request).await.refused(401, "invalid_token");
        }
    }
}

#[tokio::test]
async fn no_workspace_can_read_or_change_another() {
    let arrestor = Deployment::start().await;
    arrestor
        .admin
        .put(
            "workspaces/globex/settings",
            json!({ "approval.required-tools": "held" }),
        )
        .await
        .ok();
    let foreign = arrestor.gateways[0].agent(GLOBEX_KEY, "globex-run");
    foreign.call("lookup").await.ok();
    let _held = foreign.begin("held", json!({}));
    let approval = arrestor.admin.pending().await;
    let result = arrestor.admin.event("MCP_TOOL_RESULT").await;
    let call = result["data"]["callId"].as_str().unwrap();
    let admin = Admin::new(
        &arrestor.flightdeck.url,
        &arrestor.admin.token("admin").await,
    );
    let before = arrestor
        .export("before", &["--workspace", "globex"])
        .await
        .len();

    for (method, route) in operations(&arrestor).await {
        let id = match route.split('/').next() {
            Some("sessions") => "globex-run",
            Some("approvals" | "actions") => &approval,
            Some("calls") => call,
            _ => "globex",
        };
        let (path, action) = (
            filled(&route, id),
            if route.ends_with("resolve") {
                "action=approve&"
            } else {
                ""
            },
        );
        for query in ["", "workspace_id=globex", "tenant_id=globex"] {
            let reply =
                Reply::to(admin.request(method.clone(), &format!("{path}?{action}{query}"))).await;
            let names_it = !query.is_empty() || route.starts_with("workspaces/");
            assert!(
                reply.status == 403 || !names_it,
                "{method} {path}?{query}: {}",
                reply.text
            );
            // A kill by that id is one in the caller's own workspace.
            assert!(
                !reply.text.replace("globex-run", "").contains("globex"),
                "{method} {path}: {}",
                reply.text
            );
        }
    }
    for id in ["globex", "new"] {
        admin
            .post("config/import", json!({ "workspaces": [{ "id": id }] }))
            .await
            .fails(403, "only in workspace `acme`");
    }
    assert_eq!(
        arrestor
            .export("after", &["--workspace", "globex"])
            .await
            .len(),
        before
    );
    foreign.call("search").await.ok();
}

#[tokio::test]
async fn a_workspace_role_reaches_private_addresses_only_with_leave() {
    let arrestor = Deployment::start().await;
    let admin = Admin::new(
        &arrestor.flightdeck.url,
        &arrestor.admin.token("admin").await,
    );
    let (server, url) = (
        "workspaces/acme/mcp-servers/crm",
        arrestor.upstream.variant("paged"),
    );
    admin
        .put(
            server,
            json!({ "url": arrestor.upstream.url, "headers": { "x-a": "b" } }),
        )
        .await
        .ok();
    arrestor.acme("a").call("lookup").await.ok();
    admin
        .put(server, json!({ "url": url }))
        .await
        .fails(400, "outbound.allow-cidrs");
    admin
        .put(
            server,
            json!({ "url": url.replace("127.0.0.1", "localhost"), "headers": {} }),
        )
        .await
        .ok();
    arrestor
        .acme("b")
        .call("lookup")
        .await
        .fails(502, "outbound.allow-cidrs");
    assert_eq!(arrestor.upstream.count(), 1);

    std::fs::write(
        arrestor.path("config.yaml"),
        "outbound.allow-cidrs: [127.0.0.0/8, '::1/128']",
    )
    .unwrap();
    until("the leave", async || {
        arrestor
            .acme(&uuid::Uuid::new_v4().to_string())
            .call("lookup")
            .await
            .status
            == 200
    })
    .await;
}

#[tokio::test]
async fn a_token_ends_with_its_expiry_or_its_deletion_and_is_named_in_what_it_does() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let (owner, soon) = (
        &arrestor.admin,
        chrono::Utc::now() + chrono::TimeDelta::seconds(3),
    );
    let holder =
        |created: &Value| Admin::new(&arrestor.flightdeck.url, created["token"].as_str().unwrap());
    let brief = holder(
        &owner
            .post(
                "tokens",
                json!({ "name": "brief", "role": "owner", "expiresAt": soon }),
            )
            .await
            .ok(),
    );
    let user = owner
        .post(
            "users",
            json!({ "name": "oncall@example.com", "role": "developer", "workspaceId": "acme" }),
        )
        .await
        .ok();
    holder(&user).act("sessions/run/kill").await.ok();
    assert_has(
        &owner.event("AGENT_SESSION_KILLED").await,
        json!({ "actor": "user:oncall@example.com", "workspaceId": "acme" }),
    );

    assert!(
        !owner
            .get("users")
            .await
            .text
            .contains(user["token"].as_str().unwrap())
    );
    owner
        .delete(&format!("users/{}", user["id"].as_str().unwrap()))
        .await
        .ok();
    assert_eq!(holder(&user).get("sessions").await.status, 401);
    until("the expiry", async || {
        brief.get("sessions").await.status == 401
    })
    .await;
    owner
        .post("tokens", json!({ "name": "x", "role": "viewer" }))
        .await
        .fails(400, "needs its workspace");
}

#[tokio::test]
async fn a_token_survives_a_parameter_that_is_not_understood_and_goes_on_record_with_its_workspace()
{
    let Deployment { admin, .. } = &Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    admin.token("viewer").await;
    let id = admin.items("tokens", 1).await[0]["id"].take();
    admin
        .delete(&format!("tokens/{}?dry_run=true", id.as_str().unwrap()))
        .await
        .fails(400, "dry_run");
    admin.items("tokens", 1).await;
    admin.delete("workspaces/acme").await.ok();
    assert_has(
        &admin.event("TOKEN_DELETED").await,
        json!({ "actor": "owner", "data": { "id": id } }),
    );
}
