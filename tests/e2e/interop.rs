//! The official Python SDK on both sides of the gateway, in both eras of the protocol.

use std::process::Stdio;

use reqwest::Method;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use crate::harness::*;

struct SdkClient {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl SdkClient {
    fn connect(environment: &str, era: &str, gateway: &Server, session: &str) -> Self {
        let mut command = tokio::process::Command::from(python(environment, "mcp_client.py"));
        command.args([
            &format!("{}/mcp/crm", gateway.url),
            "--key",
            ACME_KEY,
            "--session",
            session,
            "--era",
            era,
        ]);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Self { answers: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    async fn send(&mut self, tool: &str, arguments: Value) {
        let line = format!("{}\n", json!({ "name": tool, "arguments": arguments }));
        self.process.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
    }

    async fn answer(&mut self) -> Value {
        let line = tokio::time::timeout(PATIENCE, self.answers.next_line()).await.unwrap().unwrap();
        serde_json::from_str(&line.expect("the client ended")).unwrap()
    }
}

/// Registers a server of the SDK as `crm`.
async fn sdk_server(arrestor: &Deployment, environment: &str) -> Process {
    let (mut command, port) = (python(environment, "mcp_server.py"), free_port());
    command.args(["--port", &port.to_string(), "--record"]).arg(arrestor.path("executed.jsonl"));
    let server = Process::spawn(command);
    await_port(port).await;
    let url = format!("http://127.0.0.1:{port}/mcp");
    arrestor.admin.put("workspaces/acme/mcp-servers/crm", json!({ "url": url })).await.ok();
    server
}

async fn await_port(port: u16) {
    until("the Python server", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
}

fn executed(arrestor: &Deployment, tool: &str) -> usize {
    std::fs::read_to_string(arrestor.path("executed.jsonl"))
        .unwrap()
        .lines()
        .filter(|line| line.contains(tool))
        .count()
}

/// `clients` are each an environment, an era, and the revision that it should settle on.
async fn governs_sdk_clients(server_environment: &str, clients: &[(&str, &str, &str)]) {
    let arrestor =
        Deployment::with(Setup::settings(json!({ "approval.required-tools": "payment_refund" }))).await;
    let _server = sdk_server(&arrestor, server_environment).await;
    for (done, (environment, era, revision)) in clients.iter().enumerate() {
        let session = format!("run-{done}");
        let mut client = SdkClient::connect(environment, era, &arrestor.gateways[0], &session);
        let greeting = client.answer().await;
        assert_eq!(greeting["protocolVersion"], *revision);
        assert_says(&greeting["tools"].to_string(), "payment_refund");
        client.send("lookup_invoice", json!({ "invoice_id": "INV-1" })).await;
        assert_says(&client.answer().await["result"].to_string(), "INV-1");

        client.send("payment_refund", json!({ "invoice_id": "INV-2", "amount": 40 })).await;
        let approval = arrestor.admin.pending().await;
        assert_eq!(executed(&arrestor, "payment_refund"), done);
        arrestor.admin.resolve(&approval, "approve").await.ok();
        assert_says(&client.answer().await["result"].to_string(), "INV-2");
        assert_eq!(executed(&arrestor, "payment_refund"), done + 1);

        client.send("fail", json!({})).await;
        assert_eq!(client.answer().await["result"]["isError"], true);
        arrestor.admin.kill(&session).await;
        client.send("lookup_invoice", json!({ "invoice_id": "INV-3" })).await;
        assert_eq!(client.answer().await["error"]["data"]["code"], "mcp_session_killed");

        let calls = arrestor.admin.items(&format!("mcp/tool-calls?session_id={session}"), 4).await;
        let outcomes: Vec<_> = calls.iter().rev().map(|call| &call["outcome"]).collect();
        assert_eq!(outcomes, ["success", "success", "error", "refused"]);
    }
}

#[tokio::test]
async fn sdk_clients_are_held_approved_and_killed_on_a_current_server() {
    let clients = [
        ("python", "auto", "2026-07-28"),
        ("python", "handshake", "2025-11-25"),
        ("python-mcp1", "handshake", "2025-11-25"),
    ];
    governs_sdk_clients("python", &clients).await;
}

#[tokio::test]
async fn sdk_clients_are_held_approved_and_killed_on_a_handshake_era_server() {
    governs_sdk_clients(
        "python-mcp1",
        &[("python", "auto", "2025-11-25"), ("python-mcp1", "handshake", "2025-11-25")],
    )
    .await;
}

#[tokio::test]
async fn the_rest_route_speaks_to_both_eras_and_outlasts_a_forgotten_session() {
    for environment in ["python", "python-mcp1"] {
        let arrestor = Deployment::start().await;
        let (mut server, agent) = (sdk_server(&arrestor, environment).await, arrestor.acme("run"));
        let listing = Reply::to(agent.request(Method::GET, "/mcp/crm/tools/list")).await.ok();
        assert_says(&listing["tools"].to_string(), "lookup_invoice");
        let lookup =
            async || Reply::to(agent.tool_request("lookup_invoice", json!({ "invoice_id": "INV-1" }))).await;
        assert_says(&lookup().await.ok()["content"].to_string(), "INV-1");

        server.restart();
        let url = arrestor.admin.get("workspaces/acme/mcp-servers/crm").await.ok()["url"].take();
        await_port(reqwest::Url::parse(url.as_str().unwrap()).unwrap().port().unwrap()).await;
        lookup().await.ok();
        assert_eq!(executed(&arrestor, "lookup_invoice"), 2);
    }
}
