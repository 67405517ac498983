//! `arrestor dev`, driven by the very commands that it prints.

use std::process::Command;

use tempfile::TempDir;

use crate::harness::*;

struct Dev {
    process: Process,
    welcome: String,
    admin: Admin,
}

impl Dev {
    async fn start(home: &TempDir, flags: &[&str]) -> Self {
        let mut command = arrestor();
        command
            .args(["dev", "--listen", "0", "--flightdeck-listen", "0"])
            .args(flags);
        command.current_dir(home.path()).env("HOME", home.path());
        let process = Process::spawn(command);
        process.await_log("Ready.").await;
        let welcome = process.log();
        let admin = Admin::new(
            exported(&welcome, "ARRESTOR_URL"),
            exported(&welcome, "ARRESTOR_TOKEN"),
        );
        Self {
            process,
            welcome,
            admin,
        }
    }

    /// Runs the printed commands that follow `heading`.
    async fn follow(&self, heading: &str) -> String {
        let exports: Vec<_> = self
            .welcome
            .lines()
            .filter(|line| line.contains("export "))
            .collect();
        let commands = self
            .welcome
            .split_once(heading)
            .unwrap()
            .1
            .split("\n\n")
            .nth(1)
            .unwrap();
        let script = format!("{}\n{commands}\nwait", exports.join("\n"));
        run(Command::new("bash")
            .args(["-ec", &script])
            .env("no_proxy", "*"))
        .await
        .success()
    }

    async fn interrupt(mut self) {
        self.process.signal(Signal::INT);
        assert!(self.process.exit().await.success());
        assert!(
            self.process.log().ends_with("Ready.\n"),
            "{}",
            self.process.log()
        );
    }
}

fn exported<'a>(welcome: &'a str, name: &str) -> &'a str {
    welcome
        .lines()
        .find_map(|line| line.strip_prefix(&format!("  export {name}=")))
        .unwrap()
}

async fn take_the_tour_and_come_back(flags: &[&str]) {
    let home = TempDir::new().unwrap();
    let dev = Dev::start(&home, flags).await;
    let link = dev
        .welcome
        .split_whitespace()
        .find(|word| word.contains("/sign-in/link/"))
        .unwrap();
    for status in [303, 401] {
        assert_eq!(Reply::to(client().get(link)).await.status, status);
    }
    let looped = dev.follow("Run into a loop").await;
    let statuses: Vec<_> = looped
        .lines()
        .filter_map(|line| line.strip_prefix("HTTP "))
        .collect();
    assert_eq!(statuses, ["200", "200", "200", "200", "429"]);

    let approve = async {
        dev.admin
            .resolve(&dev.admin.pending().await, "approve")
            .await
            .ok()
    };
    assert_says(
        &tokio::join!(dev.follow("Ask for a refund"), approve).0,
        "Refunded 40.00",
    );
    assert_eq!(
        dev.follow("Call the demo model")
            .await
            .matches("This is a demo, not a real")
            .count(),
        2
    );
    dev.follow("Kill the session").await;
    let mut second = arrestor();
    second
        .args(["dev", "--listen", "0", "--flightdeck-listen", "0"])
        .current_dir(home.path());
    run(&mut second).await.fails(1, "another `arrestor dev`");
    let key = exported(&dev.welcome, "KEY").to_owned();
    dev.interrupt().await;

    let dev = Dev::start(&home, flags).await;
    assert_eq!(exported(&dev.welcome, "KEY"), key);
    dev.admin.event("AGENT_LOOP_DETECTED").await;
    assert_says(&dev.follow("Run into a loop").await, "mcp_session_killed");
    dev.admin
        .act("sessions/triage-1/revive?wait=true")
        .await
        .ok();
    assert_says(&dev.follow("Run into a loop").await, "120.00 USD");
    dev.interrupt().await;
}

#[cfg(feature = "embedded-postgres")]
#[tokio::test]
async fn the_tour_works_on_the_embedded_database_whose_data_lasts() {
    take_the_tour_and_come_back(&[]).await;
}

