//! What the gateway changes in a server's tools when it lists them for a caller.

use arrestor_rules::approval::ApprovalRules;
use arrestor_rules::json::{self, Object};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::upstream::mcp::Tool;

/// The tool's JSON under this name, marked if calls to it wait for a person.
pub fn shown(tool: &Tool, name: &str, server: &str, rules: &ApprovalRules) -> String {
    let object = Object::parse(tool.json.get()).unwrap_or_default();
    let meta = if rules.for_tool(server, &tool.name).is_some() {
        let meta = object.object("_meta").unwrap_or_default();
        Some(meta.edited(&[("dvara/approval_required", Some("true"))]))
    } else {
        object.member("_meta").map(|meta| meta.get().to_owned())
    };
    object.edited(&[
        ("name", Some(&json::quoted(name))),
        ("_meta", meta.as_deref()),
    ])
}

/// Before the stateless revision only an object could be an output, and clients reject a list that
/// says otherwise.
pub fn drop_unfit_output_schema(tool: &mut Tool) {
    let object = Object::parse(tool.json.get()).unwrap_or_default();
    if let Some(schema) = object.member("outputSchema")
        && let Ok(schema) = serde_json::from_str::<Value>(schema.get())
        && schema["type"] != "object"
        && let Ok(json) = RawValue::from_string(object.edited(&[("outputSchema", None)]))
    {
        tool.json = json;
    }
}

/// The tools in one page of `tools/list`.
pub fn in_page(page: &str) -> Option<Vec<Tool>> {
    let tools = Object::parse(page).ok()?.member("tools")?;
    let tools: Vec<Box<RawValue>> = serde_json::from_str(tools.get()).ok()?;
    Some(tools.into_iter().filter_map(Tool::read).collect())
}

/// One page of `tools/list`, with its held tools marked.
pub fn marked_page(page: &str, server: &str, rules: &ApprovalRules) -> Option<String> {
    let page = Object::parse(page).ok()?;
    let tools: Vec<&RawValue> = serde_json::from_str(page.member("tools")?.get()).ok()?;
    let mark = |json: &RawValue| match Tool::read(json.to_owned()) {
        Some(tool) => shown(&tool, &tool.name, server, rules),
        None => json.get().to_owned(),
    };
    let tools = json::array(tools.into_iter().map(mark));
    // The marks are this workspace's own, so no shared cache may keep the page.
    let scope = page.member("cacheScope").map(|_| r#""private""#);
    Some(page.edited(&[("tools", Some(&tools)), ("cacheScope", scope)]))
}
