//! Carries messages between HTTP requests and one child.
//!
//! Requests get new ids, since the ids of different clients could collide.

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

/// How many messages may wait for a client. One that falls further behind misses notifications,
/// and holds up nobody else.
pub const BACKLOG: usize = 1024;
const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";

/// A request that the child has not answered yet.
struct Pending {
    /// The id that the client gave it, as JSON.
    client_id: String,
    /// The client's progress token, as JSON.
    progress_token: Option<String>,
    events: mpsc::Sender<String>,
    response: oneshot::Sender<String>,
}

/// The pending requests, by the id that the bridge gave them.
type Requests = Arc<Mutex<BTreeMap<u64, Pending>>>;

/// The connection to one child. Dropping it ends the child.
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
    /// Starts a child. `listener` takes the messages that belong to no request. The child that
    /// stateless clients share has no listener.
    pub fn start(
        launcher: &Launcher,
        listener: Option<mpsc::Sender<String>>,
    ) -> anyhow::Result<Arc<Self>> {
        let (input, lines) = mpsc::channel(64);
        let requests = Requests::default();
        let stop = CancellationToken::new();
        let is_shared = listener.is_none();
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

    /// Sends a client's request to the child, under a new id.
    pub async fn request(self: &Arc<Self>, message: &Object<'_>) -> Call {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let own_id = id.to_string();
        let params = message.object("params").unwrap_or_default();
        let meta = params.object("_meta").unwrap_or_default();
        let progress_token = meta
            .member("progressToken")
            .map(|token| token.get().to_owned());

        // Only the shared child's progress tokens are replaced. Those of a session all come from one
        // client, and the token of a task outlives its request.
        let params_with_own_token = if self.is_shared && progress_token.is_some() {
            let meta = with_member(&meta, "progressToken", &own_id);
            Some(with_member(&params, "_meta", &meta))
        } else {
            None
        };
        let mut edits = vec![("id", Some(own_id.as_str()))];
        if let Some(params) = &params_with_own_token {
            edits.push(("params", Some(params.as_str())));
        }

        let (events, event_receiver) = mpsc::channel(BACKLOG);
        let (response, response_receiver) = oneshot::channel();
        let client_id = message
            .member("id")
            .map_or("null", RawValue::get)
            .to_owned();
        let pending = Pending {
            client_id,
            progress_token,
            events,
            response,
        };
        self.requests.lock().insert(id, pending);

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
    pub async fn forward(&self, message: &Object<'_>) {
        let is_cancellation = message
            .text("method")
            .is_ok_and(|method| method.as_deref() == Some("notifications/cancelled"));
        let line = if is_cancellation {
            // The client names the request by its own id, which the child does not know.
            let params = message.object("params").unwrap_or_default();
            let client_id = params.member("requestId").map(RawValue::get);
            let cancelled = self
                .requests
                .lock()
                .extract_if(.., |_, pending| {
                    Some(pending.client_id.as_str()) == client_id
                })
                .next();
            let Some((id, _)) = cancelled else { return };
            cancellation(id)
        } else {
            message.edited(&[])
        };
        self.input.send(line).await.ok();
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        // A stateless client cancels by leaving. In a session, leaving cancels nothing.
        let was_pending = self.switchboard.requests.lock().remove(&self.id).is_some();
        if was_pending && self.switchboard.is_shared {
            self.switchboard.input.try_send(cancellation(self.id)).ok();
        }
    }
}

/// The notification that tells the child to cancel a request.
fn cancellation(id: u64) -> String {
    format!(
        r#"{{"jsonrpc":"2.0","method":"notifications/cancelled","params":{{"requestId":{id}}}}}"#
    )
}

/// The object's JSON, with one member set to `json`.
fn with_member(object: &Object, member: &str, json: &str) -> String {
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
            tracing::warn!(
                "the server wrote a line that is no JSON-RPC message: {:?}",
                excerpt(&text)
            );
            return;
        };

        let mut requests = self.requests.lock();
        let is_response = message.member("method").is_none();
        if is_response {
            if let Some(id) = parse_own_id(message.member("id"))
                && let Some(pending) = requests.remove(&id)
            {
                let response = with_member(&message, "id", &pending.client_id);
                pending.response.send(response).ok();
            }
        } else if let Some((client, params)) = self.recipient(&requests, &message) {
            let line = match params {
                Some(params) => with_member(&message, "params", &params),
                None => text.to_string(),
            };
            client.try_send(line).ok();
        } else if let Some(id) = message.member("id") {
            // No client can take this request of the server's, so the bridge refuses it.
            let error = r#"{"code":-32601,"message":"Stateless clients take no requests"}"#;
            let refusal =
                json::object([("jsonrpc", r#""2.0""#), ("id", id.get()), ("error", error)]);
            self.input.try_send(refusal).ok();
        }
    }

    /// Finds the client that gets the server's request or notification. Also returns new parameters
    /// for the message, if the bridge's id or token in them must be changed back to the client's.
    fn recipient<'a>(
        &'a self,
        requests: &'a BTreeMap<u64, Pending>,
        message: &Object,
    ) -> Option<(&'a mpsc::Sender<String>, Option<String>)> {
        let params = message.object("params").unwrap_or_default();
        let meta = params.object("_meta").unwrap_or_default();
        let token = params.member("progressToken");
        if let Some(id) = parse_own_id(meta.member(SUBSCRIPTION_ID))
            && let Some(pending) = requests.get(&id)
        {
            let meta = with_member(&meta, SUBSCRIPTION_ID, &pending.client_id);
            return Some((&pending.events, Some(with_member(&params, "_meta", &meta))));
        }

        let Some(listener) = &self.listener else {
            // In the shared child, only the progress token can tell whose message this is.
            let pending = requests.get(&parse_own_id(token)?)?;
            let client_token = pending.progress_token.as_ref()?;
            let params = with_member(&params, "progressToken", client_token);
            return Some((&pending.events, Some(params)));
        };

        // Stdio does not say which request caused a question or a log line. The newest is the best guess.
        let is_log = message
            .member("method")
            .is_some_and(|method| method.get() == r#""notifications/message""#);
        let is_cause = |pending: &&Pending| match token {
            Some(token) => pending.progress_token.as_deref() == Some(token.get()),
            None => is_log || message.member("id").is_some(),
        };
        match requests.values().rfind(is_cause) {
            Some(pending) => Some((&pending.events, None)),
            None => Some((listener, None)),
        }
    }
}

/// Reads an id or a token that the bridge gave out. These are plain numbers.
fn parse_own_id(id: Option<&RawValue>) -> Option<u64> {
    id?.get().parse().ok()
}

impl Drop for Router {
    fn drop(&mut self) {
        self.requests.lock().clear();
    }
}
