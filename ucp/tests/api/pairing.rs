//! The two ends of a connection by worker address, opened and closed in awkward orders.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucp::{Status, Worker};

use crate::harness::*;

between_workers!(
    both_ends_may_speak_first,
    ends_that_spoke_at_once_keep_their_order,
    a_peer_that_has_closed_can_be_connected_back,
    an_end_that_never_spoke_still_reports_its_close,
    stream_bytes_for_a_closed_end_are_dropped,
    a_claimed_and_dropped_synchronous_message_completes,
    a_clone_of_a_closed_endpoint_is_closed,
);

/// Endpoints each way that have sent nothing.
fn silent(route: Route) -> Pair {
    let (a, b): (Arc<Worker>, Arc<Worker>) = (route.worker().into(), route.worker().into());
    let (ab, ba) = (a.connect(&b.address()), b.connect(&a.address()));
    Pair {
        ab: ab.unwrap(),
        ba: ba.unwrap(),
        b,
        a,
    }
}

fn both_ends_may_speak_first(route: Route) {
    for _ in 0..8 {
        let pair = silent(route);
        let sends = [
            pair.ab.stream_send("ab").start(),
            pair.ba.stream_send("ba").start(),
        ];
        for (end, text) in [(&pair.ba, b"ab"), (&pair.ab, b"ba")] {
            let got = pair.finish(end.stream_recv_exact(vec![0; 2]).start());
            assert_eq!(got.unwrap().bytes(), text);
        }
        sends
            .into_iter()
            .for_each(|send| assert_eq!(status(pair.finish(send)), Ok(())));
        pair.settle();
        pair.exchange(100_000);
    }
}

/// A backlog stays on one link while later messages take the other.
fn ends_that_spoke_at_once_keep_their_order(route: Route) {
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..scaled(32) {
        let pair = silent(route);
        let sides = [(&pair.a, &pair.ab), (&pair.b, &pair.ba)];
        let mut lens = [Vec::new(), Vec::new()];
        let mut sends = Vec::new();
        for turn in 0..24 {
            let side = if turn < 2 { turn } else { rng.usize(..2) };
            let (worker, endpoint) = sides[side];
            for _ in 0..rng.usize(1..150) {
                let len = if rng.u8(..100) == 0 { 300_000 } else { 8 };
                let seed = lens[side].len() as u64;
                sends.push(endpoint.send(1, pattern(seed, len)).start());
                lens[side].push(len);
            }
            if turn >= 2 {
                // Long enough for the next progress to notice a new link.
                std::thread::sleep(Duration::from_micros(200));
                worker.progress();
            }
        }
        for (lens, receiver) in lens.iter().zip([&pair.b, &pair.a]) {
            for (seed, &len) in lens.iter().enumerate() {
                let got = pair.finish(receiver.recv(1, vec![0; len]).start());
                assert_same(got.unwrap().bytes(), &pattern(seed as u64, len));
            }
        }
        for send in sends {
            assert_eq!(status(pair.finish(send)), Ok(()));
        }
        pair.exchange(1 << 20);
    }
}

fn a_peer_that_has_closed_can_be_connected_back(route: Route) {
    let mut pairs = Vec::new();
    for round in 0..12 {
        let (a, b) = (route.worker(), route.worker());
        let both = || a.progress() + b.progress();
        let ab = a.connect(&b.address()).unwrap();
        let offer = (round % 2 == 0).then(|| ab.send_sync(2, "offer").start());
        ab.send(1, "first").start().detach();
        drop(ab);
        until(|| (both(), b.probe(1).now().is_some()).1);
        (0..round / 2).for_each(|_| _ = both());
        let ba = b.connect(&a.address()).unwrap();
        let (early, got) = (ba.send(3, "early").start(), a.recv(3, vec![0; 5]).start());
        let late_match = b.recv(2, vec![0; 5]).start();
        until(|| {
            (
                both(),
                got.is_done() && early.is_done() && offer.as_ref().is_none_or(|it| it.is_done()),
            )
                .1
        });
        assert_eq!(got.wait().unwrap().bytes(), b"early");
        drop(late_match);
        pairs.push((ba, b, a));
    }
    // Longer than a failing endpoint is given.
    let start = Instant::now();
    until(|| {
        pairs
            .iter()
            .for_each(|(_, b, a)| _ = a.progress() + b.progress());
        start.elapsed() > Duration::from_millis(900)
    });
    for (ba, b, a) in &pairs {
        let (send, got) = (ba.send(4, "late").start(), a.recv(4, vec![0; 4]).start());
        until(|| (a.progress() + b.progress(), send.is_done()).1);
        send.wait().unwrap();
        assert_eq!(got.wait().unwrap().bytes(), b"late");
    }
}

fn an_end_that_never_spoke_still_reports_its_close(route: Route) {
    let pair = silent(route);
    let read = pair.ba.stream_recv(vec![0; 1]).start();
    pair.finish(pair.ab.close().start()).unwrap();
    assert_eq!(status(pair.finish(read)), Err(Status::ConnectionReset));
}

fn stream_bytes_for_a_closed_end_are_dropped(route: Route) {
    let pair = Pair::with(route, &[("MAX_UNEXPECTED", "256k")]);
    pair.finish(pair.ab.close().start()).unwrap();
    for _ in 0..32 {
        pair.finish(pair.ba.stream_send(vec![1; 1 << 20]).start())
            .unwrap();
    }
    assert_eq!(status(pair.finish(pair.ba.close().start())), Ok(()));
    // Or dropping `b` would wait for `a` to read.
    pair.settle();
}

fn a_claimed_and_dropped_synchronous_message_completes(route: Route) {
    let pair = Pair::with(route, &[("RNDV_THRESH", "inf")]);
    let send = pair.ab.send_sync(1, vec![1; 32 << 20]).start();
    until(|| (pair.progress(), pair.b.claim(1).now().is_some()).1);
    assert_eq!(status(pair.finish(send)), Ok(()));
    pair.exchange(10);
}

fn a_clone_of_a_closed_endpoint_is_closed(route: Route) {
    let pair = Pair::new(route);
    pair.finish(pair.ab.close().start()).unwrap();
    let clone = pair.ab.clone();
    assert_eq!(status(clone.send(1, "x").blocking()), Err(Status::Closed));
}
