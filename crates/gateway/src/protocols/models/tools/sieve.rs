//! Follows one answer, finds its tool calls, and under `enforce` keeps them back until they are judged.
//!
//! Text passes at once. The calls are judged when the answer has ended and its model call is on record,
//! so that a hold ties up no connection to the provider.

use std::collections::HashMap;
use std::time::Duration;

use arrestor_rules::json::Object;
use arrestor_rules::local::LocalMode;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::sse::{self, Event};
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use memchr::memmem;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{
    AnswerStream, Fate, Found, Judge, Links, MissingOutputs, Stored, ToolDialect, Verdict, wording,
};
use crate::dispatch::{Outlet, Sieve};
use crate::limits::{Buffers, Lease};
use crate::response::{Response, encode_events};

/// No model asks for more in one answer, unless it has gone wrong.
pub(super) const MAX_CALLS: usize = 1024;
/// How often a hold is announced again. Claude Code gives up on a stream after ten minutes of pings.
const REMINDER_INTERVAL: Duration = Duration::from_mins(8);

pub struct ToolSieve {
    judge: Judge,
    dialect: &'static dyn ToolDialect,
    stored: Stored,
    /// Given if the session is that of the conversation.
    links: Option<Links>,
    found: Found,
    form: Form,
    /// How many of the calls have been observed.
    observed_count: usize,
    /// The room for what is kept, within the cap on held bytes.
    room: Option<Lease>,
    has_given_up: bool,
}

enum Form {
    /// Nothing is kept back, and no stream has begun.
    Passing,
    /// This body has calls, and is kept back.
    Whole(Bytes),
    Stream(Box<dyn AnswerStream>),
}

impl ToolSieve {
    pub fn new(
        judge: Judge,
        dialect: &'static dyn ToolDialect,
        stored: Stored,
        links: Option<Links>,
    ) -> Self {
        Self {
            judge,
            dialect,
            stored,
            links,
            found: Found::default(),
            form: Form::Passing,
            observed_count: 0,
            room: None,
            has_given_up: false,
        }
    }

    fn enforces(&self) -> bool {
        self.judge.mode == LocalMode::Enforce
    }

    /// The keep-alive for an answer whose calls may be kept back, if it is not the usual one.
    pub fn keep_alive(&mut self) -> Option<Event> {
        let enforces = self.enforces();
        match &mut self.form {
            Form::Stream(stream) if enforces => stream.keep_alive(),
            _ => None,
        }
    }

    /// Completes the response, of which the relay has passed on all that was not kept back.
    pub async fn finish(
        mut self: Box<Self>,
        response: Response,
        outlet: &Outlet,
        usual_keep_alive: &Event,
    ) -> Response {
        if self.has_given_up || !response.status().is_success() {
            return response;
        }
        if let Form::Stream(stream) = &mut self.form {
            stream.complete(&mut self.found);
        }
        let mut verdicts = Vec::new();
        let (head, mut body) = response.into_parts();
        if self.enforces() && !self.found.calls.is_empty() {
            // The body holds the room of the whole reply, which a hold must not keep.
            let passed = Bytes::copy_from_slice(&body);
            drop(body);
            let is_stream = matches!(self.form, Form::Stream(_));
            if is_stream && !passed.is_empty() {
                outlet.send(passed).await;
            }
            verdicts = self.judge_calls(outlet, usual_keep_alive).await;
            body = self.release(&verdicts, sse::is_stream(&head.headers));
        } else {
            self.observe_calls(self.found.calls.len()).await;
        }
        self.leave_notes(&verdicts).await;
        Response::from_parts(head, body)
    }

