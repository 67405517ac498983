//! A client of the admin API.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use arrestor_net::outbound::Trust;
use arrestor_net::root_cause;
use arrestor_net::secret::Tokens;
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Response, Url};
use serde_json::Value;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Flightdeck's admin address
    #[arg(
        long,
        global = true,
        env = "ARRESTOR_URL",
        default_value = "http://127.0.0.1:8090"
    )]
    url: String,
    /// Admin token [default: ARRESTOR_OWNER_TOKEN]
    #[arg(long, global = true, env = "ARRESTOR_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

/// An HTTP client for one Flightdeck, with the admin token to call it with.
pub struct Admin {
    client: Client,
    url: String,
    tokens: Tokens,
}

impl Options {
    pub fn connect(self) -> anyhow::Result<Admin> {
        let token = self
            .token
            .or_else(|| std::env::var("ARRESTOR_OWNER_TOKEN").ok());
        let token =
            token.context("an admin token is needed: give --token, or set ARRESTOR_TOKEN")?;
        let tokens: Tokens = token
            .parse()
            .map_err(|why| anyhow!("the admin token is invalid: {why}"))?;
        Admin::new(&self.url, tokens)
    }
}

impl Admin {
    pub fn new(url: &str, tokens: Tokens) -> anyhow::Result<Self> {
        let parsed = Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let parsed = parsed
            .with_context(|| format!("`{url}` must start with http:// or https:// (--url)"))?;

        let mut client = Client::builder()
            .tls_backend_preconfigured(Trust::system().0)
            .redirect(Policy::none())
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(Duration::from_mins(5));
        if parsed.host_str().is_some_and(arrestor_net::is_loopback) {
            client = client.no_proxy();
        }
        Ok(Self {
            client: client.build()?,
            url: parsed.as_str().trim_end_matches('/').into(),
            tokens,
        })
    }

    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.client
            .request(method, format!("{}/v1/admin/{route}", self.url))
            .bearer_auth(self.tokens.current())
    }

    /// Fetches every page of a list, and returns the items of them all.
    pub async fn list(&self, route: &str) -> anyhow::Result<Vec<Value>> {
        self.pages(|| self.request(Method::GET, route)).await
    }

    /// As `list`, where `request` makes the request for a page, without its cursor.
    pub async fn pages(&self, request: impl Fn() -> RequestBuilder) -> anyhow::Result<Vec<Value>> {
        let mut items = Vec::new();
        let mut cursor = Some(String::new());
        while let Some(after) = cursor {
            let request = request().query(&[("cursor", after)]);
            let mut page: Value = self.send(request).await?.json().await?;
            let page_items = page["items"]
                .as_array_mut()
                .context("the answer is not that of Flightdeck")?;
            items.append(page_items);
            cursor = page["nextCursor"].as_str().map(Into::into);
        }
        Ok(items)
    }

    /// Sends the request. Any response but a success becomes an error, in Flightdeck's words.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.send().await;
        let response = response.map_err(|error| {
            anyhow!(
                "cannot reach Flightdeck at {}: {}",
                self.url,
                root_cause(&error)
            )
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }

        let body: Value = response.json().await.unwrap_or_default();
        let error = &body["error"];
        if error["type"] == "admin_error"
            && let Some(message) = error["message"].as_str()
        {
            // The commands have a flag where the API has this parameter.
            bail!(
                "{}",
                message.replace("with `workspace_id`", "with --workspace")
            );
        }
        bail!(
            "{} answered {status}, and does not look like Flightdeck's admin address",
            self.url
        )
    }
}
