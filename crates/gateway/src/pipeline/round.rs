//! A further round of a multi round-trip call is no loop and needs no second approval, but may happen only once.

use std::time::Duration;

use arrestor_rules::Time;
use arrestor_rules::call::Call;
use arrestor_wire::ContinueRequest;
use chrono::Utc;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Note;
use super::holds::ask;
use crate::Shared;
use crate::snapshot::Caller;

const MAX_ROUNDS: u32 = 32;
const LIFETIME: Duration = Duration::from_hours(1);

/// What a call hands to its next round.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Round {
    pub(super) after: Uuid,
    pub(super) approval_id: Option<Uuid>,
    number: u32,
    expires_at: Time,
}

impl Round {
    pub(super) fn following(call: &Call, own: Option<Self>, approval_id: Option<Uuid>) -> Self {
        let number = own.map_or(1, |own| own.number) + 1;
        Self { after: call.id, approval_id, number, expires_at: Utc::now() + LIFETIME }
    }

    /// If this fails, the call is judged as a new one.
    pub(super) async fn claim(
        &self,
        shared: &Shared,
        caller: &Caller,
        call: &Call,
        needs_approval: bool,
    ) -> bool {
        if self.number > MAX_ROUNDS || self.expires_at <= call.received_at {
            return false;
        }
        let call_id = call.id.to_string();
        if !needs_approval {
            let note = Note::new(shared, caller, "round", self.after.as_bytes(), LIFETIME);
            return note.swap(None, Some(&call_id)).await.as_deref() == Some(&call_id);
        }
        // The cluster may forget, and what a person approved must not run twice. So this goes to the database.
        let Some(approval_id) = self.approval_id else { return false };
        let request = &ContinueRequest {
            approval_id: approval_id.to_string(),
            previous_call_id: self.after.to_string(),
            call_id,
        };
        let rpc =
            |mut client: crate::link::Client| async move { client.continue_claim(request.clone()).await };
        ask(shared, &shared.holds.changes, rpc).await.is_some_and(|answer| answer.continued)
    }
}
