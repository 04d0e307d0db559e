//! Connections by socket address.
//!
//! The client sends `DIAL` and then waits. The server answers `ACCEPT` or `REJECT` on that socket,
//! which then carries everything. If a faster lane leads to the client, it says `MOVED` instead,
//! and [`JOIN`s](super::joining) there with the ticket from `DIAL`.
//!
//! With a [key](super::challenge), the two first exchange `HAIL`s and then `PROOF`s.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use ucs::{Error, Result, Status, slab::Key};
use uct::Message;

use super::admission::complain;
use super::challenge::SharedKey;
use super::engine::{Chore, Core, Engine};
use super::joining::Socket;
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
    socket: Socket,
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
    /// Accepts clients at a socket address. Returns the address that it got.
    pub fn listen(&mut self, address: SocketAddr, cookie: u64) -> Result<(ListenerId, SocketAddr)> {
        let shared = SharedKey::load(&self.core.context.config.listener_key_file)?;
        let (sockets, address) = self.listen_on_all(address, cookie)?;
        (self.core.admission.keys).extend(shared.map(|shared| (cookie, shared)));
        let key = self.core.listeners.insert((sockets, cookie));
        Ok((ListenerId(key), address))
    }

    /// Stops listening. No further event carries the listener's cookie.
    pub fn unlisten(&mut self, listener: ListenerId) {
        let Some((sockets, cookie)) = self.core.listeners.remove(listener.0) else {
            return;
        };
        self.core.admission.keys.remove(&cookie);
        self.unlisten_all(sockets);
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
        let name = self.core.ifaces[path.iface.index()].name;
        let mut components = self.core.context.socket_transports.iter();
        let iface = &mut self.net[path.iface];
        let (Some(&component), Some(cookie), Some(sockets), Some(link)) = (
            components.find(|component| component.name == name),
            path.listener,
            iface.socket_addresses(path.link),
            iface.detach(path.link),
        ) else {
            return iface.close(path.link);
        };
        let request = ConnectionRequest {
            caller,
            sockets,
            socket: Socket { component, link },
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
                self.turn_away(request.socket, id::REJECT, wire::encode(Err(why.status())));
            }
        }
    }

    /// Makes the endpoint to a client.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        let survey = self.survey(&request.caller.address)?;
        let key = self.answer_client(request.socket, request.caller.ticket, survey)?;
        self.core.endpoints[key].sockets = Some(request.sockets);
        Ok(EndpointId(key))
    }

    /// Fails the client's endpoint with [`Status::Rejected`].
    pub fn reject(&mut self, request: ConnectionRequest) {
        self.turn_away(
            request.socket,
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
