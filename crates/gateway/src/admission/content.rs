//! Runs the content rules over one side of a call, and records what they find.

use std::borrow::Cow;
use std::sync::Arc;

use arrestor_rules::call::Call;
use arrestor_rules::content::Inspection;
use arrestor_rules::json::{self, Object, canonical_digest};
use arrestor_rules::refusal::Refusal;
use bytes::Bytes;

use super::{Clearance, Content};
use crate::audit::Recorder;
use crate::auth::Principal;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Request,
    Response,
}

impl Side {
    fn name(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Response => "response",
        }
    }
}

/// Puts any redactions of the request in the clearance, or refuses the call.
pub(super) fn inspect_request(
    recorder: &Arc<Recorder>,
    clearance: &mut Clearance,
    content: &Content,
) -> Result<(), Refusal> {
    let inspector = Inspector::new(
        recorder,
        &clearance.principal,
        &clearance.call,
        Side::Request,
    );
    let Some(mut inspector) = inspector else {
        return Ok(());
    };
    if let Some(redacted) = inspector.json(content.arguments, content.opaque)? {
        clearance.call.arguments_digest = canonical_digest(&redacted)?;
        clearance.edits.arguments = Some(redacted);
        clearance.edits.scanner = clearance.principal.workspace.scanner.clone();
    }
    if let Some(answers) = content.answers {
        clearance.edits.answers = inspector.json(answers, &[])?;
    }
    clearance.inspector = Some(inspector);
    Ok(())
}

/// The content rules at work on one side of one call. Dropping it records their findings.
///
/// Each method returns what may go on in place of its input. Once one has refused, all do.
pub struct Inspector(Box<Findings>);

struct Findings {
    recorder: Arc<Recorder>,
    principal: Arc<Principal>,
    call: Call,
    side: Side,
    inspection: Inspection,
    is_admitted: bool,
}

impl Inspector {
    /// `None` if the workspace has no content rule.
    pub fn new(
        recorder: &Arc<Recorder>,
        principal: &Arc<Principal>,
        call: &Call,
        side: Side,
    ) -> Option<Self> {
        let scanner = principal.workspace.scanner.clone()?;
        Some(Self(Box::new(Findings {
            recorder: recorder.clone(),
            principal: principal.clone(),
            call: call.clone(),
            side,
            inspection: Inspection::new(scanner),
            is_admitted: false,
        })))
    }

    /// The findings in an admitted call are always recorded. Others are throttled.
    pub fn for_admitted_call(mut self) -> Self {
        self.0.is_admitted = true;
        self
    }

    pub fn json(&mut self, json: &str, opaque: &[&str]) -> Result<Option<String>, Refusal> {
        self.scan(|inspection| inspection.json(json, opaque))
    }

    /// Inspects the next piece of a text that a stream brings in pieces.
    pub fn piece(&mut self, text_id: &str, piece: &str, is_last: bool) -> Result<String, Refusal> {
        self.scan(|inspection| inspection.piece(text_id, piece, is_last))
    }

    /// Inspects a whole message.
    pub fn message(&mut self, message: Bytes, opaque: &[&str]) -> Result<Bytes, Refusal> {
        let redacted = self.message_text(&String::from_utf8_lossy(&message), opaque)?;
        Ok(redacted.map_or(message, Bytes::from))
    }

    /// A JSON-RPC envelope is left alone, since a redacted id would answer no request.
    pub fn message_text(&mut self, text: &str, opaque: &[&str]) -> Result<Option<String>, Refusal> {
        let Ok(message) = Object::parse(text) else {
            return self.scan(|inspection| inspection.text(text));
        };
        let mut members = Vec::new();
        let mut is_changed = false;
        for (name, value) in message.members() {
            let is_envelope = matches!(name, "id" | "jsonrpc" | "method");
            let redacted = if is_envelope {
                None
            } else {
                self.json(value.get(), opaque)?
            };
            is_changed |= redacted.is_some();
            members.push((name, redacted.map_or(Cow::from(value.get()), Cow::from)));
        }
        let members = members.iter().map(|(name, json)| (*name, json.as_ref()));
        Ok(is_changed.then(|| json::object(members)))
    }

    fn scan<T>(&mut self, scan: impl FnOnce(&mut Inspection) -> T) -> Result<T, Refusal> {
        let scanned = scan(&mut self.0.inspection);
        self.0.inspection.verdict(self.0.side.name())?;
        Ok(scanned)
    }
}

impl Drop for Findings {
    fn drop(&mut self) {
        let side = self.side.name();
        for report in self.inspection.reports() {
            self.recorder
                .findings(&self.principal, &self.call, report, side, self.is_admitted);
        }
    }
}
