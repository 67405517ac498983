//! A message to an agent, with the chain of delegations that has led to it.

use std::borrow::Cow;
use std::time::Duration;

use arrestor_rules::call::{MAX_OPERATION_BYTES, SessionSource};
use arrestor_rules::delegation::{Chain, Hop};
use arrestor_rules::json::{self, Object};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::Event;
use http::HeaderName;
use serde_json::{Value, json};

use super::relay::Relay;
use super::{Ask, OPAQUE, is_protocol_header};
use crate::pipeline::{self, Extras, Proposal, Waiting};
use crate::planes::Response;
use crate::planes::session::Session;
use crate::snapshot::Caller;

const CHAIN_HEADER: HeaderName = HeaderName::from_static("x-delegation-chain");
/// The official client gives up after 5 s of silence.
const NOTICE_INTERVAL: Duration = Duration::from_secs(2);

fn sealing_context(caller: &Caller) -> Vec<u8> {
    format!("delegation in {}", caller.workspace.id).into()
}

/// The chain that the request came with, and its session.
pub fn origin(ask: &Ask, context_id: Option<String>) -> Result<(Chain, Option<Session>), Refusal> {
    let (headers, caller) = (&ask.exchange.head.headers, &ask.caller);
    let mut given = headers.get_all(CHAIN_HEADER).iter();
    let chain = match given.next() {
        None => Chain {
            agents: Vec::from_iter(caller.agent.clone()),
            ..Chain::default()
        },
        Some(sealed) => {
            let plain = caller
                .workspace
                .sealing
                .open_text(&sealing_context(caller), sealed.as_bytes())
                .ok();
            let chain: Option<Chain> = plain.and_then(|plain| serde_json::from_slice(&plain).ok());
            let is_own = |chain: &Chain| {
                caller.agent.is_none() || chain.agents.last() == caller.agent.as_ref()
            };
            chain
                .filter(|chain| is_own(chain) && given.all(|other| other == sealed))
                .ok_or_else(|| {
                    Cause::InvalidChain.saying(
                        "This X-Delegation-Chain was not given to this agent of this workspace",
                    )
                })?
        }
    };
    let mut session = Session::find(headers, &Object::default(), caller, context_id)?;
    if let Some(id) = chain
        .session
        .clone()
        .filter(|_| Session::is_unnamed(session.as_ref()))
    {
        session = Some(Session {
            id,
            source: SessionSource::Chain,
        });
    }
    Ok((chain, session))
}

/// The agent may go by any of the places that name a skill, so they must agree.
fn skill(ask: &Ask, message: &Object) -> Result<String, Refusal> {
    let headers = ask.exchange.head.headers.get_all("x-a2a-skill");
    let mut named = Vec::from_iter(
        headers
            .iter()
            .map(|name| String::from_utf8_lossy(name.as_bytes())),
    );
    for holder in [&ask.params, message] {
        named.extend(holder.object("metadata")?.text("skillId")?);
    }
    let mut named = named
        .iter()
        .map(|name| name.trim())
        .filter(|name| !name.is_empty());
    let skill = named.next().unwrap_or_default();
    if named.any(|other| other != skill) || skill.len() > MAX_OPERATION_BYTES {
        let rule = format_args!("must name one skill, in up to {MAX_OPERATION_BYTES} bytes");
        return Err(
            Cause::InvalidRequest.saying(format!("X-A2A-Skill and `metadata.skillId` {rule}"))
        );
    }
    Ok(skill.into())
}

/// `delegators` are the agents in the chain that the request came with.
fn extras(ask: &Ask, delegators: &Value) -> Extras {
    let head = &ask.exchange.head;
    let envelope = Object::parse(ask.text).expect("the request has been parsed");
    let mut extras = Extras::default();
    extras.add_members("request", &envelope, &["jsonrpc", "id", "method", "params"]);
    // The version belongs to the connection, and the skill is shown as the call's own.
    extras.add_headers(&head.headers, |name| {
        is_protocol_header(name) && !matches!(name, "a2a-version" | "x-a2a-skill")
    });
    extras.add_query(head.uri.query());
    if head.headers.contains_key(CHAIN_HEADER) {
        extras.add("delegatedBy", &delegators.to_string());
    }
    extras
}

pub async fn send(ask: &Ask<'_>, is_streaming: bool) -> Result<Response, Refusal> {
    let (exchange, workspace, message) = (
        ask.exchange,
        &ask.caller.workspace,
        ask.params.object("message")?,
    );
    let context_id = message
        .text("contextId")?
        .or(message.text("context_id")?)
        .filter(|id| !id.is_empty());
    let ((chain, session), skill) = (
        origin(ask, context_id.map(Cow::into_owned))?,
        skill(ask, &message)?,
    );

    // Each retry has a new message id, and must join its approval all the same.
    let id_member = ["messageId", "message_id"]
        .into_iter()
        .find_map(|name| Some((name, message.member(name)?)));
    let id_member = id_member.filter(|(_, id)| pipeline::is_id(id));
    let without_id = message.edited(id_member.map(|(name, _)| (name, None)).as_slice());
    let arguments = ask.params.edited(&[("message", Some(&without_id))]);
    let mut call = exchange.call(
        session.as_ref(),
        ask.agent.upstream.id.clone(),
        skill,
        json::canonical_digest(&arguments)?,
    );
    ask.check_push(false, &call)?;

    let depends_on_skill =
        !workspace.settings.approval.skills.is_empty() || workspace.policy.depends_on_skill();
    let mut card_skills = Vec::new();
    if call.operation.is_empty() && depends_on_skill {
        pipeline::screen_on_record(&exchange.worker.shared, &ask.caller, &call)?;
        card_skills = ask.agent.skills(exchange).await?;
    }
    let onward =
        serde_json::to_vec(&chain.extended_by(&call)).expect("a chain is text and numbers");
    let onward = workspace
        .sealing
        .seal_text(&sealing_context(&ask.caller), &onward);
    let delegators = json!(chain.agents);
    call.hop = Some(Box::new(Hop { chain, card_skills }));

    let on_hold = |waiting: Waiting| {
        if is_streaming {
            ask.interim.offer(Event::comment(&waiting.to_string()));
        }
    };
    let proposal = Proposal {
        on_hold: &on_hold,
        notice_interval: NOTICE_INTERVAL,
        opaque: OPAQUE,
        extras: &|| extras(ask, &delegators),
        ..Proposal::new(call, &arguments, 2 * ask.text.len())
    };
    let mut permit = exchange.govern(ask.caller.clone(), proposal).await?;

    let redacted = permit.take_redacted().map(|params| {
        let with_id =
            id_member.and_then(|(name, id)| json::replaced(&params, &["message", name], id.get()));
        json::replaced(ask.text, &["params"], &with_id.unwrap_or(params))
            .expect("the request has been parsed")
    });
    let mut headers = exchange.passed_headers(is_protocol_header);
    headers.insert(CHAIN_HEADER, onward.parse().expect("base64 suits a header"));
    if let Some(approved) = permit.approved_extras() {
        approved.restore_baggage(&mut headers);
    }
    let request = ask.request(
        headers,
        session.as_ref(),
        redacted.unwrap_or_else(|| ask.text.into()).into(),
    )?;
    let relay = Relay::new(
        ask,
        permit.flight().call.clone(),
        permit.flight().inspector(),
    );
    let dispatched = permit.dispatch(|mut flight| async move {
        flight.departs();
        let relayed = relay
            .run(request, Some(&mut flight))
            .await
            .map_err(|refusal| flight.fail(refusal));
        flight.land().await;
        relayed
    });
    dispatched.await
}
