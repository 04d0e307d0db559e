//! Finds the shelf's receives by tag, for as long as they share one mask.
//!
//! A bucket chains its slots from the oldest on. A general hash map would cost several times as much.

use crate::raw::matcher::Pattern;

/// Ends a chain.
const END: u16 = u16::MAX;
/// In place of a successor: the slot is in no chain.
const ABSENT: u16 = u16::MAX - 1;

#[derive(Clone, Copy)]
struct Entry {
    bits: u64,
    next: u16,
}

#[derive(Clone, Copy)]
struct Bucket {
    first: u16,
    last: u16,
}

/// A slot in its chain. It holds until the index next changes.
#[derive(Clone, Copy)]
pub struct Link {
    bucket: usize,
    before: u16,
    slot: u16,
}

impl Link {
    #[inline(always)]
    pub fn slot(self) -> usize {
        self.slot.into()
    }
}

#[derive(Default)]
pub struct Index {
    mask: u64,
    len: usize,
    /// One for each slot.
    entries: Vec<Entry>,
    /// A power of two of them.
    buckets: Vec<Bucket>,
}

impl Index {
    /// Empties it, for a power of two of slots.
    pub fn reset(&mut self, slots: usize) {
        assert!(slots < ABSENT.into());
        let (first, last, next) = (END, END, ABSENT);
        self.len = 0;
        self.entries.clear();
        self.entries.resize(slots, Entry { bits: 0, next });
        self.buckets.clear();
        self.buckets.resize(2 * slots, Bucket { first, last });
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn holds(&self, slot: usize) -> bool {
        self.entries[slot].next != ABSENT
    }

    /// The top bits of a Fibonacci hash, which spreads ranks and counters wherever a tag has them.
    #[inline(always)]
    fn bucket(&self, bits: u64) -> usize {
        let hash = u128::from(bits.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        ((hash * self.buckets.len() as u128) >> 64) as usize
    }

    /// Adds the youngest receive, unless its mask differs from the others'.
    #[inline(always)]
    pub fn add(&mut self, slot: usize, Pattern { bits, mask }: Pattern) -> bool {
        if self.len > 0 && mask != self.mask {
            return false;
        }
        (self.mask, self.len) = (mask, self.len + 1);
        self.entries[slot] = Entry { bits, next: END };
        let bucket = self.bucket(bits);
        let bucket = &mut self.buckets[bucket];
        match bucket.first {
            END => bucket.first = slot as u16,
            _ => self.entries[usize::from(bucket.last)].next = slot as u16,
        }
        bucket.last = slot as u16;
        true
    }

    /// The oldest receive that accepts `tag`.
    #[inline(always)]
    pub fn find(&self, tag: u64) -> Option<Link> {
        let wanted = tag & self.mask;
        let bucket = self.bucket(wanted);
        let (mut before, mut slot) = (END, self.buckets.get(bucket)?.first);
        loop {
            let entry = self.entries.get(usize::from(slot))?;
            if entry.bits == wanted {
                return Some(Link {
                    bucket,
                    before,
                    slot,
                });
            }
            (before, slot) = (slot, entry.next);
        }
    }

    /// The link of the oldest receive of all, which has this slot.
    pub fn oldest_at(&self, slot: usize) -> Link {
        Link {
            bucket: self.bucket(self.entries[slot].bits),
            before: END,
            slot: slot as u16,
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, link: Link) {
        let next = std::mem::replace(&mut self.entries[link.slot()].next, ABSENT);
        let bucket = &mut self.buckets[link.bucket];
        match self.entries.get_mut(usize::from(link.before)) {
            Some(before) => before.next = next,
            None => bucket.first = next,
        }
        if next == END {
            bucket.last = link.before;
        }
        self.len -= 1;
    }
}
