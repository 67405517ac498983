//! A tool call that the gateway makes as the server's client, as a source for the relay.
//!
//! It yields the server's progress as events, and then the response as a whole body.

use std::time::Duration;

use arrestor_rules::json::{self, Object};
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::Event;
use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use tokio::time::sleep;

use super::rpc::{Heard, PendingRpc, RpcReply, RpcRequest};
use super::session::Connection;
use super::{CancelNotice, McpClient};
use crate::dispatch::ToolCallDraft;
use crate::dispatch::flight::{FlightEvent, FlightState};
use crate::dispatch::relay::{Piece, Source};
use crate::heavy;
use crate::trace::Trace;
use crate::upstream::mcp::{
    PROTOCOL_KEY_PREFIX, ResponseKind, ToolResponse, UpstreamSession, headers,
};
use crate::upstream::{Upstream, no_tool_was_called};

const MAX_ROUNDS: usize = 10;
const ROUND_PAUSE: Duration = Duration::from_millis(100);

pub struct ToolCallSource<'a> {
    client: &'a McpClient,
    tool: &'a str,
    draft: ToolCallDraft,
    trace: &'a Trace,
    /// Refuses a call that must no longer be sent. A handshake can take long enough for that.
    last_check: &'a (dyn Fn() -> Result<(), Refusal> + Sync),
    /// The request that is under way.
    current: Option<(Connection, PendingRpc<'a>)>,
    cancel_notice: Option<CancelNotice>,
    /// The JSON that the server wants back in the next round. It is set once a round has run.
    request_state: Option<String>,
    rounds: usize,
    was_turned_away: bool,
}

impl<'a> ToolCallSource<'a> {
    pub fn new(
        client: &'a McpClient,
        tool: &'a str,
        draft: ToolCallDraft,
        trace: &'a Trace,
        last_check: &'a (dyn Fn() -> Result<(), Refusal> + Sync),
    ) -> Self {
        Self {
            client,
            tool,
            draft,
            trace,
            last_check,
            current: None,
            cancel_notice: None,
            request_state: None,
            rounds: 0,
            was_turned_away: false,
        }
    }

    async fn send_request(
        &mut self,
        state: &mut FlightState,
    ) -> Result<(Connection, PendingRpc<'a>), Refusal> {
        let client = self.client;
        let connection = client
            .connect()
            .await
            .map_err(|refusal| self.not_sent(refusal))?;
        heavy::step_aside_for(self.draft.arguments.len()).await;
        let request = self.build_request(&connection.session);

        if !self.has_run_a_round() {
            (self.last_check)()?;
        }
        state.advance(FlightEvent::Sending);
        match client.start(&connection.session, request).await {
            Ok(pending) => Ok((connection, pending)),
            Err(refusal) if refusal.cause == Cause::UpstreamUnreachable => {
                Err(self.not_sent(refusal))
            }
            Err(refusal) => Err(refusal),
        }
    }

    fn build_request(&mut self, session: &UpstreamSession) -> Request<Bytes> {
        let arguments =
            str::from_utf8(&self.draft.arguments).expect("the arguments have been parsed");
        let mut request_headers = HeaderMap::with_capacity(12);
        self.trace.pass_on(&mut request_headers);
        if session.is_stateless() {
            request_headers.insert(headers::NAME, headers::encode(self.tool));
            let catalogue = &self.client.server.catalogue;
            catalogue.add_param_headers(&mut request_headers, self.tool, arguments);
        }

        let name = json::quoted(self.tool);
        let mut params = vec![("name", name.as_str()), ("arguments", arguments)];
        if let Some(request_state) = &self.request_state {
            params.push(("requestState", request_state));
        }
        // The other keys describe the caller's own dealings with the gateway.
        let is_for_server =
            |key: &str| key != "progressToken" && !key.starts_with(PROTOCOL_KEY_PREFIX);
        let meta = self.draft.meta();
        let meta = meta.members().filter(|(key, _)| is_for_server(key));

        let request = RpcRequest {
            meta: meta.map(|(key, value)| (key, value.get())).collect(),
            headers: request_headers,
            wants_progress: self.draft.wants_progress,
            ..RpcRequest::new("tools/call", &params)
        };
        let request_id = request.id.clone();
        let request = self.client.http_request(session, request);
        let sender = self
            .client
            .principal
            .sender(self.client.caller.session.as_ref());
        self.cancel_notice = CancelNotice::for_request(request_id, request.headers(), sender);
        request
    }

