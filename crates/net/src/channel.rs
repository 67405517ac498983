//! The internal gRPC channels: TLS, and the fleet token in both directions.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{
    Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
};
use tonic::{Request, Status};

use crate::is_loopback;
use crate::secret::Tokens;

const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// How long a client may take over its TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Default, clap::Args)]
pub struct TlsOptions {
    /// Certificate chain (PEM) that this process presents on its internal or cluster listener
    #[arg(
        long,
        env = "ARRESTOR_TLS_CERT",
        value_name = "FILE",
        requires = "tls_key"
    )]
    pub tls_cert: Option<PathBuf>,
    /// Private key (PEM) of --tls-cert
    #[arg(
        long,
        env = "ARRESTOR_TLS_KEY",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    pub tls_key: Option<PathBuf>,
    /// Authority (PEM) that signed the internal certificates [default: the system's roots]
    #[arg(long, env = "ARRESTOR_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// Allow plain text off loopback, because a service mesh encrypts it
    #[arg(long, env = "ARRESTOR_INSECURE_PLAINTEXT", value_parser = clap::builder::BoolishValueParser::new())]
    pub insecure_plaintext: bool,
}

/// Reads a file. An error names `flag`, the option that gave the path.
fn read(path: &Path, flag: &str) -> anyhow::Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {} ({flag})", path.display()))
}

impl TlsOptions {
    /// Prepares a gRPC server for `address`. Off loopback, plain text must be allowed explicitly.
    pub fn server(&self, address: SocketAddr) -> anyhow::Result<Server> {
        let server = Server::builder().http2_keepalive_interval(Some(KEEP_ALIVE));
        let (Some(cert), Some(key)) = (&self.tls_cert, &self.tls_key) else {
            ensure!(
                address.ip().is_loopback() || self.insecure_plaintext,
                "{address} is not on loopback: give --tls-cert and --tls-key, \
                 or --insecure-plaintext if a mesh encrypts it"
            );
            return Ok(server);
        };
        let identity = Identity::from_pem(read(cert, "--tls-cert")?, read(key, "--tls-key")?);
        server
            .tls_config(
                ServerTlsConfig::new()
                    .identity(identity)
                    .timeout(HANDSHAKE_TIMEOUT),
            )
            .context("--tls-cert or --tls-key is not usable")
    }

    /// Returns the endpoint of a cluster peer. It is reached by address, and its certificate must
    /// carry the `host` that resolved to that address.
    pub fn peer_endpoint(&self, address: SocketAddr, host: &str) -> anyhow::Result<Endpoint> {
        let scheme = if self.tls_cert.is_some() {
            "https"
        } else {
            "http"
        };
        self.endpoint_of(&format!("{scheme}://{address}"), Some(host))
    }

    /// Returns the endpoint at `url`, whose scheme decides whether TLS is used.
    pub fn endpoint(&self, url: &str) -> anyhow::Result<Endpoint> {
        self.endpoint_of(url, None)
    }

    fn endpoint_of(&self, url: &str, certified_name: Option<&str>) -> anyhow::Result<Endpoint> {
        let endpoint = Endpoint::from_shared(url.to_owned())
            .with_context(|| format!("`{url}` is not a URL"))?;
        let endpoint = endpoint
            .connect_timeout(Duration::from_secs(2))
            .http2_keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE);
        match (endpoint.uri().scheme_str(), endpoint.uri().host()) {
            (Some("https"), _) => {
                let mut tls = self.client_tls()?;
                if let Some(name) = certified_name {
                    tls = tls.domain_name(name);
                }
                endpoint
                    .tls_config(tls)
                    .context("the TLS authority is not usable (--tls-ca)")
            }
            (Some("http"), Some(host)) if is_loopback(host) || self.insecure_plaintext => {
                Ok(endpoint)
            }
            (Some("http"), _) => {
                bail!(
                    "{url} is not on loopback: use https://, \
                     or --insecure-plaintext if a mesh encrypts it"
                )
            }
            _ => bail!("`{url}` must start with http:// or https://"),
        }
    }

    fn client_tls(&self) -> anyhow::Result<ClientTlsConfig> {
        let Some(path) = &self.tls_ca else {
            return Ok(ClientTlsConfig::new().with_native_roots());
        };
        let authority = Certificate::from_pem(read(path, "--tls-ca")?);
        Ok(ClientTlsConfig::new().ca_certificate(authority))
    }
}

/// A gRPC channel that sends the fleet token with every request.
pub type FleetChannel = InterceptedService<Channel, SendToken>;

/// Returns a channel that connects when it is first used, and again whenever it must.
pub fn connect(endpoint: &Endpoint, tokens: &Tokens) -> FleetChannel {
    let header = format!("Bearer {}", tokens.current())
        .parse()
        .expect("tokens are visible ASCII");
    InterceptedService::new(endpoint.connect_lazy(), SendToken(header))
}

/// Adds the fleet token to a client's requests.
#[derive(Clone)]
pub struct SendToken(MetadataValue<Ascii>);

impl Interceptor for SendToken {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request
            .metadata_mut()
            .insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// Refuses a request that carries none of the fleet's tokens.
#[derive(Clone)]
pub struct RequireToken(pub Tokens);

impl Interceptor for RequireToken {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let authorization = request.metadata().get("authorization");
        if self.0.accept(authorization.map(MetadataValue::as_bytes)) {
            Ok(request)
        } else {
            Err(Status::unauthenticated(
                "the fleet token is wrong (ARRESTOR_FLEET_TOKEN)",
            ))
        }
    }
}

/// Says in a few words what went wrong with an RPC.
pub fn describe(status: &Status) -> String {
    match std::error::Error::source(status) {
        Some(source) => crate::root_cause(source),
        None => status.message().to_owned(),
    }
}
