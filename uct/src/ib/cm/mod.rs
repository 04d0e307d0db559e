//! Messages in the private data of SIDR requests, through librdmacm, with no queue pair.
//!
//! A request is a datagram of 179 bytes, and the links are those of [`reliable`](super::reliable).
//! It is far too slow for data, but it reaches an IP address and a port, so it serves listeners.

mod addresses;
mod config;
mod exchange;
mod ids;
mod wire;

use std::path::Path;
use std::sync::Arc;

use ucs::config::{Settings, Table};
use ucs::{Error, Result, Status};

use self::addresses::Addresses;
use self::config::CmConfig;
use self::ids::Channel;
use self::wire::CmWire;
use super::custody::Guarded;
use super::reliable::Reliable;
use super::sys::rdmacm::RdmaCm;
use crate::net_devices::DevicesConfig;
use crate::{Component, Evidence, Iface, IfaceEnv, MemoryDomain, Worker};

/// The transport's line in the registry.
pub static COMPONENT: Component = Component {
    name: "cm",
    aliases: &["rdmacm"],
    sockets: true,
    evidence: Evidence::StandIn("Soft-RoCE in an emulated guest"),
    tables: &[DevicesConfig::INFO, CmConfig::INFO],
    open,
};

struct Domain {
    calls: Arc<RdmaCm>,
    addresses: Addresses,
    config: CmConfig,
}

fn open(settings: &Settings) -> Result<Arc<dyn MemoryDomain>> {
    let config: CmConfig = settings.read()?;
    let wanted = settings.read::<DevicesConfig>()?.net_devices;
    // Loading the library takes milliseconds; this takes microseconds.
    if !Path::new("/dev/infiniband/rdma_cm").exists() {
        let message =
            "/dev/infiniband/rdma_cm is missing; it needs an RDMA device and the module rdma_ucm";
        return Err(Error::new(Status::NoDevice, message));
    }
    let calls = Arc::new(RdmaCm::load(&config.library, "UCX_CM_RDMACM_LIBRARY")?);
    Ok(Arc::new(Domain {
        addresses: Addresses::find(&Channel::new(&calls)?, &wanted)?,
        calls,
        config,
    }))
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        self.addresses.ports()
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        let (station, rules) = (
            u64::from_ne_bytes(Worker::random()?) | 1,
            self.config.rules(),
        );
        let wire = CmWire::open(self, station, &env.registrar)?;
        Reliable::new(wire, station, &env, rules).map(Guarded::boxed)
    }
}
