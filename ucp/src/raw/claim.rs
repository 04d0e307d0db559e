//! The shared word through which the two ends of a rendezvous decide, without waiting for each
//! other, who copies which chunk and whether a cancel came in time.
//!
//! The receiver takes chunks from the front and the sender from the back. The receiver commits
//! after its last read, so a read that overlapped the sender's withdrawal never counts.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

const COUNT_BITS: u32 = 19;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;
const COMMITTED: u64 = 1 << (2 * COUNT_BITS);
const SERIAL_SHIFT: u32 = 2 * COUNT_BITS + 1;

/// Serial numbers run from 1 to this. A free word holds 0.
pub(super) const MAX_SERIAL: u32 = (1 << (64 - SERIAL_SHIFT)) - 1;
pub(super) const MAX_CHUNKS: usize = COUNT_MASK as usize;

/// One offer's view of its word.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub word: &'a AtomicU64,
    pub serial: u32,
}

/// Chunks that one end must copy.
#[derive(Debug, PartialEq)]
pub(super) struct Taken {
    pub chunks: Range<u32>,
    /// Whether they were the last. Asking for more would only take the word from the peer's cache.
    pub is_last: bool,
}

impl Taken {
    fn of(chunks: Range<u32>, untaken: Range<u32>) -> Self {
        let is_last = chunks == untaken;
        Self { chunks, is_last }
    }
}

impl Claim<'_> {
    /// Sender: starts the offer. The message that announces it publishes this store.
    pub fn open(self, chunks: u32) {
        let word = u64::from(self.serial) << SERIAL_SHIFT | u64::from(chunks);
        self.word.store(word, Ordering::Relaxed);
    }

    /// Changes the untaken chunks, unless the offer is gone or `change` declines. Returns the old.
    fn update(self, change: impl Fn(Range<u32>) -> Option<Range<u32>>) -> Option<Range<u32>> {
        let untaken =
            |word: u64| (word >> COUNT_BITS & COUNT_MASK) as u32..(word & COUNT_MASK) as u32;
        let next = |word: u64| {
            let new = change(untaken(word)).filter(|_| self.stands(word))?;
            Some(word & !(COMMITTED - 1) | u64::from(new.start) << COUNT_BITS | u64::from(new.end))
        };
        self.exchange(next).map(untaken)
    }

    /// Replaces the word unless `next` declines, and returns the old one. It starts by writing, as
    /// after a load the cache line would have to cross a second time.
    fn exchange(self, next: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let (mut expected, mut new) = (0, 0);
        loop {
            match (self.word).compare_exchange(expected, new, Ordering::AcqRel, Ordering::Acquire) {
                Ok(old) => return (old != 0).then_some(old),
                Err(found) => (expected, new) = (found, next(found)?),
            }
        }
    }

    fn stands(self, word: u64) -> bool {
        word >> SERIAL_SHIFT == u64::from(self.serial)
    }

    /// Receiver: takes up to `count` of the first untaken chunks.
    pub fn take_front(self, count: u32) -> Option<Taken> {
        let cut = |it: &Range<u32>| it.start.saturating_add(count).min(it.end);
        let old = self.update(|it| (!it.is_empty()).then(|| cut(&it)..it.end))?;
        Some(Taken::of(old.start..cut(&old), old))
    }

    /// Sender: takes up to `count` of the last untaken chunks.
    pub fn take_back(self, count: u32) -> Option<Taken> {
        let cut = |it: &Range<u32>| it.end.saturating_sub(count).max(it.start);
        let old = self.update(|it| (!it.is_empty()).then(|| it.start..cut(&it)))?;
        Some(Taken::of(cut(&old)..old.end, old))
    }

    /// Receiver: lets the sender take no more, and returns the first chunk that it took.
    pub fn seal(self) -> Option<u32> {
        Some(self.update(|it| Some(it.end..it.end))?.end)
    }

    /// Receiver: declares the payload received, unless the offer was withdrawn.
    pub fn commit(self) -> bool {
        // The release orders our reads of the payload before the acquire in `withdraw`.
        let next = |word| self.stands(word).then_some(word | COMMITTED);
        self.exchange(next).is_some()
    }

    /// Sender: ends the offer. Returns false if the receiver had committed.
    pub fn withdraw(self) -> bool {
        self.word.swap(0, Ordering::AcqRel) & COMMITTED == 0
    }
}

/// The bytes of some of the chunks of a payload. Chunks are whole pages, so the last may be empty.
pub(super) fn bytes_of(len: usize, chunks: u32, taken: Range<u32>) -> Range<usize> {
    let size = len
        .div_ceil(chunks.max(1) as usize)
        .div_ceil(4096)
        .saturating_mul(4096);
    let at = |chunk: u32| size.saturating_mul(chunk as usize).min(len);
    at(taken.start)..at(taken.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_threads_take_every_chunk_once() {
        let word = AtomicU64::new(0);
        let claim = Claim {
            word: &word,
            serial: MAX_SERIAL,
        };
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
        assert_eq!(claim.seal(), Some(front.len() as u32));
        assert!(front.into_iter().chain(back).eq(0..50_000));
    }

    #[test]
    fn either_the_commit_or_the_withdrawal_wins() {
        let word = AtomicU64::new(0);
        let (old, new) = (
            Claim {
                word: &word,
                serial: 1,
            },
            Claim {
                word: &word,
                serial: 2,
            },
        );
        old.open(1);
        assert!(old.withdraw());
        new.open(1);
        assert_eq!(
            (old.take_front(1), old.seal(), old.commit()),
            (None, None, false)
        );
        assert!(new.commit() && !new.withdraw());
        assert_eq!((new.take_back(1), new.commit()), (None, false));
    }

    #[test]
    fn only_the_take_that_leaves_nothing_is_the_last() {
        let (word, serial) = (&AtomicU64::new(0), 1);
        let claim = Claim { word, serial };
        claim.open(4);
        let taken = [claim.take_front(1), claim.take_back(1), claim.take_back(9)];
        let taken = taken.map(|it| it.map(|it| (it.chunks, it.is_last)).unwrap());
        assert_eq!(taken, [(0..1, false), (3..4, false), (1..3, true)]);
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
