//! A gateway whose disk is full or hangs, or whose saved files are damaged.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::*;

const KILLS: usize = 6;

async fn assert_unready(gateway: &Server, why: &str) {
    gateway.await_status("/healthz", 200).await;
    let readiness = Reply::to(client().get(format!("{}/readyz", gateway.url))).await;
    assert_eq!(readiness.status, 503);
    assert_says(&readiness.text, why);
}

#[tokio::test]
async fn on_a_full_disk_a_gateway_starts_ships_hears_kills_and_is_not_ready() {
    let mut arrestor = Deployment::start().await;
    arrestor.flightdeck.process.kill();
    arrestor.acme("earlier").call("lookup").await.ok();
    arrestor.gateways[0].process.restart_on_full_disk();
    assert_unready(&arrestor.gateways[0], "the audit spool cannot be written").await;

    arrestor.flightdeck.restart().await;
    arrestor.admin.event("MCP_TOOL_RESULT").await;
    assert_eq!(
        arrestor.admin.kill("doomed").await["confirmed"],
        json!(["g1"])
    );
    arrestor
        .acme("later")
        .call("lookup")
        .await
        .refused(503, "mcp_audit_unavailable");

    arrestor.gateways[0].process.limit_file_size(None);
    arrestor.gateways[0].await_status("/readyz", 200).await;
    arrestor.acme("later").call("lookup").await.ok();
}

#[tokio::test]
async fn a_gateway_whose_spool_is_full_is_not_ready() {
    let mut arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let gateway = arrestor.spawn_gateway("small", &[("ARRESTOR_SPOOL_SIZE", "64KiB")]);
    gateway.await_status("/readyz", 200).await;
    arrestor.flightdeck.process.kill();
    let mut sessions = (0..).map(|number| gateway.acme(&format!("run-{number}")));
    until("a full spool", async || {
        sessions.next().unwrap().call("lookup").await.status == 503
    })
    .await;
    assert_unready(&gateway, "the audit spool is full").await;

    arrestor.flightdeck.restart().await;
    gateway.await_status("/readyz", 200).await;
}

#[tokio::test]
async fn what_a_full_disk_kept_from_being_saved_is_not_lifted_by_a_restart() {
    for is_kill in [true, false] {
        let mut arrestor = Deployment::start().await;
        arrestor.gateways[0]
            .process
            .restart_ignoring_file_size_signal();
        arrestor.gateways[0].await_status("/readyz", 200).await;
        arrestor.gateways[0].process.limit_file_size(Some(0));
        if is_kill {
            assert_eq!(arrestor.admin.kill("run").await["confirmed"], json!(["g1"]));
        } else {
            arrestor
                .configure(json!({ "approval.required-tools": "refund" }))
                .await;
        }
        arrestor.flightdeck.process.kill();
        arrestor.gateways[0].process.restart();
        assert_unready(&arrestor.gateways[0], "waiting for Flightdeck").await;
        arrestor
            .acme("run")
            .call("refund")
            .await
            .refused(503, "gateway_not_ready");
    }
}

fn cut_in_half(path: &Path) {
    let whole = fs::read(path).unwrap();
    fs::write(path, &whole[..whole.len() / 2]).unwrap();
}

fn cut_last_line(path: &Path) {
    let whole = fs::read_to_string(path).unwrap();
    let end = whole
        .trim_end()
        .rfind('\n')
        .map_or(0, |newline| newline + 1);
    fs::write(path, &whole[..end]).unwrap();
}

fn delete(path: &Path) {
    fs::remove_file(path).unwrap();
}

#[tokio::test]
async fn a_damaged_list_lifts_no_kill() {
    for damage in [cut_in_half, cut_last_line, delete] {
        let mut arrestor = Deployment::start().await;
        for number in 0..KILLS {
            arrestor.admin.kill(&format!("run-{number}")).await;
        }
        arrestor.flightdeck.process.kill();
        arrestor.gateways[0].process.kill();
        damage(&arrestor.path("g1/revocations.v1"));

        arrestor.gateways[0].process.restart();
        assert_unready(&arrestor.gateways[0], "waiting for Flightdeck").await;
        arrestor.gateways[0]
            .process
            .await_log("the saved revocation list is unusable")
            .await;
        arrestor
            .acme("run-5")
            .call("lookup")
            .await
            .refused(503, "gateway_not_ready");

        arrestor.flightdeck.restart().await;
        arrestor.gateways[0].await_status("/readyz", 200).await;
        for number in 0..KILLS {
            arrestor
                .acme(&format!("run-{number}"))
                .call("lookup")
                .await
                .refused(403, "mcp_session_killed");
        }
    }
}

