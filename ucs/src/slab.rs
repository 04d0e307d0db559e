//! A table that names its values by small keys, which go stale when the value is removed.

use std::hint::cold_path;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};
use std::{fmt, mem};

/// Ends the free list. No slot has this index.
const NO_SLOT: u32 = u32::MAX;

/// Names one value in a [`Slab`]. Any key is safe to look up, even one that a peer made up.
///
/// A slot's keys repeat only after it has been reused 2³² − 1 times.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C)] // In the order of its bits, which then take one load.
pub struct Key {
    index: u32,
    generation: NonZeroU32,
}

impl Key {
    /// Names nothing in any slab.
    pub const NONE: Self = Self {
        index: NO_SLOT,
        generation: NonZeroU32::MIN,
    };

    /// The slot's position: below the largest number of values that the slab has held at once.
    #[inline]
    pub const fn index(self) -> u32 {
        self.index
    }

    /// The key that its slot has next.
    #[inline]
    pub fn successor(self) -> Self {
        let generation = self.generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        Self { generation, ..self }
    }

    /// The key as a number for the wire. Never 0.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        (self.generation.get() as u64) << 32 | self.index as u64
    }

    /// The reverse of [`to_bits`](Self::to_bits); `None` if no key has these bits.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        let generation = NonZeroU32::new((bits >> 32) as u32)?;
        let index = bits as u32;
        Some(Self { index, generation })
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}v{}", self.index, self.generation)
    }
}

struct Slot<T> {
    /// Of the value held, or of the next one if the slot is vacant.
    generation: NonZeroU32,
    next_free: u32,
    value: Option<T>,
}

impl<T> Slot<T> {
    #[inline]
    fn key(&self, index: usize) -> Key {
        Key {
            index: index as u32,
            generation: self.generation,
        }
    }
}

/// Values in one vector, with constant-time insertion, look-up and removal.
///
/// The slot freed last is reused first, as it is the likeliest to be in the cache.
/// Values move when the vector grows.
pub struct Slab<T> {
    slots: Vec<Slot<T>>,
    first_free: u32,
    len: u32,
}

impl<T> Slab<T> {
    /// An empty slab, which has allocated nothing.
    pub const fn new() -> Self {
        Self {
            slots: Vec::new(),
            first_free: NO_SLOT,
            len: 0,
        }
    }

    /// The key that the next [`insert`](Self::insert) returns, if nothing is removed before it.
    #[inline]
    pub fn next_key(&self) -> Key {
        match self.slots.get(self.first_free as usize) {
            Some(slot) => slot.key(self.first_free as usize),
            None => Key {
                index: self.slots.len() as u32,
                generation: NonZeroU32::MIN,
            },
        }
    }

    /// Stores `value`.
    ///
    /// # Panics
    /// If the slab already holds 2³² − 1 values.
    #[inline]
    pub fn insert(&mut self, value: T) -> Key {
        self.insert_with(|| value)
    }

    /// Like [`insert`](Self::insert), but the value is built in its slot. Moving a large value
    /// that was just written stalls the processor.
    #[inline(always)]
    pub fn insert_with(&mut self, value: impl FnOnce() -> T) -> Key {
        if self.first_free == NO_SLOT {
            self.add_slot();
        }
        let index = self.first_free as usize;
        let slot = &mut self.slots[index];
        // The slot is vacant: forgetting its `None` keeps `T`'s drop code off this path.
        mem::forget(slot.value.replace(value()));
        self.first_free = slot.next_free;
        self.len += 1;
        slot.key(index)
    }

    /// Sets a slot aside. Its key, and that key's successors, name nothing until it is filled.
    #[inline]
    pub fn reserve(&mut self) -> Key {
        if self.first_free == NO_SLOT {
            self.add_slot();
        }
        let index = self.first_free as usize;
        self.first_free = self.slots[index].next_free;
        self.slots[index].key(index)
    }

