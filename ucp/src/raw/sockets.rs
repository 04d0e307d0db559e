//! The interfaces that reach socket addresses, which open when a listener or a client needs them.

use std::net::SocketAddr;

use ucs::{Result, Status, slab::Key};
use uct::{Component, IfaceId};

use super::engine::Engine;

/// How many ports are tried for one that is free on every transport.
const PORT_ATTEMPTS: usize = 16;

/// A listener on each transport that serves its address.
pub(super) type Sockets = Vec<(IfaceId, Key)>;

impl Engine {
    /// The transport's interface, opened now if `UCX_TLS` left it out.
    pub(super) fn socket_iface(&mut self, component: &Component) -> Result<IfaceId> {
        let mut ifaces = self.core.ifaces.iter();
        if let Some(iface) = ifaces.find(|iface| iface.name == component.name) {
            return Ok(iface.id);
        }
        let domain = (component.open)(self.core.context.settings())?;
        self.open(component.name, 0, domain, false)
    }

    /// Listens at one port on every transport that can. Returns the address that they got.
    pub(super) fn listen_on_all(
        &mut self,
        address: SocketAddr,
        cookie: u64,
    ) -> Result<(Sockets, SocketAddr)> {
        let attempts = if address.port() == 0 {
            PORT_ATTEMPTS
        } else {
            1
        };
        for _ in 1..attempts {
            match self.listen_once(address, cookie) {
                Err(why) if why.status() == Status::Busy => {}
                result => return result,
            }
        }
        self.listen_once(address, cookie)
    }

    fn listen_once(&mut self, mut at: SocketAddr, cookie: u64) -> Result<(Sockets, SocketAddr)> {
        let (mut sockets, mut refusal) = (Sockets::new(), None);
        for component in self.core.context.socket_transports.clone() {
            let iface = self.socket_iface(component);
            match iface.and_then(|iface| Ok((iface, self.net[iface].listen(at, cookie)?))) {
                Ok((iface, (key, bound))) => {
                    sockets.push((iface, key));
                    at = bound;
                }
                // Some of our clients would reach whoever has the port.
                Err(why) if why.status() == Status::Busy => {
                    self.unlisten_all(sockets);
                    return Err(why);
                }
                Err(why) => {
                    ucs::debug!("not listening on {at} with {}: {why}", component.name);
                    refusal.get_or_insert(why);
                }
            }
        }
        match refusal {
            Some(why) if sockets.is_empty() => Err(why),
            _ => Ok((sockets, at)),
        }
    }

    pub(super) fn unlisten_all(&mut self, sockets: Sockets) {
        for (iface, key) in sockets {
            self.net[iface].unlisten(key);
        }
    }
}
