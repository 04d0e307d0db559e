//! A queue of records from one producer to one consumer, neither of which trusts the other.
//!
//! A record starts with a header and a word, and ends with its bytes. Up to 16 bytes take half a
//! cache line. Longer records end where a line does, so that a payload of whole lines is aligned. The
//! consumer polls the header, which is written last; the header after it is zero by then.
//!
//! The producer makes every decision: where to wrap, and so how much memory is in use, and when it
//! wants *credit*, which is the consumer's position.

#![forbid(unsafe_code)]

mod consumer;
#[cfg(all(test, loom))]
mod orderings;
mod producer;
mod row;
#[cfg(test)]
mod tests;

use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{self, Relaxed};

pub use self::consumer::Burst;
pub(super) use self::consumer::Consumer;
pub(super) use self::producer::{Budget, Producer};
pub(super) use self::row::Row;
use crate::copy::Pace;
pub(super) use crate::hints::LINE;

const HALF: usize = LINE / 2;
/// The header and the word.
const PREFIX: usize = 16;
/// The most bytes that a record of half a line holds, and of one line.
pub(crate) const PAIRED: usize = HALF - PREFIX;
pub(crate) const INLINE: usize = LINE - PREFIX;
/// The most that are copied without a call, and that a [`Row`] takes.
pub(crate) const BRIEF: usize = 2 * INLINE;
/// How far a busy producer fetches ahead after such a record of one or two lines.
const BRIEF_AHEAD: usize = 8 * LINE;

/// How far an AMD processor reads ahead of a header that it polls.
const GAP: usize = 8 * LINE;

// A header holds a kind and flags in its first byte, the id in its second, and the length in its
// upper half.
const KIND: u64 = 3;
const MESSAGE: u64 = 1;
const BODY: u64 = 2;
/// Not a record: the next one is at the start of the memory.
const WRAP: u64 = 3;
const WANTS_CREDIT: u64 = 4;
/// Goes with that flag while records are best just copied, with no line moved ahead of time.
const PLAIN: u64 = 8;
/// The record is longer by [`GAP`], which lies unused ahead of its bytes.
const SPACED: u64 = 16;
const ID: u64 = 0xff << 8;

/// The memory that a ring's two ends share. It starts as zeros.
pub(super) trait Memory {
    /// The size that a ring starts with: a record begins below it, and may end above. Three
    /// quarters of it must hold a record of [`Self::MAX_BYTES`], or lazy credit could stall the ring.
    const MIN_SIZE: usize;
    /// The size that a ring may grow to, by doubling, and the same for a [deep](Producer::set_deep) one.
    const USUAL_SIZE: usize = Self::MAX_SIZE;
    const MAX_SIZE: usize;
    /// The most bytes in a record that a ring of any size takes.
    const MAX_BYTES: usize;
    /// The most in a record of a ring that has grown enough to hold two such.
    const LONGEST: usize = Self::MAX_BYTES;
    /// The offset of the last header that can exist.
    const LAST: usize = Self::MAX_SIZE + record_size(Self::LONGEST);

    type Bytes<'a>: Deref<Target = [u8]>
    where
        Self: 'a;

    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, word: u64, order: Ordering);
    fn read(&self, range: Range<usize>) -> Self::Bytes<'_>;
    fn write(&self, at: usize, bytes: &[u8], pace: Pace);
    fn load_credit(&self, order: Ordering) -> u64;
    fn store_credit(&self, credit: u64, order: Ordering);
    /// Frees the memory from `at` on, if it can. That leaves zeros.
    fn discard(&self, at: usize);

    /// Starts to take these lines from the other end's cache, more of them at once than stores would.
    fn fetch_for_writing(&self, _lines: Range<usize>) {}

    /// Starts to fetch lines that the other end may have written.
    fn fetch_for_reading(&self, _lines: Range<usize>) {}

    /// Moves lines that this end has written to the cache that both share.
    fn demote(&self, _lines: Range<usize>) {}

    /// Steps through `places` up to the first whose word is not `wanted`, or else past their end.
    /// All of those are aligned to words.
    #[inline(always)]
    fn pass_equal(&self, places: Range<usize>, step: usize, wanted: u64) -> usize {
        let mut at = places.start;
        while at < places.end && self.load(at, Ordering::Acquire) == wanted {
            at += step;
        }
        at
    }

    /// Zeroes the first word of each of these lines.
    #[inline(always)]
    fn clear(&self, lines: Range<usize>) {
        let mut at = lines.start;
        while at < lines.end {
            self.store(at, 0, Relaxed);
            at += LINE;
        }
    }
}

#[inline(always)]
const fn line_start(at: usize) -> usize {
    at & !(LINE - 1)
}

#[inline(always)]
const fn record_end(at: usize, len: usize) -> usize {
    match len <= PAIRED {
        true => at + HALF,
        false => line_start(at + PREFIX + len + LINE - 1),
    }
}

/// The unused room in a record with this header.
#[inline(always)]
const fn gap(header: u64) -> usize {
    if header & SPACED == 0 { 0 } else { GAP }
}

/// The size of a record that starts where a line does.
#[inline(always)]
pub(super) const fn record_size(len: usize) -> usize {
    record_end(0, len)
}

/// What a record carries beside its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Label {
    Message { id: u8, word: u64 },
    Body,
}
