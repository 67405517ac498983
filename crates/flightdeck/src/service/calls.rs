//! Finds calls, and explains one.

use schemars::JsonSchema;
use serde::Serialize;

use super::Service;
use super::content::CallWithContent;
use crate::error::{Error, Result};
use crate::store::approvals::{Approval, Status};
use crate::store::calls::{Call, Filter, Repetition};
use crate::store::listing::{Direction, List, Paging};
use crate::store::projections::activity::Minute;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CallDetail {
    #[serde(flatten)]
    pub captured: CallWithContent,
    /// Its approval, as a list has it.
    pub approval: Option<Approval>,
    pub repetition: Repetition,
}

impl Service {
    /// Lists calls, newest first.
    pub async fn calls(&self, mut filter: Filter, paging: &Paging) -> Result<List<Call>> {
        filter.workspace_id = self.scope_of_history(filter.workspace_id).await?;
        self.store()
            .calls(filter, Direction::Descending, paging)
            .await
    }

    pub async fn call(
        &self,
        workspace_id: Option<String>,
        id: &str,
        wants_content: bool,
    ) -> Result<CallDetail> {
        let workspace_id = self.scope_of_history(workspace_id).await?;
        let mut call = self.store().call(workspace_id.as_deref(), id).await?;
        let approval = self.approval_of(&call).await?;

        let explanation = &mut call.explanation;
        if let Some(approval) = &approval {
            let rule = &approval.subject.rule;
            explanation.rule.get_or_insert_with(|| rule.clone());
            if approval.status == Status::Pending {
                let waiting = || format!("It waits for approval. {rule}");
                explanation.reason.get_or_insert_with(waiting);
            }
        }
        let repetition = self.store().repetition(&call).await?;
        let mut captured = self.with_content(vec![call], wants_content).await?;
        Ok(CallDetail {
            captured: captured.pop().expect("one call always fits"),
            approval,
            repetition,
        })
    }

    async fn approval_of(&self, call: &Call) -> Result<Option<Approval>> {
        let Some(id) = call.approval_id else {
            return Ok(None);
        };
        let id = id.to_string();
        match self
            .store()
            .approval_in_brief(Some(&call.workspace_id), &id)
            .await
        {
            // A call that was stopped as it asked for an approval names one that was never opened.
            Err(Error::NotFound(_)) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Counts the last hour's calls by the minute.
    pub async fn activity(&self, workspace_id: Option<String>) -> Result<Vec<Minute>> {
        let workspace_id = self.scope_of_history(workspace_id).await?;
        self.store().activity(workspace_id.as_deref()).await
    }
}
