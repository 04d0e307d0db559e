//! Back-pressure, queued sends and pauses.

use ucs::Status;
use uct::{Flow, IfaceId, Link, Message, Sent, Sink};

use crate::harness::{Net, Note, Subject, allocations, until};

pub fn a_full_link_is_busy_and_loses_nothing(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    for len in [200, net.nodes[0].attr().max_whole] {
        let taken = net.fill(near, len);
        assert!(!taken.is_empty());
        net.expect(far, &taken);
        net.exchange(near, far, &[Note::new(7, len)]);
    }
}

pub fn queued_sends_are_drained(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    for burst in [1, 2, 64, 3000] {
        net.idle();
        let before = net.log(near).drained;
        let notes: Vec<Note> = (0..burst).map(|seed| Note::new(seed, 40)).collect();
        let outcomes = notes.iter().map(|note| net.offer(near, note));
        let outcomes: Vec<Sent> = outcomes.take_while(|&sent| sent != Sent::Busy).collect();
        net.expect(far, &notes[..outcomes.len()]);
        if outcomes.contains(&Sent::Queued) {
            net.until(|net| net.log(near).drained > before);
        } else {
            assert_eq!(net.log(near).drained, before, "nothing was queued");
        }
    }
}

pub fn push_sends_without_progress(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let burst = [1, 2, 3].map(|seed| Note::new(seed, 8));
    for note in &burst {
        assert_ne!(net.offer(near, note), Sent::Busy);
    }
    net.iface(near).push();
    until(|| {
        net.nodes[far.node].progress();
        net.log(far).has(burst.len())
    });
    net.expect(far, &burst);
}

pub fn pausing_loses_nothing(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    net.nodes[far.node].recorder.flow = Flow::Pause;
    let len = |seed: usize| {
        if seed % 50 == 49 {
            subject.scaled(200_000)
        } else {
            seed
        }
    };
    let notes: Vec<Note> = (0..subject.scaled(500).max(100))
        .map(|seed| Note::new(seed, len(seed)))
        .collect();
    net.exchange(near, far, &notes);

    // What a pause left behind keeps the worker awake.
    let burst = &notes[..8];
    burst.iter().for_each(|note| net.send(near, note));
    while !net.log(far).has(burst.len()) {
        // Over a lossy link, what was only queued needs its sender.
        net.nodes[near.node].progress();
        net.nodes[far.node].sleep();
    }
    net.expect(far, burst);
}

/// Counts bytes, and allocates nothing itself.
struct Meter(usize);

impl Sink for Meter {
    fn accepted(&mut self, _: IfaceId, _: Link, _: Option<u64>) -> u64 {
        unreachable!("nobody connects")
    }

    fn message(&mut self, token: u64, message: Message<'_>) -> Flow {
        self.body(token, message.bytes)
    }

    fn body(&mut self, _: u64, bytes: &[u8]) -> Flow {
        self.0 += bytes.len();
        Flow::Continue
    }

    fn drained(&mut self, _: u64) {}

    fn completed(&mut self, _: u64, _: Result<(), Status>) {}

    fn closed(&mut self, _: u64, cause: Status) {
        panic!("the link ended: {cause}")
    }
}

pub fn steady_state_allocates_nothing(subject: &Subject) {
    let (mut net, near, _) = Net::pair(subject);
    let payload = vec![1; subject.scaled(300_000).max(10_000)];
    let mut meter = Meter(0);
    let mut round = || {
        let mut offered = meter.0;
        let mut poll = |net: &mut Net| {
            net.nodes
                .iter_mut()
                .for_each(|node| _ = node.worker.progress(&mut meter));
            meter.0
        };
        for len in [8, 8, 8, 8000, 8000, 8000, payload.len(), 8] {
            let mut rest = None;
            while rest.is_none_or(|rest: &[u8]| !rest.is_empty()) {
                let (sent, taken) = match rest {
                    None => net.iface(near).send(near.link, 0, 0, &[], &payload[..len]),
                    Some(rest) => net.iface(near).send_body(near.link, rest),
                }
                .unwrap();
                match sent {
                    Sent::Busy => _ = poll(&mut net),
                    _ => rest = Some(&rest.unwrap_or(&payload[..len])[taken..]),
                }
            }
            offered += len;
        }
        until(|| poll(&mut net) == offered);
    };
    // Queues grow at moments that depend on timing, but must stop.
    let is_steady = (0..6).any(|_| {
        let before = allocations::count();
        (0..subject.scaled(100)).for_each(|_| round());
        allocations::count() == before
    });
    assert!(is_steady, "it keeps allocating");
}
