//! Carries the requests of the OAuth and OpenID Connect libraries, under the address guard.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use arrestor_rules::address::Reach;
use axum::body::{Body, to_bytes};
use axum::http::HeaderValue;
use axum::http::header::USER_AGENT;
use futures_util::future::BoxFuture;
use oauth2::{AsyncHttpClient, HttpRequest, HttpResponse};

use crate::Shared;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const OWN_USER_AGENT: &str = concat!("arrestor/", env!("CARGO_PKG_VERSION"));

pub struct OAuthHttp {
    pub shared: Arc<Shared>,
    pub reach: Reach,
}

impl OAuthHttp {
    /// Returns a response as soon as its head has come.
    pub async fn begin(&self, mut request: HttpRequest) -> io::Result<axum::http::Response<Body>> {
        let headers = request.headers_mut();
        headers.insert(USER_AGENT, HeaderValue::from_static(OWN_USER_AGENT));
        let outbound = &self.shared.outbound;
        let sending = outbound.send(request.map(Into::into), &self.reach);
        let response = tokio::time::timeout(TIMEOUT, sending).await?;
        Ok(response.map_err(io::Error::other)?.map(Body::new))
    }

    pub async fn send(&self, request: HttpRequest) -> io::Result<HttpResponse> {
        let exchange = async {
            let (head, body) = self.begin(request).await?.into_parts();
            let body = to_bytes(body, MAX_RESPONSE_BYTES).await;
            Ok(HttpResponse::from_parts(
                head,
                body.map_err(io::Error::other)?.into(),
            ))
        };
        tokio::time::timeout(TIMEOUT, exchange).await?
    }
}

impl<'a> AsyncHttpClient<'a> for OAuthHttp {
    type Error = io::Error;
    type Future = BoxFuture<'a, io::Result<HttpResponse>>;

    fn call(&'a self, request: HttpRequest) -> Self::Future {
        Box::pin(self.send(request))
    }
}
