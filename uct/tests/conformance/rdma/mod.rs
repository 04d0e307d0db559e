//! The transports on verbs: where they are tested, and what only they must do.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use conformance::harness::Subject;

/// On the stand-in's InfiniBand card.
pub fn stand_in(name: &'static str) -> Subject {
    let subject = Subject::named(name)
        .on_fabric()
        .with("NET_DEVICES", "mlx5_0:1");
    let library = |subject: Subject, key| subject.with(key, mlx5_tests::library());
    mlx5_tests::LIBRARY_SETTINGS
        .into_iter()
        .fold(subject, library)
}

/// On its RoCE card, and with the direct transports' other choices.
pub fn stand_in_roce(name: &'static str) -> Subject {
    Subject {
        slowness: 4,
        ..stand_in(name)
    }
    .with("NET_DEVICES", "mlx5_1:1")
    .with("MLX5_BLUE_FLAME", "n")
    .with("RC_MLX5_RX_INLINE", "32")
    .with("DC_MLX5_RX_INLINE", "0")
    .with("DC_MLX5_NUM_DCI", "1")
}

/// Between the two Soft-RoCE devices of `tests/rdma/guest`, whose cable may lose packets.
pub fn guest(name: &'static str) -> Subject {
    Subject {
        far_device: Some("rxe1:1"),
        hosts: ["rxe0", "rxe1"].map(address_of),
        slowness: if name == "cm" { 512 } else { 16 },
        ..Subject::named(name)
            .on_fabric()
            .with("NET_DEVICES", "rxe0:1")
    }
}

/// A Soft-RoCE device's IPv4 address, which is its second GID.
fn address_of(device: &str) -> IpAddr {
    let gid = fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/gids/1"));
    let gid: Ipv6Addr = gid.expect("this is the guest").trim().parse().unwrap();
    gid.to_canonical()
}

/// Makes `stand_in::name` and `guest::name` from each `fn name(&Subject)`.
macro_rules! on_both {
    ($transport:literal: $($check:ident)+) => {
        on_both!(@one stand_in "needs the headers of libibverbs-dev" $transport $($check)+);
        on_both!(@one guest "needs the RDMA guest" $transport $($check)+);
    };
    (@one $place:ident $reason:literal $transport:literal $($check:ident)+) => {
        mod $place {$(
            #[test]
            #[ignore = $reason]
            fn $check() {
                super::$check(&crate::rdma::$place($transport));
            }
        )+}
    };
}

mod checks;
mod cm;
mod mlx5;
mod rc;
mod ud;
