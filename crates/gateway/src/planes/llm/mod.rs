//! The model plane: each provider's own API, passed through and routed by model.

mod dialect;
mod models;
mod relay;
mod tokens;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrestor_rules::call::MAX_OPERATION_BYTES;
use arrestor_rules::json::{self, Object};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::text::excerpt;
use arrestor_rules::upstream::{Api, Offer};
use arrestor_rules::usage::Price;
use dialect::Dialect;
use http::{Method, Uri};
use relay::Relay;
use serde_json::{Value, json};
use tokens::Tally;
use uuid::Uuid;
use wildmatch::WildMatch;

use super::filter::Streaming;
use super::session::Session;
use super::{Exchange, RequestBody, Response, Upstream, describe, request};
use crate::pipeline::{self, Extras, Proposal};
use crate::snapshot::Caller;

pub struct Provider {
    upstream: Upstream,
    api: Api,
    models: Vec<WildMatch>,
    prices: BTreeMap<String, Price>,
}

impl Provider {
    pub fn new(upstream: Upstream, offer: &Offer) -> Self {
        let models = offer
            .models
            .iter()
            .map(|glob| WildMatch::new(glob))
            .collect();
        Self {
            upstream,
            api: offer.api,
            models,
            prices: offer.prices.clone(),
        }
    }

    fn serves(&self, model: &str) -> bool {
        self.models.iter().any(|glob| glob.matches(model))
    }

    /// OpenAI's SDK takes a base URL that ends in `/v1`, and Anthropic's adds that itself.
    fn uri(&self, route: &str, query: Option<&str>) -> Result<Uri, Refusal> {
        let base = self.upstream.uri.path().trim_end_matches('/');
        let version = if self.api == Api::Anthropic && !base.ends_with("/v1") {
            "/v1"
        } else {
            ""
        };
        self.upstream
            .uri_with(&format!("{base}{version}/{route}"), query)
    }
}

pub async fn answer(exchange: &Exchange, body: RequestBody) -> Response {
    let route = exchange
        .head
        .uri
        .path()
        .trim_start_matches("/v1")
        .trim_matches('/');
    let answered = match Dialect::at(route) {
        Some(dialect) => call(exchange, dialect, route, body).await,
        None if route.split('/').next() == Some("models") => models::list(exchange, route.strip_prefix("models/")).await,
        None => Err(Cause::UnknownRoute.saying(
            "Under /v1 there are chat/completions, responses, embeddings, messages, messages/count_tokens and models",
        )),
    };
    answered.unwrap_or_else(|refusal| {
        let is_anthropic = route.starts_with("messages")
            || exchange
                .head
                .headers
                .contains_key(models::ANTHROPIC_VERSION);
        let mut body = json!({ "error": error(&refusal, exchange.trace_id) });
        if is_anthropic {
            body["type"] = "error".into();
        }
        exchange.refusal_response(&refusal, refusal.cause.status(), body.to_string())
    })
}

fn error(refusal: &Refusal, trace_id: Uuid) -> Value {
    let mut error = describe(refusal, arrestor_rules::call::Plane::Llm, trace_id);
    let advice = if refusal.cause == Cause::SessionKilled {
        ". Start a new session."
    } else {
        ""
    };
    error["message"] = format!("{}{advice}", refusal.message).into();
    error["type"] = error["code"].clone();
    error
}

fn find_provider(caller: &Caller, api: Api, model: &str) -> Result<Arc<Provider>, Refusal> {
    let found = caller
        .workspace
        .providers
        .iter()
        .find(|provider| provider.api == api && provider.serves(model));
    found.cloned().ok_or_else(|| {
        let (workspace, api, model) = (&caller.workspace.id, json!(api), excerpt(model));
        Cause::UnknownModel.saying(format_args!(
            "Workspace '{workspace}' has no provider with the api {api} for the model '{model}'"
        ))
    })
}

fn is_protocol_header(name: &str) -> bool {
    matches!(name, "openai-beta" | "idempotency-key" | "x-app") || name.starts_with("anthropic-")
}

fn extras(exchange: &Exchange, route: &str) -> Extras {
    // The version belongs to the client, and the SDKs make a new idempotency key for each call.
    let is_reviewed = |name: &str| {
        is_protocol_header(name) && !matches!(name, "anthropic-version" | "idempotency-key")
    };
    let mut extras = Extras::default();
    extras.add_headers(&exchange.head.headers, is_reviewed);
    extras.add_query(exchange.head.uri.query());
    // One body may suit several routes. Each API's usual one goes without saying.
    if !matches!(route, "chat/completions" | "messages") {
        extras.add("route", &json::quoted(route));
    }
    extras
}

async fn call(
    exchange: &Exchange,
    dialect: Dialect,
    route: &str,
    body: RequestBody,
) -> Result<Response, Refusal> {
    exchange.require(Method::POST)?;
    let (caller, worker) = (exchange.authenticate()?, exchange.worker.clone());
    let body = request::read(body).await?;
    let text = request::json_text(&body)?.trim();
    let (asked, digest) = (Object::parse(text)?, json::canonical_digest(text)?);
    let model = asked
        .text("model")?
        .filter(|model| (1..=MAX_OPERATION_BYTES).contains(&model.len()));
    let model = model.ok_or_else(|| {
        Cause::InvalidRequest.saying(format_args!(
            "`model` must name a model, in 1 to {MAX_OPERATION_BYTES} bytes"
        ))
    })?;
    dialect.refuse_background(&asked)?;
    let session = Session::find(&exchange.head.headers, &Object::default(), &caller, None)?;
    let provider = find_provider(&caller, dialect.api(), &model).or_else(|unknown| {
        // A stopped caller hears that first, whatever it asks for.
        pipeline::screen(
            &worker.shared,
            &caller,
            session.as_ref().map(|it| &it.id),
            exchange.received_at,
        )
        .and(Err(unknown))
    })?;

    let tally = Tally::new(dialect, text, Price::find(&provider.prices, &model));
    let output_limit =
        dialect.output_limit(&asked, caller.workspace.settings.default_output_tokens)?;
    let call = exchange.call(
        session.as_ref(),
        provider.upstream.id.clone(),
        model.to_string(),
        digest,
    );
    let proposal = Proposal {
        estimate: tally.most(output_limit),
        opaque: Dialect::OPAQUE,
        extras: &|| extras(exchange, route),
        ..Proposal::new(call, text, body.len())
    };
    let (hides_usage, uri) = (
        dialect.lacks_usage(&asked)?,
        provider.uri(route, exchange.head.uri.query())?,
    );
    let mut permit = exchange.govern(caller, proposal).await?;

    let mut sent = permit.take_redacted();
    if hides_usage {
        sent = json::replaced(
            sent.as_deref().unwrap_or(text),
            &["stream_options", "include_usage"],
            "true",
        );
    }
    let sent = sent.map_or_else(|| body.slice_ref(text.as_bytes()), Into::into);
    let mut headers = exchange.passed_headers(is_protocol_header);
    if let Some(approved) = permit.approved_extras() {
        approved.restore_baggage(&mut headers);
    }
    let mut request = provider.upstream.request(
        Method::POST,
        headers,
        session.as_ref().map(|it| &it.id),
        sent,
    );
    *request.uri_mut() = uri;
    permit
        .dispatch(move |flight| {
            Relay {
                worker,
                flight,
                dialect,
                tally,
                hides_usage,
            }
            .run(provider, request)
        })
        .await
}
