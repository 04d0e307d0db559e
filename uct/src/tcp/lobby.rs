//! The accepting end of a handshake: listening sockets, and arrivals that have proved nothing yet.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::slab::{Key, Slab};
use ucs::{Result, Status};

use super::config::TcpConfig;
use super::socket::Socket;
use super::watcher::{Owner, Watcher};
use super::wire::{DENIED, Greeting, Secret, WELCOME};
use crate::Interest;

/// The most connections accepted for one event.
const MAX_ACCEPTS: usize = 32;
/// An arrival keeps its place at least this long when others are waiting for it.
const GRACE: Duration = Duration::from_millis(100);
/// How long listeners go unwatched when there is no room, so that the worker does not spin.
const PAUSE: Duration = Duration::from_millis(20);

/// Whom a listening socket admits.
#[derive(Clone, Copy)]
pub enum Door {
    /// Peers that hold the interface's address.
    Worker { identity: u64, secret: Secret },
    /// Anybody, on behalf of the listener with this token.
    Public(u64),
}

struct Listener {
    socket: Socket,
    door: Door,
}

struct Arrival {
    socket: Socket,
    listener: Key,
    since: Instant,
    /// The peer's greeting, then the secret.
    request: [u8; Greeting::LEN + size_of::<Secret>()],
    heard: usize,
}

pub struct Lobby {
    listeners: Slab<Listener>,
    arrivals: Slab<Arrival>,
    max_arrivals: usize,
    patience: Duration,
    paused_until: Option<Instant>,
}

impl Lobby {
    pub fn new(config: &TcpConfig) -> Self {
        Self {
            listeners: Slab::new(),
            arrivals: Slab::new(),
            max_arrivals: config.max_pending.get().max(1),
            patience: config.handshake_timeout(),
            paused_until: None,
        }
    }

