//! Looks after an agent's session with a server between its calls.
//!
//! A server may ping on a stream of its own, and drop a session that does not answer. So a keeper
//! listens there. It also ends the session once nobody needs it, so that the server can free it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::digest::Digest;
use arrestor_rules::mcp::PINGS_ONLY_HEADER;
use arrestor_rules::refusal::Cause;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::McpClient;
use super::rpc::resume_pause;
use crate::heavy;
use crate::limits::Pool;
use crate::notes::Note;
use crate::upstream::jsonrpc::UpstreamMessage;
use crate::upstream::mcp::{SessionSlot, UpstreamSession};

/// The longest time between two looks at whether a session is still needed.
const MAX_REVIEW_INTERVAL: Duration = Duration::from_secs(15);
/// After a failure to listen, the pause doubles up to this.
const MAX_LISTEN_PAUSE: Duration = Duration::from_secs(10);

/// An open stream keeps a server from expiring the session, so it is given up after this much disuse.
const LISTEN_WHILE_IDLE_FOR: Duration = Duration::from_hours(1);
/// The same for a server that has never pinged, and so most likely needs no listener.
const LISTEN_FOR_FIRST_PING: Duration = Duration::from_mins(5);

/// The keepers of one worker.
pub struct Keepers {
    tasks: TaskTracker,
    closing: CancellationToken,
    listening_streams: Arc<Pool>,
}

struct Keeper {
    client: McpClient,
    agent: Digest,
    slot: Arc<SessionSlot>,
    session: Arc<UpstreamSession>,
    /// Tells this keeper's note of use from those of other gateways.
    own_mark: String,
}

impl Keepers {
    pub fn new(listening_streams: Arc<Pool>) -> Self {
        Self {
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            listening_streams,
        }
    }

    pub(super) fn keep(
        &self,
        client: &McpClient,
        agent: Digest,
        slot: Arc<SessionSlot>,
        session: Arc<UpstreamSession>,
    ) {
        let client = McpClient::new(
            &client.dispatcher,
            &client.principal,
            &client.server,
            client.caller.clone(),
        );
        let keeper = Keeper {
            client,
            agent,
            slot,
            session,
            own_mark: Uuid::new_v4().to_string(),
        };
        self.tasks.spawn(heavy::movable(Box::pin(keeper.run())));
    }

    /// Ends the sessions that no other gateway could find.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Keeper {
    async fn run(self) {
        let dispatcher = &self.client.dispatcher;
        let is_unneeded = tokio::select! {
            () = self.slot.ended.cancelled() => false,
            () = dispatcher.keepers.closing.cancelled() => !dispatcher.notes.are_shared(),
            is_unneeded = self.review_until_over() => is_unneeded,
            never = self.listen() => match never {},
        };
        if !is_unneeded {
            return;
        }
        // A server that was removed or has moved is told at the address that has the session.
        let current = self.current_client();
        let client = current.as_ref().unwrap_or(&self.client);
        client.server.sessions.remove(self.agent, &self.session);
        client.forget(&self.session).await;
        let request = client.delete_request(&self.session);
        dispatcher
            .http
            .send_unread(client.upstream(), request)
            .await;
    }

    /// The client as the configuration has it now. `None` if that has the server no longer.
    fn current_client(&self) -> Option<McpClient> {
        let client = &self.client;
        let workspace = client
            .dispatcher
            .controls
            .gate
            .current_workspace(&client.principal)?;
        let server = workspace.servers.get(&*client.upstream().id)?;
        let is_same = Arc::ptr_eq(&server.sessions, &client.server.sessions);
        is_same.then(|| {
            McpClient::new(
                &client.dispatcher,
                &client.principal,
                server,
                client.caller.clone(),
            )
        })
    }

