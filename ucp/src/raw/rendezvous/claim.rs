//! The shared word through which the two ends of a rendezvous decide, without waiting for each
//! other, who copies which chunk, who ends last, and whether a cancel came in time.
//!
//! The receiver takes chunks from the front and the sender from the back. The receiver commits
//! after its last read, so a read that overlapped the sender's withdrawal never counts.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use uct::Board;
use uct::hints::LINE;

use crate::raw::direct::PAGE;

const COUNT_BITS: u32 = 19;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;
/// The sender has taken chunks, and has not written them all.
const WRITING: u64 = 1 << (2 * COUNT_BITS);
/// The sender may take no more.
const SEALED: u64 = WRITING << 1;
/// The receiver has read all the chunks that the sender has not taken.
const COMMITTED: u64 = SEALED << 1;
const SERIAL_SHIFT: u32 = COMMITTED.ilog2() + 1;

/// The board's first word is not 0 once a send has failed after offering a shared copy. Claim words start
/// beyond the pair of lines that hold it, so the peer can keep those in its cache.
const FIRST_SLOT: usize = 2 * LINE / size_of::<u64>();

/// Serial numbers run from 1 to this. A free word holds 0.
const MAX_SERIAL: u32 = (1 << (64 - SERIAL_SHIFT)) - 1;
pub(super) const MAX_CHUNKS: usize = COUNT_MASK as usize;

/// The sender's side of a link's board.
#[derive(Default)]
pub(in crate::raw) struct Claims {
    pub board: Option<Board>,
    free: Vec<u16>,
    used: usize,
    serial: u32,
}

impl Claims {
    pub fn open(&mut self, chunks: u32) -> Option<(u16, u32)> {
        let slots = self.board.as_ref()?.ours().len();
        let slot = self.free.pop().or_else(|| {
            let slot = Some(FIRST_SLOT + self.used).filter(|&slot| slot < slots)?;
            self.used += 1;
            Some(slot as u16)
        })?;
        self.serial = self.serial % MAX_SERIAL + 1;
        self.view((slot, self.serial))?.open(chunks);
        Some((slot, self.serial))
    }

    pub(super) fn view(&self, (slot, serial): (u16, u32)) -> Option<Claim<'_>> {
        let word = self.board.as_ref()?.ours().get(usize::from(slot))?;
        Some(Claim::new(word, serial))
    }

    /// Warns the receiver for good that an offer may be gone by the time that it is matched.
    #[cold]
    pub fn note_failure(&self) {
        if let Some(word) = self.board.as_ref().and_then(|it| it.ours().first()) {
            word.store(1, Ordering::Relaxed);
        }
    }

    /// Frees a slot. Returns false if the receiver has all of the payload.
    pub fn withdraw(&mut self, claim: (u16, u32)) -> bool {
        self.free.push(claim.0);
        self.view(claim).is_none_or(Claim::withdraw)
    }

    /// The same for a send whose outcome is settled. It does not wait for the word's cache line.
    pub fn close(&mut self, claim: (u16, u32)) {
        self.free.push(claim.0);
        if let Some(Claim { word, .. }) = self.view(claim) {
            word.store(0, Ordering::Relaxed);
            // A receiver that reads what the buffer holds next can no longer commit.
            fence(Ordering::Release);
        }
    }
}

/// Whether the peer has yet to take an offer back. Until it does, a receiver may start to read
/// without a look at the claim word, which would take the word from the sender just as that needs it.
pub(super) fn has_kept_its_offers(board: &Option<Board>) -> bool {
    (board.as_ref().and_then(|it| it.theirs().first()))
        .is_some_and(|word| word.load(Ordering::Relaxed) == 0)
}

/// One offer's view of its word.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    word: &'a AtomicU64,
    serial: u32,
    /// Whether the first chunk counts as taken, though the word may not show it.
    head_start: bool,
}

/// Chunks that one end must copy.
#[derive(Debug, PartialEq)]
pub(super) struct Taken {
    pub chunks: Range<u32>,
    /// Whether they were the last. Asking for more would only take the word from the peer's cache.
    pub is_last: bool,
}

/// How far the receiver had got when the sender ended its writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reader {
    /// It has yet to look at the word again, and will then see that.
    Busy,
    /// It has given up, and waits until its buffer is left alone.
    Stopped,
    Done,
}

