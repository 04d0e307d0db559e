//! What a station does with the packets that reach it. Any of them may be made up.

use ucs::{Status, slab::Key};
use zerocopy::FromBytes;

use super::link::{Link, Owed, Peer, Phase};
use super::packet::{Call, Header, Kind, Notice, Reason, VERSION};
use super::receiver::{Delivery, End, Incoming};
use super::sender::{News, Report};
use super::station::Station;
use super::{Arrival, Door, Post};
use crate::Sink;

/// A listener's callers show no secret, so only this many may be unconfirmed. More call again.
const MAX_GREETED: usize = 1024;

/// A call that waits to be answered.
pub struct Waiting(Header, Call, Option<Door>);

impl<R: Copy + PartialEq> Station<R> {
    /// Takes in one arrival. [`answer`](Self::answer) must follow a batch of them.
    #[inline]
    pub fn arrive(&mut self, arrival: Arrival<'_, R>, sink: &mut dyn Sink) {
        let (packet, door) = match arrival {
            Arrival::Packet(packet, door) => (packet, door),
            Arrival::Receipt {
                link,
                route,
                station,
            } => return self.receipt(link, route, station, sink),
        };
        let Some((header, body)) = Header::split(packet) else {
            return;
        };
        match header.kind {
            Kind::Hello | Kind::Welcome | Kind::Probe => {
                let call = Call::read_from_prefix(body).ok();
                self.calls
                    .extend(call.map(|(call, _)| Waiting(header, call, door)));
            }
            Kind::Alive | Kind::Gone => self.notice(header, body, sink),
            _ => self.traffic(header, body, sink),
        }
    }

