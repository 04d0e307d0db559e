//! A station on a wire, as an interface.

use std::any::Any;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ucs::{Error, Result, Status, slab::Key};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::packet::VERSION;
use super::station::{Detached, Identity, Rules, Station};
use super::{Arrival, Wire};
use crate::ib::brief::Brief;
use crate::ib::custody::Ward;
use crate::{Activity, Attr, Caps, Cost, Flow, Iface, IfaceEnv, IfaceId, Link, MemoryTypes};
use crate::{Message, Readiness, Rest, Scope, Sent, Sink, Worker};

/// How often an interface that is dropped sends the packets that close its links.
const FAREWELLS: usize = 3;
/// How long it waits for the device to send them.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const LINGER_PAUSE: Duration = Duration::from_micros(100);
/// The most packets that are kept for a worker that is away. More are lost.
const MAX_OVERHEARD: usize = 2048;

/// Comes before the wire's own address.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Preamble {
    version: u8,
    station: U64,
    secret: [u8; 16],
}

impl Preamble {
    fn split(address: &[u8]) -> Result<(Self, &[u8])> {
        match Self::read_from_prefix(address) {
            Ok((preamble, rest)) if preamble.version == VERSION => Ok((preamble, rest)),
            Ok(_) => Err(Status::VersionMismatch.into()),
            Err(_) => Err(Status::InvalidAddress.into()),
        }
    }
}

/// Messages over a wire's datagrams.
pub struct Reliable<W: Wire> {
    station: Station<W::Route>,
    wire: W,
    /// The packets that came while the worker was away.
    overheard: Vec<Box<[u8]>>,
    /// Whether the next arrival makes the descriptor ready.
    is_armed: bool,
}

impl<W: Wire> Reliable<W> {
    /// `station` is a random identity other than 0.
    pub fn new(wire: W, station: u64, env: &IfaceEnv, rules: Rules) -> Result<Self> {
        let identity = Identity {
            iface: env.registrar.iface(),
            station,
            secret: env.secret,
            mask: u64::from_ne_bytes(Worker::random()?),
        };
        let station = Station::new(identity, rules, Instant::now());
        Ok(Self {
            station,
            wire,
            overheard: Vec::new(),
            is_armed: false,
        })
    }

    /// Makes progress with no worker to watch the descriptor.
    fn poll_alone(&mut self) -> usize {
        self.wire.ready();
        self.progress(&mut Nobody).events
    }

    /// Lets a link that was just made or changed say so.
    fn pushed(&mut self, link: Link) -> Link {
        self.push();
        link
    }
}

impl<W: Wire> Iface for Reliable<W> {
    fn attr(&self) -> Attr {
        let mut caps = Caps::MESSAGES;
        caps.set(Caps::SOCKETS, W::SOCKETS);
        Attr {
            caps,
            scope: Scope::Network,
            max_whole: Attr::MIN_WHOLE,
            remote_memory: MemoryTypes::NONE,
            local_memory: MemoryTypes::NONE,
            cost: self.wire.cost(),
        }
    }

    fn address(&self) -> Vec<u8> {
        let preamble = Preamble {
            version: VERSION,
            station: self.station.identity.station.into(),
            secret: self.station.identity.secret,
        };
        [preamble.as_bytes(), &self.wire.address()].concat()
    }

    fn reach(&self, address: &[u8]) -> Result<Cost> {
        Ok(self.wire.locate(Preamble::split(address)?.1)?.1)
    }

    fn connect(&mut self, address: &[u8], token: u64) -> Result<Link> {
        let (
            Preamble {
                station, secret, ..
            },
            rest,
        ) = Preamble::split(address)?;
        let route = self.wire.route(&self.wire.locate(rest)?.0)?;
        let link = self.station.connect(route, station.get(), secret, token);
        Ok(self.pushed(link))
    }

