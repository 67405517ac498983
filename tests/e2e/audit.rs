//! Evidence: the chain, its export, and what verification catches.

use std::fs;

use futures_util::future::join_all;
use uuid::Uuid;

use crate::harness::*;

async fn verify(arrestor: &Deployment, lines: &[String], flags: &[&str]) -> Outcome {
    fs::write(arrestor.path("checked.jsonl"), lines.join("\n")).unwrap();
    run(arrestor
        .cli(&["audit", "verify", "checked.jsonl"])
        .args(flags))
    .await
}

/// Checks the file that `verify` last wrote, with none of Arrestor's code.
async fn verify_in_python(arrestor: &Deployment) -> Outcome {
    let mut command = python("python", "verify_export.py");
    run(command
        .arg(arrestor.path("checked.jsonl"))
        .arg(&arrestor.secrets["ARRESTOR_VERIFY_KEY"]))
    .await
}

async fn with_calls(count: usize) -> Deployment {
    let arrestor = Deployment::start().await;
    for number in 0..count {
        arrestor
            .acme("run")
            .call(&format!("tool_{number}\u{2028}é\0\""))
            .await
            .ok();
    }
    arrestor.admin.events("MCP_TOOL_RESULT", count).await;
    arrestor
}

#[tokio::test]
async fn an_untouched_export_verifies_and_no_touched_one_does() {
    let arrestor = with_calls(3).await;
    // Nine records of acme, three of globex, and two checkpoints.
    let export = arrestor.export("export.jsonl", &[]).await;
    assert_says(
        &verify(&arrestor, &export, &[]).await.success(),
        "Records: 12, chains: 2",
    );
    assert_says(
        &verify_in_python(&arrestor).await.success(),
        "12 records verified",
    );

    type Tamper = fn(&mut Vec<String>);
    let tamperings: [(Tamper, &str); 7] = [
        (
            |lines| lines[3] = lines[3].replace("tool_0", "tool_9"),
            "record 4 of acme/main was changed",
        ),
        (
            |lines| _ = lines.remove(3),
            "record 5 of acme/main follows record 3",
        ),
        (
            |lines| lines.swap(3, 4),
            "record 5 of acme/main follows record 3",
        ),
        (|lines| _ = lines.remove(0), "the export has 2 to 9"),
        (|lines| _ = lines.remove(8), "the export has 1 to 8"),
        (|lines| lines.truncate(12), "not covered by a checkpoint"),
        (
            |lines| lines.retain(|line| !line.contains("globex")),
            "had 2 chains",
        ),
    ];
    for (tamper, words) in tamperings {
        let mut lines = export.clone();
        tamper(&mut lines);
        verify(&arrestor, &lines, &[]).await.fails(1, words);
        assert_eq!(verify_in_python(&arrestor).await.code, Some(1), "{words}");
    }
    let later = arrestor.export("later.jsonl", &[]).await;
    let spliced = [&export[..13], &later[13..]].concat();
    verify(&arrestor, &spliced, &[])
        .await
        .fails(1, "from another export");
    assert_eq!(verify_in_python(&arrestor).await.code, Some(1));

    let other_key = &keygen().await["ARRESTOR_VERIFY_KEY"];
    verify(&arrestor, &export, &["--verify-key", other_key])
        .await
        .fails(1, "matches no verify key");
    verify(&arrestor, &[], &[]).await.fails(2, "no records");
    run(&mut arrestor.cli(&["audit", "verify", "missing.jsonl"]))
        .await
        .fails(2, "missing.jsonl");

    let resaved: Vec<_> = export
        .iter()
        .map(|line| format!("{line}\r"))
        .chain([String::new()])
        .collect();
    verify(&arrestor, &resaved, &[]).await.success();
}

#[tokio::test]
async fn a_checkpoint_held_outside_shows_a_tail_that_was_cut_in_the_database() {
    let arrestor = with_calls(1).await;
    arrestor
        .postgres
        .execute("CREATE TABLE earlier AS SELECT * FROM audit_chains")
        .await;
    arrestor.admin.kill("embarrassing").await;
    fs::write(
        arrestor.path("held.json"),
        arrestor.admin.get("audit/checkpoint").await.text,
    )
    .unwrap();
    let held = ["--checkpoint", "held.json"];
    let whole = arrestor.export("whole.jsonl", &[]).await;
    assert_says(
        &verify(&arrestor, &whole, &held).await.success(),
        "held checkpoints: 2",
    );

    let roll_back = "DELETE FROM audit_records WHERE type = 'AGENT_SESSION_KILLED';
        DELETE FROM audit_chains; INSERT INTO audit_chains SELECT * FROM earlier";
    arrestor.postgres.execute(roll_back).await;
    let cut = arrestor.export("cut.jsonl", &[]).await;
    verify(&arrestor, &cut, &[]).await.success();
    verify(&arrestor, &cut, &held)
        .await
        .fails(1, "its tail was cut");

    arrestor.admin.kill("harmless").await;
    verify(
        &arrestor,
        &arrestor.export("regrown.jsonl", &[]).await,
        &held,
    )
    .await
    .fails(1, "rewritten");
}

