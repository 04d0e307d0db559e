//! A server's answer to a client that it accepts: on the client's socket, or on a faster lane.
//!
//! A network that both ends have may still not join them. So the server keeps the socket, and says
//! nothing on it, until the new link has taken `JOIN`. If that link fails first, the pair stays.

use std::any::Any;

use ucs::{Result, Status, slab::Key};
use uct::{Component, Scope, Sent};

use super::endpoint::{Phase, Route};
use super::engine::{Chore, Core, Engine};
use super::survey::{Reach, Survey, typical_time};
use super::wire::id;

/// A client's link to a listener, while it belongs to no worker. Dropping it resets the client.
pub(super) struct Socket {
    pub component: &'static Component,
    pub link: Box<dyn Any + Send>,
}

/// What an endpoint in [`Phase::Joining`] keeps.
pub(super) struct Joining {
    socket: Socket,
    ticket: u64,
}

impl Engine {
    /// Makes the endpoint to a client, and answers it.
    pub(super) fn answer_client(
        &mut self,
        socket: Socket,
        ticket: u64,
        mut survey: Survey,
    ) -> Result<Key> {
        if let Some(route) = self.open_route(&mut survey, |lane| lane.attr.scope <= Scope::Host) {
            let key = self.answer_on(route, id::JOIN, ticket, survey)?;
            // Last, so that the client always has a link on which to notice our death.
            self.turn_away(socket, id::MOVED, 0);
            return Ok(key);
        }
        let iface = self.socket_iface(socket.component)?;
        let own = typical_time(&self.core.ifaces[iface.index()].attr);
        let faster = self.open_route(
            &mut survey,
            |Reach {
                 iface: it, attr, ..
             }| {
                attr.scope == Scope::Network && *it != iface && typical_time(attr) < own
            },
        );
        let Some(route) = faster else {
            let route = self.attach(socket)?;
            return self.answer_on(route, id::ACCEPT, ticket, survey);
        };
        let key = self.core.add_endpoint(route, Phase::Joining);
        self.core.joining.insert(key, Joining { socket, ticket });
        // They come once the network is known to work.
        survey.one_sided.clear();
        survey.cards.clear();
        survey.messages.retain(|lane| lane.iface == route.iface);
        self.acquaint_new(key, survey)?;
        self.core.endpoints[key].owned = true;
        self.settle();
        Ok(key)
    }

    fn answer_on(&mut self, route: Route, answer: u8, ticket: u64, survey: Survey) -> Result<Key> {
        let key = self.core.add_endpoint(route, Phase::Open);
        self.acquaint_new(key, survey)?;
        self.core.endpoints[key].owned = true;
        let address = self.address(false);
        self.core.tell(key, answer, ticket, &[&address]);
        self.settle();
        Ok(key)
    }

    fn attach(&mut self, socket: Socket) -> Result<Route> {
        let iface = self.socket_iface(socket.component)?;
        let link = self.net[iface].attach(socket.link, self.core.paths.next_key().to_bits())?;
        let route = self.core.add_path(iface, link);
        self.core.paths[route.path].dialed = true;
        Ok(route)
    }

    /// Sends a client one last message on its socket. A new link has room for it.
    pub(super) fn turn_away(&mut self, socket: Socket, id: u8, word: u64) {
        if let Ok(iface) = self.socket_iface(socket.component)
            && let Ok(link) = self.net[iface].attach(socket.link, 0)
        {
            let _ = self.net[iface].send_short(link, id, word, &[]);
            self.net[iface].close(link);
        }
    }

    /// Returns false while the new link is busy, as it is until it has connected.
    #[cold]
    pub(super) fn say_join(&mut self, key: Key, route: Route) -> bool {
        let (ticket, address) = (self.core.joining[&key].ticket, self.address(false));
        match self.net[route.iface].send_short(route.link, id::JOIN, ticket, &address) {
            // A link that has failed is about to be reported.
            Ok(Sent::Busy) | Err(_) => return false,
            Ok(_) => self.net[route.iface].push(),
        }
        if let Some((joining, client)) = self.core.stop_joining(key) {
            self.turn_away(joining.socket, id::MOVED, 0);
            self.meet(key, &client);
        }
        true
    }

    /// Accepts the client on its socket after all.
    pub(super) fn stay(&mut self, key: Key, failed: &'static str, cause: Status) {
        let Some((Joining { socket, ticket }, client)) = self.core.stop_joining(key) else {
            return;
        };
        let name = socket.component.name;
        let result = self.attach(socket).and_then(|route| {
            self.core.paths[route.path].endpoint = Some(key);
            let endpoint = &mut self.core.endpoints[key];
            // Nothing else has been sent, and the client takes nothing before this.
            (endpoint.route, endpoint.controls) = (Some(route), Default::default());
            let reason = format!("{failed} cannot connect: {}", endpoint.failure(cause));
            endpoint.remark = None;
            // Neither end should wait for that network again.
            let address = self.address_of(|it| it.attr.scope < Scope::Network || it.name == name);
            self.core.tell(key, id::ACCEPT, ticket, &[&address]);
            self.core.fall_back(key, failed, reason);
            let survey = self.survey(&client)?;
            self.acquaint(key, survey)
        });
        if let Err(error) = result {
            self.core.give_up(key, &error);
        }
    }
}

impl Core {
    /// Opens the endpoint. Returns what it kept, and its client's address.
    fn stop_joining(&mut self, key: Key) -> Option<(Joining, Vec<u8>)> {
        let joining = self.joining.remove(&key)?;
        let endpoint = &mut self.endpoints[key];
        endpoint.phase = Phase::Open;
        Some((joining, endpoint.peer.as_ref()?.address.clone()))
    }

    /// The new link has ended before it took `JOIN`.
    pub fn join_failed(&mut self, key: Key, cause: Status) {
        if let Some(route) = self.endpoints[key].route.take() {
            let name = self.ifaces[route.iface.index()].name;
            self.chores.push_back(Chore::Stay(key, name, cause));
        }
    }
}
