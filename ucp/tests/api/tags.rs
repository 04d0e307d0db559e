//! Tagged messages.

use ucp::{Endpoint, Match, Status};

use crate::harness::*;

on_every_route!(
    every_size_arrives_expected_and_unexpected,
    every_scheme_and_threshold_delivers,
    offers_of_any_two_lengths_may_cross,
    a_long_message_is_truncated_and_consumed,
    a_probe_leaves_a_message_and_a_claim_takes_it,
    a_dropped_claim_frees_the_sender,
    messages_keep_their_order_across_protocols,
    borrowed_buffers_ping_pong_between_threads,
    both_sides_send_large_messages_at_once,
);
once!(
    a_message_beyond_4_gib_arrives,
    a_reply_is_offered_from_a_smaller_size
);

fn every_size_arrives_expected_and_unexpected(route: Route) {
    let pair = Pair::new(route);
    for len in sizes() {
        let expected = pair.b.recv(1, vec![0; len + 3]).start();
        let first = pair.ab.send(2, pattern(2, len)).start();
        let second = pair.ab.send(1, pattern(1, len)).start();
        let expected = pair.finish(expected).unwrap();
        let unexpected = pair.finish(pair.b.recv(2, vec![0; len]).start()).unwrap();
        assert_eq!((expected.tag, unexpected.tag), (1, 2));
        assert_eq!(expected.buffer[len..], [0; 3]);
        assert_same(expected.bytes(), &pair.finish(second).unwrap().buffer);
        assert_same(unexpected.bytes(), &pair.finish(first).unwrap().buffer);
    }
}

fn every_scheme_and_threshold_delivers(route: Route) {
    let schemes = ["get_zcopy", "put_zcopy", "am"].map(|scheme| (scheme, "0"));
    for (scheme, threshold) in schemes.into_iter().chain([("auto", "inf")]) {
        let pair = Pair::with(
            route,
            &[("RNDV_SCHEME", scheme), ("RNDV_THRESH", threshold)],
        );
        sizes().step_by(2).for_each(|len| pair.exchange(len));
    }
}

fn offers_of_any_two_lengths_may_cross(route: Route) {
    let pair = Pair::with(route, &[("RNDV_SCHEME", "put_zcopy"), ("RNDV_THRESH", "0")]);
    for [there, back] in [[20_000; 2], [9000, 70_001], [2_200_000, 1_500_000], [5, 3]] {
        let at_b = pair.b.recv(1, vec![0; there]).start();
        let at_a = pair.a.recv(2, vec![0; back]).start();
        let from_a = pair.ab.send(1, pattern(1, there)).start();
        let from_b = pair.ba.send(2, pattern(2, back)).start();
        for (receive, send) in [(at_b, from_a), (at_a, from_b)] {
            let got = pair.finish(receive).unwrap();
            assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
        }
    }
}

fn a_reply_is_offered_from_a_smaller_size() {
    let xeon = [
        ("SHM_BW", "5GB/s"),
        ("CMA_BW", "4.3GB/s"),
        ("CMA_OVERHEAD", "1.2us"),
    ];
    let pair = Pair::with(Route::Cma, &xeon);
    pair.exchange(8);
    let send = |from: &Endpoint, tag| from.send(tag, pattern(tag, 16 << 10)).start();
    // An eager send ends without its receive.
    pair.finish(send(&pair.ab, 0)).unwrap();
    pair.settle();
    let [reply, next] = [1, 2].map(|tag| send(&pair.ba, tag));
    pair.finish(next).unwrap();
    pair.settle();
    assert!(!reply.is_done());
    let got = pair.finish(pair.a.recv(1, vec![0; 16 << 10]).start());
    assert_same(got.unwrap().bytes(), &pair.finish(reply).unwrap().buffer);
}

fn a_long_message_is_truncated_and_consumed(route: Route) {
    let pair = Pair::new(route);
    for (round, len) in sizes().filter(|&len| len > 0).enumerate() {
        let room = [0, len / 2, len - 1][round % 3];
        let send = pair.ab.send(5, pattern(5, len)).start();
        if round % 2 == 0 {
            pair.until(|| pair.b.probe(5).now().is_some());
        }
        let buffer = Unaligned::buffer(&vec![0; room], round % 64);
        let failed = pair
            .finish(pair.b.recv(Match::ANY, buffer).start())
            .unwrap_err();
        assert_eq!(
            (failed.status, failed.len, failed.tag),
            (Status::Truncated, len, 5)
        );
        assert_eq!(failed.buffer.owner().bytes().len(), room);
        pair.finish(send).unwrap();
        assert_eq!(pair.b.probe(Match::ANY).now(), None);
    }
    pair.exchange(100);
}

