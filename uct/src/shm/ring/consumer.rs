//! The end that reads records.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucs::Status;

use super::{BODY, HALF, ID, KIND, LINE, Label, MESSAGE, Memory, PLAIN, WANTS_CREDIT, WRAP};
use super::{gap, line_start, record_end, record_size};
use crate::Message;

/// Beside the copy of a longer message, a burst saves nothing.
const LONGEST_IN_BURST: u64 = 4200;

/// Messages of one id and length that lie side by side.
#[derive(Clone)]
pub struct Burst<'a> {
    records: &'a [u8],
    len: usize,
}

impl<'a> Burst<'a> {
    /// Takes what [`Consumer::burst`] returned.
    #[inline(always)]
    pub(in crate::shm) fn new(records: &'a [u8], len: u16) -> Self {
        let len = len.into();
        Self { records, len }
    }

    /// The length of each message.
    #[inline(always)]
    pub fn message_len(&self) -> usize {
        self.len
    }

    /// Its messages. A loop that zips them with slices needs only one counter.
    #[inline(always)]
    pub fn messages(&self) -> impl Iterator<Item = Message<'a>> + use<'a> {
        let len = self.len;
        (self.records.chunks_exact(record_size(len))).map(move |record| message_in(record, len))
    }

    /// The word of the first two messages, if they have the same.
    #[inline(always)]
    pub fn repeated_word(&self) -> Option<u64> {
        let mut words = self.clone().map(|it| it.word);
        words.next().filter(|&first| words.next() == Some(first))
    }
}

impl<'a> Iterator for Burst<'a> {
    type Item = Message<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Message<'a>> {
        let record = self.records.split_off(..record_size(self.len))?;
        Some(message_in(record, self.len))
    }
}

#[inline(always)]
fn message_in(record: &[u8], len: usize) -> Message<'_> {
    let word = |index: usize| u64::from_ne_bytes(record.as_chunks().0[index]);
    Message {
        id: (word(0) >> 8) as u8,
        word: word(1),
        bytes: &record[record.len() - len..],
    }
}

pub(in crate::shm) struct Consumer<M> {
    memory: M,
    /// Where the next record is.
    head: usize,
    /// The last credit given.
    credit: usize,
    /// The low bytes of the headers since then, merged.
    flags: u8,
    is_plain: bool,
    /// Where the last lap ended.
    lap_end: usize,
}

impl<M: Memory> Consumer<M> {
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            head: 0,
            credit: 0,
            flags: 0,
            is_plain: false,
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

    /// Starts to fetch this many lines of the next records.
    #[inline(always)]
    pub fn expect_lines(&self, lines: usize) {
        (self.memory).fetch_for_reading(self.head..self.head + lines * LINE);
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
        let end = record_end(self.head, len) + gap(header);
        if len > M::LONGEST || end > M::LAST {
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
        self.flags |= header as u8;
        Ok(Some((label, self.memory.read(end - len..end))))
    }

    /// Takes the next record if it is well formed and `wanted`.
    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl FnOnce(Label, &[u8]) -> bool) -> bool {
        let before = (self.head, self.lap_end, self.flags);
        let taken = (self.pop().ok().flatten()).is_some_and(|(label, bytes)| wanted(label, &bytes));
        if !taken {
            (self.head, self.lap_end, self.flags) = before;
        }
        taken
    }

    /// The next records, for as long as they are messages of one id and length that ask for nothing,
    /// and no more than `most`. Also that length.
    #[inline(always)]
    pub fn burst(&self, most: usize) -> (M::Bytes<'_>, u16) {
        let first = self.memory.load(self.head, Acquire);
        let len = (first >> 32).min(LONGEST_IN_BURST) as u16;
        let wanted = MESSAGE | first & ID | u64::from(len) << 32;
        let size = record_size(len.into());
        let last = (M::LAST - size).min(self.head + (most - 1) * size);
        let mut end = self.head;
        let is_even = size == HALF || end.is_multiple_of(LINE);
        if is_even {
            end = self.memory.pass_equal(end..last + 1, size, wanted);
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
        u64::from(self.flags) & WANTS_CREDIT != 0
    }

    /// Whether records are best just copied, as of the last credit that the producer asked for.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_plain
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
        if self.owes_credit() {
            self.is_plain = u64::from(mem::take(&mut self.flags)) & PLAIN != 0;
        }
        let moved = self.credit != self.head;
        if moved {
            self.credit = self.head;
            // Pairs with the load in `Producer::read_credit`.
            self.memory.store_credit(self.head as u64, Release);
        }
        moved
    }
}
