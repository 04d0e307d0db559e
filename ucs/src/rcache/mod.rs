//! The registration cache: keeps what a device made of a range of memory, for as long as it is
//! certain that the range still has the same pages.
//!
//! | Memory | Is certain while |
//! |---|---|
//! | Under a [`Promise`] | The promise stands |
//! | Other private, anonymous host memory | userfaultfd has reported no change |
//! | A device's | Its allocation has the same identity |
//!
//! Anything else is registered for each use.

mod config;
mod fork;
mod index;
pub(crate) mod maps;
mod monitor;
mod promise;
mod recent;
mod userfault;

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub use config::Config;
pub use index::Entry;
use index::{Basis, Index};
use monitor::Monitor;
pub use promise::Promise;

use crate::config::Ternary;
use crate::{Error, Result, Status};

/// Seconds for a hit on watched memory, which are mostly its one system call.
const HIT: f64 = 0.3e-6;

/// What kind of memory a range is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// The host's.
    Host,
    /// A device's.
    Device {
        /// Differs for every allocation that the driver ever makes.
        id: u64,
        /// The allocation's addresses. No entry reaches beyond them.
        bounds: Range<usize>,
    },
    /// Memory to register as it is, for one use. Read-only pages are such, since a later write
    /// would replace them without a report.
    Uncached,
}

/// A registration takes `overhead + growth × size` seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Seconds for any size.
    pub overhead: f64,
    /// Seconds a byte.
    pub growth: f64,
}

/// What a cache holds and has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Its entries.
    pub entries: usize,
    /// Their lengths in all.
    pub bytes: usize,
    /// The registrations that it has made, kept or not.
    pub registrations: u64,
}

/// Registrations of type `R` with one device. Dropping an `R` ends it.
pub struct Cache<R>(Arc<Shared<R>>);

struct Shared<R> {
    number: u64,
    generation: u64,
    config: Config,
    align: usize,
    monitor: Option<Arc<Monitor>>,
    index: Mutex<Index<R>>,
    /// How much of the monitor's log the index reflects.
    seen: AtomicU64,
    clock: AtomicU64,
    registrations: AtomicU64,
}

/// What concerns the caches of every type.
trait AnyCache: Send + Sync {
    fn forget_promise(&self, number: u64);
    /// Ends idle registrations of up to `bytes`, unless the cache is locked. Says whether any.
    fn shed(&self, bytes: usize) -> bool;
}

static CACHES: Mutex<Vec<(u64, Weak<dyn AnyCache>)>> = Mutex::new(Vec::new());

/// Those that this process made: a child must not end its parent's registrations.
fn all_caches() -> Vec<Arc<dyn AnyCache>> {
    let (mut caches, generation) = (CACHES.lock(), fork::generation());
    caches.retain(|(owner, cache)| *owner == generation && cache.strong_count() > 0);
    caches.iter().filter_map(|it| it.1.upgrade()).collect()
}

/// Ends idle registrations of about `bytes` in any caches, since they share the process's limit on
/// locked memory. Returns false if there were none.
pub fn make_room(bytes: usize) -> bool {
    all_caches().iter().any(|cache| cache.shed(bytes))
}

fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> usize {
    a.end.min(b.end).saturating_sub(a.start.max(b.start))
}

fn aligned(range: &Range<usize>, align: usize) -> Range<usize> {
    let end = range.end.checked_next_multiple_of(align);
    range.start & !(align - 1)..end.unwrap_or(range.end)
}

fn shed<R>(index: &mut Index<R>, bytes: usize) -> bool {
    let mut freed = 0;
    while freed < bytes
        && let Some(len) = index.evict(true)
    {
        freed += len;
    }
    freed > 0
}

impl<R: Any + Send + Sync> Cache<R> {
    /// A cache for any memory.
    ///
    /// # Errors
    /// If the alignment is no power of two, or the cache is required and memory cannot be watched.
    pub fn new(config: &Config) -> Result<Self> {
        let monitor = (config.mode != Ternary::No && config.userfaultfd).then(Monitor::get);
        if let Some(Err(why)) = &monitor {
            if config.mode == Ternary::Yes {
                let remedy = "allow that system call, or set UCX_RCACHE=try";
                let text = format!("UCX_RCACHE=yes needs userfaultfd ({why}); {remedy}");
                return Err(Error::new(Status::Unsupported, text));
            }
            crate::debug!("only regions stay registered: {why}");
        }
        Self::with(config, monitor.and_then(Result::ok))
    }