    /// Resolves when this gateway should keep the session no longer. Returns whether nobody needs it.
    async fn review_until_over(&self) -> bool {
        let gate = &self.client.dispatcher.controls.gate;
        let notes = &self.client.dispatcher.notes;
        let mut noted_at: Option<Instant> = None;
        loop {
            let principal = match gate.screen_again(&self.client.principal, None) {
                Ok(principal) => principal,
                Err(stop) if matches!(stop.cause, Cause::InvalidKey | Cause::WorkspaceDisabled) => {
                    return true;
                }
                Err(_not_ready) => self.client.principal.clone(),
            };
            if self.current_client().is_none() {
                return true;
            }

            let idle_limit = principal.workspace.settings.upstream_session_idle_timeout;
            let idle_time = self.slot.idle_time();
            let subject = [self.agent.0.as_slice(), b"in use"].concat();
            let note = notes.note(
                &principal.workspace,
                NoteKind::UpstreamSession,
                &subject,
                idle_limit,
            );
            if self.slot.evicted.is_cancelled() && !idle_time.is_zero() {
                // Another gateway may be using it, and will end it in its own time.
                return !notes.are_shared();
            }
            if idle_time >= idle_limit && !self.is_used_elsewhere(&note).await {
                return true;
            }

            // The other gateways must find the session, and know that this one still uses it.
            let is_note_due = noted_at
                .is_none_or(|at| idle_time < at.elapsed() && at.elapsed() >= idle_limit / 4);
            if is_note_due {
                self.client.renew_note(&self.session).await;
                if notes.are_shared() {
                    note.renew(&self.own_mark).await;
                }
                noted_at = Some(Instant::now());
            }
            sleep((idle_limit / 4).min(MAX_REVIEW_INTERVAL)).await;
        }
    }

    /// While the cluster cannot say, the answer is yes.
    async fn is_used_elsewhere(&self, note: &Note<'_>) -> bool {
        let notes = &self.client.dispatcher.notes;
        if !notes.are_shared() {
            return false;
        }
        let last_user = note.read().await;
        !notes.cluster.is_healthy() || last_user.is_some_and(|mark| *mark != *self.own_mark)
    }

    async fn listen(&self) -> Infallible {
        let mut last_id = None;
        let mut pause = Duration::ZERO;
        loop {
            let listened = tokio::select! {
                biased;
                () = self.until_long_idle() => Listened::Failed,
                listened = Box::pin(self.listen_once(&mut last_id)) => listened,
            };
            pause = match listened {
                Listened::UntilTheEnd { asked_pause } => resume_pause(asked_pause),
                Listened::Failed => (pause * 2).clamp(resume_pause(None), MAX_LISTEN_PAUSE),
                Listened::NotOffered => std::future::pending().await,
            };
            sleep(pause).await;
        }
    }

    async fn until_long_idle(&self) {
        loop {
            let has_pinged = self.client.server.sessions.has_pinged();
            let limit = if has_pinged {
                LISTEN_WHILE_IDLE_FOR
            } else {
                LISTEN_FOR_FIRST_PING
            };
            let time_left = limit.saturating_sub(self.slot.idle_time());
            if time_left.is_zero() {
                return;
            }
            sleep(time_left).await;
        }
    }

    async fn listen_once(&self, last_id: &mut Option<HeaderValue>) -> Listened {
        let sessions = &self.client.server.sessions;
        let Some(_place) = sessions.listening_place() else {
            return Listened::Failed;
        };
        let streams = &self.client.dispatcher.keepers.listening_streams;
        let Some(_lease) = streams.try_lease(self.client.principal.id, 1) else {
            return Listened::Failed;
        };
        let Some(client) = self.current_client() else {
            return Listened::Failed;
        };
        let mut headers = HeaderMap::new();
        headers.insert(PINGS_ONLY_HEADER, HeaderValue::from_static("true"));
        let Ok(mut reply) = client
            .get_stream(&self.session, last_id.as_ref(), headers)
            .await
        else {
            return Listened::Failed;
        };
        if !reply.is_stream() {
            // With 409, another gateway is listening, and this one takes over when that stops.
            let status = reply.head.status;
            let may_pass = matches!(status, StatusCode::CONFLICT | StatusCode::TOO_MANY_REQUESTS)
                || (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED);
            // A server that cannot resume may still offer a new stream.
            let was_resuming = last_id.take().is_some();
            return if may_pass || was_resuming {
                Listened::Failed
            } else {
                Listened::NotOffered
            };
        }

        reply.may_stay_silent = true;
        while let Ok(Some((event, _memory))) = reply.next_event().await {
            heavy::step_aside_for(event.data().len()).await;
            let message = UpstreamMessage::read(event.data());
            if message.method.as_deref() == Some("ping") {
                sessions.note_ping();
            }
            client.answer_server(&self.session, &message).await;
        }
        *last_id = reply.decoder.last_id.take();
        Listened::UntilTheEnd {
            asked_pause: reply.decoder.retry,
        }
    }
}

/// How one attempt to listen went.
enum Listened {
    UntilTheEnd { asked_pause: Option<Duration> },
    Failed,
    NotOffered,
}
