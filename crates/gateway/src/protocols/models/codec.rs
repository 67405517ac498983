//! Reads a provider's reply for the relay. What differs between APIs, it asks the dialect.

use arrestor_rules::audit::Outcome;
use arrestor_rules::call::Plane;
use arrestor_rules::content::Form;
use arrestor_rules::json::Object;
use arrestor_rules::refusal::Refusal;
use arrestor_rules::sse::Event;
use arrestor_rules::text::excerpt;
use arrestor_rules::upstream::Api;
use arrestor_rules::usage::Usage;
use bytes::Bytes;
use http::StatusCode;
use serde_json::Value;
use uuid::Uuid;

use super::dialects::{Dialect, Stage, StreamFailure};
use super::errors::error_object;
use super::layouts;
use super::tools::ToolSieve;
use super::usage::UsageMeter;
use crate::dispatch::{
    Codec, Conclusion, Conduct, Outlet, Position, Reading, ReplyContext, Sieve, StreamStart,
    StreamedTexts, WhenBlocked, WhenCallerLeaves, WhenStopped,
};
use crate::protocols::Exchange;
use crate::response::{Response, empty_response, select_headers};
use crate::upstream::ReplyHead;

/// The provider's headers that reach the caller begin with one of these. Those about its own
/// connection and site stay out.
const PASSED_HEADER_PREFIXES: [&str; 5] =
    ["x-", "retry-after", "ratelimit", "anthropic-", "openai-"];
/// Those with one of these in their names stay out too, since they tell of the provider's account.
const ACCOUNT_WORDS: [&str; 9] = [
    "account",
    "api-base",
    "deployment",
    "key",
    "org",
    "project",
    "team",
    "tenant",
    "workspace",
];

pub struct ModelCodec {
    dialect: &'static dyn Dialect,
    meter: UsageMeter,
    asks_for_stream: bool,
    /// The gateway asked for a last event with usage, which the caller does not expect.
    hides_usage: bool,
    trace_id: Uuid,
    is_for_googles_javascript: bool,
    /// The provider answered with an error status, for which it charges nothing.
    is_rejected: bool,
    /// The outcome, once the stream has told it and may end at any point.
    outcome_so_far: Option<Outcome>,
    response_id: Option<String>,
    next_sequence_number: u64,
    /// Given if the answer's tool calls or its text must be followed.
    pub tool_sieve: Option<Box<ToolSieve>>,
}

impl ModelCodec {
    pub fn new(
        dialect: &'static dyn Dialect,
        meter: UsageMeter,
        asks_for_stream: bool,
        hides_usage: bool,
        exchange: &Exchange,
    ) -> Self {
        let client = exchange.head.headers.get("x-goog-api-client");
        let client = client.and_then(|it| it.to_str().ok()).unwrap_or_default();
        Self {
            dialect,
            meter,
            asks_for_stream,
            hides_usage,
            trace_id: exchange.trace.id(),
            is_for_googles_javascript: client.contains("gl-node"),
            is_rejected: false,
            outcome_so_far: None,
            response_id: None,
            next_sequence_number: 0,
            tool_sieve: None,
        }
    }

    /// Completes the response that the relay has made, with any tool calls that were kept back.
    pub async fn finish(self: Box<Self>, response: Response, outlet: &Outlet) -> Response {
        let Some(sieve) = self.tool_sieve else {
            return response;
        };
        let Some(stream) = self.dialect.stream() else {
            return response;
        };
        if sieve.is_done() || self.outcome_so_far == Some(Outcome::Error) {
            return response;
        }
        Box::pin(sieve.finish(response, outlet, &stream.keep_alive())).await
    }

    /// How the stream ends, if it has said enough to end.
    fn ending(&self) -> Option<Reading> {
        let outcome = self.outcome_so_far?;
        let position = if outcome == Outcome::Success {
            Position::End
        } else {
            Position::Failure
        };
        Some(Reading {
            position,
            ..Reading::end(Some(Conclusion::new(outcome, StatusCode::OK)))
        })
    }

    fn read_rejection(
        &mut self,
        head: &ReplyHead,
        body: Bytes,
        context: &ReplyContext,
    ) -> Result<Reading, Refusal> {
        self.is_rejected = true;
        if !context.has_begun {
            return Ok(Reading::whole(
                body,
                Some(Conclusion::new(Outcome::Error, head.status)),
            ));
        }
        // Keep-alives have begun the stream, so the status can reach the caller only in words.
        let error: Value = serde_json::from_slice(&body).unwrap_or_default();
        // No content rule reads a refusal.
        let may_quote = context.is_free_of_content_rules();
        let own_words = match error["error"]["message"].as_str() {
            Some(message) if may_quote => Some(excerpt(message)),
            _ => None,
        };
        let status = head.status;
        if status == StatusCode::TOO_MANY_REQUESTS {
            return Err(context.upstream.is_rate_limited(head, own_words.as_deref()));
        }
        let own_words = own_words
            .map(|words| format!(" ({words})"))
            .unwrap_or_default();
        let mut refusal = context
            .upstream
            .failed(format_args!("answered HTTP {status}{own_words}"));
        refusal.retry.is_safe = status.is_server_error();
        Err(refusal)
    }
}

