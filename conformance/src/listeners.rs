//! Links that are made by socket address.

use std::net::SocketAddr;

use rustix::net::{self, AddressFamily, SocketType};
use ucs::{Status, slab::Key};

use crate::harness::{End, Net, Note, Subject};

const TOKEN: u64 = 77;

/// Three workers, the second of which listens and has a link from the first.
fn dialed(subject: &Subject) -> (Net, End, End, (Key, SocketAddr)) {
    let mut net = Net::of(subject, 3);
    let listener = net.nodes[1]
        .iface()
        .listen((subject.hosts[1], 0).into(), TOKEN)
        .unwrap();
    let near = net.dial(0, listener.1);
    net.until(|net| !net.nodes[1].recorder.accepted.is_empty());
    assert_eq!(net.nodes[1].recorder.accepted[0].listener, Some(TOKEN));
    let far = net.accept(1);
    (net, near, far, listener)
}

pub fn a_dialed_link_carries_messages(subject: &Subject) {
    let (mut net, near, far, (_, address)) = dialed(subject);
    net.exchange(far, near, &[Note::new(1, 8)]);
    net.exchange(
        near,
        far,
        &[Note::new(2, 8), Note::new(3, subject.scaled(1 << 20))],
    );
    let (local, remote) = net.iface(near).socket_addresses(near.link).unwrap();
    assert_eq!(remote, address);
    assert_eq!(
        net.iface(far).socket_addresses(far.link),
        Some((remote, local))
    );

    let from = Some((subject.hosts[0], 0).into());
    let bound = net
        .open(0, |iface, token| iface.dial(address, from, token))
        .unwrap();
    let far = net.accept(1);
    net.exchange(bound, far, &[Note::new(4, 8)]);
}

pub fn links_outlive_their_listener(subject: &Subject) {
    let (mut net, near, far, (listener, address)) = dialed(subject);
    net.iface(far).unlisten(listener);
    net.exchange(near, far, &[Note::new(1, 8)]);
    let (_, again) = net.nodes[2].iface().listen(address, TOKEN).unwrap();
    assert_eq!(again, address);
}

pub fn a_refused_dial_is_unreachable(subject: &Subject) {
    // Holds a port that nobody listens on.
    let any = SocketAddr::new(subject.hosts[1], 0);
    let family = if any.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let holder = net::socket(family, SocketType::STREAM, None).unwrap();
    net::bind(&holder, &any).unwrap();

    let mut net = Net::of(subject, 1);
    let end = net.dial(0, net::getsockname(&holder).unwrap().try_into().unwrap());
    while net.log(end).closed.is_none() {
        net.nodes[0].sleep();
    }
    assert_eq!(net.closed(end), Status::Unreachable);
}

pub fn a_port_in_use_is_busy(subject: &Subject) {
    let (mut net, _, _, (_, address)) = dialed(subject);
    let error = net.nodes[2].iface().listen(address, TOKEN).unwrap_err();
    assert_eq!(error.status(), Status::Busy);
    assert!(error.to_string().contains(&address.to_string()), "{error}");
}

pub fn a_link_moves_between_workers(subject: &Subject) {
    let (mut net, near, far, _) = dialed(subject);
    net.exchange(near, far, &[Note::new(1, 8)]);
    let detached = net.iface(far).detach(far.link).unwrap();
    assert!(net.iface(far).detach(far.link).is_none());
    let early = Note::new(2, 8);
    net.send(near, &early);
    net.idle();

    let moved = net
        .open(2, |iface, token| iface.attach(detached, token))
        .unwrap();
    net.expect(moved, &[early]);
    net.exchange(moved, near, &[Note::new(3, subject.scaled(100_000))]);
    assert_eq!(net.log(far).notes, []);

    drop(net.iface(moved).detach(moved.link));
    assert_eq!(net.closed(near), Status::ConnectionReset);
    assert!(net.iface(far).attach(Box::new(()), 0).is_err());
}
