//! The registration cache, against a model that numbers the contents of every page.

// Maps, moves and discards pages behind libc's back.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Barrier};
use std::{ptr, thread};

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use ucs::Status;
use ucs::config::Settings;
use ucs::rcache::{Cache, Config, Entry, Memory, Promise};

const PAGES: usize = 48;

fn page() -> usize {
    rustix::param::page_size()
}

/// Pages between two that cannot be accessed, so that their mapping merges with no other.
struct Arena {
    base: usize,
    /// Rises whenever a page is replaced.
    versions: Vec<u32>,
}

/// The versions that a device would have pinned, from the first page of the range on.
type Pinned = Vec<u32>;

#[derive(Clone, Copy, Debug)]
enum Change {
    MapOver,
    Discard,
    MoveAway,
    MoveOnto,
}

/// # Safety
/// With `MAP_FIXED`, nothing may use the pages at `at`.
unsafe fn map(at: usize, len: usize, rights: i32, flags: i32) -> usize {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the caller's promise.
    let address = unsafe { libc::syscall(libc::SYS_mmap, at, len, rights, flags, -1, 0_usize) };
    usize::try_from(address).unwrap()
}

impl Arena {
    fn new() -> Self {
        // SAFETY: the kernel picks the address.
        let base = unsafe { map(0, (PAGES + 2) * page(), libc::PROT_NONE, 0) } + page();
        let versions = vec![0; PAGES];
        let mut arena = Self { base, versions };
        arena.change(Change::MapOver, 0..PAGES);
        arena
    }

    fn bytes(&self, pages: Range<usize>) -> Range<usize> {
        self.base + pages.start * page()..self.base + pages.end * page()
    }

    fn change(&mut self, change: Change, pages: Range<usize>) {
        let (at, len) = (self.bytes(pages.clone()).start, pages.len() * page());
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let moving = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: nothing refers to the arena's pages, and they are never left unmapped.
        unsafe {
            let other = map(0, len, rights, 0);
            let result = match change {
                Change::MapOver => map(at, len, rights, libc::MAP_FIXED) as i64,
                Change::Discard => libc::syscall(libc::SYS_madvise, at, len, libc::MADV_DONTNEED),
                Change::MoveAway => {
                    // One call moves no more than one mapping.
                    let flags = moving | libc::MREMAP_DONTUNMAP;
                    let shift = |from: usize| {
                        libc::syscall(libc::SYS_mremap, from, page(), page(), flags, other)
                    };
                    (at..at + len).step_by(page()).map(shift).min().unwrap()
                }
                Change::MoveOnto => {
                    let flags = moving | libc::MREMAP_DONTUNMAP;
                    libc::syscall(libc::SYS_mremap, other, len, len, flags, at)
                }
            };
            assert!(
                result >= 0,
                "{change:?}: {}",
                std::io::Error::last_os_error()
            );
            libc::munmap(ptr::without_provenance_mut(other), len);
        }
        self.versions[pages].iter_mut().for_each(|it| *it += 1);
    }

    fn pin(&self, range: Range<usize>) -> Result<Pinned, Status> {
        let first = range.start.checked_sub(self.base).ok_or(Status::Io)? / page();
        let pages = first..(range.end - self.base).div_ceil(page());
        self.versions.get(pages).map(Vec::from).ok_or(Status::Io)
    }

    /// Gets a registration, and checks that it has the range's present pages.
    #[track_caller]
    fn get(&self, cache: &Cache<Pinned>, pages: Range<usize>) -> Arc<Entry<Pinned>> {
        let range = self.bytes(pages.clone());
        let entry = cache.get(range.start + 1..range.end - 1, Memory::Host, |it| {
            self.pin(it)
        });
        let entry = entry.unwrap();
        let skip = pages.start - (entry.range().start - self.base) / page();
        assert_eq!(entry[skip..][..pages.len()], self.versions[pages]);
        entry
    }

    /// Whether that needed no new registration.
    fn hits(&self, cache: &Cache<Pinned>, pages: Range<usize>) -> bool {
        let before = cache.usage().registrations;
        self.get(cache, pages);
        cache.usage().registrations == before
    }

