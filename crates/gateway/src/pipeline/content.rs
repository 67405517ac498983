//! Runs the content rules over one side of a call, and records what they find.

use std::sync::Arc;

use arrestor_rules::call::Call;
use arrestor_rules::content::Inspection;
use arrestor_rules::refusal::Refusal;

use super::recorder;
use crate::Shared;
use crate::snapshot::Caller;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Request,
    Response,
}

impl Side {
    pub fn name(self) -> &'static str {
        if self == Self::Request {
            "request"
        } else {
            "response"
        }
    }
}

/// Dropping it records the findings.
pub struct Inspector(Box<Inner>);

struct Inner {
    shared: Arc<Shared>,
    caller: Arc<Caller>,
    call: Call,
    side: Side,
    inspection: Inspection,
    /// Otherwise its findings are throttled, as refusals are.
    is_admitted: bool,
}

impl Inspector {
    /// `None` if the workspace has no content rule.
    pub fn new(
        shared: &Arc<Shared>,
        caller: &Arc<Caller>,
        call: &Call,
        side: Side,
    ) -> Option<Self> {
        let inspection = Inspection::new(caller.workspace.scanner.clone()?);
        let (shared, caller, call) = (shared.clone(), caller.clone(), call.clone());
        Some(Self(Box::new(Inner {
            shared,
            caller,
            call,
            side,
            inspection,
            is_admitted: false,
        })))
    }

    pub(super) fn admitted(mut self) -> Self {
        self.0.is_admitted = true;
        self
    }

    /// Records that a request which needs no permit was blocked, and so was not sent.
    pub fn record_refusal(&self, refusal: &Refusal) {
        recorder::refused(&self.0.shared, &self.0.caller, &self.0.call, refusal);
    }

    /// Each of these three returns what may go on in place of its input. Once one has refused, all do.
    pub fn json(&mut self, json: &str, opaque: &[&str]) -> Result<Option<String>, Refusal> {
        self.run(|inspection| inspection.json(json, opaque))
    }

    pub fn text(&mut self, text: &str) -> Result<Option<String>, Refusal> {
        self.run(|inspection| inspection.text(text))
    }

    pub fn piece(&mut self, lane: &str, piece: &str, is_last: bool) -> Result<String, Refusal> {
        self.run(|inspection| inspection.piece(lane, piece, is_last))
    }

    fn run<T>(&mut self, scan: impl FnOnce(&mut Inspection) -> T) -> Result<T, Refusal> {
        let scanned = scan(&mut self.0.inspection);
        self.0
            .inspection
            .verdict(self.0.side.name())
            .map(|()| scanned)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        for report in self.inspection.reports() {
            recorder::found(
                &self.shared,
                &self.caller,
                &self.call,
                report,
                self.side,
                self.is_admitted,
            );
        }
    }
}
