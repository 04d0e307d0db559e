//! Two cache lines that carry short messages back and forth, beside a link's rings.
//!
//! A line in a ring crosses between the cores twice for each message: the writer takes it from the
//! reader that polls it, and the reader fetches it again. A reply that overwrites the message which
//! it answers finds the line at hand, and so takes one crossing. A ping-pong needs one such line,
//! and two ends that send at once need one each.
//!
//! The end that received a line's last message holds it, and only the holder writes. A message names
//! the place in its sender's ring that it goes before, and its turn among the sender's other
//! messages here, so all keep one order.

#![forbid(unsafe_code)]

use std::hint::cold_path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ring::{INLINE, LINE};
use super::segment::{CARGO, Lines};
use crate::Message;
use crate::hints::{demote, prefetch_for_reading, prefetch_for_writing};
use crate::processor::Family;

// A header holds the id, the length, a stamp and, in its upper half, the place.
const STAMP_SHIFT: u32 = 24;
const STAMP_BITS: u32 = 8;
/// A stamp holds the writer, and this bit in every other message. No more than two are under way.
const TURN: u64 = 4;

/// A poll of more lines than hold this takes them away while they are being written.
const MOST_POLLED: usize = INLINE + 2 * LINE;

/// Names the line that this end last read or wrote.
const LATEST: bool = false;
const OTHER: bool = true;

pub(super) struct Shuttles {
    lines: Lines,
    /// The stamps of the next message from this end, and from the peer.
    ours: u64,
    theirs: u64,
    held: [bool; 2],
    /// The length of this end's last message, and so the guess at its answer's.
    sent: usize,
    family: Family,
    /// Copies of the last two messages, if they may be on loan while their answers overwrite the lines.
    landings: Box<[[u8; CARGO]; 2]>,
}

impl Shuttles {
    /// The two ends give different sides, 0 and 1.
    pub fn new(lines: Lines, side: usize) -> Self {
        Self {
            lines,
            ours: 1 + side as u64,
            theirs: 2 - side as u64,
            held: [true, false],
            sent: 0,
            family: Family::here(),
            landings: Box::new([[0; CARGO]; 2]),
        }
    }

    /// Polls the later lines of a long answer too, so that they all cross at once. To take them
    /// for writing would hold up a near peer or a Zen 3, which writes them at that very time.
    #[inline(always)]
    pub fn expect_answer(&self, is_near: bool) {
        if (INLINE + 1..=MOST_POLLED).contains(&self.sent) {
            cold_path();
            let line = self.lines.get(LATEST);
            match is_near || self.family == Family::Zen3 {
                true => line.touch(self.sent, prefetch_for_reading),
                false => line.touch(self.sent, prefetch_for_writing),
            }
        }
    }

    /// How many lines this end's last message took beyond its first.
    #[inline(always)]
    pub fn later_lines(&self) -> usize {
        self.sent.saturating_sub(INLINE).div_ceil(LINE)
    }

    /// Takes a shuttle's lines for writing, and returns whether the peer's next message is there.
    /// That is the shuttle of this end's last message or, if the peer's `crosses` that, the other.
    #[inline(always)]
    pub fn claim(&self, crosses: bool) -> bool {
        let line = self.lines.get(crosses);
        line.touch(self.sent, prefetch_for_writing);
        // It changes nothing. A prefetch may be dropped, and other idle updates compile to loads.
        let (Ok(header) | Err(header)) = line.header.compare_exchange(0, 0, Relaxed, Relaxed);
        self.is_next(header >> STAMP_SHIFT) && !self.held[usize::from(crosses)]
    }

    /// Whether this end holds a line, and a message of this length should take it.
    #[inline(always)]
    pub fn is_ready_for(&self, len: usize, is_near: bool, is_alone: bool) -> bool {
        // Several lines cross faster in a ring on a Xeon, and between a Zen 3's chiplets unless they are claimed.
        let longest = || match self.family {
            Family::Zen3 if is_near => MOST_POLLED,
            Family::Zen3 if is_alone => CARGO,
            Family::Zen5 => CARGO,
            _ => INLINE,
        };
        (len <= INLINE || len <= longest()) && self.held != [false; 2]
    }

    /// Makes the other line the latest.
    #[inline(always)]
    fn swap(&mut self) {
        self.lines.swap();
        self.held.swap(0, 1);
    }

    /// Sends at most [`CARGO`] bytes, ahead of the record at `place`. It must be ready.
    #[inline(always)]
    pub fn send(&mut self, place: usize, id: u8, word: u64, first: &[u8], second: &[u8]) {
        let len = first.len() + second.len();
        if !self.held[usize::from(LATEST)] {
            self.swap();
        }
        self.held[usize::from(LATEST)] = false;
        let line = self.lines.get(LATEST);
        self.sent = len;
        line.write(0, first);
        line.write(first.len(), second);
        line.word.store(word, Relaxed);
        let address = (place as u64) << STAMP_BITS | self.ours;
        self.ours ^= TURN;
        let header = address << STAMP_SHIFT | (len as u64) << 8 | u64::from(id);
        // Pairs with the load in `address`.
        line.header.store(header, Release);
    }

