//! Sends a request to an upstream whose token Flightdeck renews.

use arrestor_rules::configuration::AccessToken;
use arrestor_rules::digest::Digest;
use arrestor_rules::refusal::Refusal;
use arrestor_rules::upstream::upstream_header;
use arrestor_wire::RefusedToken;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;

use super::HttpClient;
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
        mut request: Request<Bytes>,
    ) -> Result<Response<Incoming>, Refusal> {
        let AccessToken { value, problem } = token.first().await;
        let Some(sent) = value else {
            let why = problem.unwrap_or_else(|| "its first access token has not come yet".into());
            return Err(upstream.unreachable(why));
        };
        authorize(&mut request, &sent);
        let response = self.send_once(upstream, request.clone()).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }

        let report = self.report_refusal(upstream, token, &sent);
        let next = token.after(&sent, report).await;
        match (next.value, next.problem) {
            (Some(value), _) if value != sent => {
                drop(response);
                authorize(&mut request, &value);
                self.send_once(upstream, request).await
            }
            (_, Some(problem)) => Err(upstream.unreachable(problem)),
            (_, None) => Ok(response),
        }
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
        if let Err(error) = self.link.ask(link::TIMEOUT, rpc).await {
            tracing::debug!("cannot ask for a new access token: {error:#}");
        }
    }
}
