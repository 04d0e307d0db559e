//! The queue layer of `ud_mlx5`.

// Posts requests that name memory by address.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use ucs::{Result, Status};

use super::card::{DirectQp, Kind, Options};
use super::poller::{Polled, Poller};
use super::rings::{BlueFlame, Control, SendRing, Vector};
use crate::ib::brief::Brief;
use crate::ib::objects::{Cq, QKEY};
use crate::ib::path::Path;
use crate::ib::port::Port;
use crate::ib::queue::Shape;
use crate::ib::reliable::Lead;
use crate::ib::sys;
use crate::ib::ud::outbox::Outbox;
use crate::ib::ud::queue::{Datagrams, Destination, GRH};

pub struct UdQueue {
    ring: SendRing,
    // It must end before the memory that it uses.
    direct: DirectQp,
    poller: Poller,
    outbox: Outbox,
    flame: BlueFlame,
    vectors: Vec<Vector>,
    destinations: HashMap<Path, Destination>,
    /// The numbers of the sends whose completions are to come.
    awaited: VecDeque<u64>,
    last: (Destination, u32),
    is_broken: bool,
}

impl UdQueue {
    #[inline]
    fn submit(&mut self, to: (Destination, u32), parts: [&[u8]; 3], signal: bool) -> bool {
        if self.is_broken || !self.outbox.has_room() {
            return false;
        }
        let vector = self.vectors[to.0 as usize].to_datagrams(to.1, QKEY);
        let signal = signal || self.outbox.must_signal();
        if parts.iter().map(|part| part.len()).sum::<usize>() <= SendRing::max_inline(true) {
            let control = Control::datagram(signal);
            self.ring
                .post_inline(&mut self.flame, control, Some(&vector), parts);
        } else {
            let Some(span) = self.outbox.stage(parts) else {
                return false;
            };
            // SAFETY: the buffer is lent until the send is over.
            unsafe {
                self.ring
                    .post_datagram(&mut self.flame, &vector, span, signal)
            };
        }
        if signal {
            self.awaited.push_back(self.outbox.next());
        }
        self.outbox.enter(signal);
        self.last = to;
        true
    }

    /// One failed send stops a pair for all of its peers. This starts it again under the same
    /// number. The receives stay in their shared queue.
    #[cold]
    fn restart(&mut self) -> Result<()> {
        let qp = &self.direct.qp;
        // Halted, it completes the receives that it is filling. A reset alone would lose them.
        qp.halt();
        qp.modify(sys::QPS_RESET, sys::QpAttr::default(), 0)?;
        self.poller.disown(qp.number());
        self.ring.rewind();
        self.awaited.clear();
        self.outbox.abandon();
        qp.start_datagrams()?;
        self.is_broken = false;
        Ok(())
    }
}

impl Datagrams for UdQueue {
    const OVERHEAD: f64 = 80e-9;
    type Options = Options;

    fn open(port: &Arc<Port>, shape: Shape, options: &Options) -> Result<Self> {
        let sends = shape.sends.max(1);
        let wanted = Shape {
            message: GRH + shape.message,
            receives: shape.receives.max(1),
            completions: sends,
            sends,
            ..shape
        };
        let poller = Poller::open(port, wanted, options)?;
        let sends = poller.shape.sends.min(poller.shape.completions);
        let (ring, direct) = poller.card.sender(Kind::Datagrams, sends)?;
        direct.qp.start_datagrams()?;
        Ok(Self {
            outbox: Outbox::new(&port.device, shape.message, sends),
            flame: BlueFlame::default(),
            vectors: Vec::new(),
            destinations: HashMap::new(),
            awaited: VecDeque::with_capacity(sends),
            last: (0, 0),
            is_broken: false,
            ring,
            direct,
            poller,
        })
    }

    fn reserve(&mut self, count: usize) -> Result<()> {
        self.outbox.reserve(count).and(self.poller.reserve(count))
    }

    fn number(&self) -> u32 {
        self.direct.qp.number()
    }

    fn destination(&mut self, path: &Path) -> Result<Destination> {
        if !self.destinations.contains_key(path) {
            self.vectors.push(self.poller.card.vector(path)?);
            let next = self.destinations.len() as Destination;
            self.destinations.insert(*path, next);
        }
        Ok(self.destinations[path])
    }

    #[inline]
    fn send(&mut self, to: Destination, number: u32, parts: [&[u8]; 3]) -> bool {
        self.submit((to, number), parts, false)
    }

    #[inline(always)]
    fn send_brief(&mut self, to: Destination, number: u32, lead: Lead, payload: Brief<'_>) -> bool {
        let Some(vector) = self.vectors.get(to as usize) else {
            return false;
        };
        if self.is_broken || !self.outbox.has_room() || self.outbox.must_signal() {
            return false;
        }
        self.outbox.enter(false);
        self.last = (to, number);
        let (control, vector) = (Control::datagram(false), vector.to_datagrams(number, QKEY));
        self.ring.post_short(
            &mut self.flame,
            control,
            Some(&vector),
            lead,
            payload.bytes(),
        );
        true
    }

    #[inline]
    fn poll(&mut self, mut handle: impl FnMut(&[u8])) -> Result<usize, Status> {
        let ours = self.ring.number();
        let count = self.poller.poll(|polled| match polled {
            Polled::Received(received) => handle(received.bytes.get(GRH..).unwrap_or_default()),
            Polled::Sent(number) if number == ours => {
                if let Some(send) = self.awaited.pop_front() {
                    self.outbox.complete(send);
                }
            }
            Polled::Failed(number, _) => self.is_broken |= number == ours,
            Polled::Sent(_) => {}
        });
        if self.is_broken {
            self.restart().map_err(|why| {
                ucs::warn_once!("{why}");
                Status::Io
            })?;
        }
        Ok(count)
    }

    fn cq(&self) -> &Cq {
        &self.poller.card.cq
    }

    fn arm(&mut self) -> bool {
        self.poller.arm()
    }

    fn flush(&mut self) -> bool {
        if self.outbox.ends_unsignalled() {
            self.submit(self.last, [&[]; 3], true);
        }
        self.outbox.is_empty()
    }
}
