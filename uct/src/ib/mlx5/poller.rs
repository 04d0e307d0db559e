//! The receiving half of an interface: it polls the completions, and keeps the receives posted.

// Posts buffers, and reads what the card wrote there.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{ptr, slice};

use ucs::Result;

use super::card::{Card, DirectQp, Options};
use super::rings::{Completion, CompletionRing, Place, ReceiveList};
use crate::ib::buffers::{Buffers, Slot};
use crate::ib::port::Port;
use crate::ib::queue::{Fault, Received, Shape};

const MAX_POLL: usize = 16;
/// The most requests in a send queue: a card has room for 32,768 blocks.
const MAX_SENDS: usize = 4096;

ucs::counters! {
    /// What an interface has received.
    pub struct Arrivals {
        /// Messages that came in their completions.
        rx_inl_32,
        /// Messages that came in the first halves of 128-byte completions.
        rx_inl_64,
    }
}

/// What a completion reports. A number is that of a queue pair, or 0 if that was destroyed.
pub enum Polled<'a> {
    Received(Received<'a>),
    Sent(u32),
    Failed(u32, Fault),
}

pub struct Poller {
    completions: CompletionRing,
    receives: ReceiveList,
    pub card: Arc<Card>,
    buffers: Buffers,
    pub shape: Shape,
    pub arrivals: Arrivals,
}

impl Poller {
    pub fn open(port: &Arc<Port>, shape: Shape, options: &Options) -> Result<Self> {
        let mut shape = shape.within(&port.device.limits);
        shape.sends = shape.sends.min(MAX_SENDS);
        let (card, completions, receives) = Card::open(port, shape, options)?;
        shape.receives = shape.receives.min(receives.capacity());
        Ok(Self {
            completions,
            receives,
            card: Arc::new(card),
            buffers: Buffers::new(&port.device, shape.message),
            shape,
            arrivals: Arrivals::default(),
        })
    }

    /// Keeps `count` receives posted, as far as the shape allows. After an error, those that there
    /// are stay in use.
    pub fn reserve(&mut self, count: usize) -> Result<()> {
        let before = self.buffers.count();
        let result = self.buffers.grow_to(count.min(self.shape.receives));
        for slot in before..self.buffers.count() {
            let buffer = self.buffers.span(slot as Slot, self.shape.message);
            // SAFETY: the buffer is the queue's from now on, and is unregistered before it goes.
            unsafe { self.receives.post(buffer) };
        }
        self.receives.publish();
        result
    }

    /// Handles a bounded number of completions, and returns it.
    #[inline]
    pub fn poll(&mut self, mut handle: impl FnMut(Polled<'_>)) -> usize {
        let mut count = 0;
        while count < MAX_POLL
            && let Some(completion) = self.completions.next()
        {
            count += 1;
            match completion {
                Completion::Received {
                    number,
                    slot,
                    immediate,
                    place,
                } => {
                    let buffer = ptr::with_exposed_provenance(self.receives.recycle(slot));
                    let bytes = match place {
                        // SAFETY: the card is done with the buffer until the list is published.
                        Place::Buffer(len) => unsafe {
                            slice::from_raw_parts(buffer, len.min(self.shape.message))
                        },
                        Place::Inline32(bytes) => {
                            self.arrivals.rx_inl_32 += 1;
                            bytes
                        }
                        Place::Inline64(bytes) => {
                            self.arrivals.rx_inl_64 += 1;
                            bytes
                        }
                    };
                    handle(Polled::Received(Received {
                        immediate,
                        source: number,
                        bytes,
                    }));
                }
                Completion::Sent { number } => handle(Polled::Sent(number)),
                Completion::Failed {
                    number,
                    slot,
                    syndrome,
                } => {
                    if let Some(slot) = slot {
                        self.receives.recycle(slot);
                    }
                    if !syndrome.is_flush() {
                        ucs::info!(
                            "{}: queue pair {number:#x}: {syndrome}",
                            self.card.port.name
                        );
                    }
                    handle(Polled::Failed(number, syndrome.fault()));
                }
                Completion::Stray { slot } => _ = self.receives.recycle(slot),
                Completion::Other => {}
            }
        }
        if count > 0 {
            // A receive that the card may use must have room for its completion.
            self.completions.release();
            self.receives.publish();
        }
        count
    }

    /// Makes the next completion raise an event. Returns false if some are there to poll already.
    pub fn arm(&mut self) -> bool {
        let is_empty = self.completions.is_empty();
        if is_empty {
            // One that comes in between raises the event at once.
            self.completions.arm(self.card.cq.events());
        }
        is_empty
    }

    /// Ends a queue pair. The provider leaves its completions in a ring that it has handed over.
    pub fn destroy(&mut self, pair: DirectQp) {
        // Once reset it completes nothing more, and no new pair can have its number yet.
        let _ = pair
            .qp
            .modify(crate::ib::sys::QPS_RESET, Default::default(), 0);
        self.disown(pair.qp.number());
    }

    /// Makes the waiting completions of a queue pair name none.
    pub fn disown(&mut self, number: u32) {
        self.completions.disown(number);
    }
}
