//! One cache line that carries short messages back and forth, beside a link's rings.
//!
//! A line in a ring crosses between the cores twice for each message: the writer takes it from the
//! reader that polls it, and the reader fetches it again. A reply that overwrites the message which
//! it answers finds the line at hand, and so takes one crossing.
//!
//! The end that received the last message holds the line, and only the holder writes. A message
//! names the place in its sender's ring that it goes before, so the two keep one order.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ring::INLINE;
use super::segment::Line;
use crate::Message;

// A header holds the id, the length, the writer and, in its upper half, the place.
const WRITER_SHIFT: u32 = 16;

pub(super) struct Shuttle {
    line: Line,
    /// The writer in this end's headers, and in the peer's.
    ours: u64,
    theirs: u64,
    holding: bool,
    /// A copy of the last message, which may be on loan while its answer overwrites the line.
    landing: Box<[u8; INLINE]>,
}

impl Shuttle {
    /// The two ends give different sides, 0 and 1.
    pub fn new(line: Line, side: usize) -> Self {
        Self {
            line,
            ours: 1 + side as u64,
            theirs: 2 - side as u64,
            holding: side == 1,
            landing: Box::new([0; INLINE]),
        }
    }

    #[inline(always)]
    pub fn is_held(&self) -> bool {
        self.holding
    }

    /// Sends at most [`INLINE`] bytes, ahead of the record at `place`. This end must hold the line.
    #[inline(always)]
    pub fn send(&mut self, place: usize, id: u8, word: u64, first: &[u8], second: &[u8]) {
        let len = first.len() + second.len();
        self.holding = false;
        self.line.write(0, first);
        self.line.write(first.len(), second);
        self.line.word().store(word, Relaxed);
        let address = (place as u64) << 16 | self.ours;
        let header = address << WRITER_SHIFT | (len as u64) << 8 | u64::from(id);
        // Pairs with the load in `is_due`.
        self.line.header().store(header, Release);
    }

    /// Whether a message goes before the record at `place`. The answer is final only once that
    /// record has been seen.
    #[inline(always)]
    pub fn is_due(&self, place: usize) -> bool {
        !self.holding
            && self.line.header().load(Acquire) >> WRITER_SHIFT
                == (place as u64) << 16 | self.theirs
    }

    /// The place of the record that the peer's message goes before, if there is one. The answer is
    /// final only for records that have been seen.
    #[inline(always)]
    pub fn place(&self) -> Option<usize> {
        let address = self.line.header().load(Acquire) >> WRITER_SHIFT;
        (!self.holding && address & 0xffff == self.theirs).then_some((address >> 16) as usize)
    }

    /// Takes the message that is due, unless it is malformed.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Message<'_>> {
        let header = self.line.header().load(Relaxed);
        self.holding = true;
        self.line.read(&mut self.landing);
        Some(Message {
            id: header as u8,
            word: self.line.word().load(Relaxed),
            bytes: self.landing.get(..usize::from((header >> 8) as u8))?,
        })
    }
}
