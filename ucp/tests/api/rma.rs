//! Puts, gets and atomic operations, on memory that was allocated and memory that was mapped.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use ucp::{Access, Atomic, Block, MemoryType, Status, Word, Worker};

use crate::harness::*;

on_every_route!(
    every_size_is_put_and_got_back,
    a_notification_never_precedes_its_data,
    a_fence_orders_puts_and_atomics,
    a_list_of_100_000_blocks_is_one_request,
    every_atomic_works_at_both_widths,
    a_put_may_overlap_its_own_source,
);
on_routes!([to_self = ToSelf, cma = Cma, shm = Shm] allocated_memory_needs_no_progress_at_the_target);
once!(
    atomics_stay_atomic_across_transports,
    a_region_checks_local_access
);

fn every_size_is_put_and_got_back(route: Route) {
    const ROOM: usize = (2 << 20) + 100;
    let pair = Pair::new(route);
    for mapped in [false, true] {
        let (target, key) = pair.target(mapped, ROOM, Access::ReadWrite);
        assert_eq!((key.size(), key.memory_type()), (ROOM, MemoryType::Host));
        let mut model = vec![0; ROOM];
        for (round, len) in sizes().enumerate() {
            let (bytes, offset) = (pattern(round as u64, len), [round, ROOM - len][round % 2]);
            model[offset..offset + len].copy_from_slice(&bytes);
            let source = Unaligned::buffer(&bytes, round % 64);
            pair.finish(pair.ab.put(source, &key, offset as u64).start())
                .unwrap();
            pair.finish(pair.a.flush().start()).unwrap();
            assert_same(&contents(&target.region), &model);

            let room = Unaligned::buffer(&vec![0; len], round * 7 % 64);
            let got = pair
                .finish(pair.ab.get(room, &key, offset as u64).start())
                .unwrap();
            assert_same(got.buffer.owner().bytes(), &bytes);
        }
    }
}

fn a_notification_never_precedes_its_data(route: Route) {
    let pair = Pair::multi(route, &[]);
    for mapped in [false, true] {
        let (target, key) = pair.target(mapped, 4 << 20, Access::Write);
        let writer = || {
            for (round, len) in (0..).zip(sizes()) {
                let bytes = pattern(round, len);
                let put = match round % 2 {
                    0 => pair.ab.put_notify(&bytes, &key, 0, round).blocking(),
                    _ => {
                        let block = |at, len| Block {
                            local: at,
                            remote: at as u64,
                            len,
                        };
                        let blocks = [block(len / 2, len - len / 2), block(0, len / 2)];
                        pair.ab
                            .put_list_notify(&bytes, &key, &blocks, round)
                            .blocking()
                    }
                };
                put.unwrap();
                pair.a.recv(u64::MAX, ()).blocking().unwrap();
            }
        };
        pair.duet(writer, || {
            for (round, len) in (0..).zip(sizes()) {
                let mut seen = vec![0; len];
                assert_eq!(pair.b.recv(round, ()).blocking().unwrap().len, 0);
                target.region.read(0, &mut seen).unwrap();
                assert_same(&seen, &pattern(round, len));
                pair.ba.send(u64::MAX, ()).blocking().unwrap();
            }
        });
    }
}

fn a_fence_orders_puts_and_atomics(route: Route) {
    let pair = Pair::new(route);
    for mapped in [false, true] {
        let (_target, key) = pair.target(mapped, 1 << 20, Access::ReadWrite);
        for len in [8, 5000, 1 << 20] {
            pair.ab.put(vec![1; len], &key, 0).start().detach();
            pair.a.fence();
            pair.ab.atomic(Atomic::Add(1_u32), &key, 0).start().detach();
            pair.a.fence();
            let before = pair.ab.get(vec![0; len], &key, 0).start();
            pair.a.fence();
            pair.ab
                .put(vec![3; 8], &key, len as u64 - 8)
                .start()
                .detach();
            pair.a.fence();
            pair.ab.put(vec![4; len], &key, 0).start().detach();
            pair.a.fence();
            let after = pair.ab.get(vec![0; len], &key, 0).start();
            let expected = [vec![2], vec![1; len - 1]].concat();
            assert_same(&pair.finish(before).unwrap().buffer, &expected);
            assert_same(&pair.finish(after).unwrap().buffer, &vec![4; len]);
        }
    }
}

