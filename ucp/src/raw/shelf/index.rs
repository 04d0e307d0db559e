//! Finds the shelf's receives by tag, for as long as they share one mask.
//!
//! A bucket chains its places from the oldest on. A general hash map would cost several times as much.

use std::hint::cold_path;
use std::mem;
use std::ops::Range;

use ucs::spread;

use super::Place;

/// A place in a chain.
#[derive(Clone, Copy, PartialEq)]
struct Slot(u16);

impl Slot {
    const END: Self = Self(u16::MAX);
    /// Stands for the successor of a place that has left its chain.
    const HOLE: Self = Self(u16::MAX - 1);

    #[inline(always)]
    fn of<T>(self, items: &mut [T]) -> Option<&mut T> {
        items.get_mut(usize::from(self.0))
    }
}

#[derive(Clone, Copy)]
struct Bucket {
    first: Slot,
    /// Stale while there is no first.
    last: Slot,
}

#[derive(Default)]
pub struct Index {
    mask: u64,
    len: usize,
    buckets: Vec<Bucket>,
    /// For each place that has been indexed. Apart from the places, these stay in the first cache,
    /// so that a walk along a chain does not wait for one place after the other.
    successors: Vec<Slot>,
}

pub enum Miss {
    Absent,
    TooShort,
}

impl Index {
    /// Empties it, for this many places.
    pub fn reset(&mut self, places: usize) {
        assert!(places < Slot::HOLE.0.into());
        let (first, last) = (Slot::END, Slot::END);
        self.len = 0;
        self.buckets.clear();
        self.buckets.resize(2 * places, Bucket { first, last });
        self.successors.resize(places, Slot::HOLE);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the receive that was last indexed at this place has been taken.
    pub fn is_hole(&self, slot: usize) -> bool {
        self.successors[slot] == Slot::HOLE
    }

    /// Adds the receives with these counts as the youngest, up to one whose mask differs from the
    /// others'. Returns that one's count, or the end.
    #[inline(always)]
    pub fn extend(&mut self, places: &[Place], counts: Range<usize>) -> usize {
        let (last_slot, buckets) = (places.len() - 1, &mut self.buckets[..]);
        let successors = &mut self.successors[..places.len()];
        if self.len == 0 {
            self.mask = places[counts.start & last_slot].pattern.mask;
        }
        let (mask, mut count) = (self.mask, counts.start);
        // Once for each side of the ring's end, so that the inner loop walks a slice.
        while count < counts.end && places[count & last_slot].pattern.mask == mask {
            let first = count & last_slot;
            let (mut slot, end) = (first, places.len().min(first + counts.end - count));
            while slot < end && places[slot].pattern.mask == mask {
                successors[slot] = Slot::END;
                let bucket = &mut buckets[spread(places[slot].pattern.bits, buckets.len())];
                match bucket.first {
                    Slot::END => bucket.first = Slot(slot as u16),
                    _ => successors[usize::from(bucket.last.0)] = Slot(slot as u16),
                }
                bucket.last = Slot(slot as u16);
                slot += 1;
            }
            count += slot - first;
        }
        self.len += count - counts.start;
        count
    }

    /// Finds the oldest receive that accepts `tag`, and removes it unless it has no room for `len`
    /// bytes.
    #[inline(always)]
    pub fn take<'a>(
        &mut self,
        places: &'a mut [Place],
        tag: u64,
        len: usize,
    ) -> Result<&'a mut Place, Miss> {
        let slot = self.take_run(places, tag, |run| {
            let slot = run.first;
            run.take(tag, len, |_| slot)
        });
        let slot = slot.ok_or(Miss::Absent)?.ok_or(Miss::TooShort)?;
        slot.of(places).ok_or(Miss::Absent)
    }

    /// Gives `take` the bucket of `tag`, if a receive accepts that. The oldest such is at its front.
    #[inline(always)]
    pub fn take_run<T>(
        &mut self,
        places: &mut [Place],
        tag: u64,
        take: impl FnOnce(&mut Run<'_>) -> T,
    ) -> Option<T> {
        let (bits, successors) = (tag & self.mask, &mut self.successors[..places.len()]);
        let bucket = spread(bits, self.buckets.len());
        let bucket = self.buckets.get_mut(bucket)?;
        if bucket.first.of(places)?.pattern.bits != bits {
            cold_path();
            bucket.bring_forward(places, successors, bits)?;
        }
        let mut run = Run {
            places,
            successors,
            first: bucket.first,
            taken: 0,
        };
        let result = take(&mut run);
        bucket.first = run.first;
        self.len -= run.taken;
        Some(result)
    }
}

/// The front of a bucket. If a receive there accepts a tag, it is the oldest that does.
pub struct Run<'a> {
    places: &'a mut [Place],
    successors: &'a mut [Slot],
    first: Slot,
    taken: usize,
}

impl Run<'_> {
    /// Removes the first and gives it to `end`, if it accepts `tag` and has room for `len` bytes.
    #[inline(always)]
    pub fn take<T>(
        &mut self,
        tag: u64,
        len: usize,
        end: impl FnOnce(&mut Place) -> T,
    ) -> Option<T> {
        let (place, successor) = (self.first.of(self.places)?, self.first.of(self.successors)?);
        place.takes(tag, len).then_some(())?;
        let ended = end(place);
        self.first = mem::replace(successor, Slot::HOLE);
        self.taken += 1;
        Some(ended)
    }
}

impl Bucket {
    /// Makes the oldest receive with these bits the first, as the order among other bits does not
    /// matter. It must not be the first already.
    #[inline(always)]
    fn bring_forward(
        &mut self,
        places: &mut [Place],
        successors: &mut [Slot],
        bits: u64,
    ) -> Option<()> {
        let mut before = self.first;
        loop {
            let slot = *before.of(successors)?;
            if slot.of(places)?.pattern.bits == bits {
                let after = mem::replace(slot.of(successors)?, self.first);
                *before.of(successors)? = after;
                if after == Slot::END {
                    self.last = before;
                }
                self.first = slot;
                return Some(());
            }
            before = slot;
        }
    }
}
