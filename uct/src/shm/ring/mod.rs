//! A queue of records from one producer to one consumer, neither of which trusts the other.
//!
//! A record starts with a header and a word, and ends with its bytes. Up to 16 bytes take half a
//! cache line. Longer records end where a line does, so that a payload of whole lines is aligned. The
//! consumer polls the header, which is written last; the header after it is zero by then.
//!
//! The producer makes every decision: where to wrap, and so how much memory is in use, and when it
//! wants *credit*, which is the consumer's position.

#![forbid(unsafe_code)]

#[cfg(all(test, loom))]
mod orderings;
#[cfg(test)]
mod tests;

use std::mem;
use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use ucs::Status;

use crate::Message;

pub(super) const LINE: usize = 64;
const HALF: usize = LINE / 2;
/// The header and the word.
const PREFIX: usize = 16;
/// The most bytes that a record of half a line holds, and of one line.
pub(super) const PAIRED: usize = HALF - PREFIX;
pub(super) const INLINE: usize = LINE - PREFIX;

// A header holds a kind and a flag in its first byte, the id in its second, and the length in its
// upper half.
const KIND: u64 = 3;
const MESSAGE: u64 = 1;
const BODY: u64 = 2;
/// Not a record: the next one is at the start of the memory.
const WRAP: u64 = 3;
const WANTS_CREDIT: u64 = 4;
const ID: u64 = 0xff << 8;

/// Beside the copy of a longer message, a burst saves nothing.
const LONGEST_IN_BURST: u64 = 4200;
/// From this length, a record's lines are worth fetching together.
const LONG: usize = 384;
const LONGEST_HANDED: usize = 1100;
/// How far ahead an idle producer clears lines.
const PREPARE_MOST: usize = 64 << 10;
/// How much a send and an idle poll clear at once, so that the cache misses overlap.
const CLEAR_STEP: usize = 32 * LINE;
const PREPARE_STEP: usize = 128 * LINE;
/// How far a processor reads ahead, how much of that an idle poll takes back, and how many polls do.
const KEPT_MOST: usize = 32 * LINE;
const KEEP_STEP: usize = 4 * LINE;
const KEEPS: usize = 512;

/// The memory that a ring's two ends share. It starts as zeros.
pub(super) trait Memory {
    /// The size that a ring starts with: a record begins below it, and may end above. Three
    /// quarters of it must hold the longest record, or lazy credit could stall the ring.
    const MIN_SIZE: usize;
    /// The size that a ring may grow to, by doubling.
    const MAX_SIZE: usize;
    /// The most bytes in a record.
    const MAX_BYTES: usize;
    /// The offset of the last header that can exist.
    const LAST: usize = Self::MAX_SIZE + record_size(Self::MAX_BYTES);

    type Bytes<'a>: Deref<Target = [u8]>
    where
        Self: 'a;

    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, word: u64, order: Ordering);
    fn read(&self, range: Range<usize>) -> Self::Bytes<'_>;
    fn write(&self, at: usize, bytes: &[u8]);
    fn load_credit(&self, order: Ordering) -> u64;
    fn store_credit(&self, credit: u64, order: Ordering);
    /// Frees the memory from `at` on, if it can. That leaves zeros.
    fn discard(&self, at: usize);

    /// Starts to take these lines from the other end's cache, more of them at once than stores would.
    fn fetch_for_writing(&self, _lines: Range<usize>) {}

    /// Moves lines that this end has written to the cache that both share.
    fn demote(&self, _lines: Range<usize>) {}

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

/// Messages of one length that lie side by side.
#[derive(Clone)]
pub struct Burst<'a> {
    records: &'a [u8],
    len: usize,
}

impl<'a> Burst<'a> {
    /// Takes what [`Consumer::burst`] returned.
    #[inline(always)]
    pub(super) fn new(records: &'a [u8], len: u16) -> Self {
        let len = len.into();
        Self { records, len }
    }
}

impl<'a> Iterator for Burst<'a> {
    type Item = Message<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Message<'a>> {
        let record = self.records.split_off(..record_size(self.len))?;
        let word = |index: usize| u64::from_ne_bytes(record.as_chunks().0[index]);
        Some(Message {
            id: (word(0) >> 8) as u8,
            word: word(1),
            bytes: &record[record.len() - self.len..],
        })
    }
}

/// The memory that a worker's rings may still grow by.
pub(super) struct Budget {
    left: usize,
    /// Whether a ring was turned down.
    pub short: bool,
}

impl Budget {
    pub fn new(left: usize) -> Self {
        Self { left, short: false }
    }

    /// Never gives more than half of what is left, so that early rings leave some for later ones.
    fn take(&mut self, amount: usize) -> bool {
        let granted = amount <= self.left / 2;
        self.left -= if granted { amount } else { 0 };
        self.short |= !granted;
        granted
    }

