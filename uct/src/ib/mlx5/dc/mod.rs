//! The queue layer of `dc_mlx5`: one target receives for all links, and a [`pool`] of initiators
//! sends for them. A link has no queue pair, only the way to its peer's target.

// Posts requests that name memory by address.
#![allow(unsafe_code)]

mod beacons;
mod pool;
mod terms;

use std::sync::Arc;

use ucs::{Counters, Result, Status};

use self::beacons::{Beacon, Beacons, Sightings, light_of};
use self::pool::{Pool, Ticket, Watch};
pub use self::terms::Terms;
use super::card::{Card, DC_KEY, DirectQp};
use super::poller::{Polled, Poller};
use super::rings::{BlueFlame, Control, SendRing, Vector};
use crate::ib::objects::Cq;
use crate::ib::path::{Path, PortAddress};
use crate::ib::port::Port;
use crate::ib::queue::{Event, Fault, Head, Maker, Peer, Queues, Received, Remote, Shape, Work};

/// Every message arrives at the one target, so only its immediate value tells the link.
const SOURCE: u32 = 0;

const GONE: Fault = Fault {
    status: Status::ConnectionReset,
    cause: "the peer no longer has its end",
};

pub struct Pair {
    vector: Vector,
    ticket: Ticket,
    tag: u32,
    /// The number of our own target.
    target: u32,
    beacon: Beacon,
    /// The other end's beacon, and what it shows while that exists.
    far_beacon: (Remote, u32),
}

pub struct PairMaker {
    card: Arc<Card>,
    beacons: Arc<Beacons>,
    target: u32,
}

impl Maker for PairMaker {
    type Pair = Pair;

    fn create(&self, tag: u32) -> Result<Pair> {
        Ok(Pair {
            vector: Vector::default(),
            ticket: Ticket::default(),
            target: self.target,
            beacon: self.beacons.take()?,
            far_beacon: Default::default(),
            tag,
        })
    }

    fn number(pair: &Pair) -> u32 {
        pair.target
    }

    fn beacon(pair: &Pair) -> Remote {
        pair.beacon.place()
    }

    fn connect(&self, pair: &mut Pair, peer: &Peer) -> Result<()> {
        pair.vector = self.card.vector(&peer.path)?.to_target(peer.number, DC_KEY);
        pair.far_beacon = (peer.beacon, light_of(peer.receive_psn));
        pair.beacon.show(light_of(peer.send_psn));
        Ok(())
    }
}

pub struct DcQueues {
    // The queue pairs must end before the memory that they use.
    _target: DirectQp,
    /// By their seats in the pool. One that has failed is made again by its next user: not every
    /// kernel can reset it.
    initiators: Box<[Option<(SendRing, DirectQp)>]>,
    poller: Poller,
    sightings: Sightings,
    pool: Pool,
    flame: BlueFlame,
    maker: Arc<PairMaker>,
    terms: Terms,
}

impl DcQueues {
    /// Counts one request on the initiator that [`Queues::can_send`] has claimed, and returns that.
    /// Each request must ask for a completion, since any may be the last of its link's turn.
    #[inline(always)]
    fn enter(
        &mut self,
        pair: &Pair,
        watch: Watch,
    ) -> Result<(&mut SendRing, &mut BlueFlame), Status> {
        let seat = pair.ticket.seat();
        let ring = match &mut self.initiators[seat] {
            Some((ring, _)) => ring,
            vacant => revive(vacant, &self.terms, &self.poller.card)?,
        };
        self.pool.posted(seat, pair.tag, watch);
        Ok((ring, &mut self.flame))
    }

    /// Ends an initiator with all of its requests, and frees its seat.
    #[cold]
    fn discard(&mut self, seat: usize) {
        if let Some((_, direct)) = self.initiators[seat].take() {
            self.poller.destroy(direct);
        }
        self.pool.evict(seat);
    }
}

#[cold]
fn revive<'a>(
    place: &'a mut Option<(SendRing, DirectQp)>,
    terms: &Terms,
    card: &Card,
) -> Result<&'a mut SendRing, Status> {
    let made = terms
        .initiator(card)
        .inspect_err(|why| ucs::warn_once!("a link fails: {why}"));
    Ok(&mut place.insert(made.map_err(|why| why.status())?).0)
}

impl Queues for DcQueues {
    type Pair = Pair;
    type Maker = PairMaker;
    type Options = Terms;

    fn open(port: &Arc<Port>, shape: Shape, terms: &Terms) -> Result<Self> {
        let shape = Shape {
            inline: SendRing::max_inline(true),
            ..shape
        };
        let poller = Poller::open(port, shape, &terms.options)?;
        let (card, count) = (&poller.card, terms.initiators());
        let target = terms.target(card)?;
        let initiators = (0..count).map(|_| terms.initiator(card).map(Some));
        Ok(Self {
            initiators: initiators.collect::<Result<_>>()?,
            sightings: Sightings::new(&port.device, count)?,
            maker: Arc::new(PairMaker {
                card: Arc::clone(card),
                beacons: Beacons::new(&port.device),
                target: target.qp.number(),
            }),
            pool: terms.pool(),
            flame: BlueFlame::default(),
            terms: terms.clone(),
            _target: target,
            poller,
        })
    }

