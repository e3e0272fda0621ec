//! Where a rank listens, and which of its addresses another rank should try.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use nix::net::if_::InterfaceFlags;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::comm::error::{CommError, OrSystem, Result};

/// Keeps an exported id within the 1,024 bytes of a PMI value.
const MAX_IPS: usize = 16;
const BACKLOG: i32 = 4096;

/// The processes that can reach each other's abstract sockets. Host names say nothing about that.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Machine {
    pub boot_id: String,
    network_namespace: u64,
}

impl Machine {
    pub fn this() -> Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").or_system("read the boot id")?;
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").or_system("identify the network namespace")?;
        Ok(Self { boot_id: boot_id.trim().into(), network_namespace: namespace.ino() })
    }
}

/// Which networks a rank listens on, besides its Unix socket.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    None,
    Interface(&'a str),
    All,
}

/// Where one rank listens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub machine: Machine,
    /// Random, and no secret: it names the rank's abstract socket, and the rank in a handshake.
    pub name: [u8; 16],
    port: u16,
    /// Empty without TCP. The first is the one for ranks on the same machine.
    ips: Vec<IpAddr>,
}

impl Address {
    pub fn has_tcp(&self) -> bool {
        !self.ips.is_empty()
    }

    pub fn is_loopback_only(&self) -> bool {
        self.ips.iter().all(IpAddr::is_loopback)
    }

    pub fn unix(&self) -> Result<SockAddr> {
        SockAddr::unix(format!("\0rankwise-{:032x}", u128::from_le_bytes(self.name))).or_system("name a socket")
    }

    /// The addresses at which the rank at `from` may find this one.
    pub fn routes(&self, from: &Address) -> Result<Vec<SockAddr>> {
        let tcp = |ip: &IpAddr| SocketAddr::new(*ip, self.port).into();
        if self.machine == from.machine {
            return Ok(vec![self.ips.first().map_or_else(|| self.unix(), |ip| Ok(tcp(ip)))?]);
        }
        // An address that both machines have, as a container bridge often is, leads back here.
        let routes: Vec<_> =
            self.ips.iter().filter(|ip| !ip.is_loopback() && !from.ips.contains(ip)).map(tcp).collect();
        if routes.is_empty() {
            return Err(CommError::Invalid(
                "a rank on another node listens on no address that leads there from here; \
                 use --comm auto or tcp, and name a network that all nodes share with --interface"
                    .into(),
            ));
        }
        Ok(routes)
    }
}

/// A rank's listening sockets. The kernel picks the port.
pub struct Listeners {
    pub address: Address,
    pub sockets: Vec<Socket>,
}

impl Listeners {
    pub fn bind(reach: Reach) -> Result<Self> {
        let mut address = Address { machine: Machine::this()?, name: rand::random(), port: 0, ips: Vec::new() };
        let mut sockets = vec![listen(&address.unix()?).or_system("listen on a Unix socket")?];
        let on = |ip: IpAddr| listen(&SocketAddr::new(ip, 0).into());
        let tcp = match reach {
            Reach::None => return Ok(Self { address, sockets }),
            Reach::Interface(name) => {
                address.ips = vec![ip_of(name)?];
                on(address.ips[0])
            }
            Reach::All => {
                let others = interfaces()?.into_iter().map(|(_, ip)| ip).filter(|ip| !ip.is_loopback());
                address.ips = std::iter::once(Ipv4Addr::LOCALHOST.into()).chain(others).take(MAX_IPS).collect();
                on(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into()))
            }
        };
        let tcp = tcp.or_system("listen on a TCP port")?;
        address.port = tcp.local_addr().or_system("read a socket's port")?.as_socket().map_or(0, |at| at.port());
        sockets.push(tcp);
        Ok(Self { address, sockets })
    }
}

fn listen(at: &SockAddr) -> std::io::Result<Socket> {
    let socket = Socket::new(at.domain(), Type::STREAM, None)?;
    if at.domain() == Domain::IPV6 {
        socket.set_only_v6(false)?;
    }
    socket.bind(at)?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// The routable addresses of the interfaces that are up, IPv4 first.
fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let usable = |interface: nix::ifaddrs::InterfaceAddress| {
        let address = interface.address.filter(|_| interface.flags.contains(InterfaceFlags::IFF_UP))?;
        let v6 = || address.as_sockaddr_in6().map(|at| at.ip()).filter(|ip| !ip.is_unicast_link_local());
        let ip = address.as_sockaddr_in().map(|at| IpAddr::V4(at.ip())).or_else(|| v6().map(IpAddr::V6))?;
        Some((interface.interface_name, ip))
    };
    let mut all: Vec<_> = nix::ifaddrs::getifaddrs().or_system("list network interfaces")?.filter_map(usable).collect();
    all.sort_by_key(|(_, ip)| ip.is_ipv6());
    Ok(all)
}

fn ip_of(interface: &str) -> Result<IpAddr> {
    let all = interfaces()?;
    all.iter().find(|(name, _)| name == interface).map(|&(_, ip)| ip).ok_or_else(|| {
        let known: Vec<_> = all.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        CommError::Invalid(format!("no interface {interface:?} is up with an address; there are {}", known.join(", ")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(boot_id: &str, ips: &[&str]) -> Address {
        let machine = Machine { boot_id: boot_id.into(), network_namespace: 1 };
        Address { machine, name: [0; 16], port: 7, ips: ips.iter().map(|ip| ip.parse().unwrap()).collect() }
    }

    fn routes(to: &Address, from: &Address) -> Vec<String> {
        to.routes(from).unwrap().iter().map(|at| at.as_socket().unwrap().to_string()).collect()
    }

    #[test]
    fn another_node_is_never_sought_on_loopback_or_a_shared_bridge() {
        let a = on("a", &["127.0.0.1", "172.17.0.1", "198.51.100.1", "2001:db8::1"]);
        let b = on("b", &["127.0.0.1", "172.17.0.1", "198.51.100.2"]);
        assert_eq!(routes(&a, &b), ["198.51.100.1:7", "[2001:db8::1]:7"]);
        assert_eq!(routes(&a, &a), ["127.0.0.1:7"]);
        assert!(on("c", &["127.0.0.1", "172.17.0.1"]).routes(&b).unwrap_err().to_string().contains("--interface"));
    }

    #[test]
    fn an_unknown_interface_is_refused_with_the_known_ones() {
        assert!(ip_of("no-such-nic").unwrap_err().to_string().contains("lo (127.0.0.1)"));
    }
}