    /// A cache for device memory, which needs no watching.
    ///
    /// # Errors
    /// If the alignment is no power of two.
    pub fn unwatched(config: &Config) -> Result<Self> {
        Self::with(config, None)
    }

    fn with(config: &Config, monitor: Option<Arc<Monitor>>) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        if !config.align.bytes().is_power_of_two() {
            let text = format!(
                "UCX_RCACHE_ADDR_ALIGN is {}; make it a power of two, such as 4k or 2m",
                config.align
            );
            return Err(Error::new(Status::InvalidParam, text));
        }
        let shared = Arc::new(Shared {
            number: NEXT.fetch_add(1, Ordering::Relaxed),
            generation: fork::generation(),
            config: config.clone(),
            align: config.align.bytes().max(rustix::param::page_size()),
            monitor,
            index: Mutex::default(),
            seen: AtomicU64::new(0),
            clock: AtomicU64::new(1),
            registrations: AtomicU64::new(0),
        });
        let weak = Arc::downgrade(&shared);
        let mut caches = CACHES.lock();
        caches.retain(|(_, cache)| cache.strong_count() > 0);
        caches.push((shared.generation, weak));
        Ok(Self(shared))
    }

    /// What [`get`](Self::get) costs for a host buffer that is used again and again.
    pub fn cost(&self) -> Cost {
        let config = &self.0.config;
        let (overhead, growth) = match self.0.monitor {
            Some(_) => (HIT, 0.0),
            None => (config.overhead.seconds(), config.growth.seconds()),
        };
        Cost { overhead, growth }
    }

    /// What it holds and has done.
    pub fn usage(&self) -> Usage {
        let index = self.0.index.lock();
        Usage {
            entries: index.len(),
            bytes: index.bytes(),
            registrations: self.0.registrations.load(Ordering::Relaxed),
        }
    }

    /// A registration that covers `range`, which must not be empty.
    ///
    /// `register` may be asked for a wider range first. It must not use this cache. If it fails with
    /// [`Status::NoMemory`], idle registrations are ended and it is asked again.
    pub fn get(
        &self,
        range: Range<usize>,
        memory: Memory,
        mut register: impl FnMut(Range<usize>) -> Result<R, Status>,
    ) -> Result<Arc<Entry<R>>, Status> {
        let cache = &*self.0;
        let bounded =
            !matches!(&memory, Memory::Device { bounds, .. } if !contains(bounds, &range));
        if range.is_empty() || !bounded {
            return Err(Status::InvalidParam);
        }
        let off = cache.config.mode == Ternary::No || cache.generation != fork::generation();
        if off || memory == Memory::Uncached {
            let value = cache.insist(None, &range, &mut register)?;
            return Ok(Entry::new(value, range, Basis::Watched, 0));
        }
        let entry = match recent::find(cache.number, &range) {
            Some(entry) if cache.is_current(&entry, &memory) => entry,
            _ => cache.find_or_register(&range, &memory, &mut register)?,
        };
        entry.used.store(cache.tick(), Ordering::Relaxed);
        Ok(entry)
    }
}

type Register<'a, R> = &'a mut dyn FnMut(Range<usize>) -> Result<R, Status>;

impl<R: Any + Send + Sync> Shared<R> {
    fn tick(&self) -> u64 {
        self.clock.fetch_add(1, Ordering::Relaxed)
    }

    fn is_current(&self, entry: &Entry<R>, memory: &Memory) -> bool {
        let holds = match (entry.basis, memory, &self.monitor) {
            (Basis::Device, Memory::Device { id, .. }, _) => entry.id == *id,
            (Basis::Promised(_), Memory::Host, _) => true,
            // The load pairs with the store in `catch_up`.
            (Basis::Watched, Memory::Host, Some(monitor)) => {
                monitor.now() == Some(self.seen.load(Ordering::Acquire))
            }
            _ => false,
        };
        holds && entry.is_listed()
    }

