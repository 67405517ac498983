//! The further rounds of a multi round-trip call.
//!
//! Such a round is no loop and needs no second approval, but it may happen only once.

use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::Time;
use arrestor_rules::audit::Release;
use arrestor_rules::digest::Digest;
use arrestor_wire::ContinueRequest;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::approval::{Approvals, ClaimGuard};
use super::clearance::Approval;
use super::extras::Extras;
use super::policy::ApprovalNeed;
use super::{Clearance, Content};

const MAX_ROUNDS: u32 = 32;
const LIFETIME: Duration = Duration::from_hours(1);

/// What a call hands to its next round.
#[derive(Clone, Serialize, Deserialize)]
pub struct Round {
    /// The id of the call before it.
    pub(super) after: Uuid,
    approval_id: Option<Uuid>,
    number: u32,
    expires_at: Time,
    /// The extras that the first round was approved with, as JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    extras: Option<String>,
    /// The names of what the server has asked. The first release did not keep them.
    #[serde(default)]
    questions: Option<Vec<String>>,
}

impl Round {
    /// The round that follows a call to which the server has put these questions.
    pub fn following(clearance: &Clearance, questions: Vec<String>, now: Time) -> Self {
        let current_number = clearance.continues.as_ref().map_or(1, |round| round.number);
        let extras = clearance.approved_extras().cloned();
        Self {
            after: clearance.call.id,
            approval_id: clearance.intent().approval_id,
            number: current_number + 1,
            expires_at: now + LIFETIME,
            extras: extras.map(|extras| extras.without_answers().to_json()),
            questions: Some(questions),
        }
    }

    fn approved_extras(&self) -> Option<Extras> {
        self.extras.as_deref().map(Extras::parse)
    }

    /// A further round may add the answers that the server asked for, and nothing else.
    fn allows(&self, extras: Extras) -> bool {
        if let Some(questions) = &self.questions
            && !extras.answers_only(questions)
        {
            return false;
        }
        let Some(approved) = self.approved_extras() else {
            return true;
        };
        approved.bind(Digest::default()) == extras.without_answers().bind(Digest::default())
    }
}

/// Claims the round that the call continues. If that fails, the call is judged as a new one.
pub(super) async fn claim(
    approvals: &Approvals,
    clearance: &mut Clearance,
    content: &Content<'_>,
    need: Option<&ApprovalNeed>,
    claim_guard: &mut ClaimGuard<'_>,
) -> bool {
    let Some(round) = &content.continues else {
        return false;
    };
    if round.number > MAX_ROUNDS || round.expires_at <= clearance.call.received_at {
        return false;
    }

    if need.is_some() {
        let Some(approval_id) = round.approval_id else {
            return false;
        };
        let is_claimed = round.allows(clearance.extras_to_review(content))
            && claim_in_database(
                approvals,
                clearance,
                approval_id,
                round.after,
                need,
                claim_guard,
            )
            .await;
        if !is_claimed {
            return false;
        }
        clearance.approval = Some(Approval {
            released_by: Release::Continuation,
            id: round.approval_id,
            extras: round.approved_extras(),
        });
    } else if !claim_in_cluster(approvals, clearance, round).await {
        return false;
    }
    clearance.continues = Some(Box::new(round.clone()));
    true
}

async fn claim_in_cluster(approvals: &Approvals, clearance: &Clearance, round: &Round) -> bool {
    let workspace = &clearance.principal.workspace;
    let note = approvals
        .notes
        .note(workspace, NoteKind::Round, round.after.as_bytes(), LIFETIME);
    let call_id = clearance.call.id.to_string();
    let claimant = note.swap(None, Some(&call_id)).await;
    claimant.as_deref() == Some(&call_id)
}

/// Takes an approval over from the call that has it. The cluster may forget, and what a person
/// approved must not run twice. It fails if the approval asked for less than this call needs.
pub(super) async fn claim_in_database(
    approvals: &Approvals,
    clearance: &Clearance,
    approval_id: Uuid,
    previous_call_id: Uuid,
    need: Option<&ApprovalNeed>,
    claim_guard: &mut ClaimGuard<'_>,
) -> bool {
    let request = ContinueRequest {
        approval_id: approval_id.to_string(),
        previous_call_id: previous_call_id.to_string(),
        call_id: clearance.call.id.to_string(),
        requirements: need
            .map(ApprovalNeed::requirements_to_send)
            .unwrap_or_default(),
    };
    claim_guard.arm(&clearance.principal, &clearance.call, approval_id);
    let is_continued = approvals
        .service
        .continue_claim(&clearance.principal.workspace, &request)
        .await;
    if !is_continued {
        claim_guard.disarm();
    }
    is_continued
}
