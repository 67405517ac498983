//! Tells every gateway that a call has an approval already, so that no outage releases its retry.
//!
//! Only a workspace whose default action is `approve` needs this.

use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::approval::{DefaultAction, MIN_DECISION_LIFETIME};
use arrestor_rules::digest::Digest;
use uuid::Uuid;

use crate::notes::{Note, Notes};
use crate::workspace::Workspace;

/// What the note reads once several calls rely on it. Until then it has the id of its writer.
const SHARED: Option<&str> = Some("open");

pub struct OutageNote<'a> {
    note: Note<'a>,
    own_text: String,
}

impl<'a> OutageNote<'a> {
    /// `None` if an outage releases no call of this workspace.
    pub fn new(
        notes: &'a Notes,
        workspace: &'a Workspace,
        binding: Digest,
        call_id: Uuid,
    ) -> Option<Self> {
        let rules = &workspace.settings.approval;
        if rules.default_action != DefaultAction::Approve {
            return None;
        }
        let until_timeout = Duration::from_secs(rules.timeout_seconds.into());
        let until_unclaimable = until_timeout + until_timeout.max(MIN_DECISION_LIFETIME);
        Some(Self {
            note: notes.note(workspace, NoteKind::Approval, &binding.0, until_unclaimable),
            own_text: call_id.to_string(),
        })
    }

    pub async fn may_exist(&self) -> bool {
        self.note.may_exist().await
    }

    pub async fn write(&self) {
        let found = self.note.swap(None, Some(&self.own_text)).await;
        if let Some(earlier) = found
            && *earlier != *self.own_text
        {
            // It gets a full lifetime again, and its writer can no longer withdraw it.
            let has_lapsed_meanwhile = self.note.swap(Some(&earlier), SHARED).await.is_none();
            if has_lapsed_meanwhile {
                self.note.swap(None, SHARED).await;
            }
        }
    }

    /// Removes the note, unless another call relies on it too.
    pub async fn withdraw(&self) {
        self.note.swap(Some(&self.own_text), None).await;
    }

    /// Removes the note, since its approval is used up.
    pub async fn remove(&self) {
        self.withdraw().await;
        self.note.swap(SHARED, None).await;
    }
}
