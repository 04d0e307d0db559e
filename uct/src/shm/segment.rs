//! The layout of the memory that a link's two ends share. Only pages that get used exist.

// Reads and writes the mapping through pointers.
#![allow(unsafe_code)]

use std::hint::cold_path;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{Advice, madvise};
use ucs::Result;

use super::ring::{INLINE, LINE, Memory, PAIRED};
use crate::copy::Pace;
use crate::hints::{demote, prefetch_for_reading, prefetch_for_writing};
use crate::shared_memory::Mapping;
use crate::{Attr, BoardWords};

const PAGE: usize = 4096;
/// Each offer under way needs one, or it is sent as messages. Unused pages take no memory.
const BOARD_WORDS: usize = 4096;
const RING_LEN: usize = (Ring::LAST + LINE).next_multiple_of(PAGE);

/// A word that is alone in the pair of lines that processors fetch together.
#[repr(C, align(128))]
pub(super) struct Lone(pub AtomicU64);

/// What one end tells the other.
#[repr(C)]
pub(super) struct Signals {
    /// How it learns of news; see [`Channel`](super::channel::Channel). The other end reads this
    /// at every send, so it must change rarely.
    pub attention: Lone,
    /// Not zero while it sleeps until the ring that it writes has room.
    pub wants_room: Lone,
}

/// A ring's credit, far from every line in frequent use. The time of its load shows the
/// [distance](super::distance), so a processor must not fetch it along with those.
#[repr(C, align(1024))]
struct Credit {
    _gap: [AtomicU64; 112],
    word: AtomicU64,
}

/// The lines behind a shuttle's first, and the most bytes in it.
pub(super) const LATER_LINES: usize = 8;
pub(super) const CARGO: usize = INLINE + LATER_LINES * LINE;

/// A [shuttle](super::shuttle)'s first line, and those behind it for bytes past [`INLINE`].
#[repr(C, align(128))]
pub(super) struct Line {
    pub header: AtomicU64,
    pub word: AtomicU64,
    bytes: [AtomicU64; CARGO / 8],
}

#[repr(C, align(4096))]
struct Page<T>(T);

/// What comes before the two rings. Each array has the connecting end's part first.
#[repr(C)]
struct Front {
    signals: [Signals; 2],
    shuttles: [Line; 2],
    credits: [Credit; 2],
    board: Page<[[AtomicU64; BOARD_WORDS]; 2]>,
}

const _: () = assert!(size_of::<Front>() == 17 * PAGE);
const LEN: usize = size_of::<Front>() + 2 * RING_LEN;

/// One end's view of a segment.
pub(super) struct Segment {
    mapping: Mapping,
    pub side: usize,
}

impl Segment {
    /// For the connecting end.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create("ferrux-link", LEN)?;
        let mapping = mapping.private();
        Ok((Self { mapping, side: 0 }, file))
    }

    /// For the accepting end.
    pub fn open(file: OwnedFd) -> Result<Self> {
        let mapping = Mapping::open(file, LEN)?.private();
        Ok(Self { mapping, side: 1 })
    }

    fn front(&self) -> &Front {
        // SAFETY: the mapping is aligned to a page and long enough, and `Front` is all atomics.
        unsafe { self.mapping.start().cast().as_ref() }
    }

    /// The ring that this end writes, and the one that it reads.
    pub fn rings(self: &Arc<Self>) -> (Ring, Ring) {
        let read_by = |side: usize| Ring {
            // SAFETY: `LEN` has room for two rings after the front.
            start: unsafe { (self.mapping.start()).add(size_of::<Front>() + side * RING_LEN) },
            reader: NonNull::from(&self.front().signals[side]),
            credit: NonNull::from(&self.front().credits[side].word),
            _segment: Arc::clone(self),
        };
        (read_by(1 - self.side), read_by(self.side))
    }

    /// With the one first that this end holds at the start.
    pub fn lines(self: &Arc<Self>) -> Lines {
        Lines {
            pair: [self.side, 1 - self.side].map(|it| NonNull::from(&self.front().shuttles[it])),
            _segment: Arc::clone(self),
        }
    }
}

impl BoardWords for Segment {
    fn ours(&self) -> &[AtomicU64] {
        &self.front().board.0[self.side]
    }

    fn theirs(&self) -> &[AtomicU64] {
        &self.front().board.0[1 - self.side]
    }
}

