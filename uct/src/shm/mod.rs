//! The `shm` transport: messages between processes on one host, through rings in shared memory.
//!
//! A link is a [segment] of memory with one [ring] for each direction, and a Unix [socket]. The
//! socket hands the segment over, wakes a sleeper, and shows that the peer has gone. A worker polls
//! only the links in use; the others ring its [doorbell].

mod accept;
mod channel;
mod doorbell;
mod iface;
mod links;
mod ring;
mod segment;
mod shuttle;
mod socket;

use std::path::{self, PathBuf};
use std::sync::Arc;

use ucs::config::{Settings, Size, Table};
use ucs::{Error, Result};

pub use self::ring::Burst;
use crate::host::Host;
use crate::{Component, Evidence, Iface, IfaceEnv, MemoryDomain};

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
    }
}

fn open(settings: &Settings) -> Result<Arc<dyn MemoryDomain>> {
    let config: Config = settings.read()?;
    // Made absolute now, as the program may change its directory.
    let directory = (!config.socket_dir.is_empty())
        .then(|| path::absolute(&config.socket_dir))
        .transpose()
        .map_err(|cause| Error::os("find UCX_SHM_SOCKET_DIR", cause))?;
    Ok(Arc::new(Domain {
        host: Host::this()?,
        directory,
        ring_budget: config.ring_budget.bytes(),
    }))
}

struct Domain {
    host: Host,
    directory: Option<PathBuf>,
    ring_budget: usize,
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        vec!["memory".into()]
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(iface::Shm::new(&self, env)?))
    }
}