    /// Waits for every verdict. Meanwhile the client is told of each hold, and kept waiting.
    async fn judge_calls(&mut self, outlet: &Outlet, usual_keep_alive: &Event) -> Vec<Verdict> {
        // A stored conversation has these calls already, even if the client leaves during a hold.
        if self.stored.conversation_id.is_some() {
            let undelivered = Verdict::Refused(wording::NOT_DELIVERED.into());
            self.note_missing_outputs(&vec![undelivered; self.found.calls.len()])
                .await;
        }

        let (sender, mut notices) = mpsc::unbounded_channel();
        let on_hold = move |number, notice| {
            sender.send((number, notice)).ok();
        };
        let calls = &self.found.calls;
        let judging = Box::pin(self.judge.enforce(calls, &on_hold));
        let mut judging = Box::pin(self.judge.principal.work_on(self.found.bytes, judging));
        let mut next_announcements = HashMap::new();
        loop {
            let (number, notice) = tokio::select! {
                biased;
                verdicts = &mut judging => return verdicts,
                Some(notice) = notices.recv() => notice,
            };
            let Form::Stream(stream) = &mut self.form else {
                continue;
            };
            let now = Instant::now();
            let next_announcement = next_announcements.entry(number).or_insert(now);
            let events = if *next_announcement <= now {
                *next_announcement = now + REMINDER_INTERVAL;
                let call = &calls[number];
                stream.notice(call, &wording::waiting(&call.name, notice))
            } else {
                vec![
                    stream
                        .keep_alive()
                        .unwrap_or_else(|| usual_keep_alive.clone()),
                ]
            };
            for event in &events {
                show_to_links(&mut self.links, self.dialect, event.data());
            }
            outlet.send(encode_events(events)).await;
        }
    }

    /// The rest of the response's body.
    fn release(&mut self, verdicts: &[Verdict], is_event_stream: bool) -> Bytes {
        let whole = match std::mem::replace(&mut self.form, Form::Passing) {
            Form::Stream(mut stream) => {
                let events = stream.release(&self.found.calls, verdicts);
                for event in &events {
                    show_to_links(&mut self.links, self.dialect, event.data());
                }
                return encode_events(events);
            }
            Form::Whole(body) => body,
            Form::Passing => Bytes::new(),
        };
        let body = match as_object(&whole) {
            Some(answer) if verdicts.iter().any(|verdict| *verdict != Verdict::Admitted) => {
                self.dialect.rewrite_whole(&answer, verdicts).into()
            }
            _ => whole.clone(),
        };
        show_to_links(&mut self.links, self.dialect, &body);
        // Keep-alives may have begun a stream before the provider answered with a whole body.
        if is_event_stream {
            return Event::message(body).encode();
        }
        body
    }

    /// Observes the calls up to this number.
    async fn observe_calls(&mut self, end: usize) {
        let calls = &self.found.calls[self.observed_count..end];
        self.observed_count = end;
        for call in calls {
            self.judge.observe(call).await;
            self.leave_link(&call.id).await;
        }
    }

    /// Leaves what the conversation's next request will need.
    async fn leave_notes(&mut self, verdicts: &[Verdict]) {
        self.note_missing_outputs(verdicts).await;
        let Some(links) = &self.links else {
            return;
        };
        let notes = &self.judge.services.notes;
        let principal = &self.judge.principal;
        let mut leaving = Vec::new();
        for (call, _) in self.found.calls.iter().zip(verdicts) {
            leaving.push(links.leave_for_call(notes, principal, &call.id));
        }
        tokio::join!(
            join_all(leaving),
            links.leave_for_answer(notes, principal, &self.found)
        );
    }

    fn leave_link<'a>(&'a self, call_id: &'a str) -> impl Future<Output = ()> + use<'a> {
        let links = self.links.as_ref();
        let judge = &self.judge;
        async move {
            if let Some(links) = links {
                links
                    .leave_for_call(&judge.services.notes, &judge.principal, call_id)
                    .await;
            }
        }
    }

    async fn note_missing_outputs(&mut self, verdicts: &[Verdict]) {
        let mut outputs = Vec::new();
        for (call, verdict) in self.found.calls.iter().zip(verdicts) {
            if let Some(sentence) = verdict.sentence() {
                outputs.extend(self.dialect.output_for(call, sentence));
            }
        }
        let missing = MissingOutputs {
            notes: &self.judge.services.notes,
            principal: &self.judge.principal,
            stored: &self.stored,
        };
        missing
            .write(self.found.response_id.as_deref(), &outputs)
            .await;
    }

