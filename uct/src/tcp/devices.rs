//! The network devices of this host, and the choice among them.

use std::cmp::Reverse;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use if_addrs::{IfAddr, Interface};
use ucs::config::AllowList;
use ucs::{Error, Result, Status};

use super::config::Family;
use crate::net_devices::{allows, matches};

/// Virtual devices often state no speed.
const ASSUMED_GIGABITS: u16 = 10;

/// Names a network stack. Only within one does loopback lead to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host(pub u64);

impl Host {
    pub fn this() -> Result<Self> {
        let identify = || {
            let boot = fs::read("/proc/sys/kernel/random/boot_id")?;
            let namespace = fs::metadata("/proc/thread-self/ns/net")?.ino();
            let mix = |sum: u64, &byte: &u8| sum.wrapping_mul(257).wrapping_add(byte.into());
            Ok(Self(boot.iter().fold(namespace, mix)))
        };
        identify().map_err(|cause: std::io::Error| Error::os("identify the host in /proc", cause))
    }
}

/// One address of a network device.
#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    pub ip: IpAddr,
    pub prefix_len: u8,
    /// Its speed, in units of 100 Mb/s.
    pub speed: u16,
}

impl Device {
    /// Whether `ip` is in this device's subnet.
    pub fn neighbours(&self, ip: IpAddr) -> bool {
        let shared_bits = match (self.ip, ip) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix_len.into()
    }

    fn from_system(interface: Interface) -> Option<Self> {
        let prefix_len = match &interface.addr {
            IfAddr::V4(v4) => v4.prefixlen,
            // Such an address means nothing without the peer's own device number.
            IfAddr::V6(v6) if v6.ip.is_unicast_link_local() => return None,
            IfAddr::V6(v6) => v6.prefixlen,
        };
        interface.is_oper_up().then(|| Self {
            ip: interface.ip(),
            prefix_len,
            speed: 0,
            name: interface.name,
        })
    }
}

/// The addresses to use, one for each device and family: loopback first, then the fastest.
/// `is_rdma` knows the names that belong to other transports.
pub fn choose(
    wanted: &AllowList,
    families: &[Family],
    is_rdma: impl Fn(&str) -> bool,
) -> Result<Vec<Device>> {
    let all = if_addrs::get_if_addrs().map_err(|cause| Error::os("list network devices", cause))?;
    let all: Vec<Device> = all.into_iter().filter_map(Device::from_system).collect();
    if let AllowList::Only(patterns) = wanted {
        let exists = |pattern: &str| {
            all.iter()
                .any(|device| matches(pattern, &device.name, None))
        };
        if let Some(name) = patterns.iter().find(|name| !exists(name) && !is_rdma(name)) {
            let message = format!(
                "UCX_NET_DEVICES names {name:?}, but no such device is up and has an address; \
                 choose among: {}",
                names(&all).join(", ")
            );
            return Err(Error::new(Status::InvalidParam, message));
        }
    }

    let rank = |ip| families.iter().position(|&family| family == Family::of(ip));
    let mut chosen: Vec<Device> = Vec::new();
    for mut device in all {
        let allowed = allows(wanted, &device.name, None);
        let repeats = |other: &Device| {
            other.name == device.name && Family::of(other.ip) == Family::of(device.ip)
        };
        if allowed && rank(device.ip).is_some() && !chosen.iter().any(repeats) {
            device.speed = speed(&device.name).unwrap_or(ASSUMED_GIGABITS * 10);
            chosen.push(device);
        }
    }
    chosen.sort_by_key(|device| {
        let ip = device.ip;
        (!ip.is_loopback(), Reverse(device.speed), rank(ip))
    });
    Ok(chosen)
}

/// The devices' names, once each.
pub fn names(devices: &[Device]) -> Vec<String> {
    let mut names: Vec<String> = devices.iter().map(|device| device.name.clone()).collect();
    names.sort();
    names.dedup();
    names
}

fn speed(name: &str) -> Option<u16> {
    let text = fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?;
    let megabits: u32 = text.trim().parse().ok()?;
    u16::try_from(megabits.div_ceil(100))
        .ok()
        .filter(|&speed| speed > 0)
}
