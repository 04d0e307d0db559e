//! The end that writes records, and decides on the ring's size and on where its lines should be.

use std::hint::cold_path;
use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucs::Status;

use super::{BODY, HALF, INLINE, LINE, Label, MESSAGE, Memory, PLAIN, SPACED, WANTS_CREDIT, WRAP};
use super::{BRIEF, BRIEF_AHEAD, PAIRED, Row, gap, line_start, record_end, record_size};
use crate::copy::{BELOW_STRINGS, Pace};
use crate::processor::is_recent_amd;
use crate::shm::distance::Distance;

/// From this length, a record's lines are worth fetching together.
const LONG: usize = 384;
const LONGEST_HANDED: usize = 4200;
/// After replies that take this much, to fetch the line that the consumer polls only makes it look
/// again, and read ahead into the next reply's lines.
const LEAST_UNANNOUNCED: usize = 16 * LINE;
/// The least that a busy producer fetches ahead.
const AHEAD: usize = 24 * LINE;
/// How far ahead an idle producer clears lines.
const PREPARE_MOST: usize = 64 << 10;
/// How much a send and an idle poll clear at once, so that the cache misses overlap.
const CLEAR_STEP: usize = 32 * LINE;
const PREPARE_STEP: usize = 128 * LINE;
/// How far a processor reads ahead, how much of that an idle poll takes back, and how many polls do.
const KEPT_MOST: usize = 32 * LINE;
const KEEP_STEP: usize = 4 * LINE;
const KEEPS: usize = 512;
const REPLIES_IN_A_LAP: usize = 64;

/// The memory that a worker's rings may still grow by.
pub(in crate::shm) struct Budget {
    pub(super) left: usize,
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

pub(in crate::shm) struct Producer<M> {
    memory: M,
    /// A second handle, kept for [rows](Row). A clone is atomic, and would wait for every earlier store.
    spare: Option<M>,
    /// Where the next record goes.
    tail: usize,
    /// A record that ends below this needs no decision.
    limit: usize,
    /// The same, for when the present row has ended.
    limit_after_row: usize,
    /// The line of the last credit seen. Above `tail`, it means that the consumer is still in the lap before.
    head: usize,
    /// What it has paid for, and the most of that which a lap may use.
    pub(super) size: usize,
    longest_lap: usize,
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
    pub distance: Distance,
    /// Whether the latest long message has more than one record.
    pub is_cutting: bool,
}

impl<M: Memory> Producer<M> {
    pub fn new(memory: M, distance: Distance) -> Self {
        const { assert!(record_size(M::MAX_BYTES) <= M::MIN_SIZE / 4 * 3) };
        Self {
            memory,
            spare: None,
            tail: 0,
            limit: 0,
            limit_after_row: 0,
            head: 0,
            size: M::MIN_SIZE,
            longest_lap: M::USUAL_SIZE,
            credit_due: M::MIN_SIZE / 4,
            wanted: 0,
            is_cramped: false,
            clean: M::LAST + LINE,
            clean_next_lap: 0,
            burst: 0,
            kept: 0,
            keeps: 0,
            distance,
            is_cutting: false,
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
        if !self.distance.is_near() && self.kept < LEAST_UNANNOUNCED {
            (self.memory).fetch_for_writing(self.tail..self.tail + 3 * LINE);
        }
    }

    /// Appends a record if that takes no decision, which is the common case. If it is `spaced`, a
    /// consumer that has polled its header has not taken the lines that were prepared for its bytes.
    #[inline(always)]
    pub fn push_quickly(
        &mut self,
        label: Label,
        spaced: bool,
        first: &[u8],
        second: &[u8],
    ) -> bool {
        let mut flags = if spaced { SPACED } else { 0 };
        let len = first.len() + second.len();
        let end = record_end(self.tail, len) + gap(flags);
        if end >= self.limit {
            cold_path();
            // A long record is often the one that must ask for credit, and that takes no decision.
            if len < LONG || self.limit == 0 || end >= self.room_end() {
                return false;
            }
            flags |= self.ask_for_credit(end, len);
            self.limit = self.room_end().min(self.credit_due);
        }
        self.publish(label, flags, first, second);
        true
    }

    /// Whether several records have gone since the last idle moment.
    #[inline(always)]
    pub fn is_in_a_run(&self) -> bool {
        self.burst > 2 * LINE
    }

    /// Sets aside the cleared room that needs no decision, if there is any. Until the row is
    /// [ended](Self::end_row), nothing but a quick push may be tried, and that fails.
    ///
    /// If it is `roomy`, the ring grows in place of any fetching ahead. That suits a near reader,
    /// as each request for credit ends a row.
    pub fn start_row(&mut self, roomy: bool) -> Option<Row<M>>
    where
        M: Clone,
    {
        let places = self.tail..self.limit.min(self.clean).saturating_sub(HALF);
        if places.is_empty() {
            return None;
        }
        self.is_cramped |= roomy;
        self.limit_after_row = mem::take(&mut self.limit);
        let memory = self.spare.take().unwrap_or_else(|| self.memory.clone());
        Some(Row::new(memory, places, [!roomy, !self.distance.is_near()]))
    }

    /// Goes on behind a row's records, and returns how many those are.
    pub fn end_row(&mut self, row: Row<M>) -> usize {
        let count = row.count_from(self.tail);
        self.burst += row.place() - mem::replace(&mut self.tail, row.place());
        (self.limit, self.spare) = (self.limit_after_row, Some(row.memory));
        count
    }

    /// The most bytes that a record may have at the ring's present size.
    #[inline(always)]
    pub fn longest(&self) -> usize {
        match self.size >= 2 * record_size(M::LONGEST) {
            true => M::LONGEST,
            false => M::MAX_BYTES,
        }
    }

    /// Whether a record may have this length. If it may in a larger ring, this one will grow.
    pub fn make_way_for(&mut self, len: usize) -> bool {
        self.is_cramped |= (self.longest() + 1..=M::LONGEST).contains(&len);
        len <= self.longest()
    }

    /// Appends a record of at most [`longest`](Self::longest), unless the ring is full.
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
            flags = self.ask_for_credit(end, len);
        }
        self.publish(label, flags, first, second);
        if let Some(at) = wrap_at {
            // After the record, so that the consumer never sees the last lap's first header.
            self.memory.store(at, WRAP, Release);
            self.is_cramped = false;
        }

