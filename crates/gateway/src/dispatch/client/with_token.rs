//! Sends a request to an upstream whose token Flightdeck renews.

use arrestor_rules::configuration::AccessToken;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::{Cause, Refusal};
use arrestor_rules::upstream::upstream_header;
use arrestor_wire::RefusedToken;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;

use super::{HttpClient, Requester};
use crate::link::{self, Client};
use crate::upstream::{RenewedToken, Upstream};

/// Flightdeck stores only tokens that suit a header.
pub(super) fn authorize(request: &mut Request<Bytes>, token: &str) {
    if let Ok((name, value)) = upstream_header("authorization", &format!("Bearer {token}")) {
        request.headers_mut().insert(name, value);
    }
}

impl HttpClient {
    /// A 401 says that nothing has run. So the request is sent again if a new token comes, as it
    /// does from a server that ends the old token at each renewal.
    pub(super) async fn send_with_token(
        &self,
        upstream: &Upstream,
        token: &RenewedToken,
        requester: Requester<'_>,
        request: Request<Bytes>,
    ) -> Result<Response<Incoming>, Refusal> {
        let AccessToken { value, problem } = token.first().await;
        let Some(sent) = value else {
            let why = problem.unwrap_or_else(|| "its first access token has not come yet".into());
            return Err(upstream.unreachable(why));
        };
        let response = self
            .send_unless_stopped(upstream, &sent, requester, request.clone())
            .await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }

        let report = self.report_refusal(upstream, token, &sent);
        let next = token.after(&sent, report).await;
        match (next.value, next.problem) {
            (Some(value), _) if value != sent => {
                drop(response);
                self.send_unless_stopped(upstream, &value, requester, request)
                    .await
            }
            (_, Some(problem)) => Err(upstream.unreachable(problem)),
            (_, None) => Ok(response),
        }
    }

    /// A kill may have come while the request waited for its token.
    async fn send_unless_stopped(
        &self,
        upstream: &Upstream,
        token: &str,
        requester: Requester<'_>,
        mut request: Request<Bytes>,
    ) -> Result<Response<Incoming>, Refusal> {
        let containment = &self.controls.gate.containment;
        if let Err(stop) = containment.unless_stopped(requester.principal, requester.session, drop)
        {
            return Err(Cause::UpstreamUnreachable.saying(format_args!(
                "The call was stopped while it waited for an access token: {}",
                stop.message
            )));
        }
        authorize(&mut request, token);
        self.send_once(upstream, request).await
    }

    async fn report_refusal(&self, upstream: &Upstream, token: &RenewedToken, refused: &str) {
        let report = &RefusedToken {
            workspace_id: token.workspace_id().into(),
            plane: upstream.plane.name().into(),
            upstream_id: upstream.id.to_string(),
            token_digest: Digest::of(refused).0.to_vec(),
        };
        let rpc =
            |mut client: Client| async move { client.report_refused_token(report.clone()).await };
        if let Err(error) = self.controls.link.ask(link::TIMEOUT, rpc).await {
            tracing::debug!("cannot ask for a new access token: {error:#}");
        }
    }
}