/// The memory of a link's shuttles.
pub(super) struct Lines {
    pair: [NonNull<Line>; 2],
    _segment: Arc<Segment>,
}

// SAFETY: the pointers lead into the segment, which it keeps alive and which any thread may use.
unsafe impl Send for Lines {}

impl Lines {
    #[inline(always)]
    pub fn get(&self, second: bool) -> &Line {
        // SAFETY: it came from a reference into the segment.
        unsafe { self.pair[usize::from(second)].as_ref() }
    }

    /// The first `len` bytes of a line, if it has that many.
    #[inline(always)]
    pub fn peek(&mut self, second: bool, len: usize) -> Option<&[u8]> {
        let start = self.get(second).bytes.as_ptr().cast();
        // SAFETY: there are `CARGO` bytes, and the exclusive borrow keeps this end from writing them.
        // As in a ring, a peer that writes out of turn changes only their values.
        unsafe { slice::from_raw_parts(start, CARGO) }.get(..len)
    }

    #[inline(always)]
    pub fn swap(&mut self) {
        self.pair.swap(0, 1);
    }
}

impl Line {
    /// Copies `len` bytes, if there are that many.
    #[inline(always)]
    pub fn read<'a>(&self, len: usize, into: &'a mut [u8; CARGO]) -> Option<&'a [u8]> {
        let (from, to) = (self.bytes.as_ptr().cast(), into.as_mut_ptr());
        // SAFETY: both have `CARGO` bytes. As in a ring, a peer that writes out of turn changes only
        // their values.
        unsafe {
            match len {
                ..=PAIRED => ptr::copy_nonoverlapping(from, to, PAIRED),
                _ if len <= INLINE => ptr::copy_nonoverlapping(from, to, INLINE),
                _ if len <= INLINE + LINE => ptr::copy_nonoverlapping(from, to, INLINE + LINE),
                _ => {
                    cold_path();
                    ptr::copy_nonoverlapping(from, to, len.min(CARGO));
                }
            }
        }
        into.get(..len)
    }

    /// Starts to fetch the lines behind the first that would hold `len` bytes.
    #[inline(always)]
    pub fn touch(&self, len: usize, fetch: impl Fn(*const u8)) {
        for at in (INLINE..len).step_by(LINE) {
            fetch(self.bytes.as_ptr().cast::<u8>().wrapping_add(at));
        }
    }

    #[inline(always)]
    pub fn write(&self, at: usize, bytes: &[u8]) {
        assert!(bytes.len() <= CARGO && at <= CARGO - bytes.len());
        let start = self.bytes.as_ptr().cast::<u8>().cast_mut();
        // SAFETY: the range is inside atomics, and `peek` lends them only while it has all the `Lines`.
        unsafe { copy(bytes, start.add(at), Pace::Awaited) };
    }
}

/// Copies without a call, up to twice [`INLINE`] bytes.
///
/// # Safety
/// `to` must be writable for all of `bytes`, and apart from them.
#[inline(always)]
unsafe fn copy(bytes: &[u8], to: *mut u8, pace: Pace) {
    let (from, len) = (bytes.as_ptr(), bytes.len());
    // Copies `size` bytes at `offset`. With a constant size, that is one move.
    // SAFETY: every use stays below `len`.
    let part = |offset, size| unsafe {
        ptr::copy_nonoverlapping(from.add(offset), to.add(offset), size);
    };
    if (8..=16).contains(&len) {
        part(0, 8);
        part(len - 8, 8);
    } else if len > 2 * INLINE {
        // SAFETY: the caller's promise.
        unsafe { crate::copy(from, to, len, pace) };
    } else if len > INLINE {
        part(0, INLINE);
        part(len - INLINE, INLINE);
    } else if len > 16 {
        part(0, 16);
        part(len / 2 - 8, 16);
        part(len - 16, 16);
    } else if len >= 4 {
        part(0, 4);
        part(len - 4, 4);
    } else if len > 0 {
        part(0, 1);
        part(len / 2, 1);
        part(len - 1, 1);
    }
}

/// The memory of one ring. Every access is checked against its bounds.
#[derive(Clone)]
pub(super) struct Ring {
    start: NonNull<u8>,
    reader: NonNull<Signals>,
    credit: NonNull<AtomicU64>,
    _segment: Arc<Segment>,
}

// SAFETY: the pointers lead into the segment, which it keeps alive and which any thread may use.
unsafe impl Send for Ring {}