    fn close(&mut self, link: Link) {
        self.station.close(link);
        self.push();
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> Activity {
        let station = &mut self.station;
        let late = self.overheard.len();
        if late > 0 {
            for packet in std::mem::take(&mut self.overheard) {
                station.arrive(Arrival::Packet(&packet, None), sink);
            }
        }
        let received = self.wire.receive(|arrival| station.arrive(arrival, sink));
        let events = late + received.unwrap_or_else(|cause| station.fail(cause, sink));
        // Acknowledgements leave before the caller returns, as it may stay away for long.
        station.answer(&mut self.wire, sink);
        Activity {
            events,
            watch: false,
        }
    }

    fn is_dormant(&self) -> bool {
        self.is_armed && self.station.links.is_empty() && self.overheard.is_empty()
    }

    fn ready(&mut self, _: u32, _: Readiness, _: &mut dyn Sink) {
        self.is_armed = false;
        self.wire.ready();
    }

    fn tick(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.station.tick(now, sink);
        self.push();
        if !self.is_armed && self.station.links.is_empty() {
            self.is_armed = self.wire.arm() == Rest::Idle;
        }
    }

    fn arm(&mut self) -> Rest {
        if !self.overheard.is_empty() {
            return Rest::Busy;
        }
        self.push();
        self.wire.arm().min(self.station.rest(Instant::now()))
    }

    fn send(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        self.station
            .send(&mut self.wire, link, Some((id, word, header)), payload)
    }

    fn send_body(&mut self, link: Link, bytes: &[u8]) -> Result<(Sent, usize), Status> {
        self.station.send(&mut self.wire, link, None, bytes)
    }

    fn push(&mut self) {
        self.station.transmit(&mut self.wire);
    }

    fn listen(&mut self, address: SocketAddr, token: u64) -> Result<(Key, SocketAddr)> {
        self.wire.listen(address, token)
    }

    fn unlisten(&mut self, listener: Key) {
        if let Some(token) = self.wire.unlisten(listener) {
            self.station.dismiss_callers(token, &mut Nobody);
            self.push();
        }
    }

    fn dial(&mut self, to: SocketAddr, local: Option<SocketAddr>, token: u64) -> Result<Link> {
        let route = self.wire.dial(to, local)?;
        let link = self.station.connect(route, 0, [0; 16], token);
        self.station.links[link].sockets = self.wire.sockets(route).map(Box::new);
        Ok(self.pushed(link))
    }

    fn detach(&mut self, link: Link) -> Option<Box<dyn Any + Send>> {
        // Only the routes of a wire with socket addresses mean something at another station.
        let detached = W::SOCKETS.then(|| self.station.detach(link))??;
        Some(Box::new(detached))
    }

    fn attach(&mut self, detached: Box<dyn Any + Send>, token: u64) -> Result<Link> {
        let foreign = |_| {
            Error::new(
                Status::InvalidParam,
                "the link belongs to another transport",
            )
        };
        let detached = detached.downcast::<Detached<W::Route>>().map_err(foreign)?;
        let link = self.station.attach(*detached, token);
        Ok(self.pushed(link))
    }

    fn socket_addresses(&self, link: Link) -> Option<(SocketAddr, SocketAddr)> {
        self.station.links.get(link)?.sockets.as_deref().copied()
    }
}

impl<W: Wire> Drop for Reliable<W> {
    fn drop(&mut self) {
        self.wind_up();
    }
}

impl<W: Wire> Ward for Reliable<W> {
    #[inline(always)]
    fn send_brief(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        payload: Brief<'_>,
    ) -> Option<Result<Sent, Status>> {
        self.station
            .send_brief(&mut self.wire, link, (id, word, payload))
            .map(Ok)
    }

    #[inline]
    fn needs_minding(&self) -> bool {
        self.station.needs_minding()
    }

    fn mind(&mut self) {
        let (station, kept) = (&mut self.station, &mut self.overheard);
        let mut overhear = |arrival: Arrival<'_, _>| {
            if let Arrival::Packet(packet, None) = arrival
                && station.overhear(packet)
                && kept.len() < MAX_OVERHEARD
            {
                kept.push(packet.into());
            }
        };
        // The worker will find a failure for itself.
        for _ in 0..MAX_OVERHEARD {
            if self.wire.receive(&mut overhear).unwrap_or(0) == 0 {
                break;
            }
        }
        self.station.insist(Instant::now());
        self.push();
    }

    /// Waits for the peers to take what was sent, for as long as any of them takes something.
    /// A peer need not be making progress to be told of the end alone.
    fn wind_up(&mut self) {
        self.station.shut();
        let (mut least, mut headway) = (usize::MAX, Instant::now());
        loop {
            let events = self.poll_alone();
            let (left, now) = (self.station.undelivered(), Instant::now());
            if left < least {
                (least, headway) = (left, now);
            }
            if left == 0 {
                break;
            } else if now - headway >= self.station.rules.linger {
                ucs::warn!("a worker ends with {left} datagrams that its peers have not taken");
                break;
            } else if events == 0 {
                self.tick(now, &mut Nobody);
                std::thread::sleep(LINGER_PAUSE);
            }
        }
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        for farewell in 1..=FAREWELLS {
            while (self.station.has_output() || !self.wire.is_flushed())
                && Instant::now() < deadline
            {
                std::thread::sleep(LINGER_PAUSE);
                self.poll_alone();
            }
            if farewell < FAREWELLS {
                self.station.repeat();
                self.push();
            }
        }
    }
}

/// The sink for links that have no owner.
struct Nobody;

impl Sink for Nobody {
    fn accepted(&mut self, _: IfaceId, _: Link, _: Option<u64>) -> u64 {
        0
    }

    fn message(&mut self, _: u64, _: Message<'_>) -> Flow {
        Flow::Continue
    }

    fn body(&mut self, _: u64, _: &[u8]) -> Flow {
        Flow::Continue
    }

    fn drained(&mut self, _: u64) {}

    fn completed(&mut self, _: u64, _: Result<(), Status>) {}

    fn closed(&mut self, _: u64, _: Status) {}
}
