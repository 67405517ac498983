//! Tells a caller that its call is held, and keeps the server's own progress rising after that.

use std::sync::atomic::{AtomicU32, Ordering};

use arrestor_rules::json::{self, Object};
use arrestor_rules::mcp::Message;
use arrestor_rules::sse::{self, Event};
use http::HeaderMap;
use serde_json::value::RawValue;

use crate::admission::HoldNotice;
use crate::dispatch::Outlet;
use crate::upstream::jsonrpc::UpstreamMessage;

const METHOD: &str = "notifications/progress";

/// By default, that of a caller who takes no events.
#[derive(Default)]
pub struct Progress {
    token: Option<Box<RawValue>>,
    takes_events: bool,
    /// How many notices the gateway has sent. They are numbered from 0.
    notices: AtomicU32,
}

impl Progress {
    pub fn new(message: &Message, headers: &HeaderMap) -> Self {
        Self {
            token: message.meta.member("progressToken").map(ToOwned::to_owned),
            takes_events: sse::is_accepted(headers),
            notices: AtomicU32::new(0),
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.takes_events && self.token.is_some()
    }

    pub fn has_sent_notices(&self) -> bool {
        self.notices.load(Ordering::Relaxed) > 0
    }

    pub fn keep_alive(&self, has_begun: bool) -> Option<Event> {
        (has_begun || self.takes_events).then(|| Event::comment("running"))
    }

    pub fn send_notice(&self, outlet: &Outlet, notice: HoldNotice) {
        if !self.takes_events {
            return;
        }
        let text = notice.to_string();
        let number = self.notices.fetch_add(1, Ordering::Relaxed);
        let Some(token) = &self.token else {
            return outlet.offer(Event::comment(&text));
        };
        let params = json::object([
            ("progressToken", token.get()),
            ("progress", &number.to_string()),
            ("message", &json::quoted(&text)),
        ]);
        outlet.offer(Event::message(notification(&params)));
    }

    /// A server's progress, under the caller's token and counted on from the gateway's notices.
    ///
    /// `None` if the message is something else, or the caller has asked for no progress.
    pub fn continued(&self, message: &UpstreamMessage) -> Option<String> {
        if message.method.as_deref() != Some(METHOD) {
            return None;
        }
        let token = self.token.as_ref()?;
        let params = Object::parse(message.params?.get()).ok()?;
        let offset = f64::from(self.notices.load(Ordering::Relaxed));
        let shifted = |name| {
            let number: f64 = params.member(name)?.get().parse().ok()?;
            Some((number + offset).to_string())
        };
        Some(notification(&params.edited(&[
            ("progressToken", Some(token.get())),
            ("progress", shifted("progress").as_deref()),
            ("total", shifted("total").as_deref()),
        ])))
    }
}

fn notification(params: &str) -> String {
    json::object([
        ("jsonrpc", r#""2.0""#),
        ("method", &json::quoted(METHOD)),
        ("params", params),
    ])
}