fn spool_file(arrestor: &Deployment) -> PathBuf {
    let mut paths = arrestor
        .path("g1/spool")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .find(|path| {
            path.extension()
                .is_some_and(|extension| extension == "jsonl")
        })
        .unwrap()
}

/// Every line is still an event.
fn change_a_letter(path: &Path) {
    let whole = fs::read_to_string(path).unwrap();
    fs::write(path, whole.replacen(r#""run""#, r#""rum""#, 1)).unwrap();
}

#[tokio::test]
async fn a_damaged_spool_is_on_record_as_a_gap() {
    let damages = [
        (cut_in_half as fn(&Path), "spool_bytes_missing"),
        (cut_last_line, "spool_bytes_missing"),
        (delete, "spool_bytes_missing"),
        (change_a_letter, "spool_bytes_changed"),
    ];
    for (damage, reason) in damages {
        let mut arrestor = Deployment::start().await;
        arrestor.flightdeck.process.kill();
        for tool in ["a", "b", "c"] {
            arrestor.acme("run").call(tool).await.ok();
        }
        arrestor.gateways[0].process.end(Signal::TERM);
        damage(&spool_file(&arrestor));

        arrestor.flightdeck.restart().await;
        arrestor.gateways[0].restart().await;
        assert_eq!(
            arrestor.admin.event("AUDIT_GAP").await["data"]["reason"],
            reason
        );
    }
}

/// Makes the gateway's next saving of its list hang, until someone reads the pipe that is returned.
async fn hang_the_list(arrestor: &mut Deployment) -> PathBuf {
    // The list is written anew through this file. A directory makes that fail, so it stays due.
    let draft = arrestor.path("g1/revocations.new");
    std::os::unix::fs::symlink(arrestor.path("g1/spool"), &draft).unwrap();
    arrestor.gateways[0].restart().await;

    let pipe = arrestor.path("g1/pipe");
    run(Command::new("mkfifo").arg(&pipe)).await.success();
    fs::rename(pipe, &draft).unwrap();
    draft
}

#[tokio::test]
async fn kills_take_effect_while_the_disk_hangs_and_are_confirmed_once_they_are_saved() {
    let mut arrestor = Deployment::start().await;
    let pipe = hang_the_list(&mut arrestor).await;
    for (number, session) in ["first", "second"].into_iter().enumerate() {
        let call = arrestor.acme(session).begin("wait", json!({}));
        until("the call to arrive", async || {
            arrestor.upstream.count() == number + 1
        })
        .await;
        let kill = format!("sessions/{session}/kill?workspace_id=acme&interrupt=true");
        arrestor.admin.act(&kill).await.ok();
        call.await.unwrap().fails(403, "interrupted");
    }
    let refusal = arrestor.acme("second").call("lookup").await;
    refusal.refused(403, "mcp_session_killed");

    let list_lag = async || arrestor.admin.get("fleet").await.ok()["items"][0]["listLag"].take();
    assert_eq!(list_lag().await, 2);
    fs::read(pipe).unwrap();
    until("the kills to be confirmed", async || list_lag().await == 0).await;
}

#[tokio::test]
async fn a_gateway_whose_disk_hangs_still_stops_at_a_signal() {
    let mut arrestor = Deployment::start().await;
    hang_the_list(&mut arrestor).await;
    let kill = "sessions/run/kill?workspace_id=acme";
    arrestor.admin.act(kill).await.ok();
    until("the kill to arrive", async || {
        arrestor.acme("run").call("lookup").await.status == 403
    })
    .await;

    let gateway = &mut arrestor.gateways[0].process;
    gateway.signal(Signal::TERM);
    assert!(gateway.exit().await.success());
}
