//! A listener's client, until the server has answered. [`listener`](super::listener) has the steps.

use std::net::{Ipv4Addr, SocketAddr};

use ucs::{Error, Result, Status, slab::Key};
use uct::Message;
use zerocopy::IntoBytes;

use super::EndpointId;
use super::challenge::{Challenge, Nonce, Role, SharedKey};
use super::endpoint::{Phase, Route};
use super::engine::{Chore, Core, Engine};
use super::wire::{self, id};

/// A client that waits for its server. Its link leads to no endpoint meanwhile, so that whoever
/// answers can send nothing else.
pub(super) struct Call {
    pub endpoint: Key,
    to: SocketAddr,
    local: Option<SocketAddr>,
    /// The place of its transport among the context's.
    transport: usize,
    key: Option<SharedKey>,
    /// What `DIAL` carries.
    request: Vec<u8>,
    step: Step,
}

/// What was sent last.
enum Step {
    Hail(Nonce),
    Proof(Box<Challenge>),
    Dial,
}

impl Engine {
    /// Connects to a listener. Operations may be posted at once, and a flush completes when the
    /// server has accepted.
    pub fn dial(
        &mut self,
        to: SocketAddr,
        local: Option<SocketAddr>,
        client_id: Option<u64>,
    ) -> Result<EndpointId> {
        let key = SharedKey::load(&self.core.context.config.listener_key_file)?;
        let ticket = u64::from_ne_bytes(uct::Worker::random()?);
        let (transport, route) = self.open_socket(0, to, local)?;
        let endpoint = self.core.add_endpoint(route, Phase::Dialing(ticket));
        self.core.endpoints[endpoint].owned = true;
        let dial = wire::Dial {
            client_id: client_id.unwrap_or(0),
            has_client_id: client_id.is_some().into(),
        };
        let call = Call {
            endpoint,
            to,
            local,
            transport,
            key,
            request: [dial.as_bytes(), &self.address(false)].concat(),
            step: Step::Dial,
        };
        self.core.tickets.insert(ticket, call);
        self.begin_call(ticket, route);
        self.settle();
        Ok(EndpointId(endpoint))
    }

    /// Dials with the first transport, from the one at the place `first` on, that has a way there.
    fn open_socket(
        &mut self,
        first: usize,
        to: SocketAddr,
        local: Option<SocketAddr>,
    ) -> Result<(usize, Route)> {
        let (mut refusal, components) = (None, self.core.context.socket_transports.clone());
        for (place, component) in components.into_iter().enumerate().skip(first) {
            let (iface, token) = (self.socket_iface(component), self.core.paths.next_key());
            match iface.and_then(|it| Ok((it, self.net[it].dial(to, local, token.to_bits())?))) {
                Ok((iface, link)) => return Ok((place, self.core.add_path(iface, link))),
                Err(why) => {
                    ucs::debug!("not dialing {to} with {}: {why}", component.name);
                    refusal.get_or_insert(why);
                }
            }
        }
        Err(refusal.unwrap_or_else(|| Status::Unreachable.into()))
    }

    fn begin_call(&mut self, ticket: u64, route: Route) {
        let core = &mut self.core;
        let Some(call) = core.tickets.get_mut(&ticket) else {
            return;
        };
        let (key, endpoint) = (call.endpoint, &mut core.endpoints[call.endpoint]);
        let unbound = SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), 0);
        let sockets = self.net[route.iface].socket_addresses(route.link);
        (endpoint.route, endpoint.sockets) = (Some(route), sockets.or(Some((unbound, call.to))));
        let path = &mut core.paths[route.path];
        (path.endpoint, path.ticket) = (None, Some(ticket));
        match call.key.as_ref().map(|_| uct::Worker::random()) {
            None => core.send_dial(ticket),
            Some(Ok(nonce)) => {
                call.step = Step::Hail(nonce);
                core.tell(key, id::HAIL, 0, &[&nonce]);
            }
            Some(Err(error)) => core.give_up(key, &error),
        }
    }

    /// Starts over on a new socket, after skipping that many transports.
    pub(super) fn redial(&mut self, ticket: u64, skip: usize) {
        let Some(call) = self.core.tickets.get(&ticket) else {
            return;
        };
        let endpoint = call.endpoint;
        match self.open_socket(call.transport + skip, call.to, call.local) {
            Ok((transport, route)) => {
                let call = self.core.tickets.entry(ticket);
                call.and_modify(|call| call.transport = transport);
                self.begin_call(ticket, route);
            }
            // What the earlier transport found says more than the lack of a later one.
            Err(_) if skip > 0 => self.core.end(endpoint, Status::Unreachable),
            Err(error) => self.core.give_up(endpoint, &error),
        }
    }
}

