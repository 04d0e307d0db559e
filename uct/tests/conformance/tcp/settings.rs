//! Devices and ports.

use std::net::TcpListener;

use ucs::Status;

use super::tcp;
use conformance::harness::{Net, Node};

#[test]
fn devices_are_named_as_users_type_them() {
    for name in ["lo", " LO ", "lo:1", "lo,lo"] {
        let domain = tcp().with("NET_DEVICES", name).open().unwrap();
        assert_eq!(domain.devices(), ["lo"], "{name}");
    }
    let others = tcp().with("NET_DEVICES", "^lo,missing0").open().unwrap();
    assert!(!others.devices().contains(&"lo".into()));
}

#[test]
fn an_unknown_device_is_an_error_that_lists_the_real_ones() {
    let error = tcp()
        .with("NET_DEVICES", "lo,missing0")
        .open()
        .err()
        .unwrap();
    assert_eq!(error.status(), Status::InvalidParam);
    let message = error.to_string();
    let (complaint, choices) = message.split_once("choose among: ").unwrap();
    assert!(complaint.contains("missing0"), "{message}");
    assert!(choices.split(", ").any(|name| name == "lo"), "{message}");
}

#[test]
fn a_used_up_port_range_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    let error = Node::try_new(&tcp().with("TCP_PORT_RANGE", &port))
        .err()
        .unwrap();
    assert_eq!(error.status(), Status::Busy);
    assert!(error.to_string().contains("UCX_TCP_PORT_RANGE"), "{error}");
}

#[test]
fn peers_need_a_common_address_family() {
    let mut net = Net::of(&tcp().with("TCP_AF_PRIO", "inet"), 1);
    let peer = Node::new(&tcp().with("TCP_AF_PRIO", "inet6"));
    let error = net.try_connect(0, &peer.address()).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    assert!(error.to_string().contains("::1"), "{error}");
}

#[test]
fn extreme_values_still_work() {
    let values = [
        ("TCP_SNDBUF", "1"),
        ("TCP_RCVBUF", "inf"),
        ("TCP_USER_TIMEOUT", "inf"),
        ("TCP_USER_TIMEOUT", "0"),
        ("TCP_KEEPIDLE", "inf"),
        ("TCP_KEEPINTVL", "1ms"),
        ("TCP_KEEPCNT", "100000"),
        ("TCP_MAX_HOT_LINKS", "0"),
        ("TCP_MAX_PENDING", "0"),
        ("TCP_NODELAY", "n"),
    ];
    for (key, value) in values {
        let (mut net, near, far) = Net::pair(&tcp().with(key, value));
        let notes =
            [8, 16_000, 16_000, 50_000, 8].map(|len| conformance::harness::Note::new(len, len));
        net.exchange(near, far, &notes);
    }
}
