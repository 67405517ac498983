//! Sends a model call, and passes the provider's answer back as it comes.

use std::sync::Arc;

use arrestor_rules::audit::Outcome;
use arrestor_rules::json::Object;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::{self, Event};
use bytes::Bytes;
use http::response::Parts;
use http::{HeaderValue, Request};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use serde_json::Value;

use super::dialect::{Dialect, Stage};
use super::tokens::Tally;
use super::{Provider, error};
use crate::pipeline::Flight;
use crate::planes::filter::{self, StreamFilter, Streaming};
use crate::planes::reply::Reply;
use crate::planes::{Body, Response, X_ACCEL_BUFFERING, session};
use crate::server::Worker;

pub struct Relay {
    pub worker: Arc<Worker>,
    pub flight: Box<Flight>,
    pub dialect: Dialect,
    pub tally: Tally,
    /// The gateway asked for a last chunk with usage, which the caller does not expect.
    pub hides_usage: bool,
}

/// The provider's status and headers, but for those about its own connection, site and account.
fn with_head(upstream: &Parts, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = upstream.status;
    for (name, value) in &upstream.headers {
        let is_kept = matches!(
            name.as_str(),
            "content-type" | "cache-control" | "request-id"
        ) || ["x-", "retry-after", "ratelimit", "anthropic-", "openai-"]
            .iter()
            .any(|start| name.as_str().starts_with(start));
        if is_kept {
            response.headers_mut().append(name, value.clone());
        }
    }
    response
}

impl Relay {
    pub async fn run(
        mut self,
        provider: Arc<Provider>,
        request: Request<Bytes>,
    ) -> Result<Response, Refusal> {
        self.flight.departs();
        self.flight.usage = self.tally.usage();
        let relayed = match provider.upstream.send(&self.worker.outbound, request).await {
            Ok(upstream)
                if upstream.status().is_success() && sse::is_stream(upstream.headers()) =>
            {
                return Ok(self.stream(provider, upstream));
            }
            Ok(upstream) => self.whole(Reply::new(&provider.upstream, upstream)).await,
            Err(refusal) => {
                self.flight
                    .usage
                    .take_if(|_| refusal.cause != Cause::OutcomeUnknown);
                Err(refusal)
            }
        };
        let relayed = relayed.map_err(|refusal| self.flight.fail(refusal));
        self.flight.land().await;
        relayed
    }

    async fn whole(&mut self, mut reply: Reply<'_>) -> Result<Response, Refusal> {
        let (status, body) = (reply.head.status, reply.whole().await?);
        if status.is_success() {
            let answer = str::from_utf8(&body)
                .ok()
                .and_then(|text| Object::parse(text).ok())
                .unwrap_or_default();
            let member = |name| {
                answer
                    .member(name)
                    .and_then(|json| serde_json::from_str::<Value>(json.get()).ok())
            };
            self.tally.add_output(body.len());
            self.tally
                .report(&member("usage").unwrap_or_default(), true);
            self.flight.usage = self.tally.usage();
            for block in member("content")
                .as_ref()
                .and_then(Value::as_array)
                .into_iter()
                .flatten()
            {
                self.note_tool_use(block).await;
            }
        } else {
            self.flight.usage = None;
        }
        self.flight.settle(
            if status.is_success() {
                Outcome::Success
            } else {
                Outcome::Error
            },
            status.as_u16(),
        );
        let body = filter::message(&mut self.flight.inspector(), body, Dialect::OPAQUE)?;
        Ok(with_head(&reply.head, Body::Left(body.into())))
    }

    /// The body owns the call, so a caller who leaves closes the provider's stream, and is charged an estimate.
    fn stream(mut self, provider: Arc<Provider>, upstream: http::Response<Incoming>) -> Response {
        let (head, body) = upstream.into_parts();
        let mut response = with_head(&head, Body::Left(Default::default()));
        response
            .headers_mut()
            .insert(X_ACCEL_BUFFERING, HeaderValue::from_static("no"));
        self.flight
            .settle(Outcome::Unknown, Cause::Cancelled.status());
        let frames = async_stream::stream! {
            let mut reply = Reply::new(&provider.upstream, http::Response::from_parts(head, body));
            let (mut filter, mut stage) = (StreamFilter::new(self.dialect, self.flight.inspector()), Stage::Running);
            while !matches!(stage, Stage::Ended | Stage::Failed) {
                let events = match reply.next_event().await {
                    Ok(Some(event)) => self.pass(event, &mut stage, &mut filter).await,
                    Ok(None) if stage == Stage::Complete => {
                        stage = Stage::Ended;
                        filter.flush(|_| true)
                    }
                    ended => Err(ended.err().unwrap_or_else(|| provider.upstream.lost("its stream ended early"))),
                };
                match stage {
                    Stage::Ended => self.flight.settle(Outcome::Success, 200),
                    Stage::Failed => self.flight.settle(Outcome::Error, 200),
                    _ => {}
                }
                let events = events.unwrap_or_else(|refusal| {
                    stage = Stage::Failed;
                    vec![self.dialect.error_event(error(&self.flight.fail(refusal), self.flight.call.trace_id))]
                });
                if matches!(stage, Stage::Ended | Stage::Failed) {
                    self.flight.land().await;
                }
                for event in events {
                    yield Ok(Frame::data(event.encode()));
                }
            }
            if stage == Stage::Ended {
                reply.release();
            }
        };
        response.map(|_| Body::Right(StreamBody::new(frames).boxed_unsync()))
    }

    async fn pass(
        &mut self,
        event: Event,
        stage: &mut Stage,
        filter: &mut StreamFilter<Dialect>,
    ) -> Result<Vec<Event>, Refusal> {
        let parsed: Value = serde_json::from_slice(event.data()).unwrap_or_default();
        *stage = Some(self.dialect.stage(&event, &parsed))
            .filter(|next| *next != Stage::Running)
            .unwrap_or(*stage);
        for delta in self.dialect.deltas(&parsed) {
            self.tally.add_output(
                parsed
                    .pointer(&delta.pointer)
                    .and_then(Value::as_str)
                    .map_or(0, str::len),
            );
        }
        let reports = [
            &parsed["usage"],
            &parsed["message"]["usage"],
            &parsed["response"]["usage"],
        ];
        if let Some(report) = reports.into_iter().find(|report| report.is_object()) {
            self.tally.report(report, parsed["type"] != "message_start");
        }
        self.flight.usage = self.tally.usage();
        self.note_tool_use(&parsed["content_block"]).await;
        if self.hides_usage && parsed["usage"].is_object() && parsed["choices"].get(0).is_none() {
            return Ok(Vec::new());
        }
        let mut events = filter.flush(|_| *stage == Stage::Ended)?;
        events.extend(filter.pass(event, &parsed)?);
        Ok(events)
    }

    /// Awaited before the caller hears of the tool use, since its tool call may land on any gateway.
    async fn note_tool_use(&self, block: &Value) {
        let Flight { caller, call, .. } = &*self.flight;
        if let Some((id, session)) = block["id"]
            .as_str()
            .filter(|_| block["type"] == "tool_use")
            .zip(call.session.as_ref())
        {
            let (note, session) = (
                session::tool_use(&self.worker.shared, caller, id),
                Some(session.as_str()),
            );
            let noted = note.swap(None, session).await;
            // Not every provider makes its ids unique.
            if noted.as_deref() != session {
                note.swap(noted.as_deref(), session).await;
            }
        }
    }
}
