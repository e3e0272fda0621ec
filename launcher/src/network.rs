//! A node's name and addresses, and the choice of `MASTER_ADDR` among them.

use std::net::{IpAddr, Ipv4Addr};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use serde::{Deserialize, Serialize};

/// This machine's name.
pub fn host_name() -> String {
    nix::unistd::gethostname().map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().into_owned())
}

/// One address of one interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    interface: String,
    ip: IpAddr,
    mask: IpAddr,
}

impl Network {
    /// The routable addresses of the interfaces that are up, IPv4 first.
    pub fn all() -> Vec<Self> {
        let ip = |address: SockaddrStorage| {
            let v6 = || address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local());
            address.as_sockaddr_in().map(|it| IpAddr::V4(it.ip())).or_else(|| v6().map(IpAddr::V6))
        };
        let up =
            nix::ifaddrs::getifaddrs().into_iter().flatten().filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
        let mut all: Vec<_> = up
            .filter_map(|it| Some(Self { ip: ip(it.address?)?, mask: ip(it.netmask?)?, interface: it.interface_name }))
            .collect();
        all.sort_by_key(|it| it.ip.is_ipv6());
        all
    }

    fn contains(&self, other: IpAddr) -> bool {
        match (self.ip, self.mask, other) {
            (IpAddr::V4(ip), IpAddr::V4(mask), IpAddr::V4(other)) => ip & mask == other & mask,
            (IpAddr::V6(ip), IpAddr::V6(mask), IpAddr::V6(other)) => ip & mask == other & mask,
            _ => false,
        }
    }
}

/// Whether `ip` is an address of this machine.
pub fn is_own(ip: IpAddr) -> bool {
    Network::all().iter().any(|network| network.ip == ip)
}

/// The address at which all nodes reach the first. `None` if it has none on `interface`.
///
/// Host names are no guide, as one may resolve to loopback. Nor is an address that other nodes have too, as they do
/// a container bridge's.
pub fn master_address(nodes: &[&[Network]], interface: Option<&str>) -> Option<IpAddr> {
    let (first, others) = nodes.split_first()?;
    if let Some(interface) = interface {
        return first.iter().find(|network| network.interface == interface).map(|network| network.ip);
    }
    // Nodes with the same addresses throughout are one machine.
    let others = || others.iter().filter(|other| *other != first);
    let is_unique = |ip: &IpAddr| others().next().is_some() && !others().copied().flatten().any(|it| it.ip == *ip);
    let is_on_link = |ip: IpAddr| others().all(|other| other.iter().any(|network| network.contains(ip)));
    let candidates = first.iter().map(|network| network.ip).filter(|ip| !ip.is_loopback()).filter(is_unique);
    Some(candidates.min_by_key(|&ip| !is_on_link(ip)).unwrap_or(Ipv4Addr::LOCALHOST.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_master_address_is_one_that_leads_to_the_first_node() {
        let node = |ips: [&str; 4]| {
            let mut ips = ips.into_iter().map(|ip| ip.parse().unwrap());
            let mask = Ipv4Addr::new(255, 255, 255, 0).into();
            ["lo", "docker0", "wan", "ib0"].map(|name| Network {
                interface: name.into(),
                ip: ips.next().unwrap(),
                mask,
            })
        };
        let a = node(["127.0.0.1", "172.17.0.1", "192.0.2.1", "198.51.100.1"]);
        let b = node(["127.0.0.1", "172.17.0.1", "203.0.113.2", "198.51.100.2"]);
        let choose = |nodes: &[&[Network]], interface| master_address(nodes, interface).map(|ip| ip.to_string());
        assert_eq!(choose(&[&a, &b], None).unwrap(), "198.51.100.1");
        assert_eq!(choose(&[&a, &b[..3]], None).unwrap(), "192.0.2.1");
        assert_eq!(choose(&[&a, &a], None).unwrap(), "127.0.0.1");
        assert_eq!(choose(&[&a, &b], Some("wan")).unwrap(), "192.0.2.1");
        assert_eq!(choose(&[&a, &b], Some("eth9")), None);
    }
}
