//! The client for upstream servers. It follows no redirects and never sends a request twice.

mod guard;
mod idle;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use arrestor_rules::address::Reach;
use arrestor_rules::settings::DEFAULT_UPSTREAM_IDLE_TIMEOUT;
use bytes::Bytes;
use guard::{GuardedConnector, GuardedResolver};
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::ResponseFuture;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::GaiResolver;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use idle::IdleLimits;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::{KEEPALIVE_TIME, root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many pools the oldest is dropped. Most often a change of settings has left it unused.
const MAX_POOLS: usize = 64;
/// The most that one connection reads ahead. It limits a response's head too.
const MAX_BUFFER_BYTES: usize = 128 << 10;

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

/// The HTTP client for upstreams.
pub struct Outbound {
    trust: Trust,
    pools: Mutex<Vec<ConnectionPool>>,
    idle_limits: IdleLimits,
}

/// Each reach has pools of its own, so that a workspace's URL never finds a connection that it may
/// not open. Each idle time has one too, since that belongs to a whole pool.
struct ConnectionPool {
    reach: Reach,
    idle_timeout: Duration,
    client: Client,
}

/// Builds a client that connects only to addresses within `reach`.
fn new_client(trust: &Trust, reach: &Reach, idle_timeout: Duration) -> Client {
    let mut tcp =
        HttpConnector::new_with_resolver(GuardedResolver(GaiResolver::new(), reach.clone()));
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE_TIME));
    tcp.set_keepalive_interval(Some(KEEPALIVE_TIME));

    let tls = HttpsConnectorBuilder::new()
        .with_tls_config(trust.0.clone())
        .https_or_http()
        .enable_http1();
    let max_idle_connections = if idle_timeout.is_zero() {
        0
    } else {
        usize::MAX
    };
    hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .http1_max_buf_size(MAX_BUFFER_BYTES)
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(idle_timeout)
        .pool_max_idle_per_host(max_idle_connections)
        .build(tls.wrap_connector(GuardedConnector(tcp, reach.clone())))
}

impl Outbound {
    pub fn new(trust: &Trust) -> Self {
        Self {
            trust: trust.clone(),
            pools: Mutex::default(),
            idle_limits: IdleLimits::default(),
        }
    }

    pub async fn send(
        &self,
        request: Request<Bytes>,
        reach: &Reach,
    ) -> Result<Response<Incoming>, SendError> {
        self.send_with_idle_timeout(request, reach, DEFAULT_UPSTREAM_IDLE_TIMEOUT)
            .await
    }

    /// As `send`, on a connection that has been idle for less than `idle_timeout`.
    pub async fn send_with_idle_timeout(
        &self,
        request: Request<Bytes>,
        reach: &Reach,
        mut idle_timeout: Duration,
    ) -> Result<Response<Incoming>, SendError> {
        let host = request.uri().authority().cloned();
        if let Some(host) = &host {
            idle_timeout = self.idle_limits.limit(host, idle_timeout);
        }
        match self.start(request, reach, idle_timeout).await {
            Ok(response) => {
                if let Some(host) = host {
                    self.idle_limits.learn(host, response.headers());
                }
                Ok(response)
            }
            Err(error) if error.is_connect() => Err(SendError::NotSent(root_cause(&error))),
            Err(error) => Err(SendError::MayHaveBeenSent(root_cause(&error))),
        }
    }

    fn start(
        &self,
        request: Request<Bytes>,
        reach: &Reach,
        idle_timeout: Duration,
    ) -> ResponseFuture {
        let request = request.map(Full::new);
        let mut pools = self.pools.lock();
        let suits =
            |pool: &&ConnectionPool| pool.idle_timeout == idle_timeout && pool.reach == *reach;
        if let Some(pool) = pools.iter().find(suits) {
            return pool.client.request(request);
        }

        if pools.len() >= MAX_POOLS {
            pools.remove(0);
        }
        let client = new_client(&self.trust, reach, idle_timeout);
        let response = client.request(request);
        pools.push(ConnectionPool {
            reach: reach.clone(),
            idle_timeout,
            client,
        });
        response
    }
}
