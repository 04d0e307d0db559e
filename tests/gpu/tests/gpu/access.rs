//! Puts and gets between all kinds of memory.

use std::sync::Arc;

use gpu_tests::{Memory, Origin, counts};
use ucp::{Access, Atomic, Block, Region, RemoteKey, Status};

use crate::rig::{awkward_blocks, pattern};
use crate::side::{Side, holding, pairs_of_kinds};

on_every_route!(
    puts_and_gets_cross_between_all_kinds,
    lists_cross_between_all_kinds,
    a_notice_follows_its_bytes,
    a_fence_orders_two_puts,
    bad_accesses_are_refused,
);

/// Memory that the peer may access, and our key to the peer's.
struct Window {
    key: RemoteKey,
    region: Region,
    memory: Arc<Memory>,
}

impl Window {
    fn new(side: &Side, origin: Origin, bytes: &[u8]) -> Self {
        let (memory, context) = (holding(origin, bytes), side.worker.context());
        let start = memory.address() as *mut u8;
        // SAFETY: the region is dropped first.
        let region = unsafe { context.map(start, bytes.len(), Access::ReadWrite) }.unwrap();
        let key = side.endpoint.unpack_key(&side.exchange(&region.key()));
        Self {
            key: key.unwrap(),
            region,
            memory,
        }
    }
}

/// Waits until the accesses of both ends are over.
fn flush(side: &Side) {
    side.finish(side.endpoint.flush().start()).unwrap();
    side.barrier();
}

pub fn puts_and_gets_cross_between_all_kinds(side: &Side) {
    const ROOM: usize = 5 << 20;
    for (here, there) in pairs_of_kinds() {
        let window = Window::new(side, there, &vec![0; ROOM]);
        assert_eq!(window.key.memory_type(), window.region.memory_type());
        let local = Arc::new(Memory::new(here, ROOM));
        for len in [0, 1, 8449, 70_001, 4_500_000] {
            let [ours, theirs] = [side.ours, side.theirs].map(|seed| pattern(seed + len, len));
            local.write(1, &ours);
            side.finish(
                side.endpoint
                    .put(side.part(&local, 1, len), &window.key, 3)
                    .start(),
            )
            .unwrap();
            // The buffer is free, although the bytes may not have landed.
            local.write(0, &vec![0; len + 2]);
            flush(side);
            assert!(
                window.memory.read(2, len + 2) == [&[0], &theirs[..], &[0]].concat(),
                "put {len}, {here:?}, {there:?}"
            );
            side.finish(
                side.endpoint
                    .get(side.part(&local, 1, len), &window.key, 3)
                    .start(),
            )
            .unwrap();
            assert!(
                local.read(0, len + 2) == [&[0], &ours[..], &[0]].concat(),
                "get {len}, {here:?}, {there:?}"
            );
            side.barrier();
        }
    }
}

pub fn lists_cross_between_all_kinds(side: &Side) {
    let (places, len) = awkward_blocks();
    let block = |&(local, remote, len)| Block {
        local,
        remote: remote as u64,
        len,
    };
    let blocks: Vec<_> = places.iter().map(block).collect();
    let (ours, theirs, zeros) = (
        pattern(side.ours, len),
        pattern(side.theirs, len),
        vec![0; len],
    );
    let (mut written, mut read_back) = (zeros.clone(), zeros.clone());
    for &(at, far, len) in &places {
        written[far..][..len].copy_from_slice(&theirs[at..][..len]);
        read_back[at..][..len].copy_from_slice(&ours[at..][..len]);
    }
    for (here, there) in pairs_of_kinds() {
        let (window, local) = (Window::new(side, there, &zeros), holding(here, &ours));
        let whole = || side.part(&local, 0, len);
        side.finish(
            side.endpoint
                .put_list(whole(), &window.key, &blocks)
                .start(),
        )
        .unwrap();
        side.barrier();
        assert!(
            window.memory.to_vec() == written,
            "put, {here:?}, {there:?}"
        );
        local.write(0, &zeros);
        side.finish(
            side.endpoint
                .get_list(whole(), &window.key, &blocks)
                .start(),
        )
        .unwrap();
        assert!(local.to_vec() == read_back, "get, {here:?}, {there:?}");
        side.barrier();
    }
}

