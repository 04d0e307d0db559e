//! The `cma` transport: one-sided copies between processes by cross-memory attach.

mod gate;
mod iface;
mod process;

use std::sync::Arc;

use rustix::process::{PTracer, set_ptracer};
use ucs::Result;
use ucs::config::{Settings, Table};

use crate::host::Host;
use crate::{Component, Evidence, Iface, IfaceEnv, MemoryDomain};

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
    }
}

fn open(settings: &Settings) -> Result<Arc<dyn MemoryDomain>> {
    if settings.read::<Config>()?.allow_ptrace {
        // Fails only without Yama, and then there is nothing to lift.
        let _ = set_ptracer(PTracer::Any);
    }
    let host = Host::this()?;
    Ok(Arc::new(Domain { host }))
}

struct Domain {
    host: Host,
}

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        vec!["memory".into()]
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(iface::Cma::new(self.host, env.secret)?))
    }
}
