//! Messages over TCP, on IPv4 and IPv6.
//!
//! One interface serves every chosen network device. A socket starts in a `dialer` or in the
//! `lobby`, carries frames as a `connection`, and ends in `linger`.

mod address;
mod config;
mod connection;
mod cost;
mod devices;
mod dialer;
mod exit;
mod iface;
mod inbound;
mod linger;
mod lobby;
mod outbound;
mod socket;
mod spares;
mod stay;
mod tcp_info;
mod watcher;
mod wire;

use std::sync::Arc;

use ucs::Result;
use ucs::config::{Settings, Table};

use self::config::TcpConfig;
use self::devices::{Device, Host};
use crate::net_devices::DevicesConfig;
use crate::{Component, Evidence, Iface, IfaceEnv, MemoryDomain};

/// The transport's line in the registry.
pub static COMPONENT: Component = Component {
    name: "tcp",
    aliases: &[],
    sockets: true,
    evidence: Evidence::Hardware("the Linux network stack, over loopback and virtual Ethernet"),
    tables: &[DevicesConfig::INFO, TcpConfig::INFO],
    open,
};

struct Domain {
    config: TcpConfig,
    host: Host,
    /// One entry for each address, the most useful first.
    devices: Vec<Device>,
}

fn open(settings: &Settings) -> Result<Arc<dyn MemoryDomain>> {
    let config: TcpConfig = settings.read()?;
    exit::allow(config.handshake_timeout());
    let wanted = settings.read::<DevicesConfig>()?.net_devices;
    Ok(Arc::new(Domain {
        host: Host::this()?,
        devices: devices::choose(&wanted, &config.af_prio, |name| {
            crate::ib::port::Port::is_named(settings, name)
        })?,
        config,
    }))
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        devices::names(&self.devices)
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(iface::TcpIface::open(self, env)?))
    }
}
