//! Datagrams: silence, loss and limits.

use std::time::Duration;

use rustix::process::Signal;
use ucs::Status;
use uct::Sent;

use super::checks::{
    self, a_dropped_worker_is_unreachable, few_receive_buffers_serve_many_links,
    limit_locked_memory,
};
use conformance::harness::{Child, End, Net, Node, Note, Subject, during, in_own_process, until};
use conformance::peers::{admit, join_parent};

on_both!("ud_verbs": a_peer_that_computes_is_not_given_up a_dead_process_is_unreachable
    a_dropped_worker_is_unreachable few_receive_buffers_serve_many_links);

fn a_peer_that_computes_is_not_given_up(subject: &Subject) {
    let (mut net, near, far) = Net::pair(&subject.clone().with("UD_TIMEOUT", "2s"));
    let taken = net.fill(near, 100);
    during(Duration::from_secs(4), || _ = net.nodes[0].progress());
    net.expect(far, &taken);
    net.exchange(near, far, &[Note::new(1, 8)]);
}

fn a_dead_process_is_unreachable(subject: &Subject) {
    checks::a_dead_process_is_unreachable(&subject.clone().with("UD_TIMEOUT", "1s"));
}

#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn stand_in_a_fifth_of_the_datagrams_may_be_lost() {
    in_own_process(&[], || {
        mlx5_tests::lose(20);
        let (mut net, near, far) = Net::pair(&super::stand_in("ud_verbs"));
        let note = |seed: usize| Note::new(seed, seed.pow(3) % 30_000);
        let notes: Vec<_> = (0..300).map(note).collect();
        net.exchange(near, far, &notes);
        net.exchange(far, near, &notes);
    });
}

#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn stand_in_lost_datagrams_are_resent_while_their_sender_computes() {
    in_own_process(&[], || {
        let (mut net, near, far) = Net::pair(&super::stand_in("ud_verbs"));
        let notes: Vec<_> = (0..60).map(|seed| Note::new(seed, 100)).collect();
        let answer = Note::new(1, 20_000);
        mlx5_tests::lose(100);
        for note in &notes {
            assert_eq!(net.offer(near, note), Sent::Done);
        }
        std::thread::sleep(Duration::from_millis(20));
        mlx5_tests::lose(0);
        net.send(far, &answer);
        until(|| (net.nodes[1].progress(), net.log(far).has(notes.len())).1);
        assert_eq!(net.log(near).notes, [], "only progress delivers");
        net.expect(far, &notes);
        net.expect(near, &[answer]);
    });
}

#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn stand_in_late_completion_waits_for_the_peer() {
    let subject = super::stand_in("ud_verbs").with("UD_EARLY_COMPLETION", "n");
    let (mut net, near, _) = Net::pair(&subject);
    net.until(|net| net.log(near).drained > 0);
    let before = net.log(near).drained;
    assert_eq!(net.offer(near, &Note::new(1, 8)), Sent::Queued);
    during(Duration::from_millis(100), || _ = net.nodes[0].progress());
    assert_eq!(net.log(near).drained, before);
    net.until(|net| net.log(near).drained > before);
}

/// Stops a peer that has a message to acknowledge.
fn with_a_stopped_peer(subject: Subject, check: impl Fn(&mut Net, End, &mut Child)) {
    let subject = subject.with("UD_TIMEOUT", "2s");
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(&subject, parent);
        for seed in 0.. {
            net.expect(end, &[Note::new(seed, 8)]);
            net.send(end, &Note::new(seed, 9));
        }
    });
    let mut net = Net::of(&subject, 1);
    let end = admit(&mut net, &mut child);
    net.send(end, &Note::new(0, 8));
    net.expect(end, &[Note::new(0, 9)]);
    // The sentinels meet in the background.
    during(Duration::from_secs(2), || _ = net.nodes[0].progress());
    child.signal(Signal::STOP);
    net.send(end, &Note::new(1, 8));
    check(&mut net, end, &mut child);
    child.signal(Signal::KILL);
    assert_eq!(net.closed(end), Status::PeerTimeout);
}

// The stand-in's cards stop with their process.
#[test]
#[ignore = "needs the RDMA guest"]
fn guest_a_stopped_peer_is_not_given_up_until_it_is_killed() {
    with_a_stopped_peer(super::guest("ud_verbs"), |net, end, child| {
        during(Duration::from_secs(7), || _ = net.nodes[0].progress());
        assert_eq!(net.log(end).closed, None);
        child.signal(Signal::CONT);
        net.expect(end, &[Note::new(1, 9)]);
        child.signal(Signal::STOP);
    });
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_without_a_witness_a_stopped_peer_times_out() {
    let subject = super::guest("ud_verbs").with("UD_MAX_WITNESSES", "0");
    with_a_stopped_peer(subject, |net, end, _| _ = net.closed(end));
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_low_locked_memory_only_slows_it() {
    in_own_process(&[], || {
        limit_locked_memory(1 << 20);
        let (mut net, near, far) = Net::pair(&super::guest("ud_verbs"));
        net.exchange(near, far, &[Note::new(1, 300_000)]);
    });
}

#[test]
#[ignore = "needs the RDMA guest"]
fn guest_too_little_locked_memory_is_explained() {
    in_own_process(&[], || {
        limit_locked_memory(64 << 10);
        let why = Node::try_new(&super::guest("ud_verbs")).err().unwrap();
        assert_eq!(why.status(), Status::NoMemory);
        for part in ["KiB of locked memory", "the limit is 64 KiB", "ulimit -l"] {
            assert!(why.to_string().contains(part), "{why}");
        }
    });
}
