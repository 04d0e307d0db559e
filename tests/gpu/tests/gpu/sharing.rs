//! Virtual memory and pools between two processes.

use std::sync::Arc;
use std::thread;

use gpu_tests::{Memory, Origin, counts, current_context};
use ucs::Status;
use uct::gpu::cuda::IPC;

use crate::ipc::{assert_mappings, connect, fetch, swap};
use crate::process::pair;
use crate::rig::{Op, Rig, block, pattern};
use crate::side::{Side, holding};

const CHUNK: usize = Memory::CHUNK;
const SHARED: [Origin; 2] = [Origin::SharedVirtual, Origin::SharedPool];

/// Swaps keys for a part of `memory`, and returns the address of the peer's part with its key.
fn swap_part(
    (peer, rig): (&crate::process::Peer, &Rig),
    memory: &Memory,
    offset: usize,
    len: usize,
) -> (usize, Vec<u8>) {
    let key = peer.exchange(&rig.export(memory.address() + offset, len).unwrap());
    (swap(peer, rig, memory).0 + offset, key)
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_peer_reads_and_writes_them_while_the_owner_waits() {
    pair(|peer| {
        const LEN: usize = 3 * CHUNK + 77;
        let mut rig = connect(peer, &[]);
        for origin in SHARED {
            let shared = Memory::holding(origin, &pattern(1, LEN));
            let far = swap(peer, &rig, &shared);
            let local = Memory::holding(origin, &pattern(2, LEN));
            for turn in [true, false] {
                if turn == peer.first {
                    assert!(fetch(&mut rig, &far, LEN) == pattern(1, LEN), "{origin:?}");
                    // Pieces that straddle the chunks.
                    let piece = |at| block(&local, at, far.0 + at, 70_001.min(LEN - at));
                    let blocks = Vec::from_iter((0..LEN).step_by(70_001).map(piece));
                    rig.run(Op::Put, &far.1, &blocks);
                }
                peer.barrier();
            }
            assert!(shared.to_vec() == pattern(2, LEN), "{origin:?}");
        }
        assert_eq!(current_context(), 0);
    });
}

#[test]
fn only_the_chunks_of_a_range_are_mapped_and_a_replaced_one_anew() {
    pair(|peer| {
        let mut rig = connect(peer, &[]);
        let bytes = pattern(0, 4 * CHUNK);
        let shared = Memory::holding(Origin::SharedVirtual, &bytes);
        let straddling = |chunk| chunk * CHUNK - 50;
        let far = [1, 2].map(|chunk| swap_part((peer, &rig), &shared, straddling(chunk), 100));
        for _ in 0..2 {
            for (chunk, far) in [1, 2].into_iter().zip(&far) {
                assert_eq!(fetch(&mut rig, far, 100), bytes[straddling(chunk)..][..100]);
            }
            assert_mappings(4, 4);
        }
        let local = Memory::new(Origin::Device, 8);
        let beyond = [block(&local, 0, far[0].0 + CHUNK + 50, 1)];
        assert_eq!(
            rig.start(Op::Get, &far[0].1, &beyond),
            Err(Status::OutOfRange)
        );
        peer.barrier();

        shared.replace_chunk(1);
        shared.write(CHUNK, &[7; 50]);
        let fresh = swap_part((peer, &rig), &shared, straddling(1), 100);
        let expected = [&bytes[straddling(1)..CHUNK], &[7; 50]].concat();
        assert_eq!(fetch(&mut rig, &fresh, 100), expected);
        // Both earlier mappings held the old chunk.
        assert_mappings(6, 2);
        let stale = [block(&local, 0, far[1].0, 8)];
        assert_eq!(rig.start(Op::Get, &far[1].1, &stale), Err(Status::Io));
        peer.barrier();

        let link = rig.link;
        rig.iface().close(link);
        assert_mappings(6, 0);
    });
}

#[test]
fn a_new_allocation_at_an_old_address_is_mapped_anew() {
    pair(|peer| {
        let mut rig = connect(peer, &[]);
        for origin in SHARED {
            for (round, len) in [4096, 4096, 3 << 20, 3 << 20, 100].into_iter().enumerate() {
                let bytes = pattern(round, len);
                let shared = Memory::holding(origin, &bytes);
                let far = swap(peer, &rig, &shared);
                assert!(fetch(&mut rig, &far, len) == bytes, "{origin:?}, {round}");
                peer.barrier();
            }
        }
    });
}

#[test]
fn a_key_opens_nothing_but_its_own_memory() {
    pair(|peer| {
        let mut rig = connect(peer, &[]);
        let shared = Memory::holding(Origin::SharedVirtual, &pattern(0, 2 * CHUNK));
        let [first, second] = [0, CHUNK].map(|at| swap_part((peer, &rig), &shared, at, 8));
        // The second chunk's identity and place, with the first one's ticket.
        let forged = [&second.1[..48], &first.1[48..]].concat();
        let local = Memory::new(Origin::Device, 8);
        let blocks = [block(&local, 0, second.0, 8)];
        assert_eq!(rig.start(Op::Get, &forged, &blocks), Err(Status::Io));
        assert_eq!(fetch(&mut rig, &second, 8), pattern(0, CHUNK + 8)[CHUNK..]);
        peer.barrier();
    });
}

#[test]
fn the_owner_keeps_no_descriptor_and_its_thread_ends_with_the_transport() {
    pair(|peer| {
        let lenders = || {
            let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
            let names = threads.filter_map(|it| std::fs::read(it.path().join("comm")).ok());
            names.filter(|name| name == b"ferrux-gpu\n").count()
        };
        let mut rig = connect(peer, &[("UCX_CUDA_IPC_CACHE_MAX_REGIONS", "0")]);
        let plain = Memory::new(Origin::Device, 8);
        swap(peer, &rig, &plain);
        assert_eq!(lenders(), 0);
        let shared = Memory::new(Origin::SharedVirtual, 8 * CHUNK);
        let far = swap(peer, &rig, &shared);
        let mut round = || {
            fetch(&mut rig, &far, 8);
            peer.barrier();
        };
        round();
        let before = open_descriptors();
        (0..5).for_each(|_| round());
        crate::process::until(|| open_descriptors() <= before);
        assert_eq!(lenders(), 1);
        drop(rig);
        crate::process::until(|| lenders() == 0);
    });
}

#[test]
fn a_process_uses_its_own_keys() {
    let mut rig = Rig::looped(&IPC);
    for origin in SHARED {
        let bytes = pattern(0, CHUNK + 8);
        let memory = Memory::holding(origin, &bytes);
        let key = rig.export(memory.address(), bytes.len()).unwrap();
        assert!(fetch(&mut rig, &(memory.address(), key), bytes.len()) == bytes);
    }
}

#[test]
fn messages_cross_on_the_gpu_from_a_thread_that_never_touched_it() {
    Side::between_processes(&[], |side| {
        const LEN: usize = 2 * CHUNK;
        side.finish(side.endpoint.flush().start()).unwrap();
        let kinds = [SHARED[0], SHARED[1], Origin::Pool];
        for (from, to) in kinds.into_iter().flat_map(|a| SHARED.map(|b| (a, b))) {
            let ours = pattern(side.ours, LEN + 512);
            let make = || {
                let source = holding(from, &ours);
                (source, Arc::new(Memory::new(to, LEN + 512)))
            };
            let (source, target) = thread::scope(|scope| scope.spawn(make).join().unwrap());
            let receiving = side.worker.recv(1, side.part(&target, 256, LEN)).start();
            let sending = side.endpoint.send(1, side.part(&source, 512, LEN)).start();
            side.finish(receiving).unwrap();
            side.finish(sending).unwrap();
            assert_eq!(current_context(), 0);
            let expected = &pattern(side.theirs, LEN + 512)[512..];
            assert!(target.read(256, LEN) == expected, "{from:?}, {to:?}");
            side.barrier();
        }
        // Through the host, each message would take several of the driver's copies.
        assert!(counts().is_none_or(|counts| counts.copies == 0));
    });
}