    /// A numbered packet or an acknowledgement.
    #[inline]
    fn traffic(&mut self, header: Header, body: &[u8], sink: &mut dyn Sink) {
        let Some((key, _)) = self.find(header.to.get()) else {
            return;
        };
        let (kind, seq) = (header.kind, header.seq.get());
        if !self.hear(key, report_of(header, body), sink) || kind.is_ack() {
            return;
        }
        let link = &mut self.links[key];
        let (token, is_open, id) = (link.token, link.is_owned(), header.id);
        let deliver = |delivery: Delivery<'_>| match delivery {
            _ if !is_open => {}
            Delivery::Message(message) => _ = sink.message(token, message),
            Delivery::Body(bytes) => _ = sink.body(token, bytes),
        };
        let packet = Incoming {
            kind,
            id,
            bytes: body,
        };
        match link
            .receiver
            .accept(&mut self.intakes, seq, packet, deliver)
        {
            Ok(()) => self.owe(key, Owed::ACK),
            Err(End::Closed) => self.end(key, Status::ConnectionReset, Some(Reason::Ended), sink),
            Err(End::Malformed) => self.end(key, Status::Protocol, Some(Reason::Protocol), sink),
        }
    }

    /// Takes in what a packet acknowledges, with no owner to tell. Returns whether it says more.
    pub fn overhear(&mut self, packet: &[u8]) -> bool {
        let Some((header, body)) = Header::split(packet) else {
            return false;
        };
        let handle = header.to.get() ^ self.identity.mask;
        if let Some(key) = Key::from_bits(handle).filter(|_| header.kind.is_traffic())
            && let Some(link) = self.links.get_mut(key)
            && matches!(link.phase, Phase::Open | Phase::Closing)
        {
            link.patience.heard();
            (link.sender).acknowledge(&mut self.flights, report_of(header, body));
            self.owe(key, Owed::empty());
            return !header.kind.is_ack();
        }
        true
    }

    /// The peer's end of an established link has spoken. Returns whether the link is there to
    /// take the rest of the packet.
    #[inline]
    fn hear(&mut self, key: Key, report: Report, sink: &mut dyn Sink) -> bool {
        let link = &mut self.links[key];
        match link.phase {
            Phase::Open | Phase::Closing => {}
            Phase::Greeted(listener) if !self.is_shut => {
                self.greeted -= usize::from(listener.is_some());
                link.phase = Phase::Open;
                link.token = sink.accepted(self.identity.iface, key, listener);
            }
            _ => return false,
        }
        link.unannounced = false;
        link.patience.heard();
        match link.sender.acknowledge(&mut self.flights, report) {
            News::Nothing if report.probe.is_none() => {}
            News::Nothing => self.owe(key, Owed::empty()),
            News::Headway => {
                link.patience.restart();
                self.owe(key, Owed::empty());
            }
            News::Drained => {
                link.patience.restart();
                if link.is_owned() && !self.rules.early_completion {
                    sink.drained(link.token);
                }
            }
            News::Futile => {
                ucs::warn!(
                    "a peer gets short datagrams but never a longer one; \
                     check that every port and switch on the way has the same MTU"
                );
                self.end(key, Status::Io, Some(Reason::Ended), sink);
                return false;
            }
        }
        true
    }

    #[cold]
    fn notice(&mut self, header: Header, body: &[u8], sink: &mut dyn Sink) {
        let about = body.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
        let link = self.find(header.to.get());
        let Some((key, link)) = link.filter(|(_, link)| Some(link.peer.handle) == about) else {
            return;
        };
        if header.kind == Kind::Alive {
            return link.patience.vouched();
        }
        let cause = Reason::status(header.id, link.peer.handle != 0);
        self.end(key, cause, None, sink);
    }

    #[cold]
    fn receipt(&mut self, handle: u64, route: R, station: Option<u64>, sink: &mut dyn Sink) {
        let Some((key, link)) = self
            .find(handle)
            .filter(|(_, link)| link.peer.route == route)
        else {
            return;
        };
        if station.is_some_and(|station| [0, station].contains(&link.peer.station)) {
            return link.patience.vouched();
        }
        let cause = Reason::status(Reason::Ended as u8, link.peer.handle != 0);
        self.end(key, cause, None, sink);
    }

    /// Answers the calls that have arrived, and transmits.
    #[inline]
    pub fn answer(&mut self, post: &mut impl Post<Route = R>, sink: &mut dyn Sink) {
        if !self.calls.is_empty() {
            let mut calls = std::mem::take(&mut self.calls);
            for Waiting(header, call, door) in calls.drain(..) {
                match header.kind {
                    Kind::Hello => self.hello(post, &call, door),
                    Kind::Welcome => self.welcome(post, header, &call),
                    _ => self.probe(post, header, &call, sink),
                }
            }
            self.calls = calls;
        }
        self.transmit(post);
    }

    /// Answers a caller that knows this station's identity. Strangers hear nothing.
    fn tell(&mut self, post: &mut impl Post<Route = R>, call: &Call, notice: Notice) {
        let known = call.station.get() == self.identity.station;
        let route = known.then(|| post.route(&call.place).ok()).flatten();
        self.notices.extend(route.map(|route| (route, notice)));
    }

    #[cold]
    fn hello(&mut self, post: &mut impl Post<Route = R>, call: &Call, door: Option<Door>) {
        let welcome = match door {
            Some(_) => self.greeted < MAX_GREETED,
            None => call.station.get() == self.identity.station,
        };
        let Some(route) = welcome.then(|| post.route(&call.place).ok()).flatten() else {
            return;
        };
        let remote = post.sockets(route).map(|sockets| sockets.1);
        // Answers go only to the host that asked.
        if door.is_some_and(|door| Some(door.remote) != remote.map(|it| it.ip())) {
            return;
        }
        // Takes the same time wherever the two differ.
        let pairs = call.secret.iter().zip(self.identity.secret);
        let difference = pairs.fold(0, |bits, (a, b)| bits | (a ^ b));
        let refusal = match () {
            () if call.version != VERSION => Some(Reason::Version),
            () if door.is_none() && difference != 0 => Some(Reason::Secret),
            () => self.is_shut.then_some(Reason::Ended),
        };
        if let Some(reason) = refusal {
            return self
                .notices
                .push((route, Notice::gone(call.from.get(), 0, reason)));
        }
        post.met(route, call.from_station.get());
        let phase = Phase::Greeted(door.map(|door| door.token));
        let session = self.handle(self.links.next_key());
        let mut link = Link::new(phase, 0, peer_of(call, route), session);
        link.sockets = door.map(|door| door.local).zip(remote).map(Box::new);
        self.greeted += usize::from(door.is_some());
        self.add(link, Owed::WELCOME);
    }

    #[cold]
    fn welcome(&mut self, post: &mut impl Post<Route = R>, header: Header, call: &Call) {
        match self.find(header.to.get()) {
            Some((key, link)) if matches!(link.phase, Phase::Calling(_)) => {
                let Ok(route) = post.route(&call.place) else {
                    return;
                };
                post.met(route, call.from_station.get());
                (link.peer, link.session) = (peer_of(call, route), call.session.get());
                (link.phase, link.owed) = (Phase::Open, Owed::empty());
                link.patience.heard();
                self.owe(key, Owed::ACK);
            }
            Some((_, link)) if link.session == call.session.get() => {}
            _ => self.tell(
                post,
                call,
                Notice::gone(call.from.get(), header.to.get(), Reason::Ended),
            ),
        }
    }

    #[cold]
    fn probe(
        &mut self,
        post: &mut impl Post<Route = R>,
        header: Header,
        call: &Call,
        sink: &mut dyn Sink,
    ) {
        let (from, to) = (call.from.get(), header.to.get());
        match self.find(to) {
            // The `Welcome` was lost, or is still to come.
            Some((_, link)) if matches!(link.phase, Phase::Calling(_)) => {}
            Some((key, link)) if link.session == call.session.get() => {
                if matches!(link.phase, Phase::Away(_)) {
                    return self.tell(post, call, Notice::alive(from, to));
                }
                if call.moves.wrapping_sub(link.peer.moves) as i8 > 0 {
                    let Ok(route) = post.route(&call.place) else {
                        return;
                    };
                    link.peer = peer_of(call, route);
                    link.sender.repeat();
                }
                link.probe = header.seq.get();
                let report = Report {
                    ack: header.ack.get(),
                    ..Report::default()
                };
                if self.hear(key, report, sink) {
                    self.owe(key, Owed::ANSWER);
                }
            }
            _ => self.tell(post, call, Notice::gone(from, to, Reason::Ended)),
        }
    }
}

#[inline]
fn report_of(header: Header, body: &[u8]) -> Report {
    let held = body.first_chunk().filter(|_| header.kind.is_ack());
    Report {
        ack: header.ack.get(),
        held: held.map_or(0, |bits| u128::from_le_bytes(*bits)),
        probe: (header.kind == Kind::Answer).then_some(header.seq.get()),
    }
}

fn peer_of<R>(call: &Call, route: R) -> Peer<R> {
    Peer {
        route,
        station: call.from_station.get(),
        handle: call.from.get(),
        moves: call.moves,
    }
}
