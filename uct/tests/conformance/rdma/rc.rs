//! Reliable connections: set-up, silence, limits and failed ports.

use std::process::Command;
use std::time::Duration;

use ucs::Status;
use uct::{Purpose, Sent};

use super::checks::{self, few_receive_buffers_serve_many_links, limit_locked_memory};
use conformance::harness::{Net, Node, Note, Subject, during, in_own_process, until};
use conformance::registered::{Rig, host};

on_both!("rc_verbs": a_link_connects_while_the_peer_computes a_silent_peer_is_not_given_up
    a_dropped_worker_is_unreachable a_dead_process_is_unreachable links_come_and_go
    few_receive_buffers_serve_many_links);

fn a_link_connects_while_the_peer_computes(subject: &Subject) {
    let mut net = Net::of(subject, 2);
    let (near, note) = (net.connect(0, &net.nodes[1].address()), Note::new(1, 8));
    while net.offer(near, &note) == Sent::Busy {
        net.nodes[0].sleep();
    }
    let far = net.accept(1);
    net.expect(far, &[note]);
}

fn a_silent_peer_is_not_given_up(subject: &Subject) {
    let (mut net, near, far) = Net::pair(&subject.clone().with("RC_KEEPALIVE_INTERVAL", "5ms"));
    let taken = net.fill(near, 100);
    during(Duration::from_secs(1), || _ = net.nodes[0].progress());
    net.expect(far, &taken);
    net.exchange(near, far, &[Note::new(1, 8)]);
}

fn a_dropped_worker_is_unreachable(subject: &Subject) {
    checks::a_dropped_worker_is_unreachable(&subject.clone().with("RC_CONNECT_TIMEOUT", "inf"));
}

fn a_dead_process_is_unreachable(subject: &Subject) {
    checks::a_dead_process_is_unreachable(&subject.clone().with("RC_CONNECT_TIMEOUT", "200ms"));
}

/// Ended links must give back their share of the queues, which are as short as they can be here.
fn links_come_and_go(subject: &Subject) {
    let mut net = Net::of(&subject.clone().with("RC_RX_QUEUE_LEN", "32"), 2);
    for turn in 0..60 {
        let (near, far) = net.link();
        let note = Note::new(turn, 9000);
        net.send(near, &note);
        net.iface(near).close(near.link);
        if turn % 2 == 0 {
            net.iface(far).close(far.link);
        } else {
            assert_eq!(net.closed(far), Status::ConnectionReset);
            net.expect(far, &[note]);
        }
    }
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_too_little_locked_memory_is_explained() {
    in_own_process(&[], || {
        limit_locked_memory(64 << 10);
        let why = super::guest("rc_verbs").open().err().unwrap().to_string();
        for part in ["need 1057 KiB", "the limit is 64 KiB", "ulimit -l"] {
            assert!(why.contains(part), "{why}");
        }
    });
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_low_locked_memory_evicts_and_then_refuses() {
    in_own_process(&[], || {
        limit_locked_memory(4 << 20);
        let subject = super::guest("rc_verbs");
        let mut rig = Rig::new(&subject);
        // Together these are three times the limit.
        let mut offers: Vec<_> = (0..24).map(|seed| host(seed, 512 << 10)).collect();
        let local = host(99, 8);
        for offer in &mut offers {
            let key = offer.expose(&*rig.net.nodes[1].domain, Purpose::Offer);
            assert_eq!(rig.get(&local, offer.address(), &key), Ok(()));
            assert_eq!(local.contents(), offer.contents()[..8]);
            offer.registration = None;
        }
        let key = offers[0].expose(&*rig.net.nodes[1].domain, Purpose::Offer);
        let refused = rig.get(&host(0, 8 << 20), offers[0].address(), &key);
        assert_eq!(refused, Err(Status::NoMemory));
        rig.net
            .exchange(rig.near, rig.far, &[Note::new(1, 300_000)]);
    });
}

fn set_cable(state: &str) {
    let status = Command::new("ip")
        .args(["link", "set", "veth1", state])
        .status();
    assert!(status.unwrap().success());
}

#[test]
#[ignore = "needs the RDMA guest to itself"]
fn guest_alone_a_pulled_cable_fails_only_the_links_on_it() {
    let subject = super::guest("rc_verbs");
    let (mut net, near, far) = Net::pair(&subject);
    net.nodes.push(Node::new(&subject));
    let (spared, neighbour) = net.link();

    set_cable("down");
    let causes = [near, far].map(|end| net.closed(end));
    net.exchange(spared, neighbour, &[Note::new(1, 100_000)]);
    set_cable("up");
    // A device that finds its port down fails the pair at once.
    let expected = [Status::PeerTimeout, Status::ConnectionReset, Status::Io];
    assert!(causes.iter().all(|it| expected.contains(it)), "{causes:?}");

    until(|| subject.far().open().is_ok());
    net.nodes.pop();
    net.link();
}
