//! An agent's card. Clients call whatever URL it names, so each must be the gateway's.

use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use http::header::{ETAG, IF_NONE_MATCH};
use http::{HeaderMap, Method, StatusCode};
use serde_json::{Map, Value, json};

use super::{error, is_protocol_header};
use crate::auth::Principal;
use crate::protocols::Exchange;
use crate::response::{Response, empty_response, json_response};
use crate::upstream::Agent;

const WELL_KNOWN: &str = "/.well-known/agent-card.json";
/// Callers sign in to the gateway, not to the agent.
const SECURITY_MEMBERS: [&str; 3] = ["security", "securityRequirements", "security_requirements"];
/// These name other ways to the agent, or are a signature that covers its URLs.
const DROPPED_MEMBERS: [&str; 5] = [
    "signatures",
    "additionalInterfaces",
    "additional_interfaces",
    "preferred_transport",
    "security_schemes",
];

/// Answers a request for an agent's card.
pub async fn show_card(mut exchange: Exchange) -> Response {
    let shown = rewritten_card(&mut exchange).await;
    shown.unwrap_or_else(|refusal| error::refuse(&exchange, &refusal, None))
}

async fn rewritten_card(exchange: &mut Exchange) -> Result<Response, Refusal> {
    exchange.require(Method::GET)?;
    let principal = exchange.authenticate().await?;
    exchange.screen_caller(&principal)?;
    let agent = principal.workspace.agent(exchange.named_upstream())?;
    let mut card = fetch_card(exchange, &principal, agent).await?;
    CardRewriter::new(exchange, &principal, agent).rewrite(&mut card);

    // The agent's own tag stands for other bytes.
    let card = card.to_string();
    let tag = format!("\"{:016x}\"", Digest::of(&card).short());
    let mut response = if has_tag(&exchange.head.headers, &tag) {
        empty_response(StatusCode::NOT_MODIFIED)
    } else {
        json_response(card)
    };
    response
        .headers_mut()
        .insert(ETAG, tag.parse().expect("hex digits suit a header"));
    Ok(response)
}

/// Whether the caller says that it has the card with this entity tag.
fn has_tag(headers: &HeaderMap, tag: &str) -> bool {
    let lines = headers
        .get_all(IF_NONE_MATCH)
        .iter()
        .filter_map(|line| line.to_str().ok());
    let mut known_tags = lines.flat_map(|line| line.split(',')).map(str::trim);
    known_tags.any(|known| known == "*" || known.trim_start_matches("W/") == tag)
}

/// The card is under the registered URL, or else at the root of its host.
async fn fetch_card(
    exchange: &Exchange,
    principal: &Principal,
    agent: &Agent,
) -> Result<Value, Refusal> {
    let upstream = &agent.upstream;
    let fetch_under = async |base: &str| {
        let uri = upstream.uri_with(&format!("{base}{WELL_KNOWN}"), None)?;
        let headers = exchange.passed_headers(is_protocol_header);
        exchange
            .dispatcher
            .fetch_document(principal, upstream, uri, headers)
            .await
    };
    let base = upstream.uri.path().trim_end_matches('/');
    match fetch_under(base).await {
        Err(failure)
            if failure.cause == Cause::UpstreamError
                && !failure.retry.is_safe
                && !base.is_empty() =>
        {
            fetch_under("").await
        }
        fetched => fetched,
    }
}

/// The ids of the skills on the agent's card.
pub async fn skills(
    exchange: &Exchange,
    principal: &Principal,
    agent: &Agent,
) -> Result<Vec<String>, Refusal> {
    if let Some(skills) = agent.known_skills() {
        return Ok(skills);
    }
    let Ok(card) = fetch_card(exchange, principal, agent).await else {
        return Err(Cause::UpstreamUnreachable.saying(format_args!(
            "{} shows no card, so a hop that names no skill cannot be judged, and was not sent",
            agent.upstream
        )));
    };
    let skills = card["skills"].as_array().into_iter().flatten();
    let ids: Vec<String> = skills
        .filter_map(|skill| skill["id"].as_str())
        .map(Into::into)
        .collect();
    agent.learn_skills(ids.clone());
    Ok(ids)
}

