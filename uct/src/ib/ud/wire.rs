//! A datagram queue as a station's wire.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use ucs::{Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::queue::{Datagrams, Destination};
use super::sentinel::Sentinel;
use super::witness::{Process, Stations};
use crate::ib::brief::Brief;
use crate::ib::path::{Fixed, Gid, Path, PortAddress};
use crate::ib::port::Port;
use crate::ib::queue::Shape;
use crate::ib::reliable::{Arrival, Desk, Lead, Place, Post, Wire};
use crate::{Cost, Interest, Registrar, Rest};

/// The buffers of each kind that a worker pins until it has a peer.
pub const IDLE_BUFFERS: usize = 16;

/// The queue pair numbers of a worker and of its sentinel, which have 24 bits each.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Numbers([[u8; 3]; 2]);

impl Numbers {
    fn new(worker: u32, sentinel: u32) -> Self {
        Self(
            [worker, sentinel]
                .map(u32::to_le_bytes)
                .map(|[bytes @ .., _]| bytes),
        )
    }

    #[inline]
    fn of(self, desk: Desk) -> u32 {
        let [a, b, c] = self.0[desk as usize];
        u32::from_le_bytes([a, b, c, 0])
    }
}

/// What a [`Place`] means here: a station, and the two GIDs that its peer uses.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Whereabouts {
    fixed: Fixed,
    gid: Gid,
    peer_gid: Gid,
    numbers: Numbers,
}

impl Whereabouts {
    pub fn of(place: &Place) -> Self {
        zerocopy::transmute!(*place)
    }

    /// How the port at the far end of `path` reaches a worker and a sentinel on this one.
    pub fn here(port: &Port, path: &Path, [worker, sentinel]: [u32; 2]) -> Place {
        zerocopy::transmute!(Self {
            fixed: port.fixed,
            gid: path.local,
            peer_gid: path.remote,
            numbers: Numbers::new(worker, sentinel),
        })
    }

    pub fn number(&self, desk: Desk) -> u32 {
        self.numbers.of(desk)
    }