impl<'a> Claim<'a> {
    fn new(word: &'a AtomicU64, serial: u32) -> Self {
        Self {
            word,
            serial,
            head_start: false,
        }
    }

    /// The receiver's view, by the offer's slot and serial number.
    pub fn theirs(board: &'a Board, (slot, serial): (u16, u32)) -> Option<Self> {
        Some(Self::new(board.theirs().get(usize::from(slot))?, serial))
    }

    /// The view of an end that knows whether the receiver has a head start.
    pub fn with(self, head_start: bool) -> Self {
        Self { head_start, ..self }
    }

    fn untaken(self, word: u64) -> Range<u32> {
        let front = (word >> COUNT_BITS & COUNT_MASK) as u32;
        front.max(self.head_start.into())..(word & COUNT_MASK) as u32
    }

    /// Sender: starts the offer. The message that announces it publishes this store.
    fn open(self, chunks: u32) {
        let word = u64::from(self.serial) << SERIAL_SHIFT | u64::from(chunks);
        self.word.store(word, Ordering::Relaxed);
    }

    /// Replaces the word unless the offer is gone or `next` declines, and returns the old one. It
    /// starts by writing, as after a load the cache line would have to cross a second time.
    fn exchange(self, next: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let (mut expected, mut new) = (0, 0);
        loop {
            // The release orders our copies before the other end's acquire, here or in `withdraw`.
            match (self.word).compare_exchange(expected, new, Ordering::AcqRel, Ordering::Acquire) {
                Ok(old) => return (old != 0).then_some(old),
                Err(found) if found >> SERIAL_SHIFT != u64::from(self.serial) => return None,
                Err(found) => (expected, new) = (found, next(found)?),
            }
        }
    }

    /// Receiver: takes up to `count` of the first untaken chunks.
    pub fn take_front(self, count: u32) -> Option<Taken> {
        let share = |word| count.min(self.untaken(word).len() as u32);
        let old = self.exchange(|word| {
            let front = u64::from(self.untaken(word).start + share(word));
            (share(word) > 0).then_some(word & !(COUNT_MASK << COUNT_BITS) | front << COUNT_BITS)
        })?;
        let Range { start, end } = self.untaken(old);
        let chunks = start..start + share(old);
        let is_last = chunks.end == end;
        Some(Taken { chunks, is_last })
    }

    /// Sender: takes up to `count` of the last untaken chunks.
    pub fn take_back(self, count: u32) -> Option<Taken> {
        let share = |word| count.min(self.untaken(word).len() as u32);
        let may = |word| share(word) > 0 && word & SEALED == 0;
        let old =
            self.exchange(|word| may(word).then(|| (word | WRITING) - u64::from(share(word))))?;
        let Range { start, end } = self.untaken(old);
        let chunks = end - share(old)..end;
        let is_last = chunks.start == start;
        Some(Taken { chunks, is_last })
    }

    /// Sender: declares all that it took written.
    pub fn end_writes(self) -> Reader {
        match self.exchange(|word| Some(word & !WRITING)) {
            Some(old) if old & COMMITTED != 0 => Reader::Done,
            Some(old) if old & SEALED == 0 => Reader::Busy,
            _ => Reader::Stopped,
        }
    }

    /// Sets flags, and returns whether the sender is writing.
    fn mark(self, flags: u64) -> Option<bool> {
        Some(self.exchange(|word| Some(word | flags))? & WRITING != 0)
    }

    /// Receiver: lets the sender take no more, and returns whether it is writing.
    pub fn seal(self) -> bool {
        self.mark(SEALED) == Some(true)
    }

    /// Receiver: declares its reads done, unless the offer was withdrawn. Returns whether that
    /// completes the payload.
    pub fn commit(self) -> Option<bool> {
        self.mark(COMMITTED).map(|is_writing| !is_writing)
    }

    /// Sender: ends the offer. Returns false if the receiver has all of the payload.
    fn withdraw(self) -> bool {
        self.word.swap(0, Ordering::AcqRel) & (COMMITTED | WRITING) != COMMITTED
    }
}

