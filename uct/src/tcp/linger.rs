//! Closed links whose last bytes have not reached the peer's host.
//!
//! Closing a socket that has unread bytes, or gets some later, resets the connection, and the
//! kernel then discards what it has not sent. So the socket stays open until all is acknowledged.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ucs::Status;

use super::connection::{Connection, Shared};
use super::outbound::Outbound;
use super::socket::Socket;
use super::spares::Spares;
use super::tcp_info;

/// No event tells of an acknowledgement, so the sockets are polled: ever more rarely, within
/// these bounds, while nothing moves.
const MIN_PAUSE: Duration = Duration::from_micros(200);
const MAX_PAUSE: Duration = Duration::from_millis(100);
const MAX_READS: usize = 256;

struct Closing {
    socket: Socket,
    outbound: Outbound,
    finished: bool,
    undelivered: usize,
}

pub struct Linger {
    closing: Vec<Closing>,
    timeout: Duration,
    last_poll: Instant,
    last_headway: Instant,
}

impl Linger {
    pub fn new(timeout: Duration) -> Self {
        let now = Instant::now();
        Self {
            closing: Vec::new(),
            timeout,
            last_poll: now,
            last_headway: now,
        }
    }

    pub fn add(&mut self, mut connection: Connection, shared: &mut Shared) {
        connection.stop_probing();
        shared.watcher.forget(&connection.socket);
        self.keep(connection.socket, connection.outbound, &mut shared.spares);
    }

    /// Takes a socket that nothing watches.
    pub fn keep(&mut self, socket: Socket, outbound: Outbound, spares: &mut Spares) {
        let mut closing = Closing {
            socket,
            outbound,
            finished: false,
            undelivered: 0,
        };
        if closing.step(spares, self.timeout) == Ok(true) {
            self.closing.push(closing);
            self.last_headway = Instant::now();
            self.last_poll = self.last_headway;
        }
    }

    /// When to [`poll`](Self::poll) next.
    pub fn due(&self) -> Option<Instant> {
        let stalled = self.last_poll - self.last_headway;
        let pause = (stalled / 8).clamp(MIN_PAUSE, MAX_PAUSE);
        (!self.closing.is_empty()).then(|| self.last_poll + pause)
    }

    pub fn poll(&mut self, now: Instant, spares: &mut Spares) {
        self.last_poll = now;
        self.closing.retain_mut(|closing| {
            let before = closing.undelivered;
            let stays = closing.step(spares, self.timeout) == Ok(true);
            if closing.undelivered < before {
                self.last_headway = now;
            }
            stays
        });
    }

    /// Blocks until everything is delivered, or no peer has taken a byte for `patience`.
    pub fn wait(&mut self, patience: Duration, spares: &mut Spares) {
        while let Some(due) = self.due().filter(|&due| due < self.last_headway + patience) {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            self.poll(Instant::now(), spares);
        }
    }
}

impl Closing {
    /// Returns whether the socket is still needed.
    fn step(&mut self, spares: &mut Spares, timeout: Duration) -> Result<bool, Status> {
        self.outbound.flush(&self.socket, spares)?;
        if !self.finished && self.outbound.queued() == 0 {
            self.socket.finish();
            self.finished = true;
        }
        // The end of the peer's stream means that it has closed too, and wants nothing more.
        let mut unwanted = [0; 16 << 10];
        for _ in 0..MAX_READS {
            if self.socket.read(&mut unwanted)? == 0 {
                break;
            }
        }
        let in_kernel = tcp_info::unacknowledged(self.socket.as_fd());
        self.undelivered = self.outbound.queued() + in_kernel.saturating_sub(self.finished.into());
        Ok(self.undelivered > 0 && tcp_info::silence(self.socket.as_fd()) < timeout)
    }
}
