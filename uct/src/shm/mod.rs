//! The `shm` transport: messages between processes on one host, through rings in shared memory.
//!
//! A link is a [segment] of memory with one [ring] for each direction, and a Unix [socket]. The
//! socket hands the segment over, wakes a sleeper, and shows that the peer has gone. A worker polls
//! only the links in use; the others ring its [doorbell].

mod accept;
mod backoff;
mod channel;
mod distance;
mod doorbell;
mod iface;
mod links;
mod partner;
mod ring;
mod rows;
mod segment;
mod shuttle;
mod socket;

use std::path::{self, PathBuf};
use std::sync::Arc;

use ucs::config::{Auto, Bandwidth, Settings, Size, Table, Time};
use ucs::{Error, Result};

pub(crate) use self::iface::Shm;
pub use self::ring::Burst;
pub(crate) use self::ring::{BRIEF, PAIRED};
use crate::host::Host;
use crate::processor::{Family, IS_AMD};
use crate::{Component, Cost, Evidence, Iface, IfaceEnv, MemoryDomain};

pub(crate) static COMPONENT: Component = Component {
    name: "shm",
    aliases: &["sm", "mm", "posix", "sysv"],
    sockets: false,
    evidence: Evidence::Hardware("x86-64 hosts"),
    tables: &[Config::INFO],
    open,
};

ucs::config_table! {
    /// Shared memory
    pub struct Config {
        prefix: "SHM_",
        /// A directory for the sockets that set links up. Only peers in different network
        /// namespaces need it: give each container a path to one directory that they share.
        SOCKET_DIR => socket_dir: String = "",
        /// The memory that one worker may add to its busy rings, which start at 16 KiB.
        RING_BUDGET => ring_budget: Size = "2m",
        /// The time that protocol selection assumes for an empty message.
        /// `ferrux-perf calibrate` measures it.
        LATENCY => latency: Auto<Time> = "auto",
        /// The speed that it assumes for long messages.
        BW => bandwidth: Auto<Bandwidth> = "auto",
    }
}

fn open(settings: &Settings) -> Result<Arc<dyn MemoryDomain>> {
    let config: Config = settings.read()?;
    // Made absolute now, as the program may change its directory.
    let directory = (!config.socket_dir.is_empty())
        .then(|| path::absolute(&config.socket_dir))
        .transpose()
        .map_err(|cause| Error::os("find UCX_SHM_SOCKET_DIR", cause))?;
    // Measured on Xeons, and on Zen 3 to 5, where it is 8e9 to 16e9 between chiplets. 256 KiB is
    // better offered on Zen 3, and sent eagerly from Zen 4 on.
    let usual = match Family::here() {
        Family::Xeon => 5e9,
        Family::Zen3 => 15.5e9,
        Family::Zen5 => 16e9,
    };
    let cost = Cost {
        overhead: 10e-9,
        latency: Cost::time_setting("UCX_SHM_LATENCY", config.latency, 75e-9)?,
        bandwidth: Cost::bandwidth_setting("UCX_SHM_BW", config.bandwidth, usual)?,
    };
    Ok(Arc::new(Domain {
        host: Host::this()?,
        cost,
        clear_bandwidth: (*IS_AMD && config.bandwidth.0.is_none()).then_some(28e9),
        directory,
        ring_budget: config.ring_budget.bytes(),
    }))
}

struct Domain {
    host: Host,
    cost: Cost,
    /// The bandwidth of a [clear run](links::Links::has_clear_run), where there are such and no setting gives it.
    clear_bandwidth: Option<f64>,
    directory: Option<PathBuf>,
    ring_budget: usize,
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        vec!["memory".into()]
    }

    fn is_local(&self) -> bool {
        true
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(Shm::new(&self, env)?))
    }
}
