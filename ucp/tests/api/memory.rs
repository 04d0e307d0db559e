//! What the library allocates.

// Counts calls to the allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::{fs, pin::Pin};

use ucp::{Access, Atomic, Block, MemoryType, Request, Status, Worker};

use crate::harness::*;

on_every_route!(
    the_steady_state_allocates_nothing,
    closed_workers_leave_nothing_behind
);
once!(
    a_context_and_a_worker_start_in_3_mib,
    regions_are_shared_only_if_a_peer_could_map_them
);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}
/// Of all threads, since one may free what another has allocated.
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

fn count(allocations: u64, bytes: isize) {
    ALLOCATIONS.set(ALLOCATIONS.get() + allocations);
    LIVE_BYTES.fetch_add(bytes, Relaxed);
}

// SAFETY: every call passes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(1, layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(1, layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(0, -(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

/// The bytes of this process's data that are in memory, shared or not. Code is left out, since an
/// unoptimized build has several times more.
pub fn resident() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kib = |name| {
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    (kib("RssAnon:") + kib("RssShmem:")) << 10
}

/// How many this thread has made.
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Pools and rings grow at moments that depend on timing, but must stop: some batch of rounds has
/// to pass without an allocation.
#[track_caller]
fn assert_steady(what: &str, len: usize, mut round: impl FnMut()) {
    let mut counts = Vec::with_capacity(12);
    for _ in 0..12 {
        let before = ALLOCATIONS.get();
        (0..scaled(if len > 100_000 { 20 } else { 200 })).for_each(|_| round());
        match ALLOCATIONS.get() - before {
            0 => return,
            count => counts.push(count),
        }
    }
    panic!("{what} of {len} bytes keeps allocating: {counts:?}");
}

fn the_steady_state_allocates_nothing(route: Route) {
    let pair = Pair::new(route);
    for len in [8, 4096, 30_000, scaled(1 << 20)] {
        let source: Arc<[u8]> = pattern(1, len).into();
        let (local, _) = pair.region(len, Access::ReadWrite);
        let (bytes, room) = (|| source.clone(), || local.slice(..).unwrap());
        let finish = |request: Request<_>| drop(pair.finish(request).unwrap());

        assert_steady("an expected message", len, || {
            let receive = pair.b.recv(1, room()).timeout(PATIENCE).start();
            pair.finish(pair.ab.send_sync(1, bytes()).start()).unwrap();
            finish(receive);
        });
        assert_steady("an unexpected message", len, || {
            pair.ab.send(1, bytes()).start().detach();
            pair.until(|| pair.b.probe(1).now().is_some());
            finish(pair.b.recv(1, room()).start());
        });
        assert_steady("a list", len, || {
            let halves = [
                local.slice(..len / 2).unwrap(),
                local.slice(len / 2..).unwrap(),
            ];
            let send = pair.ab.send(1, [bytes()]).start();
            pair.finish(pair.b.recv(1, halves).start()).unwrap();
            pair.finish(send).unwrap();
        });
        assert_steady("a future", len, || {
            let mut receive = pair.b.recv(1, room()).start();
            pair.ab.send(1, bytes()).start().detach();
            let mut task = Context::from_waker(Waker::noop());
            pair.until(|| Pin::new(&mut receive).poll(&mut task).is_ready());
        });
        assert_steady("a stream", len, || {
            pair.ab.stream_send(bytes()).start().detach();
            finish(pair.ba.stream_recv_exact(room()).start());
        });

        let inbox = Rc::new(Cell::new(None));
        let (kept, mut message) = (inbox.clone(), None);
        pair.b
            .on_active(1, move |_, message| kept.set(Some(message)));
        assert_steady("an active message", len, || {
            pair.ab.send_active(1, b"header", bytes()).start().detach();
            pair.until(|| (message = inbox.take(), message.is_some()).1);
            finish(message.take().unwrap().recv(room()).start());
        });

        for mapped in [false, true] {
            let (_target, key) = pair.target(mapped, len, Access::ReadWrite);
            let block = |at| Block {
                local: at,
                remote: at as u64,
                len: len / 2,
            };
            assert_steady("a remote access", len, || {
                finish(pair.ab.put(room(), &key, 0).start());
                finish(pair.ab.get(room(), &key, 0).start());
                finish(
                    pair.ab
                        .put_list(room(), &key, &[block(len / 2), block(0)])
                        .start(),
                );
                finish(
                    pair.ab
                        .get_list(room(), &key, &[block(len / 2), block(0)])
                        .start(),
                );
                pair.finish(pair.ab.atomic_fetch(Atomic::Add(1_u32), &key, 0).start())
                    .unwrap();
                pair.finish(pair.ab.flush().start()).unwrap();
                pair.finish(pair.a.flush().start()).unwrap();
            });
        }
    }
}

fn a_context_and_a_worker_start_in_3_mib() {
    alone(|| {
        let before = resident();
        let worker = Worker::new(&context(&[("TLS", "^cuda")])).unwrap();
        worker.progress();
        let growth = resident() - before;
        println!("start-up took {growth} bytes");
        assert!(growth < 3 << 20);
    });
}

fn closed_workers_leave_nothing_behind(route: Route) {
    alone(|| {
        let cycle = || {
            let pair = Pair::new(route);
            let (_region, _key) = pair.region(4096, Access::ReadWrite);
            pair.exchange(1 << 20);
            pair.ab.send(1, vec![0; 1 << 20]).start().detach();
            pair.ab.send(2, vec![0; 100]).start().detach();
            pair.b.recv(3, vec![0; 100]).start().detach();
            let captive = pair.ba.clone();
            pair.b.on_active(1, move |_, _| captive.abort());
            pair.until(|| pair.b.probe(2).now().is_some());
        };
        let held = || (descriptors(), LIVE_BYTES.load(Relaxed));
        // What a process allocates once may come in any cycle: the table of the threads that wait
        // for locks is made when one first has to. A leak shows in every batch.
        let mut readings = Vec::with_capacity(6);
        cycle();
        let is_level = (0..6).any(|_| {
            let before = held();
            (0..5).for_each(|_| cycle());
            readings.push((before, held()));
            readings.last() == Some(&(before, before))
        });
        assert!(is_level, "descriptors and bytes keep growing: {readings:?}");
    });
}

fn regions_are_shared_only_if_a_peer_could_map_them() {
    alone(|| {
        for (transports, descriptors_each) in [("tcp", 0), ("tcp,shm", 1), ("tcp,self", 1)] {
            let context = context(&[("TLS", transports)]);
            let allocate = |len| context.allocate(len, MemoryType::Host, Access::ReadWrite);
            // The first region opens the ledger.
            drop(allocate(1).unwrap());
            for len in [0, 100, 3 << 20] {
                let before = descriptors();
                let region = allocate(len).unwrap();
                assert_eq!(descriptors() - before, descriptors_each, "{transports}");
                assert_eq!(region.as_ptr().addr() % 4096, 0);
                assert_same(&contents(&region), &vec![0; len]);
            }
            for len in [1 << 60, usize::MAX] {
                let failure = allocate(len).map(drop).unwrap_err();
                assert_eq!(failure.status(), Status::NoMemory, "{failure}");
            }
        }
    });
}
