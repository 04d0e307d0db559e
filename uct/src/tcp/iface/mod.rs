//! The interface: its links, and the calls that it answers.

mod opening;
mod polling;

use std::any::Any;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use ucs::slab::{Key, Slab};
use ucs::{Result, Status};

use super::address::{Address, Route};
use super::connection::{Connection, Shared};
use super::dialer::{Dialer, Target};
use super::inbound::SCRATCH;
use super::linger::Linger;
use super::lobby::{Door, Lobby};
use super::spares::Spares;
use super::stay::Stay;
use super::watcher::{Owner, Watcher};
use super::wire::{Frame, MAX_WHOLE};
use super::{Domain, cost};
use crate::{
    Activity, Attr, Caps, Cost, Iface, IfaceEnv, Link, MemoryTypes, Readiness, Rest, Scope, Sent,
    Sink, Worker,
};

const MAX_SOCKETS_PER_DEVICE: usize = 8;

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
    /// When the hot links are next read, if they had nothing last time and none has sent since.
    next_read: Option<Instant>,
    shared: Shared,
    lobby: Lobby,
    linger: Linger,
    /// When a handshake, or a link with unanswered bytes, next needs a look.
    handshakes_due: Option<Instant>,
    audit_due: Option<Instant>,
    /// Whether a link may have written since the last audit.
    wrote: bool,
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
            next_read: None,
            shared: Shared {
                watcher: Watcher::new(env.registrar),
                stay: Stay::default(),
                spares: Spares::new(),
                scratch: vec![0; SCRATCH].into(),
            },
            lobby: Lobby::new(&domain.config),
            linger: Linger::new(domain.config.timeout()),
            handshakes_due: None,
            audit_due: None,
            wrote: false,
            domain,
        };
        iface.open_ports()?;
        Ok(iface)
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
            cost: cost::over(None, &self.domain.config),
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        let peer = Address::decode(address)?;
        let routes = peer.routes_from(self.domain.host, &self.domain.devices)?;
        let route = routes.first().filter(|_| peer.host != self.domain.host);
        Ok(cost::over(route, &self.domain.config))
    }

    fn ways(&self, address: &[u8]) -> Vec<(Vec<u8>, Cost)> {
        let Domain {
            config,
            host,
            devices,
        } = &*self.domain;
        let Ok(peer) = Address::decode(address) else {
            return Vec::new();
        };
        let way = |route: &Route| {
            let routes = vec![*route];
            let cost = cost::over((peer.host != *host).then_some(route), config);
            (Address { routes, ..peer }.encode(), cost)
        };
        // Each device gets its first socket before any gets a second.
        let routes = peer.separate_routes(*host, devices);
        let rounds = 0..config
            .sockets_per_device
            .get()
            .clamp(1, MAX_SOCKETS_PER_DEVICE);
        rounds.flat_map(|_| routes.iter().map(way)).collect()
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

    fn is_dormant(&self) -> bool {
        self.links.is_empty()
            && self.hot.is_empty()
            && self.unflushed.is_empty()
            && !self.lobby.is_busy()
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
            self.linger.poll(now, &mut self.shared.spares);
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
        for link in self.links.keys().collect::<Vec<_>>() {
            self.close(link);
        }
        self.linger.wait(
            self.domain.config.handshake_timeout(),
            &mut self.shared.spares,
        );
    }
}

fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
