//! The interface: its links, and which of them progress visits.

use std::any::Any;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use ucs::slab::{Key, Slab};
use ucs::{Error, Result, Status};

use super::Domain;
use super::address::{self, Address, Route};
use super::connection::{Connection, Shared};
use super::dialer::{Dialer, Target};
use super::inbound::SCRATCH;
use super::linger::Linger;
use super::lobby::{Door, Lobby};
use super::outbound::Outbound;
use super::socket::Socket;
use super::spares::Spares;
use super::watcher::{Owner, Watcher};
use super::wire::{Frame, MAX_WHOLE};
use crate::{
    Activity, Attr, Caps, Cost, Iface, IfaceEnv, Link, MemoryTypes, Readiness, Rest, Scope, Sent,
    Sink, Worker,
};

/// Measured between two pinned processes. The sender's core runs both ends' network stacks.
const LOOPBACK: Cost = Cost {
    overhead: 2.5e-6,
    latency: 1.5e-6,
    bandwidth: 5e9,
};
/// A typical trip through two devices and a switch.
const NETWORK_LATENCY: f64 = 15e-6;
/// The payload bytes a second in one unit of [`Route::speed`], after packet headers.
const BYTES_PER_SPEED: f64 = 100e6 / 8.0 * 0.94;

enum State {
    Dialing(Box<Dialer>),
    Open(Connection),
}

pub struct TcpIface {
    domain: Arc<Domain>,
    address: Address,
    links: Slab<State>,
    /// The links that every progress call reads and flushes.
    hot: Vec<Link>,
    max_hot: usize,
    /// Links that have queued bytes since the last progress call.
    unflushed: Vec<Link>,
    /// Counts progress calls. A link's first send in a round is not held back.
    round: u64,
    shared: Shared,
    lobby: Lobby,
    linger: Linger,
    /// When a handshake, or a link with unanswered bytes, next needs a look.
    handshakes_due: Option<Instant>,
    audit_due: Option<Instant>,
    /// Whether a link may have written since the last audit.
    wrote: bool,
    process: u32,
}

impl TcpIface {
    pub fn open(domain: Arc<Domain>, env: IfaceEnv) -> Result<Self> {
        let mut iface = Self {
            address: Address {
                host: domain.host,
                identity: u64::from_ne_bytes(Worker::random()?),
                secret: env.secret,
                routes: Vec::new(),
            },
            links: Slab::new(),
            hot: Vec::with_capacity(16),
            max_hot: domain.config.max_hot_links.get(),
            unflushed: Vec::with_capacity(16),
            round: 1,
            shared: Shared {
                watcher: Watcher::new(env.registrar),
                spares: Spares::new(),
                scratch: vec![0; SCRATCH].into(),
            },
            lobby: Lobby::new(&domain.config),
            linger: Linger::new(domain.config.timeout()),
            handshakes_due: None,
            audit_due: None,
            wrote: false,
            process: std::process::id(),
            domain,
        };
        iface.open_ports()?;
        Ok(iface)
    }

    /// Listens at as many of the devices' addresses as the interface's address has room for.
    fn open_ports(&mut self) -> Result<()> {
        let (config, watcher) = (&self.domain.config, &mut self.shared.watcher);
        let door = Door::Worker {
            identity: self.address.identity,
            secret: self.address.secret,
        };
        for device in &self.domain.devices {
            let mut tries = (config.port_range.ports()).map(|port| {
                self.lobby
                    .listen((device.ip, port).into(), door, watcher, config)
            });
            let in_use = |error: &Error| error.status() == Status::Busy;
            let (key, to) = match tries.find(|tried| !tried.as_ref().is_err_and(in_use)) {
                Some(Ok(listener)) => listener,
                // An IPv6 address cannot be used until it has proved unique.
                Some(Err(error)) if error.status() == Status::InvalidAddress => continue,
                Some(Err(error)) => return Err(error),
                None => {
                    let message = format!(
                        "every port of UCX_TCP_PORT_RANGE={} is in use at {}; widen the range",
                        config.port_range, device.ip
                    );
                    return Err(Error::new(Status::Busy, message));
                }
            };
            let speed = device.speed;
            self.address.routes.push(Route { to, speed });
            if self.address.encode().len() > address::MAX_LEN {
                self.address.routes.pop();
                self.lobby.unlisten(key, watcher);
                break;
            }
        }
        Ok(())
    }

