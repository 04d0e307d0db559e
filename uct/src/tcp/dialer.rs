//! The connecting end of a handshake. It races a peer's routes, the best with a head start.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ucs::{Result, Status};

use super::config::TcpConfig;
use super::socket::Socket;
use super::tcp_info;
use super::watcher::{Owner, Watcher};
use super::wire::{Greeting, Secret, WELCOME};
use crate::{Interest, Link};

/// How long a route may stay without a connection before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(40);
/// The same for a route that is connected: most likely the peer is just busy.
const CONNECTED_HEAD_START: Duration = Duration::from_millis(500);

/// Whom a dialer wants.
#[derive(Clone, Copy)]
pub struct Target {
    /// What the peer must greet with. Any listener will do if there is none.
    pub identity: Option<u64>,
    pub secret: Secret,
    /// The local address to connect from.
    pub from: Option<SocketAddr>,
}

pub struct Dialer {
    pub token: u64,
    link: Link,
    target: Target,
    untried: VecDeque<SocketAddr>,
    /// Best first.
    attempts: Vec<Attempt>,
    /// Whether the only route left is known to be the right one, and may be told the secret.
    decided: bool,
    retries: usize,
    last_start: Instant,
    last_look: Instant,
    /// What to report if no route is left.
    failure: Status,
    /// Each route that has failed, and why.
    reasons: Vec<(SocketAddr, String)>,
}

struct Attempt {
    socket: Socket,
    to: SocketAddr,
    started: Instant,
    connected: bool,
    secret_sent: bool,
    /// The peer's greeting, then its verdict.
    answer: [u8; Greeting::LEN + 1],
    heard: usize,
}

enum Step {
    Waiting,
    Identified,
    Welcomed,
}

impl Dialer {
    pub fn start(
        link: Link,
        token: u64,
        target: Target,
        routes: impl IntoIterator<Item = SocketAddr>,
        watcher: &mut Watcher,
        config: &TcpConfig,
    ) -> Result<Self> {
        let now = Instant::now();
        let mut dialer = Self {
            token,
            link,
            target,
            untried: routes.into_iter().collect(),
            attempts: Vec::new(),
            decided: target.identity.is_none(),
            retries: config.max_conn_retries.get(),
            last_start: now,
            last_look: now,
            failure: Status::Unreachable,
            reasons: Vec::new(),
        };
        dialer.try_next(now, watcher, config)?;
        Ok(dialer)
    }

    /// Fails only for a local reason, such as a lack of descriptors.
    fn try_next(&mut self, now: Instant, watcher: &mut Watcher, config: &TcpConfig) -> Result<()> {
        while let Some(to) = self.untried.pop_front() {
            let socket = Socket::new(to, config)?;
            if let Some(from) = self.target.from {
                socket.bind(from)?;
            }
            let mut attempt = Attempt {
                socket,
                to,
                started: now,
                connected: false,
                secret_sent: false,
                answer: [0; _],
                heard: 0,
            };
            let started = attempt.socket.connect(to);
            match started.and_then(|()| attempt.speak(&self.target, self.decided)) {
                Ok(()) => {
                    watcher.watch(&attempt.socket, Owner::Link(self.link), attempt.interest())?;
                    self.attempts.push(attempt);
                    self.last_start = now;
                    break;
                }
                Err(cause) => self.note_failure(&attempt, cause),
            }
        }
        Ok(())
    }

    /// Takes every attempt as far as it goes. Returns the socket once the peer has welcomed it.
    pub fn advance(
        &mut self,
        now: Instant,
        watcher: &mut Watcher,
        config: &TcpConfig,
    ) -> Result<Option<Socket>, Status> {
        self.last_look = now;
        let mut index = 0;
        while let Some(attempt) = self.attempts.get_mut(index) {
            let step = attempt.step(&self.target, self.decided).and_then(|step| {
                if attempt.silence(now) >= config.timeout() {
                    return Err(Status::PeerTimeout);
                }
                let watched =
                    watcher.watch(&attempt.socket, Owner::Link(self.link), attempt.interest());
                watched.map(|()| step).map_err(|error| error.status())
            });
            match step {
                Ok(Step::Welcomed) => return Ok(Some(self.attempts.remove(index).socket)),
                Ok(Step::Identified) if !self.decided => {
                    let winner = self.attempts.remove(index);
                    self.cancel(watcher);
                    self.attempts.push(winner);
                    (self.decided, index) = (true, 0);
                }
                Ok(_) => index += 1,
                Err(cause) => self.drop_attempt(index, cause, watcher),
            }
        }
        while !self.untried.is_empty() && now >= self.next_start().unwrap_or(now) {
            if let Err(error) = self.try_next(now, watcher, config) {
                self.failure = error.status();
            }
        }
        if self.attempts.is_empty() {
            Err(self.failure)
        } else {
            Ok(None)
        }
    }