/// The bytes of some of the chunks of a payload. Chunks are whole pages, so the last may be empty.
pub(super) fn bytes_of(len: usize, chunks: u32, taken: Range<u32>) -> Range<usize> {
    let size = (len.div_ceil(chunks.max(1) as usize).div_ceil(PAGE)).saturating_mul(PAGE);
    let at = |chunk: u32| size.saturating_mul(chunk as usize).min(len);
    at(taken.start)..at(taken.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_threads_take_every_chunk_once() {
        let word = AtomicU64::new(0);
        let claim = Claim::new(&word, MAX_SERIAL);
        claim.open(50_000);
        let (front, back) = std::thread::scope(|scope| {
            let back = scope.spawn(|| {
                std::iter::from_fn(|| claim.take_back(3))
                    .flat_map(|it| it.chunks)
                    .collect()
            });
            (
                std::iter::from_fn(|| claim.take_front(2))
                    .flat_map(|it| it.chunks)
                    .collect(),
                back.join().unwrap(),
            )
        });
        let (front, mut back): (Vec<u32>, Vec<u32>) = (front, back);
        back.sort_unstable();
        assert_eq!(claim.seal(), !back.is_empty());
        assert!(front.into_iter().chain(back).eq(0..50_000));
    }

    #[test]
    fn either_the_commit_or_the_withdrawal_wins() {
        let word = AtomicU64::new(0);
        let (old, new) = (Claim::new(&word, 1), Claim::new(&word, 2));
        old.open(1);
        assert!(old.withdraw());
        new.open(1);
        assert_eq!(
            (old.take_front(1), old.seal(), old.commit()),
            (None, false, None)
        );
        assert!(new.commit() == Some(true) && !new.withdraw());
        assert_eq!((new.take_back(1), new.commit()), (None, None));
    }

    #[test]
    fn the_end_that_is_last_learns_so() {
        let word = AtomicU64::new(0);
        let claim = Claim::new(&word, 1);
        let share = || {
            claim.open(3);
            assert!(claim.take_front(1).is_some() && claim.take_back(1).is_some());
        };
        share();
        assert_eq!(claim.end_writes(), Reader::Busy);
        assert!(claim.commit() == Some(true) && !claim.withdraw());
        share();
        assert_eq!(claim.commit(), Some(false));
        assert!(claim.end_writes() == Reader::Done && !claim.withdraw());
        share();
        assert!(claim.seal() && claim.take_back(1).is_none());
        assert_eq!(claim.end_writes(), Reader::Stopped);
        assert!(!claim.seal() && claim.withdraw());
        // A write that fails is never declared.
        share();
        assert!(claim.commit() == Some(false) && claim.withdraw());
    }

    #[test]
    fn only_the_take_that_leaves_nothing_is_the_last() {
        let word = AtomicU64::new(0);
        let claim = Claim::new(&word, 1);
        claim.open(4);
        let taken = [claim.take_front(1), claim.take_back(1), claim.take_back(9)];
        let taken = taken.map(|it| it.map(|it| (it.chunks, it.is_last)).unwrap());
        assert_eq!(taken, [(0..1, false), (3..4, false), (1..3, true)]);
    }

    #[test]
    fn a_head_start_is_taken_by_neither_end() {
        let word = AtomicU64::new(0);
        let claim = Claim::new(&word, 1).with(true);
        let chunks = |taken: Option<Taken>| taken.map(|it| (it.chunks, it.is_last));
        claim.open(2);
        assert_eq!(chunks(claim.take_back(9)), Some((1..2, true)));
        assert_eq!((claim.take_back(1), claim.take_front(1)), (None, None));
        claim.open(3);
        assert_eq!(chunks(claim.take_front(1)), Some((1..2, false)));
        assert_eq!(chunks(claim.take_back(9)), Some((2..3, true)));
    }

    #[test]
    fn chunks_cover_the_payload() {
        for (len, chunks) in [(0, 1), (1, 2), (4097, 2), (1 << 20, 2), (5 << 30, 5120)] {
            let ranges: Vec<_> = (0..chunks)
                .map(|at| bytes_of(len, chunks, at..at + 1))
                .collect();
            assert!(ranges.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert_eq!((ranges[0].start, ranges[ranges.len() - 1].end), (0, len));
        }
    }
}
