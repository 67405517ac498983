//! `/v1/models`: what a workspace's providers list, as far as the workspace routes it to them.

use std::collections::HashSet;

use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use arrestor_rules::upstream::Api;
use futures_util::future::join_all;
use http::{HeaderValue, Method};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::ANTHROPIC_VERSION;
use crate::auth::Principal;
use crate::protocols::Exchange;
use crate::response::{Response, json_response};
use crate::upstream::Provider;

/// With an `id`, only that model. The answer has the members of both APIs.
pub async fn list(exchange: &mut Exchange, id: Option<&str>) -> Result<Response, Refusal> {
    exchange.require(Method::GET)?;
    let principal = exchange.authenticate().await?;
    exchange.screen_caller(&principal)?;

    let is_anthropic = exchange.head.headers.contains_key(ANTHROPIC_VERSION);
    let providers = principal.workspace.providers.iter();
    let providers = providers.filter(|provider| !is_anthropic || provider.api == Api::Anthropic);
    let lists = join_all(providers.map(|provider| models_of(exchange, &principal, provider)));
    let mut models = lists.await.concat();
    let mut seen_ids = HashSet::new();
    models.retain(|model| seen_ids.insert(model["id"].clone()));

    let Some(id) = id else {
        let list = json!({
            "object": "list",
            "has_more": false,
            "first_id": models.first().map(|model| &model["id"]),
            "last_id": models.last().map(|model| &model["id"]),
            "data": models,
        });
        return Ok(json_response(list.to_string()));
    };
    let id = percent_decode_str(id).decode_utf8_lossy();
    match models.iter().find(|model| model["id"] == *id) {
        Some(model) => Ok(json_response(model.to_string())),
        None => Err(Cause::UnknownModel.saying(format_args!(
            "No provider lists the model '{}'",
            excerpt(&id)
        ))),
    }
}

/// A model that the workspace names in full is listed even if the provider lists nothing.
async fn models_of(exchange: &Exchange, principal: &Principal, provider: &Provider) -> Vec<Value> {
    let mut models = match fetch_list(exchange, principal, provider).await {
        Ok(mut list) => serde_json::from_value(list["data"].take()).unwrap_or_default(),
        Err(refusal) => {
            tracing::warn!("cannot list models: {}", refusal.message);
            Vec::<Value>::new()
        }
    };
    models.retain(|model| model["id"].as_str().is_some_and(|id| provider.serves(id)));
    for glob in &provider.models {
        let name = glob.to_string();
        if !name.contains(['*', '?']) {
            models.push(json!({ "id": name }));
        }
    }
    for model in models.iter_mut().filter_map(Value::as_object_mut) {
        add_missing_members(model, provider);
    }
    models
}

async fn fetch_list(
    exchange: &Exchange,
    principal: &Principal,
    provider: &Provider,
) -> Result<Value, Refusal> {
    let mut headers = exchange.passed_headers(|name| name.starts_with("anthropic-"));
    let query = match provider.api {
        Api::OpenAi => None,
        Api::Anthropic => {
            headers
                .entry(ANTHROPIC_VERSION)
                .or_insert(HeaderValue::from_static("2023-06-01"));
            Some("limit=1000")
        }
    };
    let uri = provider.uri("models", query)?;
    exchange
        .dispatcher
        .fetch_document(principal, &provider.upstream, uri, headers)
        .await
}

/// Each SDK requires the members of its own API.
fn add_missing_members(model: &mut Map<String, Value>, provider: &Provider) {
    let defaults = [
        ("object", "model".into()),
        ("type", "model".into()),
        ("owned_by", (*provider.upstream.id).into()),
        ("display_name", model["id"].clone()),
        ("created", 0.into()),
        ("created_at", "1970-01-01T00:00:00Z".into()),
    ];
    for (name, value) in defaults {
        model.entry(name).or_insert(value);
    }
}