    fn promise(&self) -> Promise {
        Promise::new(self.bytes(0..PAGES))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let start = ptr::without_provenance_mut(self.base - page());
        // SAFETY: nothing refers to the pages.
        unsafe { libc::munmap(start, (PAGES + 2) * page()) };
    }
}

fn config(changes: &[(&str, &str)]) -> Config {
    let mut settings = Settings::defaults();
    changes
        .iter()
        .for_each(|(key, value)| settings.set(key, value));
    settings.read().unwrap()
}

fn watched(changes: &[(&str, &str)]) -> Cache<Pinned> {
    Cache::new(&config(&[changes, &[("RCACHE", "yes")]].concat())).unwrap()
}

fn unwatched<R: Send + Sync + 'static>(changes: &[(&str, &str)]) -> Cache<R> {
    Cache::new(&config(&[changes, &[("RCACHE_USERFAULTFD", "n")]].concat())).unwrap()
}

/// A cache's view of the bytes `range` of one device allocation.
fn device<R: Send + Sync + 'static>(
    cache: &Cache<R>,
    (id, range): (u64, Range<usize>),
    register: impl FnMut(Range<usize>) -> Result<R, Status>,
) -> Result<Arc<Entry<R>>, Status> {
    let bounds = 0..1 << 40;
    cache.get(range, Memory::Device { id, bounds }, register)
}

const MIB: usize = 1 << 20;

fn follows_the_model(open: fn(&[(&str, &str)]) -> Cache<Pinned>) {
    use Change::*;
    let change = prop::sample::select(&[MapOver, Discard, MoveAway, MoveOnto][..]);
    let step = (prop::option::weighted(0.3, change), 0..PAGES, 1..12_usize);
    let case = (0..3_u32, 1..8_usize, prop::collection::vec(step, 1..80));
    type Step = (Option<Change>, usize, usize);
    let check = |(align, entries, steps): (u32, usize, Vec<Step>)| {
        let limits = [page() << align, entries, 24 * page()].map(|it| it.to_string());
        let cache = open(&[
            ("RCACHE_ADDR_ALIGN", &limits[0]),
            ("RCACHE_MAX_REGIONS", &limits[1]),
            ("RCACHE_MAX_SIZE", &limits[2]),
        ]);
        let mut arena = Arena::new();
        for (change, first, count) in steps {
            let pages = first..PAGES.min(first + count);
            match change {
                Some(change) => arena.change(change, pages),
                None => _ = arena.get(&cache, pages),
            }
            let usage = cache.usage();
            prop_assert!(usage.entries <= entries && usage.bytes <= 24 * page());
        }
        Ok(())
    };
    TestRunner::new(crate::seeded(64))
        .run(&case, check)
        .unwrap();
}

/// One test, since a cache stands aside while any thread of the process changes watched memory.
#[test]
#[ignore = "needs userfaultfd"]
fn with_userfaultfd_buffers_stay_registered_until_their_pages_change() {
    let (cache, mut arena) = (watched(&[]), Arena::new());
    assert_eq!(cache.cost().growth, 0.0);
    for change in [
        Change::MapOver,
        Change::Discard,
        Change::MoveAway,
        Change::MoveOnto,
    ] {
        arena.get(&cache, 0..8);
        arena.get(&cache, 20..28);
        assert!(arena.hits(&cache, 0..8) && arena.hits(&cache, 2..3));
        arena.change(change, 7..8);
        assert!(arena.hits(&cache, 20..28), "{change:?}");
        assert!(!arena.hits(&cache, 0..8), "{change:?}");
    }

    // More changes than the monitor's log holds.
    arena.change(Change::Discard, 20..21);
    (0..5000).for_each(|_| arena.change(Change::Discard, 40..41));
    assert!(!arena.hits(&cache, 20..28));

    // Another thread's unmap is seen as soon as it has returned.
    for _ in 0..200 {
        thread::scope(|scope| _ = scope.spawn(|| arena.change(Change::MapOver, 20..28)));
        arena.get(&cache, 20..28);
    }
    follows_the_model(watched);
}

#[test]
fn without_userfaultfd_no_registration_is_stale() {
    follows_the_model(unwatched);
}

