//! An open link, and how it is polled.
//!
//! A link that has moved bytes lately is *hot*: progress reads it directly. The others are *cold*
//! and wait in the worker's epoll set.

use std::os::fd::AsFd;
use std::time::Duration;

use ucs::{Result, Status};

use super::inbound::{Delivery, Inbound};
use super::outbound::Outbound;
use super::socket::Socket;
use super::spares::Spares;
use super::stay::Stay;
use super::tcp_info;
use super::watcher::{Owner, Watcher};
use crate::{Interest, Link, Sink};

/// After this many fruitful reads a hot link leaves the epoll set, which would otherwise be told
/// of every packet. A worker that sleeps between messages never gets there.
const UNWATCH_AFTER: u32 = 16;

/// What the links of an interface share.
pub struct Shared {
    pub watcher: Watcher,
    pub spares: Spares,
    pub stay: Stay,
    pub scratch: Box<[u8]>,
}

pub struct Connection {
    pub socket: Socket,
    pub token: u64,
    pub outbound: Outbound,
    inbound: Inbound,
    pub hot: bool,
    /// The progress round of the last send.
    pub round: u64,
    /// Whether the sink is owed a `drained`.
    pub undrained: bool,
    /// Whether the link is on the interface's list of those to flush.
    pub listed: bool,
    /// Why nothing more can be sent. The link ends once what has arrived is delivered.
    pub broken: Option<Status>,
    /// Fruitful reads since it turned hot.
    reads: u32,
    /// The reads and writes at the last look, and the writes that the peer is known to have.
    seen: (u32, u32),
    confirmed: u32,
    /// Whether the kernel has been told to probe the peer more often.
    probing: bool,
}

impl Connection {
    pub fn new(socket: Socket, token: u64) -> Self {
        Self {
            socket,
            token,
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            hot: false,
            round: 0,
            undrained: false,
            listed: false,
            broken: None,
            reads: 0,
            seen: (0, 0),
            // The handshake was written too.
            confirmed: u32::MAX,
            probing: false,
        }
    }

    /// Writes what is queued, and tells the sink once that is all gone. Returns 1 if it did.
    #[inline]
    pub fn drain(&mut self, spares: &mut Spares, sink: &mut dyn Sink) -> usize {
        self.flush(spares);
        let drained = self.undrained && self.outbound.queued() == 0;
        if drained {
            self.undrained = false;
            sink.drained(self.token);
        }
        drained.into()
    }

    #[inline]
    pub fn flush(&mut self, spares: &mut Spares) {
        if let Err(cause) = self.outbound.flush(&self.socket, spares) {
            self.fail(cause);
        }
    }

    /// Delivers what has arrived. Returns the number of events, or why the link has ended.
    #[inline]
    pub fn receive(&mut self, shared: &mut Shared, sink: &mut dyn Sink) -> Result<usize, Status> {
        let mut to = Delivery {
            sink,
            token: self.token,
            events: 0,
            paused: false,
        };
        match self.inbound.receive(&self.socket, shared, &mut to) {
            Ok(false) => Ok(0),
            Ok(true) => {
                self.reads = self.reads.wrapping_add(1);
                if self.hot && self.reads == UNWATCH_AFTER {
                    shared.watcher.forget(&self.socket);
                }
                Ok(to.events.max(1))
            }
            Err(cause) => Err(self.broken.unwrap_or(once_open(cause))),
        }
    }

    /// Stops sending. Reading goes on to the end of what has arrived, which reports the cause.
    #[cold]
    pub fn fail(&mut self, cause: Status) -> Status {
        self.outbound = Outbound::default();
        self.undrained = false;
        self.socket.abandon();
        *self.broken.get_or_insert(once_open(cause))
    }

    /// Makes the epoll set report room only while a sender waits for it.
    pub fn rewatch(&mut self, link: Link, watcher: &mut Watcher) {
        if !self.hot
            && let Err(error) = self.cool(link, watcher)
        {
            self.fail(error.status());
        }
    }

    /// Hands the link to the epoll set.
    pub fn cool(&mut self, link: Link, watcher: &mut Watcher) -> Result<()> {
        let interest = if self.outbound.blocked {
            Interest::ReadWrite
        } else {
            Interest::Read
        };
        watcher.watch(&self.socket, Owner::Link(link), interest)?;
        (self.hot, self.reads) = (false, 0);
        Ok(())
    }

    /// Whether any byte has moved since the last call.
    pub fn was_active(&mut self) -> bool {
        let now = (self.reads, self.outbound.writes);
        std::mem::replace(&mut self.seen, now) != now
    }

    /// Fails the link if its bytes have gone unanswered for `limit`. Returns whether some are
    /// still under way. With none, the kernel's keep-alive probes take over.
    pub fn audit(&mut self, limit: Duration) -> bool {
        if self.confirmed == self.outbound.writes || self.broken.is_some() {
            return false;
        }
        if tcp_info::unacknowledged(self.socket.as_fd()) == 0 {
            self.confirmed = self.outbound.writes;
            self.stop_probing();
            return false;
        }
        if !self.probing
            && !self
                .socket
                .peer_address()
                .is_some_and(|peer| peer.ip().is_loopback())
        {
            self.probing = true;
            tcp_info::limit_backoff(self.socket.as_fd(), limit / 4);
        }
        if tcp_info::silence(self.socket.as_fd()) >= limit {
            self.fail(Status::PeerTimeout);
        }
        true
    }

    pub fn stop_probing(&mut self) {
        if std::mem::take(&mut self.probing) {
            tcp_info::limit_backoff(self.socket.as_fd(), Duration::MAX);
        }
    }
}

/// When an open link times out, the kernel reports the last routing error that it saw.
fn once_open(cause: Status) -> Status {
    match cause {
        Status::Unreachable => Status::PeerTimeout,
        other => other,
    }
}
