//! Connections by socket address.
//!
//! The client sends `DIAL` and then waits. The server answers `ACCEPT` or `REJECT` on that socket,
//! which then carries everything. If the client is on its host, it says `MOVED` instead, and
//! `JOIN`s over shared memory with the ticket from `DIAL`.

use std::any::Any;
use std::fmt;
use std::net::SocketAddr;

use ucs::{Error, Result, Status, slab::Key};
use uct::{Caps, IfaceId, Message, Scope};
use zerocopy::IntoBytes;

use super::endpoint::{Phase, Route};
use super::engine::{Chore, Core, Engine};
use super::wire::{self, id};
use super::{EndpointId, Event, ListenerId};

/// What a client said about itself.
pub(super) struct Caller {
    ticket: u64,
    client_id: Option<u64>,
    address: Vec<u8>,
}

/// A client that waits for an answer. Any engine may give it; dropping this resets the client.
pub struct ConnectionRequest {
    caller: Caller,
    sockets: (SocketAddr, SocketAddr),
    link: Box<dyn Any + Send>,
}

impl ConnectionRequest {
    /// Where the client connected from.
    pub fn client_address(&self) -> SocketAddr {
        self.sockets.1
    }

    /// The number that the client chose to send.
    pub fn client_id(&self) -> Option<u64> {
        self.caller.client_id
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionRequest({})", self.client_address())
    }
}

impl Engine {
    /// The interface that has sockets, opened now if `UCX_TLS` left it out.
    fn sockets(&mut self) -> Result<IfaceId> {
        if let Some(iface) = self
            .core
            .ifaces
            .iter()
            .find(|iface| iface.attr.caps.contains(Caps::SOCKETS))
        {
            return Ok(iface.id);
        }
        let mut components = self
            .core
            .context
            .transports()
            .iter()
            .map(|transport| transport.component);
        let component = components
            .find(|component| component.sockets)
            .ok_or(Status::Unsupported)?;
        let domain = (component.open)(self.core.context.settings())?;
        self.open(component.name, domain, false)
    }

    /// Accepts clients at a socket address. Returns the address that it got.
    pub fn listen(&mut self, address: SocketAddr, cookie: u64) -> Result<(ListenerId, SocketAddr)> {
        let iface = self.sockets()?;
        let (key, address) = self.net[iface].listen(address, cookie)?;
        self.core.listeners.push((key, cookie));
        Ok((ListenerId(key), address))
    }

    /// Stops listening. No further event carries the listener's cookie.
    pub fn unlisten(&mut self, listener: ListenerId) {
        let Some(place) = self
            .core
            .listeners
            .iter()
            .position(|known| known.0 == listener.0)
        else {
            return;
        };
        let (key, cookie) = self.core.listeners.swap_remove(place);
        self.sockets()
            .into_iter()
            .for_each(|iface| self.net[iface].unlisten(key));
        self.core
            .events
            .retain_rare(|event| !matches!(event, Event::Connection(owner, _) if *owner == cookie));
        let callers = self
            .core
            .paths
            .iter()
            .filter(|(_, path)| path.listener == Some(cookie));
        for path in callers.map(|(key, _)| key).collect::<Vec<_>>() {
            self.core.drop_path(path);
        }
        self.settle();
    }

    /// Connects to a listener. Operations may be posted at once, and a flush completes when the
    /// server has accepted.
    pub fn dial(
        &mut self,
        to: SocketAddr,
        local: Option<SocketAddr>,
        client_id: Option<u64>,
    ) -> Result<EndpointId> {
        let (iface, ticket) = (self.sockets()?, u64::from_ne_bytes(uct::Worker::random()?));
        let link = self.net[iface].dial(to, local, self.core.paths.next_key().to_bits())?;
        let route = self.core.add_path(iface, link);
        let key = self.core.add_endpoint(route, Phase::Dialing(ticket));
        let unbound = SocketAddr::new(std::net::Ipv4Addr::UNSPECIFIED.into(), 0);
        let endpoint = &mut self.core.endpoints[key];
        (endpoint.owned, endpoint.sockets) = (
            true,
            self.net[iface]
                .socket_addresses(link)
                .or(Some((unbound, to))),
        );
        self.core.tickets.insert(ticket, key);
        let dial = wire::Dial {
            client_id: client_id.unwrap_or(0),
            has_client_id: client_id.is_some().into(),
        };
        let address = self.address(false);
        self.core
            .tell(key, id::DIAL, ticket, &[dial.as_bytes(), &address]);
        self.settle();
        Ok(EndpointId(key))
    }

