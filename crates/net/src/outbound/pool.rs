//! One pool of outbound connections, made directly or through a proxy.

use std::time::Duration;

use arrestor_rules::address::Reach;
use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::GaiResolver;
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioTimer};

use super::guard::{GuardedConnector, GuardedResolver};
use super::proxy_connector::ProxyConnector;
use super::{CONNECT_TIMEOUT, Proxy, Trust};
use crate::KEEPALIVE_TIME;

/// The most that one connection reads ahead. It limits a response's head too.
const MAX_BUFFER_BYTES: usize = 128 << 10;

type DirectConnector = GuardedConnector<HttpConnector<GuardedResolver<GaiResolver>>>;

/// Each reach has pools of its own, so that a workspace's URL never finds a connection that it may
/// not open. Each idle time has one too, since that belongs to a whole pool.
pub struct ConnectionPool {
    reach: Reach,
    idle_timeout: Duration,
    proxy: Option<Proxy>,
    route: Route,
}

enum Route {
    Direct(Client<HttpsConnector<DirectConnector>, Full<Bytes>>),
    Through(Client<HttpsConnector<ProxyConnector>, Full<Bytes>>),
}

impl ConnectionPool {
    /// Builds a pool that connects only to addresses within `reach`.
    pub fn new(
        trust: &Trust,
        reach: &Reach,
        idle_timeout: Duration,
        proxy: Option<&Proxy>,
    ) -> Self {
        let max_idle_connections = if idle_timeout.is_zero() {
            0
        } else {
            usize::MAX
        };
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .http1_max_buf_size(MAX_BUFFER_BYTES)
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(idle_timeout)
            .pool_max_idle_per_host(max_idle_connections);

        let route = match proxy {
            None => {
                let tcp = tcp_connector(GuardedResolver(GaiResolver::new(), reach.clone()));
                let connector = GuardedConnector(tcp, reach.clone());
                Route::Direct(builder.build(with_tls(trust, connector)))
            }
            Some(proxy) => {
                let connector = ProxyConnector {
                    proxy: proxy.clone(),
                    to_proxy: with_tls(trust, tcp_connector(GaiResolver::new())),
                    reach: reach.clone(),
                };
                Route::Through(builder.build(with_tls(trust, connector)))
            }
        };
        Self {
            reach: reach.clone(),
            idle_timeout,
            proxy: proxy.cloned(),
            route,
        }
    }

    pub fn suits(&self, reach: &Reach, idle_timeout: Duration, proxy: Option<&Proxy>) -> bool {
        self.idle_timeout == idle_timeout && self.reach == *reach && self.proxy.as_ref() == proxy
    }

    pub fn request(&self, request: Request<Bytes>) -> ResponseFuture {
        let request = request.map(Full::new);
        match &self.route {
            Route::Direct(client) => client.request(request),
            Route::Through(client) => client.request(request),
        }
    }
}

fn tcp_connector<R>(resolver: R) -> HttpConnector<R> {
    let mut tcp = HttpConnector::new_with_resolver(resolver);
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE_TIME));
    tcp.set_keepalive_interval(Some(KEEPALIVE_TIME));
    tcp
}

/// Adds TLS for the URLs that start with `https://`.
fn with_tls<C>(trust: &Trust, connector: C) -> HttpsConnector<C> {
    HttpsConnectorBuilder::new()
        .with_tls_config(trust.0.clone())
        .https_or_http()
        .enable_http1()
        .wrap_connector(connector)
}
