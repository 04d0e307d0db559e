//! A cache's entries, by address and by age.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::{contains, overlap};

/// Why an entry can be trusted. Only entries of one basis merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Basis {
    /// The monitor has logged no change to it.
    Watched,
    /// The promise with this number stands.
    Promised(u64),
    /// It is device memory, whose users show the identity of its allocation.
    Device,
}

/// A registration. It ends when neither the cache nor a user holds it.
#[derive(Debug)]
pub struct Entry<R> {
    value: R,
    range: Range<usize>,
    pub(super) basis: Basis,
    /// The identity of a device's allocation.
    pub(super) id: u64,
    listed: AtomicBool,
    pub(super) used: AtomicU64,
    /// Its key in the order of age. Hits leave that alone, so it is a lower bound on `used`.
    filed: AtomicU64,
}

impl<R> Entry<R> {
    pub(super) fn new(value: R, range: Range<usize>, basis: Basis, id: u64) -> Arc<Self> {
        Arc::new(Self {
            value,
            range,
            basis,
            id,
            listed: AtomicBool::new(false),
            used: AtomicU64::new(0),
            filed: AtomicU64::new(0),
        })
    }

    /// What was registered.
    pub fn range(&self) -> &Range<usize> {
        &self.range
    }

    pub(super) fn is_listed(&self) -> bool {
        // Pairs with the store in `Index::remove`.
        self.listed.load(Ordering::Acquire)
    }

    fn place(&self) -> Place {
        (self.basis, self.range.start)
    }
}

impl<R> Deref for Entry<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.value
    }
}

type Place = (Basis, usize);

/// Entries of one basis may overlap, but none contains another. So their ends rise with their
/// starts, and the last one that starts at or below a range is the only one to ask about it.
pub(super) struct Index<R> {
    by_address: BTreeMap<Place, Arc<Entry<R>>>,
    by_age: BTreeMap<u64, Place>,
    bytes: usize,
}

impl<R> Default for Index<R> {
    fn default() -> Self {
        Self {
            by_address: BTreeMap::new(),
            by_age: BTreeMap::new(),
            bytes: 0,
        }
    }
}

impl<R> Index<R> {
    pub fn len(&self) -> usize {
        self.by_address.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn find(&self, basis: Basis, range: &Range<usize>) -> Option<&Arc<Entry<R>>> {
        let mut below = self.by_address.range((basis, 0)..=(basis, range.start));
        let (_, entry) = below.next_back()?;
        contains(&entry.range, range).then_some(entry)
    }

    fn overlapping(&self, basis: Basis, range: Range<usize>) -> impl Iterator<Item = &Entry<R>> {
        let below = self.by_address.range((basis, 0)..(basis, range.end)).rev();
        let entries = below.map(|(_, entry)| &**entry);
        entries.take_while(move |entry| entry.range.end > range.start)
    }

    /// A range with the entries that overlap it by more than `slack`. Neighbours that only share
    /// their rounding stay apart, or a buffer that is sent slice by slice would be registered
    /// afresh from its start for each.
    pub fn merged(&self, basis: Basis, range: &Range<usize>, slack: usize) -> Range<usize> {
        self.overlapping(basis, range.clone())
            .filter(|entry| overlap(&entry.range, range) > slack)
            .fold(range.clone(), |all, entry| {
                all.start.min(entry.range.start)..all.end.max(entry.range.end)
            })
    }

    /// Removes those of the entries that overlap a range which `doomed` picks.
    pub fn purge(&mut self, basis: Basis, range: Range<usize>, doomed: impl Fn(&Entry<R>) -> bool) {
        let found = self.overlapping(basis, range).filter(|it| doomed(it));
        for place in found.map(Entry::place).collect::<Vec<_>>() {
            self.remove(place);
        }
    }

    /// Adds an entry that no other contains, in place of those that it contains.
    pub fn insert(&mut self, entry: &Arc<Entry<R>>, now: u64) {
        let range = &entry.range;
        self.purge(entry.basis, range.clone(), |it| contains(range, &it.range));
        entry.used.store(now, Ordering::Relaxed);
        entry.filed.store(now, Ordering::Relaxed);
        entry.listed.store(true, Ordering::Relaxed);
        self.bytes += range.len();
        self.by_age.insert(now, entry.place());
        self.by_address.insert(entry.place(), Arc::clone(entry));
    }

    fn remove(&mut self, place: Place) -> Option<usize> {
        let entry = self.by_address.remove(&place)?;
        entry.listed.store(false, Ordering::Release);
        self.by_age.remove(&entry.filed.load(Ordering::Relaxed));
        self.bytes -= entry.range.len();
        Some(entry.range.len())
    }

    /// Removes the least recently used entry, or with `idle` of those that nobody else holds, and
    /// returns its length.
    pub fn evict(&mut self, idle: bool) -> Option<usize> {
        let mut from = 0;
        loop {
            let (&filed, &place) = self.by_age.range(from..).next()?;
            let entry = &self.by_address[&place];
            let used = entry.used.load(Ordering::Relaxed);
            if idle && Arc::strong_count(entry) > 1 {
                from = filed + 1;
            } else if used > filed {
                entry.filed.store(used, Ordering::Relaxed);
                self.by_age.remove(&filed);
                self.by_age.insert(used, place);
            } else {
                return self.remove(place);
            }
        }
    }
}
