//! Messages to and from another process.

use rustix::process::Signal;
use ucs::Status;
use uct::Sent;

use crate::harness::{Channel, Child, End, Net, Note, Subject, until};

/// The child's end of a link to the parent.
pub fn join_parent(subject: &Subject, parent: &mut Channel) -> (Net, End) {
    let mut net = Net::of(&subject.far(), 1);
    let end = net.connect(0, &parent.receive());
    (net, end)
}

/// The parent's end of that link, at the last of its workers.
pub fn admit(net: &mut Net, child: &mut Child) -> End {
    let last = net.nodes.len() - 1;
    child.channel.send(&net.nodes[last].address());
    net.accept(last)
}

pub fn a_killed_peer_is_reported_once(subject: &Subject) {
    let note = |seed: usize| Note::new(seed, seed.pow(3) % 100_000);
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(subject, parent);
        (0..100_000).for_each(|seed| net.send(end, &note(seed)));
    });
    let (mut net, near, far) = Net::pair(subject);
    child.channel.send(&net.nodes[0].address());
    let end = net.accept(0);
    net.until(|net| net.log(end).notes.len() > subject.scaled(100));
    child.signal(Signal::KILL);
    while net.log(end).closed.is_none() {
        net.nodes[end.node].sleep();
    }
    assert_eq!(net.log(end).closed, Some(subject.death));

    let (last, whole) = net.log(end).notes.split_last().unwrap();
    assert!(
        whole
            .iter()
            .enumerate()
            .all(|(seed, found)| *found == note(seed))
    );
    assert!(note(whole.len()).bytes.starts_with(&last.bytes));
    assert!(net.iface(end).send_short(end.link, 0, 0, &[]).is_err());
    net.idle();
    net.exchange(near, far, &[note(1)]);
}

pub fn a_done_send_outlives_its_sender(subject: &Subject) {
    let note = Note::new(1, 1000);
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(subject, parent);
        let mut sent = Sent::Busy;
        net.until(|net| {
            sent = net.offer(end, &note);
            sent != Sent::Busy
        });
        net.until(|net| sent == Sent::Done || net.log(end).drained > 0);
        // The process ends with no clean-up.
        std::mem::forget(net);
    });
    let mut net = Net::of(subject, 1);
    let end = admit(&mut net, &mut child);
    assert_eq!(net.closed(end), Status::ConnectionReset);
    net.expect(end, &[note]);
    child.join();
}

pub fn a_dropped_worker_delivers_what_it_took(subject: &Subject) {
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(subject, parent);
        net.send(end, &Note::new(0, 0));
        parent.receive();
        let taken = net.fill(end, 3000).len();
        parent.send(&taken.to_ne_bytes());
    });
    let mut net = Net::of(subject, 1);
    let end = admit(&mut net, &mut child);
    net.expect(end, &[Note::new(0, 0)]);
    child.channel.send(&[]);
    let taken = usize::from_ne_bytes(child.channel.receive().try_into().unwrap());
    // The child never reads these.
    net.until(|net| {
        let _ = net.iface(end).send_short(end.link, 0, 0, &[]);
        net.log(end).closed.is_some()
    });
    net.expect(
        end,
        &(0..taken)
            .map(|seed| Note::new(seed, 3000))
            .collect::<Vec<_>>(),
    );
    child.join();
}

pub fn a_connection_wakes_an_armed_worker(subject: &Subject) {
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(subject, parent);
        send_asleep(&mut net, end, &Note::new(1, 8));
        while net.log(end).closed.is_none() {
            net.nodes[0].sleep();
        }
    });
    let mut net = Net::of(subject, 1);
    child.channel.send(&net.nodes[0].address());
    while !net.nodes[0]
        .recorder
        .logs
        .first()
        .is_some_and(|log| log.has(1))
    {
        net.nodes[0].sleep();
    }
    drop(net);
    child.join();
}

/// Sends a message, and sleeps whenever the link is busy.
fn send_asleep(net: &mut Net, end: End, note: &Note) {
    let mut rest = loop {
        let sent = net
            .iface(end)
            .send(end.link, note.id, note.word, &[], &note.bytes);
        match sent.unwrap() {
            (Sent::Busy, _) => net.nodes[end.node].sleep(),
            (_, taken) => break &note.bytes[taken..],
        }
    };
    while !rest.is_empty() {
        if net.offer_body(end, &mut rest) == Sent::Busy {
            net.nodes[end.node].sleep();
        }
    }
}

pub fn sleeping_peers_lose_no_wake_up(subject: &Subject) {
    let play = |net: &mut Net, end: End, serves: bool| {
        for turn in 0..subject.scaled(3000).max(100) {
            let len = if turn % 500 == 99 {
                subject.scaled(12 << 20)
            } else {
                turn % 90
            };
            let note = Note::new(turn, len);
            if (turn / 3 % 2 == 0) == serves {
                send_asleep(net, end, &note);
                continue;
            }
            // Spinning for a changing while moves the arming across the peer's send.
            (0..turn % 40).for_each(|_| _ = net.nodes[0].progress());
            while net
                .log(end)
                .notes
                .first()
                .is_none_or(|first| first.bytes.len() < len)
            {
                net.nodes[0].sleep();
            }
            assert_eq!(net.log(end).take_first(), note);
        }
    };
    let mut child = Child::spawn(|parent| {
        let (mut net, end) = join_parent(subject, parent);
        play(&mut net, end, true);
    });
    let mut net = Net::of(subject, 1);
    let end = admit(&mut net, &mut child);
    play(&mut net, end, false);
    until(|| net.nodes[0].progress() == 0 && net.log(end).closed.is_some());
    child.join();
}