fn is_passed(name: &str) -> bool {
    if matches!(name, "content-type" | "cache-control" | "request-id") {
        return true;
    }
    let has_prefix = PASSED_HEADER_PREFIXES.iter().any(|it| name.starts_with(it));
    let is_about_account = ACCOUNT_WORDS.iter().any(|word| name.contains(word));
    has_prefix && (!is_about_account || name.contains("ratelimit"))
}

impl Codec for ModelCodec {
    fn conduct(&self) -> Conduct {
        let stream = self.dialect.stream();
        Conduct {
            stream_start: if stream.is_some() {
                StreamStart::AtOnce
            } else {
                StreamStart::Never
            },
            // Closing a stream stops the model, and with it the bill.
            when_caller_leaves: WhenCallerLeaves::StreamEnds,
            when_stopped: WhenStopped::EndsIfInterrupted,
            when_blocked: WhenBlocked::StreamEnds,
            layout: layouts::of(self.dialect.api()),
            texts: stream.map(|stream| stream as &dyn StreamedTexts),
        }
    }

    fn response_head(&self, upstream: &ReplyHead) -> Response {
        let mut response = empty_response(upstream.status);
        *response.headers_mut() = select_headers(&upstream.headers, is_passed);
        response
    }

    fn read_whole(
        &mut self,
        head: &ReplyHead,
        body: Bytes,
        context: &ReplyContext,
    ) -> Result<Reading, Refusal> {
        if !head.status.is_success() {
            return self.read_rejection(head, body, context);
        }
        let text = str::from_utf8(&body).unwrap_or_default();
        let facts = self
            .dialect
            .read_answer(&Object::parse(text).unwrap_or_default());
        self.meter.add_output(body.len());
        if let Some(report) = facts.usage {
            self.meter.add_report(report);
        }
        let conclusion = Conclusion::new(Outcome::Success, head.status);
        Ok(Reading {
            tool_use_ids: facts.tool_use_ids,
            ..Reading::whole(body, Some(conclusion))
        })
    }

    fn read_event(&mut self, mut event: Event, context: &ReplyContext) -> Reading {
        let Some(stream) = self.dialect.stream() else {
            return Reading::passing(event);
        };
        let parsed: Value = serde_json::from_slice(event.data()).unwrap_or_default();
        let facts = stream.read_event(&event, &parsed);

        for delta in stream.deltas(&parsed) {
            // That form repeats what the event has as plain text too.
            if delta.form != Form::Reasoning {
                let piece = delta.piece(&parsed).unwrap_or_default();
                self.meter.add_output(piece.len());
            }
        }
        if let Some(report) = facts.usage {
            self.meter.add_report(report);
        }
        if facts.response_id.is_some() {
            self.response_id = facts.response_id;
        }
        if let Some(number) = facts.sequence_number {
            self.next_sequence_number = number.saturating_add(1);
        }
        match facts.stage {
            Stage::Running => {}
            Stage::Complete | Stage::Ended => {
                self.meter.note_complete_answer();
                self.outcome_so_far = self.outcome_so_far.or(Some(Outcome::Success));
            }
            Stage::Failing | Stage::Failed => self.outcome_so_far = Some(Outcome::Error),
        }

        let ending = match facts.stage {
            Stage::Running | Stage::Complete => Reading::default(),
            Stage::Failing => Reading {
                position: Position::Middle,
                ..self.ending().unwrap_or_default()
            },
            Stage::Ended | Stage::Failed => self.ending().unwrap_or_default(),
        };
        // That SDK raises only an error that is in no event, where no content rule would read it.
        if facts.stage == Stage::Failed
            && self.is_for_googles_javascript
            && self.dialect.api() == Api::Gemini
            && context.is_free_of_content_rules()
        {
            event = Event::bare(parsed.to_string());
        }
        let is_hidden = self.hides_usage && facts.is_only_usage;
        Reading {
            message: if is_hidden { None } else { Some(event) },
            parsed,
            tool_use_ids: facts.tool_use_ids,
            ..ending
        }
    }

    fn read_end(
        &mut self,
        _is_resumable: bool,
        context: &ReplyContext,
    ) -> Result<Reading, Refusal> {
        self.ending()
            .ok_or_else(|| context.upstream.ended_stream_early())
    }

    fn usage(&self) -> Option<Usage> {
        if self.is_rejected {
            None
        } else {
            self.meter.usage()
        }
    }

    fn keep_alive(&mut self, has_begun: bool) -> Option<Event> {
        let stream = self.dialect.stream()?;
        if !has_begun && !self.asks_for_stream {
            return None;
        }
        let own = self
            .tool_sieve
            .as_mut()
            .and_then(|sieve| sieve.keep_alive());
        Some(own.unwrap_or_else(|| stream.keep_alive()))
    }

    fn sieve(&mut self) -> Option<&mut dyn Sieve> {
        Some(self.tool_sieve.as_deref_mut()?)
    }

    /// No SDK notices a stream that merely closes.
    fn refusal_events(&self, refusal: &Refusal) -> Option<Vec<Event>> {
        Some(self.dialect.stream()?.failure_events(StreamFailure {
            error: error_object(refusal, self.dialect.api(), self.trace_id),
            is_for_googles_javascript: self.is_for_googles_javascript,
            is_final: !refusal.is_transient_on(Plane::Llm),
            response_id: self.response_id.as_deref(),
            sequence_number: self.next_sequence_number,
        }))
    }
}
