//! What both servers need: listeners, internal channels, the outbound client, secrets and sealing.

pub mod channel;
pub mod metrics;
pub mod outbound;
pub mod seal;
pub mod secret;
pub mod server;
pub mod single_flight;
pub mod site;
pub mod tasks;
pub mod trouble;
pub mod unread_body;

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

/// After this much silence TCP probes a connection, and again at each such interval. That keeps it
/// in the tables of NATs and load balancers, and shows when its peer has vanished.
const KEEPALIVE_TIME: Duration = Duration::from_secs(15);

/// Reads a listen address. A bare port stays on loopback.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(address) = text.parse::<SocketAddr>() {
        return Ok(address);
    }
    let port = text.strip_prefix("localhost:").unwrap_or(text);
    match port.parse::<u16>() {
        Ok(port) => Ok(SocketAddr::from(([127, 0, 0, 1], port))),
        Err(_) => Err("expected PORT or IP:PORT, such as 127.0.0.1:8080".into()),
    }
}

/// Opens a TCP listener. An error names `flag`, the option that gave the address.
///
/// `[::]` stands for every address that the machine has, whether those are IPv4, IPv6 or both.
pub fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let bind = || {
        let (socket, address) = open_socket(address)?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    bind().with_context(|| format!("cannot listen on {address} ({flag})"))
}

/// Returns a socket for this address, and the address to which to bind it.
fn open_socket(address: SocketAddr) -> io::Result<(TcpSocket, SocketAddr)> {
    if address.is_ipv4() {
        return Ok((TcpSocket::new_v4()?, address));
    }
    if !address.ip().is_unspecified() {
        return Ok((TcpSocket::new_v6()?, address));
    }
    let Ok(socket) = TcpSocket::new_v6() else {
        // The kernel has no IPv6.
        return open_socket((Ipv4Addr::UNSPECIFIED, address.port()).into());
    };
    SockRef::from(&socket).set_only_v6(false)?;
    Ok((socket, address))
}

/// Whether a URL's host is `localhost` or a loopback address.
pub fn is_loopback(host: &str) -> bool {
    if host.eq_ignore_ascii_case("localhost") {
        return true;
    }
    let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
    ip.is_ok_and(|ip| ip.is_loopback())
}

/// Returns the message of the innermost cause, where transport errors keep the useful words.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let mut innermost = error;
    while let Some(source) = innermost.source() {
        innermost = source;
    }
    innermost.to_string()
}
