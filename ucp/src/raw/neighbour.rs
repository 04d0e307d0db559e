//! Holds direct access to the process that the messages come from.
//!
//! A peer says in its address and its keys where its memory is, and we then copy with our own
//! rights. If it could name any process, it could have us write anywhere in our own.

use ucs::{Status, slab::Key};
use uct::Scope;

use super::engine::Engine;

impl Engine {
    /// Whether the system says that each of an endpoint's message links leads to this process.
    pub(super) fn check_neighbour(&self, endpoint: Key, process: u32) -> Result<(), Status> {
        let endpoint = self.core.endpoints.get(endpoint).ok_or(Status::Closed)?;
        let routes = [Some(endpoint.route.ok_or(Status::Closed)?), endpoint.spare];
        routes.into_iter().flatten().try_for_each(|route| {
            let scope = self.core.ifaces[route.iface.index()].attr.scope;
            match self.net[route.iface].process(route.link) {
                Some(found) if found == process => Ok(()),
                Some(_) => Err(Status::AccessDenied),
                None if scope == Scope::Network => Err(Status::Unreachable),
                // The link is not connected yet.
                None => Err(Status::Busy),
            }
        })
    }
}
