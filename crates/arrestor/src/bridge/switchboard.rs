//! Carries messages between HTTP requests and one child. Requests get new ids, since clients' own could meet.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrestor_rules::json::{self, Object};
use arrestor_rules::text::excerpt;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::child::Launcher;

/// A client that reads this far behind misses notifications, and holds up nobody else.
pub const BACKLOG: usize = 1024;
const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";

struct Pending {
    id: String,
    progress_token: Option<String>,
    events: mpsc::Sender<String>,
    response: oneshot::Sender<String>,
}

type Requests = Arc<Mutex<BTreeMap<u64, Pending>>>;

/// Dropping it ends the child.
pub struct Switchboard {
    input: mpsc::Sender<String>,
    requests: Requests,
    next_id: AtomicU64,
    is_shared: bool,
    stop: DropGuard,
}

/// A request under way. If the child ends first, both channels close.
pub struct Call {
    switchboard: Arc<Switchboard>,
    id: u64,
    pub events: mpsc::Receiver<String>,
    pub response: oneshot::Receiver<String>,
}

impl Switchboard {
    /// `listener` takes what belongs to no request. The child that stateless clients share has none.
    pub fn start(
        launcher: &Launcher,
        listener: Option<mpsc::Sender<String>>,
    ) -> anyhow::Result<Arc<Self>> {
        let ((input, lines), requests) = (mpsc::channel(64), Requests::default());
        let (stop, is_shared) = (CancellationToken::new(), listener.is_none());
        let router = Router {
            requests: requests.clone(),
            listener,
            input: input.clone(),
        };
        launcher.launch(lines, move |line| router.route(line), stop.clone())?;
        Ok(Arc::new(Self {
            input,
            requests,
            next_id: 1.into(),
            is_shared,
            stop: stop.drop_guard(),
        }))
    }

    pub fn is_alive(&self) -> bool {
        !self.stop.token().is_cancelled()
    }

    pub fn stop(&self) {
        self.stop.token().cancel();
    }

    pub async fn request(self: &Arc<Self>, message: &Object<'_>) -> Call {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (own_id, params) = (id.to_string(), message.object("params").unwrap_or_default());
        let meta = params.object("_meta").unwrap_or_default();
        let progress_token = meta
            .member("progressToken")
            .map(|token| token.get().to_owned());
        let mut edits = vec![("id", Some(own_id.as_str()))];
        // A session's tokens are all one client's, and a task's outlives its request.
        let with_own_token = progress_token
            .as_ref()
            .filter(|_| self.is_shared)
            .map(|_| with(&params, "_meta", &with(&meta, "progressToken", &own_id)));
        edits.extend(
            with_own_token
                .as_deref()
                .map(|params| ("params", Some(params))),
        );

        let ((events, event_receiver), (response, response_receiver)) =
            (mpsc::channel(BACKLOG), oneshot::channel());
        let client_id = message
            .member("id")
            .map_or("null", RawValue::get)
            .to_owned();
        self.requests.lock().insert(
            id,
            Pending {
                id: client_id,
                progress_token,
                events,
                response,
            },
        );
        let call = Call {
            switchboard: self.clone(),
            id,
            events: event_receiver,
            response: response_receiver,
        };
        if self.input.send(message.edited(&edits)).await.is_err() || !self.is_alive() {
            self.requests.lock().remove(&id);
        }
        call
    }

    /// Passes on a session's notification, or its response to the server's request.
    pub async fn tell(&self, message: &Object<'_>) {
        let mut line = message.edited(&[]);
        if message
            .text("method")
            .is_ok_and(|method| method.as_deref() == Some("notifications/cancelled"))
        {
            let named = message
                .object("params")
                .unwrap_or_default()
                .member("requestId")
                .map(RawValue::get);
            let cancelled = self
                .requests
                .lock()
                .extract_if(.., |_, pending| Some(&*pending.id) == named)
                .next();
            let Some((id, _)) = cancelled else { return };
            line = cancellation(id);
        }
        self.input.send(line).await.ok();
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        // A stateless client cancels by leaving. In a session, leaving cancels nothing.
        if self.switchboard.requests.lock().remove(&self.id).is_some() && self.switchboard.is_shared
        {
            self.switchboard.input.try_send(cancellation(self.id)).ok();
        }
    }
}

fn cancellation(id: u64) -> String {
    format!(
        r#"{{"jsonrpc":"2.0","method":"notifications/cancelled","params":{{"requestId":{id}}}}}"#
    )
}

fn with(object: &Object, member: &str, json: &str) -> String {
    object.edited(&[(member, Some(json))])
}

/// Finds the client for each of the child's messages.
struct Router {
    requests: Requests,
    listener: Option<mpsc::Sender<String>>,
    input: mpsc::Sender<String>,
}

impl Router {
    fn route(&self, line: &[u8]) {
        let text = String::from_utf8_lossy(line.trim_ascii());
        let Ok(message) = Object::parse(&text) else {
            return tracing::warn!(
                "the server wrote a line that is no JSON-RPC message: {:?}",
                excerpt(&text)
            );
        };
        let mut requests = self.requests.lock();
        if message.member("method").is_none() {
            if let Some(pending) = own_id(message.member("id")).and_then(|id| requests.remove(&id))
            {
                pending
                    .response
                    .send(with(&message, "id", &pending.id))
                    .ok();
            }
        } else if let Some((client, params)) = self.addressee(&requests, &message) {
            client
                .try_send(params.map_or_else(
                    || text.to_string(),
                    |params| with(&message, "params", &params),
                ))
                .ok();
        } else if let Some(id) = message.member("id") {
            let error = r#"{"code":-32601,"message":"Stateless clients take no requests"}"#;
            self.input
                .try_send(json::object([
                    ("jsonrpc", r#""2.0""#),
                    ("id", id.get()),
                    ("error", error),
                ]))
                .ok();
        }
    }

    /// Who gets the server's request or notification, and its parameters if they must be in the client's terms.
    fn addressee<'a>(
        &'a self,
        requests: &'a BTreeMap<u64, Pending>,
        message: &Object,
    ) -> Option<(&'a mpsc::Sender<String>, Option<String>)> {
        let params = message.object("params").unwrap_or_default();
        let (meta, token) = (
            params.object("_meta").unwrap_or_default(),
            params.member("progressToken"),
        );
        if let Some(pending) = own_id(meta.member(SUBSCRIPTION_ID)).and_then(|id| requests.get(&id))
        {
            let meta = with(&meta, SUBSCRIPTION_ID, &pending.id);
            return Some((&pending.events, Some(with(&params, "_meta", &meta))));
        }
        let Some(listener) = &self.listener else {
            let pending = requests.get(&own_id(token)?)?;
            return Some((
                &pending.events,
                Some(with(
                    &params,
                    "progressToken",
                    pending.progress_token.as_ref()?,
                )),
            ));
        };
        // Stdio does not say which request caused a question or a log line. The newest is the best guess.
        let is_log = message
            .member("method")
            .is_some_and(|method| method.get() == r#""notifications/message""#);
        let is_cause = |pending: &&Pending| match token {
            Some(token) => pending.progress_token.as_deref() == Some(token.get()),
            None => is_log || message.member("id").is_some(),
        };
        Some((
            requests
                .values()
                .rfind(is_cause)
                .map_or(listener, |pending| &pending.events),
            None,
        ))
    }
}

fn own_id(id: Option<&RawValue>) -> Option<u64> {
    id?.get().parse().ok()
}

impl Drop for Router {
    fn drop(&mut self) {
        self.requests.lock().clear();
    }
}
