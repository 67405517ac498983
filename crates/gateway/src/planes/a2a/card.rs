//! An agent's card. Clients call whatever URL it names, so each must be the gateway's.

use std::time::{Duration, Instant};

use arrestor_rules::refusal::{Cause, Refusal};
use http_body_util::{BodyExt, Collected};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::is_protocol_header;
use crate::planes::{Body, Exchange, Response, Upstream};
use crate::snapshot::Caller;

const WELL_KNOWN: &str = "/.well-known/agent-card.json";
const SKILLS_TRUSTED_FOR: Duration = Duration::from_mins(1);

pub struct Agent {
    pub(super) upstream: Upstream,
    skills: Mutex<Option<(Instant, Vec<String>)>>,
}

impl Agent {
    pub fn new(upstream: Upstream) -> Self {
        Self {
            upstream,
            skills: Mutex::default(),
        }
    }

    /// It is under the registered URL, or else at the root of its host.
    pub(super) async fn fetch_card(&self, exchange: &Exchange) -> Result<Value, Refusal> {
        let get = async |base: &str| {
            let uri = self
                .upstream
                .uri_with(&format!("{base}{WELL_KNOWN}"), None)?;
            self.upstream
                .get(
                    &exchange.worker.outbound,
                    uri,
                    exchange.passed_headers(is_protocol_header),
                )
                .await
        };
        let base = self.upstream.uri.path().trim_end_matches('/');
        match get(base).await {
            Err(failure) if failure.cause == Cause::UpstreamError && !base.is_empty() => {
                get("").await
            }
            card => card,
        }
    }

    pub(super) async fn skills(&self, exchange: &Exchange) -> Result<Vec<String>, Refusal> {
        if let Some((_, skills)) = self
            .skills
            .lock()
            .as_ref()
            .filter(|(at, _)| at.elapsed() < SKILLS_TRUSTED_FOR)
        {
            return Ok(skills.clone());
        }
        let card = self.fetch_card(exchange).await.map_err(|_| {
            let why = "so a hop that names no skill cannot be judged, and was not sent";
            Cause::UpstreamUnreachable
                .saying(format_args!("{} shows no card, {why}", self.upstream))
        })?;
        let skills = card["skills"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|skill| skill["id"].as_str());
        Ok(self
            .skills
            .lock()
            .insert((Instant::now(), skills.map(Into::into).collect()))
            .1
            .clone())
    }

    /// For a JSON-RPC response whose result is a card.
    pub(super) async fn with_rewritten_card(
        &self,
        response: Response,
        exchange: &Exchange,
        caller: &Caller,
    ) -> Response {
        let (head, body) = response.into_parts();
        let body = body
            .collect()
            .await
            .map(Collected::to_bytes)
            .unwrap_or_default();
        let mut answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(card) = answer.get_mut("result").filter(|card| card.is_object()) {
            *card = self.rewritten(card.take(), exchange, caller);
        }
        Response::from_parts(head, Body::Left(answer.to_string().into()))
    }

    /// One card may hold the members of both versions.
    pub(super) fn rewritten(&self, mut card: Value, exchange: &Exchange, caller: &Caller) -> Value {
        let url = format!(
            "{}/a2a/{}",
            exchange.worker.shared.site.url_for(&exchange.head.headers),
            self.upstream.id
        );
        let mut take = |names: &[&str]| {
            names
                .iter()
                .filter_map(|name| card.as_object_mut()?.remove(*name))
                .last()
        };
        let (interfaces, old_url) = (
            take(&["supported_interfaces", "supportedInterfaces"]),
            take(&["url"]),
        );
        // A signature covers the URLs, and callers sign in to the gateway, not to the agent.
        take(&[
            "signatures",
            "additionalInterfaces",
            "additional_interfaces",
            "preferred_transport",
            "security_schemes",
        ]);
        take(&SECURITY);
        let mut scheme = json!({});
        if old_url.is_some() || interfaces.is_none() {
            card["url"] = json!(url);
            card["preferredTransport"] = "JSONRPC".into();
            card["security"] = json!([{ "arrestor": [] }]);
            scheme = json!({ "type": "http", "scheme": "bearer" });
        }
        if let Some(interfaces) = interfaces {
            card["supportedInterfaces"] = json_rpc_interfaces(&interfaces, &url);
            card["securityRequirements"] = json!([{ "schemes": { "arrestor": { "list": [] } } }]);
            scheme["httpAuthSecurityScheme"] = json!({ "scheme": "bearer" });
        }
        card["securitySchemes"] = json!({ "arrestor": scheme });
        for skill in card
            .get_mut("skills")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .filter_map(Value::as_object_mut)
        {
            skill.retain(|name, _| !SECURITY.contains(&name.as_str()));
        }
        let own_host = self
            .upstream
            .uri
            .authority()
            .map_or("", |host| host.as_str());
        for link in ["/iconUrl", "/documentationUrl", "/provider/url"] {
            if let Some(link) = card
                .pointer_mut(link)
                .filter(|link| link.as_str().is_some_and(|it| it.contains(own_host)))
            {
                *link = json!(url);
            }
        }
        if let Some(push) = card
            .pointer_mut("/capabilities/pushNotifications")
            .filter(|_| caller.workspace.scanner.is_some())
        {
            *push = false.into();
        }
        card
    }
}

const SECURITY: [&str; 3] = ["security", "securityRequirements", "security_requirements"];

fn json_rpc_interfaces(interfaces: &Value, url: &str) -> Value {
    let is_json_rpc =
        |it: &&Value| it["protocolBinding"] == "JSONRPC" || it["protocol_binding"] == "JSONRPC";
    let mut kept = Vec::from_iter(
        interfaces
            .as_array()
            .into_iter()
            .flatten()
            .filter(is_json_rpc)
            .cloned(),
    );
    if kept.is_empty() {
        kept.push(json!({ "protocolBinding": "JSONRPC", "protocolVersion": "1.0" }));
    }
    for interface in &mut kept {
        interface["url"] = url.into();
    }
    kept.into()
}
