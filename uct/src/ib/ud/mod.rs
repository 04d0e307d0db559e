//! Messages over unreliable datagrams: one queue pair serves every peer.
//!
//! The links are those of [`reliable`](super::reliable). This module gives them a [`wire`] on any
//! [`queue`] layer, a [`sentinel`] that answers for workers that are busy, and a [`witness`] for
//! processes that are stopped.

mod config;
pub mod outbox;
pub mod queue;
mod sentinel;
mod wire;
mod witness;

use std::sync::Arc;

use parking_lot::Mutex;
use ucs::Result;
use ucs::config::{Settings, Table};

pub use self::config::UdConfig;
use self::config::UdVerbsConfig;
use self::queue::Datagrams;
use self::sentinel::Sentinel;
use self::wire::{IDLE_BUFFERS, UdWire};
use super::buffers::Buffers;
use super::config::IbConfig;
use super::custody::Guarded;
use super::port::Port;
use super::reliable::Reliable;
use super::verbs::VerbsDatagrams;
use crate::net_devices::DevicesConfig;
use crate::{Component, Evidence, Iface, IfaceEnv, MemoryDomain};

/// The transport's line in the registry.
pub static COMPONENT: Component = Component {
    name: "ud_verbs",
    aliases: &["ud", "ud_v", "ib"],
    sockets: false,
    evidence: Evidence::StandIn("Soft-RoCE in an emulated guest"),
    tables: &[
        DevicesConfig::INFO,
        IbConfig::INFO,
        UdConfig::INFO,
        UdVerbsConfig::INFO,
    ],
    open: |settings| {
        open::<VerbsDatagrams>(settings, &settings.read::<UdVerbsConfig>()?.ud, (), |_| {
            Ok(())
        })
    },
};

/// One port.
struct Domain<Q: Datagrams> {
    port: Arc<Port>,
    config: UdConfig,
    options: Q::Options,
    /// Started with the first interface.
    sentinel: Mutex<Option<Arc<Sentinel>>>,
    siblings: Vec<Arc<dyn MemoryDomain>>,
}

/// Opens the ports that `suits` the queue layer, the nearest first.
pub fn open<Q: Datagrams>(
    settings: &Settings,
    config: &UdConfig,
    options: Q::Options,
    suits: impl Fn(&Arc<Port>) -> Result<()>,
) -> Result<Arc<dyn MemoryDomain>> {
    let ports = Port::open_suitable(settings, &config.ib, suits)?;
    let bytes = ports.iter().map(|port| 2 * IDLE_BUFFERS * port.mtu_bytes());
    Buffers::check_limit("datagrams", bytes.sum())?;
    let domain = |port: &Arc<Port>, siblings| -> Arc<dyn MemoryDomain> {
        Arc::new(Domain::<Q> {
            port: Arc::clone(port),
            config: config.clone(),
            sentinel: Mutex::default(),
            siblings,
            options: options.clone(),
        })
    };
    let siblings = ports[1..].iter().map(|port| domain(port, Vec::new()));
    Ok(domain(&ports[0], siblings.collect()))
}

impl<Q: Datagrams> MemoryDomain for Domain<Q> {
    fn devices(&self) -> Vec<String> {
        vec![self.port.name.clone()]
    }

    fn siblings(&self) -> Vec<Arc<dyn MemoryDomain>> {
        self.siblings.clone()
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        let sentinel = match &mut *self.sentinel.lock() {
            Some(sentinel) => Arc::clone(sentinel),
            absent => Arc::clone(absent.insert(Arc::new(Sentinel::start(
                &self.port,
                self.config.max_witnesses.get(),
            )?))),
        };
        let wire = UdWire::<Q>::open(&self.port, &self.options, sentinel, &env.registrar)?;
        let station = wire.station();
        Reliable::new(wire, station, &env, self.config.rules()).map(Guarded::boxed)
    }
}
