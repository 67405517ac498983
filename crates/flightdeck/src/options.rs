//! Flightdeck's command-line flags and environment variables.

use std::net::SocketAddr;
use std::path::PathBuf;

use arrestor_net::channel::TlsOptions;
use arrestor_net::metrics::MetricsOptions;
use arrestor_net::outbound::TrustOptions;
use arrestor_net::seal::KeyRing;
use arrestor_net::secret::{self, Tokens};
use arrestor_net::site::PublicUrl;
use arrestor_rules::signing::SigningKeys;

#[derive(Clone, clap::Args)]
pub struct Options {
    /// Address of the console and the admin API
    #[arg(long, env = "ARRESTOR_LISTEN", default_value = "127.0.0.1:8090", value_parser = arrestor_net::listen_address)]
    pub listen: SocketAddr,
    /// The URL under which people reach that address, for sign-in and links [default: http://LISTEN]
    #[arg(long, env = "ARRESTOR_PUBLIC_URL", value_name = "URL")]
    pub public_url: Option<PublicUrl>,
    /// The URL under which agents reach the gateways, for the console's snippets
    #[arg(long, env = "ARRESTOR_GATEWAY_URL", value_name = "URL")]
    pub gateway_url: Option<PublicUrl>,
    /// Address on which gateways call
    #[arg(long, env = "ARRESTOR_INTERNAL_LISTEN", default_value = "127.0.0.1:8443", value_parser = arrestor_net::listen_address)]
    pub internal_listen: SocketAddr,
    /// Postgres, as postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(
        long,
        env = "ARRESTOR_DATABASE_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub database_url: String,
    /// The most connections that this replica opens to Postgres
    #[arg(long, env = "ARRESTOR_DATABASE_CONNECTIONS", value_name = "N", default_value_t = 10, value_parser = arrestor_rules::settings::number_flag(1..=1000))]
    pub database_connections: u32,
    /// Store the audit as the first release does, and convert it back, so that a rollback stays possible
    #[arg(long, env = "ARRESTOR_KEEP_FIRST_FORMAT")]
    pub keep_first_format: bool,
    /// No other process can reach the database, as with the embedded one.
    #[arg(skip)]
    pub is_only_replica: bool,
    /// Install-wide settings (YAML). Changes to the file take effect without a restart
    #[arg(long, env = "ARRESTOR_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Signs revocation lists, configurations and audit checkpoints
    #[arg(long, env = "ARRESTOR_SIGNING_KEY", hide_env_values = true, value_name = "KEY", value_parser = secret::flag::<SigningKeys>())]
    pub signing_key: SigningKeys,
    /// Encrypts upstream credentials and authenticates audit records
    #[arg(long, env = "ARRESTOR_MASTER_KEY", hide_env_values = true, value_name = "KEY", value_parser = secret::flag::<KeyRing>())]
    pub master_key: KeyRing,
    /// The secret that Flightdeck and gateways share
    #[arg(long, env = "ARRESTOR_FLEET_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = secret::flag::<Tokens>())]
    pub fleet_token: Tokens,
    /// The owner's bearer token for the admin API
    #[arg(long, env = "ARRESTOR_OWNER_TOKEN", hide_env_values = true, value_name = "TOKEN", value_parser = secret::flag::<Tokens>())]
    pub owner_token: Tokens,
    #[command(flatten)]
    pub oidc: OidcOptions,
    #[command(flatten)]
    pub tls: TlsOptions,
    #[command(flatten)]
    pub trust: TrustOptions,
    #[command(flatten)]
    pub metrics: MetricsOptions,
}

#[derive(Clone, Default, clap::Args)]
pub struct OidcOptions {
    /// The OpenID Connect provider. Register PUBLIC_URL/sign-in/callback with it
    #[arg(
        long,
        env = "ARRESTOR_OIDC_ISSUER",
        value_name = "URL",
        requires = "oidc_client_id"
    )]
    pub oidc_issuer: Option<String>,
    /// Flightdeck's client id at that provider
    #[arg(
        long,
        env = "ARRESTOR_OIDC_CLIENT_ID",
        value_name = "ID",
        requires = "oidc_issuer"
    )]
    pub oidc_client_id: Option<String>,
    /// Its secret, unless it is a public client
    #[arg(
        long,
        env = "ARRESTOR_OIDC_CLIENT_SECRET",
        hide_env_values = true,
        value_name = "SECRET"
    )]
    pub oidc_client_secret: Option<String>,
    /// The claim that lists a person's groups, or several with commas
    #[arg(
        long,
        env = "ARRESTOR_OIDC_GROUPS_CLAIM",
        value_name = "CLAIM",
        value_delimiter = ',',
        default_value = "groups"
    )]
    pub oidc_groups_claim: Vec<String>,
}
