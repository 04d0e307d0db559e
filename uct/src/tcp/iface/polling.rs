//! Decides which open links to visit, and when.

use std::mem;
use std::time::{Duration, Instant};

use ucs::Status;

use super::{State, TcpIface};
use crate::tcp::connection::Connection;
use crate::tcp::outbound::Outbound;
use crate::tcp::socket::Socket;
use crate::tcp::spares::{GATHER, Spares};
use crate::{Link, Readiness, Sent, Sink};

/// The time after a fruitless read in which no other is made. A read holds the socket's lock, which the
/// next packet needs, so reading more often finds nothing sooner. It only delays other transports.
const READ_GAP: Duration = Duration::from_nanos(600);

impl TcpIface {
    /// Runs one sending operation, which is told whether it is the link's first of this round.
    #[inline]
    pub(super) fn sending(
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
        self.next_read = None;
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
        if sent.1 > GATHER || connection.outbound.blocked {
            self.shared.stay.forgo();
        }
        connection.undrained |= sent.0 == Sent::Queued;
        let needs_visit = connection.undrained || connection.outbound.blocked;
        if needs_visit && !connection.hot && !mem::replace(&mut connection.listed, true) {
            self.unflushed.push(link);
        }
        Ok(sent)
    }

    #[inline(never)]
    pub(super) fn serve_links(&mut self, sink: &mut dyn Sink) -> usize {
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
        if self.next_read.is_some_and(|due| Instant::now() < due) {
            return events;
        }
        self.shared.stay.begin(Instant::now);
        // Backwards, because a link that ends leaves the list.
        for index in (0..self.hot.len()).rev() {
            events += self.serve(self.hot[index], true, sink);
        }
        self.shared.stay.end(Instant::now);
        self.next_read = (events == 0).then(|| Instant::now() + READ_GAP);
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

    pub(super) fn link_ready(&mut self, link: Link, readiness: Readiness, sink: &mut dyn Sink) {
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
    pub(super) fn cool(&mut self, is_quiet: impl Fn(&mut Connection) -> bool) {
        self.hot.retain(|&link| match self.links.get_mut(link) {
            Some(State::Open(connection)) => {
                !is_quiet(connection) || connection.cool(link, &mut self.shared.watcher).is_err()
            }
            _ => false,
        });
    }

    /// Looks for silent hosts, often enough to find one within the time-out.
    pub(super) fn audit(&mut self, now: Instant) {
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

    #[cold]
    pub(super) fn end(&mut self, link: Link, cause: Status, sink: &mut dyn Sink) {
        self.hot.retain(|&hot| hot != link);
        let token = match self.links.remove(link) {
            Some(State::Open(connection)) => {
                self.shared.watcher.forget(&connection.socket);
                connection.socket.finish();
                connection.token
            }
            Some(State::Dialing(dialer)) => {
                sink.remark(dialer.token, &dialer.report());
                dialer.token
            }
            None => return,
        };
        sink.closed(token, cause);
    }
}
