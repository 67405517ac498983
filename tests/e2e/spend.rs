//! What model calls have cost, as a table, as CSV and against the budgets.

use crate::harness::*;

const FORMULA: &str = r#"=HYPERLINK("x";"y"),z"#;

#[tokio::test]
async fn usage_is_summed_by_caller_and_its_csv_keeps_names_as_text() {
    let settings =
        json!({ "budget.daily-usd": 100, "budget.key-daily-calls": 2, "budget.session-calls": 9 });
    let arrestor = Deployment::with(Setup::settings(settings)).await;
    let admin = &arrestor.admin;
    let _provider = arrestor.add_provider().await;
    arrestor
        .import(json!({ "keys": [{ "name": FORMULA, "secret": TEAMMATE_KEY }] }))
        .await;
    arrestor.gateways[0]
        .agent(TEAMMATE_KEY, "@run")
        .chat(json!({}))
        .await
        .ok();
    for session in ["007", "two"] {
        arrestor.acme(session).chat(json!({})).await.ok();
    }
    admin.items("usage?group_by=session", 3).await;

    let table = run(&mut arrestor.cli(&["usage"])).await.success();
    assert_says(&table, "gpt-test");
    assert_says(&table, &format!("Total: ${:.6}", 3.0 * CALL_USD));
    let command = ["usage", "--by", "day", "--key", "agent", "--json"];
    let by_day = run(&mut arrestor.cli(&command)).await.success();
    let by_day: Value = serde_json::from_str(&by_day).unwrap();
    assert_has(&by_day["items"][0], json!({ "calls": 2, "keyName": null }));

    let command = ["usage", "--by", "key,session", "--csv"];
    let csv = run(&mut arrestor.cli(&command)).await.success();
    assert_eq!(csv.lines().count(), 4, "{csv}");
    assert_says(&csv, r#","'@run","'=HYPERLINK(""x"";""y""),z","#);

    assert_says(&csv, r#","'007","agent","#);

    let budgets = admin.items("workspaces/acme/budgets", 6).await;
    assert_has(
        &budgets[0],
        json!({ "budget": "budget.daily-usd", "limit": 100.0, "usedUp": false }),
    );
    assert_has(
        &budgets[5],
        json!({ "sessionId": "two", "used": 1.0, "limit": 9.0 }),
    );
    let of_agent = budgets.iter().find(|it| it["keyName"] == "agent").unwrap();
    assert_has(of_agent, json!({ "used": 2.0, "usedUp": true }));
    assert_has(
        &admin.items("problems", 1).await[0],
        json!({ "kind": "used_up_budget" }),
    );
}
