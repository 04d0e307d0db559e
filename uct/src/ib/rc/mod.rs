//! Messages, one-sided transfers and atomics over reliable connections, on any queue layer.
//!
//! A link is one queue pair. The [`switchboard`] connects it, [`flow`] keeps it within the peer's
//! receive buffers and the queues, and [`upkeep`] watches and ends it.

mod config;
mod desk;
mod flow;
mod iface;
mod link;
mod links;
mod messages;
mod switchboard;
mod transfers;
mod upkeep;
mod wire;

use std::sync::Arc;

use parking_lot::Mutex;
use ucs::config::{Settings, Table};
use ucs::{Error, Result, Status, rcache};

pub use self::config::RcConfig;
use self::config::RcVerbsConfig;
use self::iface::{FIRST_BUFFERS, RcIface};
use self::switchboard::Switchboard;
use super::buffers::Buffers;
use super::config::IbConfig;
use super::custody::Guarded;
use super::memory::Memory;
use super::port::Port;
use super::queue::Queues;
use super::verbs::VerbsQueues;
use crate::net_devices::DevicesConfig;

use crate::{
    Card, Component, Evidence, Exposure, Iface, IfaceEnv, MemoryDomain, MemoryType, Registration,
};

/// Typical seconds for posting a request through libibverbs.
const VERBS_OVERHEAD: f64 = 75e-9;

/// The transport's line in the registry.
pub static COMPONENT: Component = Component {
    name: "rc_verbs",
    aliases: &["rc", "rc_v", "ib"],
    sockets: false,
    evidence: Evidence::StandIn("Soft-RoCE in an emulated guest"),
    tables: &[
        DevicesConfig::INFO,
        rcache::Config::INFO,
        IbConfig::INFO,
        RcConfig::INFO,
        RcVerbsConfig::INFO,
    ],
    open: |settings| {
        let config = settings.read::<RcVerbsConfig>()?.rc;
        let overhead = VERBS_OVERHEAD + config.crowding(settings)?;
        open::<VerbsQueues>(settings, &config, (), overhead, |_| Ok(()))
    },
};

/// One port.
pub struct Domain<Q: Queues> {
    port: Arc<Port>,
    config: RcConfig,
    options: Q::Options,
    overhead: f64,

    memory: Memory,
    /// Started with the first interface.
    switchboard: Mutex<Option<Arc<Switchboard<Q::Maker>>>>,
    siblings: Vec<Arc<dyn MemoryDomain>>,
}

/// Opens the ports that `suits` the queue layer, the nearest first. Posting a request on it takes
/// `overhead` seconds.
pub fn open<Q: Queues>(
    settings: &Settings,
    config: &RcConfig,
    options: Q::Options,
    overhead: f64,
    suits: impl Fn(&Arc<Port>) -> Result<()>,
) -> Result<Arc<dyn MemoryDomain>> {
    let ports = Port::open_suitable(settings, &config.ib, |port| {
        match port.device.limits.max_srq {
            0 => Err(Error::new(
                Status::Unsupported,
                format!("{} has no shared receive queues", port.name),
            )),
            _ => suits(port),
        }
    })?;
    let bytes = ports.len() * FIRST_BUFFERS * config.shape().message;
    Buffers::check_limit("reliable connections", bytes)?;

    let domain = |port: &Arc<Port>, siblings| -> Result<Arc<dyn MemoryDomain>> {
        Ok(Arc::new(Domain::<Q> {
            memory: Memory::new(port, settings)?,
            port: Arc::clone(port),
            config: config.clone(),
            options: options.clone(),
            switchboard: Mutex::default(),
            overhead,

            siblings,
        }))
    };
    let siblings = ports[1..].iter().map(|port| domain(port, Vec::new()));
    domain(&ports[0], siblings.collect::<Result<_>>()?)
}

impl<Q: Queues> MemoryDomain for Domain<Q> {
    fn devices(&self) -> Vec<String> {
        vec![self.port.name.clone()]
    }

    fn siblings(&self) -> Vec<Arc<dyn MemoryDomain>> {
        self.siblings.clone()
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        let switchboard = match &mut *self.switchboard.lock() {
            Some(running) => Arc::clone(running),
            absent => {
                Arc::clone(absent.insert(Arc::new(Switchboard::start(&self.port, &self.config)?)))
            }
        };
        RcIface::open(self, switchboard, env).map(Guarded::boxed)
    }

    fn card(&self) -> Option<Card> {
        Some(self.memory.card())
    }

    fn nearness(&self, address: usize, memory: MemoryType) -> f64 {
        self.memory.gpus.nearness(address, memory)
    }

    #[allow(unsafe_code, reason = "passes the contract on")]
    unsafe fn expose(&self, exposure: Exposure) -> Result<Arc<dyn Registration>, Status> {
        // SAFETY: the caller's promise.
        unsafe { self.memory.expose(exposure) }
    }
}
