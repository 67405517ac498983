//! Connects to a proxy in place of a request's own host.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use arrestor_rules::address::Reach;
use futures_util::future::BoxFuture;
use http::Uri;
use http::uri::Scheme;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tower_service::Service;

use super::guard::AnyError;
use super::{CONNECT_TIMEOUT, Proxy};
use crate::root_cause;

/// Where only the proxy can resolve outside names, a lookup may get no answer at all.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ProxyConnector {
    pub proxy: Proxy,
    /// The operator has chosen the proxy, so no guard applies to its own address.
    pub to_proxy: HttpsConnector<HttpConnector>,
    pub reach: Reach,
}

/// A connection to a proxy.
pub struct ProxyStream {
    stream: MaybeHttpsStream<TokioIo<TcpStream>>,
    /// Whether it is a tunnel to the target. Otherwise the proxy reads each request, and forwards it.
    is_tunnel: bool,
}

impl ProxyConnector {
    async fn connect(self, target: Uri) -> Result<ProxyStream, AnyError> {
        self.check_target(&target).await?;
        let why = match timeout(CONNECT_TIMEOUT, self.open(target)).await {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(error)) => root_cause(&*error),
            Err(_) => format!("no answer within {CONNECT_TIMEOUT:?}"),
        };
        Err(format!(
            "the proxy {} made no connection ({why}), and its own log may say more",
            self.proxy.uri
        )
        .into())
    }

    /// Judges the target as far as this machine can. A name that it cannot resolve is left to the
    /// proxy.
    async fn check_target(&self, target: &Uri) -> Result<(), AnyError> {
        let host = target.host().unwrap_or_default();
        self.reach.check_literal(host)?;
        if let Ok(Ok(addresses)) = timeout(LOOKUP_TIMEOUT, lookup_host((host, 0))).await {
            for address in addresses {
                self.reach.check(address.ip())?;
            }
        }
        Ok(())
    }

    async fn open(&self, target: Uri) -> Result<ProxyStream, AnyError> {
        let mut to_proxy = self.to_proxy.clone();
        let proxy_uri = self.proxy.uri.clone();
        let is_tunnel = target.scheme() == Some(&Scheme::HTTPS);
        let stream = if is_tunnel {
            let mut tunnel = Tunnel::new(proxy_uri, to_proxy);
            if let Some(authorization) = &self.proxy.authorization {
                tunnel = tunnel.with_auth(authorization.clone());
            }
            tunnel.call(target).await?
        } else {
            to_proxy.call(proxy_uri).await?
        };
        Ok(ProxyStream { stream, is_tunnel })
    }
}

impl Service<Uri> for ProxyConnector {
    type Response = ProxyStream;
    type Error = AnyError;
    type Future = BoxFuture<'static, Result<ProxyStream, AnyError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), AnyError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        Box::pin(self.clone().connect(target))
    }
}

impl Connection for ProxyStream {
    /// Tells the client to write each request's whole URL, if the proxy is to forward it.
    fn connected(&self) -> Connected {
        self.stream.connected().proxy(!self.is_tunnel)
    }
}

impl Read for ProxyStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl Write for ProxyStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