    pub fn refund(&mut self, amount: usize) {
        self.left += amount;
    }
}

pub(super) struct Producer<M> {
    memory: M,
    /// Where the next record goes.
    tail: usize,
    /// A record that ends below this needs no decision.
    limit: usize,
    /// The line of the last credit seen. Above `tail`, it means that the consumer is still in the lap before.
    head: usize,
    size: usize,
    /// The record that reaches this offset asks for credit.
    credit_due: usize,
    /// The size of a record that found no room, until one as large does.
    wanted: usize,
    /// Whether the ring has been too small since it last grew or wrapped.
    is_cramped: bool,
    /// Every line that starts from `tail` up to here does so with a zero.
    clean: usize,
    /// The same from the start of the memory, for the next lap.
    clean_next_lap: usize,
    /// The size of what was sent since [`prepare`](Self::prepare) last finished.
    burst: usize,
    /// How far [`keep`](Self::keep) reaches, and how many more times.
    kept: usize,
    keeps: usize,
}

impl<M: Memory> Producer<M> {
    pub fn new(memory: M) -> Self {
        const { assert!(record_size(M::MAX_BYTES) <= M::MIN_SIZE / 4 * 3) };
        Self {
            memory,
            tail: 0,
            limit: 0,
            head: 0,
            size: M::MIN_SIZE,
            credit_due: M::MIN_SIZE / 4,
            wanted: 0,
            is_cramped: false,
            clean: M::LAST + LINE,
            clean_next_lap: 0,
            burst: 0,
            kept: 0,
            keeps: 0,
        }
    }

    #[inline(always)]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Where the next record goes, unless it must go through [`push`](Self::push).
    #[inline(always)]
    pub fn place(&self) -> Option<usize> {
        (self.limit != 0).then_some(self.tail)
    }

    /// Starts to fetch the line that the consumer polls, and those that polling takes along, as a
    /// record is about to follow.
    #[inline(always)]
    pub fn expect_push(&self) {
        (self.memory).fetch_for_writing(self.tail..self.tail + 3 * LINE);
    }

    /// Appends a record if that takes no decision, which is the common case.
    #[inline(always)]
    pub fn push_quickly(&mut self, label: Label, first: &[u8], second: &[u8]) -> bool {
        if record_end(self.tail, first.len() + second.len()) >= self.limit {
            return false;
        }
        self.publish(label, 0, first, second);
        true
    }

    /// Appends a record of at most [`Memory::MAX_BYTES`], unless the ring is full.
    pub fn push(
        &mut self,
        label: Label,
        first: &[u8],
        second: &[u8],
        budget: &mut Budget,
    ) -> Result<bool, Status> {
        let len = first.len() + second.len();
        let size = record_size(len);
        if !self.make_room(size, budget)? {
            self.wanted = size;
            self.limit = 0;
            return Ok(false);
        }
        if size >= self.wanted {
            self.wanted = 0;
        }

        let wrap_at = self.at_lap_end().then(|| {
            self.clean = mem::take(&mut self.clean_next_lap).max(LINE);
            mem::take(&mut self.tail)
        });
        self.limit = 0;
        let (mut flags, end) = (0, record_end(self.tail, len));
        if wrap_at.is_some() || end >= self.credit_due {
            flags = WANTS_CREDIT;
            self.credit_due = line_start(end) + self.size / 4;
        }
        self.publish(label, flags, first, second);
        if let Some(at) = wrap_at {
            // After the record, so that the consumer never sees the last lap's first header.
            self.memory.store(at, WRAP, Release);
            self.is_cramped = false;
        }

        self.limit = self.size.min(self.credit_due);
        if self.head > self.tail {
            self.limit = self.limit.min(self.head);
        }
        Ok(true)
    }

    #[inline(always)]
    fn publish(&mut self, label: Label, flags: u64, first: &[u8], second: &[u8]) {
        let len = first.len() + second.len();
        let at = self.tail;
        // One check, which lets the compiler drop the memory's own.
        assert!(len <= M::MAX_BYTES && at < M::LAST);
        let end = record_end(at, len);
        let (kind, word) = match label {
            Label::Message { id, word } => (MESSAGE | u64::from(id) << 8, word),
            Label::Body => (BODY, 0),
        };
        self.tail = end;
        self.burst += end - at;
        if len >= LONG {
            self.memory.fetch_for_writing(at..end + LINE);
        }
        let ends_line = end.is_multiple_of(LINE);
        if !ends_line {
            self.memory.store(end, 0, Relaxed);
        } else if end >= self.clean {
            // Another long record would only overwrite lines that were cleared ahead.
            let step = if len >= LONG { 0 } else { CLEAR_STEP };
            self.clean = (end + step).min(self.limit).max(end + LINE);
            self.memory.clear(end..self.clean);
        }
        self.memory.write(end - len, first);
        self.memory.write(end - second.len(), second);
        self.memory.store(at + 8, word, Relaxed);
        // Pairs with the loads in `Consumer`.
        self.memory
            .store(at, kind | flags | (len as u64) << 32, Release);
        // The reader of a run is behind, and finds its lines sooner there.
        if len <= INLINE && ends_line && self.burst > 2 * LINE {
            self.memory.demote(at..at + 1);
        }
    }

