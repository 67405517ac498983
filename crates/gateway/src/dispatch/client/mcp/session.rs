//! Finds or opens an agent's session with a server, and ends it.

use std::sync::Arc;
use std::time::Duration;

use arrestor_cluster::NoteKind;
use arrestor_rules::digest::Digest;
use arrestor_rules::json;
use arrestor_rules::refusal::Refusal;
use bytes::Bytes;
use http::{HeaderMap, Method, Request, StatusCode};
use serde_json::Value;
use tokio::time::timeout;

use super::McpClient;
use super::rpc::{RpcReply, RpcRequest};
use crate::notes::Note;
use crate::upstream::mcp::{
    HANDSHAKE_REVISION, IMPLEMENTATION, STATELESS_REVISION, SessionSlot, SlotInUse,
    UpstreamSession, headers,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the other gateways can find an agent's session.
const SHARED_FOR: Duration = Duration::from_hours(24);

/// A session that a request is using, and which is therefore not ended as idle.
pub struct Connection {
    pub session: Arc<UpstreamSession>,
    _slot: Option<SlotInUse>,
}

impl McpClient {
    /// Stands for this agent at this server. `None` if nothing identifies the agent.
    pub(super) fn agent(&self) -> Option<Digest> {
        let (kind, name) = match (&self.caller.transport, &self.caller.session) {
            (Some(transport), _) => ("transport", transport.as_bytes()),
            (None, Some(session)) => ("session", session.as_str().as_bytes()),
            (None, None) => return None,
        };
        let parts = [
            &self.server.identity.0,
            self.principal.id.as_bytes(),
            kind.as_bytes(),
            name,
        ];
        Some(Digest::of_parts(&parts))
    }

    /// The note through which all gateways find the agent's session.
    fn note(&self) -> Option<Note<'_>> {
        let agent = self.agent()?;
        let workspace = &self.principal.workspace;
        Some(
            self.dispatcher
                .notes
                .note(workspace, NoteKind::UpstreamSession, &agent.0, SHARED_FOR),
        )
    }

    /// Gives the note a full lifetime again, if it still names this session.
    pub(super) async fn renew_note(&self, session: &UpstreamSession) {
        if let Some(note) = self.note()
            && let Some(text) = session.to_note()
        {
            note.swap(Some(&text), Some(&text)).await;
        }
    }

    pub async fn connect(&self) -> Result<Connection, Refusal> {
        match self.server.sessions.common.load_full() {
            Some(session) => Ok(Connection {
                session,
                _slot: None,
            }),
            None => Box::pin(self.connect_for_agent()).await,
        }
    }

    async fn connect_for_agent(&self) -> Result<Connection, Refusal> {
        let sessions = &self.server.sessions;
        let agent = self.agent();
        let slot = SlotInUse::new(match agent {
            Some(agent) => sessions.slot(agent),
            None => self.single_use.lock().get_or_insert_default().clone(),
        });
        let session = slot
            .0
            .session
            .get_or_try_init(|| self.fill(&slot.0))
            .await?
            .clone();

        if session.id.is_none() {
            sessions.common.store(Some(session.clone()));
            if let Some(agent) = agent {
                sessions.remove(agent, &session);
            }
        }
        Ok(Connection {
            session,
            _slot: Some(slot),
        })
    }

    /// Gets the session for an empty slot, and has it looked after.
    async fn fill(&self, slot: &Arc<SessionSlot>) -> Result<Arc<UpstreamSession>, Refusal> {
        let session = Arc::new(Box::pin(self.find_or_open()).await?);
        if session.id.is_some()
            && let Some(agent) = self.agent()
        {
            self.dispatcher
                .keepers
                .keep(self, agent, slot.clone(), session.clone());
        }
        Ok(session)
    }

    /// An agent's calls land on any gateway, and must all reach the same session.
    async fn find_or_open(&self) -> Result<UpstreamSession, Refusal> {
        if let Some(known) = self.shared_session().await {
            return Ok(known);
        }
        let too_slow = |_| {
            self.upstream()
                .failed("did not finish its handshake in time")
        };
        let opened = timeout(HANDSHAKE_TIMEOUT, self.negotiate())
            .await
            .map_err(too_slow)??;

        // Another gateway may have opened one at the same time. The first to be noted stands.
        if let Some(note) = self.note()
            && let Some(text) = opened.to_note()
            && let Some(noted) = note.swap(None, Some(&text)).await
            && let Some(first) = UpstreamSession::from_note(&noted)
            && first != opened
        {
            self.delete(&opened);
            return Ok(first);
        }
        Ok(opened)
    }

    async fn shared_session(&self) -> Option<UpstreamSession> {
        UpstreamSession::from_note(&self.note()?.read().await?)
    }

    async fn negotiate(&self) -> Result<UpstreamSession, Refusal> {
        let stateless = UpstreamSession::without_id(STATELESS_REVISION);
        // An older server may answer a method that it does not know in any way at all.
        if let Ok(reply) = self
            .ask(&stateless, RpcRequest::new("server/discover", &[]))
            .await
        {
            reply.refuse_if_rate_limited(self.upstream(), false)?;
            let result = self.read_result(&reply).unwrap_or_default();
            let revisions = result["supportedVersions"].as_array();
            if revisions.is_some_and(|revisions| revisions.contains(&STATELESS_REVISION.into())) {
                self.learn_instructions(&result);
                return Ok(stateless);
            }
        }
        self.initialize().await
    }

    async fn initialize(&self) -> Result<UpstreamSession, Refusal> {
        let mut session = UpstreamSession::without_id(HANDSHAKE_REVISION);
        let revision = json::quoted(HANDSHAKE_REVISION);
        let params = [
            ("protocolVersion", revision.as_str()),
            ("capabilities", "{}"),
            ("clientInfo", IMPLEMENTATION),
        ];
        let reply = self
            .ask(&session, RpcRequest::new("initialize", &params))
            .await?;
        let result = self.read_result(&reply)?;

        if let Some(Ok(revision)) = result["protocolVersion"].as_str().map(str::parse) {
            session.revision = revision;
        }
        session.id = reply.head.headers.get(headers::SESSION).cloned();
        self.learn_instructions(&result);
        self.ask(&session, RpcRequest::new("notifications/initialized", &[]))
            .await?;
        Ok(session)
    }

    fn read_result(&self, reply: &RpcReply) -> Result<Value, Refusal> {
        Ok(serde_json::from_str(reply.result(self.upstream())?).unwrap_or_default())
    }

    fn learn_instructions(&self, handshake_result: &Value) {
        let instructions = handshake_result["instructions"]
            .as_str()
            .unwrap_or_default();
        self.server
            .catalogue
            .instructions
            .store(Some(Arc::new(instructions.trim().to_owned())));
    }

    /// Returns whether the server turned a request away unread, because it has forgotten the session.
    ///
    /// Terms that the server rejects are negotiated anew for the next request.
    pub(super) async fn has_lost(&self, session: &UpstreamSession, reply: &RpcReply) -> bool {
        if session.id.is_none() {
            let status = reply.head.status;
            if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS {
                self.server.sessions.common.store(None);
            }
            return false;
        }
        blames_session(reply) && Box::pin(self.confirm_loss(session)).await
    }

    /// A tool's own error can look like a lost session, and that call has run. A ping tells which.
    async fn confirm_loss(&self, session: &UpstreamSession) -> bool {
        let ping = self.ask(session, RpcRequest::new("ping", &[])).await;
        let is_lost = ping.is_ok_and(|ping| blames_session(&ping));
        if is_lost {
            let workspace = &*self.principal.workspace.id;
            let server = &*self.upstream().id;
            tracing::warn!(
                workspace,
                server,
                "a server has forgotten a session, so a new one is opened"
            );
            self.forget(session).await;
        }
        is_lost
    }

    pub(super) async fn forget(&self, session: &UpstreamSession) {
        self.single_use.lock().take();
        if let Some(agent) = self.agent()
            && let Some(note) = self.note()
        {
            note.swap(session.to_note().as_deref(), None).await;
            self.server.sessions.remove(agent, session);
        }
    }

    /// Ends the agent's session with the server, if it has one.
    pub async fn disconnect(&self) {
        if let Some(session) = self.shared_session().await {
            self.forget(&session).await;
            self.delete(&session);
        }
    }

    fn delete(&self, session: &UpstreamSession) {
        self.dispatcher
            .http
            .send_and_forget(self.upstream(), self.delete_request(session));
    }

    pub(super) fn delete_request(&self, session: &UpstreamSession) -> Request<Bytes> {
        let mut request_headers = HeaderMap::new();
        session.add_headers(&mut request_headers);
        let sender = self.principal.sender(self.caller.session.as_ref());
        self.upstream()
            .request(Method::DELETE, request_headers, sender, Bytes::new())
    }
}

impl Drop for McpClient {
    fn drop(&mut self) {
        if let Some(slot) = self.single_use.get_mut().take()
            && let Some(session) = slot.session.get()
            && session.id.is_some()
        {
            self.delete(session);
        }
    }
}

fn blames_session(reply: &RpcReply) -> bool {
    match reply.head.status {
        StatusCode::NOT_FOUND => true,
        StatusCode::BAD_REQUEST => reply
            .error()
            .is_some_and(|error| error.message.to_lowercase().contains("session")),
        _ => false,
    }
}