    /// Takes a client's link out of this worker, and reports it.
    pub(super) fn announce(&mut self, path: Key, caller: Caller) {
        let Some(path) = self.core.paths.remove(path) else {
            return;
        };
        let iface = &mut self.net[path.iface];
        let (Some(cookie), Some(sockets), Some(link)) = (
            path.listener,
            iface.socket_addresses(path.link),
            iface.detach(path.link),
        ) else {
            return iface.close(path.link);
        };
        let request = ConnectionRequest {
            caller,
            sockets,
            link,
        };
        match Self::id_of(&request.caller.address) {
            Ok(_) => self
                .core
                .events
                .push(Event::Connection(cookie, Box::new(request))),
            Err(why) => {
                ucs::warn!("turning away the client at {}: {why}", sockets.1);
                self.turn_away(request.link, id::REJECT, wire::encode(Err(why.status())));
            }
        }
    }

    /// Sends a client one last message on its socket. A new link has room for it.
    fn turn_away(&mut self, link: Box<dyn Any + Send>, id: u8, word: u64) {
        let Ok(iface) = self.sockets() else { return };
        if let Ok(link) = self.net[iface].attach(link, 0) {
            let _ = self.net[iface].send_short(link, id, word, &[]);
            self.net[iface].close(link);
        }
    }

    /// Makes the endpoint to a client.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        let ConnectionRequest {
            caller,
            sockets,
            link,
        } = request;
        let mut survey = self.survey(&caller.address)?;
        let (route, answer) = match self.open_route(&mut survey, Scope::Host) {
            Some(route) => {
                self.turn_away(link, id::MOVED, 0);
                (route, id::JOIN)
            }
            None => {
                let iface = self.sockets()?;
                let link = self.net[iface].attach(link, self.core.paths.next_key().to_bits())?;
                (self.core.add_path(iface, link), id::ACCEPT)
            }
        };
        let key = self.core.add_endpoint(route, Phase::Open);
        let endpoint = &mut self.core.endpoints[key];
        (endpoint.owned, endpoint.sockets) = (true, Some(sockets));
        self.acquaint(key, survey);
        let address = self.address(false);
        self.core.tell(key, answer, caller.ticket, &[&address]);
        self.settle();
        Ok(EndpointId(key))
    }

    /// Fails the client's endpoint with [`Status::Rejected`].
    pub fn reject(&mut self, request: ConnectionRequest) {
        self.turn_away(
            request.link,
            id::REJECT,
            wire::encode(Err(Status::Rejected)),
        );
        self.rouse();
    }
}

impl Core {
    pub fn dialed(&mut self, path: Key, message: Message<'_>) -> Result<()> {
        let (dial, address) = wire::split::<wire::Dial>(message.bytes)?;
        let client_id = (dial.has_client_id != 0).then_some(dial.client_id);
        let caller = Caller {
            ticket: message.word,
            client_id,
            address: address.to_vec(),
        };
        self.chores.push_back(Chore::Announce(path, caller));
        Ok(())
    }

    pub fn joined(&mut self, route: Route, message: Message<'_>) -> Result<()> {
        let gone = || {
            Error::new(
                Status::Closed,
                "a server answered a client that has been closed",
            )
        };
        let key = self.tickets.remove(&message.word).ok_or_else(gone)?;
        self.take_over(key, route, message.bytes);
        Ok(())
    }

    /// The server's answer on the client's socket.
    pub fn server_answered(&mut self, key: Key, message: Message<'_>) -> Result<(), Status> {
        let endpoint = &mut self.endpoints[key];
        let Phase::Dialing(ticket) = endpoint.phase else {
            return Err(Status::Protocol);
        };
        match message.id {
            id::ACCEPT => {
                endpoint.phase = Phase::Open;
                self.tickets.remove(&ticket);
                self.chores
                    .push_back(Chore::Meet(key, message.bytes.to_vec()));
            }
            id::MOVED => {
                endpoint
                    .route
                    .take()
                    .into_iter()
                    .for_each(|route| self.drop_path(route.path));
                self.expect_join(key);
            }
            id::REJECT => self.fail(
                key,
                wire::decode(message.word).err().unwrap_or(Status::Rejected),
            ),
            _ => return Err(Status::Protocol),
        }
        Ok(())
    }
}