    /// Follows a reply. Moves its later lines to where an idle reader finds them sooner. That delays
    /// the writer, so it suits only a lone record of moderate size.
    #[inline(always)]
    pub fn hand_over(&mut self, len: usize) {
        if (INLINE + 1..=LONGEST_HANDED).contains(&len) && self.burst <= record_size(len) + HALF {
            self.memory.demote(self.tail + LINE - self.burst..self.tail);
        }
    }

    /// Comes before a reply that takes a decision. A wrap costs the reader one more miss, which
    /// should not come with every few replies.
    #[inline(always)]
    pub fn expect_replies(&mut self, len: usize) {
        self.is_cramped |= record_size(len) > M::MIN_SIZE / 4 && self.size == M::MIN_SIZE;
    }

    /// Whether [`prepare`](Self::prepare) has work.
    #[inline(always)]
    pub fn is_unprepared(&self) -> bool {
        self.burst > 0
    }

    /// Uses an idle moment to clear some of the lines that a burst like the last one would fill.
    /// That takes them out of the consumer's cache, which is most of what a send waits for.
    #[inline(never)]
    pub fn prepare(&mut self) {
        let wanted = self.burst.min(PREPARE_MOST).next_multiple_of(LINE) + LINE;
        let far = self.tail.next_multiple_of(LINE) + wanted;
        if !self.fits(wanted) && self.read_credit().is_err() {
            // A send will report it.
            self.burst = 0;
            return;
        }
        let (clean, goal) = if self.at_lap_end() {
            (&mut self.clean_next_lap, wanted.min(self.head))
        } else if self.head > self.tail {
            (&mut self.clean, self.head.min(far))
        } else {
            let lap_end = self.size + wanted.min(record_size(M::MAX_BYTES));
            (&mut self.clean, lap_end.min(far))
        };
        let stop = goal.min(*clean + PREPARE_STEP);
        if *clean < stop {
            self.memory.clear(mem::replace(clean, stop)..stop);
        }
        if stop == goal {
            (self.burst, self.kept) = (0, wanted.min(KEPT_MOST));
            let is_worth_keeping = (LONG..M::MIN_SIZE).contains(&wanted);
            self.keeps = if is_worth_keeping { KEEPS } else { 0 };
        }
    }

    /// Uses later idle moments to take the first of those lines again. A consumer that reads the
    /// record before them takes them too, as its processor reads ahead.
    #[inline(always)]
    pub fn keep(&mut self) {
        if self.keeps > 0 {
            self.keeps -= 1;
            let next = if self.at_lap_end() { 0 } else { self.tail };
            // The consumer polls the first pair of lines.
            let offset = 2 * LINE + self.keeps * KEEP_STEP % KEPT_MOST;
            let lines = next + offset..next + self.kept.min(offset + KEEP_STEP);
            self.memory.fetch_for_writing(lines);
        }
    }

    fn at_lap_end(&self) -> bool {
        self.head <= self.tail && self.tail >= self.size
    }

    /// Whether there is room for a record and the header after it.
    fn fits(&self, size: usize) -> bool {
        if self.head > self.tail {
            self.tail.next_multiple_of(LINE) + size < self.head
        } else {
            self.tail < self.size || size < self.head
        }
    }

    fn read_credit(&mut self) -> Result<usize, Status> {
        // Pairs with the store in `Consumer::return_credit`.
        let credit = self.memory.load_credit(Acquire);
        if credit > M::LAST as u64 || !credit.is_multiple_of(HALF as u64) {
            return Err(Status::Protocol);
        }
        self.head = line_start(credit as usize);
        Ok(credit as usize)
    }

    fn make_room(&mut self, size: usize, budget: &mut Budget) -> Result<bool, Status> {
        if !self.fits(size) {
            self.read_credit()?;
            self.is_cramped |= !self.fits(size);
        }
        if self.is_cramped && self.at_lap_end() && self.size < M::MAX_SIZE && budget.take(self.size)
        {
            self.size *= 2;
            self.is_cramped = false;
        }
        Ok(self.fits(size))
    }

