//! Room that a producer has set aside for the shortest messages, so that each takes no decision.

use std::hint::cold_path;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{HALF, LINE, MESSAGE, Memory, PAIRED};
use crate::copy::Pace;

/// A reader that has caught up takes the next lines too, as its processor reads ahead. This much is
/// taken back together, or each store would wait for its own line.
const AHEAD: usize = 4 * LINE;

pub(in crate::shm) struct Row<M> {
    pub(super) memory: M,
    /// In halves of a line, which shows the compiler that every word is aligned.
    free: Range<u16>,
    moves_lines: bool,
}

impl<M: Memory> Row<M> {
    /// Records may start in `places`, and every line that follows one must start with a zero.
    pub(super) fn new(memory: M, places: Range<usize>, moves_lines: bool) -> Self {
        const { assert!(M::LAST / HALF <= u16::MAX as usize) };
        let free = (places.start / HALF) as u16..(places.end / HALF) as u16;
        Self {
            memory,
            free,
            moves_lines,
        }
    }

    #[inline(always)]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Where the next record goes.
    #[inline(always)]
    pub(super) fn place(&self) -> usize {
        usize::from(self.free.start) * HALF
    }

    /// Appends a message, if it fits half a line and there is room.
    #[inline(always)]
    pub fn push(&mut self, id: u8, word: u64, bytes: &[u8]) -> bool {
        let (at, len) = (self.place(), bytes.len());
        // With the last test, the compiler drops the memory's own.
        if len > PAIRED || self.free.is_empty() || at >= M::LAST {
            cold_path();
            return false;
        }
        self.free.start += 1;
        let (memory, end) = (&self.memory, at + HALF);
        let ends_line = end.is_multiple_of(LINE);
        if !ends_line {
            memory.store(end, 0, Relaxed);
        }
        memory.write(end - len, bytes, Pace::Run);
        memory.store(at + 8, word, Relaxed);
        let header = MESSAGE | u64::from(id) << 8 | (len as u64) << 32;
        // Pairs with the loads in `Consumer`.
        memory.store(at, header, Release);
        if ends_line && self.moves_lines {
            // The reader is behind, and finds its lines sooner there.
            memory.demote(at..at + 1);
            memory.fetch_for_writing(end..end + AHEAD);
        }
        true
    }
}
