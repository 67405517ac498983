//! `/mcp`: the tools of all of a workspace's servers. Here the gateway is the server, and each
//! upstream's client.

mod names;
mod servers;

use arrestor_rules::json;
use arrestor_rules::jsonrpc;
use arrestor_rules::mcp::{Message, ToolCall};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use futures_util::future::join_all;
use http::{HeaderValue, Method, StatusCode};
use serde_json::json;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::REVISIONS;
use super::caller::{Caller, seal_transport};
use super::client_call::{self, ClientCodec, McpRequest};
use super::progress::Progress;
use crate::dispatch::{McpCaller, Permit};
use crate::protocols::request_body::BufferedBody;
use crate::response::{Response, empty_response, json_response};
use crate::upstream::mcp::{
    CAPABILITIES_KEY, HANDSHAKE_REVISION, IMPLEMENTATION, VERSION_KEY, headers,
};

const CAPABILITIES: (&str, &str) = ("capabilities", r#"{"tools":{}}"#);
/// What the stateless revision requires of a result. Nothing here may be cached.
const STATELESS_MEMBERS: [(&str, &str); 3] = [
    ("ttlMs", "0"),
    ("cacheScope", r#""private""#),
    ("resultType", r#""complete""#),
];

pub async fn admit(
    caller: &Caller<'_>,
    message: &Message<'_>,
    tool: ToolCall<'_>,
    body: BufferedBody,
) -> Result<(Box<Permit>, ClientCodec), Refusal> {
    let is_stateless = check_revision(caller, message)?;
    let (server, own_name) = servers::resolve(caller, &tool.name).await?;
    let tool = ToolCall {
        name: own_name.into(),
        ..tool
    };
    let progress = Progress::new(message, &caller.exchange.head.headers);
    let mcp_request = message.id.map(|id| McpRequest {
        id: id.to_owned(),
        is_stateless,
    });
    let codec = ClientCodec::new(progress, mcp_request);
    let permit = client_call::admit(caller, server, &tool, &message.params, body, &codec).await?;
    Ok((permit, codec))
}

/// Answers any message but a tool call.
pub async fn answer(caller: &Caller<'_>, message: &Message<'_>) -> Result<Response, Refusal> {
    let is_stateless = check_revision(caller, message)?;
    caller.screen()?;
    let (Some(id), Some(method)) = (message.id, message.method.as_deref()) else {
        return Ok(empty_response(StatusCode::ACCEPTED));
    };
    match method {
        "initialize" if !is_stateless => initialize(caller, message, id).await,
        "ping" if !is_stateless => Ok(respond(id, Vec::new(), is_stateless)),
        "server/discover" if is_stateless => Ok(discover(caller, id).await),
        "tools/list" => {
            let (tools, unavailable) = servers::list_tools(caller, is_stateless).await;
            let meta = json!({ "arrestor/unavailable": unavailable }).to_string();
            Ok(respond(id, vec![("tools", &tools), ("_meta", &meta)], is_stateless))
        }
        _ => Err(Cause::UnknownMethod.saying(format_args!(
            "This endpoint serves only tools, not `{}`. /mcp/{{server}} serves all that a server has",
            excerpt(method)
        ))),
    }
}

/// Answers a request that has no message, of which only a `DELETE` means anything here.
pub async fn end_session(caller: &Caller<'_>) -> Result<Response, Refusal> {
    caller.screen()?;
    if caller.exchange.head.method != Method::DELETE || caller.transport.is_none() {
        return Err(
            Cause::MethodNotAllowed.saying("This endpoint takes POST, and DELETE to end a session")
        );
    }
    let servers = caller.principal.workspace.servers.values();
    join_all(servers.map(|server| caller.queries(server).disconnect())).await;
    Ok(empty_response(StatusCode::OK))
}

async fn initialize(
    caller: &Caller<'_>,
    message: &Message<'_>,
    id: &RawValue,
) -> Result<Response, Refusal> {
    let asked = message.params.text("protocolVersion")?;
    let revision = match asked.as_deref() {
        Some(asked) if REVISIONS[1..].contains(&asked) => json::quoted(asked),
        _ => json::quoted(HANDSHAKE_REVISION),
    };
    let inner_id = HeaderValue::try_from(Uuid::new_v4().simple().to_string())
        .expect("hex digits suit a header");
    let sealed_id = seal_transport(&caller.principal, "", inner_id.as_bytes());

    // Any handshake that this takes opens the session that the caller's next requests will use.
    let in_new_session = McpCaller {
        transport: Some(inner_id),
        ..caller.for_client()
    };
    let instructions = servers::instructions(caller, in_new_session).await;
    let mut members = vec![
        ("protocolVersion", revision.as_str()),
        CAPABILITIES,
        ("serverInfo", IMPLEMENTATION),
    ];
    if let Some(instructions) = &instructions {
        members.push(("instructions", instructions));
    }
    let mut response = respond(id, members, false);
    response.headers_mut().insert(headers::SESSION, sealed_id);
    Ok(response)
}

async fn discover(caller: &Caller<'_>, id: &RawValue) -> Response {
    let revisions = json!(REVISIONS).to_string();
    let meta = json::object([("io.modelcontextprotocol/serverInfo", IMPLEMENTATION)]);
    let instructions = servers::instructions(caller, McpCaller::default()).await;
    let mut members = vec![
        ("supportedVersions", revisions.as_str()),
        CAPABILITIES,
        ("_meta", &meta),
    ];
    if let Some(instructions) = &instructions {
        members.push(("instructions", instructions));
    }
    respond(id, members, true)
}

/// `members` are those of the result, each with its JSON.
fn respond(id: &RawValue, mut members: Vec<(&str, &str)>, is_stateless: bool) -> Response {
    if is_stateless {
        members.extend(STATELESS_MEMBERS);
    }
    json_response(jsonrpc::response(
        Some(id),
        "result",
        &json::object(members),
    ))
}

/// Returns whether the message is of the stateless revision.
fn check_revision(caller: &Caller, message: &Message) -> Result<bool, Refusal> {
    let request_headers = &caller.exchange.head.headers;
    if let Some(revision) = request_headers.get(headers::VERSION)
        && !REVISIONS.iter().any(|known| revision == known)
    {
        return Err(Cause::UnsupportedRevision.saying(format_args!(
            "This endpoint speaks {}",
            REVISIONS.join(", ")
        )));
    }
    let is_stateless = headers::is_stateless(request_headers);
    if is_stateless && message.request_id().is_some() {
        for key in [VERSION_KEY, CAPABILITIES_KEY] {
            if message.meta.member(key).is_none() {
                return Err(Cause::InvalidParams.saying(format_args!("`_meta` lacks `{key}`")));
            }
        }
    }
    Ok(is_stateless)
}
