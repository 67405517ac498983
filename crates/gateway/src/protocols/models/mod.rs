//! The model plane: each provider's own API, passed through and routed by model.

mod codec;
mod dialects;
mod listing;
mod tools;
mod usage;

use std::sync::Arc;

use arrestor_rules::call::{MAX_OPERATION_BYTES, Plane};
use arrestor_rules::json::{self, Object};
use arrestor_rules::refusal::{Cause, Refusal};
use bytes::Bytes;
use codec::ModelCodec;
use dialects::{ROUTES, Route};
use http::Method;
use serde_json::{Value, json};
use tools::Turn;
use usage::UsageMeter;
use uuid::Uuid;

use super::request_body::{BufferedBody, json_text};
use super::session::{Session, sub_agent_in};
use super::{Exchange, RequestBody, refusal};
use crate::admission::extras::Extras;
use crate::admission::{Content, OutputRange, Proposal};
use crate::auth::Principal;
use crate::boxed;
use crate::dispatch::{Destination, Draft, MessageDraft, Permit};
use crate::response::Response;

const ANTHROPIC_VERSION: &str = "anthropic-version";

/// The members that hold tokens, which the content rules must leave whole.
const OPAQUE: &[&str] = &[
    "model",
    "signature",
    "encrypted_content",
    "item_id",
    "call_id",
    "tool_call_id",
    "tool_use_id",
    "previous_response_id",
];

/// Answers any request under `/v1`.
pub async fn answer(mut exchange: Exchange, body: RequestBody) -> Response {
    let uri = exchange.head.uri.clone();
    let path = uri.path().trim_start_matches("/v1").trim_matches('/');
    let answered = if let Some(route) = ROUTES.iter().find(|route| route.path == path) {
        call_model(&mut exchange, route, body).await
    } else if path.split('/').next() == Some("models") {
        Box::pin(listing::list(&mut exchange, path.strip_prefix("models/"))).await
    } else {
        let paths = ROUTES.map(|route| route.path).join(", ");
        Err(Cause::UnknownRoute.saying(format_args!("Under /v1 there are {paths} and models")))
    };
    answered.unwrap_or_else(|refusal| refuse(&exchange, path, &refusal))
}

async fn call_model(
    exchange: &mut Exchange,
    route: &'static Route,
    body: RequestBody,
) -> Result<Response, Refusal> {
    exchange.require(Method::POST)?;
    let principal = exchange.authenticate().await?;
    let body = exchange.read_body(&principal, body).await?;
    let size = body.bytes.len();
    let admitting = boxed::in_place(|| admit(exchange, principal.clone(), route, body));
    let (permit, codec) = principal.work_on(size, admitting).await?;
    let (response, codec) = permit.send_and_keep_codec(codec, &exchange.outlet).await?;
    Ok(codec.finish(response, &exchange.outlet).await)
}

