//! The `cma` transport: one-sided copies between processes by cross-memory attach.

mod gate;
mod iface;
mod process;

use std::sync::Arc;

use rustix::process::{PTracer, set_ptracer};
use ucs::Result;
use ucs::config::{Auto, Bandwidth, Settings, Table, Time};

use crate::host::Host;
use crate::processor::IS_AMD;
use crate::{Component, Cost, Evidence, Iface, IfaceEnv, MemoryDomain};

pub(crate) static COMPONENT: Component = Component {
    name: "cma",
    aliases: &["sm", "shm", "knem", "xpmem"],
    sockets: false,
    evidence: Evidence::Hardware("x86-64 hosts"),
    tables: &[Config::INFO],
    open,
};

ucs::config_table! {
    /// Cross-memory attach
    pub struct Config {
        prefix: "CMA_",
        /// Where the Yama security module lets only ancestors attach to a process, let every
        /// process of the same user attach to this one. That includes debuggers.
        ALLOW_PTRACE => allow_ptrace: bool = "y",
        /// The time that protocol selection assumes for a copy of no length.
        /// `ferrux-perf calibrate` measures it.
        OVERHEAD => overhead: Auto<Time> = "auto",
        /// The speed that it assumes for one core's long copies.
        BW => bandwidth: Auto<Bandwidth> = "auto",
    }
}

fn open(settings: &Settings) -> Result<Arc<dyn MemoryDomain>> {
    let config: Config = settings.read()?;
    // Measured on Zen 4 and on Xeons, with bytes that the other core has just written. Zen 4 hosts
    // give 4.6e9 to 11e9.
    let (overhead, bandwidth) = if *IS_AMD {
        (2.6e-6, 9e9)
    } else {
        (1.2e-6, 4.3e9)
    };
    let cost = Cost {
        overhead: Cost::time_setting("UCX_CMA_OVERHEAD", config.overhead, overhead)?,
        latency: 0.0,
        bandwidth: Cost::bandwidth_setting("UCX_CMA_BW", config.bandwidth, bandwidth)?,
    };
    if config.allow_ptrace {
        // Fails only without Yama, and then there is nothing to lift.
        let _ = set_ptracer(PTracer::Any);
    }
    let host = Host::this()?;
    Ok(Arc::new(Domain { host, cost }))
}

struct Domain {
    host: Host,
    cost: Cost,
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        vec!["memory".into()]
    }

    fn is_local(&self) -> bool {
        true
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(iface::Cma::new(self.host, self.cost, env.secret)?))
    }
}
