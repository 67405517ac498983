//! The gateway as an MCP client. It declares no capabilities: no sampling, elicitation or roots.

mod connection;
mod request;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::audit::Outcome;
use arrestor_rules::call::SessionId;
use arrestor_rules::json::{self, Object};
use arrestor_rules::refusal::{Cause, Refusal};
pub use connection::Connections;
use connection::Slot;
use http::{HeaderMap, HeaderValue};
pub use request::Answer;
use request::Request;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};

use super::catalogue::Tool;
use super::headers::encode_header;
use super::progress::Progress;
use super::said::Kind;
use super::{NAME_HEADER, Server, find_server, meta};
use crate::pipeline::{Flight, Inspector, Permit};
use crate::planes::upstream::MAY_HAVE_ACTED;
use crate::server::Worker;
use crate::snapshot::Caller;

const MAX_TOOL_PAGES: usize = 1000;
const MAX_LIST_BYTES: usize = 64 << 20;
const LIST_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_ROUNDS: usize = 10;
const ROUND_PAUSE: Duration = Duration::from_millis(100);

/// One agent's way to one server.
pub struct Client {
    worker: Arc<Worker>,
    caller: Arc<Caller>,
    server: Arc<Server>,
    session: Option<SessionId>,
    /// The agent's transport session with the gateway.
    transport: Option<HeaderValue>,
    /// The connection of an agent that nothing identifies. It ends with this client.
    single_use: parking_lot::Mutex<Option<Slot>>,
    /// For what the server says during a tool call.
    inspector: parking_lot::Mutex<Option<Inspector>>,
}

impl Client {
    pub fn new(
        worker: &Arc<Worker>,
        caller: &Arc<Caller>,
        server: &Arc<Server>,
        session: Option<SessionId>,
        transport: Option<HeaderValue>,
    ) -> Self {
        let (worker, caller, server) = (worker.clone(), caller.clone(), server.clone());
        Self {
            worker,
            caller,
            server,
            session,
            transport,
            single_use: Default::default(),
            inspector: Default::default(),
        }
    }

    pub async fn dispatch(
        mut self,
        mut permit: Permit,
        arguments: &str,
        meta: &Object<'_>,
        progress: Option<Progress>,
    ) -> Result<Answer, Refusal> {
        let approved = meta::as_approved(meta, permit.approved_extras());
        let approved = approved.as_deref().map(Object::parse).transpose()?;
        let meta = approved.as_ref().unwrap_or(meta);
        // The rest describes the caller's own dealings with the gateway.
        let is_for_server =
            |key: &str| key != "progressToken" && !key.starts_with("io.modelcontextprotocol/");
        let meta = meta.members().filter(|(key, _)| is_for_server(key));
        let meta: Vec<_> = meta
            .map(|(key, value)| (key.to_owned(), value.get().to_owned()))
            .collect();
        let arguments = permit
            .take_redacted()
            .unwrap_or_else(|| arguments.to_owned());
        let answer = permit.dispatch(|mut flight| async move {
            *self.inspector.get_mut() = flight.inspector();
            if progress.as_ref().is_some_and(Progress::is_wanted) {
                flight.streams();
            }
            let called = async {
                // The server may have been changed while the call was held.
                if flight.was_held() {
                    self.server = find_server(&flight.caller, &flight.call.target)?.clone();
                }
                let call = self.call_tool(
                    &mut flight,
                    &arguments,
                    &meta,
                    progress.as_ref().filter(|it| it.is_wanted()),
                );
                match &progress {
                    Some(progress) => progress.keep_alive(call).await,
                    None => call.await,
                }
            };
            called.await.map_err(|refusal| flight.fail(refusal))
        });
        answer.await
    }

