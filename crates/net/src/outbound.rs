//! The client for upstream servers. It follows no redirects and never sends a request twice.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::{ClientConfig, RootCertStore};

use crate::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Under the 5 s after which Node and uvicorn close an idle connection. A request that meets
/// their close would have an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("{0}")]
    NotSent(String),
    #[error("{0}")]
    MayHaveBeenSent(String),
}

/// The system's certificate roots, read once.
#[derive(Clone)]
pub struct Trust(pub ClientConfig);

impl Trust {
    #[expect(
        deprecated,
        reason = "rustls favours providers that need cmake; ring builds with only Rust and cc"
    )]
    pub fn system() -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self(ClientConfig::builder().with_root_certificates(roots).with_no_client_auth())
    }
}

#[derive(Clone)]
pub struct Outbound(Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl Outbound {
    pub fn new(trust: &Trust) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(trust.0.clone()).https_or_http().enable_http1();
        let mut client = Client::builder(TokioExecutor::new());
        Self(
            client
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .build(connector.wrap_connector(tcp)),
        )
    }

    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Incoming>, SendError> {
        self.0.request(request.map(Full::new)).await.map_err(|error| {
            let cause = root_cause(&error);
            if error.is_connect() { SendError::NotSent(cause) } else { SendError::MayHaveBeenSent(cause) }
        })
    }
}