#[tokio::test]
async fn flightdeck_never_vouches_for_what_was_altered_in_the_database() {
    let arrestor = with_calls(1).await;
    let alter_block =
        "UPDATE ledger_blocks SET hmacs = set_byte(hmacs, 0, 255 - get_byte(hmacs, 0))
        WHERE last_position = 5";
    arrestor.postgres.execute(alter_block).await;
    verify(&arrestor, &arrestor.export("altered.jsonl", &[]).await, &[])
        .await
        .fails(1, "record 5 of acme/main");
    let alter_row = "UPDATE audit_records SET event = event || ' ' WHERE workspace_id = 'acme' AND position = 2";
    arrestor.postgres.execute(alter_row).await;
    verify(&arrestor, &arrestor.export("altered.jsonl", &[]).await, &[])
        .await
        .fails(1, "record 2 of acme/main");
    run(&mut arrestor.cli(&["audit", "export", "--to", "2999-01-01"]))
        .await
        .fails(1, "record 5 of acme/main");

    arrestor
        .postgres
        .execute("UPDATE audit_chains SET sealed_head = NULL WHERE workspace_id = 'globex'")
        .await;
    arrestor
        .admin
        .get("audit/checkpoint")
        .await
        .fails(409, "globex/main was altered");
    arrestor
        .admin
        .act("sessions/run/kill?workspace_id=globex")
        .await
        .ok();
    assert_eq!(
        arrestor.admin.event("AUDIT_GAP").await["workspaceId"],
        "globex"
    );
    let globex = arrestor
        .export("globex.jsonl", &["--workspace", "globex"])
        .await;
    verify(&arrestor, &globex, &[])
        .await
        .fails(1, "record 4 of globex/main does not continue");
}

#[tokio::test]
async fn a_head_that_was_put_back_breaks_its_chain_but_blocks_nothing() {
    let arrestor = with_calls(1).await;
    arrestor
        .postgres
        .execute("CREATE TABLE earlier AS SELECT * FROM audit_chains")
        .await;
    arrestor.admin.kill("first").await;
    arrestor
        .postgres
        .execute("DELETE FROM audit_chains; INSERT INTO audit_chains SELECT * FROM earlier")
        .await;
    arrestor
        .admin
        .get("audit/export")
        .await
        .fails(409, "acme/main was altered");
    arrestor.admin.kill("second").await;
    verify(&arrestor, &arrestor.export("broken.jsonl", &[]).await, &[])
        .await
        .fails(1, "does not continue");
}

fn intent(workspace_id: &str, timestamp: &str) -> String {
    let data =
        json!({ "callId": Uuid::new_v4(), "plane": "mcp", "serverId": "crm", "toolName": "a\0b" });
    let event = json!({
        "type": "MCP_TOOL_INTENT", "timestamp": timestamp, "workspaceId": workspace_id, "sessionId": "run", "data": data,
    });
    format!("{event}\n")
}

#[tokio::test]
async fn twenty_writers_on_empty_chains_make_chains_that_verify() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let (ship, time) = (arrestor.shipper(), "2026-03-01T09:00:00.123456789Z");
    let orders = [["east", "west"], ["west", "east"]]
        .into_iter()
        .cycle()
        .take(20);
    let batches: Vec<_> = orders
        .map(|order| (Uuid::new_v4(), order.map(|id| intent(id, time)).concat()))
        .collect();
    // Each batch goes twice, as it does when an answer is lost.
    join_all(
        batches
            .iter()
            .chain(&batches)
            .map(|(boot, lines)| ship(*boot, 0, lines)),
    )
    .await;

    let events = arrestor.verified_events().await;
    let is_intact =
        |event: &&Value| event["timestamp"] == time && event["data"]["toolName"] == "a\0b";
    assert_eq!(events.iter().filter(is_intact).count(), 40);
    arrestor
        .admin
        .items("mcp/tool-calls?workspace_id=east&tool_name=a%00b", 20)
        .await;
    assert_eq!(
        arrestor
            .admin
            .get("sessions/run?workspace_id=west")
            .await
            .ok()["toolCallCount"],
        20
    );
}

#[tokio::test]
async fn an_overlap_an_unreadable_line_and_a_gap_each_leave_the_spool_flowing() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let (ship, boot) = (arrestor.shipper(), Uuid::new_v4());
    let [first, second, third] = [(); 3].map(|()| intent("acme", "2026-03-01T09:00:00Z"));
    let overlapping = format!("{first}{{\"half\0\n{second}");
    ship(boot, 0, &first).await;
    ship(boot, 0, &overlapping).await;
    ship(boot, overlapping.len() + 100, &third).await;

    arrestor.admin.events("MCP_TOOL_INTENT", 3).await;
    assert_eq!(
        arrestor.admin.event("AUDIT_RECORD_UNREADABLE").await["data"]["base64"],
        "eyJoYWxmAA=="
    );
    assert_eq!(
        arrestor.admin.event("AUDIT_GAP").await["data"]["bytes"],
        100
    );
}

#[tokio::test]
async fn an_export_by_date_holds_both_end_days_and_verifies_alone() {
    let arrestor = Deployment::with(Setup {
        gateways: 0,
        ..Setup::default()
    })
    .await;
    let times = [
        "02-28T23:59:59.999",
        "03-01T00:00:00",
        "03-02T23:59:59.999",
        "03-03T00:00:00",
    ];
    let lines = times
        .map(|time| intent("acme", &format!("2020-{time}Z")))
        .concat();
    arrestor.shipper()(Uuid::new_v4(), 0, &lines).await;

    let export = arrestor
        .export(
            "march.jsonl",
            &["--from", "2020-03-01", "--to", "2020-03-02"],
        )
        .await;
    assert_says(
        &verify(&arrestor, &export, &[]).await.success(),
        "Records: 2, chains: 1",
    );
    assert_says(&export[0], times[1]);
    assert_says(&export[1], times[2]);
    verify_in_python(&arrestor).await.success();
    assert!(
        arrestor
            .export("none.jsonl", &["--to", "2019-01-01"])
            .await
            .is_empty()
    );
}