        self.limit = self.room_end().min(self.credit_due);
        Ok(true)
    }

    /// A record that ends below this is known to fit.
    #[inline(always)]
    fn room_end(&self) -> usize {
        match self.head > self.tail {
            true => self.lap().min(self.head),
            false => self.lap(),
        }
    }

    /// Returns the flags for a record that has `len` bytes and ends at `end`.
    #[inline(always)]
    fn ask_for_credit(&mut self, end: usize, len: usize) -> u64 {
        self.credit_due = line_start(end) + self.size.min(M::USUAL_SIZE) / 4;
        WANTS_CREDIT | if self.is_plain(len) { PLAIN } else { 0 }
    }

    /// Whether a record of this length is best just copied, with no line moved ahead of time. Only
    /// processors from Zen 4 on get the longest ones, and do as well by themselves in a row of those.
    #[inline(always)]
    fn is_plain(&self, len: usize) -> bool {
        self.distance.is_near() || self.is_long_cut(len)
    }

    /// Whether a record of this length is a piece of a message, and of the longest kind.
    #[inline(always)]
    fn is_long_cut(&self, len: usize) -> bool {
        len > M::MAX_BYTES && self.is_cutting
    }

    #[inline(always)]
    fn publish(&mut self, label: Label, flags: u64, first: &[u8], second: &[u8]) {
        let len = first.len() + second.len();
        let at = self.tail;
        // One check, which lets the compiler drop the memory's own.
        assert!(len <= M::LONGEST && at < M::LAST);
        let end = record_end(at, len) + gap(flags);
        let (kind, word) = match label {
            Label::Message { id, word } => (MESSAGE | u64::from(id) << 8, word),
            Label::Body => (BODY, 0),
        };
        self.tail = end;
        self.burst += end - at;
        if (LONG..=M::MAX_BYTES).contains(&len) && !self.distance.is_near() {
            self.memory.fetch_for_writing(at..end + LINE);
        }
        // Only replies are spaced, and somebody waits for those.
        let is_awaited = flags & SPACED != 0 && len <= M::MAX_BYTES;
        let pace = if is_awaited { Pace::Awaited } else { Pace::Run };
        let is_string = !is_awaited && len > BELOW_STRINGS && is_recent_amd() && self.is_plain(len);
        // A string instruction would wait for that header's line. Other copies hide the wait.
        if !is_string {
            self.clear_next_header(end, len);
        }
        self.memory.write(end - len, first, pace);
        let follows_others = self.burst > 2 * (end - at);
        self.memory.write(end - second.len(), second, pace);
        if is_string {
            self.clear_next_header(end, len);
        }
        self.memory.store(at + 8, word, Relaxed);
        // Pairs with the loads in `Consumer`.
        self.memory
            .store(at, kind | flags | (len as u64) << 32, Release);
        // The reader of a run is behind, and finds its lines sooner there.
        if len <= INLINE && end.is_multiple_of(LINE) && self.is_in_a_run() {
            self.memory.demote(at..at + 1);
        }
        // One that has caught up takes the next lines too, and each record would wait for its own.
        if (PAIRED + 1..=BRIEF).contains(&len) && self.is_in_a_run() && !self.distance.is_near() {
            self.memory.fetch_for_writing(end..end + BRIEF_AHEAD);
        }
        // That string instruction overwrites the reader's lines without fetching them, so a cut
        // message needs none prepared either.
        if is_string && self.is_long_cut(len) {
            self.burst = 0;
        } else if len > BRIEF && follows_others && !is_string {
            self.fetch_ahead(end - at);
        }
    }

