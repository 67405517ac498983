//! The servers of the MCP SDKs, behind a gateway.

use super::{Deployment, Fixture, Sdk, assert_says, json};

const RECORD: &str = "executed.jsonl";

/// Registers a server of the Python SDK as `crm`.
pub async fn sdk_server(arrestor: &Deployment, environment: &str) -> Fixture {
    let server = Fixture::sdk_server(environment, &arrestor.path(RECORD)).await;
    arrestor.register("crm", &server.url).await;
    server
}

pub fn executed(arrestor: &Deployment, tool: &str) -> usize {
    std::fs::read_to_string(arrestor.path(RECORD))
        .unwrap()
        .lines()
        .filter(|line| line.contains(tool))
        .count()
}

pub async fn use_everything(arrestor: &Deployment) {
    for (route, prefix, sdk) in [
        ("/mcp/crm", "", Sdk::TypeScript1),
        ("/mcp/crm", "", Sdk::Python2("auto")),
        ("/mcp", "crm__", Sdk::TypeScript2("auto")),
    ] {
        let (mut client, _) = sdk
            .connect(&format!("{}{route}", arrestor.gateways[0].url), None)
            .await;
        let sum = client
            .call(&format!("{prefix}get-sum"), json!({ "a": 2, "b": 40 }))
            .await;
        assert_says(&sum["result"].to_string(), "42");
        let (name, arguments) = (
            format!("{prefix}trigger-long-running-operation"),
            json!({ "duration": 0.3, "steps": 3 }),
        );
        client
            .send(json!({ "name": name, "arguments": arguments, "progress": true }))
            .await;
        let (progress, answer) = client.follow().await;
        assert_eq!(progress[0]["total"].as_f64(), Some(3.));
        assert_says(&answer["result"].to_string(), "completed");
    }
    let rpc = arrestor.gateways[0].rpc("/mcp/crm").initialize().await;
    let uri = rpc.ask("resources/list", json!({})).await["result"]["resources"][0]["uri"].take();
    assert!(uri.is_string());
    assert_eq!(
        rpc.ask("resources/read", json!({ "uri": uri })).await["result"]["contents"][0]["uri"],
        uri
    );
    let prompt = rpc
        .ask("prompts/get", json!({ "name": "simple-prompt" }))
        .await;
    assert_eq!(prompt["result"]["messages"][0]["role"], "user");
}
