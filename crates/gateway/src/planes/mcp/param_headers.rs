//! In the stateless era, a tool's schema may ask for some arguments to be repeated as headers.

use std::collections::HashMap;

use arrestor_rules::json::Object;
use http::{HeaderMap, HeaderName};
use serde_json::Value;
use serde_json::value::RawValue;

use super::message::encode_header;

/// By tool: the path to each such argument, and its header.
#[derive(Default)]
pub struct ParamHeaders(HashMap<String, Vec<(Vec<String>, HeaderName)>>);

impl ParamHeaders {
    pub fn of(tools: &[Box<RawValue>]) -> Self {
        let of_tool = |tool: Value| {
            let mut wanted = Vec::new();
            collect(&tool["inputSchema"], &[], &mut wanted);
            Some((tool["name"].as_str()?.to_owned(), wanted))
        };
        Self(
            tools
                .iter()
                .filter_map(|tool| serde_json::from_str(tool.get()).ok())
                .filter_map(of_tool)
                .collect(),
        )
    }

    pub fn add(&self, headers: &mut HeaderMap, tool: &str, arguments: &str) {
        for (path, name) in self.0.get(tool).into_iter().flatten() {
            let member = |json, key: &String| {
                Some(Object::parse(json).ok()?.members().find(|(name, _)| name == key)?.1.get())
            };
            if let Some(json) = path.iter().try_fold(arguments, member).filter(|json| *json != "null") {
                let text = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
                headers.insert(name, encode_header(&text));
            }
        }
    }
}

fn collect(schema: &Value, path: &[String], wanted: &mut Vec<(Vec<String>, HeaderName)>) {
    if let Some(Ok(name)) = schema["x-mcp-header"].as_str().map(|name| format!("mcp-param-{name}").parse()) {
        wanted.push((path.to_vec(), name));
    }
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        collect(property, &[path, std::slice::from_ref(key)].concat(), wanted);
    }
}
