//! Native MCP by hand, for what no SDK lets a test choose or see.

use reqwest::header::{ACCEPT, HeaderMap};
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};

use super::{ACME_KEY, Server, client};

const STATELESS: &str = "2026-07-28";

#[derive(Clone)]
pub struct Rpc {
    gateway_url: String,
    route: String,
    pub headers: HeaderMap,
}

impl Rpc {
    pub(super) fn new(gateway_url: &str, route: &str) -> Self {
        Self {
            gateway_url: gateway_url.into(),
            route: route.into(),
            headers: HeaderMap::new(),
        }
        .with("authorization", &format!("Bearer {ACME_KEY}"))
    }

    pub fn with(mut self, header: &'static str, value: &str) -> Self {
        self.headers.insert(header, value.parse().unwrap());
        self
    }

    /// The same client, whose requests now land on another gateway.
    pub fn via(&self, gateway: &Server) -> Self {
        Self {
            gateway_url: gateway.url.clone(),
            ..self.clone()
        }
    }

    pub fn stateless(self) -> Self {
        self.with("mcp-protocol-version", STATELESS)
    }

    pub async fn initialize(self) -> Self {
        let client_info = json!({ "name": "test", "version": "1" });
        let params = json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client_info });
        let mut reply = self.begin("initialize", params).await;
        assert_eq!(
            reply.last().await["result"]["protocolVersion"],
            "2025-11-25"
        );
        let session = reply.response.headers()["mcp-session-id"].to_str().unwrap();
        let rpc = self
            .with("mcp-session-id", session)
            .with("mcp-protocol-version", "2025-11-25");
        rpc.notify("notifications/initialized", json!({})).await;
        rpc
    }

    pub fn http(&self, method: Method) -> RequestBuilder {
        let request = client().request(method, format!("{}{}", self.gateway_url, self.route));
        request
            .header(ACCEPT, "application/json, text/event-stream")
            .headers(self.headers.clone())
    }

    /// Every request has the id 1.
    pub fn request(&self, method: &str, mut params: Value) -> RequestBuilder {
        let mut request = self.http(Method::POST);
        if self
            .headers
            .get("mcp-protocol-version")
            .is_some_and(|revision| revision == STATELESS)
        {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = STATELESS.into();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
                json!({ "elicitation": {} });
            request = request.header("mcp-method", method);
            if let Some(name) = params["name"].as_str() {
                request = request.header("mcp-name", name);
            }
        }
        request.json(&json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }))
    }

    pub async fn notify(&self, method: &str, params: Value) {
        let message = json!({ "jsonrpc": "2.0", "method": method, "params": params });
        assert_eq!(
            self.http(Method::POST)
                .json(&message)
                .send()
                .await
                .unwrap()
                .status(),
            202
        );
    }

    pub async fn begin(&self, method: &str, params: Value) -> Events {
        Events::of(self.request(method, params)).await
    }

    pub async fn ask(&self, method: &str, params: Value) -> Value {
        self.begin(method, params).await.last().await
    }

    pub async fn call(&self, tool: &str, arguments: Value) -> Value {
        self.ask(
            "tools/call",
            json!({ "name": tool, "arguments": arguments }),
        )
        .await
    }

    pub async fn tool_names(&self) -> Vec<String> {
        let listing = self.ask("tools/list", json!({})).await;
        let tools = listing["result"]["tools"]
            .as_array()
            .unwrap_or_else(|| panic!("{listing}"));
        tools
            .iter()
            .map(|tool| tool["name"].as_str().unwrap().into())
            .collect()
    }
}

/// A reply's messages as they arrive, from an event stream or a JSON body. A comment comes as a string.
pub struct Events {
    pub response: Response,
    unread: Vec<u8>,
}

impl Events {
    pub async fn of(request: RequestBuilder) -> Self {
        Self {
            response: request.send().await.unwrap(),
            unread: Vec::new(),
        }
    }

    pub async fn next(&mut self) -> Option<Value> {
        let mut searched = 0;
        loop {
            let end = self.unread[searched..]
                .iter()
                .position(|byte| *byte == b'\n')
                .map(|at| searched + at + 1);
            if end.is_none() {
                searched = self.unread.len();
                if let Some(piece) = self.response.chunk().await.unwrap() {
                    self.unread.extend_from_slice(&piece);
                    continue;
                }
            }
            let line =
                String::from_utf8(self.unread.drain(..end.unwrap_or(searched)).collect()).unwrap();
            searched = 0;
            match line.strip_prefix("data:").unwrap_or(&line).trim() {
                _ if line.is_empty() => return None,
                json if json.starts_with('{') => return Some(serde_json::from_str(json).unwrap()),
                comment if comment.starts_with(':') => return Some(comment.into()),
                _ => {}
            }
        }
    }

    pub async fn rest(&mut self) -> Vec<Value> {
        let mut messages = Vec::new();
        while let Some(message) = self.next().await {
            messages.push(message);
        }
        messages
    }

    pub async fn last(&mut self) -> Value {
        self.rest()
            .await
            .pop()
            .unwrap_or_else(|| panic!("no message in {:?}", self.response))
    }
}
