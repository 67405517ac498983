//! Checks addresses at the moment of connecting, so that a name cannot resolve differently after
//! its check.

use std::error::Error;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use arrestor_rules::address::Reach;
use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::client::legacy::connect::dns::Name;
use tower_service::Service;

pub type AnyError = Box<dyn Error + Send + Sync>;

/// A DNS resolver that refuses a name if any of its addresses is forbidden.
#[derive(Clone)]
pub struct GuardedResolver<R>(pub R, pub Reach);

impl<R> Service<Name> for GuardedResolver<R>
where
    R: Service<
            Name,
            Response: Iterator<Item = SocketAddr>,
            Error: Into<AnyError>,
            Future: Send + 'static,
        >,
{
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = AnyError;
    type Future = BoxFuture<'static, Result<Self::Response, AnyError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), AnyError>> {
        self.0.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let resolved = self.0.call(name);
        let reach = self.1.clone();
        Box::pin(async move {
            let addresses: Vec<_> = resolved.await.map_err(Into::into)?.collect();
            for address in &addresses {
                reach.check(address.ip())?;
            }
            Ok(addresses.into_iter())
        })
    }
}

/// A connector that refuses a forbidden literal address, which never passes through the resolver.
#[derive(Clone)]
pub struct GuardedConnector<C>(pub C, pub Reach);

impl<C> Service<Uri> for GuardedConnector<C>
where
    C: Service<Uri, Error: Into<AnyError>, Future: Send + 'static>,
{
    type Response = C::Response;
    type Error = AnyError;
    type Future = BoxFuture<'static, Result<C::Response, AnyError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), AnyError>> {
        self.0.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let Self(connector, reach) = self;
        let host = uri.host().unwrap_or_default();
        if let Err(forbidden) = reach.check_literal(host) {
            return Box::pin(async move { Err(AnyError::from(forbidden)) });
        }
        let connecting = connector.call(uri);
        Box::pin(async move { connecting.await.map_err(Into::into) })
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::FutureExt;

    use super::*;

    /// Stands in for the network: it gives this answer, and connects to nothing.
    struct Canned<T>(T);

    impl<T: Clone, Request> Service<Request> for Canned<T> {
        type Response = T;
        type Error = Infallible;
        type Future = std::future::Ready<Result<T, Infallible>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
            Poll::Ready(Ok(()))
        }

        fn call(&mut self, _: Request) -> Self::Future {
            std::future::ready(Ok(self.0.clone()))
        }
    }

    #[test]
    fn a_forbidden_address_is_refused_both_as_a_literal_and_behind_a_name() {
        let workspace = Reach::Workspace([].into());
        for (reach, address, refusal) in [
            (&workspace, "203.0.113.7", None),
            (
                &workspace,
                "10.0.0.7",
                Some("10.0.0.7 is a private address"),
            ),
            (&Reach::Platform, "10.0.0.7", None),
            (
                &Reach::Platform,
                "169.254.0.9",
                Some("169.254.0.9 is a link-local address"),
            ),
        ] {
            let answers =
                ["203.0.113.1", address].map(|ip| SocketAddr::new(ip.parse().unwrap(), 0));
            let resolved = GuardedResolver(Canned(answers.into_iter()), reach.clone())
                .call("crm".parse().unwrap());
            let connected =
                GuardedConnector(Canned(()), reach.clone()).call(address.parse().unwrap());
            for error in [
                resolved.now_or_never().unwrap().err(),
                connected.now_or_never().unwrap().err(),
            ] {
                let message = error.map(|error| error.to_string());
                let first_clause = message
                    .as_deref()
                    .and_then(|message| message.split(',').next());
                assert_eq!(first_clause, refusal);
            }
        }
    }
}
