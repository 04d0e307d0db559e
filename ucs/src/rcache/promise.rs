//! Memory that its owner has promised to leave in place, and that therefore needs no watching.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// How many promises that start below an address are asked whether they hold it.
const SEARCH_DEPTH: usize = 16;

/// The end of each promised range, by its start and its number.
static PROMISES: Mutex<BTreeMap<(usize, u64), usize>> = Mutex::new(BTreeMap::new());

/// While this lives, every cache takes the pages of a range of host memory to stay the same.
#[derive(Debug)]
pub struct Promise {
    start: usize,
    number: u64,
}

impl Promise {
    /// Promises that the range will be neither unmapped, moved nor discarded.
    pub fn new(range: Range<usize>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (start, number) = (range.start, NEXT.fetch_add(1, Relaxed));
        PROMISES.lock().insert((start, number), range.end);
        Self { start, number }
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        PROMISES.lock().remove(&(self.start, self.number));
        // A cache that found the promise a moment ago is still locked, so this comes after it.
        for cache in super::all_caches() {
            cache.forget_promise(self.number);
        }
    }
}

/// The number and range of a promise that covers `range`.
pub(super) fn covering(range: &Range<usize>) -> Option<(u64, Range<usize>)> {
    let promises = PROMISES.lock();
    let below = promises.range(..=(range.start, u64::MAX)).rev();
    let (&(start, number), &end) = below.take(SEARCH_DEPTH).find(|it| *it.1 >= range.end)?;
    Some((number, start..end))
}