async fn admit(
    exchange: &Exchange,
    principal: Arc<Principal>,
    route: &'static Route,
    body: BufferedBody,
) -> Result<(Box<Permit>, ModelCodec), Refusal> {
    // 1. Read what governance needs of the request.
    let dialect = route.dialect;
    let workspace = &principal.workspace;
    let mut text = json_text(&body.bytes)?.trim();
    let mut request = Object::parse(text)?;
    let mut digest = json::canonical_digest(text)?;
    let model = model_of(&request)?;
    let facts = dialect.read_request(&request, workspace.settings.default_output_tokens)?;
    let mut session = Session::find(&exchange.head.headers, &Object::default(), &principal, None)?;

    // 2. Follow the conversation: its session, and the results of its tool calls. What is judged
    //    and sent is the request as its provider will accept it.
    let mut turn = None;
    let mut bytes = body.bytes.slice_ref(text.as_bytes());
    let repaired_text;
    if let Some(tool_dialect) = dialect.tools() {
        let following = Turn::follow(exchange, &principal, tool_dialect, &request, &mut session);
        let (followed, repaired) = Box::pin(following).await;
        turn = Some(followed);
        if let Some(repaired) = repaired {
            bytes = Bytes::from(repaired);
            repaired_text = bytes.clone();
            text = json_text(&repaired_text)?;
            request = Object::parse(text)?;
            digest = json::canonical_digest(text)?;
        }
    }

    // 3. Find the provider. A stopped caller hears of its stop first, whatever it asks for.
    let provider = match workspace.provider_for(dialect.api(), &model) {
        Ok(provider) => provider,
        Err(unknown_model) => {
            let session_id = session.as_ref().map(|session| &session.id);
            exchange
                .controls()
                .gate
                .screen(&principal, session_id, exchange.received_at)?;
            return Err(unknown_model);
        }
    };
    let provider_id = provider.upstream.id.clone();
    let mut meter = UsageMeter::new(dialect.billing(), text, provider.price(&model));

    // 4. Have the call admitted.
    let mut call = exchange.call(session.as_ref(), provider_id.clone(), model.clone(), digest);
    call.sub_agent = sub_agent_in(&exchange.head.headers);
    call.prompt = turn.as_ref().and_then(|turn| turn.prompt);
    let mut output_limit = facts.output_limit;
    let answers = output_limit.as_ref().map_or(0, |limit| limit.answers);
    let most_cost = |tokens: u64| meter.most_cost(tokens.saturating_mul(answers));
    let estimate = most_cost(output_limit.as_ref().map_or(0, |limit| limit.tokens));
    if !workspace.settings.limits_output {
        output_limit = None;
    }
    let output = output_limit.as_ref().map(|limit| OutputRange {
        limits: limit.lower_limits(),
        most_cost: &most_cost,
    });
    let proposal = Proposal {
        call,
        memory: body.memory,
        content: Content {
            estimate,
            output: output.as_ref(),
            parsed_arguments: Some(&request),
            opaque: OPAQUE,
            extras: &|| extras(exchange, route),
            ..Content::new(text, body.bytes.len())
        },
    };
    let hides_usage = facts.usage_request.is_some();
    let draft = Draft::Message(MessageDraft {
        destination: Destination::Provider {
            api: dialect.api(),
            route: route.path,
            query: exchange.head.uri.query().map(Into::into),
            output_limit: output_limit.map(Box::new),
        },
        headers: exchange.passed_headers(is_protocol_header),
        body: bytes,
        arguments_path: &[],
        unjudged_id: None,
        addition: facts.usage_request,
    });
    let permit = exchange.admit(principal.clone(), proposal, draft).await?;

    // 5. The price may have changed during a hold.
    if permit.needed_approval()
        && let Ok(provider) = permit
            .workspace()
            .provider(&provider_id, dialect.api(), &model)
    {
        meter.price = provider.price(&model);
    }
    let mut codec = ModelCodec::new(
        dialect,
        meter,
        facts.asks_for_stream,
        hides_usage,
        exchange.trace_id,
    );
    codec.tool_sieve = turn.and_then(|turn| turn.into_sieve(exchange, permit.principal(), session));
    Ok((permit, codec))
}

fn model_of(request: &Object) -> Result<String, Refusal> {
    match request.text("model")? {
        Some(model) if (1..=MAX_OPERATION_BYTES).contains(&model.len()) => Ok(model.into_owned()),
        _ => Err(Cause::InvalidRequest.saying(format_args!(
            "`model` must name a model, in 1 to {MAX_OPERATION_BYTES} bytes"
        ))),
    }
}

fn is_protocol_header(name: &str) -> bool {
    matches!(name, "openai-beta" | "idempotency-key" | "x-app") || name.starts_with("anthropic-")
}

fn extras(exchange: &Exchange, route: &Route) -> Extras {
    // The version belongs to the client, and the SDKs make a new idempotency key for each call.
    let is_reviewed = |name: &str| {
        is_protocol_header(name) && !matches!(name, ANTHROPIC_VERSION | "idempotency-key")
    };
    let mut extras = Extras::default();
    extras.add_headers(&exchange.head.headers, is_reviewed);
    extras.add_query(exchange.head.uri.query());
    // One body may suit several routes.
    if !route.dialect.is_usual_for_its_api() {
        extras.add("route", &json::quoted(route.path));
    }
    extras
}

fn refuse(exchange: &Exchange, path: &str, refusal: &Refusal) -> Response {
    let mut body = json!({ "error": error_object(refusal, exchange.trace_id) });
    let is_anthropic =
        path.starts_with("messages") || exchange.head.headers.contains_key(ANTHROPIC_VERSION);
    if is_anthropic {
        body["type"] = "error".into();
    }
    exchange.refusal_response(refusal, refusal.cause.status(), body.to_string())
}

/// The refusal in the form that all the model SDKs read.
fn error_object(refusal: &Refusal, trace_id: Uuid) -> Value {
    let advice = if refusal.cause == Cause::SessionKilled && !refusal.quotes_operator {
        ". Start a new session."
    } else {
        ""
    };
    let mut error = refusal::fields(refusal, Plane::Llm, trace_id);
    error["message"] = format!("{}{advice}", refusal.message).into();
    error["type"] = error["code"].clone();
    error
}
