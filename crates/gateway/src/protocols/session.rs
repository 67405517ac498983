//! Finds the session that a request belongs to.

use arrestor_rules::call::{SessionId, SessionSource};
use arrestor_rules::digest::Digest;
use arrestor_rules::json::Object;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::settings::WhenMissing;
use http::{HeaderMap, HeaderName};
use percent_encoding::percent_decode_str;

use crate::auth::Principal;
use crate::upstream::X_SESSION_ID;

/// The headers that name a session. The first that is present counts.
static HEADERS: [(HeaderName, SessionSource); 3] = [
    (X_SESSION_ID, SessionSource::Named),
    (
        HeaderName::from_static("x-claude-code-session-id"),
        SessionSource::VendorHeader,
    ),
    (
        HeaderName::from_static("session-id"),
        SessionSource::VendorHeader,
    ),
];

const PARENT_HEADER: &str = "x-parent-session-id";

#[derive(Clone)]
pub struct Session {
    pub id: SessionId,
    pub source: SessionSource,
}

impl Session {
    /// `transport` names the protocol's own session, if the request is in one.
    pub fn find(
        headers: &HeaderMap,
        meta: &Object,
        principal: &Principal,
        transport: Option<String>,
    ) -> Result<Option<Self>, Refusal> {
        // opencode gives a sub-agent an id of its own. But its work belongs to the same conversation.
        if principal.workspace.settings.when_missing == WhenMissing::Conversation
            && let Some(parent) = headers.get(PARENT_HEADER)
        {
            return Self::parse(PARENT_HEADER, parent, SessionSource::VendorHeader).map(Some);
        }
        if let Some(session) = Self::in_headers(headers)? {
            return Ok(Some(session));
        }
        if let Some(json) = meta.member("sessionId") {
            let id: String = serde_json::from_str(json.get()).unwrap_or_default();
            return Self::parse("`_meta.sessionId`", id, SessionSource::Meta).map(Some);
        }
        if let Some(id) = id_in_any_baggage(headers, meta) {
            return Self::parse("The baggage entry `session.id`", id, SessionSource::Baggage)
                .map(Some);
        }
        let (id, source) = match (principal.workspace.settings.when_missing, transport) {
            (WhenMissing::Transport | WhenMissing::Conversation, Some(id)) => {
                (id, SessionSource::Transport)
            }
            (WhenMissing::Key, _) => (format!("key:{}", principal.name), SessionSource::Key),
            _ => return Ok(None),
        };
        Self::parse("The inferred session", id, source).map(Some)
    }

    /// Whether the request itself named no session.
    pub fn is_unnamed(session: Option<&Self>) -> bool {
        session.is_none_or(|session| {
            matches!(
                session.source,
                SessionSource::Transport | SessionSource::Key
            )
        })
    }

    fn in_headers(headers: &HeaderMap) -> Result<Option<Self>, Refusal> {
        for (name, source) in &HEADERS {
            let Some(first) = headers.get(name) else {
                continue;
            };
            if headers.get_all(name).iter().any(|other| other != first) {
                let message = format_args!("`{name}` was sent twice, with different values");
                return Err(Cause::InvalidSessionId.saying(message));
            }
            return Self::parse(name.as_str(), first, *source).map(Some);
        }
        Ok(None)
    }

    /// `origin` says where the id was found, for the message about an invalid one.
    fn parse(origin: &str, id: impl AsRef<[u8]>, source: SessionSource) -> Result<Self, Refusal> {
        let invalid =
            |rule| Cause::InvalidSessionId.saying(format_args!("{origin} is invalid: {rule}"));
        Ok(Self {
            id: SessionId::parse(id).map_err(invalid)?,
            source,
        })
    }
}

/// A short id of the sub-agent that sends a model call, if a known client says that one does.
pub fn sub_agent_in(headers: &HeaderMap) -> Option<u32> {
    let id = if headers.contains_key("x-codex-parent-thread-id") {
        headers.get("thread-id")
    } else if headers.contains_key(PARENT_HEADER) {
        headers.get(X_SESSION_ID)
    } else {
        headers.get("x-claude-code-agent-id")
    };
    Some(Digest::of(id?).short() as u32)
}

fn id_in_any_baggage(headers: &HeaderMap, meta: &Object) -> Option<Vec<u8>> {
    for value in headers.get_all("baggage") {
        if let Some(id) = value.to_str().ok().and_then(id_in_baggage) {
            return Some(id);
        }
    }
    let baggage: String = serde_json::from_str(meta.member("baggage")?.get()).ok()?;
    id_in_baggage(&baggage)
}

/// W3C baggage is `key=value;property,…`, with values percent-encoded.
fn id_in_baggage(baggage: &str) -> Option<Vec<u8>> {
    let mut entries = baggage
        .split(',')
        .filter_map(|entry| entry.split(';').next()?.split_once('='));
    let (_, value) = entries.find(|(key, _)| key.trim() == "session.id")?;
    Some(percent_decode_str(value).collect())
}
