//! Two copies, through shared slots that each start with a turn number.

// The payload is copied with plain loads and stores, which the turn numbers keep apart.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::Result;

use super::{End, until};

const LINE: usize = 64;
const NUMBER: usize = size_of::<u64>();
pub const LINE_PAYLOAD: usize = LINE - NUMBER;
/// The receiver copies one piece while the sender writes the next.
const PIECE: usize = 8 << 10;
const RING_BYTES: usize = 256 << 10;

#[repr(C, align(64))]
struct Line(UnsafeCell<[u8; LINE]>);

#[repr(align(128))]
struct Apart(AtomicU64);

struct Ring {
    lines: Box<[Line]>,
    slot_bytes: usize,
    /// A power of two.
    slots: u64,
    /// How many turns the reader has finished.
    finished: Apart,
}

// SAFETY: the contracts of `write` and `read` give each payload to one thread at a time.
unsafe impl Sync for Ring {}

impl Ring {
    fn new(payload: usize, slots: usize) -> Arc<Self> {
        let lines = (NUMBER + payload).div_ceil(LINE);
        Arc::new(Self {
            lines: Box::from_iter((0..lines * slots).map(|_| Line([0; LINE].into()))),
            slot_bytes: lines * LINE,
            slots: slots as u64,
            finished: Apart(0.into()),
        })
    }

    /// A turn's number and payload, if that has room for `len` bytes.
    #[inline(always)]
    fn slot(&self, turn: u64, len: usize) -> (&AtomicU64, *mut u8) {
        assert!(NUMBER + len <= self.slot_bytes);
        let offset = (turn & (self.slots - 1)) as usize * self.slot_bytes;
        let start = UnsafeCell::raw_get(self.lines.as_ptr().cast::<UnsafeCell<u8>>());
        // SAFETY: the slot lies in `lines`, is aligned, and its first word is only used atomically.
        unsafe {
            let slot = start.add(offset);
            (AtomicU64::from_ptr(slot.cast()), slot.add(NUMBER))
        }
    }

    /// # Safety
    /// The slot's last turn must have been read, and nobody else may write this one.
    #[inline(always)]
    unsafe fn write(&self, turn: u64, bytes: &[u8]) {
        let (number, payload) = self.slot(turn, bytes.len());
        // SAFETY: `slot` checked the length, and the caller owns the payload.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), payload, bytes.len()) };
        number.store(turn + 1, Release);
    }

    /// # Safety
    /// Nobody may write the slot's next turn before this returns.
    #[inline(always)]
    unsafe fn read(&self, turn: u64, bytes: &mut [u8]) {
        let (number, payload) = self.slot(turn, bytes.len());
        until(|| number.load(Acquire) == turn + 1);
        // SAFETY: `slot` checked the length, and the number shows that the writer has finished.
        unsafe { ptr::copy_nonoverlapping(payload, bytes.as_mut_ptr(), bytes.len()) };
    }
}

/// An end with a ring each way.
pub(super) struct Rings {
    outgoing: Arc<Ring>,
    incoming: Arc<Ring>,
    sent: u64,
    /// The first turn that is not known to have a free slot.
    limit: u64,
    received: u64,
}

pub(super) fn pair(size: usize) -> [Rings; 2] {
    let payload = size.min(PIECE);
    let slots = (RING_BYTES / payload.max(LINE)).next_power_of_two();
    let rings = [0; 2].map(|_| Ring::new(payload, slots));
    [0, 1].map(|side| Rings {
        outgoing: Arc::clone(&rings[side]),
        incoming: Arc::clone(&rings[1 - side]),
        sent: 0,
        limit: 0,
        received: 0,
    })
}

/// An empty message is one empty piece.
fn pieces(len: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..len.div_ceil(PIECE).max(1)).map(move |at| at * PIECE..len.min((at + 1) * PIECE))
}

impl End for Rings {
    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        for piece in pieces(message.len()) {
            if self.sent == self.limit {
                until(|| {
                    self.limit = self.outgoing.finished.0.load(Acquire) + self.outgoing.slots;
                    self.sent < self.limit
                });
            }
            // SAFETY: only this end writes this ring, and the reader has finished the slot.
            unsafe { self.outgoing.write(self.sent, &message[piece]) };
            self.sent += 1;
        }
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, message: &mut [u8]) -> Result<()> {
        for piece in pieces(message.len()) {
            // SAFETY: the writer waits for `finished`, which is raised only afterwards.
            unsafe { self.incoming.read(self.received, &mut message[piece]) };
            self.received += 1;
            if self.received & (self.incoming.slots / 4 - 1) == 0 {
                self.incoming.finished.0.store(self.received, Release);
            }
        }
        Ok(())
    }
}

/// An end that answers in the line that the question came in.
pub(super) struct OneLine {
    line: Arc<Ring>,
    turn: u64,
    side: u64,
}

pub(super) fn one_line() -> [OneLine; 2] {
    let line = Ring::new(LINE_PAYLOAD, 1);
    [0, 1].map(|side| OneLine {
        line: Arc::clone(&line),
        turn: 0,
        side,
    })
}

impl End for OneLine {
    #[inline(always)]
    fn send(&mut self, message: &[u8]) -> Result<()> {
        assert_eq!(self.turn % 2, self.side);
        // SAFETY: the turn is this end's, so it has itself read the one before.
        unsafe { self.line.write(self.turn, message) };
        self.turn += 1;
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, message: &mut [u8]) -> Result<()> {
        assert_ne!(self.turn % 2, self.side);
        // SAFETY: the next turn is this end's.
        unsafe { self.line.read(self.turn, message) };
        self.turn += 1;
        Ok(())
    }
}
