//! A model provider and an A2A peer beside the MCP server, and calls to each.

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{ACME_KEY, Agent, Deployment, Driven, Fixture, Reply, client, python};

pub const PROVIDER_KEY: &str = "the-providers-own-key";
/// What the stand-in provider's usual answer costs.
pub const CALL_USD: f64 = 0.00705;

impl Fixture {
    pub fn at(&self, path: &str) -> String {
        self.url.replace("/mcp", path)
    }

    /// What a provider or a peer has been sent.
    pub async fn requests(&self) -> Vec<Value> {
        Reply::to(client().get(self.at("/requests"))).await.ok()["items"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Lets its gated answers go on.
    pub async fn release(&self) {
        assert!(Reply::to(client().post(self.at("/release"))).await.status < 300);
    }
}

impl Deployment {
    pub async fn import(&self, mut acme: Value) {
        acme["id"] = "acme".into();
        self.admin
            .post("config/import", json!({ "workspaces": [acme] }))
            .await
            .ok();
    }

    /// Serves `gpt-*` and `claude-*` for `acme`. Only the two `-test` models have a price.
    pub async fn add_provider(&self) -> Fixture {
        let provider = Fixture::python("python", "model_provider.py", &[]).await;
        let spec = |api: &str, path: &str, family: &str| {
            let prices = json!({ format!("{family}-test"): { "input": 2.5, "output": 10, "cache-read": 0.25 } });
            json!({ "id": api, "api": api, "url": provider.at(path), "api-key": PROVIDER_KEY, "models": [format!("{family}-*")], "prices": prices })
        };
        self.import(
            json!({ "providers": [spec("openai", "/v1", "gpt"), spec("anthropic", "", "claude")] }),
        )
        .await;
        provider
    }

    /// One peer on the official SDK, as the agents `pricing`, `b`, `c` and `d` of `acme`.
    pub async fn add_peer(&self, environment: &str) -> Fixture {
        let peer = Fixture::python(environment, "a2a_server.py", &[]).await;
        self.import(json!({ "agents": (["pricing", "b", "c", "d"].map(|id| json!({ "id": id, "url": peer.at("/") }))) })).await;
        peer
    }

    pub fn model_client(&self, session: &str) -> Driven {
        let mut command = python("python", "model_client.py");
        command.args([
            &self.gateways[0].url,
            "--key",
            ACME_KEY,
            "--session",
            session,
        ]);
        Driven::spawn(command)
    }

    /// Returns the client, and the card that it has resolved.
    pub async fn a2a_client(&self, environment: &str, session: &str) -> (Driven, Value) {
        let mut command = python(environment, "a2a_client.py");
        command.args([
            &format!("{}/a2a/pricing", self.gateways[0].url),
            "--key",
            ACME_KEY,
            "--session",
            session,
        ]);
        let mut client = Driven::spawn(command);
        let card = client.answer().await["card"].take();
        (client, card)
    }
}

impl Agent {
    /// `extra` adds to the body, or replaces its members.
    pub fn model_request(&self, route: &str, extra: Value) -> RequestBuilder {
        let model = if route.starts_with("messages") {
            "claude-test"
        } else {
            "gpt-test"
        };
        let mut body = json!({ "model": model, "max_tokens": 1000, "messages": [{ "role": "user", "content": "hi" }] });
        body.as_object_mut()
            .unwrap()
            .extend(extra.as_object().unwrap().clone());
        self.request(Method::POST, &format!("/v1/{route}"))
            .json(&body)
    }

    pub async fn chat(&self, extra: Value) -> Reply {
        Reply::to(self.model_request("chat/completions", extra)).await
    }

    /// `test` steers the peer.
    pub fn hop_request(
        &self,
        agent: &str,
        method: &str,
        text: &str,
        test: Value,
    ) -> RequestBuilder {
        let id = uuid::Uuid::new_v4();
        let message = json!({ "messageId": id, "role": "ROLE_USER", "parts": [{ "text": text }], "metadata": { "test": test } });
        let request = self
            .request(Method::POST, &format!("/a2a/{agent}"))
            .header("a2a-version", "1.0");
        request
            .json(&json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": { "message": message } }))
    }

    pub fn message(&self, agent: &str, text: &str) -> RequestBuilder {
        self.hop_request(agent, "SendMessage", text, json!({}))
    }

    pub async fn hop(&self, text: &str) -> Reply {
        Reply::to(self.message("pricing", text)).await
    }

    /// The same text as a tool call, a model call and a hop.
    pub async fn on_each_plane(&self, text: &str) -> [Reply; 3] {
        let tool = Reply::to(self.tool_request("lookup", json!({ "text": text }))).await;
        [
            tool,
            self.chat(json!({ "messages": [{ "role": "user", "content": text }] }))
                .await,
            self.hop(text).await,
        ]
    }
}

impl Reply {
    /// The status, and the refusal's code on whichever plane.
    pub fn verdict(&self) -> (u16, &str) {
        let error = &self.body["error"];
        (
            self.status,
            error["code"]
                .as_str()
                .or(error["data"][0]["reason"].as_str())
                .unwrap_or_default(),
        )
    }
}
