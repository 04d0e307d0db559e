//! A bad access is an error at the initiator, and touches nothing.

use ucp::{Access, Atomic, Block, Completion, RemoteKey, Status};

use crate::harness::*;

on_every_route!(
    accesses_outside_the_region_are_refused,
    rights_are_enforced,
    a_stale_key_reaches_nothing,
    another_peers_key_reaches_nothing,
    a_damaged_key_stays_inside_its_region,
    a_region_may_go_during_a_transfer,
);

const LEN: usize = 1 << 17;

/// The operation's verdict, or else that of the flush after it.
fn verdict<B>(pair: &Pair, completion: Completion<B>) -> Result<(), Status> {
    let flushed = status(pair.finish(pair.ab.flush().start()));
    status(completion).and(flushed)
}

fn put(pair: &Pair, key: &RemoteKey, offset: u64, len: usize) -> Result<(), Status> {
    verdict(
        pair,
        pair.finish(pair.ab.put(vec![1; len], key, offset).start()),
    )
}

fn get(pair: &Pair, key: &RemoteKey, offset: u64, len: usize) -> Result<(), Status> {
    let got = pair.finish(pair.ab.get(vec![9; len], key, offset).start());
    got.map(drop).map_err(|failed| {
        assert_same(&failed.buffer, &vec![9; len]);
        failed.status
    })
}

fn add(pair: &Pair, key: &RemoteKey, offset: u64) -> Result<(), Status> {
    let fetched = pair.finish(
        pair.ab
            .atomic_fetch(Atomic::Add(1_u64), key, offset)
            .start(),
    );
    let posted = pair.finish(pair.ab.atomic(Atomic::Add(1_u64), key, offset).start());
    assert_eq!(verdict(pair, posted), status(fetched));
    status(fetched)
}

fn every_access(pair: &Pair, key: &RemoteKey) -> Vec<Result<(), Status>> {
    let blocks = [0, 8].map(|local| Block {
        local,
        remote: local as u64,
        len: 8,
    });
    let verdicts = vec![
        put(pair, key, 0, 8),
        put(pair, key, 0, LEN),
        get(pair, key, 0, 8),
        get(pair, key, 0, LEN),
        add(pair, key, 0),
        verdict(
            pair,
            pair.finish(pair.ab.put_notify(vec![1; 8], key, 0, 7).start()),
        ),
        status(
            pair.finish(
                pair.ab
                    .put_list_notify(vec![1; 16], key, &blocks, 7)
                    .start(),
            ),
        ),
        status(pair.finish(pair.ab.get_list(vec![1; 16], key, &blocks).start())),
    ];
    pair.exchange(8);
    assert_eq!(
        pair.b.probe(7).now(),
        None,
        "a refused put gave its notification"
    );
    verdicts
}

fn accesses_outside_the_region_are_refused(route: Route) {
    let (pair, end, outside) = (Pair::new(route), LEN as u64, Err(Status::OutOfRange));
    for mapped in [false, true] {
        let (target, key) = pair.target(mapped, LEN, Access::ReadWrite);
        let before_start = 0_u64.wrapping_sub(8);
        for (offset, len) in [
            (end, 1),
            (end - 7, 8),
            (0, LEN + 1),
            (before_start, 16),
            (1 << 63, 1),
        ] {
            assert_eq!(
                [put(&pair, &key, offset, len), get(&pair, &key, offset, len)],
                [outside; 2]
            );
        }
        assert_eq!(
            [end, end - 4, 4, 1].map(|offset| add(&pair, &key, offset)),
            [outside; 4]
        );

        let block = |local, remote, len| Block { local, remote, len };
        for bad in [
            block(0, end - 1, 2),
            block(15, 0, 2),
            block(usize::MAX, 0, 2),
            block(0, !0, 2),
        ] {
            let blocks = [block(0, 0, 8), bad, block(8, 8, 8)];
            let put = pair.finish(pair.ab.put_list(vec![1; 16], &key, &blocks).start());
            let got = pair
                .finish(pair.ab.get_list(vec![9; 16], &key, &blocks).start())
                .unwrap_err();
            assert_eq!(
                (status(put), Err(got.status), got.buffer),
                (outside, outside, vec![9; 16])
            );
        }
        assert_eq!(
            [put(&pair, &key, end, 0), get(&pair, &key, end - 8, 8)],
            [Ok(()); 2]
        );
        assert!(target.is_untouched());
    }
}

