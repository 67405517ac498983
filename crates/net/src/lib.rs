//! What both servers need: listeners, internal channels, the outbound client, secrets and sealing.

pub mod channel;
pub mod metrics;
pub mod outbound;
pub mod seal;
pub mod secret;
pub mod single_flight;
pub mod site;
pub mod tasks;
pub mod trouble;
pub mod unread_body;

use std::error::Error;
use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use tokio::net::{TcpListener, TcpSocket};

/// Reads a listen address. A bare port stays on loopback.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let on_loopback = |port: &str| {
        port.parse()
            .ok()
            .map(|port| SocketAddr::from(([127, 0, 0, 1], port)))
    };
    let address = text
        .parse()
        .ok()
        .or_else(|| on_loopback(text.strip_prefix("localhost:").unwrap_or(text)));
    address.ok_or_else(|| "expected PORT or IP:PORT, such as 127.0.0.1:8080".into())
}

pub fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    bind().with_context(|| format!("cannot listen on {address} ({flag})"))
}

pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host
            .trim_matches(['[', ']'])
            .parse()
            .is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// The innermost cause. Transport errors keep the useful words there.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source())
        .last()
        .unwrap_or(error)
        .to_string()
}
