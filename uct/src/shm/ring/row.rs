//! Room that a producer has set aside for messages of up to two lines, so that each takes no decision.

use std::hint::cold_path;
use std::mem;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{BRIEF, BRIEF_AHEAD, HALF, INLINE, LINE, MESSAGE, Memory, PAIRED, record_end};
use crate::copy::Pace;

/// A reader that has caught up takes the next lines too, as its processor reads ahead. This much is
/// taken back together, or each store would wait for its own line.
const AHEAD: usize = 4 * LINE;

pub(in crate::shm) struct Row<M> {
    pub(super) memory: M,
    /// In halves of a line, which shows the compiler that every word is aligned.
    free: Range<u16>,
    /// The halves that records have taken beyond one each.
    surplus: u16,
    /// Whether lines are moved ahead of time for records of half a line, and for longer ones.
    moves_lines: [bool; 2],
}

impl<M: Memory> Row<M> {
    /// Records may start in `places`, and every line that follows one must start with a zero.
    pub(super) fn new(memory: M, places: Range<usize>, moves_lines: [bool; 2]) -> Self {
        const { assert!(M::LAST / HALF <= u16::MAX as usize) };
        let free = (places.start / HALF) as u16..(places.end / HALF) as u16;
        Self {
            memory,
            free,
            surplus: 0,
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

    /// How many records there are, if the first is at `start`.
    pub(super) fn count_from(&self, start: usize) -> usize {
        (self.place() - start) / HALF - usize::from(self.surplus)
    }

    /// Appends a message, if it is brief and there is room.
    #[inline(always)]
    pub fn push(&mut self, id: u8, word: u64, bytes: &[u8]) -> bool {
        match bytes.len() {
            ..=PAIRED => self.push_half(id, word, bytes),
            _ => self.push_lines(id, word, bytes),
        }
    }

    #[inline(always)]
    fn push_half(&mut self, id: u8, word: u64, bytes: &[u8]) -> bool {
        let at = self.place();
        // With the last test, the compiler drops the memory's own.
        if self.free.is_empty() || at >= M::LAST {
            cold_path();
            return false;
        }
        self.free.start += 1;
        let (memory, end) = (&self.memory, at + HALF);
        let ends_line = end.is_multiple_of(LINE);
        if !ends_line {
            memory.store(end, 0, Relaxed);
        }
        self.publish(at..end, id, word, bytes);
        if ends_line && self.moves_lines[0] {
            // The reader is behind, and finds its lines sooner there.
            memory.demote(at..at + 1);
            memory.fetch_for_writing(end..end + AHEAD);
        }
        true
    }

    #[inline(always)]
    fn push_lines(&mut self, id: u8, word: u64, bytes: &[u8]) -> bool {
        let (at, len) = (self.place(), bytes.len());
        let end = record_end(at, len);
        if len > BRIEF || end / HALF > self.free.end.into() || end >= M::LAST {
            cold_path();
            return false;
        }
        let next = (end / HALF) as u16;
        self.surplus += next - mem::replace(&mut self.free.start, next) - 1;
        self.publish(at..end, id, word, bytes);
        if self.moves_lines[1] {
            if len <= INLINE {
                self.memory.demote(at..at + 1);
            }
            self.memory.fetch_for_writing(end..end + BRIEF_AHEAD);
        }
        true
    }

    #[inline(always)]
    fn publish(&self, record: Range<usize>, id: u8, word: u64, bytes: &[u8]) {
        let (memory, len) = (&self.memory, bytes.len());
        memory.write(record.end - len, bytes, Pace::Run);
        memory.store(record.start + 8, word, Relaxed);
        let header = MESSAGE | u64::from(id) << 8 | (len as u64) << 32;
        // Pairs with the loads in `Consumer`.
        memory.store(record.start, header, Release);
    }
}
