//! Keeps a conversation valid that its provider stores.
//!
//! The provider has the answer as the model wrote it, and refuses to go on while a call has no
//! output. The client never saw a refused call, so the gateway supplies that output.

use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::digest::Digest;
use serde_json::{Value, json};

use super::Stored;
use crate::auth::Principal;
use crate::notes::{Note, Notes};

/// As long as OpenAI keeps a response.
const LIFETIME: Duration = Duration::from_hours(24 * 30);

/// The outputs that a stored conversation lacks.
pub struct MissingOutputs<'a> {
    pub notes: &'a Notes,
    pub principal: &'a Principal,
    pub stored: &'a Stored,
}

impl<'a> MissingOutputs<'a> {
    /// Those that this request must bring.
    pub async fn read(&self) -> Vec<Value> {
        let stored = self.stored;
        let Some(id) = stored
            .previous_response_id
            .as_ref()
            .or(stored.conversation_id.as_ref())
        else {
            return Vec::new();
        };
        let text = self.note(id).read().await;
        serde_json::from_str(&text.unwrap_or_default()).unwrap_or_default()
    }

    /// Notes those that the next request must bring, in place of any that this one has brought.
    pub async fn write(&self, response_id: Option<&str>, outputs: &[Value]) {
        let text = json!(outputs).to_string();
        match (&self.stored.conversation_id, response_id) {
            (Some(id), _) if outputs.is_empty() => drop(self.note(id).remove().await),
            (Some(id), _) => self.note(id).overwrite(&text).await,
            (None, Some(id)) if self.stored.is_answer_stored && !outputs.is_empty() => {
                self.note(id).overwrite(&text).await;
            }
            (None, _) => {}
        }
    }

    /// The provider lets any of the workspace's callers go on with the conversation, so this does too.
    fn note(&self, id: &str) -> Note<'a> {
        let subject = Digest::of_parts(&[b"missing outputs", id.as_bytes()]);
        self.notes.turn_note(
            &self.principal.workspace,
            NoteKind::Round,
            &subject,
            LIFETIME,
        )
    }
}
