//! Tells a caller that its call is held, and keeps the server's own progress rising after that.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::Message;
use arrestor_rules::sse::{self, Event};
use http::HeaderMap;
use serde_json::value::RawValue;

use crate::pipeline::Waiting;
use crate::planes::interim::Interim;

/// Some clients give up on a response whose head takes a minute, and some proxies on a quiet one.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub struct Progress {
    pub interim: Interim,
    token: Option<Box<RawValue>>,
    takes_events: bool,
    /// How many notices the gateway has sent, numbered from 0.
    notices: AtomicU32,
    has_begun: AtomicBool,
}

fn notification(params: &str) -> String {
    json::object([
        ("jsonrpc", r#""2.0""#),
        ("method", r#""notifications/progress""#),
        ("params", params),
    ])
}

impl Progress {
    pub fn new(message: &Message, headers: &HeaderMap, interim: Interim) -> Self {
        let token = message.meta.member("progressToken").map(ToOwned::to_owned);
        Self {
            interim,
            token,
            takes_events: sse::is_accepted(headers),
            notices: 0.into(),
            has_begun: false.into(),
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.takes_events && self.token.is_some()
    }

    /// Whether the response is an event stream by now, so that its status can say nothing more.
    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Relaxed)
    }

    pub fn is_shifted(&self) -> bool {
        self.notices.load(Ordering::Relaxed) > 0
    }

    /// Runs `call`, and meanwhile shows the caller that it is still running.
    pub async fn keep_alive<T>(&self, call: impl Future<Output = T>) -> T {
        let mut call = std::pin::pin!(call);
        loop {
            match tokio::time::timeout(KEEP_ALIVE, &mut call).await {
                Ok(ended) => return ended,
                Err(_) if self.takes_events => self.offer(Event::comment("running")),
                Err(_) => {}
            }
        }
    }

    fn offer(&self, event: Event) {
        self.has_begun.store(true, Ordering::Relaxed);
        self.interim.offer(event);
    }

    pub fn held(&self, waiting: Waiting) {
        if !self.takes_events {
            return;
        }
        let text = waiting.to_string();
        let number = self.notices.fetch_add(1, Ordering::Relaxed).to_string();
        self.offer(match &self.token {
            Some(token) => Event::message(notification(&json::object([
                ("progressToken", token.get()),
                ("progress", &number),
                ("message", &json::quoted(&text)),
            ]))),
            None => Event::comment(&text),
        });
    }

    /// A server's progress, under the caller's token and counted on from the gateway's notices.
    pub fn continued(&self, params: &Object) -> Option<String> {
        let offset = f64::from(self.notices.load(Ordering::Relaxed));
        let shifted =
            |name| Some((params.member(name)?.get().parse::<f64>().ok()? + offset).to_string());
        let (progress, total) = (shifted("progress"), shifted("total"));
        Some(notification(&params.edited(&[
            ("progressToken", Some(self.token.as_ref()?.get())),
            ("progress", progress.as_deref()),
            ("total", total.as_deref()),
        ])))
    }
}