impl Core {
    /// A client's socket has reached no listener.
    pub fn nobody_answered(&mut self, ticket: u64) {
        if let Some(call) = self.tickets.get(&ticket) {
            self.hang_up(call.endpoint);
            self.chores.push_back(Chore::Redial(ticket, 1));
        }
    }

    fn send_dial(&mut self, ticket: u64) {
        if let Some(call) = self.tickets.get_mut(&ticket) {
            call.step = Step::Dial;
            let (key, request) = (call.endpoint, call.request.clone());
            self.tell(key, id::DIAL, ticket, &[&request]);
        }
    }

    /// A server's first message on a faster lane.
    pub fn joined(&mut self, route: Route, message: Message<'_>) -> Result<()> {
        let gone = || {
            let text = "a server answered a client that has been closed";
            Error::new(Status::Closed, text)
        };
        let call = self.tickets.remove(&message.word).ok_or_else(gone)?;
        self.endpoints[call.endpoint].remark = None;
        self.take_over(call.endpoint, route, message.bytes);
        Ok(())
    }

    /// A message on a client's socket.
    pub fn server_answered(&mut self, path: Key, ticket: u64, message: Message<'_>) {
        let Some(call) = self.tickets.get_mut(&ticket) else {
            return;
        };
        let key = call.endpoint;
        let denied = |text: &str| Error::new(Status::AccessDenied, text);
        match (message.id, &call.step) {
            (id::HAIL, Step::Hail(ours))
                if let (Some(shared), Ok(theirs)) = (&call.key, message.bytes.try_into()) =>
            {
                let challenge = shared.challenge(ours, theirs);
                let proof = challenge.proof(Role::Client);
                call.step = Step::Proof(Box::new(challenge));
                self.tell(key, id::PROOF, 0, &[&proof]);
            }
            (id::PROOF, Step::Proof(challenge)) => {
                match challenge.is_met(Role::Server, message.bytes) {
                    true => self.send_dial(ticket),
                    false => {
                        self.give_up(key, &denied("it lacks the key in UCX_LISTENER_KEY_FILE"))
                    }
                }
            }
            (id::ACCEPT, Step::Dial) => {
                self.tickets.remove(&ticket);
                let endpoint = &mut self.endpoints[key];
                (endpoint.phase, endpoint.remark) = (Phase::Open, None);
                let path = &mut self.paths[path];
                (path.endpoint, path.ticket, path.dialed) = (Some(key), None, true);
                self.chores
                    .push_back(Chore::Meet(key, message.bytes.to_vec()));
            }
            (id::MOVED, Step::Dial) => {
                self.hang_up(key);
                self.expect_join(key);
            }
            (id::AGAIN, _) => {
                self.hang_up(key);
                self.chores.push_back(Chore::Redial(ticket, 0));
            }
            (id::REJECT, step) => {
                let error = match (wire::decode(message.word), step) {
                    (Err(Status::AccessDenied), Step::Dial) => {
                        denied("it requires a key; name the file in UCX_LISTENER_KEY_FILE")
                    }
                    (Err(Status::AccessDenied), Step::Hail(_)) => denied(
                        "it has no key; set UCX_LISTENER_KEY_FILE at both ends or at neither",
                    ),
                    (Err(Status::AccessDenied), Step::Proof(_)) => {
                        denied("its key differs from the one in UCX_LISTENER_KEY_FILE")
                    }
                    (verdict, _) => verdict.err().unwrap_or(Status::Rejected).into(),
                };
                self.give_up(key, &error);
            }
            _ => self.give_up(key, &Status::Protocol.into()),
        }
    }

    /// Closes a client's socket, with whatever was left to say on it.
    fn hang_up(&mut self, key: Key) {
        let endpoint = &mut self.endpoints[key];
        (endpoint.controls, endpoint.doom) = Default::default();
        if let Some(route) = endpoint.route.take() {
            self.drop_path(route.path);
        }
    }
}
