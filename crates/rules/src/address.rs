//! Which addresses an outbound request may connect to.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use ipnet::IpNet;

/// How far a URL may lead. It depends on who set the URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    /// A platform role set it: any address that is not link-local.
    Platform,
    /// A workspace role set it: public addresses, and the private ranges that the operator allows.
    Workspace(Arc<[IpNet]>),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Forbidden {
    #[error("{0} is a link-local address, which no URL may lead to")]
    LinkLocal(IpAddr),
    #[error("{0} is a private address, and is not in `outbound.allow-cidrs`")]
    Private(IpAddr),
}

impl Reach {
    pub fn check(&self, address: IpAddr) -> Result<(), Forbidden> {
        let address = unwrap_ipv4(address);
        let is_link_local = match address {
            IpAddr::V4(v4) => v4.is_link_local(),
            IpAddr::V6(v6) => v6.is_unicast_link_local(),
        };
        if is_link_local {
            return Err(Forbidden::LinkLocal(address));
        }
        if let Self::Workspace(allowed) = self
            && !is_public(address)
            && !allowed.iter().any(|net| net.contains(&address))
        {
            return Err(Forbidden::Private(address));
        }
        Ok(())
    }

    /// Checks a URL's host if that is an address. A name is checked when it has been resolved.
    pub fn check_literal(&self, host: &str) -> Result<(), Forbidden> {
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => self.check(address),
            Err(_) => Ok(()),
        }
    }
}

/// The address that a connection really reaches. An IPv4-mapped or NAT64 address leads to the IPv4
/// address inside it.
fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        plain => plain,
    }
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let is_reserved = matches!(
                v4.octets(),
                [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
            );
            !(v4.is_private() || v4.is_loopback() || is_reserved)
        }
        // Only the global unicast range, 2000::/3, is public.
        IpAddr::V6(v6) => v6.segments()[0] >> 13 == 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobody_reaches_link_local_and_a_workspace_only_what_is_public_or_allowed() {
        let workspace = Reach::Workspace(["10.1.0.0/16".parse().unwrap()].into());
        // Each case says whether the platform and the workspace may reach its hosts.
        let cases = [
            (
                (true, true),
                [
                    "203.0.113.7",
                    "[2001:db8::1]",
                    "10.1.2.3",
                    "[::ffff:10.1.2.3]",
                ]
                .as_slice(),
            ),
            (
                (true, false),
                &[
                    "127.0.0.1",
                    "0.0.0.0",
                    "10.2.0.1",
                    "100.64.0.1",
                    "[::1]",
                    "[fd00::1]",
                ],
            ),
            (
                (false, false),
                &[
                    "169.254.0.9",
                    "[fe80::1]",
                    "[::ffff:169.254.0.9]",
                    "[64:ff9b::a9fe:9]",
                ],
            ),
        ];
        for (expected, hosts) in cases {
            for host in hosts {
                let allowed = |reach: &Reach| reach.check_literal(host).is_ok();
                assert_eq!(
                    (allowed(&Reach::Platform), allowed(&workspace)),
                    expected,
                    "{host}"
                );
            }
        }
    }
}
