//! Finds the session that a request belongs to.

use std::borrow::Cow;
use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::call::{SessionId, SessionSource};
use arrestor_rules::json::Object;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::settings::WhenMissing;
use http::{HeaderMap, HeaderName};
use percent_encoding::percent_decode_str;

use crate::Shared;
use crate::pipeline::Note;
use crate::snapshot::Caller;

pub const X_SESSION_ID: HeaderName = HeaderName::from_static("x-session-id");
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
        caller: &Caller,
        transport: Option<String>,
    ) -> Result<Option<Self>, Refusal> {
        if let Some(given) = Self::in_headers(headers)? {
            return Ok(Some(given));
        }
        if let Some(json) = meta.member("sessionId") {
            let id: String = serde_json::from_str(json.get()).unwrap_or_default();
            return Self::parse("`_meta.sessionId`", id, SessionSource::Meta).map(Some);
        }
        let in_header = headers
            .get_all("baggage")
            .iter()
            .filter_map(|value| value.to_str().ok().map(Cow::from));
        let in_meta = meta
            .member("baggage")
            .and_then(|json| serde_json::from_str(json.get()).ok());
        if let Some(id) = in_header
            .chain(in_meta)
            .find_map(|baggage| in_baggage(&baggage))
        {
            return Self::parse("The baggage entry `session.id`", id, SessionSource::Baggage)
                .map(Some);
        }
        let (id, source) = match (caller.workspace.settings.when_missing, transport) {
            (WhenMissing::Transport, Some(id)) => (id, SessionSource::Transport),
            (WhenMissing::Key, _) => (format!("key:{}", caller.key_name), SessionSource::Key),
            _ => return Ok(None),
        };
        Self::parse("The inferred session", id, source).map(Some)
    }

    /// Whether the request itself named no session.
    pub fn is_unnamed(session: Option<&Self>) -> bool {
        session.is_none_or(|it| matches!(it.source, SessionSource::Transport | SessionSource::Key))
    }

    fn in_headers(headers: &HeaderMap) -> Result<Option<Self>, Refusal> {
        let present =
            |(name, source): &'static (HeaderName, _)| Some((name, headers.get(name)?, *source));
        let Some((name, first, source)) = HEADERS.iter().find_map(present) else {
            return Ok(None);
        };
        if headers.get_all(name).iter().any(|other| other != first) {
            return Err(Cause::InvalidSessionId.saying(format_args!(
                "`{name}` was sent twice, with different values"
            )));
        }
        Self::parse(name.as_str(), first, source).map(Some)
    }

    fn parse(place: &str, id: impl AsRef<[u8]>, source: SessionSource) -> Result<Self, Refusal> {
        let invalid =
            |rule| Cause::InvalidSessionId.saying(format_args!("{place} is invalid: {rule}"));
        Ok(Self {
            id: SessionId::parse(id).map_err(invalid)?,
            source,
        })
    }
}

/// The session in which a model asked for this use of a tool.
pub fn tool_use<'a>(shared: &'a Shared, caller: &'a Caller, id: &str) -> Note<'a> {
    Note::new(
        shared,
        caller,
        NoteKind::ToolUse,
        id.as_bytes(),
        Duration::from_hours(24),
    )
}

/// W3C baggage is `key=value;property,…`, with values percent-encoded.
fn in_baggage(baggage: &str) -> Option<Vec<u8>> {
    let mut entries = baggage
        .split(',')
        .filter_map(|entry| entry.split(';').next()?.split_once('='));
    let (_, value) = entries.find(|(key, _)| key.trim() == "session.id")?;
    Some(percent_decode_str(value).collect())
}