    /// Makes [`push_quickly`](Self::push_quickly) fail until the next [`push`](Self::push).
    pub fn hold(&mut self) {
        self.limit = 0;
    }

    /// Whether a record found no room, and its sender has not been told of any since.
    pub fn is_waiting(&self) -> bool {
        self.wanted > 0
    }

    /// Ends the wait if trying again would now succeed or give an error.
    pub fn end_wait(&mut self) -> bool {
        let over = self.is_waiting() && (self.read_credit().is_err() || self.fits(self.wanted));
        if over {
            self.wanted = 0;
        }
        over
    }

    /// What it has taken from the budget.
    pub fn growth(&self) -> usize {
        self.size - M::MIN_SIZE
    }

    /// Returns to the starting size, if the consumer has given everything back.
    pub fn shrink(&mut self, budget: &mut Budget) {
        if self.growth() > 0 && self.read_credit() == Ok(self.tail) {
            budget.refund(self.growth());
            self.memory.discard(M::MIN_SIZE);
            self.size = M::MIN_SIZE;
            self.credit_due = 0;
            self.limit = 0;
        }
    }
}

pub(super) struct Consumer<M> {
    memory: M,
    /// Where the next record is.
    head: usize,
    /// The last credit given.
    credit: usize,
    owes_credit: bool,
    /// Where the last lap ended.
    lap_end: usize,
}

impl<M: Memory> Consumer<M> {
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            head: 0,
            credit: 0,
            owes_credit: false,
            lap_end: 0,
        }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Where the next record is.
    #[inline(always)]
    pub fn place(&self) -> usize {
        self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.memory.load(self.head, Acquire) == 0
    }

    /// Takes the next record. Its bytes stay in place until credit is returned.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<(Label, M::Bytes<'_>)>, Status> {
        let mut header = self.memory.load(self.head, Acquire);
        if header == 0 {
            return Ok(None);
        }
        if header == WRAP {
            self.lap_end = mem::take(&mut self.head);
            header = self.memory.load(0, Acquire);
        }
        let len = (header >> 32) as usize;
        let end = record_end(self.head, len);
        if len > M::MAX_BYTES || end > M::LAST {
            return Err(Status::Protocol);
        }
        let label = match header & KIND {
            MESSAGE => Label::Message {
                id: (header >> 8) as u8,
                word: self.memory.load(self.head + 8, Relaxed),
            },
            BODY => Label::Body,
            _ => return Err(Status::Protocol),
        };
        self.head = end;
        self.owes_credit |= header & WANTS_CREDIT != 0;
        Ok(Some((label, self.memory.read(end - len..end))))
    }

    /// Takes the next record if it is well formed and `wanted`.
    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl FnOnce(Label, &[u8]) -> bool) -> bool {
        let before = (self.head, self.lap_end, self.owes_credit);
        let taken = (self.pop().ok().flatten()).is_some_and(|(label, bytes)| wanted(label, &bytes));
        if !taken {
            (self.head, self.lap_end, self.owes_credit) = before;
        }
        taken
    }

    /// The next records, for as long as they are messages of one length that ask for nothing, and
    /// no more than `most`. Also that length.
    #[inline(always)]
    pub fn burst(&self, most: usize) -> (M::Bytes<'_>, u16) {
        let len = (self.memory.load(self.head, Acquire) >> 32).min(LONGEST_IN_BURST) as u16;
        let (size, wanted) = (record_size(len.into()), MESSAGE | u64::from(len) << 32);
        let last = (M::LAST - size).min(self.head + (most - 1) * size);
        let mut end = self.head;
        let is_even = size == HALF || end.is_multiple_of(LINE);
        while is_even && end <= last && self.memory.load(end, Acquire) & !ID == wanted {
            end += size;
        }
        (self.memory.read(self.head..end), len)
    }

    /// Takes this many bytes of a burst's records.
    #[inline(always)]
    pub fn skip(&mut self, size: usize) {
        self.head += size;
    }

    /// Whether the producer has asked for credit.
    #[inline]
    pub fn owes_credit(&self) -> bool {
        self.owes_credit
    }

    /// Writes to every line that the next credit gives back.
    pub fn scrub(&self) {
        let (first, end) = (line_start(self.credit), line_start(self.head));
        if self.credit <= self.head {
            self.memory.clear(first..end);
        } else {
            self.memory.clear(first..self.lap_end);
            self.memory.clear(0..end);
        }
    }

    /// Gives back the room of every record taken, and returns whether there was any.
    #[inline]
    pub fn return_credit(&mut self) -> bool {
        self.owes_credit = false;
        let moved = self.credit != self.head;
        if moved {
            self.credit = self.head;
            // Pairs with the load in `Producer::read_credit`.
            self.memory.store_credit(self.head as u64, Release);
        }
        moved
    }
}