    async fn call_tool(
        &self,
        flight: &mut Flight,
        arguments: &str,
        meta: &[(String, String)],
        progress: Option<&Progress>,
    ) -> Result<Answer, Refusal> {
        let (name, mut state, mut retried) =
            (json::quoted(&flight.call.operation), None::<String>, false);
        for _ in 0..MAX_ROUNDS {
            // Once a round has run, the call as a whole was sent, whatever becomes of the next one.
            let has_run = state.is_some();
            let round_not_sent = |refusal| {
                if has_run {
                    self.broke_off(&refusal)
                } else {
                    not_sent(refusal)
                }
            };
            let connection = self.connect().await.map_err(round_not_sent)?;
            let tool = &flight.call.operation;
            let mut headers = HeaderMap::with_capacity(12);
            flight.trace.pass_on(&mut headers);
            if connection.is_stateless() {
                headers.insert(NAME_HEADER, encode_header(tool));
                self.server
                    .catalogue
                    .add_param_headers(&mut headers, tool, arguments);
            }
            let mut params = vec![("name", name.as_str()), ("arguments", arguments)];
            params.extend(state.as_deref().map(|state| ("requestState", state)));
            flight.departs();
            let request = Request {
                meta,
                headers,
                progress,
                ..Request::new("tools/call", &params)
            };
            let reply = match self.ask(&connection, request).await {
                Err(refusal) if has_run && refusal.cause == Cause::UpstreamUnreachable => {
                    return Err(self.broke_off(&refusal));
                }
                reply => reply?,
            };

            // Only a request that the server turned away without running it is ever sent again.
            if (reply.has_lost_session || reply.wants_other_headers()) && !retried {
                retried = true;
                if !has_run {
                    flight.settle(Outcome::NotSent, reply.status.as_u16());
                }
                if reply.wants_other_headers() {
                    Box::pin(self.list_tools()).await.map_err(round_not_sent)?;
                }
                continue;
            }
            let answer = reply.into_answer(&self.server)?;
            if answer.kind != Kind::NeedsInput {
                flight.conclude(answer.kind.outcome(), answer.json()).await;
                return answer.inspected(&mut self.inspector.lock());
            }
            // A server may ask for another round with no question, only to be given its state back.
            let result = Object::parse(answer.json()).unwrap_or_default();
            let has_questions = result
                .object("inputRequests")
                .is_ok_and(|asked| asked.members().next().is_some());
            state = result
                .member("requestState")
                .filter(|_| !has_questions)
                .map(|state| state.get().into());
            if state.is_none() {
                break;
            }
            sleep(ROUND_PAUSE).await;
        }
        let id = &self.server.id;
        Err(self.server.failed(format_args!(
            "asks for input, which only a client of /mcp/{id} can give"
        )))
    }

    /// For a further round that could not be sent. The caller must not take the call for one that is safe to repeat.
    fn broke_off(&self, cause: &Refusal) -> Refusal {
        let why = cause.message.trim_end_matches(MAY_HAVE_ACTED);
        self.server.lost(format_args!(
            "a round of the call ran, and the next could not be sent: {why}"
        ))
    }

    /// Every page, each tool once.
    pub async fn list_tools(&self) -> Result<Vec<Tool>, Refusal> {
        let listed = timeout(LIST_TIMEOUT, self.list_pages()).await;
        let tools = listed.map_err(|_| {
            self.server
                .failed(format_args!("listed no tools within {LIST_TIMEOUT:?}"))
        })??;
        self.server.catalogue.learn(&tools);
        Ok(tools)
    }

    async fn list_pages(&self) -> Result<Vec<Tool>, Refusal> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            tools: Vec<Box<RawValue>>,
            next_cursor: Option<String>,
        }
        let (mut tools, mut names, mut cursors, mut bytes) =
            (Vec::new(), HashSet::new(), HashSet::new(), 0);
        let mut cursor = None::<String>;
        while cursors.len() < MAX_TOOL_PAGES && bytes < MAX_LIST_BYTES {
            let params = Vec::from_iter(cursor.as_deref().map(|cursor| ("cursor", cursor)));
            let connection = self.connect().await?;
            let mut reply = self
                .ask(&connection, Request::new("tools/list", &params))
                .await?;
            if reply.has_lost_session {
                reply = self
                    .ask(&*self.connect().await?, Request::new("tools/list", &params))
                    .await?;
            }
            // A server of resources or prompts alone has no such method.
            if reply.error_code() == Some(Cause::UnknownMethod.rpc_code().into()) {
                return Ok(tools);
            }
            let result = reply.into_answer(&self.server)?.into_result(&self.server)?;
            let page: Page = serde_json::from_slice(&result).map_err(|error| {
                self.server
                    .failed(format_args!("sent an unreadable tool list: {error}"))
            })?;
            bytes += result.len();
            tools.extend(
                page.tools
                    .into_iter()
                    .filter_map(Tool::read)
                    .filter(|tool| names.insert(tool.name.clone())),
            );
            cursor = page
                .next_cursor
                .filter(|next| cursors.insert(next.clone()))
                .map(|next| json::quoted(&next));
            if cursor.is_none() {
                return Ok(tools);
            }
        }
        let megabytes = MAX_LIST_BYTES >> 20;
        Err(self.server.failed(format_args!(
            "lists more than {MAX_TOOL_PAGES} pages or {megabytes} MiB of tools"
        )))
    }
}

/// Whatever became of a request that only prepares a call, the call itself was not sent.
pub fn not_sent(refusal: Refusal) -> Refusal {
    match refusal.cause {
        Cause::UpstreamUnreachable => refusal,
        _ => {
            let why = refusal.message.trim_end_matches(MAY_HAVE_ACTED);
            Cause::UpstreamUnreachable.saying(format_args!("No tool was called: {why}"))
        }
    }
}