    fn start_dialing(
        &mut self,
        token: u64,
        target: Target,
        routes: impl IntoIterator<Item = SocketAddr>,
    ) -> Result<Link> {
        let (link, config) = (self.links.next_key(), &self.domain.config);
        let dialer = Dialer::start(
            link,
            token,
            target,
            routes,
            &mut self.shared.watcher,
            config,
        )?;
        self.handshakes_due = earlier(self.handshakes_due, dialer.due(config));
        Ok(self.links.insert(State::Dialing(Box::new(dialer))))
    }

    fn advance_dialer(&mut self, link: Link, now: Instant, sink: &mut dyn Sink) {
        let Some(state) = self.links.get_mut(link) else {
            return;
        };
        let State::Dialing(dialer) = state else {
            return;
        };
        let config = &self.domain.config;
        match dialer.advance(now, &mut self.shared.watcher, config) {
            Ok(None) => self.handshakes_due = earlier(self.handshakes_due, dialer.due(config)),
            Ok(Some(socket)) => {
                *state = State::Open(Connection::new(socket, dialer.token));
                self.wrote = true;
            }
            Err(cause) => self.end(link, cause, sink),
        }
    }

    fn hear_arrival(&mut self, arrival: Key, sink: &mut dyn Sink) {
        let watcher = &mut self.shared.watcher;
        let Some((socket, door)) = self.lobby.hear(arrival, watcher) else {
            return;
        };
        let listener = match door {
            Door::Worker { .. } => None,
            Door::Public(token) => Some(token),
        };
        let link = self.links.next_key();
        let mut connection =
            Connection::new(socket, sink.accepted(watcher.iface(), link, listener));
        connection.rewatch(link, watcher);
        self.links.insert(State::Open(connection));
        self.wrote = true;
    }

    #[cold]
    fn end(&mut self, link: Link, cause: Status, sink: &mut dyn Sink) {
        self.hot.retain(|&hot| hot != link);
        let token = match self.links.remove(link) {
            Some(State::Open(connection)) => {
                self.shared.watcher.forget(&connection.socket);
                connection.socket.finish();
                connection.token
            }
            Some(State::Dialing(dialer)) => dialer.token,
            None => return,
        };
        sink.closed(token, cause);
    }

    /// Runs one sending operation, which is told whether it is the link's first of this round.
    #[inline]
    fn sending(
        &mut self,
        link: Link,
        send: impl FnOnce(&mut Outbound, &Socket, &mut Spares, bool) -> Result<(Sent, usize), Status>,
    ) -> Result<(Sent, usize), Status> {
        let connection = match self.links.get_mut(link) {
            Some(State::Open(connection)) => connection,
            Some(State::Dialing(_)) => return Ok((Sent::Busy, 0)),
            None => return Err(Status::Closed),
        };
        if let Some(cause) = connection.broken {
            return Err(cause);
        }
        let first = mem::replace(&mut connection.round, self.round) != self.round;
        if first {
            self.wrote = true;
            if connection.hot {
                // A cold link hears of room from the epoll set; a hot one tries once a round.
                connection.outbound.blocked = false;
            } else if !connection.outbound.blocked && self.hot.len() < self.max_hot {
                connection.hot = true;
                self.hot.push(link);
            }
        }
        let spares = &mut self.shared.spares;
        let sent = send(&mut connection.outbound, &connection.socket, spares, first)
            .map_err(|cause| connection.fail(cause))?;
        connection.undrained |= sent.0 == Sent::Queued;
        let needs_visit = connection.undrained || connection.outbound.blocked;
        if needs_visit && !connection.hot && !mem::replace(&mut connection.listed, true) {
            self.unflushed.push(link);
        }
        Ok(sent)
    }