pub fn a_notice_follows_its_bytes(side: &Side) {
    const LEN: usize = 300_000;
    for (here, there) in pairs_of_kinds() {
        let window = Window::new(side, there, &[0; 2 * LEN]);
        let local = holding(here, &pattern(side.ours, LEN));
        let block = |local| Block {
            local,
            remote: (LEN + local) as u64,
            len: 1000,
        };
        let blocks: Vec<_> = (0..LEN).step_by(1000).map(block).collect();
        let whole = || side.part(&local, 0, LEN);
        let puts = [
            side.endpoint.put_notify(whole(), &window.key, 0, 0).start(),
            side.endpoint
                .put_list_notify(whole(), &window.key, &blocks, 1)
                .start(),
        ];
        for (half, put) in puts.into_iter().enumerate() {
            side.finish(side.worker.recv(half as u64, ()).start())
                .unwrap();
            let landed = window.memory.read(half * LEN, LEN);
            assert!(
                landed == pattern(side.theirs, LEN),
                "{half}, {here:?}, {there:?}"
            );
            side.finish(put).unwrap();
        }
        flush(side);
    }
}

fn a_fence_orders_two_puts(side: &Side) {
    let window = Window::new(side, Origin::Device, &[0; 64]);
    let sources = [1, 2, 3].map(|byte| holding(Origin::Device, &[byte; 64]));
    let put = |index| {
        side.endpoint
            .put(side.part(&sources[index], 0, 64), &window.key, 0)
            .start()
    };
    let _earlier = [put(0), put(1)];
    side.worker.fence();
    let _last = put(2);
    flush(side);
    assert_eq!(window.memory.to_vec(), [3; 64]);
}

fn bad_accesses_are_refused(side: &Side) {
    let Window {
        key,
        region,
        memory,
    } = Window::new(side, Origin::Device, &[7; 64]);
    let local = holding(Origin::Device, &[0; 64]);
    let get = |offset| {
        let getting = side.endpoint.get(side.part(&local, 0, 64), &key, offset);
        side.finish(getting.start())
            .map(drop)
            .map_err(|failed| failed.status)
    };
    assert_eq!((get(0), get(1)), (Ok(()), Err(Status::OutOfRange)));
    let adding = side.endpoint.atomic_fetch(Atomic::Add(1u64), &key, 0);
    assert_eq!(
        side.finish(adding.start()).unwrap_err().status,
        Status::Unsupported
    );
    side.barrier();
    drop((region, memory));
    side.barrier();
    assert_eq!(get(0), Err(Status::InvalidKey));
}

#[test]
fn small_puts_and_a_long_list_take_a_few_launches() {
    Side::between_processes(&[], |side| {
        const BLOCKS: usize = 3000;
        let bytes = pattern(0, BLOCKS * 256);
        let window = Window::new(side, Origin::Device, &vec![0; 2 * bytes.len()]);
        let local = holding(Origin::Device, &bytes);
        flush(side);
        let offsets = (0..bytes.len()).step_by(256);
        let put = |at| {
            side.endpoint
                .put(side.part(&local, at, 256), &window.key, at as u64)
                .start()
        };
        let _puts: Vec<_> = offsets.clone().map(put).collect();
        let block = |local| Block {
            local,
            remote: (bytes.len() + local) as u64,
            len: 256,
        };
        let blocks: Vec<_> = offsets.map(block).collect();
        let listed =
            side.endpoint
                .put_list(side.part(&local, 0, bytes.len()), &window.key, &blocks);
        side.finish(listed.start()).unwrap();
        flush(side);
        assert!(window.memory.to_vec() == bytes.repeat(2));
        let counts = counts().unwrap_or_default();
        assert!(counts.copies + counts.launches <= 4, "{counts:?}");
    });
}

#[test]
fn a_host_region_is_pinned_from_its_first_gpu_copy_until_it_is_dropped() {
    Side::between_processes(&[], |side| {
        const LEN: usize = 3 << 20;
        let assert_pinned = |count| assert!(counts().is_none_or(|it| it.registered == count));
        let window = Window::new(side, Origin::Device, &vec![0; LEN]);
        let local = Arc::new(Memory::new(Origin::Host, LEN));
        let (context, start) = (side.worker.context(), (local.address() + 5) as *mut u8);
        // SAFETY: the region is dropped first.
        let region = unsafe { context.map(start, LEN / 2, Access::ReadWrite) }.unwrap();
        assert_pinned(0);
        // Inside the region, then across its start, its end, and both.
        let ranges = [
            (9, 1 << 20),
            (9, 1 << 20),
            (0, 1 << 20),
            (9, LEN - 9),
            (0, LEN),
        ];
        for (round, (at, len)) in ranges.into_iter().enumerate() {
            let bytes = pattern(round, len);
            let host = (local.address() + at) as *mut u8;
            // SAFETY: the range lies in `local`. The driver's own copy refuses some of these.
            unsafe { host.copy_from(bytes.as_ptr(), len) };
            let put = side
                .endpoint
                .put(side.part(&local, at, len), &window.key, 0);
            side.finish(put.start()).unwrap();
            flush(side);
            assert!(window.memory.read(0, len) == bytes, "round {round}");
            assert_pinned(1);
            side.barrier();
        }
        drop(region);
        assert_pinned(0);
    });
}
