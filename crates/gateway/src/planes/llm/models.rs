//! `/v1/models`: what a workspace's providers list, as far as the workspace routes it to them.

use std::collections::HashSet;

use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use arrestor_rules::upstream::Api;
use futures_util::future::join_all;
use http::{HeaderValue, Method};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::Provider;
use crate::pipeline;
use crate::planes::{Exchange, Response, json_response};

pub const ANTHROPIC_VERSION: &str = "anthropic-version";

/// With an `id`, only that model. The answer has the members of both APIs.
pub async fn list(exchange: &Exchange, id: Option<&str>) -> Result<Response, Refusal> {
    exchange.require(Method::GET)?;
    let caller = exchange.authenticate()?;
    pipeline::screen(&exchange.worker.shared, &caller, None, exchange.received_at)?;
    let is_anthropic = exchange.head.headers.contains_key(ANTHROPIC_VERSION);
    let providers = caller
        .workspace
        .providers
        .iter()
        .filter(|it| !is_anthropic || it.api == Api::Anthropic);
    let (mut models, mut seen) = (
        join_all(providers.map(|it| offered(exchange, it)))
            .await
            .concat(),
        HashSet::new(),
    );
    models.retain(|model| seen.insert(model["id"].clone()));

    let answer = match id.map(|id| percent_decode_str(id).decode_utf8_lossy()) {
        Some(id) => {
            let unknown = || {
                Cause::UnknownModel.saying(format_args!(
                    "No provider lists the model '{}'",
                    excerpt(&id)
                ))
            };
            models
                .into_iter()
                .find(|model| model["id"] == *id)
                .ok_or_else(unknown)?
        }
        None => {
            let [first, last] =
                [models.first(), models.last()].map(|model| model.map(|model| &model["id"]));
            json!({ "object": "list", "data": models, "has_more": false, "first_id": first, "last_id": last })
        }
    };
    Ok(json_response(answer.to_string().into()))
}

/// A model that the workspace names in full is listed even if the provider lists nothing.
async fn offered(exchange: &Exchange, provider: &Provider) -> Vec<Value> {
    let listed = async {
        let mut headers = exchange.passed_headers(|name| name.starts_with("anthropic-"));
        let query = (provider.api == Api::Anthropic).then(|| {
            headers
                .entry(ANTHROPIC_VERSION)
                .or_insert(HeaderValue::from_static("2023-06-01"));
            "limit=1000"
        });
        provider
            .upstream
            .get(
                &exchange.worker.outbound,
                provider.uri("models", query)?,
                headers,
            )
            .await
    };
    let listed = listed
        .await
        .inspect_err(|why| tracing::warn!("cannot list models: {}", why.message));
    let mut models: Vec<Value> =
        serde_json::from_value(listed.unwrap_or_default()["data"].take()).unwrap_or_default();
    models.retain(|model| model["id"].as_str().is_some_and(|id| provider.serves(id)));
    let named = provider
        .models
        .iter()
        .map(ToString::to_string)
        .filter(|glob| !glob.contains(['*', '?']));
    models.extend(named.map(|id| json!({ "id": id })));
    for model in models.iter_mut().filter_map(Value::as_object_mut) {
        let usual = [
            ("object", "model".into()),
            ("type", "model".into()),
            ("owned_by", (*provider.upstream.id).into()),
            ("display_name", model["id"].clone()),
            ("created", 0.into()),
            ("created_at", "1970-01-01T00:00:00Z".into()),
        ];
        for (name, value) in usual {
            model.entry(name).or_insert(value);
        }
    }
    models
}
