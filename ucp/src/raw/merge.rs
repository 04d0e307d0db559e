//! Moves a pair of endpoints that spoke at once from two one-way links to one link.
//!
//! One link is cheaper to poll, and lets an answer reuse the cache line of its question. Neither
//! end waits for the other: the end with the lower identity has its transport deliver the two links
//! in order, and then invites the peer over. The idle link stays, as it holds claim words.

use ucs::slab::Key;

use super::endpoint::Links;
use super::engine::{Core, Engine};
use super::wire::id;

impl Engine {
    /// Invites the peer to the link that we send on, if that is this end's part.
    pub(super) fn invite(&mut self, key: Key) {
        if let Some(endpoint) = self.core.endpoints.get(key)
            && let (Some(ours), Some(theirs)) = (endpoint.route, endpoint.spare)
            && endpoint.pair.is_some_and(|(peer, _)| self.net.id() < peer)
            && ours.iface == theirs.iface
            && self.net[ours.iface].follow(theirs.link, ours.link)
        {
            self.core.endpoints[key].links = Links::Merged;
            self.core.tell(key, id::INVITE, 0, &[]);
        }
    }

    /// Moves to the peer's link. No message may be under way.
    #[cold]
    pub(super) fn move_over(&mut self, key: Key) {
        let endpoint = &mut self.core.endpoints[key];
        let (Some(ours), Some(theirs)) = (endpoint.route, endpoint.spare) else {
            return;
        };
        // Each end looks for claim words where they were before.
        let iface = &self.net[ours.iface];
        endpoint.claims.board = iface.board(ours.link);
        endpoint.their_board = iface.board(theirs.link);
        (endpoint.route, endpoint.spare) = (Some(theirs), Some(ours));
        endpoint.links = Links::Merged;
    }
}

impl Core {
    pub fn invited(&mut self, key: Key) {
        let endpoint = &mut self.endpoints[key];
        let routes = endpoint.route.zip(endpoint.spare);
        if endpoint.links == Links::Crossed && routes.is_some_and(|(a, b)| a.iface == b.iface) {
            endpoint.links = Links::Invited;
            self.stir(key);
        }
    }
}
