//! Holds direct access to the process that the messages come from.
//!
//! A peer says in its address and its keys where its memory is, and we then copy with our own
//! rights. If it could name any process, it could have us write anywhere in our own.

use ucs::{Status, slab::Key};
use uct::{Link, Scope};

use super::endpoint::Lane;
use super::engine::Engine;

impl Engine {
    /// [`check_neighbour`](Self::check_neighbour) for the process of a lane's link, if it has one.
    #[inline]
    pub(super) fn check_lane(&mut self, key: Key, lane: usize, link: Link) -> Result<(), Status> {
        let endpoint = &self.core.endpoints[key];
        let paths = Some([endpoint.route, endpoint.spare].map(|route| Some(route?.path)));
        let Lane {
            iface, vouched_by, ..
        } = endpoint.lanes[lane];
        if vouched_by != paths
            && let Some(process) = self.net[iface].process(link)
        {
            self.check_neighbour(key, process)?;
            self.core.endpoints[key].lanes[lane].vouched_by = paths;
        }
        Ok(())
    }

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