fn a_list_of_100_000_blocks_is_one_request(route: Route) {
    const STRIDE: usize = 96;
    let count = scaled(100_000);
    let (pair, mut rng) = (Pair::new(route), Rng::with_seed(1));
    let mut places: Vec<_> = (0..count).collect();
    rng.shuffle(&mut places);
    let block = |(local, remote)| Block {
        local: local * STRIDE,
        remote: (remote * STRIDE) as u64,
        len: rng.usize(..=STRIDE),
    };
    let blocks: Vec<_> = places.into_iter().enumerate().map(block).collect();
    let source = pattern(1, count * STRIDE);
    let (mut there, mut back) = (vec![0; source.len()], vec![0; source.len()]);
    for &Block { local, remote, len } in &blocks {
        there[remote as usize..][..len].copy_from_slice(&source[local..][..len]);
        back[local..][..len].copy_from_slice(&source[local..][..len]);
    }
    for mapped in [false, true] {
        let (target, key) = pair.target(mapped, source.len(), Access::ReadWrite);
        pair.finish(pair.ab.put_list(source.clone(), &key, &blocks).start())
            .unwrap();
        assert_same(&contents(&target.region), &there);
        let got = pair.finish(
            pair.ab
                .get_list(vec![0; source.len()], &key, &blocks)
                .start(),
        );
        assert_same(&got.unwrap().buffer, &back);
        pair.finish(pair.ab.put_list((), &key, &[]).start())
            .unwrap();
        pair.finish(pair.ab.get_list((), &key, &[]).start())
            .unwrap();
    }
}

fn every_atomic_works_at_both_widths(route: Route) {
    check_every_atomic(&Pair::new(route));
}

pub fn check_every_atomic(pair: &Pair) {
    fn check<W: Word + Into<u64>>(pair: &Pair, mapped: bool, narrow: fn(u64) -> W) {
        let (target, key) = pair.target(mapped, 24, Access::ReadWrite);
        let (mut rng, mut word, width) = (Rng::with_seed(1), 0_u64, size_of::<W>());
        for round in 0..280 {
            let operand = narrow(rng.u64(..));
            let swap_if = |current| Atomic::CompareSwap {
                current: narrow(current),
                new: operand,
            };
            let (change, next) = match round % 7 {
                0 => (Atomic::Add(operand), word.wrapping_add(operand.into())),
                1 => (Atomic::And(operand), word & operand.into()),
                2 => (Atomic::Or(operand), word | operand.into()),
                3 => (Atomic::Xor(operand), word ^ operand.into()),
                4 => (Atomic::Swap(operand), operand.into()),
                5 => (swap_if(word), operand.into()),
                _ => (swap_if(!word), word),
            };
            if rng.bool() {
                let fetched = pair.finish(pair.ab.atomic_fetch(change, &key, width as u64).start());
                assert_eq!(fetched.unwrap().value, word);
            } else {
                pair.ab.atomic(change, &key, width as u64).start().detach();
                pair.finish(pair.ab.flush().start()).unwrap();
            }
            word = narrow(next).into();
            let mut expected = [0; 24];
            expected[width..width + 8].copy_from_slice(&word.to_le_bytes());
            assert_eq!(contents(&target.region), expected);
        }
    }
    for mapped in [false, true] {
        check(pair, mapped, |value| value);
        check(pair, mapped, |value| value as u32);
    }
}

/// The bytes are unspecified, but a debug build would stop at a copy that forbids overlap.
fn a_put_may_overlap_its_own_source(route: Route) {
    let pair = Pair::new(route);
    for len in [64, 1 << 20] {
        let (region, key) = pair.region(len + 8, Access::ReadWrite);
        region.write(0, &vec![5; len + 8]).unwrap();
        let (low, high) = (region.slice(..len).unwrap(), region.slice(8..).unwrap());
        pair.finish(pair.ab.put(low.clone(), &key, 8).start())
            .unwrap();
        pair.finish(pair.ab.get(low.clone(), &key, 8).start())
            .unwrap();
        let receive = pair.b.recv(1, high).start();
        pair.finish(pair.ab.send(1, low).start()).unwrap();
        pair.finish(receive).unwrap();
        assert_same(&contents(&region), &vec![5; len + 8]);
    }
}

