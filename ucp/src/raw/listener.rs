//! Connections by socket address.
//!
//! The client sends `DIAL` and then waits. The server answers `ACCEPT` or `REJECT` on that socket,
//! which then carries everything. If the client is on its host, it says `MOVED` instead, and
//! `JOIN`s over shared memory with the ticket from `DIAL`.
//!
//! With a [key](super::challenge), the two first exchange `HAIL`s and then `PROOF`s.

use std::any::Any;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use ucs::{Error, Result, Status, slab::Key};
use uct::{Caps, IfaceId, Message, Scope};

use super::admission::complain;
use super::challenge::SharedKey;
use super::endpoint::Phase;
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
    _counted: Arc<()>,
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
    pub(super) fn sockets(&mut self) -> Result<IfaceId> {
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
        let shared = SharedKey::load(&self.core.context.config.listener_key_file)?;
        let iface = self.sockets()?;
        let (key, address) = self.net[iface].listen(address, cookie)?;
        (self.core.admission.keys).extend(shared.map(|shared| (cookie, shared)));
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
        self.core.admission.keys.remove(&cookie);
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
            _counted: Arc::clone(&self.core.admission.waiting),
        };
        let others = Arc::strong_count(&self.core.admission.waiting) - 2;
        let room = (others < self.core.context.config.max_waiting_clients.get()).then_some(());
        let full = || {
            let text = "too many wait; accept them sooner, or raise UCX_LISTENER_MAX_WAITING";
            Error::new(Status::Rejected, text)
        };
        match Self::id_of(&request.caller.address).and(room.ok_or_else(full)) {
            Ok(()) => self
                .core
                .events
                .push(Event::Connection(cookie, Box::new(request))),
            Err(why) => {
                complain(format_args!("the client at {}: {why}", sockets.1));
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
            ..
        } = request;
        let mut survey = self.survey(&caller.address)?;
        let (route, answer, socket) = match self.open_route(&mut survey, Scope::Host) {
            Some(route) => (route, id::JOIN, Some(link)),
            None => {
                let iface = self.sockets()?;
                let link = self.net[iface].attach(link, self.core.paths.next_key().to_bits())?;
                (self.core.add_path(iface, link), id::ACCEPT, None)
            }
        };
        let key = self.core.add_endpoint(route, Phase::Open);
        self.acquaint_new(key, survey)?;
        let endpoint = &mut self.core.endpoints[key];
        (endpoint.owned, endpoint.sockets) = (true, Some(sockets));
        let address = self.address(false);
        self.core.tell(key, answer, caller.ticket, &[&address]);
        self.settle();
        // Last, so that the client always has a link on which to notice our death.
        if let Some(socket) = socket {
            self.turn_away(socket, id::MOVED, 0);
        }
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
}
