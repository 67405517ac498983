//! Applies the content rules to what passes through: whole messages, and text that a stream brings in pieces.

use std::collections::BTreeMap;

use arrestor_rules::json::{self, Object};
use arrestor_rules::refusal::Refusal;
use arrestor_rules::sse::Event;
use bytes::Bytes;
use serde_json::Value;

use crate::pipeline::Inspector;

/// Leaves the envelope of a JSON-RPC message alone, since a masked id would answer no request.
pub fn message(
    inspector: &mut Option<Inspector>,
    message: Bytes,
    opaque: &[&str],
) -> Result<Bytes, Refusal> {
    let Some(inspector) = inspector else {
        return Ok(message);
    };
    Ok(payload(inspector, &String::from_utf8_lossy(&message), opaque)?.map_or(message, Into::into))
}

pub fn payload(
    inspector: &mut Inspector,
    text: &str,
    opaque: &[&str],
) -> Result<Option<String>, Refusal> {
    let Ok(envelope) = Object::parse(text) else {
        return inspector.text(text);
    };
    let mut masked = Vec::new();
    for (name, value) in envelope
        .members()
        .filter(|(name, _)| !matches!(*name, "id" | "jsonrpc" | "method"))
    {
        masked.extend(
            inspector
                .json(value.get(), opaque)?
                .map(|value| (name, value)),
        );
    }
    let edits = Vec::from_iter(
        masked
            .iter()
            .map(|(name, value)| (*name, Some(value.as_str()))),
    );
    Ok((!edits.is_empty()).then(|| envelope.edited(&edits)))
}

/// Each costs a pass over its event. Any before these are scanned by themselves.
const MAX_DELTAS: usize = 8;

/// A piece of one of a stream's texts.
pub struct Delta {
    /// Names the text.
    pub lane: String,
    /// Where in the event the piece is, as a JSON pointer.
    pub pointer: String,
    pub is_last: bool,
}

/// How a protocol streams text.
pub trait Streaming {
    const OPAQUE: &[&str];

    fn deltas(&self, event: &Value) -> Vec<Delta>;

    /// The lanes that begin with this have ended before the event.
    fn closes(&self, event: &Value) -> Option<String>;

    /// An event that adds text to the same lane as this one.
    fn sequel(&self, event: &Value, pointer: &str, text: String) -> Event;
}

pub struct StreamFilter<S> {
    protocol: S,
    inspector: Option<Inspector>,
    /// Each open lane's last event, with the pointer to its piece.
    open: BTreeMap<String, (Value, String)>,
}

impl<S: Streaming> StreamFilter<S> {
    pub fn new(protocol: S, inspector: Option<Inspector>) -> Self {
        Self {
            protocol,
            inspector,
            open: BTreeMap::new(),
        }
    }

    /// The events to send in this one's place. `parsed` is its data.
    pub fn pass(&mut self, mut event: Event, parsed: &Value) -> Result<Vec<Event>, Refusal> {
        if self.inspector.is_none() || event.data.is_none() {
            return Ok(vec![event]);
        }
        let mut deltas = self.protocol.deltas(parsed);
        deltas.drain(..deltas.len().saturating_sub(MAX_DELTAS));
        let ends_here = |lane: &str| {
            deltas
                .iter()
                .any(|delta| delta.is_last && delta.lane == lane)
        };
        // What cannot be read must not overtake text that is held back.
        let closed = if parsed.is_null() {
            Some(String::new())
        } else {
            self.protocol.closes(parsed)
        };
        let mut events = self.flush(|lane| {
            closed.as_ref().is_some_and(|start| lane.starts_with(start)) && !ends_here(lane)
        })?;

        let (inspector, original) = (
            self.inspector.as_mut().expect("it was checked"),
            String::from_utf8_lossy(event.data()),
        );
        let with = |json: String, delta: &Delta, text: &str| {
            let path = Vec::from_iter(delta.pointer.split('/').skip(1));
            json::replaced(&json, &path, &json::quoted(text)).unwrap_or_default()
        };
        let rest = deltas
            .iter()
            .fold(original.to_string(), |json, delta| with(json, delta, ""));
        let masked = payload(inspector, &rest, S::OPAQUE)?;
        let (mut is_changed, mut json) = (masked.is_some(), masked.unwrap_or(rest));
        for delta in deltas {
            let piece = parsed
                .pointer(&delta.pointer)
                .and_then(Value::as_str)
                .unwrap_or_default();
            let safe = inspector.piece(&delta.lane, piece, delta.is_last)?;
            is_changed |= safe != piece;
            json = with(json, &delta, &safe);
            match delta.is_last {
                true => self.open.remove(&delta.lane),
                false => self
                    .open
                    .insert(delta.lane, (parsed.clone(), delta.pointer)),
            };
        }
        if is_changed {
            event.data = Some(json.into());
        }
        events.push(event);
        Ok(events)
    }

    /// What is still held back of these lanes.
    pub fn flush(&mut self, is_over: impl Fn(&str) -> bool) -> Result<Vec<Event>, Refusal> {
        let (Some(inspector), mut events) = (&mut self.inspector, Vec::new()) else {
            return Ok(Vec::new());
        };
        for (lane, (last, pointer)) in self.open.extract_if(.., |lane, _| is_over(lane)) {
            let held = Some(inspector.piece(&lane, "", true)?).filter(|held| !held.is_empty());
            events.extend(held.map(|held| self.protocol.sequel(&last, &pointer, held)));
        }
        Ok(events)
    }
}

/// As `message`, for a request that needs no permit. If it is blocked, that is on record.
pub fn request(
    mut inspector: Option<Inspector>,
    request: Bytes,
    opaque: &[&str],
) -> Result<Bytes, Refusal> {
    let filtered = message(&mut inspector, request, opaque);
    if let (Err(refusal), Some(inspector)) = (&filtered, &inspector) {
        inspector.record_refusal(refusal);
    }
    filtered
}
