//! The settings of the routes over RDMA.

use std::cell::Cell;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use super::Route;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// The stand-in's two cards, which do not reach each other.
    StandIn,
    /// The two Soft-RoCE devices of `tests/rdma/guest`, whose cable may lose packets.
    Guest,
}

thread_local! {
    /// Whether this thread's next context is at the far end of the guest's cable.
    static IS_FAR: Cell<bool> = const { Cell::new(true) };
}

/// A test's contexts take the two devices in turn. Its other threads and processes start far.
pub(super) fn start_test(is_child: bool) {
    IS_FAR.set(is_child);
}

/// Makes up for a loss, and notices a death, sooner than the defaults do.
const IMPATIENT: [(&str, &str); 6] = [
    ("RC_TIMEOUT", "33ms"),
    ("RC_KEEPALIVE_INTERVAL", "200ms"),
    ("RC_CONNECT_TIMEOUT", "5s"),
    ("RC_STALL_TIMEOUT", "4s"),
    ("UD_TIMEOUT", "4s"),
    ("CM_RETRY_COUNT", "50"),
];

pub(super) fn settings(route: Route) -> Vec<(&'static str, &'static str)> {
    // Only what passes between the guest's devices can be lost, so contexts take turns.
    let one_end = || match IS_FAR.replace(!IS_FAR.get()) {
        false => "lo,rxe0:1",
        true => "lo,rxe1:1",
    };
    let in_guest = |devices, listeners| {
        vec![
            ("NET_DEVICES", devices),
            ("SOCKADDR_TLS_PRIORITY", listeners),
        ]
    };
    let on_stand_in = |devices| {
        vec![
            ("NET_DEVICES", devices),
            ("IB_VERBS_LIBRARY", mlx5_tests::library()),
            ("MLX5_LIBRARY", mlx5_tests::library()),
        ]
    };
    let own = match route {
        Route::Rc(Fabric::Guest) | Route::Ud(Fabric::Guest) => in_guest(one_end(), "tcp"),
        Route::Rails(Fabric::Guest) => in_guest("lo,rxe0:1,rxe1:1", "tcp"),
        Route::RdmaCm => in_guest(one_end(), "rdmacm"),
        Route::Rails(Fabric::StandIn) => on_stand_in("lo,mlx5_0:1,mlx5_1:1"),
        Route::Tcp6 => return vec![("TCP_SOCKETS_PER_DEVICE", "2")],
        _ if route.is_rdma() => on_stand_in("lo,mlx5_0:1"),
        _ => return Vec::new(),
    };
    // A test's own workers share a thread, so none can answer while another is dropped.
    let linger = if super::child::is_child() {
        "3s"
    } else {
        "100ms"
    };
    [&own[..], &IMPATIENT, &[("UD_LINGER_TIMEOUT", linger)]].concat()
}

pub(super) fn last_address() -> IpAddr {
    guest_address(if IS_FAR.get() { "rxe0" } else { "rxe1" })
}

/// A Soft-RoCE device's IPv4 address, which is its second GID.
pub fn guest_address(device: &str) -> IpAddr {
    let gid = fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/gids/1"));
    let gid: Ipv6Addr = gid.expect("this is the guest").trim().parse().unwrap();
    gid.to_canonical()
}
