//! SIDR requests: the settings, and the addresses that listeners take.

use std::net::Ipv4Addr;
use std::time::Duration;

use ucs::Status;

use conformance::harness::{Net, Note, Subject, during};

fn subject() -> Subject {
    super::guest("cm")
}

fn converse(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let notes = [0, 1, 170, 3000].map(|len| Note::new(len, len));
    net.exchange(near, far, &notes);
    net.exchange(far, near, &notes);
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_progress_can_take_the_place_of_the_thread() {
    converse(&subject().with("CM_ASYNC_MODE", "poll"));
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_one_request_at_a_time_is_enough() {
    converse(&subject().with("CM_MAX_OP", "1"));
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_only_the_thread_answers_for_a_peer_that_computes() {
    for (mode, end) in [("thread", None), ("poll", Some(Status::PeerTimeout))] {
        let subject = subject().with("CM_ASYNC_MODE", mode);
        let (mut net, near, _) = Net::pair(&subject.with("CM_RETRY_COUNT", "15"));
        net.send(near, &Note::new(1, 8));
        during(Duration::from_secs(3), || _ = net.nodes[0].progress());
        while end.is_some() && net.log(near).closed.is_none() {
            net.nodes[0].sleep();
        }
        assert_eq!(net.log(near).closed, end, "{mode}");
    }
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_a_dead_process_is_unreachable() {
    super::checks::a_dead_process_is_unreachable(&subject());
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_a_listener_on_loopback_is_refused() {
    let mut net = Net::of(&subject(), 1);
    let refusal = (net.nodes[0].iface()).listen((Ipv4Addr::LOCALHOST, 0).into(), 1);
    assert_eq!(refusal.unwrap_err().status(), Status::InvalidAddress);
}
