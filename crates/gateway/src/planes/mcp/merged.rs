//! `/mcp`: the tools of all of a workspace's servers. Here the gateway is the server, and each upstream's client.

use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::json::{self, Object};
use arrestor_rules::jsonrpc;
use arrestor_rules::mcp::{Message, ToolCall};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use futures_util::future::join_all;
use http::{Method, StatusCode};
use serde_json::json;
use tokio::time::timeout;
use uuid::Uuid;

use super::hop::Hop;
use super::progress::Progress;
use super::said::Kind;
use super::{
    CAPABILITIES_KEY, HANDSHAKE_REVISION, IMPLEMENTATION, REVISIONS, SESSION_HEADER, Server,
    VERSION_HEADER, VERSION_KEY, client, meta, names, rpc,
};
use crate::pipeline::Proposal;
use crate::planes::{Body, Response, json_response};

/// How long one slow server can hold up the tools of the others.
const LIST_DEADLINE: Duration = Duration::from_secs(5);
const CAPABILITIES: (&str, &str) = ("capabilities", r#"{"tools":{}}"#);
const UNCACHED: [(&str, &str); 2] = [("ttlMs", "0"), ("cacheScope", r#""private""#)];
const COMPLETE: (&str, &str) = ("resultType", r#""complete""#);

fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::Left(Default::default()));
    *response.status_mut() = status;
    response
}

pub async fn without_message(hop: &Hop<'_>) -> Result<Response, Refusal> {
    hop.screen_caller()?;
    if hop.exchange.head.method != Method::DELETE || hop.transport.is_none() {
        return Err(
            Cause::MethodNotAllowed.saying("This endpoint takes POST, and DELETE to end a session")
        );
    }
    join_all(
        hop.caller
            .workspace
            .servers
            .values()
            .map(|server| hop.client(server).disconnect()),
    )
    .await;
    Ok(empty(StatusCode::OK))
}

pub async fn answer(
    hop: &Hop<'_>,
    message: &Message<'_>,
    tool: Option<ToolCall<'_>>,
    progress: Progress,
) -> Result<Response, Refusal> {
    let is_stateless = check_revision(hop, message)?;
    if let Some(tool) = tool {
        return call_tool(hop, message, tool, progress).await;
    }
    hop.screen_caller()?;
    let (Some(id), Some(method)) = (message.id, message.method.as_deref()) else {
        return Ok(empty(StatusCode::ACCEPTED));
    };
    let respond = |members: &[(&str, &str)]| {
        let stateless = UNCACHED.iter().chain([&COMPLETE]).filter(|_| is_stateless);
        let result = json::object(members.iter().chain(stateless).copied());
        json_response(jsonrpc::response(Some(id), "result", &result).into())
    };
    match (method, is_stateless) {
        ("initialize", false) => {
            let asked = message.params.text("protocolVersion")?;
            let revision = asked.as_deref().filter(|asked| REVISIONS[1..].contains(asked));
            let revision = json::quoted(revision.unwrap_or(HANDSHAKE_REVISION));
            let mut response =
                respond(&[("protocolVersion", &revision), CAPABILITIES, ("serverInfo", IMPLEMENTATION)]);
            let session = hop.seal_transport(Uuid::new_v4().simple().to_string().as_bytes());
            response.headers_mut().insert(SESSION_HEADER, session);
            Ok(response)
        }
        ("ping", false) => Ok(respond(&[])),
        ("server/discover", true) => {
            let meta = json::object([("io.modelcontextprotocol/serverInfo", IMPLEMENTATION)]);
            Ok(respond(&[
                ("supportedVersions", &json!(REVISIONS).to_string()),
                CAPABILITIES,
                ("_meta", &meta),
            ]))
        }
        ("tools/list", _) => {
            let (tools, unavailable) = list_tools(hop, is_stateless).await;
            let meta = json!({ "arrestor/unavailable": unavailable }).to_string();
            Ok(respond(&[("tools", &tools), ("_meta", &meta)]))
        }
        _ => Err(Cause::UnknownMethod.saying(format_args!(
            "This endpoint serves only tools, not `{}`. /mcp/{{server}} serves all that a server has",
            excerpt(method)
        ))),
    }
}

/// Returns whether the message is of the stateless era.
fn check_revision(hop: &Hop, message: &Message) -> Result<bool, Refusal> {
    let headers = &hop.exchange.head.headers;
    if headers
        .get(VERSION_HEADER)
        .is_some_and(|revision| !REVISIONS.iter().any(|known| revision == known))
    {
        return Err(Cause::UnsupportedRevision.saying(format_args!(
            "This endpoint speaks {}",
            REVISIONS.join(", ")
        )));
    }
    let is_stateless = rpc::is_stateless(headers);
    let missing = [VERSION_KEY, CAPABILITIES_KEY]
        .into_iter()
        .find(|key| message.meta.member(key).is_none());
    match missing.filter(|_| is_stateless && message.request_id().is_some()) {
        Some(key) => Err(Cause::InvalidParams.saying(format_args!("`_meta` lacks `{key}`"))),
        None => Ok(is_stateless),
    }
}

/// Every tool that can be listed in time, as a JSON array, and the servers that could not be.
async fn list_tools<'a>(hop: &'a Hop<'_>, is_stateless: bool) -> (String, Vec<&'a str>) {
    let workspace = &hop.caller.workspace;
    let listings = workspace.servers.values().map(|server| {
        let client = hop.client(server);
        // A task of its own, so that a slow handshake is there for the next listing.
        timeout(
            LIST_DEADLINE,
            tokio::spawn(async move { client.list_tools().await }),
        )
    });
    let (mut shown, mut unavailable) = (Vec::new(), Vec::new());
    for (server, listing) in workspace.servers.keys().zip(join_all(listings).await) {
        let why = match listing {
            Ok(Ok(Ok(tools))) => {
                let rules = &workspace.settings.approval;
                let tools = tools.into_iter().map(|tool| {
                    if is_stateless {
                        tool
                    } else {
                        tool.for_older_clients()
                    }
                });
                shown.extend(
                    tools.map(|tool| tool.shown(&names::merged(server, &tool.name), server, rules)),
                );
                continue;
            }
            Ok(Ok(Err(refusal))) => refusal.message,
            _ => format!("no list within {LIST_DEADLINE:?}"),
        };
        tracing::warn!(
            workspace = &*workspace.id,
            server,
            "cannot list a server's tools: {why}"
        );
        let labels = [
            ("workspace", workspace.id.to_string()),
            ("server", server.clone()),
        ];
        hop.exchange
            .worker
            .shared
            .metrics
            .list_failures
            .get_or_create(&labels)
            .inc();
        unavailable.push(server.as_str());
    }
    (json::array(shown), unavailable)
}

async fn resolve<'a>(hop: &'a Hop<'_>, name: &str) -> Result<(&'a Arc<Server>, String), Refusal> {
    let servers = &hop.caller.workspace.servers;
    let mut failure = Cause::UnknownTool.saying(format_args!(
        "There is no tool '{}'. Names here are server__tool, as listed",
        excerpt(name)
    ));
    if let Some((server, tool)) = names::split(name) {
        return servers
            .get(server)
            .map(|server| (server, tool.to_owned()))
            .ok_or(failure);
    }
    let candidates = || {
        servers
            .values()
            .filter(|server| names::may_be_of(name, &server.id))
    };
    let known = |server: &'a Arc<Server>| {
        Some((
            server,
            server
                .catalogue
                .find(|tool| names::merged(&server.id, tool) == name)?,
        ))
    };
    if let Some(found) = candidates().find_map(known) {
        return Ok(found);
    }
    hop.screen_caller()?;
    for server in candidates() {
        failure = hop
            .client(server)
            .list_tools()
            .await
            .err()
            .map_or(failure, client::not_sent);
        if let Some(found) = known(server) {
            return Ok(found);
        }
    }
    Err(failure)
}

