//! `cuda_ipc`: keys, mappings and transfers between two processes.

use gpu_tests::{Memory, Origin, counts, current_context};
use ucs::Status;
use uct::Sent;
use uct::gpu::cuda::IPC;

use crate::process::{Peer, alone, pair};
use crate::rig::{Op, Rig, awkward_blocks, block, open, pattern};

pub fn connect(peer: &Peer, settings: &[(&str, &str)]) -> Rig {
    Rig::new(open(&IPC, settings).unwrap(), |own| peer.exchange(own))
}

/// Swaps the address and key of `memory` for those of the peer's.
pub fn swap(peer: &Peer, rig: &Rig, memory: &Memory) -> (usize, Vec<u8>) {
    let address = peer.exchange(&memory.address().to_ne_bytes());
    let key = peer.exchange(&rig.export(memory.address(), memory.size()).unwrap());
    (usize::from_ne_bytes(address.try_into().unwrap()), key)
}

pub fn fetch(rig: &mut Rig, (remote, key): &(usize, Vec<u8>), len: usize) -> Vec<u8> {
    let local = Memory::new(Origin::Device, len);
    rig.run(Op::Get, key, &[block(&local, 0, *remote, len)]);
    local.to_vec()
}

pub fn assert_mappings(opens: u64, mapped: u64) {
    if let Some(counts) = counts() {
        assert_eq!((counts.opens, counts.mapped), (opens, mapped));
    }
}

#[test]
fn exports_only_what_can_be_shared_and_asks_the_driver_once() {
    alone(&[], || {
        let rig = Rig::looped(&IPC);
        for origin in Origin::ALL {
            let memory = Memory::new(origin, 1000);
            let key = rig.export(memory.address(), 1000);
            if Origin::SHAREABLE.contains(&origin) {
                assert!(key.as_ref().is_ok_and(|key| key.len() <= 255));
                assert_eq!(rig.export(memory.address() + 999, 1), key);
                let beyond = rig.export(memory.address() + 1, 1 << 22);
                assert_eq!(beyond, Err(Status::OutOfRange));
            } else {
                assert_eq!(key, Err(Status::Unsupported), "{origin:?}");
            }
        }
        assert_eq!(current_context(), 0);
        assert!(counts().is_none_or(|counts| counts.exports == 2));
    });
}

#[test]
fn a_process_uses_its_own_keys_until_it_frees_the_memory() {
    let mut rig = Rig::looped(&IPC);
    let (bytes, local) = (pattern(0, 1000), Memory::new(Origin::Device, 1000));
    let memory = Memory::holding(Origin::Device, &bytes);
    let far = (
        memory.address(),
        rig.export(memory.address(), 1000).unwrap(),
    );
    assert_eq!(fetch(&mut rig, &far, 1000), bytes);
    let link = rig.link;
    assert!(!rig.iface().defers_to_peer(link, &far.1, local.address()));

    let outside = [block(&local, 0, far.0 - 1, 8)];
    assert_eq!(
        rig.start(Op::Get, &far.1, &outside),
        Err(Status::OutOfRange)
    );
    drop(memory);
    let _successor = Memory::new(Origin::Device, 1000);
    let stale = [block(&local, 0, far.0, 8)];
    assert_eq!(rig.start(Op::Put, &far.1, &stale), Err(Status::InvalidKey));
}

#[test]
fn lists_move_exactly_their_bytes_with_every_kind_of_local_memory() {
    pair(|peer| {
        let mut rig = connect(peer, &[]);
        let (places, len) = awkward_blocks();
        let (old, new) = (pattern(1, len), pattern(2, len));
        let (mut written, mut read_back) = (old.clone(), old.clone());
        for &(at, far, len) in &places {
            written[far..][..len].copy_from_slice(&new[at..][..len]);
            read_back[at..][..len].copy_from_slice(&new[at..][..len]);
        }
        for origin in Origin::ALL {
            let shared = Memory::holding(Origin::Device, &old);
            let (remote, key) = swap(peer, &rig, &shared);
            let local = Memory::holding(origin, &new);
            let place = |&(at, far, len)| block(&local, at, remote + far, len);
            let blocks: Vec<_> = places.iter().map(place).collect();
            rig.run(Op::Put, &key, &blocks);
            local.write(0, &old);
            rig.run(Op::Get, &key, &blocks);
            peer.barrier();
            assert!(shared.to_vec() == written, "put from {origin:?}");
            assert!(local.to_vec() == read_back, "get into {origin:?}");
        }
        assert_eq!(current_context(), 0);
    });
}

#[test]
fn a_long_list_takes_a_few_launches() {
    pair(|peer| {
        const BLOCKS: usize = 15_000;
        let mut rig = connect(peer, &[]);
        let bytes = pattern(0, BLOCKS * 256);
        let shared = Memory::holding(Origin::Device, &bytes);
        let (remote, key) = swap(peer, &rig, &shared);
        let local = Memory::new(Origin::Device, bytes.len());
        let reversed = |at| block(&local, (BLOCKS - 1 - at) * 256, remote + at * 256, 256);
        rig.run(
            Op::Get,
            &key,
            &(0..BLOCKS).map(reversed).collect::<Vec<_>>(),
        );
        assert!(local.to_vec().chunks(256).eq(bytes.rchunks(256)));
        assert!(counts().is_none_or(|counts| (counts.copies, counts.launches) == (0, 4)));
        peer.barrier();
    });
}

