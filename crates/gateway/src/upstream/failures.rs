//! The refusals that say how an upstream failed.

use std::fmt::Display;
use std::time::SystemTime;

use arrestor_rules::call::Plane;
use arrestor_rules::refusal::{Cause, Refusal, Retry};
use arrestor_rules::text::excerpt;
use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};

use super::jsonrpc::RpcError;
use super::{ReplyHead, Upstream};

/// The end of the message about a request whose outcome is unknown.
const MAY_HAVE_ACTED: &str = ". It may have acted on the request, which was not sent again";

impl Upstream {
    /// The request was not sent.
    pub fn unreachable(&self, why: impl Display) -> Refusal {
        Cause::UpstreamUnreachable.saying(format_args!("{self} is unreachable: {why}"))
    }

    /// The upstream answered, in a way that the caller cannot use.
    pub fn failed(&self, how: impl Display) -> Refusal {
        Cause::UpstreamError.saying(format_args!("{self} {how}"))
    }

    /// The request may have been sent, and no answer came.
    pub fn gave_no_answer(&self, why: impl Display) -> Refusal {
        let warning = match self.plane {
            Plane::Mcp | Plane::A2a | Plane::Local => MAY_HAVE_ACTED,
            // A model call changes nothing, and its SDK sends it again.
            Plane::Llm => "",
        };
        Cause::OutcomeUnknown.saying(format_args!("{self} gave no answer ({why}){warning}"))
    }

    /// For a call whose further round failed. It must not pass for one that is safe to repeat.
    pub fn broke_off_after_a_round(&self, cause: &Refusal) -> Refusal {
        let why = cause.message.trim_end_matches(MAY_HAVE_ACTED);
        self.gave_no_answer(format_args!(
            "a round of the call ran, and the next could not be sent: {why}"
        ))
    }

    pub fn stayed_silent(&self) -> Refusal {
        let timeout = self.timeout;
        self.gave_no_answer(format_args!(
            "silent for {timeout:?}, the workspace's `upstream.timeout-seconds`"
        ))
    }

    pub fn ended_stream_early(&self) -> Refusal {
        self.gave_no_answer("its stream ended early")
    }

    /// For a JSON-RPC error that cannot reach the caller as it is.
    pub fn answered_error(&self, error: &RpcError) -> Refusal {
        let message = excerpt(&error.message);
        let mut refusal = self.failed(format_args!("answered error {}: {message}", error.code));
        let is_callers_fault = error.code == i64::from(Cause::InvalidParams.rpc_code());
        if is_callers_fault {
            refusal.cause = Cause::InvalidRequest;
        }
        refusal
    }

    /// For a reply whose body is no JSON-RPC response, so that only its head says what happened.
    pub fn sent_no_response(&self, head: &ReplyHead) -> Refusal {
        let status = head.status;
        if status == StatusCode::TOO_MANY_REQUESTS {
            return self.is_rate_limited(head, None);
        }
        if status.is_client_error() {
            return self.failed(format_args!("answered HTTP {status}"));
        }
        // A proxy may say this of a call that has run, so its wait does not make a retry safe.
        let retry = Retry {
            is_safe: false,
            after_seconds: retry_after_seconds(&head.headers),
        };
        let refusal =
            self.gave_no_answer(format_args!("HTTP {status} without a JSON-RPC response"));
        Refusal { retry, ..refusal }
    }

    /// For a 429, with which the upstream has turned the request away for now.
    pub fn is_rate_limited(&self, head: &ReplyHead, own_words: Option<&str>) -> Refusal {
        let after_seconds = retry_after_seconds(&head.headers);
        let words = own_words
            .map(|words| format!(" ({words})"))
            .unwrap_or_default();
        let when = match after_seconds {
            Some(seconds) => format!("in {seconds} s"),
            None => "later".to_owned(),
        };
        let refusal = self.failed(format_args!(
            "answered HTTP {}{words}. Call again {when}",
            head.status
        ));
        Refusal {
            retry: Retry {
                is_safe: true,
                after_seconds,
            },
            ..refusal
        }
    }
}

/// Whatever became of a request that only prepares a tool call, the call itself was not sent.
pub fn no_tool_was_called(refusal: Refusal) -> Refusal {
    if refusal.cause == Cause::UpstreamUnreachable {
        return refusal;
    }
    let why = refusal.message.trim_end_matches(MAY_HAVE_ACTED);
    let not_sent = Cause::UpstreamUnreachable.saying(format_args!("No tool was called: {why}"));
    Refusal {
        retry: refusal.retry,
        ..not_sent
    }
}

/// Reads `Retry-After`, which is a number of seconds or a date on the upstream's own clock.
fn retry_after_seconds(headers: &HeaderMap) -> Option<u32> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse::<f64>() {
        return (seconds >= 0.0).then(|| seconds.ceil() as u32);
    }
    let end = httpdate::parse_http_date(text).ok()?;
    let date = headers.get(DATE).and_then(|date| date.to_str().ok());
    let sent_at = date.and_then(|date| httpdate::parse_http_date(date).ok());
    let wait = end.duration_since(sent_at.unwrap_or_else(SystemTime::now));
    Some(wait.unwrap_or_default().as_secs_f64().ceil() as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_in_each_form_that_servers_write() {
        for (text, seconds) in [
            ("37", Some(37)),
            ("0.5", Some(1)),
            ("Wed, 21 Oct 2015 07:28:37 GMT", Some(37)),
            ("Wed, 21 Oct 2015 07:00:00 GMT", Some(0)),
            ("-1", None),
            ("soon", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(DATE, "Wed, 21 Oct 2015 07:28:00 GMT".parse().unwrap());
            headers.insert(RETRY_AFTER, text.parse().unwrap());
            assert_eq!(retry_after_seconds(&headers), seconds, "{text}");
        }
    }
}
