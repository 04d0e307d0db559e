//! Addresses that cannot be a device's, whatever the program has allocated or freed.
//!
//! Asking a GPU driver about a pointer takes as long as the rest of a short send, and most short
//! messages lie on the heap or the stack.

// Reads where libc has the heap and the stack.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::arenas::Arenas;
use crate::rcache::maps;

/// Linux keeps other mappings at least 128 MiB from the top of the first thread's stack.
const STACK_REACH: usize = 64 << 20;
const PAGE_BITS: u32 = 12;
/// A range takes one word, so that no reader sees half of it: its first page, above its pages.
const COUNT_BITS: u32 = 28;

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    /// Where the heap ends now.
    #[link_name = "__curbrk"]
    safe static BREAK: AtomicUsize;
}
#[cfg(not(target_env = "gnu"))]
static BREAK: AtomicUsize = AtomicUsize::new(0);

/// What the C library has taken by moving the program's break.
#[derive(Clone, Copy)]
pub struct Heap {
    start: usize,
}

impl Heap {
    /// Holds no address.
    pub const NONE: Self = Self { start: usize::MAX };

    /// Whether it reaches this address now.
    #[inline(always)]
    pub fn holds(&self, address: usize) -> bool {
        self.start <= address && address < BREAK.load(Relaxed)
    }
}

impl Default for Heap {
    fn default() -> Self {
        let mapping = maps::anonymous(BREAK.load(Relaxed).wrapping_sub(1));
        mapping.map_or(Self::NONE, |it| Self { start: it.start })
    }
}

/// The heap with its arenas, the first thread's stack, and a few ranges that their owner vouches for.
pub struct KnownHost {
    heap: Heap,
    stack_top: usize,
    arenas: Arenas,
    ranges: [AtomicU64; 4],
}

impl Default for KnownHost {
    fn default() -> Self {
        Self {
            heap: Heap::default(),
            // SAFETY: the call only looks a value up. The kernel puts these bytes above the frames.
            stack_top: unsafe { libc::getauxval(libc::AT_RANDOM) } as usize,
            arenas: Arenas::default(),
            ranges: Default::default(),
        }
    }
}

impl KnownHost {
    /// The part that is quickest to test, for a caller that keeps it at hand.
    pub fn heap(&self) -> Heap {
        self.heap
    }

    /// False says nothing.
    #[inline(always)]
    pub fn holds(&self, address: usize) -> bool {
        let page = address as u64 >> PAGE_BITS;
        let covers =
            |range: u64| page.wrapping_sub(range >> COUNT_BITS) < range % (1 << COUNT_BITS);
        self.heap.holds(address)
            || self.stack_top.wrapping_sub(address) < STACK_REACH
            || self.arenas.holds(address)
            || self.ranges.iter().any(|range| covers(range.load(Relaxed)))
    }

    /// Follows a driver's word that an address is in host memory. Its surroundings may be known from
    /// then on.
    #[inline]
    pub fn learn(&self, address: usize) {
        self.arenas.look_at(address);
    }

    /// Adds host memory if there is room. It must be removed before it is unmapped.
    pub fn add(&self, range: Range<usize>) {
        self.replace(0, pack(range));
    }

    /// Undoes [`add`](Self::add).
    pub fn remove(&self, range: Range<usize>) {
        self.replace(pack(range), 0);
    }

    fn replace(&self, old: u64, new: u64) {
        let mut ranges = self.ranges.iter();
        ranges.any(|range| range.compare_exchange(old, new, Relaxed, Relaxed).is_ok());
    }
}

/// The pages that a range touches, or none if they do not fit a word.
fn pack(range: Range<usize>) -> u64 {
    let first = range.start as u64 >> PAGE_BITS;
    let count = (range.end as u64).div_ceil(1 << PAGE_BITS) - first;
    match first.leading_zeros() >= COUNT_BITS && count >> COUNT_BITS == 0 {
        true => first << COUNT_BITS | count,
        false => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_knows_the_heap_and_the_stack_but_no_other_mapping() {
        let (known, mapped) = (KnownHost::default(), vec![0_u8; 64 << 20]);
        // Sanitizers bring an allocator that leaves the heap empty.
        let heap = maps::anonymous(BREAK.load(Relaxed).wrapping_sub(1));
        assert!(heap.is_none_or(|heap| known.holds(heap.start)));
        assert!(known.holds(known.stack_top - 100));
        let beyond_the_heap = BREAK.load(Relaxed) + (1 << 30);
        for address in [0, beyond_the_heap, mapped.as_ptr().addr(), usize::MAX] {
            assert!(!known.holds(address), "{address:#x}");
        }
    }

    #[test]
    fn a_range_counts_in_whole_pages_until_it_is_removed() {
        let (known, start) = (KnownHost::default(), 0x1234_5678_9000);
        let found = || [start - 1, start, start + 8191, start + 8192].map(|it| known.holds(it));
        known.add(start..start + 4097);
        assert_eq!(found(), [false, true, true, false]);
        known.remove(start..start + 4097);
        assert_eq!(found(), [false; 4]);
        known.add(1 << 50..(1 << 50) + 1);
        assert!(!known.holds(1 << 50) && !known.holds(0));
    }
}
