//! Hosts of our own making: network namespaces, joined by virtual Ethernet.

// Calls `unshare`.
#![allow(unsafe_code)]

use std::fs::File;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use ucs::Status;

use super::{impatient, tcp};
use conformance::harness::{End, Net, Node, Note, Subject, during, in_own_process, until};

const ISOLATED: &[&str] = &["unshare", "--map-root-user", "--net"];

struct Host(File);

impl Host {
    fn new() -> Self {
        // SAFETY: only a new descriptor table could harm other threads.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        let host = Self(File::open("/proc/thread-self/ns/net").unwrap());
        host.ip("link set lo up");
        host
    }

    fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    fn ip(&self, arguments: &str) -> String {
        self.enter();
        let output = Command::new("ip")
            .args(arguments.split(' '))
            .output()
            .unwrap();
        assert!(output.status.success(), "ip {arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Joins two hosts by a device of this name at each, with these addresses.
    fn wire(&self, other: &Self, device: &str, addresses: [&str; 2]) {
        let there = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_raw_fd());
        self.ip(&format!(
            "link add {device} type veth peer name {device} netns {there}"
        ));
        for (host, address) in [self, other].into_iter().zip(addresses) {
            let at_once = if address.contains(':') { " nodad" } else { "" };
            host.ip(&format!("address add {address} dev {device}{at_once}"));
            host.ip(&format!("link set {device} up"));
        }
        for host in [self, other] {
            until(|| host.ip(&format!("link show {device}")).contains("state UP"));
        }
    }

    fn node(&self, subject: Subject) -> Node {
        self.enter();
        Node::new(&subject.with("NET_DEVICES", "all"))
    }
}

/// A working link from a worker on `a` to one on `b`. Sockets are made on `a` from then on.
fn link(a: &Host, b: &Host, subject: &Subject) -> (Net, End, End) {
    let mut nodes = vec![b.node(subject.clone()), a.node(subject.clone())];
    nodes.reverse();
    let mut net = Net { nodes };
    let (near, far) = net.link();
    (net, near, far)
}

fn peer_ip(net: &mut Net, end: End) -> String {
    let (_, remote) = net.iface(end).socket_addresses(end.link).unwrap();
    remote.ip().to_string()
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn hosts_talk_over_either_family_and_never_over_loopback() {
    in_own_process(ISOLATED, || {
        for addresses in [["10.1.0.1/24", "10.1.0.2/24"], ["fd01::1/64", "fd01::2/64"]] {
            let (a, b) = (Host::new(), Host::new());
            let (mut unwired, peer) = (a.node(tcp()), b.node(tcp()));
            let error = unwired.iface().reach(&peer.address()).unwrap_err();
            assert_eq!(error.status(), Status::Unreachable);

            a.wire(&b, "wire", addresses);
            let (mut net, near, far) = link(&a, &b, &tcp());
            assert!(addresses[1].starts_with(&peer_ip(&mut net, near)));
            net.exchange(near, far, &[Note::new(1, 8), Note::new(2, 5 << 20)]);

            let (mut net, near, _) = link(&a, &a, &tcp());
            assert_eq!(peer_ip(&mut net, near), "127.0.0.1");
        }
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn dead_and_duplicate_addresses_are_passed_over() {
    in_own_process(ISOLATED, || {
        let [a, b, impostor, elsewhere] = [(); 4].map(|()| Host::new());
        // From `a`, the first address of `b` leads to another worker, and the second nowhere.
        a.wire(&impostor, "first", ["10.1.0.1/24", "10.1.0.2/24"]);
        b.wire(&elsewhere, "first", ["10.1.0.2/24", "10.1.0.3/24"]);
        a.wire(&b, "second", ["10.2.0.1/24", "10.2.0.2/24"]);
        a.ip("neighbour replace 10.2.0.2 lladdr 02:00:00:00:00:99 dev second");
        a.wire(&b, "third", ["10.3.0.1/24", "10.3.0.2/24"]);

        let subject = tcp()
            .with("TCP_PORT_RANGE", "7000")
            .with("TCP_USER_TIMEOUT", "inf");
        let mut nodes = [&b, &impostor, &a].map(|host| host.node(subject.clone()));
        nodes.reverse();
        let mut net = Net {
            nodes: nodes.into(),
        };
        let (near, _) = net.link();
        assert_eq!(peer_ip(&mut net, near), "10.3.0.2");
        assert!(net.nodes[1].recorder.accepted.is_empty());
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_silent_host_times_out_whatever_the_link_was_doing() {
    in_own_process(ISOLATED, || {
        let (a, b) = (Host::new(), Host::new());
        a.wire(&b, "wire", ["10.1.0.1/24", "10.1.0.2/24"]);
        let (mut net, idle, _) = link(&a, &b, &impatient());
        let [(sending, _), (full, _)] = [net.link(), net.link()];
        // Greeted by the peer, which has yet to get the secret.
        net.nodes.insert(1, a.node(impatient()));
        let greeted = net.connect(1, &net.nodes[2].address());
        during(Duration::from_millis(50), || _ = net.nodes[2].progress());
        net.fill(full, 10_000);
        b.ip("address flush dev wire");

        a.enter();
        net.offer(sending, &Note::new(1, 8));
        let connecting = net.connect(0, &net.nodes[2].address());
        for end in [idle, sending, full, connecting, greeted] {
            while net.log(end).closed.is_none() {
                net.nodes[end.node].sleep();
            }
            assert_eq!(net.closed(end), Status::PeerTimeout, "{end:?}");
        }
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_restarted_worker_refuses_its_old_address() {
    in_own_process(ISOLATED, || {
        let host = Host::new();
        let fixed_port = tcp().with("TCP_PORT_RANGE", "7000-7001");
        let (mut net, near, _) = link(&host, &host, &fixed_port);
        let old = net.nodes.pop().unwrap().address();
        net.closed(near);
        let to_nobody = net.connect(0, &old);
        assert_eq!(net.closed(to_nobody), Status::Unreachable);

        net.nodes.push(host.node(fixed_port));
        let to_successor = net.connect(0, &old);
        assert_eq!(net.closed(to_successor), Status::Unreachable);
        net.link();
    });
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_worker_listens_only_on_the_chosen_devices() {
    in_own_process(ISOLATED, || {
        let (a, b) = (Host::new(), Host::new());
        for index in 0..14 {
            let addresses = [1, 2].map(|host| format!("fd00:{index}::{host}/64"));
            a.wire(&b, &format!("net{index}"), [&addresses[0], &addresses[1]]);
        }
        a.enter();
        let subject = tcp()
            .with("NET_DEVICES", "net[1-2]")
            .with("TCP_PORT_RANGE", "7000");
        let node = Node::new(&subject);
        assert_eq!(node.domain.devices(), ["net1", "net2"]);
        let listens = |ip: &str| TcpStream::connect((ip, 7000)).is_ok();
        assert_eq!(
            ["::1", "fd00:1::1", "fd00:2::1", "fd00:3::1"].map(listens),
            [false, true, true, false]
        );

        // More devices than an address has room for.
        let (net, ..) = link(&a, &b, &tcp());
        assert!(net.nodes[1].address().len() <= 255);
    });
}
