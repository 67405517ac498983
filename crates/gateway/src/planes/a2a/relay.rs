//! Passes an agent's reply back, live if it is a stream.

use std::sync::Arc;

use arrestor_rules::audit::Outcome;
use arrestor_rules::call::Call;
use arrestor_rules::json::Object;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::Event;
use bytes::Bytes;
use http::Request;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Agent, Ask, OPAQUE, error, is_protocol_header};
use crate::pipeline::{self, Flight, Inspector};
use crate::planes::filter::{self, Delta, StreamFilter, Streaming};
use crate::planes::interim::{Interim, streamed};
use crate::planes::reply::Reply;
use crate::planes::{Response, json_response};
use crate::server::Worker;
use crate::snapshot::Caller;

pub struct Relay {
    worker: Arc<Worker>,
    caller: Arc<Caller>,
    agent: Arc<Agent>,
    call: Call,
    id: Box<RawValue>,
    interim: Interim,
    inspector: Option<Inspector>,
}

impl Relay {
    pub fn new(ask: &Ask, call: Call, inspector: Option<Inspector>) -> Self {
        let (worker, caller, agent) = (
            ask.exchange.worker.clone(),
            ask.caller.clone(),
            ask.agent.clone(),
        );
        Self {
            worker,
            caller,
            agent,
            call,
            id: ask.id.to_owned(),
            interim: ask.interim.clone(),
            inspector,
        }
    }

    pub async fn run(
        mut self,
        request: Request<Bytes>,
        mut flight: Option<&mut Flight>,
    ) -> Result<Response, Refusal> {
        let (upstream, mut inspector) = (&self.agent.upstream, self.inspector.take());
        let mut reply = Reply::new(
            upstream,
            upstream.send(&self.worker.outbound, request).await?,
        );
        // A card must be rewritten, which a stream is not.
        if reply.is_stream() && !(flight.is_none() && self.call.operation.ends_with("Card")) {
            if let Some(flight) = &mut flight {
                flight.streams();
            }
            let ended = tokio::select! {
                biased;
                refusal = pipeline::stopped(self.worker.shared.clone(), self.caller.key, self.call.session.clone()) => {
                    pipeline::note_cut(&self.worker.shared, &self.caller, &self.call, &refusal);
                    Err(refusal)
                }
                () = self.interim.caller_left() => Err(Cause::Cancelled.saying("The caller left")),
                ended = self.stream(reply, StreamFilter::new(Artifacts, inspector)) => ended,
            };
            match (&ended, flight) {
                (Ok(outcome), Some(flight)) => flight.settle(*outcome, 200),
                (Err(refusal), Some(flight)) => _ = flight.fail(refusal.clone()),
                _ => {}
            }
            if let Err(refusal) = ended {
                self.interim
                    .send(Event::named(
                        "error",
                        error(&refusal, self.call.trace_id, Some(&self.id), true),
                    ))
                    .await;
            }
            return Ok(streamed());
        }

        let (status, message) = (reply.head.status, reply.whole().await?);
        let answer = str::from_utf8(&message)
            .ok()
            .and_then(|text| Object::parse(text).ok())
            .unwrap_or_default();
        let outcome = match answer
            .members()
            .find(|(name, _)| matches!(*name, "result" | "error"))
        {
            None => return Err(upstream.unanswered(status)),
            _ if answer.member("error").is_some() => Outcome::Error,
            _ => Outcome::Success,
        };
        if let Some(flight) = &mut flight {
            flight.settle(outcome, status.as_u16());
        }
        let mut response = json_response(filter::message(&mut inspector, message, OPAQUE)?);
        *response.status_mut() = status;
        for (name, value) in reply
            .head
            .headers
            .iter()
            .filter(|(name, _)| is_protocol_header(name.as_str()))
        {
            response.headers_mut().append(name, value.clone());
        }
        Ok(response)
    }