    /// Follows a send on the only link in use. The peer finds the line sooner in the shared cache,
    /// and gets it for writing.
    #[inline(always)]
    pub fn hand_over(&self) {
        demote(self.lines.get(LATEST).header.as_ptr().cast());
    }

    /// Starts to fetch the line that this end is about to write, and the one that the peer may have.
    #[inline(always)]
    pub fn expect_exchange(&self) {
        for line in [LATEST, OTHER] {
            let header = self.lines.get(line).header.as_ptr().cast();
            match self.held[usize::from(line)] {
                true => prefetch_for_writing(header),
                false => prefetch_for_reading(header),
            }
        }
    }

    /// The place and stamp on a line, or 0 if this end holds it.
    #[inline(always)]
    fn address(&self, line: bool) -> u64 {
        match self.held[usize::from(line)] {
            true => 0,
            false => self.lines.get(line).header.load(Acquire) >> STAMP_SHIFT,
        }
    }

    /// Whether an address has the stamp of the peer's next message.
    #[inline(always)]
    fn is_next(&self, address: u64) -> bool {
        address & ((1 << STAMP_BITS) - 1) == self.theirs
    }

    #[inline(always)]
    fn is_due_on(&self, line: bool, place: usize) -> bool {
        self.address(line) == (place as u64) << STAMP_BITS | self.theirs
    }

    /// Whether a message has crossed this end's last one. That spares the line which the peer is
    /// about to write.
    #[inline(always)]
    pub fn has_crossed(&self, place: usize) -> bool {
        self.is_due_on(OTHER, place)
    }

    /// The line of the message that goes before the record at `place`. The answer is final only
    /// once that record has been seen.
    #[inline(always)]
    pub fn due(&self, place: usize) -> Option<bool> {
        [OTHER, LATEST]
            .into_iter()
            .find(|&line| self.is_due_on(line, place))
    }

    /// The place of the record that the peer's next message goes before, if there is one. The
    /// answer is final only for records that have been seen.
    #[inline(always)]
    pub fn place(&self) -> Option<usize> {
        let mut addresses = [OTHER, LATEST].into_iter().map(|line| self.address(line));
        let next = addresses.find(|&address| self.is_next(address))?;
        Some((next >> STAMP_BITS) as usize)
    }

    /// Takes the message that is due on a line, unless it is malformed. It is copied if its id `may_be_lent`.
    #[inline(always)]
    pub fn take(
        &mut self,
        line: bool,
        may_be_lent: impl FnOnce(u8) -> bool,
    ) -> Option<Message<'_>> {
        if line == OTHER {
            self.swap();
        }
        self.held[usize::from(LATEST)] = true;
        self.theirs ^= TURN;
        let line = self.lines.get(LATEST);
        let header = line.header.load(Relaxed);
        let len = usize::from((header >> 8) as u16);
        let (id, word) = (header as u8, line.word.load(Relaxed));
        let bytes = match may_be_lent(id) {
            true => line.read(
                len,
                &mut self.landings[usize::from(self.theirs & TURN != 0)],
            ),
            false => {
                if len > INLINE {
                    cold_path();
                    // They cross while the sink looks for their receive.
                    line.touch(len.min(CARGO), prefetch_for_reading);
                }
                self.lines.peek(LATEST, len)
            }
        }?;
        Some(Message { id, word, bytes })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::shm::segment::Segment;

    /// Only some processors send long ones, so other tests may never do.
    #[test]
    fn messages_of_every_length_go_back_and_forth() {
        let (segment, file) = Segment::create().unwrap();
        let segments = [segment, Segment::open(file).unwrap()].map(Arc::new);
        let [mut from, mut to] = [0, 1].map(|side| Shuttles::new(segments[side].lines(), side));
        for len in 0..=CARGO {
            let bytes: Vec<u8> = (0..len).map(|at| (at + len) as u8).collect();
            let (first, second) = bytes.split_at(len / 3);
            from.send(LINE, 7, len as u64, first, second);
            from.expect_answer(len % 2 == 0);
            assert!(!from.claim(false) && !from.claim(true));
            assert!(to.claim(len == 0) && !to.claim(len != 0));
            assert_eq!(to.due(0), None);
            let message = to.take(to.due(LINE).unwrap(), |_| len % 3 == 0).unwrap();
            assert_eq!((message.id, message.word), (7, len as u64));
            assert_eq!(message.bytes, bytes);
            std::mem::swap(&mut from, &mut to);
        }
    }
}
