//! Order and content.

use uct::Sent;

use crate::harness::{Net, Note, Subject};

/// More than a link holds at once.
fn long(subject: &Subject) -> usize {
    subject.scaled(24 << 20) + 5
}

pub fn short_messages_arrive_in_order(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let notes: Vec<Note> = (0..subject.scaled(20_000))
        .map(|seed| Note::new(seed, seed % 131))
        .collect();
    for note in &notes {
        net.until(|net| net.offer(near, note) != Sent::Busy);
    }
    net.expect(far, &notes);
}

pub fn turns_of_any_length_keep_their_order(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let mut seed = 0;
    for turn in 0..subject.scaled(600).max(128) {
        let (from, to) = if turn % 2 == 0 {
            (near, far)
        } else {
            (far, near)
        };
        // Every mix of one to four messages, in and out of a cache line.
        let notes: Vec<Note> = (0..=turn / 2 % 4)
            .map(|place| {
                seed += 1;
                let long = (turn / 8) >> place & 1 == 1;
                Note::new(seed, if long { 49 + seed * 7 % 600 } else { seed % 49 })
            })
            .collect();
        net.exchange(from, to, &notes);
    }
}

pub fn every_size_arrives_intact(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let max_whole = net.nodes[0].attr().max_whole;
    let edges = (8..=21 - subject.slowness.ilog2())
        .map(|bits| 1 << bits)
        .chain([max_whole]);
    let sizes = (0..200).step_by(subject.slowness.isqrt());
    let sizes = sizes.chain(edges.flat_map(|edge| [edge - 17, edge - 1, edge, edge + 1]));
    for (seed, len) in sizes.enumerate() {
        for header in [0, 1, 40, max_whole] {
            let (note, header) = (Note::new(seed, len), header.min(len));
            let rest = net.begin(near, &note, header);
            assert!(len > max_whole || rest.is_empty(), "{len} bytes were cut");
            net.finish(near, rest);
            net.until(|net| net.log(far).has(1));
            let least = if len > max_whole { header } else { len };
            assert!(net.log(far).first_parts[0] >= least, "{header} of {len}");
            net.expect(far, &[note]);
        }
    }
}

pub fn uncut_messages_arrive_whole(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let max_whole = net.nodes[0].attr().max_whole;
    for seed in 0..subject.scaled(200).max(20) {
        let note = Note::new(seed, max_whole + 1 + seed * 991 % max_whole);
        let (header, payload) = note.bytes.split_at(seed);
        let parts = [header, payload];
        let is_uncut = (net.iface(near)).send_uncut(near.link, note.id, note.word, parts);
        if !is_uncut {
            net.send(near, &note);
        }
        net.until(|net| net.log(far).has(1));
        assert!(!is_uncut || net.log(far).first_parts[0] == note.bytes.len());
        net.expect(far, &[note]);
    }
}

pub fn long_payloads_land_in_place(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let sizes = [70_001, 8, 1 << 20, 20_000, 30_000, 0, 3_000_001, 1];
    let notes: Vec<Note> = sizes
        .into_iter()
        .map(|len: usize| Note::new(len, subject.scaled(len)))
        .collect();
    for landing in [1021, 65_536, 4 << 20] {
        net.nodes[far.node].recorder.landing = vec![0; landing];
        net.exchange(near, far, &notes);
    }
}

pub fn whole_messages_pass_a_cut_one(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    net.nodes[far.node].recorder.landing = vec![0; 100_000];
    let long = Note::new(0, long(subject));
    let mut notes = vec![long.clone()];
    let mut rest = net.begin(near, &long, 16);
    net.until(|net| {
        let short = Note::new(notes.len(), 24);
        if net.offer(near, &short) != Sent::Busy {
            notes.push(short);
        }
        // Slices of changing length, as a sender with a list of buffers offers them.
        let len = rest.len().min(50_000 + rest.len() % 700_001);
        let mut slice = &rest[..len];
        net.offer_body(near, &mut slice);
        rest = &rest[len - slice.len()..];
        rest.is_empty()
    });
    assert!(notes.len() > 1, "no message got past the long one");
    net.expect(far, &notes);
}

pub fn a_cut_message_can_be_settled(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let (long, next) = (Note::new(1, long(subject)), Note::new(2, 8));
    // The sender's buffer is gone once it has settled.
    let sent = {
        let lent = long.clone();
        let mut rest = net.begin(near, &lent, 16);
        for _ in 0..12 {
            if !rest.is_empty() {
                net.offer_body(near, &mut rest);
            }
            net.nodes[near.node].progress();
        }
        let settled = net.iface(near).settle(near.link, rest);
        assert!(settled <= rest.len());
        long.bytes.len() - rest.len() + settled
    };
    net.send(near, &next);
    net.until(|net| net.log(far).notes.len() == 2);
    let notes = &net.log(far).notes;
    assert_eq!(notes[0].bytes.len(), sent);
    assert!(notes[0].bytes == long.bytes[..sent]);
    assert_eq!(notes[1], next);
    net.log(far).forget();
    net.exchange(near, far, &[Note::new(3, subject.scaled(300_000))]);
}

pub fn both_ends_send_at_once(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let [out, back] = [1, 2].map(|seed| Note::new(seed, long(subject)));
    let mut rests = [
        (near, net.begin(near, &out, 8)),
        (far, net.begin(far, &back, 8)),
    ];
    net.until(|net| {
        for (end, rest) in rests.iter_mut().filter(|(_, rest)| !rest.is_empty()) {
            net.offer_body(*end, rest);
        }
        rests.iter().all(|(_, rest)| rest.is_empty())
    });
    net.expect(far, &[out]);
    net.expect(near, &[back]);
}

pub fn links_keep_their_own_order(subject: &Subject) {
    let (mut net, ..) = Net::pair(subject);
    let links: Vec<_> = (0..20).map(|_| net.link()).collect();
    let note =
        |link: usize, turn: usize| Note::new(link * 100 + turn, (link + turn).pow(5) % 40_000);
    let turns = subject.scaled(30);
    for turn in 0..turns {
        for (index, &(near, _)) in links.iter().enumerate() {
            net.send(near, &note(index, turn));
        }
    }
    for (index, &(_, far)) in links.iter().enumerate() {
        net.expect(
            far,
            &(0..turns).map(|turn| note(index, turn)).collect::<Vec<_>>(),
        );
    }
}

pub fn an_overlong_header_is_refused(subject: &Subject) {
    let (mut net, near, far) = Net::pair(subject);
    let header = vec![0; net.nodes[0].attr().max_whole + 1];
    assert!(net.iface(near).send(near.link, 0, 0, &header, &[]).is_err());
    net.exchange(near, far, &[Note::new(1, 8)]);
}
