//! Small facts that the gateways of a cluster share, each for a limited time.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::{Cluster, NoteKind, Role, Swap, Wait};
use arrestor_rules::digest::Digest;
use arrestor_rules::local::LocalMode;
use arrestor_rules::settings::WhenMissing;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::clock::Clock;
use crate::workspace::Workspace;

const TOOL_USE_LIFETIME: Duration = Duration::from_hours(24);
const MAX_EDIT_TRIES: usize = 32;

#[derive(Clone)]
pub struct Notes {
    pub cluster: Arc<Cluster>,
    pub clock: Arc<Clock>,
}

/// One shared fact, which is a short text or is absent.
pub struct Note<'a> {
    notes: &'a Notes,
    workspace: &'a Workspace,
    kind: NoteKind,
    subject: Digest,
    lifetime: Duration,
    is_patient: bool,
}

impl Notes {
    /// The note of this kind about this subject. It lasts for `lifetime` after each write.
    pub fn note<'a>(
        &'a self,
        workspace: &'a Workspace,
        kind: NoteKind,
        subject: &[u8],
        lifetime: Duration,
    ) -> Note<'a> {
        let label = match kind {
            NoteKind::Approval => "approval",
            NoteKind::Round => "round",
            NoteKind::ToolUse => "tool use",
            NoteKind::UpstreamSession => "upstream session",
        };
        Note {
            notes: self,
            workspace,
            kind,
            subject: Digest::of_parts(&[label.as_bytes(), subject]),
            lifetime,
            is_patient: false,
        }
    }

    /// As `note`, for what one turn of a conversation leaves to the next.
    ///
    /// Where rules or sessions depend on those, a slow cluster is waited for. A lost loop count is
    /// made up by later calls, but a lost note can take a conversation out of its session for good.
    pub fn turn_note<'a>(
        &'a self,
        workspace: &'a Workspace,
        kind: NoteKind,
        subject: &Digest,
        lifetime: Duration,
    ) -> Note<'a> {
        let settings = &workspace.settings;
        Note {
            is_patient: settings.local_mode == LocalMode::Enforce
                || settings.when_missing == WhenMissing::Conversation,
            ..self.note(workspace, kind, &subject.0, lifetime)
        }
    }

    /// The note that names the session in which a model asked for this use of a tool.
    pub fn tool_use<'a>(&'a self, workspace: &'a Workspace, id: &str) -> Note<'a> {
        self.note(
            workspace,
            NoteKind::ToolUse,
            id.as_bytes(),
            TOOL_USE_LIFETIME,
        )
    }

    /// Whether other gateways can read these notes.
    pub fn are_shared(&self) -> bool {
        self.cluster.role() != Role::Standalone
    }
}

impl Note<'_> {
    pub async fn read(&self) -> Option<Arc<str>> {
        self.swap(None, None).await
    }

    /// As `read`. If the cluster has missed or forgotten the note, this gateway's own copy counts.
    pub async fn recall(&self) -> Option<Arc<str>> {
        let shared = self.read().await;
        shared.or_else(|| self.notes.cluster.swap_own(&self.swap_command(None, None)))
    }

    /// This gateway's own copy counts too, since a cluster that starts afresh has forgotten its notes.
    pub async fn may_exist(&self) -> bool {
        let own_copy = self.notes.cluster.swap_own(&self.swap_command(None, None));
        own_copy.is_some() || self.read().await.is_some()
    }

    /// Replaces the note if it reads `expected`, and returns what it reads afterwards.
    pub async fn swap(&self, expected: Option<&str>, new: Option<&str>) -> Option<Arc<str>> {
        let timeout = self.workspace.settings.loops.cluster_timeout;
        let command = self.swap_command(expected, new);
        let wait = if self.is_patient {
            Wait::patient(timeout)
        } else {
            Wait::Brief(timeout)
        };
        Box::pin(self.notes.cluster.swap(command, wait)).await
    }

    /// Writes the note over any other text that it has.
    pub async fn overwrite(&self, text: &str) {
        let found = self.swap(None, Some(text)).await;
        if found.as_deref() != Some(text) {
            self.swap(found.as_deref(), Some(text)).await;
        }
    }

    /// As `overwrite`, and gives the note a full lifetime even if it has this text already.
    pub async fn renew(&self, text: &str) {
        let found = self.read().await;
        self.swap(found.as_deref(), Some(text)).await;
    }

    /// Changes a note that is a JSON list. If another gateway changes it meanwhile, `edit` runs again.
    pub async fn edit_list<T: Serialize + DeserializeOwned>(
        &self,
        mut edit: impl FnMut(&mut Vec<T>),
    ) {
        let mut found = self.read().await;
        for _ in 0..MAX_EDIT_TRIES {
            let text = found.as_deref().unwrap_or("[]");
            let mut list = serde_json::from_str(text).unwrap_or_default();
            edit(&mut list);
            let edited = serde_json::to_string(&list).expect("a list of structs serialises");
            if edited == text {
                return;
            }
            let wanted = (!list.is_empty()).then_some(edited.as_str());
            found = self.swap(found.as_deref(), wanted).await;
            if found.as_deref() == wanted {
                return;
            }
        }
    }

    /// Returns what the note read.
    pub async fn remove(&self) -> Option<Arc<str>> {
        let found = self.read().await?;
        self.swap(Some(&found), None).await;
        Some(found)
    }

    /// The same note, with another lifetime for what is written to it.
    pub fn lasting(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    fn swap_command(&self, expected: Option<&str>, new: Option<&str>) -> Swap {
        let (now_ms, lifetime_ms) = self.notes.clock.span_ms(self.lifetime);
        Swap {
            workspace_id: self.workspace.state_id.clone(),
            subject: self.subject,
            expected: expected.map(Into::into),
            new: new.map(Into::into),
            now_ms,
            ttl_ms: self.kind.ttl_ms(now_ms, lifetime_ms),
        }
    }
}