    /// Whether a handshake is under way.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.arrivals.is_empty()
    }

    pub fn listen(
        &mut self,
        address: SocketAddr,
        door: Door,
        watcher: &mut Watcher,
        config: &TcpConfig,
    ) -> Result<(Key, SocketAddr)> {
        let (socket, bound) = Socket::listen(address, config)?;
        watcher.watch(
            &socket,
            Owner::Listener(self.listeners.next_key()),
            Interest::Read,
        )?;
        Ok((self.listeners.insert(Listener { socket, door }), bound))
    }

    pub fn unlisten(&mut self, key: Key, watcher: &mut Watcher) {
        let Some(listener) = self.listeners.remove(key) else {
            return;
        };
        watcher.forget(&listener.socket);
        // Frees the port even if a forked child holds the socket.
        listener.socket.abandon();
        for arrival in self.select(|arrival| arrival.listener == key) {
            self.dismiss(arrival, watcher);
        }
    }

    /// Greets the connections that wait at a listener.
    pub fn accept(&mut self, key: Key, now: Instant, watcher: &mut Watcher) {
        for _ in 0..MAX_ACCEPTS {
            let crowded = self.arrivals.len() >= self.max_arrivals;
            if crowded && !self.evict(now, watcher) {
                return self.pause(now, watcher);
            }
            let Some(listener) = self.listeners.get(key) else {
                return;
            };
            match listener.socket.accept() {
                Ok(socket) => self.greet(socket, key, listener.door, now, watcher),
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(cause) => {
                    if !self.evict(now, watcher) {
                        ucs::warn_once!("{}", ucs::Error::os("accept a TCP connection", cause));
                        return self.pause(now, watcher);
                    }
                }
            }
        }
    }

    fn greet(
        &mut self,
        socket: Socket,
        listener: Key,
        door: Door,
        now: Instant,
        watcher: &mut Watcher,
    ) {
        let identity = match door {
            Door::Worker { identity, .. } => identity,
            Door::Public(_) => 0,
        };
        let owner = Owner::Arrival(self.arrivals.next_key());
        if socket.write(&Greeting::encode(identity)) == Ok(Greeting::LEN)
            && watcher.watch(&socket, owner, Interest::Read).is_ok()
        {
            self.arrivals.insert(Arrival {
                socket,
                listener,
                since: now,
                request: [0; _],
                heard: 0,
            });
        }
    }

    /// Reads what an arrival has sent. Returns its socket, still watched, once it is welcome.
    pub fn hear(&mut self, key: Key, watcher: &mut Watcher) -> Option<(Socket, Door)> {
        let arrival = self.arrivals.get_mut(key)?;
        let door = self.listeners.get(arrival.listener)?.door;
        match arrival.step(door) {
            Ok(true) => return Some((self.arrivals.remove(key)?.socket, door)),
            Ok(false) => {}
            Err(cause) => {
                ucs::debug!(
                    "tcp: turned {:?} away: {cause}",
                    arrival.socket.peer_address()
                );
                self.dismiss(key, watcher);
            }
        }
        None
    }

    pub fn dismiss(&mut self, key: Key, watcher: &mut Watcher) {
        if let Some(arrival) = self.arrivals.remove(key) {
            watcher.forget(&arrival.socket);
            arrival.socket.finish();
        }
    }

    /// Drops the oldest arrival if it has had its chance. A real peer then connects again.
    fn evict(&mut self, now: Instant, watcher: &mut Watcher) -> bool {
        let oldest = self
            .arrivals
            .iter()
            .map(|(key, arrival)| (arrival.since, key))
            .min();
        let stale = oldest.filter(|&(since, _)| now >= since + GRACE);
        stale.map(|(_, key)| self.dismiss(key, watcher)).is_some()
    }

    fn pause(&mut self, now: Instant, watcher: &mut Watcher) {
        self.paused_until = Some(now + PAUSE);
        for (_, listener) in self.listeners.iter() {
            watcher.forget(&listener.socket);
        }
    }

    /// Watches the listeners again if their pause is over.
    pub fn resume(&mut self, now: Instant, watcher: &mut Watcher) {
        if self.paused_until.take_if(|until| now >= *until).is_none() {
            return;
        }
        for (key, listener) in self.listeners.iter() {
            if watcher
                .watch(&listener.socket, Owner::Listener(key), Interest::Read)
                .is_err()
            {
                self.paused_until = Some(now + PAUSE);
            }
        }
    }

    /// The arrivals whose time is up.
    pub fn overdue(&self, now: Instant) -> Vec<Key> {
        self.select(|arrival| now >= arrival.since + self.patience)
    }

    /// When a pause or an arrival's time ends.
    pub fn due(&self) -> Option<Instant> {
        let ends = self
            .arrivals
            .iter()
            .map(|(_, arrival)| arrival.since + self.patience);
        ends.chain(self.paused_until).min()
    }

    fn select(&self, wanted: impl Fn(&Arrival) -> bool) -> Vec<Key> {
        let chosen = self.arrivals.iter().filter(|(_, arrival)| wanted(arrival));
        chosen.map(|(key, _)| key).collect()
    }
}

impl Arrival {
    /// Returns whether the peer has been welcomed.
    fn step(&mut self, door: Door) -> Result<bool, Status> {
        self.heard += self.socket.read(&mut self.request[self.heard..])?;
        Greeting::decode(&self.request[..self.heard])?;
        if self.heard < self.request.len() {
            return Ok(false);
        }
        if let Door::Worker { secret, .. } = door {
            // Takes the same time wherever the first difference is.
            let pairs = secret.iter().zip(&self.request[Greeting::LEN..]);
            if pairs.fold(0, |differences, (ours, theirs)| differences | ours ^ theirs) != 0 {
                self.socket.write(&[DENIED])?;
                return Err(Status::AccessDenied);
            }
        }
        match self.socket.write(&[WELCOME])? {
            0 => Err(Status::NoMemory),
            _ => Ok(true),
        }
    }
}
