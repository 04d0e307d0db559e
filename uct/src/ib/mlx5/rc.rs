//! The queue layer of `rc_mlx5`: a queue pair for each link.

// Posts requests that name memory by address.
#![allow(unsafe_code)]

use std::sync::Arc;

use foldhash::HashMap;
use ucs::{Counters, Result, Status};

use super::card::{Card, DirectQp, Kind, Options};
use super::poller::{Polled, Poller};
use super::rings::{BlueFlame, Control, SendRing};
use crate::ib::objects::Cq;
use crate::ib::port::Port;
use crate::ib::queue::{Event, Head, Maker, Peer, Queues, Remote, Shape, Work};

pub struct Pair {
    ring: SendRing,
    direct: DirectQp,
    tag: u32,
    /// Whether the queues have its tag. It is made on another thread, and so enters that before
    /// its first request.
    is_known: bool,
}

pub struct PairMaker {
    card: Arc<Card>,
    sends: usize,
}

impl Maker for PairMaker {
    type Pair = Pair;

    fn create(&self, tag: u32) -> Result<Pair> {
        let (ring, direct) = self.card.sender(Kind::Reliable, self.sends)?;
        Ok(Pair {
            ring,
            direct,
            tag,
            is_known: false,
        })
    }

    fn number(pair: &Pair) -> u32 {
        pair.direct.qp.number()
    }

    fn connect(&self, pair: &mut Pair, peer: &Peer) -> Result<()> {
        pair.direct.qp.connect(peer)
    }
}

pub struct RcQueues {
    poller: Poller,
    flame: BlueFlame,
    /// By the numbers of the queue pairs: a completion names nothing else.
    tags: HashMap<u32, u32>,
}

impl RcQueues {
    #[cold]
    fn learn(&mut self, pair: &mut Pair) {
        self.tags.insert(Self::source(pair), pair.tag);
        pair.is_known = true;
    }
}

impl Queues for RcQueues {
    type Pair = Pair;
    type Maker = PairMaker;
    type Options = Options;

    fn open(port: &Arc<Port>, shape: Shape, options: &Options) -> Result<Self> {
        let shape = Shape {
            inline: SendRing::max_inline(false),
            ..shape
        };
        Ok(Self {
            poller: Poller::open(port, shape, options)?,
            flame: BlueFlame::default(),
            tags: HashMap::default(),
        })
    }

    fn shape(&self) -> Shape {
        self.poller.shape
    }

    fn reserve(&mut self, count: usize) -> Result<()> {
        self.poller.reserve(count)
    }

    #[inline]
    fn poll(&mut self, mut handle: impl FnMut(Event<'_>)) -> usize {
        let tag = |number| self.tags.get(&number).copied();
        self.poller.poll(|polled| {
            let event = match polled {
                Polled::Received(received) => Some(Event::Received(received)),
                Polled::Sent(number) => tag(number).map(|tag| Event::Sent { tag }),
                Polled::Failed(number, fault) => {
                    tag(number).map(|tag| Event::Failed { tag, fault })
                }
            };
            event.into_iter().for_each(&mut handle);
        })
    }

    fn cq(&self) -> &Cq {
        &self.poller.card.cq
    }

    fn arm(&mut self) -> bool {
        self.poller.arm()
    }

    fn counters(&self) -> Option<&dyn Counters> {
        Some(&self.poller.arrivals)
    }

    fn maker(&self) -> Arc<PairMaker> {
        let (card, sends) = (Arc::clone(&self.poller.card), self.poller.shape.sends);
        Arc::new(PairMaker { card, sends })
    }

    fn source(pair: &Pair) -> u32 {
        PairMaker::number(pair)
    }

    #[inline(always)]
    fn can_send(&mut self, pair: &mut Pair) -> bool {
        if !pair.is_known {
            self.learn(pair);
        }
        true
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
        let control = Control::message(immediate, signal);
        pair.ring
            .post_short(&mut self.flame, control, None, head, payload);
        Ok(())
    }

    fn write_inline(
        &mut self,
        pair: &mut Pair,
        bytes: &[u8],
        to: Remote,
        signal: bool,
    ) -> Result<(), Status> {
        pair.ring
            .post_write(&mut self.flame, None, bytes, to, signal);
        Ok(())
    }

    #[inline]
    unsafe fn post(&mut self, pair: &mut Pair, work: Work, signal: bool) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { pair.ring.post(&mut self.flame, work, None, signal) };
        Ok(())
    }

    fn halt(&mut self, pair: &mut Pair) {
        pair.direct.qp.halt();
    }

    fn destroy(&mut self, pair: Pair) {
        self.tags.remove(&Self::source(&pair));
        self.poller.destroy(pair.direct);
    }
}