    fn drop_attempt(&mut self, index: usize, cause: Status, watcher: &mut Watcher) {
        let attempt = self.attempts.remove(index);
        watcher.forget(&attempt.socket);
        self.note_failure(&attempt, cause);
        // The right peer drops a handshake that we were too slow to finish.
        if cause == Status::ConnectionReset && attempt.heard == Greeting::LEN && self.retries > 0 {
            self.retries -= 1;
            self.cancel(watcher);
            self.untried.push_back(attempt.to);
            self.decided = true;
        }
    }

    /// What became of each route.
    pub fn report(&self) -> String {
        let line = |(to, why): &(SocketAddr, String)| format!("tcp to {to}: {why}");
        self.reasons.iter().map(line).collect::<Vec<_>>().join("; ")
    }

    fn note_failure(&mut self, attempt: &Attempt, cause: Status) {
        let why = match cause {
            Status::VersionMismatch => Greeting::complaint(&attempt.answer[..attempt.heard]),
            Status::Unreachable if attempt.heard > 0 => "another worker answers there".into(),
            Status::Unreachable => "nothing listens there, or no route leads there".into(),
            Status::PeerTimeout => "no answer; check firewalls and UCX_NET_DEVICES".into(),
            other => other.to_string(),
        };
        ucs::debug!("tcp: no link through {}: {why}", attempt.to);
        self.reasons.retain(|(to, _)| *to != attempt.to);
        self.reasons.push((attempt.to, why));
        // What a stranger at a worker's address speaks says nothing about the worker.
        let stranger = cause == Status::VersionMismatch && self.target.identity.is_some();
        if !stranger && !matches!(cause, Status::Unreachable | Status::ConnectionReset) {
            self.failure = cause;
        }
    }

    /// When the head start of the latest attempt ends, if there is one.
    fn next_start(&self) -> Option<Instant> {
        let connected = self.attempts.last()?.connected;
        Some(
            self.last_start
                + if connected {
                    CONNECTED_HEAD_START
                } else {
                    HEAD_START
                },
        )
    }

    /// When to call [`advance`](Self::advance) even if no socket is ready.
    pub fn due(&self, config: &TcpConfig) -> Option<Instant> {
        if self.attempts.is_empty() {
            return Some(self.last_start);
        }
        let time_outs = self.attempts.iter().map(|attempt| {
            if attempt.connected {
                self.last_look + config.timeout() / 10
            } else {
                attempt.started + config.timeout()
            }
        });
        time_outs
            .chain(self.next_start().filter(|_| !self.untried.is_empty()))
            .min()
    }

    /// Gives up every route.
    pub fn cancel(&mut self, watcher: &mut Watcher) {
        self.untried.clear();
        for attempt in self.attempts.drain(..) {
            watcher.forget(&attempt.socket);
        }
    }

    pub fn socket_addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        let attempt = self.attempts.first()?;
        Some((attempt.socket.local_address()?, attempt.to))
    }
}

impl Attempt {
    /// For how long the peer's host has not answered. Its worker may take as long as it likes.
    fn silence(&self, now: Instant) -> Duration {
        if self.connected {
            tcp_info::silence(self.socket.as_fd())
        } else {
            now.saturating_duration_since(self.started)
        }
    }

    fn interest(&self) -> Interest {
        if self.connected {
            Interest::Read
        } else {
            Interest::ReadWrite
        }
    }

    /// Sends what is due. A connected socket always has room for these few bytes.
    fn speak(&mut self, target: &Target, decided: bool) -> Result<(), Status> {
        if !self.connected {
            self.connected = self.socket.write(&Greeting::encode(0))? > 0;
        }
        if self.connected && decided && !self.secret_sent {
            self.secret_sent = self.socket.write(&target.secret)? > 0;
        }
        Ok(())
    }

    fn step(&mut self, target: &Target, decided: bool) -> Result<Step, Status> {
        let spoken = self.speak(target, decided);
        // Even if the peer has hung up, what it said tells why.
        match self.socket.read(&mut self.answer[self.heard..]) {
            Ok(len) => self.heard += len,
            Err(cause) => return spoken.and(Err(cause)),
        }
        let identity = Greeting::decode(&self.answer[..self.heard])?;
        if target
            .identity
            .zip(identity)
            .is_some_and(|(wanted, found)| wanted != found)
        {
            return Err(Status::Unreachable);
        }
        match self.answer[..self.heard].get(Greeting::LEN) {
            Some(&WELCOME) if self.secret_sent => Ok(Step::Welcomed),
            Some(_) => Err(Status::AccessDenied),
            None if identity.is_some() => spoken.map(|()| Step::Identified),
            None => spoken.map(|()| Step::Waiting),
        }
    }
}
