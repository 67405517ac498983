//! One request and its response, as every protocol sees them.

use std::sync::Arc;

use arrestor_rules::Time;
use arrestor_rules::call::{Call, Plane};
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, Method};
use parking_lot::Mutex;
use tokio_util::task::task_tracker::TaskTrackerToken;
use uuid::{NoContext, Timestamp, Uuid};

use super::Services;
use super::session::Session;
use crate::admission::{Controls, Proposal};
use crate::auth::{Credential, Principal};
use crate::dispatch::{Dispatcher, Draft, Outlet, Permit};
use crate::limits::Lease;
use crate::response::{JSON, select_headers};
use crate::trace::Trace;

pub struct Exchange {
    pub(super) services: Arc<Services>,
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) plane: Plane,
    pub head: Parts,
    pub(super) outlet: Outlet,
    pub(super) received_at: Time,
    pub trace: Trace,
    /// Set if the request came on a connection for which the gateway has no room.
    pub is_over_connection_limit: bool,
    /// The credential in the URL, on a route whose own API takes one there.
    pub(super) key_in_query: Option<String>,
    /// The request's place among its principal's open ones.
    open_request: Option<Arc<Lease>>,
    /// Makes a shutdown wait for the response.
    busy: Mutex<Option<TaskTrackerToken>>,
}

impl Exchange {
    /// `plane` is `None` for a path outside all planes, which is refused as MCP's REST routes are.
    pub fn new(
        services: &Arc<Services>,
        dispatcher: &Arc<Dispatcher>,
        plane: Option<Plane>,
        head: Parts,
        outlet: Outlet,
    ) -> Self {
        let trace = services.tracer.begin(&head.headers, plane.is_some());
        Self {
            services: services.clone(),
            dispatcher: dispatcher.clone(),
            plane: plane.unwrap_or(Plane::Mcp),
            head,
            outlet,
            received_at: services.controls.gate.now(),
            trace,
            is_over_connection_limit: false,
            key_in_query: None,
            open_request: None,
            busy: Mutex::new(Some(services.busy.token())),
        }
    }

    pub(super) fn controls(&self) -> &Controls {
        &self.services.controls
    }

    /// The part of the path after the plane's own, which names a server or an agent.
    pub(super) fn named_upstream(&self) -> &str {
        self.head.uri.path().split('/').nth(2).unwrap_or_default()
    }

    pub(super) fn require(&self, method: Method) -> Result<(), Refusal> {
        if self.head.method != method {
            return Err(Cause::MethodNotAllowed.saying(format_args!("This route takes {method}")));
        }
        Ok(())
    }

    pub(super) async fn authenticate(&mut self) -> Result<Arc<Principal>, Refusal> {
        if self.is_over_connection_limit {
            return Err(Refusal::busy(
                "This gateway has no room for another connection (--max-connections)",
            ));
        }
        let headers = &self.head.headers;
        self.services
            .site
            .check(headers)
            .map_err(|why| Cause::ForeignSite.saying(why))?;
        let in_query = self.key_in_query.as_deref().map(Credential::new);
        let credentials = Credential::in_headers(headers).chain(in_query);
        let principal = self
            .controls()
            .gate
            .authenticate(credentials, self.received_at)
            .await?;

        let open_request = self.services.open_requests.try_lease(principal.id, 1);
        self.open_request = open_request.map(Arc::new);
        if self.open_request.is_none() {
            return Err(Refusal::busy(
                "This key is using its share of this gateway's connections (--max-connections)",
            ));
        }
        Ok(principal)
    }

    /// Refuses a revoked key, a disabled workspace and a paused caller, whatever the session.
    pub(super) fn screen_caller(&self, principal: &Principal) -> Result<(), Refusal> {
        self.controls()
            .gate
            .screen(principal, None, self.received_at)?;
        Ok(())
    }

    /// Describes this request as a call to `target`.
    pub(super) fn call(
        &self,
        session: Option<&Session>,
        target: Arc<str>,
        operation: String,
        arguments_digest: Digest,
    ) -> Call {
        Call {
            id: new_call_id(self.received_at),
            trace_id: self.trace.id(),
            received_at: self.received_at,
            session: session.map(|session| session.id.clone()),
            session_source: session.map(|session| session.source),
            ..Call::new(self.plane, target, operation, arguments_digest)
        }
    }

    /// The caller's headers that an upstream may see: those that any can use, and the protocol's own.
    pub(super) fn passed_headers(&self, is_protocols_own: impl Fn(&str) -> bool) -> HeaderMap {
        let is_passed = |name: &str| {
            matches!(name, "accept" | "user-agent" | "baggage") || is_protocols_own(name)
        };
        let mut headers = select_headers(&self.head.headers, is_passed);
        self.trace.pass_on(&mut headers);
        // The caller's own content type could name a charset in which the body reads differently.
        if self.head.method == Method::POST {
            headers.insert(CONTENT_TYPE, JSON);
        }
        headers
    }

    /// Has the call judged, and turns its draft into a permit. A refusal is on record.
    pub(super) async fn admit(
        &self,
        principal: Arc<Principal>,
        proposal: Proposal<'_>,
        draft: Draft,
    ) -> Result<Box<Permit>, Refusal> {
        self.trace.describe(&principal, &proposal.call);
        let clearance = self.controls().admit(principal, proposal).await?;
        let open_request = self.open_request.clone();
        let issued = Permit::issue(
            &self.dispatcher,
            clearance,
            draft,
            self.trace.clone(),
            open_request,
        );
        if issued.is_err() {
            Box::pin(self.controls().finish_writing()).await;
        }
        issued
    }

    /// Lets a shutdown go ahead without this response, which is a stream that never ends.
    pub(super) fn exempt_from_drain(&self) {
        self.busy.lock().take();
    }
}

/// A call's id tells when it began.
pub(super) fn new_call_id(at: Time) -> Uuid {
    let seconds = at.timestamp() as u64;
    Uuid::new_v7(Timestamp::from_unix(
        NoContext,
        seconds,
        at.timestamp_subsec_nanos(),
    ))
}
