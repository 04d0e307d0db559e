// Counting allocations takes a global allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::thread;

use proptest::prelude::*;
use proptest::sample::Index;
use ucs::Status;
use ucs::config::Settings;
use ucs::mpool::{Buffer, BufferPool};

const MIB: usize = 1 << 20;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn pool_with(pairs: &[(&str, &str)]) -> BufferPool {
    let settings = Settings::from_env(pairs.iter().copied(), None, None).unwrap();
    BufferPool::new(&settings.read().unwrap())
}

fn occupied(len: usize) -> usize {
    if len > MIB {
        len
    } else {
        len.next_power_of_two().max(64)
    }
}

fn near_a_class_boundary() -> impl Strategy<Value = usize> {
    (0..=20u32, 0..3usize).prop_map(|(power, step)| 2usize.pow(power) + step - 1usize)
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn buffers_never_overlap_and_the_books_balance(
        method in prop::sample::select(&["heap", "mmap", "huge,thp,heap"][..]),
        limit in prop::sample::select(&[2 * MIB, usize::MAX][..]),
        steps in prop::collection::vec((0..6, near_a_class_boundary(), any::<Index>()), 0..120),
    ) {
        let limit_text = limit.to_string();
        let mut pool = pool_with(&[("UCX_ALLOC", method), ("UCX_MPOOL_LIMIT", &limit_text)]);
        let mut stranger = pool_with(&[]);
        let mut held: Vec<(Buffer, Vec<u8>)> = Vec::new();
        for (mark, (action, len, pick)) in (1u8..).zip(steps) {
            if action < 3 || held.is_empty() {
                match pool.get(len) {
                    Ok(mut buffer) => {
                        prop_assert_eq!(buffer.as_mut_ptr().addr() % 64, 0);
                        let contents = vec![mark; len];
                        buffer.copy_from_slice(&contents);
                        held.push((buffer, contents));
                    }
                    Err(status) => {
                        prop_assert_eq!(status, Status::ExceedsLimit);
                        prop_assert!(!held.is_empty() && pool.bytes_reserved() + occupied(len) > limit);
                    }
                }
            } else {
                let (buffer, contents) = held.swap_remove(pick.index(held.len()));
                prop_assert!(*buffer == *contents);
                match action {
                    3 => pool.put(buffer),
                    4 => stranger.put(buffer),
                    _ => drop(buffer),
                }
            }
            let expected: usize = held.iter().map(|(buffer, _)| occupied(buffer.len())).sum();
            prop_assert_eq!((pool.bytes_in_use(), stranger.bytes_in_use()), (expected, 0));
            prop_assert!((expected..=limit).contains(&pool.bytes_reserved()));
        }
        drop(pool);
        prop_assert!(held.iter().all(|(buffer, contents)| **buffer == **contents));
    }
}

#[test]
fn steady_state_allocates_nothing() {
    let mut pool = pool_with(&[]);
    let mut held: Vec<Buffer> = (0..500).map(|i| pool.get(i * 37).unwrap()).collect();
    let before = (ALLOCATIONS.get(), pool.bytes_reserved());
    for _ in 0..10 {
        held.drain(..).for_each(|buffer| pool.put(buffer));
        held.extend((0..500).map(|i| pool.get(i * 37).unwrap()));
    }
    assert_eq!((ALLOCATIONS.get(), pool.bytes_reserved()), before);
}

#[test]
fn memory_starts_at_nothing_and_doubles_up_to_the_largest_chunk() {
    let mut pool = pool_with(&[("UCX_MPOOL_MAX_CHUNK_SIZE", "256k")]);
    let (mut held, mut totals) = (Vec::new(), vec![pool.bytes_reserved()]);
    for _ in 0..256 {
        held.push(pool.get(4096).unwrap());
        totals.push(pool.bytes_reserved() / 1024);
    }
    totals.dedup();
    assert_eq!(totals, [0, 64, 128, 256, 512, 768, 1024]);
}

#[test]
fn every_method_gives_zeroed_memory() {
    for method in ["thp,heap", "mmap", "heap", "huge,mmap", "md:sysv,md:*", ""] {
        let mut pool = pool_with(&[("UCX_MPOOL_ALLOC", method)]);
        for len in [100, 3 * MIB + 1] {
            assert!(*pool.get(len).unwrap() == *vec![0; len], "{method}");
        }
    }
}

#[test]
fn a_buffer_dropped_on_another_thread_is_reused() {
    let mut pool = pool_with(&[]);
    let buffer = pool.get(100).unwrap();
    let address = buffer.as_ptr().addr();
    thread::spawn(move || drop(buffer)).join().unwrap();
    let reused = thread::spawn(move || pool.get(128).unwrap())
        .join()
        .unwrap();
    assert_eq!(reused.as_ptr().addr(), address);
}

#[test]
fn at_the_limit_idle_memory_serves_another_size() {
    let mut pool = pool_with(&[("UCX_MPOOL_LIMIT", "64k")]);
    let small: Vec<Buffer> = std::iter::from_fn(|| pool.get(1024).ok())
        .take(100)
        .collect();
    assert_eq!(small.len(), 64);
    assert_eq!(pool.get(1).unwrap_err(), Status::ExceedsLimit);
    small.into_iter().for_each(|buffer| pool.put(buffer));
    assert_eq!(pool.get(65536).unwrap().len(), 65536);
}

#[test]
fn impossible_sizes_are_errors() {
    let mut pool = pool_with(&[("UCX_ALLOC", "huge,thp,mmap,heap")]);
    for len in [1 << 62, isize::MAX as usize, usize::MAX] {
        assert_eq!(pool.get(len).unwrap_err(), Status::NoMemory);
    }
    assert_eq!((pool.bytes_in_use(), pool.bytes_reserved()), (0, 0));
}
