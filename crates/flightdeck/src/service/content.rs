//! Shows captured content to those who may see it, and erases it.

use std::collections::HashMap;

use arrestor_rules::roles::Need;
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::sessions::SessionName;
use super::{Service, no_workspace_yet, only_workspace, remarks};
use crate::error::Result;
use crate::store::calls::Call;
use crate::store::content::{Content, Erased};

/// About how much content one answer holds.
const MAX_CONTENT_BYTES: i64 = 32 << 20;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CallWithContent {
    #[serde(flatten)]
    pub call: Call,
    /// Whether any of its arguments or its result is stored.
    pub has_content: bool,
    /// What was captured. It is left out unless the role may approve or kill.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Content>,
}

#[derive(Serialize, JsonSchema)]
pub struct Erasure {
    #[serde(flatten)]
    erased: Erased,
    /// Why the content that was meant may still be there.
    notes: Vec<String>,
}

impl From<Erased> for Erasure {
    fn from(erased: Erased) -> Self {
        let mut notes = Vec::new();
        if erased.open_approvals > 0 {
            notes.push(format!(
                "approvals that keep their arguments until they end: {}",
                erased.open_approvals
            ));
        }
        Self { erased, notes }
    }
}

impl Service {
    pub fn may_read_content(&self) -> bool {
        self.actor.may(Need::Decide) || self.actor.may(Need::Kill)
    }

    /// Adds their content to calls of one session, if it is `wanted` and the actor may read it.
    ///
    /// It returns fewer calls than it is given if their content is too much for one answer.
    pub(super) async fn with_content(
        &self,
        mut calls: Vec<Call>,
        wanted: bool,
    ) -> Result<Vec<CallWithContent>> {
        let Some(first) = calls.first() else {
            return Ok(Vec::new());
        };
        let workspace_id = first.workspace_id.clone();
        let session_id = first.session_id.clone();
        let ids = Vec::from_iter(calls.iter().map(|call| call.id));
        let sizes = self.store().content_sizes(&workspace_id, &ids).await?;

        let mut contents = HashMap::new();
        if wanted && self.may_read_content() && !sizes.is_empty() {
            calls.truncate(count_that_fit(&ids, &sizes));
            let mut ids = ids[..calls.len()].to_vec();
            ids.retain(|id| sizes.contains_key(id));
            let store = self.store();
            let reading =
                store.read_content(&workspace_id, session_id.as_deref(), &ids, &self.actor.name);
            contents = reading.await?;
        }
        let add_content = |call: Call| CallWithContent {
            has_content: sizes.contains_key(&call.id),
            content: contents.remove(&call.id),
            call,
        };
        Ok(calls.into_iter().map(add_content).collect())
    }

    pub async fn erase_workspace_content(&self, id: &str, reason: Option<&str>) -> Result<Erasure> {
        self.authorize(Need::Configure, id)?;
        // What a deleted workspace has left behind can be erased too.
        self.store().check_known(id).await?;
        let reason = remarks::reason(reason)?;
        let from = self.start_of_history(Some(id)).await?.started_at;
        self.store()
            .erase_content(id, None, from, &self.actor.name, reason)
            .await
            .map(Erasure::from)
    }

    /// The session need not be on record, since its content may still be in a gateway's spool.
    pub async fn erase_session_content(
        &self,
        name: &SessionName,
        reason: Option<&str>,
    ) -> Result<Erasure> {
        self.actor.require(Need::Configure)?;
        let id = name.id()?;
        let reason = remarks::reason(reason)?;
        let known_in = self.workspaces_with_session(id.as_str()).await?;
        let workspace_id = match self.scope_of_history(name.workspace_id.clone()).await? {
            Some(named) => named,
            None => {
                let mut candidates = known_in.clone();
                if candidates.is_empty() {
                    candidates = self.store().workspace_ids(None).await?;
                }
                only_workspace(candidates)?.ok_or_else(no_workspace_yet)?
            }
        };
        let from = self.start_of_history(Some(&workspace_id)).await?.started_at;
        let store = self.store();
        let erased = store.erase_content(
            &workspace_id,
            Some(id.as_str()),
            from,
            &self.actor.name,
            reason,
        );
        let mut erasure = Erasure::from(erased.await?);

        let has_found_nothing = erasure.erased.calls + erasure.erased.approvals == 0;
        if has_found_nothing && !known_in.contains(&workspace_id) {
            let advice = match known_in.first() {
                Some(other) => format!("but workspace `{other}` has one"),
                None => "so check its spelling".into(),
            };
            let note = format!("workspace `{workspace_id}` has no session of this id, {advice}");
            erasure.notes.push(note);
        }
        Ok(erasure)
    }
}

/// How many of the calls, from the first on, fit one answer. The one that passes the limit still does.
fn count_that_fit(ids: &[Uuid], sizes: &HashMap<Uuid, i64>) -> usize {
    let mut bytes = 0;
    for (index, id) in ids.iter().enumerate() {
        if bytes >= MAX_CONTENT_BYTES {
            return index;
        }
        bytes += sizes.get(id).unwrap_or(&0);
    }
    ids.len()
}
