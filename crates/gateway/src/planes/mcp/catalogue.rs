//! A server's tools: what the gateway needs to know of them, and what it adds for a caller.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use arrestor_rules::approval::ApprovalRules;
use arrestor_rules::json::{self, Object};
use http::{HeaderMap, HeaderName};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::Server;
use super::client::Client;
use super::headers::encode_header;
use super::hop::Hop;

const TRUSTED_FOR: Duration = Duration::from_mins(5);
const ASK_AGAIN_AFTER: Duration = Duration::from_mins(1);
/// How long a call waits for the listing, which then goes on without it.
const PATIENCE: Duration = Duration::from_secs(2);

/// A tool as its server lists it.
pub struct Tool {
    pub name: String,
    json: Box<RawValue>,
}

impl Tool {
    pub fn read(json: Box<RawValue>) -> Option<Self> {
        let name =
            serde_json::from_str(Object::parse(json.get()).ok()?.member("name")?.get()).ok()?;
        Some(Self { name, json })
    }

    /// Before the stateless era only an object could be an output, and clients reject a list that says otherwise.
    pub fn for_older_clients(self) -> Self {
        let tool = Object::parse(self.json.get()).unwrap_or_default();
        let schema = tool
            .member("outputSchema")
            .and_then(|it| serde_json::from_str::<Value>(it.get()).ok());
        let unfit = schema.filter(|schema| schema["type"] != "object");
        let json =
            unfit.and_then(|_| RawValue::from_string(tool.edited(&[("outputSchema", None)])).ok());
        Self {
            json: json.unwrap_or(self.json),
            ..self
        }
    }

    /// Its JSON under this name, marked if calls to it wait for a person.
    pub fn shown(&self, name: &str, server: &str, rules: &ApprovalRules) -> String {
        let (tool, name) = (
            Object::parse(self.json.get()).unwrap_or_default(),
            json::quoted(name),
        );
        let meta = rules.for_tool(server, &self.name).map(|_| {
            tool.object("_meta")
                .unwrap_or_default()
                .edited(&[("dvara/approval_required", Some("true"))])
        });
        tool.edited(&[
            ("name", Some(&name)),
            (
                "_meta",
                meta.as_deref().or(tool.member("_meta").map(RawValue::get)),
            ),
        ])
    }
}

/// One page of `tools/list`, with its held tools marked.
pub fn marked_page(page: &str, server: &str, rules: &ApprovalRules) -> Option<String> {
    let page = Object::parse(page).ok()?;
    let tools: Vec<&RawValue> = serde_json::from_str(page.member("tools")?.get()).ok()?;
    let mark = |json: &RawValue| match Tool::read(json.to_owned()) {
        Some(tool) => tool.shown(&tool.name, server, rules),
        None => json.get().to_owned(),
    };
    // The marks are this workspace's own, so no shared cache may keep the page.
    let scope = page.member("cacheScope").map(|_| r#""private""#);
    Some(page.edited(&[
        ("tools", Some(&json::array(tools.into_iter().map(mark)))),
        ("cacheScope", scope),
    ]))
}

struct Facts {
    read_only: bool,
    /// In the stateless era, the arguments to repeat as headers, each by its path.
    param_headers: Vec<(Vec<String>, HeaderName)>,
}

struct Listing {
    tools: HashMap<String, Facts>,
    listed_at: Instant,
}

/// What the server's last listing said.
#[derive(Default)]
pub struct Catalogue {
    listing: ArcSwapOption<Listing>,
    asked_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Catalogue {
    pub fn learn(&self, tools: &[Tool]) {
        let facts = |tool: &Tool| {
            let json: Value = serde_json::from_str(tool.json.get()).unwrap_or_default();
            let mut param_headers = Vec::new();
            collect_param_headers(&json["inputSchema"], &[], &mut param_headers);
            (
                tool.name.clone(),
                Facts {
                    read_only: json["annotations"]["readOnlyHint"] == true,
                    param_headers,
                },
            )
        };
        self.listing.store(Some(Arc::new(Listing {
            tools: tools.iter().map(facts).collect(),
            listed_at: Instant::now(),
        })));
    }

    pub fn find(&self, is_wanted: impl Fn(&str) -> bool) -> Option<String> {
        self.listing
            .load()
            .as_ref()?
            .tools
            .keys()
            .find(|name| is_wanted(name))
            .cloned()
    }

    fn read_only(&self, tool: &str) -> Option<bool> {
        let listing = self.listing.load();
        let listing = listing
            .as_ref()
            .filter(|listing| listing.listed_at.elapsed() < TRUSTED_FOR)?;
        Some(listing.tools.get(tool)?.read_only)
    }

    pub fn add_param_headers(&self, headers: &mut HeaderMap, tool: &str, arguments: &str) {
        let listing = self.listing.load();
        let facts = listing.as_ref().and_then(|listing| listing.tools.get(tool));
        for (path, name) in facts.into_iter().flat_map(|facts| &facts.param_headers) {
            let member = |json, key: &String| Some(Object::parse(json).ok()?.member(key)?.get());
            if let Some(json) = path.iter().try_fold(arguments, member) {
                let text = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
                headers.insert(name, encode_header(&text));
            }
        }
    }
}

fn collect_param_headers(
    schema: &Value,
    path: &[String],
    wanted: &mut Vec<(Vec<String>, HeaderName)>,
) {
    if let Some(Ok(name)) = schema["x-mcp-header"]
        .as_str()
        .map(|name| format!("mcp-param-{name}").parse())
    {
        wanted.push((path.to_vec(), name));
    }
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        collect_param_headers(
            property,
            &[path, std::slice::from_ref(key)].concat(),
            wanted,
        );
    }
}

/// The client's own listing may have passed another gateway, so this one asks the server itself.
pub async fn is_read_only(hop: &Hop<'_>, server: &Arc<Server>, tool: &str) -> bool {
    let catalogue = &server.catalogue;
    if let Some(read_only) = catalogue.read_only(tool) {
        return read_only;
    }
    let mut asked_at = catalogue.asked_at.lock().await;
    if asked_at.is_none_or(|at| at.elapsed() > ASK_AGAIN_AFTER) && hop.screen_caller().is_ok() {
        *asked_at = Some(Instant::now());
        let client = Client::new(&hop.exchange.worker, &hop.caller, server, None, None);
        timeout(
            PATIENCE,
            tokio::spawn(async move { client.list_tools().await }),
        )
        .await
        .ok();
    }
    catalogue.read_only(tool).unwrap_or(false)
}
