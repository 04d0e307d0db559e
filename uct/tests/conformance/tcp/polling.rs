//! Gathering, hot and cold links, and peers that are slow but alive.

use std::time::Duration;

use rustix::process::Signal;
use uct::Sent;

use super::{impatient, tcp};
use conformance::harness::{Child, Net, Note, during, until};
use conformance::peers::{admit, join_parent};

/// Well past the time-out of `impatient`, and past its keep-alive probes.
const LONG_WAIT: Duration = Duration::from_secs(4);

#[test]
fn the_first_send_leaves_at_once_and_the_rest_with_the_next_progress() {
    let (mut net, near, far) = Net::pair(&tcp());
    net.progress();
    let notes = [1, 2, 3].map(|seed| Note::new(seed, 8));
    let outcomes = notes.each_ref().map(|note| net.offer(near, note));
    assert_eq!(outcomes, [Sent::Done, Sent::Queued, Sent::Queued]);
    during(Duration::from_millis(20), || {
        _ = net.nodes[far.node].progress()
    });
    assert_eq!(net.log(far).notes, notes[..1]);

    net.nodes[near.node].progress();
    assert_eq!(net.log(near).drained, 1);
    net.expect(far, &notes);
}

#[test]
fn a_link_is_read_directly_only_while_it_is_in_use() {
    let (mut net, near, far) = Net::pair(&tcp());
    // Tiny steps, so that many ticks pass even on a loaded machine.
    (0..20).for_each(|_| during(Duration::from_millis(1), || net.progress()));
    net.offer(near, &Note::new(1, 8));
    during(Duration::from_millis(20), || {
        _ = net.nodes[far.node].progress_iface()
    });
    assert_eq!(net.log(far).notes, [], "a quiet link was read");

    net.offer(far, &Note::new(2, 8));
    until(|| net.nodes[far.node].progress_iface() > 0);
    net.expect(far, &[Note::new(1, 8)]);
}

#[test]
fn long_payloads_skip_the_receive_buffer() {
    let (mut net, near, far) = Net::pair(&tcp());
    net.nodes[far.node].recorder.landing = vec![0; 16 << 20];
    net.exchange(near, far, &[Note::new(1, 16 << 20)]);
    assert!(net.nodes[far.node].recorder.landed > 15 << 20);
}

#[test]
fn one_progress_call_takes_a_run_of_long_payloads() {
    let (mut net, near, far) = Net::pair(&tcp());
    net.nodes[far.node].recorder.landing = vec![0; 16 << 20];
    // Grows the socket's buffers.
    net.exchange(near, far, &[Note::new(0, 16 << 20)]);
    let notes: Vec<_> = (1..=8).map(|seed| Note::new(seed, 128 << 10)).collect();
    // A call may find the socket empty by bad luck, but four reads never hold eight payloads.
    until(|| {
        notes.iter().for_each(|note| net.send(near, note));
        let before = net.nodes[far.node].recorder.landed;
        net.nodes[far.node].progress();
        let landed = net.nodes[far.node].recorder.landed - before;
        net.expect(far, &notes);
        landed > 6 * (128 << 10)
    });
}

#[test]
fn a_stopped_peer_with_a_full_window_is_not_dead() {
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(&impatient(), parent);
        net.closed(end);
        parent.send(&net.log(end).notes.len().to_ne_bytes());
    });
    let mut net = Net::of(&impatient(), 1);
    let end = admit(&mut net, &mut child);
    child.signal(Signal::STOP);
    let taken = net.fill(end, 10_000);
    during(LONG_WAIT, || net.progress());
    assert_eq!(net.log(end).closed, None);

    child.signal(Signal::CONT);
    net.send(end, &Note::new(0, 8));
    net.iface(end).close(end.link);
    drop(net);
    assert_eq!(child.channel.receive(), (taken.len() + 1).to_ne_bytes());
}

#[test]
fn either_end_may_be_late_for_the_handshake() {
    let mut net = Net::of(&impatient(), 3);
    let to_late_server = net.connect(0, &net.nodes[1].address());
    let from_late_client = net.connect(2, &net.nodes[0].address());
    during(LONG_WAIT, || _ = net.nodes[0].progress());
    assert_eq!(net.offer(to_late_server, &Note::new(1, 8)), Sent::Busy);

    for (near, server) in [(to_late_server, 1), (from_late_client, 0)] {
        let far = net.accept(server);
        net.exchange(near, far, &[Note::new(1, 8)]);
    }
}

#[test]
fn done_sends_wait_in_the_kernel_for_a_busy_receiver() {
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(&impatient(), parent);
        net.send(end, &Note::new(0, 0));
        parent.receive();
        let done = (0..).take_while(|&seed| {
            net.iface(end).push();
            net.offer(end, &Note::new(seed, 10_000)) == Sent::Done
        });
        parent.send(&done.count().to_ne_bytes());
        // The process ends with no clean-up.
        std::mem::forget(net);
    });
    let mut net = Net::of(&impatient(), 1);
    let end = admit(&mut net, &mut child);
    net.expect(end, &[Note::new(0, 0)]);
    child.channel.send(&[]);
    let done = usize::from_ne_bytes(child.channel.receive().try_into().unwrap());
    child.join();
    std::thread::sleep(LONG_WAIT);
    net.closed(end);
    let notes: Vec<Note> = (0..done).map(|seed| Note::new(seed, 10_000)).collect();
    net.expect(end, &notes);
}