    fn check_path(port: &Port, peer: &PortAddress, path: &Path) -> Result<()> {
        terms::check_path(port, peer, path)
    }

    fn shape(&self) -> Shape {
        self.poller.shape
    }

    fn reserve(&mut self, count: usize) -> Result<()> {
        self.poller.reserve(count)
    }

    #[inline]
    fn poll(&mut self, mut handle: impl FnMut(Event<'_>)) -> usize {
        self.pool.age();
        let seat_of = |number| {
            let is_it = |(ring, _): &(SendRing, _)| ring.number() == number;
            self.initiators
                .iter()
                .position(|it| it.as_ref().is_some_and(is_it))
        };
        let mut failed = 0_u64;
        let count = self.poller.poll(|polled| match polled {
            Polled::Received(received) => handle(Event::Received(Received {
                source: SOURCE,
                ..received
            })),
            Polled::Sent(number) => {
                let Some(seat) = seat_of(number) else { return };
                match self.pool.finished(seat) {
                    None | Some((_, Watch::Nothing)) => {}
                    Some((tag, Watch::Beacon(light))) if self.sightings.read(seat) != light => {
                        handle(Event::Failed { tag, fault: GONE });
                    }
                    Some((tag, _)) => handle(Event::Sent { tag }),
                }
            }
            Polled::Failed(number, fault) => {
                let Some(seat) = seat_of(number) else { return };
                failed |= 1 << seat;
                if let Some(tag) = self.pool.user(seat) {
                    handle(Event::Failed { tag, fault });
                }
            }
        });
        while failed != 0 {
            self.discard(failed.trailing_zeros() as usize);
            failed &= failed - 1;
        }
        count
    }

    fn cq(&self) -> &Cq {
        &self.poller.card.cq
    }

    fn arm(&mut self) -> bool {
        !self.pool.has_grants() && self.poller.arm()
    }

    fn counters(&self) -> Option<&dyn Counters> {
        Some(&self.poller.arrivals)
    }

    fn maker(&self) -> Arc<PairMaker> {
        Arc::clone(&self.maker)
    }

    fn source(_: &Pair) -> u32 {
        SOURCE
    }

    #[inline(always)]
    fn can_send(&mut self, pair: &mut Pair) -> bool {
        self.pool.claim(&mut pair.ticket)
    }

    #[inline(always)]
    fn is_clear(&self, pair: &Pair) -> bool {
        let is_there = |initiator: &Option<_>| initiator.is_some();
        self.pool.has_turn(pair.ticket)
            && self
                .initiators
                .get(pair.ticket.seat())
                .is_some_and(is_there)
    }

    #[inline(always)]
    fn send_inline(
        &mut self,
        pair: &mut Pair,
        immediate: u32,
        head: Head,
        payload: &[u8],
        signal: bool,
    ) -> Result<(), Status> {
        let control = Control::message(immediate, true);
        let (ring, flame) = self.enter(pair, signal.into())?;
        ring.post_short(flame, control, Some(&pair.vector), head, payload);
        Ok(())
    }

    fn write_inline(
        &mut self,
        pair: &mut Pair,
        bytes: &[u8],
        to: Remote,
        signal: bool,
    ) -> Result<(), Status> {
        let (ring, flame) = self.enter(pair, signal.into())?;
        ring.post_write(flame, Some(&pair.vector), bytes, to, true);
        Ok(())
    }

    #[inline]
    unsafe fn post(&mut self, pair: &mut Pair, work: Work, signal: bool) -> Result<(), Status> {
        let (ring, flame) = self.enter(pair, signal.into())?;
        // SAFETY: the caller's promise. Halting the pair ends its initiator.
        unsafe { ring.post(flame, work, Some(&pair.vector), true) };
        Ok(())
    }

    fn probe(&mut self, pair: &mut Pair) -> Result<(), Status> {
        let (beacon, light) = pair.far_beacon;
        let read = Work::Read(self.sightings.span(pair.ticket.seat()), beacon);
        let (ring, flame) = self.enter(pair, Watch::Beacon(light))?;
        // SAFETY: the word outlives the initiators.
        unsafe { ring.post(flame, read, Some(&pair.vector), true) };
        Ok(())
    }

    fn halt(&mut self, pair: &mut Pair) {
        if self.pool.user(pair.ticket.seat()) == Some(pair.tag) {
            self.discard(pair.ticket.seat());
        }
    }
}
