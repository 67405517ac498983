//! The terms on which a server is spoken to. A server may keep state in a session, so no two agents share one.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use arrestor_cluster::NoteKind;
use arrestor_rules::digest::Digest;
use arrestor_rules::json;
use arrestor_rules::refusal::Refusal;
use bytes::Bytes;
use hashlink::LruCache;
use http::{HeaderMap, HeaderValue, Method};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::Client;
use super::request::{Replied, Request};
use crate::pipeline::Note;
use crate::planes::mcp::{
    HANDSHAKE_REVISION, IMPLEMENTATION, SESSION_HEADER, STATELESS_REVISION, VERSION_HEADER,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_SESSIONS_PER_SERVER: usize = 10_000;
/// How long the other gateways can find an agent's session.
const SHARED_FOR: Duration = Duration::from_hours(24);

#[derive(PartialEq, Eq)]
pub struct Connection {
    revision: HeaderValue,
    pub session: Option<HeaderValue>,
}

impl Connection {
    const fn of(revision: &'static str) -> Self {
        Self {
            revision: HeaderValue::from_static(revision),
            session: None,
        }
    }

    pub fn is_stateless(&self) -> bool {
        self.revision == STATELESS_REVISION
    }

    pub fn add_headers(&self, headers: &mut HeaderMap) {
        headers.insert(VERSION_HEADER, self.revision.clone());
        headers.extend(
            self.session
                .clone()
                .map(|session| (SESSION_HEADER, session)),
        );
    }

    fn to_note(&self) -> Option<String> {
        Some(format!(
            "{} {}",
            self.revision.to_str().ok()?,
            self.session.as_ref()?.to_str().ok()?
        ))
    }

    fn from_note(note: &str) -> Option<Self> {
        let (revision, session) = note.split_once(' ')?;
        Some(Self {
            revision: revision.parse().ok()?,
            session: Some(session.parse().ok()?),
        })
    }
}

pub type Slot = Arc<OnceCell<Arc<Connection>>>;

pub struct Connections {
    /// A connection without a session, which serves every agent.
    common: ArcSwapOption<Connection>,
    by_agent: Mutex<LruCache<Digest, Slot>>,
}

impl Default for Connections {
    fn default() -> Self {
        Self {
            common: ArcSwapOption::empty(),
            by_agent: Mutex::new(LruCache::new(MAX_SESSIONS_PER_SERVER)),
        }
    }
}

impl Client {
    /// Stands for this agent at this server.
    fn agent(&self) -> Option<Digest> {
        let (kind, name) = match (&self.transport, &self.session) {
            (Some(transport), _) => ("transport", transport.as_bytes()),
            (None, session) => ("session", session.as_ref()?.as_str().as_bytes()),
        };
        Some(Digest::of_parts(&[
            &self.server.identity.0,
            &self.caller.key.0,
            kind.as_bytes(),
            name,
        ]))
    }

    fn note(&self) -> Option<Note<'_>> {
        Some(Note::new(
            &self.worker.shared,
            &self.caller,
            NoteKind::UpstreamSession,
            &self.agent()?.0,
            SHARED_FOR,
        ))
    }

    pub(super) async fn connect(&self) -> Result<Arc<Connection>, Refusal> {
        let Connections { common, by_agent } = &self.server.connections;
        if let Some(connection) = common.load_full() {
            return Ok(connection);
        }
        let slot = match self.agent() {
            Some(agent) => {
                let mut by_agent = by_agent.lock();
                let slot = by_agent.remove(&agent).unwrap_or_default();
                by_agent.insert(agent, slot.clone());
                slot
            }
            None => self.single_use.lock().get_or_insert_default().clone(),
        };
        let connection = Box::pin(slot.get_or_try_init(|| self.find_or_open()))
            .await?
            .clone();
        if connection.session.is_none() {
            common.store(Some(connection.clone()));
            by_agent.lock().clear();
        }
        Ok(connection)
    }

    /// An agent's calls land on any gateway, and must all reach the same session.
    async fn find_or_open(&self) -> Result<Arc<Connection>, Refusal> {
        let note = self.note();
        if let Some(note) = &note
            && let Some(known) = note
                .read()
                .await
                .and_then(|text| Connection::from_note(&text))
        {
            return Ok(known.into());
        }
        let opened = timeout(HANDSHAKE_TIMEOUT, self.negotiate()).await;
        let opened =
            opened.map_err(|_| self.server.failed("did not finish its handshake in time"))??;
        if let Some((note, text)) = note.zip(opened.to_note())
            && let Some(first) = note
                .swap(None, Some(&text))
                .await
                .and_then(|text| Connection::from_note(&text))
            && first != opened
        {
            self.close(&opened);
            return Ok(first.into());
        }
        Ok(opened.into())
    }

    async fn negotiate(&self) -> Result<Connection, Refusal> {
        let result = |reply: &Replied| -> Value {
            reply
                .answer
                .as_ref()
                .and_then(|answer| serde_json::from_str(answer.json()).ok())
                .unwrap_or_default()
        };
        let stateless = Connection::of(STATELESS_REVISION);
        // An older server may answer a method that it does not know in any way at all.
        let discovered = self
            .post(&stateless, Request::new("server/discover", &[]))
            .await;
        let supported = discovered
            .map(|reply| result(&reply)["supportedVersions"].take())
            .unwrap_or_default();
        if supported
            .as_array()
            .is_some_and(|revisions| revisions.contains(&STATELESS_REVISION.into()))
        {
            return Ok(stateless);
        }

        let (mut connection, revision) = (
            Connection::of(HANDSHAKE_REVISION),
            json::quoted(HANDSHAKE_REVISION),
        );
        let params = [
            ("protocolVersion", revision.as_str()),
            ("capabilities", "{}"),
            ("clientInfo", IMPLEMENTATION),
        ];
        let mut reply = self
            .post(&connection, Request::new("initialize", &params))
            .await?;
        if let Some(Ok(revision)) = result(&reply)["protocolVersion"].as_str().map(str::parse) {
            connection.revision = revision;
        }
        connection.session = reply.session.take();
        reply.into_answer(&self.server)?.into_result(&self.server)?;
        self.post(&connection, Request::new("notifications/initialized", &[]))
            .await?;
        Ok(connection)
    }

    /// As `post`, but a connection that the server rejects is negotiated anew next time.
    pub(super) async fn ask(
        &self,
        connection: &Connection,
        request: Request<'_>,
    ) -> Result<Replied, Refusal> {
        let mut reply = self.post(connection, request).await?;
        // A tool's own error can look the same, and that call has run.
        if reply.blames_session(connection) {
            let ping = Box::pin(self.post(connection, Request::new("ping", &[]))).await;
            reply.has_lost_session = ping.is_ok_and(|ping| ping.blames_session(connection));
        }
        if reply.has_lost_session {
            Box::pin(self.forget(connection)).await;
        } else if reply.status.is_client_error() && connection.session.is_none() {
            self.server.connections.common.store(None);
        }
        Ok(reply)
    }

    async fn forget(&self, connection: &Connection) {
        self.single_use.lock().take();
        if let Some((agent, note)) = self.agent().zip(self.note()) {
            note.swap(connection.to_note().as_deref(), None).await;
            self.server.connections.by_agent.lock().remove(&agent);
        }
    }

    /// Ends the agent's session with the server, if it has one.
    pub async fn disconnect(self) {
        let Some(note) = self.note() else { return };
        if let Some(connection) = note
            .read()
            .await
            .and_then(|text| Connection::from_note(&text))
        {
            self.forget(&connection).await;
            self.close(&connection);
        }
    }

    fn close(&self, connection: &Connection) {
        let (worker, server, mut headers) =
            (self.worker.clone(), self.server.clone(), HeaderMap::new());
        connection.add_headers(&mut headers);
        let request = server.request(Method::DELETE, headers, self.session.as_ref(), Bytes::new());
        tokio::spawn(timeout(HANDSHAKE_TIMEOUT, async move {
            server.send(&worker.outbound, request).await
        }));
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let slot = self.single_use.get_mut().take();
        if let Some(connection) = slot
            .as_deref()
            .and_then(OnceCell::get)
            .filter(|it| it.session.is_some())
        {
            self.close(connection);
        }
    }
}
