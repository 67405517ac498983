//! Gets and renews the access tokens of upstreams, by client credentials or by MCP's authorization
//! flow. The `oauth2` library speaks the protocol.

mod authorization;
mod discovery;
mod http;
mod renewal;
mod token_endpoint;

pub use authorization::{Callback, ConnectAttempt, begin_authorization};
pub use http::OAuthHttp;
pub use renewal::renew_tokens;
pub use token_endpoint::{Failure, Tokens};
