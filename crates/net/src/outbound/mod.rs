//! The client for upstream servers. It follows no redirects and never sends a request twice.

mod guard;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use arrestor_rules::address::Reach;
use bytes::Bytes;
use guard::{GuardedConnector, GuardedResolver};
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::GaiResolver;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an idle connection is kept. It is under the 5 s after which Node and uvicorn close one,
/// because a request that meets their close would have an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// Why a request got no response, and whether the server may have received it.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("{0}")]
    NotSent(String),
    #[error("{0}")]
    MayHaveBeenSent(String),
}

#[derive(Clone, Default, clap::Args)]
pub struct TrustOptions {
    /// Authorities (PEM) to trust for upstreams and webhooks, beside the system's roots
    #[arg(long, env = "ARRESTOR_UPSTREAM_CA", value_name = "FILE")]
    pub upstream_ca: Option<PathBuf>,
}

/// The TLS configuration for upstreams. Its certificate roots are read once.
#[derive(Clone)]
pub struct Trust(pub ClientConfig);

impl TrustOptions {
    pub fn load(&self) -> anyhow::Result<Trust> {
        let Some(path) = &self.upstream_ca else {
            return Ok(Trust::system());
        };
        let read = || {
            let mut roots = RootCertStore::empty();
            for certificate in CertificateDer::pem_slice_iter(&std::fs::read(path)?) {
                roots.add(certificate?)?;
            }
            ensure!(!roots.is_empty(), "it holds no PEM certificate");
            Ok(Trust::system_and(roots))
        };
        read().with_context(|| format!("cannot use {} (--upstream-ca)", path.display()))
    }
}

impl Trust {
    pub fn system() -> Self {
        Self::system_and(RootCertStore::empty())
    }

    #[expect(
        deprecated,
        reason = "rustls favours providers that need cmake; ring builds with only Rust and cc"
    )]
    fn system_and(mut roots: RootCertStore) -> Self {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self(
            ClientConfig::builder()
                .with_root_certificates(roots)
                .with_no_client_auth(),
        )
    }
}

type Connector = HttpsConnector<GuardedConnector<HttpConnector<GuardedResolver<GaiResolver>>>>;
type Client = hyper_util::client::legacy::Client<Connector, Full<Bytes>>;

/// The HTTP client for upstreams. Each reach has a connection pool of its own, so that a
/// workspace's URL never finds a connection that it may not open.
pub struct Outbound {
    trust: Trust,
    platform: Client,
    /// The client for workspaces' URLs. It is replaced when their reach changes.
    workspaces: Mutex<Option<(Reach, Client)>>,
}

/// Builds a client that connects only to addresses within `reach`.
fn new_client(trust: &Trust, reach: &Reach) -> Client {
    let mut tcp =
        HttpConnector::new_with_resolver(GuardedResolver(GaiResolver::new(), reach.clone()));
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));

    let tls = HttpsConnectorBuilder::new()
        .with_tls_config(trust.0.clone())
        .https_or_http()
        .enable_http1();
    hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(tls.wrap_connector(GuardedConnector(tcp, reach.clone())))
}

impl Outbound {
    pub fn new(trust: &Trust) -> Self {
        Self {
            trust: trust.clone(),
            platform: new_client(trust, &Reach::Platform),
            workspaces: Mutex::default(),
        }
    }

    pub async fn send(
        &self,
        request: Request<Bytes>,
        reach: &Reach,
    ) -> Result<Response<Incoming>, SendError> {
        let request = request.map(Full::new);
        let sent = if *reach == Reach::Platform {
            self.platform.request(request)
        } else {
            let mut pool = self.workspaces.lock();
            pool.take_if(|(allowed, _)| allowed != reach);
            let (_, client) =
                pool.get_or_insert_with(|| (reach.clone(), new_client(&self.trust, reach)));
            client.request(request)
        };

        sent.await.map_err(|error| {
            let cause = root_cause(&error);
            if error.is_connect() {
                SendError::NotSent(cause)
            } else {
                SendError::MayHaveBeenSent(cause)
            }
        })
    }
}
