//! An interface's address, and the order in which a peer tries the sockets in it.
//!
//! The format is a version byte, the host, the identity and the secret, then for each socket its
//! family (4 or 6), IP address, port and speed. Numbers are little-endian.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use ucs::{Error, Result, Status};

use super::devices::{Device, Host};
use super::wire::Secret;

const VERSION: u8 = 1;
pub const MAX_LEN: usize = 255;

/// A socket where the interface listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub to: SocketAddr,
    /// In units of 100 Mb/s.
    pub speed: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: Host,
    /// What the interface greets with, so that the secret goes to nobody else.
    pub identity: u64,
    pub secret: Secret,
    pub routes: Vec<Route>,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        bytes.extend(self.host.0.to_le_bytes());
        bytes.extend(self.identity.to_le_bytes());
        bytes.extend(self.secret);
        for route in &self.routes {
            match route.to.ip() {
                IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
            }
            bytes.extend(route.to.port().to_le_bytes());
            bytes.extend(route.speed.to_le_bytes());
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let malformed = || Error::new(Status::InvalidAddress, "the TCP address is malformed");
        match bytes {
            [VERSION, rest @ ..] if bytes.len() <= MAX_LEN => {
                Self::parse(rest).ok_or_else(malformed)
            }
            [] | [VERSION, ..] => Err(malformed()),
            [version, ..] => Err(Error::new(
                Status::VersionMismatch,
                format!(
                    "the peer's TCP address has version {version} and ours has {VERSION}; \
                     run the same Ferrux release on both ends"
                ),
            )),
        }
    }

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        let mut address = Self {
            host: Host(u64::from_le_bytes(take(&mut bytes)?)),
            identity: u64::from_le_bytes(take(&mut bytes)?),
            secret: take(&mut bytes)?,
            routes: Vec::new(),
        };
        while let Some([family]) = take(&mut bytes) {
            let ip = match family {
                4 => IpAddr::from(take::<4>(&mut bytes)?),
                6 => IpAddr::from(take::<16>(&mut bytes)?),
                _ => return None,
            };
            address.routes.push(Route {
                to: SocketAddr::new(ip, u16::from_le_bytes(take(&mut bytes)?)),
                speed: u16::from_le_bytes(take(&mut bytes)?).max(1),
            });
        }
        Some(address)
    }

    /// The routes worth trying from `host`, best first, each with the speed of its slower end.
    /// There is at least one.
    pub fn routes_from(&self, host: Host, devices: &[Device]) -> Result<Vec<Route>> {
        let mut ranked = Vec::new();
        for route in &self.routes {
            let ip = route.to.ip();
            let is_local = |ip: IpAddr| ip.to_canonical().is_loopback() || ip.is_unspecified();
            let exits = devices.iter().filter(|device| {
                let leaves_host = !is_local(ip) && !is_local(device.ip);
                device.ip.is_ipv4() == ip.is_ipv4() && (host == self.host || leaves_host)
            });
            let best = exits
                .map(|device| (device.neighbours(ip), device.speed))
                .max();
            if let Some((neighbours, speed)) = best {
                let speed = speed.min(route.speed);
                ranked.push(((is_local(ip), neighbours, speed), Route { speed, ..*route }));
            }
        }
        if ranked.is_empty() {
            return Err(self.unreachable(host, devices));
        }
        ranked.sort_by_key(|&(merit, _)| Reverse(merit));
        Ok(ranked.into_iter().map(|(_, route)| route).collect())
    }

    /// The best route, and those that leave by another of our devices each. The kernel picks the
    /// device by subnet, so only a neighbour's is known.
    pub fn separate_routes(&self, host: Host, devices: &[Device]) -> Vec<Route> {
        let mut routes = self.routes_from(host, devices).unwrap_or_default();
        let (mut exits, mut is_best) = (Vec::new(), true);
        routes.retain(|route| {
            let ip = route.to.ip();
            let exit = devices.iter().find(|device| device.neighbours(ip));
            // Hosts with containers all have the same address on their own bridge.
            let leads_out = host != self.host && devices.iter().all(|device| device.ip != ip);
            let is_new = exit.is_some_and(|device| !exits.contains(&&device.name));
            exits.extend(exit.map(|device| &device.name));
            std::mem::take(&mut is_best) || leads_out && is_new
        });
        routes
    }

    fn unreachable(&self, host: Host, devices: &[Device]) -> Error {
        let theirs: Vec<IpAddr> = self.routes.iter().map(|route| route.to.ip()).collect();
        let ours: Vec<IpAddr> = devices.iter().map(|device| device.ip).collect();
        let place = if host == self.host {
            "this host"
        } else {
            "another host or network namespace"
        };
        let message = format!(
            "the peer listens at {theirs:?} on {place}, and none of our addresses {ours:?} leads \
             there; check UCX_NET_DEVICES and UCX_TCP_AF_PRIO on both ends"
        );
        Error::new(Status::Unreachable, message)
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (head, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*head)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer() -> Address {
        let route = |to: &str, speed| Route {
            to: to.parse().unwrap(),
            speed,
        };
        Address {
            host: Host(1),
            identity: 2,
            secret: [3; 16],
            routes: vec![
                route("127.0.0.1:1", 100),
                route("203.0.113.1:2", 4000),
                route("[2001:db8::1]:3", 1000),
                route("198.51.100.1:4", 10),
            ],
        }
    }

    fn ports(host: u64, ips: &[&str]) -> Result<Vec<u16>> {
        let device = |ip: &&str| Device {
            name: "any".into(),
            ip: ip.parse().unwrap(),
            prefix_len: 24,
            speed: 1000,
        };
        let devices: Vec<Device> = ips.iter().map(device).collect();
        let routes = peer().routes_from(Host(host), &devices)?;
        Ok(routes.iter().map(|route| route.to.port()).collect())
    }

    #[test]
    fn a_cut_address_never_gains_a_route() {
        let bytes = peer().encode();
        assert_eq!(Address::decode(&bytes), Ok(peer()));
        for len in 0..bytes.len() {
            match Address::decode(&bytes[..len]) {
                Ok(shorter) => assert!(peer().routes.starts_with(&shorter.routes)),
                Err(error) => assert_eq!(error.status(), Status::InvalidAddress),
            }
        }
    }

    #[test]
    fn rails_leave_by_different_devices() {
        let ports = |host, devices: &[(&str, &str)]| {
            let device = |&(name, ip): &(&str, &str)| Device {
                name: name.into(),
                ip: ip.parse().unwrap(),
                prefix_len: 24,
                speed: 1000,
            };
            let devices: Vec<_> = devices.iter().map(device).collect();
            let routes = peer().separate_routes(Host(host), &devices);
            routes.iter().map(|it| it.to.port()).collect::<Vec<_>>()
        };
        let (first, same) = (("a", "203.0.113.7"), ("a", "2001:db8::7"));
        assert_eq!(ports(9, &[first, same, ("b", "198.51.100.7")]), [2, 4]);
        assert_eq!(ports(9, &[first, ("bridge", "198.51.100.1")]), [2]);
        assert_eq!(ports(1, &[("lo", "127.0.0.1"), first]), [1]);
    }

    #[test]
    fn loopback_comes_first_on_one_host_and_never_between_two() {
        let ours = ["127.0.0.1", "198.51.100.7"];
        assert_eq!(ports(1, &ours), Ok(vec![1, 4, 2]));
        assert_eq!(ports(9, &ours), Ok(vec![4, 2]));
        assert_eq!(ports(9, &["2001:db8::2"]), Ok(vec![3]));
        let error = ports(9, &["127.0.0.1", "::1"]).unwrap_err();
        assert_eq!(error.status(), Status::Unreachable);
    }
}