#[test]
fn without_userfaultfd_only_promised_memory_stays_registered() {
    let (cache, mut arena) = (unwatched(&[("MEM_REG_OVERHEAD", "3us")]), Arena::new());
    assert!((cache.cost().overhead - 3e-6).abs() < 1e-12 && cache.cost().growth > 0.0);
    assert!(!arena.hits(&cache, 0..4) && !arena.hits(&cache, 0..4));
    for _ in 0..2 {
        let promise = arena.promise();
        assert!(!arena.hits(&cache, 0..4) && arena.hits(&cache, 30..40));
        drop(promise);
        assert_eq!(cache.usage().entries, 0);
        arena.change(Change::MapOver, 0..PAGES);
    }

    let (off, _promise) = (unwatched(&[("RCACHE", "no")]), arena.promise());
    assert!(!arena.hits(&off, 0..4) && !arena.hits(&off, 0..4));
}

#[test]
fn ranges_are_aligned_and_merge_where_they_overlap() {
    let cache = unwatched(&[("RCACHE_ADDR_ALIGN", "1m")]);
    let extent = |id, range| device(&cache, (id, range), Ok).unwrap().range().clone();
    assert_eq!(extent(1, MIB + 5..4 * MIB - 5), MIB..4 * MIB);
    assert_eq!(extent(1, 2 * MIB..6 * MIB), MIB..6 * MIB);
    assert_eq!(extent(1, MIB..MIB + 1), MIB..6 * MIB);
    assert_eq!((cache.usage().entries, cache.usage().registrations), (1, 2));
    // The same addresses in a later allocation.
    assert_eq!(extent(2, MIB..MIB + 1), MIB..2 * MIB);
    assert_eq!(cache.usage().bytes, MIB);

    let odd = Cache::<()>::unwatched(&config(&[("RCACHE_ADDR_ALIGN", "3000")]));
    assert!(odd.is_err_and(|why| why.to_string().contains("power of two")));
}

#[test]
fn the_least_recently_used_entry_goes_first() {
    for limit in [("RCACHE_MAX_REGIONS", "3"), ("RCACHE_MAX_SIZE", "3m")] {
        let cache = unwatched(&[limit]);
        let misses = [0, 1, 2, 0, 3, 0, 2, 3, 1].map(|at| {
            let mut missed = false;
            let register = |_| {
                missed = true;
                Ok(())
            };
            device(&cache, (1, at * MIB..(at + 1) * MIB), register).unwrap();
            u8::from(missed)
        });
        assert_eq!(misses, [1, 1, 1, 0, 1, 0, 0, 0, 1]);
    }
}

#[test]
fn a_hit_does_not_wait_for_another_threads_registration() {
    let (cache, gate) = (unwatched(&[]), Barrier::new(2));
    device(&cache, (1, 0..MIB), |_| Ok(())).unwrap();
    thread::scope(|scope| {
        let slow = |_| Ok(_ = [gate.wait(), gate.wait()]);
        let cache = &cache;
        scope.spawn(move || device(cache, (1, 8 * MIB..9 * MIB), slow).unwrap());
        gate.wait();
        let hit = device(cache, (1, 5..9), |_| Err(Status::Io));
        gate.wait();
        hit.unwrap();
    });
}

/// Its last failure also empties other tests' caches, so it runs in a process of its own.
#[test]
fn a_full_limit_of_locked_memory_ends_idle_entries_only() {
    const ALONE: &str = "FERRUX_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let output = again.arg("a_full_limit").env(ALONE, "1").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(text.contains("ok. 1 passed"), "{text}");
    }
    let (caches, locked) = ([unwatched(&[]), unwatched(&[])], Arc::new(()));
    let get = |cache: usize, at: usize| {
        let register = |_| match Arc::strong_count(&locked) {
            ..=2 => Ok(Arc::clone(&locked)),
            _ => Err(Status::NoMemory),
        };
        device(&caches[cache], (1, at * MIB..(at + 1) * MIB), register)
    };
    let _first = get(0, 0).unwrap();
    get(0, 1).unwrap();
    get(0, 2).unwrap();
    let _second = get(1, 3).unwrap();
    assert_eq!(get(0, 4).err(), Some(Status::NoMemory));
    get(0, 0).unwrap();
}
