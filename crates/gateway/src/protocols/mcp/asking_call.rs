//! Joins an MCP tool call to the local call by which a model asked for it.

use std::sync::Arc;

use arrestor_cluster::NoteKind;
use arrestor_rules::call::{Call, SessionSource};
use arrestor_rules::local::{self, LocalMode};
use arrestor_rules::settings::WhenMissing;
use futures_util::future::join_all;

use super::caller::Caller;
use crate::admission::LocalApproval;
use crate::dispatch::AskingCall;
use crate::upstream::mcp::Server;

impl Caller<'_> {
    /// Whether a model behind this gateway may have asked for this caller's tool calls.
    pub(super) fn may_follow_a_model(&self) -> bool {
        let workspace = &self.principal.workspace;
        let settings = &workspace.settings;
        let follows_models = settings.local_mode != LocalMode::Off
            || settings.when_missing == WhenMissing::Conversation;
        let cluster = &self.exchange.services.notes.cluster;
        follows_models
            && !workspace.providers.is_empty()
            && cluster.may_have_notes(&workspace.state_id, NoteKind::ToolUse)
    }

    /// Makes the call one action with its local call, if it has one. Returns that call's approval.
    pub(super) async fn join_asking_call(
        &self,
        server: &Arc<Server>,
        call: &mut Call,
        arguments: &str,
    ) -> Option<LocalApproval> {
        let principal = &self.principal;
        let dispatcher = &self.exchange.dispatcher;
        let named_session = self.named_session_id();
        let asking = dispatcher
            .find_asking_call(principal, call, arguments, named_session)
            .await?;

        let joins_session = named_session.is_none()
            && asking.session.is_some()
            && principal.workspace.settings.when_missing == WhenMissing::Conversation;
        if joins_session {
            call.session = asking.session.clone();
            call.session_source = Some(SessionSource::Conversation);
        }
        let is_first = asking.carried_out_by == Some(call.id);
        // In two sessions, each timeline keeps a row of its own.
        let is_same_timeline = asking.session.is_none() || asking.session == call.session;
        let is_recorded = principal.workspace.settings.local_mode != LocalMode::Off;
        if is_first && is_recorded && is_same_timeline {
            call.local_call_id = Some(asking.id);
        }
        if is_first && self.is_read_only(server, &call.operation).await {
            dispatcher.note_read_only(principal, &asking).await;
        }

        let approval_id = asking.approval_id?;
        let gate = &self.exchange.controls().gate;
        gate.screen(principal, asking.session.as_ref(), call.received_at)
            .ok()?;
        self.is_only_meaning(&asking, call)
            .await
            .then_some(LocalApproval {
                approval_id,
                local_call_id: asking.id,
            })
    }

    /// Whether the name that a reviewer saw can mean no other tool than this call's.
    async fn is_only_meaning(&self, asking: &AskingCall, call: &Call) -> bool {
        if local::names_server(&asking.name, &call.target, &call.operation) {
            return true;
        }
        let servers = &self.principal.workspace.servers;
        join_all(servers.values().map(|server| self.learn_tools(server))).await;
        servers.values().all(|server| {
            let is_rival = |tool: &str| {
                let is_this_call = server.upstream.id == call.target && tool == call.operation;
                !is_this_call
                    && tool.len() >= call.operation.len()
                    && local::may_mean(&asking.name, tool)
            };
            server.catalogue.has_listing() && server.catalogue.find(is_rival).is_none()
        })
    }
}
