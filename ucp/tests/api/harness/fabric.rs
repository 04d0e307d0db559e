//! The settings of the routes over RDMA.

use std::cell::Cell;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use super::Route;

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
    ("UD_TIMEOUT", "4s"),
    ("UD_LINGER_TIMEOUT", "3s"),
    ("CM_RETRY_COUNT", "50"),
];

pub(super) fn settings(route: Route) -> Vec<(&'static str, &'static str)> {
    let device = || match IS_FAR.replace(!IS_FAR.get()) {
        false => ("NET_DEVICES", "lo,rxe0:1"),
        true => ("NET_DEVICES", "lo,rxe1:1"),
    };
    let own = match route {
        Route::Rc | Route::Ud => [
            ("NET_DEVICES", "lo,mlx5_0:1"),
            ("IB_VERBS_LIBRARY", mlx5_tests::library()),
        ],
        Route::RcGuest | Route::UdGuest => [device(), ("SOCKADDR_TLS_PRIORITY", "tcp")],
        Route::RdmaCm => [device(), ("SOCKADDR_TLS_PRIORITY", "rdmacm")],
        _ => return Vec::new(),
    };
    [&own[..], &IMPATIENT].concat()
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
