//! The IP addresses of the RDMA ports, and the choice among them.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;

use if_addrs::IfAddr;
use ucs::config::AllowList;
use ucs::{Error, Result, Status};

use super::ids::Channel;
use crate::net_devices::allows;

/// As many as fit an interface's address.
const MAX_ADDRESSES: usize = 12;

struct Address {
    port: String,
    interface: IfAddr,
}

impl Address {
    fn neighbours(&self, ip: IpAddr) -> bool {
        match (&self.interface, ip) {
            (IfAddr::V4(own), IpAddr::V4(ip)) => own.ip & own.netmask == ip & own.netmask,
            (IfAddr::V6(own), IpAddr::V6(ip)) => own.ip & own.netmask == ip & own.netmask,
            _ => false,
        }
    }
}

/// At least one.
pub struct Addresses(Vec<Address>);

impl Addresses {
    /// Those of the ports that are `wanted`. Binding tells which port an address belongs to, on
    /// RoCE and on IP over InfiniBand alike.
    pub fn find(channel: &Arc<Channel>, wanted: &AllowList) -> Result<Self> {
        let all =
            if_addrs::get_if_addrs().map_err(|cause| Error::os("list network devices", cause))?;
        let usable = all
            .into_iter()
            .filter(|it| it.is_oper_up() && !it.is_loopback() && !it.is_link_local());
        let found = usable.filter_map(|interface| {
            let mut id = channel.id(0).ok()?;
            id.bind(SocketAddr::new(interface.ip(), 0)).ok()?;
            let (device, number) = id.port()?;
            allows(wanted, &device, Some(number)).then(|| Address {
                port: format!("{device}:{number}"),
                interface: interface.addr,
            })
        });
        let found: Vec<_> = found.take(MAX_ADDRESSES).collect();
        if found.is_empty() {
            let message = "no RDMA port has an IP address and is allowed by UCX_NET_DEVICES";
            return Err(Error::new(Status::NoDevice, message));
        }
        Ok(Self(found))
    }

    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.0.iter().map(|address| address.interface.ip())
    }

    pub fn ports(&self) -> Vec<String> {
        let mut ports: Vec<_> = self.0.iter().map(|address| address.port.clone()).collect();
        ports.sort();
        ports.dedup();
        ports
    }

    /// One of ours and one of a peer's: in one subnet, or else as the system would route.
    pub fn pair(&self, theirs: &[SocketAddr]) -> Result<(IpAddr, SocketAddr)> {
        let near = |&remote: &SocketAddr| {
            let own = self.0.iter().find(|own| own.neighbours(remote.ip()))?;
            Some((own.interface.ip(), remote))
        };
        // Connecting a UDP socket sends nothing.
        let routed = |&remote: &SocketAddr| {
            let any = if remote.is_ipv4() {
                "0.0.0.0:0"
            } else {
                "[::]:0"
            };
            let socket = UdpSocket::bind(any).ok()?;
            let local = socket
                .connect(remote)
                .and_then(|()| socket.local_addr())
                .ok()?;
            self.ips().find(|&ip| ip == local.ip()).zip(Some(remote))
        };
        let found = theirs
            .iter()
            .find_map(near)
            .or_else(|| theirs.iter().find_map(routed));
        found.ok_or_else(|| {
            let ours: Vec<_> = self.ips().collect();
            let message =
                format!("no route leads from the RDMA ports' addresses {ours:?} to {theirs:?}");
            Error::new(Status::Unreachable, message)
        })
    }
}
