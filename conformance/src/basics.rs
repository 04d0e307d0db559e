//! What holds for every transport.

use std::time::Duration;

use uct::{Attr, Caps, Scope, registry};

use crate::harness::{Net, Node, Subject, until};

/// The groups of checks that apply to an interface.
pub fn groups_for(attr: Attr) -> Vec<&'static str> {
    let has = |caps| attr.caps.contains(caps);
    let groups = [
        ("messages", has(Caps::MESSAGES)),
        ("peers", has(Caps::MESSAGES) && attr.scope > Scope::Worker),
        ("neighbours", attr.scope == Scope::Host),
        ("lending", has(Caps::LENDS)),
        ("boards", has(Caps::SHARED_MEMORY)),
        ("one_sided", has(Caps::ONE_SIDED)),
        ("registered", has(Caps::REGISTERED)),
        ("atomics", has(Caps::ATOMICS)),
        ("listeners", has(Caps::SOCKETS)),
    ];
    groups
        .into_iter()
        .filter_map(|(name, applies)| applies.then_some(name))
        .collect()
}

pub fn attributes_are_coherent(subject: &Subject) {
    let mut node = Node::new(subject);
    let (attr, address) = (node.attr(), node.address());
    assert_eq!(subject.groups, groups_for(attr), "the groups to name");
    assert!(address.len() <= 255);
    assert!(!node.domain.devices().is_empty());
    if attr.caps.contains(Caps::MESSAGES) {
        assert!(attr.max_whole >= Attr::MIN_WHOLE);
    }
    let component = registry::COMPONENTS
        .iter()
        .find(|it| it.name == subject.name);
    assert_eq!(
        component.unwrap().sockets,
        attr.caps.contains(Caps::SOCKETS)
    );

    // A transport may leave the worker's own process to another.
    for cost in node.iface().reach(&address).into_iter().chain([attr.cost]) {
        assert!(cost.overhead >= 0.0 && cost.latency >= 0.0, "{cost:?}");
        assert!(
            cost.bandwidth > 0.0 && cost.bandwidth.is_finite(),
            "{cost:?}"
        );
    }
}

pub fn malformed_addresses_are_refused(subject: &Subject) {
    let mut net = Net::of(subject, 1);
    let address = net.nodes[0].address();
    for malformed in [&address[..address.len() / 4], &[0xff; 300]] {
        assert!(net.nodes[0].iface().reach(malformed).is_err());
        assert!(net.try_connect(0, malformed).is_err());
    }
    // A shorter or altered address may still be a valid one, but must never cause a panic.
    for at in 0..address.len() {
        let mut altered = address.clone();
        altered[at] ^= 0xff;
        let _ = net.nodes[0].iface().reach(&altered);
        let _ = net.nodes[0].iface().reach(&address[..at]);
    }
}

pub fn an_idle_worker_finds_nothing_and_may_sleep(subject: &Subject) {
    let mut node = Node::new(subject);
    assert_eq!((0..1000).map(|_| node.progress()).sum::<usize>(), 0);
    until(|| node.worker.arm(None));
    assert!(!node.wakes_within(Duration::from_millis(20)));
    node.worker.waker().wake();
    assert!(node.wakes_within(Duration::ZERO));
}
