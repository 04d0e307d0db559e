//! GPUDirect RDMA, between the stand-ins for a GPU and for a network card.

use std::fs;
use std::sync::Arc;

use gpu_tests::{Memory, Origin, Vendor, card_window, counts, stand_in};

use crate::process::pair_with;
use crate::side::Side;
use crate::{access, messages};

const LEN: usize = 5 << 20;
const WARNING: &str = "which is staged through the host";

#[derive(Clone, Copy, PartialEq)]
enum Way {
    DmaBuf,
    PeerMemory,
    Neither,
}

/// Runs `test` in two processes, each with a reader of its own log.
fn over_cards(
    vendor: Vendor,
    way: Way,
    more: &[(&str, &str)],
    test: impl FnOnce(&Side, &dyn Fn() -> String),
) {
    let card = mlx5_tests::library();
    pair_with(&[("FERRUX_TEST_CUDA", stand_in())], |peer| {
        mlx5_tests::attach_gpu(card_window(), way == Way::DmaBuf, way == Way::PeerMemory);
        let log = format!(
            "{}/cards-{}.log",
            env!("CARGO_TARGET_TMPDIR"),
            std::process::id()
        );
        let (transports, driver) = (format!("rc_verbs,{}_copy", vendor.name()), vendor.driver());
        let settings = [
            ("TLS", &*transports),
            ("NET_DEVICES", "mlx5_0:1"),
            ("IB_VERBS_LIBRARY", card),
            ("LOG_FILE", &log),
            (&driver.0, driver.1),
        ];
        let side = Side::new(&[&settings, more].concat(), Some(peer));
        side.finish(side.endpoint.flush().start()).unwrap();
        test(&side, &|| fs::read_to_string(&log).unwrap_or_default());
        side.barrier();
        let _ = fs::remove_file(log);
    });
}

/// How many copies the GPU has made, which it does only for staging.
fn staged() -> u64 {
    counts().unwrap().copies
}

fn assert_direct(vendor: Vendor, way: Way, origins: &[Origin]) {
    over_cards(vendor, way, &[], |side, log| {
        // The first use sets the links up, and has a vendor's table test itself.
        side.swap(Origin::Device, LEN);
        let before = staged();
        // Each allocation is likely to get the address of the last.
        for (round, &origin) in origins.iter().enumerate() {
            let [source, target] = [(); 2].map(|()| Arc::new(Memory::new(origin, LEN)));
            side.swap_between(&source, &target, round);
            let regions = mlx5_tests::counts().regions;
            side.swap_between(&source, &target, round + 100);
            assert_eq!(mlx5_tests::counts().regions, regions, "{origin:?}");
        }
        assert_eq!((staged(), log()), (before, String::new()));
    });
}

fn assert_staged(way: Way, more: &[(&str, &str)], reasons: &[&str]) {
    over_cards(Vendor::Cuda, way, more, |side, log| {
        (0..3).for_each(|_| side.swap(Origin::Device, LEN));
        let log = log();
        assert!(staged() >= 3 * 2 * (LEN as u64 >> 20));
        assert_eq!(log.matches(WARNING).count(), reasons.len().min(1), "{log}");
        assert!(reasons.iter().all(|why| log.contains(why)), "{log}");
    });
}

macro_rules! tests {
    ($($name:ident = $body:expr;)*) => {
        mod stand_in {
            use super::*;
            $(
                #[test]
                #[ignore = "needs the headers of libibverbs-dev"]
                fn $name() {
                    $body
                }
            )*
        }
    };
}

const CUDA_ORIGINS: [Origin; 5] = [
    Origin::Device,
    Origin::Device,
    Origin::Pool,
    Origin::Virtual,
    Origin::Virtual,
];

tests! {
    dmabuf_is_registered_once_for_each_allocation = assert_direct(Vendor::Cuda, Way::DmaBuf, &CUDA_ORIGINS);
    peer_memory_is_the_second_way = assert_direct(Vendor::Cuda, Way::PeerMemory, &CUDA_ORIGINS);
    musa_is_direct = assert_direct(Vendor::Musa, Way::DmaBuf, &CUDA_ORIGINS[..2]);
    supa_is_direct = assert_direct(Vendor::Supa, Way::DmaBuf, &CUDA_ORIGINS[..2]);
    rocm_is_direct = assert_direct(Vendor::Hip, Way::PeerMemory, &CUDA_ORIGINS[..2]);
    with_neither_way_one_warning_says_why =
        assert_staged(Way::Neither, &[], &["DMA-BUF: cannot", "peer memory: cannot", "nvidia_peermem"]);
    required_dmabuf_rules_out_peer_memory =
        assert_staged(Way::PeerMemory, &[("CUDA_COPY_DMABUF", "y")], &["require DMA-BUF"]);
    turned_off_it_stages_in_silence = assert_staged(Way::DmaBuf, &[("IB_GPU_DIRECT_RDMA", "n")], &[]);
    messages_cross_between_all_kinds =
        over_cards(Vendor::Cuda, Way::DmaBuf, &[], |side, _| messages::tags_cross_between_all_kinds(side));
    accesses_cross_between_all_kinds = over_cards(Vendor::Cuda, Way::DmaBuf, &[], |side, _| every_access(side));
    staged_accesses_cross_between_all_kinds = over_cards(Vendor::Cuda, Way::Neither, &[], |side, _| every_access(side));
}

fn every_access(side: &Side) {
    access::puts_and_gets_cross_between_all_kinds(side);
    access::lists_cross_between_all_kinds(side);
    access::a_notice_follows_its_bytes(side);
}