fn a_probe_leaves_a_message_and_a_claim_takes_it(route: Route) {
    let pair = Pair::new(route);
    for len in [0, 8, 10_000, 100_000, 3 << 20] {
        let send = pair.ab.send(0x1234, pattern(1, len)).start();
        let tags = Match::masked(0x12ff, 0xff00);
        pair.until(|| pair.b.probe(tags).now().is_some());
        assert_eq!(pair.b.probe(0x12ff).now(), None);
        let envelope = pair.b.probe(tags).now().unwrap();
        assert_eq!((envelope.tag, envelope.len), (0x1234, len));

        let claimed = pair.b.claim(tags).now().unwrap();
        assert_eq!(claimed.envelope(), envelope);
        let rival = pair.b.recv(Match::ANY, vec![0; len]).start();
        let got = pair.finish(claimed.recv(vec![0; len]).start()).unwrap();
        assert_eq!(got.tag, 0x1234);
        assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
        assert!(!rival.is_done());
    }
}

fn a_dropped_claim_frees_the_sender(route: Route) {
    let pair = Pair::new(route);
    for len in [8, 20_000, 3 << 20] {
        let send = pair.ab.send_sync(1, pattern(1, len)).start();
        pair.until(|| pair.b.claim(1).now().is_some());
        pair.finish(send).unwrap();
        pair.exchange(len);
    }
}

fn messages_keep_their_order_across_protocols(route: Route) {
    let pair = Pair::new(route);
    let mut rng = fastrand::Rng::with_seed(1);
    let lens: Vec<_> = (0..300).map(|_| random_size(&mut rng, 19)).collect();
    let send = |(tag, &len)| pair.ab.send(tag, pattern(tag, len)).start();
    let sends: Vec<_> = (0..).zip(&lens).map(send).collect();
    for (tag, send) in (0..).zip(sends) {
        let got = pair
            .finish(pair.b.recv(Match::ANY, vec![0; 1 << 19]).start())
            .unwrap();
        assert_eq!(got.tag, tag);
        assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
    }
}

fn borrowed_buffers_ping_pong_between_threads(route: Route) {
    let pair = Pair::multi(route, &[]);
    let ping = || {
        for len in sizes() {
            let (sent, mut back) = (pattern(len as u64, len), vec![0; len]);
            pair.ab.send(1, &sent).blocking().unwrap();
            pair.a.recv(2, &mut back).blocking().unwrap();
            assert_same(&back, &sent);
        }
    };
    pair.duet(ping, || {
        let mut buffer = vec![0; 4 << 20];
        for _ in sizes() {
            let len = pair.b.recv(1, &mut buffer).blocking().unwrap().len;
            pair.ba.send(2, &buffer[..len]).blocking().unwrap();
        }
    });
}

fn both_sides_send_large_messages_at_once(route: Route) {
    const LEN: usize = 3 << 20;
    let pair = Pair::multi(route, &[]);
    let side = |worker: &ucp::Worker<_>, endpoint: &ucp::Endpoint<_>, own, other| {
        let sends = [0; 8].map(|_| endpoint.send(own, pattern(own, LEN)).start());
        for receive in [0; 8].map(|_| worker.recv(other, vec![0; LEN]).start()) {
            assert_same(receive.wait().unwrap().bytes(), &pattern(other, LEN));
        }
        sends
            .into_iter()
            .for_each(|send| drop(send.wait().unwrap()));
    };
    pair.duet(
        || side(&pair.a, &pair.ab, 1, 2),
        || side(&pair.b, &pair.ba, 2, 1),
    );
}

fn a_message_beyond_4_gib_arrives() {
    const LEN: usize = (4 << 30) + 12_345;
    // Pages of the source that stay zero cost no memory.
    let marks = || (0..LEN - 8).step_by(5_000_011).chain([LEN - 8]);
    let (mut source, mut target) = (vec![0; LEN], vec![0; LEN]);
    for (round, route) in Route::ALL.into_iter().enumerate() {
        for at in marks() {
            source[at..at + 8].copy_from_slice(&(at + round + 1).to_le_bytes());
        }
        let pair = Pair::new(route);
        let send = pair.ab.send(1, source).start();
        let got = pair.finish(pair.b.recv(1, target).start()).unwrap();
        source = pair.finish(send).unwrap().buffer;
        assert_same(got.bytes(), &source);
        target = got.buffer;
    }
}