    /// Returns whether the call must be sent again, after this reply to it.
    async fn needs_another_request(
        &mut self,
        session: &UpstreamSession,
        reply: &RpcReply,
        state: &mut FlightState,
    ) -> Result<bool, Refusal> {
        // No content rule reads a refusal.
        let may_quote = self.client.principal.workspace.scanner.is_none();
        if let Err(refusal) = reply.refuse_if_rate_limited(self.upstream(), may_quote) {
            return Err(if self.has_run_a_round() {
                self.not_sent(refusal)
            } else {
                refusal
            });
        }

        // Only a request that the server turned away without running it is ever sent again.
        let has_lost_session = self.client.has_lost(session, reply).await;
        heavy::step_aside_for(reply.message.len()).await;
        let wants_other_headers = reply.head.status == StatusCode::BAD_REQUEST
            && reply.has_error_of(Cause::HeaderMismatch);
        if (has_lost_session || wants_other_headers) && !self.was_turned_away {
            self.was_turned_away = true;
            state.advance(FlightEvent::TurnedAway);
            if wants_other_headers {
                let listed = Box::pin(self.client.list_tools()).await;
                listed.map_err(|refusal| self.not_sent(refusal))?;
            }
            return Ok(true);
        }

        if !ToolResponse::may_need_input(&reply.message) {
            return Ok(false);
        }
        let response = reply.response().and_then(ToolResponse::of);
        let Some(ToolResponse {
            kind: ResponseKind::NeedsInput,
            json,
        }) = response
        else {
            return Ok(false);
        };
        state.advance(FlightEvent::RoundRan);
        self.rounds += 1;
        self.request_state = state_to_give_back(json);
        if self.request_state.is_none() || self.rounds >= MAX_ROUNDS {
            let id = &self.upstream().id;
            return Err(self.upstream().failed(format_args!(
                "asks for input, which only a client of /mcp/{id} can give"
            )));
        }
        Box::pin(sleep(ROUND_PAUSE)).await;
        Ok(true)
    }

    fn has_run_a_round(&self) -> bool {
        self.request_state.is_some()
    }

    /// Words a failure to send. Once a round has run, the call as a whole was sent all the same.
    fn not_sent(&self, refusal: Refusal) -> Refusal {
        if self.has_run_a_round() {
            self.upstream().broke_off_after_a_round(&refusal)
        } else {
            no_tool_was_called(refusal)
        }
    }
}

impl Source for ToolCallSource<'_> {
    fn upstream(&self) -> &Upstream {
        self.client.upstream()
    }

    async fn next(
        &mut self,
        state: &mut FlightState,
        _takes_streams: bool,
    ) -> Result<Piece, Refusal> {
        loop {
            let (connection, mut pending) = match self.current.take() {
                Some(current) => current,
                None => self.send_request(state).await?,
            };
            let reply = match pending.next().await? {
                Heard::Progress(notification, memory) => {
                    self.current = Some((connection, pending));
                    return Ok(Piece::Event(Event::message(notification), memory));
                }
                Heard::Reply(reply) => reply,
            };
            pending.release();
            self.cancel_notice = None;
            if !self
                .needs_another_request(&connection.session, &reply, state)
                .await?
            {
                return Ok(Piece::Whole(reply.head, reply.message, reply.memory));
            }
        }
    }

    /// Each request's connection is released as its response is read.
    fn release(self) {}

    fn cancellation(&self) -> Option<Request<Bytes>> {
        Some(self.cancel_notice.as_ref()?.to_request(self.upstream()))
    }
}

/// A server may ask for another round with no question, only to be given its state back.
fn state_to_give_back(result: &str) -> Option<String> {
    let result = Object::parse(result).ok()?;
    let questions = result.object("inputRequests").unwrap_or_default();
    if questions.members().next().is_some() {
        return None;
    }
    Some(result.member("requestState")?.get().to_owned())
}
