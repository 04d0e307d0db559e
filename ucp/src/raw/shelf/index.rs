//! Finds the shelf's receives by tag, for as long as they share one mask.
//!
//! A bucket chains its places from the oldest on. A general hash map would cost several times as much.

use std::hint::cold_path;
use std::ops::Range;

use super::Place;

/// A place's successor in its chain.
#[derive(Clone, Copy, PartialEq)]
pub struct Next(u16);

impl Next {
    const END: Self = Self(u16::MAX);
    /// The place has left its chain.
    pub const HOLE: Self = Self(u16::MAX - 1);

    #[inline(always)]
    fn of(self, places: &mut [Place]) -> Option<&mut Place> {
        places.get_mut(usize::from(self.0))
    }
}

#[derive(Clone, Copy)]
struct Bucket {
    first: Next,
    /// Stale while there is no first.
    last: Next,
}

#[derive(Default)]
pub struct Index {
    mask: u64,
    len: usize,
    buckets: Vec<Bucket>,
}

impl Index {
    /// Empties it, for this many places.
    pub fn reset(&mut self, places: usize) {
        assert!(places < Next::HOLE.0.into());
        let (first, last) = (Next::END, Next::END);
        self.len = 0;
        self.buckets.clear();
        self.buckets.resize(2 * places, Bucket { first, last });
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds the receives with these counts as the youngest, up to one whose mask differs from the
    /// others'. Returns that one's count, or the end.
    #[inline(always)]
    pub fn extend(&mut self, places: &mut [Place], counts: Range<usize>) -> usize {
        let (last_slot, buckets) = (places.len() - 1, &mut self.buckets[..]);
        if self.len == 0 {
            self.mask = places[counts.start & last_slot].pattern.mask;
        }
        let (mask, mut count) = (self.mask, counts.start);
        while count < counts.end {
            let slot = count & last_slot;
            let place = &mut places[slot];
            if place.pattern.mask != mask {
                break;
            }
            place.next = Next::END;
            let bucket = &mut buckets[spread(place.pattern.bits, buckets.len())];
            match bucket.first {
                Next::END => bucket.first = Next(slot as u16),
                _ => places[usize::from(bucket.last.0)].next = Next(slot as u16),
            }
            bucket.last = Next(slot as u16);
            count += 1;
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
        let wanted = tag & self.mask;
        let bucket = spread(wanted, self.buckets.len());
        let bucket = self.buckets.get_mut(bucket).ok_or(Miss::Absent)?;
        let mut slot = bucket.first;
        let place = slot.of(places).ok_or(Miss::Absent)?;
        if place.pattern.bits != wanted {
            cold_path();
            slot = bucket.bring_forward(places, wanted).ok_or(Miss::Absent)?;
        }
        let place = slot.of(places).ok_or(Miss::Absent)?;
        if place.spot.len() < len {
            return Err(Miss::TooShort);
        }
        bucket.first = std::mem::replace(&mut place.next, Next::HOLE);
        self.len -= 1;
        Ok(place)
    }
}

pub enum Miss {
    Absent,
    TooShort,
}

impl Bucket {
    /// Makes the oldest receive with these bits the first, as the order among other bits does not
    /// matter. It must not be the first already.
    #[inline(always)]
    fn bring_forward(&mut self, places: &mut [Place], bits: u64) -> Option<Next> {
        let mut before = self.first;
        loop {
            let slot = before.of(places)?.next;
            let place = slot.of(places)?;
            if place.pattern.bits == bits {
                let after = std::mem::replace(&mut place.next, self.first);
                before.of(places)?.next = after;
                if after == Next::END {
                    self.last = before;
                }
                self.first = slot;
                return Some(slot);
            }
            before = slot;
        }
    }
}

/// The top bits of a Fibonacci hash, which spreads ranks and counters wherever a tag has them.
#[inline(always)]
fn spread(bits: u64, buckets: usize) -> usize {
    let hash = u128::from(bits.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    ((hash * buckets as u128) >> 64) as usize
}