    /// Stores a value in a reserved slot, under the slot's key or one of its successors.
    ///
    /// # Panics
    /// If the slot holds a value.
    #[inline(always)]
    pub fn fill(&mut self, key: Key, value: impl FnOnce() -> T) {
        let slot = &mut self.slots[key.index as usize];
        assert!(slot.value.is_none(), "the slot is not reserved");
        mem::forget(slot.value.replace(value()));
        slot.generation = key.generation;
        self.len += 1;
    }

    #[cold]
    fn add_slot(&mut self) {
        assert!(self.slots.len() < NO_SLOT as usize, "the slab is full");
        self.first_free = self.slots.len() as u32;
        self.slots.push(Slot {
            generation: NonZeroU32::MIN,
            next_free: NO_SLOT,
            value: None,
        });
    }

    /// The value that `key` names, unless it was removed.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        if let Some(slot) = self.slots.get(key.index as usize)
            && slot.generation == key.generation
            && let Some(value) = &slot.value
        {
            return Some(value);
        }
        cold_path();
        None
    }

    /// The value that `key` names, for changing, unless it was removed.
    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        if let Some(slot) = self.slots.get_mut(key.index as usize)
            && slot.generation == key.generation
            && let Some(value) = &mut slot.value
        {
            return Some(value);
        }
        cold_path();
        None
    }

    /// Takes the value out, which makes every copy of `key` stale.
    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.vacate(key)?.take()
    }

    /// Like [`remove`](Self::remove), but the value is dropped in its slot.
    #[inline(always)]
    pub fn discard(&mut self, key: Key) {
        if let Some(value) = self.vacate(key) {
            *value = None;
        }
    }

    /// Makes a last use of a value that is known to own nothing, and frees its slot.
    #[inline(always)]
    pub fn consume<R>(&mut self, key: Key, last_use: impl FnOnce(&mut T) -> R) -> Option<R> {
        let value = self.vacate(key)?;
        let result = value.as_mut().map(last_use);
        mem::forget(value.take());
        result
    }

    /// Frees a slot, whose value the caller must clear.
    #[inline(always)]
    fn vacate(&mut self, key: Key) -> Option<&mut Option<T>> {
        let slot = self.slots.get_mut(key.index as usize)?;
        if slot.generation != key.generation || slot.value.is_none() {
            return None;
        }
        slot.generation = key.successor().generation;
        slot.next_free = self.first_free;
        self.first_free = key.index;
        self.len -= 1;
        Some(&mut slot.value)
    }

    /// Whether `key` names a value.
    #[inline]
    pub fn contains(&self, key: Key) -> bool {
        self.get(key).is_some()
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether there are no values.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The values with their keys, by index.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        let slots = self.slots.iter().enumerate();
        slots.filter_map(|(index, slot)| Some((slot.key(index), slot.value.as_ref()?)))
    }

    /// The values with their keys, by index, for changing.
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Key, &mut T)> {
        let slots = self.slots.iter_mut().enumerate();
        slots.filter_map(|(index, slot)| Some((slot.key(index), slot.value.as_mut()?)))
    }

    /// The keys in use, by index.
    #[inline]
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.iter().map(|(key, _)| key)
    }
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: fmt::Debug> fmt::Debug for Slab<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl<T> Index<Key> for Slab<T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, key: Key) -> &T {
        self.get(key).expect("stale slab key")
    }
}

impl<T> IndexMut<Key> for Slab<T> {
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.get_mut(key).expect("stale slab key")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_generation_wraps_to_the_first() {
        let mut slab = Slab::new();
        let first = slab.insert('a');
        slab.slots[0].generation = NonZeroU32::MAX;
        let last = slab.keys().next().unwrap();
        assert_eq!(slab.remove(last), Some('a'));
        assert_eq!(slab.insert('b'), first);
        assert_eq!(slab.get(last), None);
    }
}
