//! Each thread's own index of the entries that it has used, which spares a hit the cache's lock.
//! It holds them weakly, so an idle thread keeps nothing registered.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::Entry;

/// Past this many, most are likely to be gone.
const CAPACITY: usize = 8192;

/// The end and the entry, by cache and start.
type Recent = BTreeMap<(u64, usize), (usize, Weak<dyn Any + Send + Sync>)>;

thread_local!(static RECENT: RefCell<Recent> = const { RefCell::new(BTreeMap::new()) });

/// An entry that covers the range, though it may have left its cache.
pub(super) fn find<R: Any + Send + Sync>(
    cache: u64,
    range: &Range<usize>,
) -> Option<Arc<Entry<R>>> {
    let found = RECENT.try_with(|recent| {
        let recent = recent.borrow();
        let (_, (end, entry)) = recent
            .range((cache, 0)..=(cache, range.start))
            .next_back()?;
        (*end >= range.end).then(|| entry.upgrade())?
    });
    found.ok()??.downcast().ok()
}

/// Makes `find` give this entry for a range that starts at `start`.
pub(super) fn note<R: Any + Send + Sync>(cache: u64, start: usize, entry: &Arc<Entry<R>>) {
    // A thread that is ending does without.
    let _ = RECENT.try_with(|recent| {
        let (mut recent, range) = (recent.borrow_mut(), entry.range());
        if recent.len() >= CAPACITY {
            recent.clear();
        }
        let shadows = (cache, range.start)..=(cache, start);
        while let Some((&key, _)) = recent.range(shadows.clone()).next() {
            recent.remove(&key);
        }
        let weak = Arc::downgrade(entry);
        recent.insert((cache, range.start), (range.end, weak));
    });
}

/// Lets go of a cache that has ended. Other threads do when their index fills.
pub(super) fn forget(cache: u64) {
    let _ = RECENT.try_with(|recent| recent.borrow_mut().retain(|key, _| key.0 != cache));
}