    /// Fails if what is kept of the answer has grown too large.
    fn check_size(&mut self) -> Result<(), Refusal> {
        if self.found.calls.len() > MAX_CALLS {
            return Err(Cause::UpstreamError.saying(format_args!(
                "The model asked for more than {MAX_CALLS} tool calls in one answer"
            )));
        }
        let bytes = self.found.bytes + self.links.as_ref().map_or(0, Links::bytes);
        if Buffers::is_counted(bytes) {
            let approvals = &self.judge.services.controls.approvals;
            approvals.grow_room(&mut self.room, &self.judge.principal, bytes)?;
        }
        Ok(())
    }

    /// Only `enforce` ends an answer that cannot be followed. Otherwise the rest passes unread.
    fn unless_enforced(&mut self, checked: Result<(), Refusal>) -> Result<(), Refusal> {
        if checked.is_err() && !self.enforces() {
            self.has_given_up = true;
            return Ok(());
        }
        checked
    }
}

impl Sieve for ToolSieve {
    fn sift_whole(&mut self, body: Bytes) -> Result<Bytes, Refusal> {
        let Some(answer) = as_object(&body) else {
            self.unless_enforced(check_unreadable(&body))?;
            return Ok(body);
        };
        self.dialect.read_whole(&answer, &mut self.found);
        let is_kept_back = self.enforces() && !self.found.calls.is_empty();
        if is_kept_back {
            self.found.count(body.len());
        } else {
            show_to_links(&mut self.links, self.dialect, &body);
        }
        let checked = self.check_size();
        self.unless_enforced(checked)?;
        if !is_kept_back {
            return Ok(body);
        }
        self.form = Form::Whole(body);
        Ok(Bytes::new())
    }

    fn sift_event(&mut self, event: Event, parsed: &Value) -> Result<Option<Event>, Refusal> {
        if self.has_given_up {
            return Ok(Some(event));
        }
        if parsed.is_null() && self.enforces() {
            check_unreadable(event.data())?;
        }
        if !matches!(self.form, Form::Stream(_)) {
            self.form = Form::Stream(self.dialect.begin_stream());
        }
        let Form::Stream(stream) = &mut self.form else {
            unreachable!("it has just been begun");
        };
        let fate = stream.sift(&event, parsed, &mut self.found);
        let checked = self.check_size();
        self.unless_enforced(checked)?;

        let passed = match fate {
            Fate::Becomes(changed) if self.enforces() => changed,
            Fate::Withheld if self.enforces() => return Ok(None),
            _ => event,
        };
        if let Some(links) = &mut self.links {
            links.read_answer(self.dialect, parsed);
        }
        Ok(Some(passed))
    }

    fn give_up(&mut self) {
        self.has_given_up = true;
    }

    /// Some clients start a tool as soon as its call is complete, so by then it must be observed.
    fn work_before_sending(&mut self) -> Option<BoxFuture<'_, ()>> {
        if self.enforces() || self.has_given_up {
            return None;
        }
        let unobserved = self.found.calls[self.observed_count..].iter();
        let complete_count = unobserved.take_while(|call| call.is_complete).count();
        if complete_count == 0 {
            return None;
        }
        Some(Box::pin(
            self.observe_calls(self.observed_count + complete_count),
        ))
    }
}

/// What the provider has run is on record however the answer ends.
impl Drop for ToolSieve {
    fn drop(&mut self) {
        if self.judge.mode != LocalMode::Off {
            for run in &self.found.runs {
                self.judge.record_run(run);
            }
        }
    }
}

fn as_object(body: &[u8]) -> Option<Object<'_>> {
    Object::parse(str::from_utf8(body).ok()?).ok()
}

/// A client may be more lenient than the gateway. So what might hold a call must be readable.
fn check_unreadable(data: &[u8]) -> Result<(), Refusal> {
    const SIGNS_OF_A_CALL: [&str; 3] = ["_call", "tool_use", "partial_json"];
    if SIGNS_OF_A_CALL
        .iter()
        .any(|sign| memmem::find(data, sign.as_bytes()).is_some())
    {
        return Err(Cause::UpstreamError.saying(
            "The provider's answer may hold a tool call, but it is not valid JSON, so it cannot be judged",
        ));
    }
    Ok(())
}

/// Has the links read a body or an event that the client gets.
fn show_to_links(links: &mut Option<Links>, dialect: &dyn ToolDialect, json: &[u8]) {
    if let Some(links) = links {
        links.read_answer(dialect, &serde_json::from_slice(json).unwrap_or_default());
    }
}