fn rights_are_enforced(route: Route) {
    let (pair, denied) = (Pair::new(route), Err(Status::AccessDenied));
    for mapped in [false, true] {
        let (target, key) = pair.target(mapped, LEN, Access::Read);
        assert_eq!(
            [
                put(&pair, &key, 0, 8),
                put(&pair, &key, 0, LEN),
                add(&pair, &key, 0)
            ],
            [denied; 3]
        );
        assert_eq!(get(&pair, &key, 0, LEN), Ok(()));
        assert!(target.is_untouched());

        let (_target, key) = pair.target(mapped, LEN, Access::Write);
        assert_eq!(
            [
                get(&pair, &key, 0, 8),
                get(&pair, &key, 0, LEN),
                add(&pair, &key, 0)
            ],
            [denied; 3]
        );
        assert_eq!(put(&pair, &key, 0, LEN), Ok(()));
    }
}

fn a_stale_key_reaches_nothing(route: Route) {
    let pair = Pair::new(route);
    for mapped in [false, true] {
        let (Target { region, backing }, key) = pair.target(mapped, LEN, Access::ReadWrite);
        let packed = region.key();
        assert_eq!(get(&pair, &key, 0, LEN), Ok(()));
        drop(region);
        // This is likely to take the old one's place.
        let (successor, _) = pair.target(mapped, LEN, Access::ReadWrite);
        assert_eq!(every_access(&pair, &key), [Err(Status::InvalidKey); 8]);
        match pair.ab.unpack_key(&packed) {
            Ok(late) => assert_eq!(every_access(&pair, &late), [Err(Status::InvalidKey); 8]),
            Err(error) => assert_eq!(error.status(), Status::InvalidKey),
        }
        assert!(successor.is_untouched() && backing.iter().all(|&word| word == 0));
    }
}

fn another_peers_key_reaches_nothing(route: Route) {
    let (pair, other) = (Pair::new(route), Pair::new(route));
    for mapped in [false, true] {
        let (own, _) = pair.target(mapped, LEN, Access::ReadWrite);
        let (foreign, key) = other.target(mapped, LEN, Access::ReadWrite);
        assert_eq!(every_access(&pair, &key), [Err(Status::InvalidKey); 8]);
        let unpacked = pair.ab.unpack_key(&foreign.region.key());
        assert_eq!(unpacked.unwrap_err().status(), Status::InvalidKey);
        assert!(own.is_untouched() && foreign.is_untouched());
    }
}

fn a_damaged_key_stays_inside_its_region(route: Route) {
    let pair = Pair::new(route);
    for mapped in [false, true] {
        let (target, _) = pair.target(mapped, 4096, Access::ReadWrite);
        let (neighbour, _) = pair.target(mapped, 4096, Access::ReadWrite);
        let packed = target.region.key();
        assert!((0..packed.len()).all(|len| pair.ab.unpack_key(&packed[..len]).is_err()));
        assert!(pair.ab.unpack_key(pair.b.address().as_bytes()).is_err());
        // Every bit, or on a slow machine every 17th.
        for bit in (0..packed.len() * 8).step_by(17 / scaled(17)) {
            let mut damaged = packed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            if let Ok(key) = pair.ab.unpack_key(&damaged) {
                for offset in [0, key.size().saturating_sub(8) as u64] {
                    let _ = (put(&pair, &key, offset, 8), add(&pair, &key, offset));
                }
            }
        }
        target.region.write(0, &[0; 4096]).unwrap();
        assert!(target.is_untouched() && neighbour.is_untouched());
    }
}

fn a_region_may_go_during_a_transfer(route: Route) {
    let large = scaled(8 << 20);
    for (mapped, steps) in [false, true]
        .into_iter()
        .flat_map(|m| [(m, 0), (m, 1), (m, 3), (m, 9)])
    {
        let pair = Pair::new(route);
        let (
            Target {
                region,
                mut backing,
            },
            key,
        ) = pair.target(mapped, large, Access::ReadWrite);
        let get = pair.ab.get(vec![0; large], &key, 0).start();
        let put = pair.ab.put(vec![1; large], &key, 0).start();
        (0..steps).for_each(|_| _ = pair.progress());
        drop((region, key));
        // The memory is the owner's again.
        backing.clear();
        backing.resize(backing.capacity(), 0);
        let got = pair.finish(get);
        for verdict in [status(got), verdict(&pair, pair.finish(put))] {
            match verdict {
                Ok(()) | Err(Status::InvalidKey) => {}
                // A reply that has begun cannot be taken back.
                Err(cause) => assert_eq!((cause, mapped), (Status::ConnectionReset, true)),
            }
        }
        assert!(backing == vec![0; backing.len()]);
    }
}
