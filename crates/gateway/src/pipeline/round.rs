//! A further round of a multi round-trip call is no loop and needs no second approval, but may happen only once.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::Time;
use arrestor_rules::call::Call;
use arrestor_rules::digest::Digest;
use arrestor_wire::ContinueRequest;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::holds::ask;
use super::{ClaimGuard, Extras, Grounds, Note};
use crate::Shared;
use crate::snapshot::Caller;

const MAX_ROUNDS: u32 = 32;
const LIFETIME: Duration = Duration::from_hours(1);

/// What a call hands to its next round.
#[derive(Clone, Serialize, Deserialize)]
pub struct Round {
    pub(super) after: Uuid,
    pub(super) approval_id: Option<Uuid>,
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
    pub(super) fn following(
        call: &Call,
        grounds: &Grounds,
        questions: Vec<String>,
        now: Time,
    ) -> Self {
        Self {
            after: call.id,
            approval_id: grounds.released.and_then(|released| released.approval_id),
            number: grounds.continues.as_ref().map_or(1, |own| own.number) + 1,
            expires_at: now + LIFETIME,
            extras: grounds
                .approved_extras
                .clone()
                .map(|extras| extras.without_answers().to_json()),
            questions: Some(questions),
        }
    }

    pub(super) fn approved_extras(&self) -> Option<Extras> {
        self.extras.as_deref().map(Extras::parse)
    }

    /// `extras` are given if the call needs approval. If this fails, the call is judged as a new one.
    pub(super) async fn claim(
        &self,
        shared: &Shared,
        caller: &Arc<Caller>,
        call: &Call,
        extras: Option<&Extras>,
        guard: &mut ClaimGuard<'_>,
    ) -> bool {
        if self.number > MAX_ROUNDS || self.expires_at <= call.received_at {
            return false;
        }
        let call_id = call.id.to_string();
        let Some(extras) = extras else {
            let note = Note::new(
                shared,
                caller,
                NoteKind::Round,
                self.after.as_bytes(),
                LIFETIME,
            );
            return note.swap(None, Some(&call_id)).await.as_deref() == Some(&call_id);
        };
        // A further round may add the answers that the server asked for, and nothing else.
        if self
            .questions
            .as_ref()
            .is_some_and(|questions| !extras.answers_only(questions))
        {
            return false;
        }
        let asked = extras.clone().without_answers().bind(Digest::default());
        if self
            .approved_extras()
            .is_some_and(|approved| approved.bind(Digest::default()) != asked)
        {
            return false;
        }
        // The cluster may forget, and what a person approved must not run twice. So this goes to the database.
        let Some(approval_id) = self.approval_id else {
            return false;
        };
        let request = &ContinueRequest {
            approval_id: approval_id.to_string(),
            previous_call_id: self.after.to_string(),
            call_id,
        };
        let rpc = |mut client: crate::link::Client| async move {
            client.continue_claim(request.clone()).await
        };
        guard.arm(caller, call, approval_id);
        let is_continued = ask(shared, &shared.holds.change_lane(caller), rpc)
            .await
            .is_some_and(|answer| answer.continued);
        if !is_continued {
            guard.disarm();
        }
        is_continued
    }
}
