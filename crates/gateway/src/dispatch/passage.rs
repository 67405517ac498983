//! Passes on a request that is no governed call, such as `resources/read` or `GetTask`.
//!
//! It takes the same relay as a call does, but has no permit and leaves no record of its own.

use std::sync::Arc;

use arrestor_rules::call::Call;
use arrestor_rules::content::Layout;
use arrestor_rules::refusal::Refusal;
use bytes::Bytes;
use http::{HeaderMap, Method, Uri};

use super::client::{MessageSource, Requester};
use super::flight::FlightState;
use super::relay::{self, Relay};
use super::{Codec, Dispatcher, Outlet};
use crate::admission::{Inspector, Side};
use crate::auth::Principal;
use crate::heavy;
use crate::response::Response;
use crate::upstream::Upstream;

pub struct Passage<'a> {
    pub principal: &'a Arc<Principal>,
    /// Describes the request, for the records of what the content rules or a kill do to it.
    pub call: Call,
    pub upstream: &'a Upstream,
    /// `None` for the registered URL.
    pub uri: Option<Uri>,
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// What in the request the content rules may change.
    pub layout: &'static Layout,
    /// Whether the content rules read the request and its reply.
    pub is_inspected: bool,
    /// Whether the reply is a stream that may rightly be silent for days.
    pub is_listening: bool,
}

impl Dispatcher {
    /// The request lasts only as long as its caller waits for it.
    pub async fn pass_on(
        &self,
        passage: Passage<'_>,
        mut codec: impl Codec,
        outlet: &Outlet,
    ) -> Result<Response, Refusal> {
        let principal = passage.principal;
        let call = &passage.call;
        let mut body = passage.body;
        if passage.is_inspected {
            heavy::step_aside_for(body.len()).await;
            body = self.inspect_request(principal, call, body, passage.layout)?;
        }

        let mut request = passage.upstream.request(
            passage.method,
            passage.headers,
            principal.sender(call.session.as_ref()),
            body,
        );
        if let Some(uri) = passage.uri {
            *request.uri_mut() = uri;
        }
        let requester = Requester {
            principal,
            session: call.session.as_ref(),
        };
        let mut source = MessageSource::new(&self.http, passage.upstream, requester, request);
        source.may_stay_silent = passage.is_listening;

        let relay = Relay::for_passage(
            self,
            principal,
            call,
            passage.is_inspected,
            &mut codec,
            outlet,
        );
        let relayed = relay.run(source, &mut FlightState::default()).await;
        relay::word_refusal(relayed, &mut codec, outlet, |refusal| {
            self.metrics.count_refusal(refusal, call.plane)
        })
    }

    fn inspect_request(
        &self,
        principal: &Arc<Principal>,
        call: &Call,
        body: Bytes,
        layout: &Layout,
    ) -> Result<Bytes, Refusal> {
        let recorder = &self.controls.recorder;
        let Some(mut inspector) = Inspector::new(recorder, principal, call, Side::Request) else {
            return Ok(body);
        };
        let inspected = inspector.message(body, layout);
        inspected.map_err(|refusal| recorder.refused(principal, call, refusal))
    }
}