#[cfg(feature = "embedded-postgres")]
#[tokio::test]
async fn the_embedded_database_captures_erases_rebuilds_and_expires() {
    let home = TempDir::new().unwrap();
    let dev = Dev::start(&home, &[]).await;
    let admin = &dev.admin;
    let settings = "workspaces/demo/settings";
    admin
        .put(settings, json!({ "capture.content": "all" }))
        .await
        .ok();
    dev.follow("Run into a loop").await;
    dev.follow("Call the demo model").await;
    admin.events("A2A_HOP_RESULT", 1).await;
    admin.act("workspaces/demo/rebuild").await.ok();
    admin.items("calls?plane=mcp&search=TRIAGE", 5).await;

    let export = "sessions/triage-1/export";
    assert_says(&admin.get(export).await.text, "120.00 USD");
    assert_eq!(
        admin.delete("workspaces/demo/content").await.ok()["calls"],
        6
    );
    assert!(!admin.get(export).await.text.contains("120.00 USD"));

    let usage = admin.get("usage").await.ok();
    let retention = json!({ "retention.calls": "1s", "retention.audit": "1s" });
    admin.put(settings, retention).await.ok();
    admin.await_empty("calls?outcome=success,refused").await;
    admin.await_empty("audit/events?kind=calls").await;
    assert_eq!(admin.get("usage").await.ok(), usage);
    assert_says(&admin.get("audit/export").await.text, "AUDIT_CUT");
    dev.interrupt().await;
}

#[tokio::test]
async fn the_tour_works_on_a_database_of_the_users_own() {
    let postgres = Postgres::start().await;
    take_the_tour_and_come_back(&["--database-url", &postgres.url, "--gateways", "2"]).await;
}

#[tokio::test]
async fn a_fleet_file_takes_the_place_of_the_demo() {
    let (home, postgres) = (TempDir::new().unwrap(), Postgres::start().await);
    std::fs::write(home.path().join("fleet.yaml"), "workspaces: [{ id: mine }]").unwrap();
    let dev = Dev::start(
        &home,
        &["--database-url", &postgres.url, "--fleet", "fleet.yaml"],
    )
    .await;
    let killed = dev.admin.act("sessions/unseen/kill?wait=true").await.ok();
    assert_has(
        &killed,
        json!({ "workspaceId": "mine", "confirmed": ["gateway-1"] }),
    );
}

#[tokio::test]
async fn edits_to_the_demo_last_wherever_its_upstreams_must_listen() {
    let (home, postgres) = (TempDir::new().unwrap(), Postgres::start().await);
    let flags = ["--database-url", &postgres.url];
    let mut dev = Dev::start(&home, &flags).await;
    let (server, provider) = (
        "workspaces/demo/mcp-servers/crm",
        "workspaces/demo/providers/demo",
    );
    let url = async |dev: &Dev, route: &str| dev.admin.get(route).await.ok()["url"].take();
    let with_header = json!({ "url": url(&dev, server).await, "headers": { "x-team": "billing" } });
    dev.admin.put(server, with_header).await.ok();
    let prices = json!({ "*": { "input": 7.0, "output": 9.0 } });
    let repriced = json!({ "url": url(&dev, provider).await, "api": "openai", "api-key": "k", "models": "*", "prices": prices });
    dev.admin.put(provider, repriced).await.ok();
    dev.admin
        .delete("workspaces/demo/agents/demo-pricing")
        .await
        .ok();

    for (is_port_taken, is_from_first_release) in [(false, false), (true, false), (true, true)] {
        let before = url(&dev, server).await;
        dev.interrupt().await;
        let address = before.as_str().unwrap().split('/').nth(2).unwrap();
        // If this fails, something else has taken the port.
        let _squatter = is_port_taken.then(|| std::net::TcpListener::bind(address));
        if is_from_first_release {
            std::fs::remove_file(home.path().join(".arrestor/dev/demo-address")).unwrap();
        }

        dev = Dev::start(&home, &flags).await;
        assert_eq!(
            dev.admin.get(server).await.ok()["headerNames"],
            json!(["x-team"])
        );
        assert_eq!(dev.admin.get(provider).await.ok()["prices"], prices);
        dev.admin.items("workspaces/demo/agents", 0).await;
        assert_says(&dev.follow("Run into a loop").await, "120.00 USD");
        assert_says(&dev.follow("Call the demo model").await, "This is a demo");
    }
}

#[tokio::test]
async fn it_starts_after_the_demos_key_is_edited_or_revoked_and_after_the_demo_is_deleted() {
    let (home, postgres) = (TempDir::new().unwrap(), Postgres::start().await);
    let flags = ["--database-url", &postgres.url];
    let start = async || Dev::start(&home, &flags).await;
    let key = "workspaces/demo/keys/demo";
    let dev = start().await;
    let bound = json!({ "id": "demo", "keys": [{ "name": "demo", "agent": "demo-pricing" }] });
    dev.admin
        .post("config/import", json!({ "workspaces": [bound] }))
        .await
        .ok();
    dev.interrupt().await;

    let mut dev = start().await;
    assert_eq!(dev.admin.get(key).await.ok()["agent"], "demo-pricing");
    for deleted in [key, "workspaces/demo"] {
        dev.admin.delete(deleted).await.ok();
        dev.interrupt().await;
        dev = start().await;
        assert_says(&dev.welcome, "was revoked, and stays so");
    }
}
