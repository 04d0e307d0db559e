//! The `self` transport: links from a worker to itself.

mod iface;

use std::sync::Arc;

use ucs::Result;

use crate::{Component, Evidence, Iface, IfaceEnv, MemoryDomain};

pub(crate) static COMPONENT: Component = Component {
    name: "self",
    aliases: &["loopback"],
    sockets: false,
    evidence: Evidence::Hardware("x86-64 hosts"),
    tables: &[],
    open: |_| Ok(Arc::new(Domain)),
};

struct Domain;

impl MemoryDomain for Domain {
    fn devices(&self) -> Vec<String> {
        vec!["memory".into()]
    }

    fn is_local(&self) -> bool {
        true
    }

    fn open_iface(self: Arc<Self>, env: IfaceEnv) -> Result<Box<dyn Iface>> {
        Ok(Box::new(iface::Loopback::new(&env)))
    }
}
