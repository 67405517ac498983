//! The client for upstream servers. It follows no redirects and never sends a request twice.

mod guard;
mod idle;
mod pool;
mod proxies;
mod proxy_connector;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use arrestor_rules::address::Reach;
use arrestor_rules::settings::DEFAULT_UPSTREAM_IDLE_TIMEOUT;
use bytes::Bytes;
use http::header::PROXY_AUTHORIZATION;
use http::uri::Scheme;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::ResponseFuture;
use idle::IdleLimits;
use parking_lot::Mutex;
use pool::ConnectionPool;
pub use proxies::{Proxies, Proxy};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many pools the oldest is dropped. Most often a change of settings has left it unused.
const MAX_POOLS: usize = 64;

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

/// The way out of this process: whom it trusts, and through which proxies it goes.
#[derive(Clone)]
pub struct Egress {
    pub trust: Trust,
    pub proxies: Arc<Proxies>,
}

impl Egress {
    /// Reads the certificate roots and the proxy variables, and logs the proxies.
    pub fn load(options: &TrustOptions) -> anyhow::Result<Self> {
        let trust = options.load()?;
        let proxies = Arc::new(Proxies::from_environment()?);
        proxies.log();
        Ok(Self { trust, proxies })
    }
}

/// A way out without any proxy.
impl From<&Trust> for Egress {
    fn from(trust: &Trust) -> Self {
        Self {
            trust: trust.clone(),
            proxies: Arc::default(),
        }
    }
}

/// The HTTP client for upstreams.
pub struct Outbound {
    egress: Egress,
    pools: Mutex<Vec<ConnectionPool>>,
    idle_limits: IdleLimits,
}

impl Outbound {
    pub fn new(egress: impl Into<Egress>) -> Self {
        Self {
            egress: egress.into(),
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
        mut request: Request<Bytes>,
        reach: &Reach,
        mut idle_timeout: Duration,
    ) -> Result<Response<Incoming>, SendError> {
        let host = request.uri().authority().cloned();
        if let Some(host) = &host {
            idle_timeout = self.idle_limits.limit(host, idle_timeout);
        }

        // A proxy reads only plain requests. In a tunnel, its password would reach the target.
        let proxy = self.egress.proxies.for_target(request.uri());
        let forwarding_proxy = match request.uri().scheme() {
            Some(scheme) if *scheme == Scheme::HTTP => proxy,
            _ => None,
        };
        if let Some(authorization) = forwarding_proxy.and_then(|it| it.authorization.clone()) {
            let headers = request.headers_mut();
            headers.insert(PROXY_AUTHORIZATION, authorization);
        }

        let response = match self.start(request, reach, idle_timeout, proxy).await {
            Ok(response) => response,
            Err(error) if error.is_connect() => return Err(SendError::NotSent(root_cause(&error))),
            Err(error) => return Err(SendError::MayHaveBeenSent(root_cause(&error))),
        };
        if let Some(proxy) = forwarding_proxy
            && let Some(failure) = proxy.failure_in(&response)
        {
            return Err(failure);
        }
        if let Some(host) = host {
            self.idle_limits.learn(host, response.headers());
        }
        Ok(response)
    }

    fn start(
        &self,
        request: Request<Bytes>,
        reach: &Reach,
        idle_timeout: Duration,
        proxy: Option<&Proxy>,
    ) -> ResponseFuture {
        let mut pools = self.pools.lock();
        let suits = |pool: &&ConnectionPool| pool.suits(reach, idle_timeout, proxy);
        if let Some(pool) = pools.iter().find(suits) {
            return pool.request(request);
        }

        if pools.len() >= MAX_POOLS {
            pools.remove(0);
        }
        let pool = ConnectionPool::new(&self.egress.trust, reach, idle_timeout, proxy);
        let response = pool.request(request);
        pools.push(pool);
        response
    }
}
