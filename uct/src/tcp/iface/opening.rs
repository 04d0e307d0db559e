//! Opens the interface's ports, and turns handshakes into links.

use std::net::SocketAddr;
use std::time::Instant;

use ucs::{Error, Result, Status, slab::Key};

use super::{State, TcpIface, earlier};
use crate::tcp::address::{self, Route};
use crate::tcp::connection::Connection;
use crate::tcp::dialer::{Dialer, Target};
use crate::tcp::lobby::Door;
use crate::{Link, Sink};

impl TcpIface {
    /// Listens at as many of the devices' addresses as the interface's address has room for.
    pub(super) fn open_ports(&mut self) -> Result<()> {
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

    pub(super) fn start_dialing(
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

    pub(super) fn advance_dialer(&mut self, link: Link, now: Instant, sink: &mut dyn Sink) {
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

    pub(super) fn hear_arrival(&mut self, arrival: Key, sink: &mut dyn Sink) {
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

    pub(super) fn expire_handshakes(&mut self, now: Instant, sink: &mut dyn Sink) {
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
}