    /// Must come before the header of the record that has `len` bytes and ends at `end`.
    #[inline(always)]
    fn clear_next_header(&mut self, end: usize, len: usize) {
        if !end.is_multiple_of(LINE) {
            self.memory.store(end, 0, Relaxed);
        } else if end >= self.clean {
            // Another long record would only overwrite lines that were cleared ahead.
            let step = if len >= LONG { 0 } else { CLEAR_STEP };
            self.clean = (end + step).min(self.limit).max(end + LINE);
            self.memory.clear(end..self.clean);
        }
    }

    /// Follows a record of this size in a run. Starts to take as much of the free room ahead from the
    /// reader's cache, so that later records need not wait for it.
    #[inline(always)]
    fn fetch_ahead(&self, size: usize) {
        let mut far = self.tail + LINE + size.max(AHEAD);
        let first = far - size;
        if self.head > self.tail {
            far = far.min(self.head);
        }
        self.memory.fetch_for_writing(first..far);
    }

    /// Follows a reply. Moves its later lines to where an idle reader finds them sooner. That delays
    /// the writer, so it suits only a lone record of moderate size.
    #[inline(always)]
    pub fn hand_over(&mut self, len: usize) {
        if (INLINE + 1..=LONGEST_HANDED).contains(&len)
            && self.burst <= record_size(len) + HALF
            && !self.distance.is_near()
        {
            self.memory.demote(self.tail + LINE - self.burst..self.tail);
        }
    }

    /// Comes before a reply that takes a decision. A wrap costs the reader one more miss, which
    /// should not come with every few replies. If it is `roomy`, it may fill more of the cache.
    #[inline(always)]
    pub fn expect_replies(&mut self, len: usize, roomy: bool) {
        let size = record_size(len);
        self.is_cramped |= match roomy {
            true => size * REPLIES_IN_A_LAP > self.size,
            false => size > M::MIN_SIZE / 4 && self.size == M::MIN_SIZE,
        };
    }

    /// Whether no long record has gone since the last idle moment.
    #[inline(always)]
    pub fn is_at_rest(&self) -> bool {
        self.burst < LONG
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
            let lap_end = self.size.min(self.longest_lap) + wanted.min(record_size(M::MAX_BYTES));
            (&mut self.clean, lap_end.min(far))
        };
        let stop = goal.min(*clean + PREPARE_STEP);
        if *clean < stop {
            self.memory.fetch_for_writing(*clean..stop);
            self.memory.clear(mem::replace(clean, stop)..stop);
        }
        if stop == goal {
            (self.burst, self.kept) = (0, wanted.min(KEPT_MOST));
            let is_worth_keeping = (LONG..M::MIN_SIZE).contains(&wanted)
                && !(self.distance.is_near() && is_recent_amd());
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

    /// Whether the consumer is near. A ring that carries little would seldom find out, so until then
    /// each call times the credit that the last one asked for.
    pub fn check_near(&mut self) -> bool {
        if !self.distance.is_near() {
            self.distance.doubt();
            // A send will report bad credit.
            let _ = self.read_credit();
            (self.credit_due, self.limit) = (0, 0);
        }
        self.distance.is_near()
    }

    /// Comes before a record that takes a decision. While it `is_deep`, the ring grows past the
    /// reader's own cache, whether or not it fills up.
    #[inline(always)]
    pub fn set_deep(&mut self, is_deep: bool) {
        self.longest_lap = if is_deep { M::MAX_SIZE } else { M::USUAL_SIZE };
        self.is_cramped |= is_deep;
    }

    /// Has the ring grow at the end of this lap, if it may, whether or not it fills up.
    pub fn grow_soon(&mut self) {
        self.is_cramped = true;
    }

    /// A record begins below this.
    #[inline(always)]
    fn lap(&self) -> usize {
        self.size.min(self.longest_lap)
    }

    fn at_lap_end(&self) -> bool {
        self.head <= self.tail && self.tail >= self.lap()
    }

    /// Whether there is room for a record and the header after it.
    fn fits(&self, size: usize) -> bool {
        if self.head > self.tail {
            self.tail.next_multiple_of(LINE) + size < self.head
        } else {
            self.tail < self.lap() || size < self.head
        }
    }

    fn read_credit(&mut self) -> Result<usize, Status> {
        // Pairs with the store in `Consumer::return_credit`.
        let load = || self.memory.load_credit(Acquire);
        let credit = (self.distance).observe(load, |&it| line_start(it as usize) != self.head);
        if credit > M::LAST as u64 || !credit.is_multiple_of(HALF as u64) {
            return Err(Status::Protocol);
        }
        self.head = line_start(credit as usize);
        Ok(credit as usize)
    }

    fn make_room(&mut self, size: usize, budget: &mut Budget) -> Result<bool, Status> {
        // Credit from a deeper lap would put the wrap off.
        if !self.fits(size) || (self.lap()..self.head).contains(&self.tail) {
            self.read_credit()?;
            self.is_cramped |= !self.fits(size);
        }
        if self.is_cramped
            && self.at_lap_end()
            && self.size < self.longest_lap
            && budget.take(self.size)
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
            self.wanted = self.wanted.min(record_size(M::MAX_BYTES));
            self.credit_due = 0;
            self.limit = 0;
        }
    }
}
