//! What a server has said about itself: its tools, and its instructions for models.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use arrestor_rules::call::MAX_OPERATION_BYTES;
use arrestor_rules::json::Object;
use http::{HeaderMap, HeaderName};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::headers;

const TRUSTED_FOR: Duration = Duration::from_mins(5);
/// Flightdeck is told this many names of one server at a time.
const MAX_REPORTED_NAMES: usize = 2000;

/// A tool as its server lists it.
pub struct Tool {
    pub name: String,
    pub json: Box<RawValue>,
}

impl Tool {
    /// `None` if it has no name.
    pub fn read(json: Box<RawValue>) -> Option<Self> {
        let name = Object::parse(json.get()).ok()?.member("name")?;
        let name = serde_json::from_str(name.get()).ok()?;
        Some(Self { name, json })
    }

    pub fn total_size(tools: &[Self]) -> usize {
        tools.iter().map(|tool| tool.json.get().len()).sum()
    }
}

#[derive(Default)]
pub struct Catalogue {
    listing: ArcSwapOption<Listing>,
    /// The names in the listings that have passed since Flightdeck was last told.
    unreported_names: parking_lot::Mutex<BTreeSet<String>>,
    /// When the gateway last asked for a listing on its own account. It is locked while it asks.
    pub listing_asked_at: Mutex<Option<Instant>>,
    /// Empty if the server has none, and absent until a handshake has told.
    pub instructions: ArcSwapOption<String>,
    /// The same as `listing_asked_at`, for the instructions.
    pub instructions_asked_at: Mutex<Option<Instant>>,
}

struct Listing {
    tools: HashMap<String, ToolFacts>,
    listed_at: Instant,
}

/// What governance and the client need to know of a tool.
struct ToolFacts {
    is_read_only: bool,
    param_headers: Vec<ParamHeader>,
}

/// An argument that the stateless revision repeats as a header.
struct ParamHeader {
    path: Vec<String>,
    name: HeaderName,
}

impl Catalogue {
    pub fn note_names(&self, tools: &[Tool]) {
        let mut names = self.unreported_names.lock();
        for tool in tools {
            if names.len() < MAX_REPORTED_NAMES && tool.name.len() <= MAX_OPERATION_BYTES {
                names.insert(tool.name.clone());
            }
        }
    }

    pub fn take_unreported_names(&self) -> Vec<String> {
        std::mem::take(&mut *self.unreported_names.lock())
            .into_iter()
            .collect()
    }

    pub fn learn(&self, tools: &[Tool]) {
        self.note_names(tools);
        let tools = tools
            .iter()
            .map(|tool| (tool.name.clone(), ToolFacts::of(tool)));
        let listing = Listing {
            tools: tools.collect(),
            listed_at: Instant::now(),
        };
        self.listing.store(Some(Arc::new(listing)));
    }

    pub fn has_listing(&self) -> bool {
        self.listing.load().is_some()
    }

    /// The name of a listed tool that `is_wanted` accepts.
    pub fn find(&self, is_wanted: impl Fn(&str) -> bool) -> Option<String> {
        let listing = self.listing.load();
        listing
            .as_ref()?
            .tools
            .keys()
            .find(|name| is_wanted(name))
            .cloned()
    }

    /// `None` unless a recent listing has the tool.
    pub fn is_read_only(&self, tool: &str) -> Option<bool> {
        let listing = self.listing.load();
        let listing = listing.as_ref()?;
        if listing.listed_at.elapsed() >= TRUSTED_FOR {
            return None;
        }
        Some(listing.tools.get(tool)?.is_read_only)
    }

    pub fn add_param_headers(&self, request_headers: &mut HeaderMap, tool: &str, arguments: &str) {
        let listing = self.listing.load();
        let Some(facts) = listing.as_ref().and_then(|listing| listing.tools.get(tool)) else {
            return;
        };
        for header in &facts.param_headers {
            if let Some(json) = value_at(arguments, &header.path) {
                let text = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
                request_headers.insert(&header.name, headers::encode(&text));
            }
        }
    }
}

impl ToolFacts {
    fn of(tool: &Tool) -> Self {
        let json: Value = serde_json::from_str(tool.json.get()).unwrap_or_default();
        let mut param_headers = Vec::new();
        collect_param_headers(&json["inputSchema"], &[], &mut param_headers);
        Self {
            is_read_only: json["annotations"]["readOnlyHint"] == true,
            param_headers,
        }
    }
}

fn collect_param_headers(schema: &Value, path: &[String], found: &mut Vec<ParamHeader>) {
    if let Some(suffix) = schema["x-mcp-header"].as_str()
        && let Ok(name) = format!("{}{suffix}", headers::PARAM_PREFIX).parse()
    {
        found.push(ParamHeader {
            path: path.to_vec(),
            name,
        });
    }
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        let mut property_path = path.to_vec();
        property_path.push(key.clone());
        collect_param_headers(property, &property_path, found);
    }
}

fn value_at<'a>(mut json: &'a str, path: &[String]) -> Option<&'a str> {
    for key in path {
        json = Object::parse(json).ok()?.member(key)?.get();
    }
    Some(json)
}