#[allow(unsafe_code)]
fn allocated_memory_needs_no_progress_at_the_target(route: Route) {
    let pair = Pair::new(route);
    let (region, key) = pair.region(1 << 20, Access::ReadWrite);
    let mut back = vec![0; 1 << 19];
    let instant = Duration::ZERO;
    pair.ab
        .put(pattern(1, 1 << 19), &key, 4096)
        .timeout(instant)
        .blocking()
        .unwrap();
    pair.ab
        .atomic(Atomic::Add(5_u64), &key, 8)
        .timeout(instant)
        .blocking()
        .unwrap();
    pair.ab.flush().timeout(PATIENCE).blocking().unwrap();
    pair.ab
        .get(&mut back, &key, 4096)
        .timeout(instant)
        .blocking()
        .unwrap();
    assert_same(&back, &pattern(1, 1 << 19));
    assert_eq!(region.word(8).unwrap().load(SeqCst), 5);

    // SAFETY: the key keeps the mapping, and nothing else uses these bytes now.
    unsafe { key.as_ptr().unwrap().add(16).cast::<u64>().write(77) };
    assert_eq!(region.word(16).unwrap().load(SeqCst), 77);
}

fn atomics_stay_atomic_across_transports() {
    const EACH: u64 = 2000;
    for mapped in [false, true] {
        let owner = Worker::multi(&context(&[])).unwrap();
        let target = Target::new(owner.context(), mapped, 8, Access::ReadWrite);
        let (address, packed) = (owner.address(), target.region.key());
        let finished = AtomicUsize::new(0);
        let add = |endpoint: ucp::Endpoint<ucp::Multi>| {
            let key = endpoint.unpack_key(&packed).unwrap();
            let add = |_| endpoint.atomic_fetch(Atomic::Add(1_u64), &key, 0).start();
            let batch = |_| {
                [0; 20]
                    .map(add)
                    .map(|request| request.wait().unwrap().value)
            };
            let values: Vec<_> = (0..EACH / 20).flat_map(batch).collect();
            finished.fetch_add(1, SeqCst);
            values
        };
        let mut values = Vec::new();
        thread::scope(|scope| {
            let adders = Route::ALL.map(|route| {
                let (owner, address, add) = (&owner, &address, &add);
                scope.spawn(move || {
                    let own = Worker::multi(&route.context(&[])).unwrap();
                    let worker = if route == Route::ToSelf { owner } else { &own };
                    add(worker.connect(address).unwrap())
                })
            });
            until(|| {
                owner.progress();
                values.push(target.region.word(0).unwrap().fetch_add(1, SeqCst));
                adders.iter().all(|adder| adder.is_finished())
            });
            values.extend(adders.into_iter().flat_map(|adder| adder.join().unwrap()));
        });
        assert_eq!(finished.into_inner(), Route::ALL.len());
        values.sort_unstable();
        assert!(
            values
                .into_iter()
                .eq(0..target.region.word(0).unwrap().load(SeqCst))
        );
    }
}

fn a_region_checks_local_access() {
    let context = context(&[("TLS", "self")]);
    let region = context
        .allocate(100, MemoryType::Host, Access::Read)
        .unwrap();
    region.write(97, b"end").unwrap();
    assert_eq!(contents(&region)[96..], *b"\0end");
    let outside = Some(Status::OutOfRange);
    assert_eq!(region.write(98, b"end").err(), outside);
    assert_eq!(region.read(usize::MAX, &mut [0; 2]).err(), outside);
    assert_eq!(region.slice(..=100).err(), outside);
    assert_eq!(region.slice(101..).err(), outside);
    assert_eq!(region.slice(..=usize::MAX).err(), outside);
    assert_eq!([region.word(4).err(), region.word(96).err()], [outside; 2]);

    let empty = context.allocate(0, MemoryType::Host, Access::Read).unwrap();
    assert_eq!(contents(&empty), []);
    assert!(
        context
            .allocate(usize::MAX, MemoryType::Host, Access::Read)
            .is_err()
    );
    assert!(!context.supports(MemoryType::Cuda));
    let refused = context
        .allocate(8, MemoryType::Cuda, Access::Read)
        .unwrap_err();
    assert!(refused.to_string().contains("cuda"), "{refused}");
}