    #[inline(never)]
    fn serve_links(&mut self, sink: &mut dyn Sink) -> usize {
        let mut events = 0;
        for link in self.unflushed.drain(..) {
            if let Some(State::Open(connection)) = self.links.get_mut(link) {
                connection.listed = false;
                if !connection.outbound.blocked || connection.outbound.queued() == 0 {
                    events += connection.drain(&mut self.shared.spares, sink);
                }
                connection.rewatch(link, &mut self.shared.watcher);
            }
        }
        // Backwards, because a link that ends leaves the list.
        for index in (0..self.hot.len()).rev() {
            events += self.serve(self.hot[index], true, sink);
        }
        events
    }

    #[inline]
    fn serve(&mut self, link: Link, readable: bool, sink: &mut dyn Sink) -> usize {
        let Some(State::Open(connection)) = self.links.get_mut(link) else {
            return 0;
        };
        let drained = connection.drain(&mut self.shared.spares, sink);
        if !readable {
            return drained;
        }
        match connection.receive(&mut self.shared, sink) {
            Ok(events) => drained + events,
            Err(cause) => {
                self.end(link, cause, sink);
                1
            }
        }
    }

    fn link_ready(&mut self, link: Link, readiness: Readiness, sink: &mut dyn Sink) {
        let Some(State::Open(connection)) = self.links.get_mut(link) else {
            return self.advance_dialer(link, Instant::now(), sink);
        };
        if readiness.writable {
            connection.outbound.blocked = false;
            self.wrote = true;
        }
        if !connection.hot && self.hot.len() < self.max_hot {
            connection.hot = true;
            self.hot.push(link);
        }
        self.serve(link, readiness.readable, sink);
        if let Some(State::Open(connection)) = self.links.get_mut(link)
            && readiness.writable
        {
            if connection.hot {
                self.shared.watcher.forget(&connection.socket);
            }
            connection.rewatch(link, &mut self.shared.watcher);
        }
    }

    /// Hands the hot links that `is_quiet` picks to the epoll set. One that it refuses stays hot.
    fn cool(&mut self, is_quiet: impl Fn(&mut Connection) -> bool) {
        self.hot.retain(|&link| match self.links.get_mut(link) {
            Some(State::Open(connection)) => {
                !is_quiet(connection) || connection.cool(link, &mut self.shared.watcher).is_err()
            }
            _ => false,
        });
    }

    fn expire_handshakes(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.lobby.resume(now, &mut self.shared.watcher);
        for arrival in self.lobby.overdue(now) {
            // It may be this worker that was slow.
            self.hear_arrival(arrival, sink);
            self.lobby.dismiss(arrival, &mut self.shared.watcher);
        }
        self.handshakes_due = self.lobby.due();
        let mut overdue = Vec::new();
        for (link, state) in self.links.iter() {
            if let State::Dialing(dialer) = state {
                match dialer.due(&self.domain.config) {
                    Some(due) if due <= now => overdue.push(link),
                    due => self.handshakes_due = earlier(self.handshakes_due, due),
                }
            }
        }
        for link in overdue {
            self.advance_dialer(link, now, sink);
        }
    }

    /// Looks for silent hosts, often enough to find one within the time-out.
    fn audit(&mut self, now: Instant) {
        let timeout = self.domain.config.timeout();
        let period = timeout / 10;
        if self.audit_due.take_if(|due| now >= *due).is_some() {
            self.wrote = false;
            for (_, state) in self.links.iter_mut() {
                if let State::Open(connection) = state {
                    self.wrote |= connection.audit(timeout - period);
                }
            }
        }
        if self.wrote {
            self.audit_due.get_or_insert(now + period);
        }
    }