#[test]
fn a_new_allocation_at_an_old_address_is_mapped_anew() {
    pair(|peer| {
        let mut rig = connect(peer, &[]);
        // Small allocations share a page with their neighbours, and large ones do not.
        let neighbour = Memory::holding(Origin::Device, &[9; 100]);
        let kept = swap(peer, &rig, &neighbour);
        for (round, len) in [4096, 4096, 3 << 20, 3 << 20, 5 << 20, 100]
            .into_iter()
            .enumerate()
        {
            let bytes = pattern(round, len);
            let shared = Memory::holding(Origin::Device, &bytes);
            let far = swap(peer, &rig, &shared);
            assert!(fetch(&mut rig, &far, len) == bytes, "round {round}");
            assert_eq!(fetch(&mut rig, &kept, 100), [9; 100]);
            peer.barrier();
        }
    });
}

#[test]
fn mappings_are_reused_capped_and_dropped_with_the_link() {
    pair(|peer| {
        let limit = match peer.first {
            true => ("UCX_CUDA_IPC_CACHE_MAX_REGIONS", "2"),
            false => ("UCX_CUDA_IPC_CACHE_MAX_SIZE", "2k"),
        };
        let mut rig = connect(peer, &[limit]);
        let shared = [0, 1, 2].map(|byte| Memory::holding(Origin::Device, &[byte; 1024]));
        let far = shared.each_ref().map(|memory| swap(peer, &rig, memory));
        for (index, opens) in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)] {
            assert_eq!(fetch(&mut rig, &far[index], 1024), [index as u8; 1024]);
            assert_mappings(opens, opens.min(2));
        }

        // A transfer outlives its link, and keeps its mapping.
        let (local, link) = (Memory::new(Origin::Device, 8), rig.link);
        let blocks = [block(&local, 0, far[1].0, 8)];
        assert_eq!(rig.start(Op::Get, &far[1].1, &blocks), Ok(Sent::Queued));
        rig.iface().close(link);
        assert_mappings(4, 1);
        assert_eq!(rig.start(Op::Get, &far[1].1, &blocks), Err(Status::Closed));
        rig.finish();
        assert_eq!(local.to_vec(), [1; 8]);
        assert_mappings(4, 0);
        peer.barrier();
    });
}

#[test]
fn bad_keys_and_ranges_are_refused_and_the_link_lives_on() {
    pair(|peer| {
        const LEN: usize = 2 << 20;
        let mut rig = connect(peer, &[]);
        let shared = Memory::holding(Origin::Device, &pattern(0, LEN));
        let far @ (remote, key) = &swap(peer, &rig, &shared);
        let local = Memory::new(Origin::Device, LEN);
        let good = block(&local, 0, *remote, 8);

        let own = rig.export(shared.address(), 1).unwrap();
        for key in [&[], &key[1..], &[0; 120], &own[..]] {
            assert_eq!(rig.start(Op::Put, key, &[good]), Err(Status::InvalidKey));
        }
        let mut blank = key.clone();
        blank[48..].fill(0);
        assert_eq!(
            rig.start(Op::Put, &blank, &[good]),
            Err(Status::AccessDenied)
        );

        let mut boastful = key.clone();
        boastful[24..32].fill(0xff);
        let ranges = [
            (remote - 1, 8),
            (remote + LEN - 7, 8),
            (remote + 1, usize::MAX),
            (0, 8),
        ];
        for (address, len) in ranges {
            let blocks = [good, block(&local, 0, address, len)];
            assert_eq!(
                rig.start(Op::Put, &boastful, &blocks),
                Err(Status::OutOfRange)
            );
        }
        assert!(fetch(&mut rig, far, LEN) == pattern(0, LEN));
        peer.barrier();
    });
}

#[test]
fn exactly_one_of_two_processes_on_a_gpu_defers() {
    pair(|peer| {
        let mut rig = connect(peer, &[]);
        let shared = Memory::new(Origin::Device, 8);
        let ((_, key), link) = (swap(peer, &rig, &shared), rig.link);
        let mut defers = |local: &Memory| rig.iface().defers_to_peer(link, &key, local.address());
        let ours = defers(&shared);
        assert_eq!(peer.exchange(&[ours.into()]), [u8::from(!ours)]);
        // Only where the peer could reach the memory.
        for origin in Origin::ALL {
            let expected = ours && Origin::SHAREABLE.contains(&origin);
            assert_eq!(defers(&Memory::new(origin, 8)), expected, "{origin:?}");
        }
        for other in 1..gpu_tests::devices() {
            assert!(!defers(&Memory::on(other, Origin::Device, 8)));
        }
    });
}

#[test]
fn reaches_only_this_host() {
    let mut rig = Rig::looped(&IPC);
    let mut address = rig.iface().address();
    let mut refusal = |address: &[u8]| rig.iface().reach(address).unwrap_err().status();
    assert_eq!(refusal(&address[1..]), Status::InvalidAddress);
    address[0] ^= 1;
    assert_eq!(refusal(&address), Status::Unreachable);
}
