//! Clients of the gateway and of the admin API.

use std::sync::LazyLock;

use arrestor_net::outbound::Trust;
use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{PATIENCE, assert_says, eventually};

/// It keeps no idle connection, since servers restart and each test has a runtime of its own.
pub fn client() -> &'static Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        let builder = Client::builder().tls_backend_preconfigured(Trust::system().0);
        builder
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .pool_max_idle_per_host(0)
            .timeout(PATIENCE)
            .build()
            .unwrap()
    });
    &CLIENT
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    pub body: Value,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        Self::try_to(request).await.unwrap()
    }

    pub async fn try_to(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let text = response.text().await?;
        Ok(Self {
            status,
            headers,
            body: serde_json::from_str(&text).unwrap_or_default(),
            text,
        })
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(
            matches!(self.status, 200 | 201),
            "{} {}",
            self.status,
            self.text
        );
        self.body
    }

    /// Returns the error object.
    #[track_caller]
    pub fn refused(&self, status: u16, code: &str) -> &Value {
        assert_eq!(
            (self.status, self.body["error"]["code"].as_str()),
            (status, Some(code)),
            "{}",
            self.text
        );
        &self.body["error"]
    }

    #[track_caller]
    pub fn fails(&self, status: u16, words: &str) {
        assert_eq!(self.status, status, "{}", self.text);
        assert_says(
            self.body["error"]["message"].as_str().unwrap_or_default(),
            words,
        );
    }
}

/// The value of one series, written as it is exposed. One that does not exist yet is 0.
pub async fn metric(server_url: &str, series: &str) -> u64 {
    let scrape = Reply::to(client().get(format!("{server_url}/metrics"))).await;
    assert_eq!(scrape.status, 200);
    scrape
        .text
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
        .unwrap_or(0)
}

/// One session's calls to one gateway.
#[derive(Clone)]
pub struct Agent {
    url: String,
    key: String,
    session: String,
}

impl Agent {
    pub fn new(url: &str, key: &str, session: &str) -> Self {
        Self {
            url: url.into(),
            key: key.into(),
            session: session.into(),
        }
    }

    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let request = client().request(method, format!("{}{route}", self.url));
        request
            .bearer_auth(&self.key)
            .header("x-session-id", self.session.as_bytes())
    }

    pub fn tool_request(&self, tool: &str, arguments: Value) -> RequestBuilder {
        self.request(Method::POST, "/mcp/crm/tools/call")
            .json(&json!({ "name": tool, "arguments": arguments }))
    }

    pub async fn call(&self, tool: &str) -> Reply {
        Reply::to(self.tool_request(tool, json!({}))).await
    }

    pub async fn call_natively(&self, tool: &str) -> Reply {
        let message = json!({ "jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": { "name": tool } });
        Reply::to(self.request(Method::POST, "/mcp/crm").json(&message)).await
    }

    /// Starts a call that will wait. Aborting the task is the client giving up.
    pub fn begin(&self, tool: &str, arguments: Value) -> JoinHandle<Reply> {
        tokio::spawn(Reply::to(self.tool_request(tool, arguments)))
    }
}

#[derive(Clone)]
pub struct Admin {
    url: String,
    token: String,
}

impl Admin {
    pub fn new(url: &str, token: &str) -> Self {
        Self {
            url: url.into(),
            token: token.into(),
        }
    }

    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        client()
            .request(method, format!("{}/v1/admin/{route}", self.url))
            .bearer_auth(&self.token)
    }

    pub async fn get(&self, route: &str) -> Reply {
        Reply::to(self.request(Method::GET, route)).await
    }

    pub async fn post(&self, route: &str, body: Value) -> Reply {
        Reply::to(self.request(Method::POST, route).json(&body)).await
    }

    pub async fn put(&self, route: &str, body: Value) -> Reply {
        Reply::to(self.request(Method::PUT, route).json(&body)).await
    }

    pub async fn delete(&self, route: &str) -> Reply {
        Reply::to(self.request(Method::DELETE, route)).await
    }

    /// A POST without a body.
    pub async fn act(&self, route: &str) -> Reply {
        Reply::to(self.request(Method::POST, route)).await
    }

    /// Waits until the list has this many items, fails if it has more, and returns them.
    pub async fn items(&self, route: &str, count: usize) -> Vec<Value> {
        let enough = async || {
            let items: Vec<Value> =
                serde_json::from_value(self.get(route).await.ok()["items"].take()).unwrap();
            (items.len() >= count).then_some(items)
        };
        let items = eventually(&format!("{count} items at {route}"), enough).await;
        assert_eq!(items.len(), count, "{route}: {items:#?}");
        items
    }

    pub async fn await_empty(&self, route: &str) {
        let is_empty = async || self.get(route).await.ok()["items"] == json!([]);
        super::until(&format!("no items at {route}"), is_empty).await;
    }

    pub async fn events(&self, kind: &str, count: usize) -> Vec<Value> {
        self.items(&format!("audit/events?type={kind}&limit=1000"), count)
            .await
    }

    /// The one event of this type.
    pub async fn event(&self, kind: &str) -> Value {
        self.events(kind, 1).await.remove(0)
    }

    /// Creates a token, named after its role. A workspace role holds in `acme`.
    pub async fn token(&self, role: &str) -> String {
        let workspace = (!matches!(role, "owner" | "policy-admin")).then_some("acme");
        let created = self
            .post(
                "tokens",
                json!({ "name": role, "role": role, "workspaceId": workspace }),
            )
            .await
            .ok();
        created["token"].as_str().unwrap().into()
    }

    /// The id of the one pending approval.
    pub async fn pending(&self) -> String {
        self.items("approvals?status=pending", 1).await[0]["id"]
            .as_str()
            .unwrap()
            .into()
    }

    pub async fn resolve(&self, approval_id: &str, action: &str) -> Reply {
        self.act(&format!("approvals/{approval_id}/resolve?action={action}"))
            .await
    }

    /// Kills a session of `acme`, and waits for the gateways.
    pub async fn kill(&self, session: &str) -> Value {
        self.act(&format!(
            "sessions/{session}/kill?workspace_id=acme&wait=true"
        ))
        .await
        .ok()
    }
}