impl Ring {
    /// The signals of the end that reads this ring.
    #[inline(always)]
    pub fn reader(&self) -> &Signals {
        // SAFETY: it came from a reference into the segment.
        unsafe { self.reader.as_ref() }
    }

    #[inline(always)]
    fn credit(&self) -> &AtomicU64 {
        // SAFETY: it came from a reference into the segment.
        unsafe { self.credit.as_ref() }
    }

    #[inline(always)]
    fn locate(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at.checked_add(len).is_some_and(|end| end <= RING_LEN));
        // SAFETY: the offset is inside the ring.
        unsafe { self.start.as_ptr().add(at) }
    }

    #[inline(always)]
    fn hint(&self, lines: Range<usize>, hint: impl Fn(*const u8)) {
        let first = self.start.as_ptr().wrapping_add(lines.start);
        for line in 0..lines.len().div_ceil(LINE) {
            hint(first.wrapping_add(line * LINE));
        }
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        assert!(at < RING_LEN);
        // SAFETY: the word is aligned, and inside the ring, which is whole pages.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().add(at & !7).cast()) }
    }
}

impl Memory for Ring {
    const MIN_SIZE: usize = 16 << 10;
    const USUAL_SIZE: usize = 256 << 10;
    const MAX_SIZE: usize = 1 << 20;
    const MAX_BYTES: usize = Attr::MIN_WHOLE;
    const LONGEST: usize = Self::MAX_BYTES + (8 << 10);

    type Bytes<'a> = &'a [u8];

    #[inline(always)]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline(always)]
    fn store(&self, at: usize, word: u64, order: Ordering) {
        self.word(at).store(word, order);
    }

    #[inline(always)]
    fn read(&self, range: Range<usize>) -> &[u8] {
        let len = range.end.wrapping_sub(range.start);
        // SAFETY: the bytes are inside the ring, and the producer leaves them alone until it has
        // credit. A process that breaks that rule changes their values, never their place.
        unsafe { slice::from_raw_parts(self.locate(range.start, len), len) }
    }

    #[inline(always)]
    fn write(&self, at: usize, bytes: &[u8], pace: Pace) {
        // SAFETY: the range is inside the ring, and nothing borrows a ring's free room.
        unsafe { copy(bytes, self.locate(at, bytes.len()), pace) };
    }

    #[inline(always)]
    fn pass_equal(&self, places: Range<usize>, step: usize, wanted: u64) -> usize {
        let end = places.end.div_ceil(8);
        // SAFETY: the words are aligned, and inside the ring.
        let words: &[AtomicU64] =
            unsafe { slice::from_raw_parts(self.locate(0, end.saturating_mul(8)).cast(), end) };
        let mut at = places.start / 8;
        while (words.get(at)).is_some_and(|word| word.load(Ordering::Acquire) == wanted) {
            at += step / 8;
        }
        at * 8
    }

    #[inline(always)]
    fn clear(&self, lines: Range<usize>) {
        let count = lines.len().div_ceil(LINE);
        let first = self.locate(lines.start & !7, count.saturating_mul(LINE));
        // SAFETY: the words are aligned, and inside the ring.
        let lines: &[[AtomicU64; LINE / 8]] = unsafe { slice::from_raw_parts(first.cast(), count) };
        for [word, ..] in lines {
            word.store(0, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn fetch_for_writing(&self, lines: Range<usize>) {
        self.hint(lines, prefetch_for_writing);
    }

    #[inline(always)]
    fn fetch_for_reading(&self, lines: Range<usize>) {
        self.hint(lines, prefetch_for_reading);
    }

    #[inline(always)]
    fn demote(&self, lines: Range<usize>) {
        self.hint(lines, demote);
    }

    #[inline]
    fn load_credit(&self, order: Ordering) -> u64 {
        self.credit().load(order)
    }

    #[inline]
    fn store_credit(&self, credit: u64, order: Ordering) {
        self.credit().store(credit, order);
    }

    fn discard(&self, at: usize) {
        // The system's pages may be larger than `PAGE`, and a partial one is not ours alone.
        let page = rustix::param::page_size();
        let base = self.start.addr().get();
        let from = (base + at).next_multiple_of(page) - base;
        let len = ((base + RING_LEN) / page * page - base).saturating_sub(from);
        // SAFETY: the pages are inside the ring, and hold no record. Failure leaves them as is.
        let _ = unsafe { madvise(self.locate(from, len).cast(), len, Advice::LinuxRemove) };
    }
}