async fn call_tool(
    hop: &Hop<'_>,
    message: &Message<'_>,
    tool: ToolCall<'_>,
    progress: Progress,
) -> Result<Response, Refusal> {
    let (server, name) = resolve(hop, &tool.name).await?;
    let tool = ToolCall {
        name: name.into(),
        ..tool
    };
    let proposal = Proposal {
        cancel_handle: &|| message.id.map(|id| hop.cancel_handle(id)),
        extras: &|| meta::for_review_without_protocol(&message.meta),
        on_hold: &|waiting| progress.held(waiting),
        ..Proposal::new(
            hop.tool_call(server, &tool).await?,
            tool.arguments,
            message.size,
        )
    };
    let permit = hop.exchange.govern(hop.caller.clone(), proposal).await?;
    let answer = hop
        .client(server)
        .dispatch(permit, tool.arguments, &message.meta, Some(progress))
        .await?;

    let (member, mut json) = (
        if answer.kind == Kind::Error {
            "error"
        } else {
            "result"
        },
        answer.json().to_owned(),
    );
    if answer.kind != Kind::Error
        && let Ok(result) = Object::parse(answer.json())
    {
        if rpc::is_stateless(&hop.exchange.head.headers) {
            json = result.edited(&[(COMPLETE.0, Some(COMPLETE.1))]);
        } else if let Some(output) = result
            .member("structuredContent")
            .filter(|it| !it.get().starts_with('{'))
        {
            json = result.edited(&[(
                "structuredContent",
                Some(&json::object([("result", output.get())])),
            )]);
        }
    }
    Ok(json_response(
        jsonrpc::response(message.id, member, &json).into(),
    ))
}