    /// The way there from a port.
    pub fn path(&self, port: &Port) -> Result<Path> {
        let packed = [self.fixed.as_bytes(), &[1], self.gid.as_bytes()].concat();
        port.path_back(self.peer_gid, &PortAddress::unpack(&packed)?.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Route {
    destination: Destination,
    numbers: Numbers,
    mtu: u16,
}

// The size that the test of an idle link's state allows for.
const _: () = assert!(size_of::<Route>() <= 16);

/// What witnesses have confirmed, for a wire to report.
#[derive(Default)]
struct Receipts {
    /// Spares every poll the lock.
    any: AtomicBool,
    list: Mutex<Vec<Arrival<'static, Route>>>,
}

/// A link's question whether its peer's process exists.
pub struct Inquiry {
    receipts: Arc<Receipts>,
    link: u64,
    route: Route,
    station: u64,
}

impl Inquiry {
    pub fn confirm(self) {
        let (link, route, station) = (self.link, self.route, Some(self.station));
        let mut list = self.receipts.list.lock();
        list.push(Arrival::Receipt {
            link,
            route,
            station,
        });
        self.receipts.any.store(true, Relaxed);
    }
}

impl PartialEq for Inquiry {
    fn eq(&self, other: &Self) -> bool {
        // Each station masks its handles with a random number.
        self.link == other.link
    }
}

pub struct UdWire<Q: Datagrams> {
    queue: Q,
    port: Arc<Port>,
    /// By destination.
    paths: Vec<Path>,
    sentinel: Arc<Sentinel>,
    receipts: Arc<Receipts>,
    station: u64,
    registrar: Registrar,
}

impl<Q: Datagrams> UdWire<Q> {
    pub fn open(
        port: &Arc<Port>,
        options: &Q::Options,
        sentinel: Arc<Sentinel>,
        registrar: &Registrar,
    ) -> Result<Self> {
        let config = &port.config;
        let shape = Shape {
            message: port.mtu_bytes(),
            receives: config.rx_queue_len.get(),
            receive_batch: config.rx_max_batch.get(),
            sends: config.tx_queue_len.get(),
            completions: 0,
            inline: config.tx_min_inline.bytes(),
        };
        let mut queue = Q::open(port, shape, options)?;
        queue.reserve(IDLE_BUFFERS)?;
        registrar.add(queue.cq().fd(), 0, Interest::Read)?;
        Ok(Self {
            queue,
            port: Arc::clone(port),
            paths: Vec::new(),
            station: sentinel.roster.enter(),
            sentinel,
            receipts: Arc::default(),
            registrar: registrar.clone(),
        })
    }

    /// The identity under which the sentinel answers for it.
    pub fn station(&self) -> u64 {
        self.station
    }

    fn attend(&self, route: Route, station: u64, inquiry: Option<Inquiry>) {
        let process = Process {
            path: self.paths[route.destination as usize],
            sentinel: route.numbers.of(Desk::Sentinel),
        };
        let (ours, theirs) = (self.station, station);
        self.sentinel
            .attend(process, Stations { ours, theirs }, inquiry);
    }
}

impl<Q: Datagrams> Post for UdWire<Q> {
    type Route = Route;

    fn route(&mut self, place: &Place) -> Result<Route> {
        let whereabouts = Whereabouts::of(place);
        let path = whereabouts.path(&self.port)?;
        let destination = self.queue.destination(&path)?;
        if self.paths.is_empty()
            && let Err(why) = self.queue.reserve(usize::MAX)
        {
            ucs::warn_once!("datagrams will be slow for want of buffers: {why}");
        }
        if destination as usize == self.paths.len() {
            self.paths.push(path);
        }
        Ok(Route {
            destination,
            numbers: whereabouts.numbers,
            mtu: path.mtu_bytes() as u16,
        })
    }

    fn return_place(&self, route: Route) -> Place {
        let path = &self.paths[route.destination as usize];
        Whereabouts::here(
            &self.port,
            path,
            [self.queue.number(), self.sentinel.number],
        )
    }

    #[inline]
    fn mtu(&self, route: Route) -> usize {
        route.mtu.into()
    }

    #[inline]
    fn send(&mut self, route: Route, desk: Desk, _: u64, parts: [&[u8]; 3]) -> bool {
        self.queue
            .send(route.destination, route.numbers.of(desk), parts)
    }

    fn met(&mut self, route: Route, station: u64) {
        self.attend(route, station, None);
    }

    fn inquire(&mut self, route: Route, link: u64, station: u64) {
        let receipts = Arc::clone(&self.receipts);
        self.attend(
            route,
            station,
            Some(Inquiry {
                receipts,
                link,
                route,
                station,
            }),
        );
    }

    #[inline(always)]
    fn send_brief(&mut self, route: Route, _: u64, lead: Lead, payload: Brief<'_>) -> bool {
        let number = route.numbers.of(Desk::Worker);
        self.queue
            .send_brief(route.destination, number, lead, payload)
    }
}

impl<Q: Datagrams> Wire for UdWire<Q> {
    fn cost(&self) -> Cost {
        self.port.cost(None, Q::OVERHEAD)
    }

    fn address(&self) -> Vec<u8> {
        let mut address = Vec::new();
        self.port.address().pack(&mut address);
        address.extend(Numbers::new(self.queue.number(), self.sentinel.number).as_bytes());
        address
    }

    fn locate(&self, address: &[u8]) -> Result<(Place, Cost)> {
        let (peer, rest) = PortAddress::unpack(address)?;
        let numbers = Numbers::read_from_bytes(rest).map_err(|_| Status::InvalidAddress)?;
        let path = self.port.path_to(&peer)?;
        let place = zerocopy::transmute!(Whereabouts {
            fixed: peer.fixed,
            gid: path.remote,
            peer_gid: path.local,
            numbers,
        });
        Ok((place, self.port.cost(Some(&path), Q::OVERHEAD)))
    }

    #[inline]
    fn receive(&mut self, mut report: impl FnMut(Arrival<'_, Route>)) -> Result<usize, Status> {
        if self.receipts.any.load(Relaxed) {
            let mut list = self.receipts.list.lock();
            self.receipts.any.store(false, Relaxed);
            list.drain(..).for_each(&mut report);
        }
        self.queue
            .poll(|packet| report(Arrival::Packet(packet, None)))
    }

    fn ready(&mut self) {
        self.queue.cq().take_events();
    }

    fn arm(&mut self) -> Rest {
        if self.queue.arm() {
            Rest::Idle
        } else {
            Rest::Busy
        }
    }

    fn is_flushed(&mut self) -> bool {
        self.queue.flush()
    }
}

impl<Q: Datagrams> Drop for UdWire<Q> {
    fn drop(&mut self) {
        self.registrar.remove(self.queue.cq().fd());
        self.sentinel.roster.leave(self.station);
    }
}