    async fn stream(
        &self,
        mut reply: Reply<'_>,
        mut filter: StreamFilter<Artifacts>,
    ) -> Result<Outcome, Refusal> {
        let (mut outcome, mut has_ended) = (None, false);
        while !has_ended {
            let events = match reply.next_event().await? {
                Some(event) => {
                    let parsed: Value = serde_json::from_slice(event.data()).unwrap_or_default();
                    if parsed.is_object() {
                        outcome = Some(if parsed["error"].is_null() {
                            Outcome::Success
                        } else {
                            Outcome::Error
                        });
                    }
                    filter.pass(event, &parsed)?
                }
                None => {
                    has_ended = true;
                    filter.flush(|_| true)?
                }
            };
            for event in events {
                self.interim.send(event).await;
            }
        }
        outcome.ok_or_else(|| self.agent.upstream.lost("its stream ended early"))
    }
}

/// An artifact may come in chunks, each appended to the last.
struct Artifacts;

impl Artifacts {
    /// The update in an event, and the pointer to it. 1.0 wraps it, and 0.3 does not.
    fn update(event: &Value) -> Option<(&Value, &'static str)> {
        let found = |pointer| {
            Some((
                event
                    .pointer(pointer)
                    .filter(|it| it["artifact"].is_object())?,
                pointer,
            ))
        };
        [
            "/result/artifactUpdate",
            "/result/artifact_update",
            "/result",
        ]
        .into_iter()
        .find_map(found)
    }

    fn lane(update: &Value) -> String {
        format!(
            "{}{}/",
            update["artifact"]["artifactId"], update["artifact"]["artifact_id"]
        )
    }
}

impl Streaming for Artifacts {
    const OPAQUE: &[&str] = OPAQUE;

    fn deltas(&self, event: &Value) -> Vec<Delta> {
        let Some((update, at)) = Self::update(event) else {
            return Vec::new();
        };
        let parts = update["artifact"]["parts"]
            .as_array()
            .map_or(&[][..], Vec::as_slice);
        let texts = parts
            .iter()
            .enumerate()
            .filter(|(_, part)| part["text"].is_string());
        let delta = |(place, _)| Delta {
            lane: Self::lane(update),
            pointer: format!("{at}/artifact/parts/{place}/text"),
            is_last: place + 1 < parts.len() || update["lastChunk"] == true,
        };
        texts.map(delta).collect()
    }

    fn closes(&self, event: &Value) -> Option<String> {
        let Some((update, _)) = Self::update(event) else {
            let states = [
                &event["result"]["status"]["state"],
                &event["result"]["statusUpdate"]["status"]["state"],
            ];
            return (!states.iter().any(|state| {
                **state == "working" || **state == "TASK_STATE_WORKING" || **state == 2
            }))
            .then(String::new);
        };
        (update["append"] != true || !update["artifact"]["parts"][0]["text"].is_string())
            .then(|| Self::lane(update))
    }

    fn sequel(&self, event: &Value, pointer: &str, text: String) -> Event {
        let (last, at) = Self::update(event).expect("a delta was there");
        // Only ids are repeated, since the rest has not been through the content rules in this form.
        let ids = |of: &Value| -> Value {
            let is_id =
                |name: &&String| *name == "kind" || name.ends_with("Id") || name.ends_with("_id");
            Value::Object(
                of.as_object()
                    .into_iter()
                    .flatten()
                    .filter(|(name, _)| is_id(name))
                    .map(|(name, id)| (name.clone(), id.clone()))
                    .collect(),
            )
        };
        let mut part = ids(event
            .pointer(pointer.trim_end_matches("/text"))
            .unwrap_or(&Value::Null));
        let (mut update, mut sequel) = (ids(last), event.clone());
        part["text"] = text.into();
        update["append"] = true.into();
        update["artifact"] = ids(&last["artifact"]);
        update["artifact"]["parts"] = json!([part]);
        *sequel.pointer_mut(at).expect("an update was there") = update;
        Event::message(sequel.to_string())
    }
}