    fn cost(&self, route: Option<&Route>) -> Cost {
        let mut cost = LOOPBACK;
        if let Some(route) = route {
            cost.latency = NETWORK_LATENCY;
            cost.bandwidth = cost.bandwidth.min(f64::from(route.speed) * BYTES_PER_SPEED);
        }
        if let Some(limit) = self.domain.config.max_bw.value() {
            cost.bandwidth = cost.bandwidth.min(limit.bytes_per_second().max(1.0));
        }
        cost
    }
}

impl Iface for TcpIface {
    fn attr(&self) -> Attr {
        Attr {
            caps: Caps::MESSAGES | Caps::SOCKETS,
            scope: Scope::Network,
            max_whole: MAX_WHOLE,
            remote_memory: MemoryTypes::NONE,
            local_memory: MemoryTypes::NONE,
            cost: self.cost(None),
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        let peer = Address::decode(address)?;
        let routes = peer.routes_from(self.domain.host, &self.domain.devices)?;
        Ok(self.cost(routes.first().filter(|_| peer.host != self.domain.host)))
    }

    fn connect(&mut self, address: &[u8], token: u64) -> Result<Link> {
        let peer = Address::decode(address)?;
        let routes = peer.routes_from(self.domain.host, &self.domain.devices)?;
        let target = Target {
            identity: Some(peer.identity),
            secret: peer.secret,
            from: None,
        };
        self.start_dialing(token, target, routes.iter().map(|route| route.to))
    }

    fn close(&mut self, link: Link) {
        self.hot.retain(|&hot| hot != link);
        match self.links.remove(link) {
            Some(State::Open(connection)) => self.linger.add(connection, &mut self.shared),
            Some(State::Dialing(mut dialer)) => dialer.cancel(&mut self.shared.watcher),
            None => {}
        }
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> Activity {
        self.round += 1;
        let idle = self.hot.is_empty() && self.unflushed.is_empty();
        Activity {
            events: if idle { 0 } else { self.serve_links(sink) },
            watch: self.links.len() > self.hot.len() || self.lobby.is_busy(),
        }
    }

    fn ready(&mut self, source: u32, readiness: Readiness, sink: &mut dyn Sink) {
        match self.shared.watcher.owner(source) {
            Some(Owner::Link(link)) => self.link_ready(link, readiness, sink),
            Some(Owner::Arrival(arrival)) => self.hear_arrival(arrival, sink),
            Some(Owner::Listener(listener)) => {
                self.lobby
                    .accept(listener, Instant::now(), &mut self.shared.watcher);
                self.handshakes_due = earlier(self.handshakes_due, self.lobby.due());
            }
            None => {}
        }
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.cool(|connection| !connection.was_active());
        if self.handshakes_due.is_some_and(|due| now >= due) {
            self.expire_handshakes(now, sink);
        }
        if self.linger.due().is_some_and(|due| now >= due) {
            self.linger.poll(now, &mut self.shared);
        }
        self.audit(now);
    }

    fn arm(&mut self) -> Rest {
        self.round += 1;
        let mut has_news = false;
        for &link in self.hot.iter().chain(&self.unflushed) {
            if let Some(State::Open(connection)) = self.links.get_mut(link) {
                connection.flush(&mut self.shared.spares);
                connection.rewatch(link, &mut self.shared.watcher);
                has_news |= connection.undrained && connection.outbound.queued() == 0;
            }
        }
        if has_news {
            return Rest::Busy;
        }
        self.cool(|_| true);
        if !self.hot.is_empty() {
            return Rest::Busy;
        }
        let now = Instant::now();
        self.audit(now);
        let due = earlier(
            earlier(self.handshakes_due, self.audit_due),
            self.linger.due(),
        );
        due.map_or(Rest::Idle, |due| {
            Rest::For(due.saturating_duration_since(now))
        })
    }

    fn send(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        let frame = |len| Frame::Message { len, id, word };
        let (parts, len) = ([header, payload], header.len() + payload.len());
        if len <= MAX_WHOLE {
            self.sending(link, |outbound, socket, spares, first| {
                let sent = outbound.whole(socket, spares, frame(len), parts, first)?;
                Ok((sent, if sent == Sent::Busy { 0 } else { payload.len() }))
            })
        } else if header.len() <= MAX_WHOLE {
            self.sending(link, |outbound, socket, spares, _| {
                outbound.cut(socket, spares, frame(header.len()), parts)
            })
        } else {
            Err(Status::ExceedsLimit)
        }
    }

    fn send_body(&mut self, link: Link, bytes: &[u8]) -> Result<(Sent, usize), Status> {
        self.sending(link, |outbound, socket, spares, _| {
            outbound.body(socket, spares, bytes)
        })
    }

    fn settle(&mut self, link: Link, rest: &[u8]) -> usize {
        let settled = self.sending(link, |outbound, _, spares, _| {
            let len = outbound.settle(spares, rest);
            Ok((if len > 0 { Sent::Queued } else { Sent::Done }, len))
        });
        settled.map_or(0, |(_, len)| len)
    }

    fn push(&mut self) {
        self.round += 1;
        for &link in self.hot.iter().chain(&self.unflushed) {
            if let Some(State::Open(connection)) = self.links.get_mut(link)
                && !connection.outbound.blocked
            {
                connection.flush(&mut self.shared.spares);
            }
        }
    }

    fn listen(&mut self, address: SocketAddr, token: u64) -> Result<(Key, SocketAddr)> {
        let (watcher, config) = (&mut self.shared.watcher, &self.domain.config);
        self.lobby
            .listen(address, Door::Public(token), watcher, config)
    }

    fn unlisten(&mut self, listener: Key) {
        self.lobby.unlisten(listener, &mut self.shared.watcher);
    }

    fn dial(&mut self, to: SocketAddr, local: Option<SocketAddr>, token: u64) -> Result<Link> {
        let target = Target {
            identity: None,
            secret: [0; _],
            from: local,
        };
        self.start_dialing(token, target, [to])
    }

    fn detach(&mut self, link: Link) -> Option<Box<dyn Any + Send>> {
        let State::Open(connection) = self.links.get(link)? else {
            return None;
        };
        self.shared.watcher.forget(&connection.socket);
        self.hot.retain(|&hot| hot != link);
        Some(Box::new(self.links.remove(link)?))
    }

    fn attach(&mut self, detached: Box<dyn Any + Send>, token: u64) -> Result<Link> {
        let Ok(State::Open(mut connection)) = detached.downcast().map(|state| *state) else {
            return Err(Status::InvalidParam.into());
        };
        let link = self.links.next_key();
        connection.cool(link, &mut self.shared.watcher)?;
        (connection.token, connection.round, connection.listed) = (token, 0, true);
        self.unflushed.push(link);
        self.wrote = true;
        Ok(self.links.insert(State::Open(connection)))
    }

    fn socket_addresses(&self, link: Link) -> Option<(SocketAddr, SocketAddr)> {
        match self.links.get(link)? {
            State::Dialing(dialer) => dialer.socket_addresses(),
            State::Open(Connection { socket, .. }) => {
                socket.local_address().zip(socket.peer_address())
            }
        }
    }
}

impl Drop for TcpIface {
    fn drop(&mut self) {
        // A forked child shares the sockets and the epoll set with their owner.
        if self.process != std::process::id() {
            return;
        }
        for link in self.links.keys().collect::<Vec<_>>() {
            self.close(link);
        }
        self.linger
            .wait(self.domain.config.handshake_timeout(), &mut self.shared);
    }
}

fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
