//! One turn of a conversation: what its request means for the session, and what its answer will need.

use std::sync::Arc;

use arrestor_rules::json::Object;
use arrestor_rules::local::{LocalMode, Prompt};
use arrestor_rules::settings::WhenMissing;

use super::{Conversation, Judge, Links, MissingOutputs, Stored, ToolDialect, ToolSieve};
use crate::auth::Principal;
use crate::protocols::Exchange;
use crate::protocols::session::{Session, sub_agent_in};

pub struct Turn {
    dialect: &'static dyn ToolDialect,
    stored: Stored,
    links: Option<Links>,
    /// The person's new message that the request ends with, if that matters to the session.
    pub prompt: Option<Prompt>,
}

impl Turn {
    /// Finds the session if the request names none, and records the results that it brings.
    ///
    /// It also returns another request to send, if its provider would refuse this one because of an
    /// answer that the gateway has changed.
    pub async fn follow(
        exchange: &Exchange,
        principal: &Principal,
        dialect: &'static dyn ToolDialect,
        request: &Object<'_>,
        session: &mut Option<Session>,
    ) -> (Self, Option<String>) {
        let notes = &exchange.services.notes;
        let stored = dialect.stored(request);
        let needs_session = session.is_none()
            && principal.workspace.settings.when_missing == WhenMissing::Conversation;
        let follows_calls = Judge::mode_for(exchange, principal) != LocalMode::Off;

        let mut links = None;
        let mut prompt = None;
        if needs_session || follows_calls {
            let conversation = Conversation::read(dialect, request, &stored);
            if needs_session {
                let followed = Box::pin(Links::follow(notes, principal, &conversation)).await;
                *session = Some(followed.session.clone());
                links = Some(followed);
            }
            if follows_calls {
                let dispatcher = &exchange.dispatcher;
                let session_id = session.as_ref().map(|session| &session.id);
                if conversation.has_results() {
                    Box::pin(conversation.record_results(dispatcher, principal, session_id)).await;
                }
                if let Some(session_id) = session_id
                    && let Some(new_prompt) = conversation.prompt()
                {
                    let history_id = session_id.for_history(sub_agent_in(&exchange.head.headers));
                    dispatcher
                        .note_prompt(principal, &history_id, new_prompt)
                        .await;
                    prompt = Some(new_prompt);
                }
            }
        }

        // An earlier answer may have been changed under another mode, so this does not depend on it.
        let missing = MissingOutputs {
            notes,
            principal,
            stored: &stored,
        };
        let repaired = dialect.repair(request, &missing.read().await);
        let turn = Self {
            dialect,
            stored,
            links,
            prompt,
        };
        (turn, repaired)
    }

    /// `None` if nothing in the answer matters.
    pub fn into_sieve(
        self,
        exchange: &Exchange,
        principal: &Arc<Principal>,
        session: Option<Session>,
    ) -> Option<Box<ToolSieve>> {
        let judge = Judge::new(exchange, principal.clone(), session);
        let is_needed = judge.mode != LocalMode::Off
            || self.links.is_some()
            || self.stored.conversation_id.is_some();
        is_needed.then(|| Box::new(ToolSieve::new(judge, self.dialect, self.stored, self.links)))
    }
}