    /// Removes the entries whose pages have changed. Returns the monitor, if that is all of them.
    fn catch_up(&self, index: &mut Index<R>) -> Option<&Monitor> {
        let monitor = self.monitor.as_deref()?;
        let part = self.seen.load(Ordering::Relaxed)..monitor.now()?;
        let mut purge = |range| index.purge(Basis::Watched, range, |_| true);
        if !monitor.replay(part.clone(), &mut purge) {
            purge(0..usize::MAX);
        }
        self.seen.store(part.end, Ordering::Release);
        Some(monitor)
    }

    #[inline(never)]
    fn find_or_register(
        &self,
        range: &Range<usize>,
        memory: &Memory,
        register: Register<'_, R>,
    ) -> Result<Arc<Entry<R>>, Status> {
        let index = &mut *self.index.lock();
        let monitor = self.catch_up(index);
        let pages = aligned(range, rustix::param::page_size());
        let padded = aligned(range, self.align);
        // The ranges to try: one that serves later uses too, then the least that will do.
        let (basis, id, wide, narrow) = match memory {
            Memory::Device { id, bounds } => {
                index.purge(Basis::Device, bounds.clone(), |entry| entry.id != *id);
                let padded = padded.start.max(bounds.start)..padded.end.min(bounds.end);
                let wide = index.merged(Basis::Device, &padded, self.align);
                (Some(Basis::Device), *id, wide, padded)
            }
            _ if let Some((number, all)) = promise::covering(range) => {
                let wide = aligned(&all, rustix::param::page_size());
                (Some(Basis::Promised(number)), 0, wide, pages)
            }
            _ => {
                let unsettled = |it: &Monitor| padded != pages && it.changed_lately(&padded);
                let own = match monitor.is_some_and(unsettled) {
                    true => &pages,
                    false => &padded,
                };
                let wide = index.merged(Basis::Watched, own, self.align);
                (monitor.map(|_| Basis::Watched), 0, wide, pages)
            }
        };
        if let Some(entry) = basis.and_then(|basis| index.find(basis, range)) {
            recent::note(self.number, range.start, entry);
            return Ok(Arc::clone(entry));
        }

        // Watching starts first, so that no change falls between it and the registration.
        let keeps = |range: &Range<usize>| {
            let watched = || monitor.is_some_and(|monitor| monitor.watch(range));
            range.len() <= self.config.max_bytes.bytes()
                && basis.is_some_and(|basis| basis != Basis::Watched || watched())
        };
        let (kept, value, extent) = if wide != narrow
            && keeps(&wide)
            && let Ok(value) = register(wide.clone())
        {
            self.registrations.fetch_add(1, Ordering::Relaxed);
            (true, value, wide)
        } else {
            let kept = keeps(&narrow);
            (kept, self.insist(Some(index), &narrow, register)?, narrow)
        };
        let entry = Entry::new(value, extent, basis.unwrap_or(Basis::Watched), id);
        if kept {
            index.insert(&entry, self.tick());
            recent::note(self.number, range.start, &entry);
            while index.len() > self.config.max_entries.get()
                || index.bytes() > self.config.max_bytes.bytes()
            {
                index.evict(false);
            }
        }
        Ok(entry)
    }

    /// Registers, at the price of idle entries: first those of the locked `index`, then any.
    fn insist(
        &self,
        mut index: Option<&mut Index<R>>,
        range: &Range<usize>,
        register: Register<'_, R>,
    ) -> Result<R, Status> {
        let len = range.len();
        loop {
            match register(range.clone()) {
                Err(Status::NoMemory)
                    if index.as_mut().is_some_and(|it| shed(it, len)) || make_room(len) => {}
                result => {
                    let made = result.is_ok().into();
                    self.registrations.fetch_add(made, Ordering::Relaxed);
                    return result;
                }
            }
        }
    }
}

impl<R: Send + Sync> AnyCache for Shared<R> {
    fn forget_promise(&self, number: u64) {
        let basis = Basis::Promised(number);
        self.index.lock().purge(basis, 0..usize::MAX, |_| true);
    }

    fn shed(&self, bytes: usize) -> bool {
        let index = self.index.try_lock();
        index.is_some_and(|mut index| shed(&mut index, bytes))
    }
}

impl<R> Drop for Shared<R> {
    fn drop(&mut self) {
        recent::forget(self.number);
        // The registrations that a child inherits are still its parent's.
        if self.generation != fork::generation() {
            std::mem::forget(std::mem::take(self.index.get_mut()));
        }
    }
}
