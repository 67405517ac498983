//! One small fact that the gateways of a cluster share.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::{NoteKind, Swap};
use arrestor_rules::digest::Digest;

use crate::Shared;
use crate::snapshot::Caller;

pub struct Note<'a> {
    shared: &'a Shared,
    caller: &'a Caller,
    kind: NoteKind,
    subject: Digest,
    lifetime: Duration,
}

impl<'a> Note<'a> {
    pub fn new(
        shared: &'a Shared,
        caller: &'a Caller,
        kind: NoteKind,
        about: &[u8],
        lifetime: Duration,
    ) -> Self {
        let label = match kind {
            NoteKind::Approval => "approval",
            NoteKind::Round => "round",
            NoteKind::ToolUse => "tool use",
            NoteKind::UpstreamSession => "upstream session",
        };
        Self {
            shared,
            caller,
            kind,
            subject: Digest::of_parts(&[label.as_bytes(), about]),
            lifetime,
        }
    }

    pub async fn read(&self) -> Option<Arc<str>> {
        self.swap(None, None).await
    }

    /// This gateway's own copy counts too, since a cluster that starts afresh has forgotten its notes.
    pub async fn may_exist(&self) -> bool {
        self.shared
            .cluster
            .swap_own(&self.order(None, None))
            .is_some()
            || self.read().await.is_some()
    }

    /// Replaces the note if it reads `expected`, and returns what it reads afterwards.
    pub async fn swap(&self, expected: Option<&str>, new: Option<&str>) -> Option<Arc<str>> {
        let patience = self.caller.workspace.settings.loops.cluster_timeout;
        Box::pin(
            self.shared
                .cluster
                .swap(self.order(expected, new), patience),
        )
        .await
    }

    fn order(&self, expected: Option<&str>, new: Option<&str>) -> Swap {
        let (now_ms, lifetime_ms) = self.shared.clock.span_ms(self.lifetime);
        Swap {
            workspace_id: self.caller.workspace.id.clone(),
            subject: self.subject,
            expected: expected.map(Into::into),
            new: new.map(Into::into),
            now_ms,
            ttl_ms: self.kind.ttl_ms(now_ms, lifetime_ms),
        }
    }
}
