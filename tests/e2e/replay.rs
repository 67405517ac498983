//! What other settings would have done.

use std::fs;

use crate::harness::*;

#[tokio::test]
async fn recorded_calls_are_replayed_under_proposed_settings_which_are_not_saved() {
    let arrestor = Deployment::start().await;
    for number in 0..6 {
        arrestor
            .acme("honest")
            .begin("lookup_invoice", json!({ "id": number }))
            .await
            .unwrap();
        arrestor.acme("polling").call("job_status").await;
    }
    for _ in 0..3 {
        arrestor.acme("failing").call("fail").await.ok();
    }
    arrestor.admin.events("MCP_TOOL_RESULT", 11).await;
    for event in arrestor.admin.events("AGENT_LOOP_DETECTED", 4).await {
        assert_eq!(
            event["data"]["argumentsDiffered"] == true,
            event["sessionId"] == "honest"
        );
    }
    let replay = async |settings: &[&str]| {
        let mut command = arrestor.cli(&["replay", "--workspace", "acme", "--json"]);
        command.args(settings.iter().flat_map(|setting| ["--set", setting]));
        serde_json::from_str::<Value>(&run(&mut command).await.success()).unwrap()
    };
    let refused = |session: &str, at: u8| json!({ "sessionId": session, "refusedAt": at });
    assert_has(
        &replay(&[]).await,
        json!({ "items": [refused("honest", 5), refused("polling", 5)], "sessions": 3, "calls": 15 }),
    );
    let proposed = [
        "agentic.loop-detection.match=progress",
        "agentic.loop-detection.polling-tools=job_*",
        "approval.required-tools=lookup_*",
    ];
    let held = json!([{ "sessionId": "honest", "heldAt": [1, 2, 3, 4, 5, 6] }]);
    assert_has(
        &replay(&proposed).await,
        json!({ "items": [refused("failing", 3)], "held": held }),
    );
    assert_eq!(
        arrestor.admin.get("workspaces/acme/settings").await.ok(),
        json!({})
    );
    run(&mut arrestor.cli(&["replay"]))
        .await
        .fails(1, "acme, globex");
}

#[tokio::test]
async fn a_trace_file_is_replayed_offline_as_people_save_it() {
    let directory = tempfile::TempDir::new().unwrap();
    let run_of = |id: &str, numbers: &[u8]| {
        let calls = numbers
            .iter()
            .map(|n| json!({ "tool": "get", "args": { "n": n }, "result_sha256": null, "is_error": null }));
        json!({ "id": id, "success": true, "calls": Vec::from_iter(calls) })
    };
    let traces = format!(
        "\u{feff}{}\r\n\r\n{}",
        run_of("honest", &Vec::from_iter(0..100)),
        run_of("stuck", &[1; 5])
    );
    let replay = async |traces: &str, setting: &str| {
        fs::write(directory.path().join("runs"), traces).unwrap();
        run(arrestor()
            .args(["replay", "--traces", "runs", "--set", setting])
            .current_dir(&directory))
        .await
    };
    assert_says(
        &replay(&traces, "agentic.loop-detection.match=tool")
            .await
            .success(),
        "successful runs: 2 of 2",
    );
    let by_progress = replay(&traces, "agentic.loop-detection.match=progress")
        .await
        .success();
    assert!(
        by_progress.contains("stuck") && !by_progress.contains("honest"),
        "{by_progress}"
    );
    replay(&traces, "pii.action=block")
        .await
        .fails(1, "is neither");
    replay(&format!("{traces}\n{{\"id\": 1}}"), "approval.links=off")
        .await
        .fails(1, "missing field `calls` at line 4");
}
