//! Takes the calls of one answer through admission, and hands over those that pass.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use arrestor_rules::call::{Call, Plane};
use arrestor_rules::local::{self, LocalMode};
use arrestor_rules::refusal::Refusal;
use futures_util::future::join_all;
use uuid::Uuid;

use super::{AskedCall, ProviderRun, Verdict, wording};
use crate::admission::{Content, HoldNotice, Proposal};
use crate::auth::Principal;
use crate::dispatch::{ClearedCall, Dispatcher};
use crate::heavy;
use crate::limits::BufferLease;
use crate::protocols::exchange::new_call_id;
use crate::protocols::session::{Session, sub_agent_in};
use crate::protocols::{Exchange, Services};

/// How often a held call shows that it is alive.
const NOTICE_INTERVAL: Duration = Duration::from_secs(10);

/// All that the local calls of one model call have in common.
pub struct Judge {
    pub(super) services: Arc<Services>,
    dispatcher: Arc<Dispatcher>,
    pub(super) principal: Arc<Principal>,
    session: Option<Session>,
    sub_agent: Option<u32>,
    trace_id: Uuid,
    pub(super) mode: LocalMode,
}

impl Judge {
    pub fn new(exchange: &Exchange, principal: Arc<Principal>, session: Option<Session>) -> Self {
        Self {
            services: exchange.services.clone(),
            dispatcher: exchange.dispatcher.clone(),
            mode: Self::mode_for(exchange, &principal),
            principal,
            session,
            sub_agent: sub_agent_in(&exchange.head.headers),
            trace_id: exchange.trace.id(),
        }
    }

    /// Nothing is only observed while Flightdeck is too old to store it.
    pub fn mode_for(exchange: &Exchange, principal: &Principal) -> LocalMode {
        let link = &exchange.controls().link;
        match principal.workspace.settings.local_mode {
            LocalMode::Observe if link.lacks_local_plane.load(Ordering::Relaxed) => LocalMode::Off,
            mode => mode,
        }
    }

    /// The answer may have taken minutes, and its calls are judged by the rules of now. If the caller
    /// has been stopped, admission says so on the record.
    pub(super) fn refresh_principal(&mut self) {
        let session = self.session.as_ref().map(|session| &session.id);
        if let Ok(current) = self
            .services
            .controls
            .gate
            .screen_again(&self.principal, session)
        {
            self.principal = current;
        }
    }

    /// Judges all calls at once, so that a reviewer sees all that wait. `on_hold` gets a call's number.
    pub(super) async fn enforce(
        &self,
        asked: &[AskedCall],
        on_hold: &(dyn Fn(usize, HoldNotice) + Sync),
    ) -> Vec<Verdict> {
        let mut admitting = Vec::new();
        for (number, call) in asked.iter().enumerate() {
            admitting.push(self.admit(call, move |notice| on_hold(number, notice)));
        }
        let admitted = join_all(admitting).await;

        // Only now is any call handed over, so that a kill during a hold stops its siblings too.
        let mut handing_over = Vec::new();
        for (call, cleared) in asked.iter().zip(admitted) {
            handing_over.push(self.hand_over(call, cleared));
        }
        join_all(handing_over).await
    }

    async fn admit(
        &self,
        asked: &AskedCall,
        on_hold: impl Fn(HoldNotice) + Sync,
    ) -> Result<ClearedCall, Refusal> {
        let mut proposal = self.propose(asked);
        proposal.content.on_hold = &on_hold;
        proposal.content.notice_interval = NOTICE_INTERVAL;
        let clearance = self
            .services
            .controls
            .admit(self.principal.clone(), proposal)
            .await?;
        Ok(self.dispatcher.keep_cleared(clearance))
    }

    async fn hand_over(&self, asked: &AskedCall, cleared: Result<ClearedCall, Refusal>) -> Verdict {
        let handed_over = match cleared {
            Ok(call) => {
                self.dispatcher
                    .hand_over(call, &asked.id, asked.arguments())
                    .await
            }
            Err(refusal) => Err(refusal),
        };
        match handed_over {
            Ok(()) => Verdict::Admitted,
            Err(refusal) => {
                self.services.metrics.count_refusal(&refusal, Plane::Local);
                let loops_kill = self.principal.workspace.settings.loops.auto_kill;
                let sentence = wording::refused(&asked.name, &refusal, loops_kill);
                Verdict::Refused(wording::with_trace(&sentence, self.trace_id))
            }
        }
    }

    /// Records a call that the client gets in any case.
    pub(super) async fn observe(&self, asked: &AskedCall) {
        let arguments = asked.arguments();
        heavy::step_aside_for(arguments.len()).await;
        let proposal = self.propose(asked);
        if self.mode == LocalMode::Off {
            // Its MCP call must still find the conversation's session.
            let call = &proposal.call;
            self.dispatcher
                .note_unrecorded(&self.principal, call, arguments)
                .await;
            return;
        }
        let mut clearance = self
            .services
            .controls
            .observe(self.principal.clone(), proposal)
            .await;
        self.dispatcher
            .note_observed(&mut clearance, &asked.id, arguments)
            .await;
    }

    pub(super) fn record_run(&self, run: &ProviderRun) {
        let call = Call {
            target: local::PROVIDER.into(),
            ..self.describe(&run.name, &run.arguments)
        };
        self.dispatcher
            .record_provider_run(&self.principal, &call, &run.arguments, run.outcome);
    }

    /// The sieve has counted the memory of the arguments, so they take none here.
    fn propose<'a>(&self, asked: &'a AskedCall) -> Proposal<'a> {
        Proposal {
            call: self.describe(&asked.name, asked.arguments()),
            memory: BufferLease::default(),
            content: Content::new(asked.arguments(), 0),
        }
    }

    fn describe(&self, name: &str, arguments: &str) -> Call {
        let now = self.services.controls.gate.now();
        let servers = self.principal.workspace.servers.keys().map(String::as_str);
        Call {
            id: new_call_id(now),
            trace_id: self.trace_id,
            received_at: now,
            sub_agent: self.sub_agent,
            session: self.session.as_ref().map(|session| session.id.clone()),
            session_source: self.session.as_ref().map(|session| session.source),
            ..local::describe(name, arguments, servers)
        }
    }
}