/// Points one agent's cards at the gateway.
pub struct CardRewriter {
    gateway_url: String,
    agent_host: String,
    allows_push: bool,
}

impl CardRewriter {
    pub fn new(exchange: &Exchange, principal: &Principal, agent: &Agent) -> Self {
        let site_url = exchange.services.site.url_for(&exchange.head.headers);
        Self {
            gateway_url: format!("{site_url}/a2a/{}", agent.upstream.id),
            agent_host: agent
                .upstream
                .uri
                .authority()
                .map(ToString::to_string)
                .unwrap_or_default(),
            allows_push: principal.workspace.scanner.is_none(),
        }
    }

    /// Rewrites a JSON-RPC response whose result is a card.
    pub fn rewrite_response(&self, body: &[u8]) -> String {
        let mut response: Value = serde_json::from_slice(body).unwrap_or_default();
        if let Some(card) = response.get_mut("result") {
            self.rewrite(card);
        }
        response.to_string()
    }

    fn rewrite(&self, card: &mut Value) {
        let Some(members) = card.as_object_mut() else {
            return;
        };
        for name in DROPPED_MEMBERS.into_iter().chain(SECURITY_MEMBERS) {
            members.remove(name);
        }
        self.replace_interfaces(members);
        if let Some(Value::Array(skills)) = members.get_mut("skills") {
            for skill in skills.iter_mut().filter_map(Value::as_object_mut) {
                skill.retain(|name, _| !SECURITY_MEMBERS.contains(&name.as_str()));
            }
        }

        for pointer in ["/iconUrl", "/documentationUrl", "/provider/url"] {
            if let Some(Value::String(link)) = card.pointer_mut(pointer)
                && link.contains(&self.agent_host)
            {
                link.clone_from(&self.gateway_url);
            }
        }
        if !self.allows_push
            && let Some(push) = card.pointer_mut("/capabilities/pushNotifications")
        {
            *push = false.into();
        }
    }

    /// One card may hold the members of both versions.
    fn replace_interfaces(&self, card: &mut Map<String, Value>) {
        let snake_case_interfaces = card.remove("supported_interfaces");
        let interfaces = card.remove("supportedInterfaces").or(snake_case_interfaces);
        let is_of_version_0_3 = card.contains_key("url") || interfaces.is_none();

        let mut scheme = json!({});
        if is_of_version_0_3 {
            card.insert("url".into(), json!(self.gateway_url));
            card.insert("preferredTransport".into(), "JSONRPC".into());
            card.insert("security".into(), json!([{ "arrestor": [] }]));
            scheme = json!({ "type": "http", "scheme": "bearer" });
        }
        if let Some(interfaces) = interfaces {
            let requirement = json!({ "schemes": { "arrestor": { "list": [] } } });
            card.insert(
                "supportedInterfaces".into(),
                self.json_rpc_interfaces(&interfaces),
            );
            card.insert("securityRequirements".into(), json!([requirement]));
            scheme["httpAuthSecurityScheme"] = json!({ "scheme": "bearer" });
        }
        card.insert("securitySchemes".into(), json!({ "arrestor": scheme }));
    }

    fn json_rpc_interfaces(&self, interfaces: &Value) -> Value {
        let is_json_rpc = |interface: &&Value| {
            interface["protocolBinding"] == "JSONRPC" || interface["protocol_binding"] == "JSONRPC"
        };
        let interfaces = interfaces.as_array().into_iter().flatten();
        let mut kept: Vec<Value> = interfaces.filter(is_json_rpc).cloned().collect();
        if kept.is_empty() {
            kept.push(json!({ "protocolBinding": "JSONRPC", "protocolVersion": "1.0" }));
        }
        for interface in &mut kept {
            interface["url"] = json!(self.gateway_url);
        }
        kept.into()
    }
}
