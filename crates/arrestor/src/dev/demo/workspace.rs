//! The demo workspace. It is set up once, and from then on it is the user's to edit.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use arrestor_flightdeck::Maintenance;
use arrestor_net::listen;
use serde_json::{Value, json};

use super::{model, routes};
use crate::admin::Admin;

const WORKSPACE: &str = "demo";
const KEY_NAME: &str = "demo";
const PROVIDER: &str = "demo";
const AGENT: &str = "demo-pricing";
/// The file in the data directory that holds the address of the demo's upstreams.
const ADDRESS_FILE: &str = "demo-address";

/// Serves the demo's upstreams until the process ends, and returns the fleet file to apply.
pub async fn start(
    admin: &Admin,
    flightdeck: &Maintenance,
    data_dir: &Path,
    secret: &str,
) -> anyhow::Result<Value> {
    let exists = admin
        .list("workspaces")
        .await?
        .iter()
        .any(|workspace| workspace["id"] == WORKSPACE);
    let address_file = data_dir.join(ADDRESS_FILE);
    let last_address = if exists {
        last_address(admin, &address_file).await?
    } else {
        None
    };

    // Listen where the last run did if that address is free, and otherwise move the upstreams.
    let at_last_address = last_address.and_then(|address| listen(address, "").ok());
    let listener = match at_last_address {
        Some(listener) => listener,
        None => listen(([127, 0, 0, 1], 0).into(), "the demo upstreams")?,
    };
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, routes()).into_future());
    if let Some(taken) = last_address
        && taken != address
    {
        flightdeck.move_upstreams(WORKSPACE, taken, address).await?;
    }
    std::fs::write(&address_file, address.to_string())
        .with_context(|| format!("cannot write {}", address_file.display()))?;

    let mut key = json!({ "name": KEY_NAME, "secret": secret });
    if !exists {
        return Ok(json!({ "workspaces": [first_setup(address, &key)] }));
    }

    // The key gets the secret that `dev` prints, and all else about it stays as it is.
    let keys = admin.list(&format!("workspaces/{WORKSPACE}/keys")).await?;
    let stored = keys
        .iter()
        .find(|stored| stored["name"] == KEY_NAME && stored["revokedAt"].is_null());
    if let Some(stored) = stored {
        key["expires-at"] = stored["expiresAt"].clone();
        key["agent"] = stored["agent"].clone();
    }
    Ok(json!({ "workspaces": [{ "id": WORKSPACE, "keys": [key] }] }))
}

/// The demo workspace as the first run creates it.
fn first_setup(address: SocketAddr, key: &Value) -> Value {
    json!({
        "id": WORKSPACE,
        "settings": {
            "agentic.loop-detection.match": "progress",
            "local-tools.mode": "enforce",
            "session.when-missing": "conversation",
            "kill.interrupts-streams": true,
            "approval.required-tools": "payment_refund",
        },
        "policies": [
            {
                "id": "no-recursive-delete",
                "when": r"command.matches('\\brm\\s+(-\\S+\\s+)*(-[a-zA-Z]*[rR]|--recursive)')",
                "action": "deny",
                "message": "Folders are not deleted by agents",
            },
            {
                "id": "review-pushes",
                "when": "command.contains('git push')",
                "action": "require-approval",
            },
        ],
        "keys": [key],
        "mcp-servers": [{ "id": "crm", "url": format!("http://{address}/mcp") }],
        "providers": [{
            "id": PROVIDER,
            "api": "openai",
            "url": format!("http://{address}/v1"),
            "models": model::NAME,
            "prices": { model::NAME: { "input": 2.5, "output": 10 } },
        }],
        "agents": [{ "id": AGENT, "url": format!("http://{address}/pricing") }],
    })
}

/// Where the demo's upstreams listened in the last run.
async fn last_address(admin: &Admin, address_file: &Path) -> anyhow::Result<Option<SocketAddr>> {
    if let Ok(text) = std::fs::read_to_string(address_file)
        && let Ok(saved) = text.parse()
    {
        return Ok(Some(saved));
    }

    // The first release kept no such file, so the upstreams that it registered must tell.
    for (list, id, path) in [
        ("agents", AGENT, "/pricing"),
        ("providers", PROVIDER, "/v1"),
    ] {
        let upstreams = admin
            .list(&format!("workspaces/{WORKSPACE}/{list}"))
            .await?;
        if let Some(upstream) = upstreams.iter().find(|upstream| upstream["id"] == id)
            && let Some(url) = upstream["url"].as_str()
            && let Some(port) = loopback_port(url, path)
        {
            return Ok(Some(SocketAddr::from(([127, 0, 0, 1], port))));
        }
    }
    Ok(None)
}

/// The port in a URL of the form `http://127.0.0.1:{port}{path}`.
fn loopback_port(url: &str, path: &str) -> Option<u16> {
    let port = url.strip_prefix("http://127.0.0.1:")?.strip_suffix(path)?;
    port.parse().ok()
}
