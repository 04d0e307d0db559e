//! Sends that end only once they are received.

use std::time::Duration;

use ucp::{Request, Status};

use crate::harness::*;

on_every_route!(
    a_synchronous_send_waits_for_its_receive,
    a_window_of_synchronous_sends_ends_as_far_as_it_is_received,
    exactly_the_received_ones_end_in_any_order,
    one_may_end_early_among_others,
);
between_workers!(
    a_close_waits_for_them_and_a_flush_does_not,
    an_abort_ends_those_of_its_endpoint_alone,
);

fn a_synchronous_send_waits_for_its_receive(route: Route) {
    let pair = Pair::new(route);
    for len in [0, 8, 5000, 20_000, 1 << 20] {
        let send = pair.ab.send_sync(1, pattern(1, len)).start();
        pair.until(|| pair.b.probe(1).now().is_some());
        pair.settle();
        assert!(!send.is_done(), "{len} bytes");
        let got = pair.finish(pair.b.recv(1, vec![0; len]).start()).unwrap();
        // The receiver owes no further progress.
        assert_same(got.bytes(), &send.wait().unwrap().buffer);

        let receive = pair.b.recv(1, vec![0; len]).start();
        pair.finish(pair.ab.send_sync(1, pattern(2, len)).start())
            .unwrap();
        assert_same(pair.finish(receive).unwrap().bytes(), &pattern(2, len));
    }
}

fn a_window_of_synchronous_sends_ends_as_far_as_it_is_received(route: Route) {
    let pair = Pair::new(route);
    for (len, received) in [(8, 64), (40, 3), (100, 15), (8, 7), (500, 33), (1200, 50)] {
        let receive = |tag| pair.b.recv(tag, vec![0; len]).start();
        let mut receives = Vec::from_iter((0..received).map(receive));
        let send = |tag| pair.ab.send_sync(tag, pattern(tag, len)).start();
        let sends = Vec::from_iter((0..64).map(send));
        pair.until(|| sends[..received as usize].iter().all(|it| it.is_done()));
        pair.settle();
        assert!(!sends[received as usize..].iter().any(|it| it.is_done()));
        receives.extend((received..64).map(receive));
        for (send, receive) in sends.into_iter().zip(receives) {
            let got = pair.finish(receive).unwrap();
            assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
        }
    }
}

fn send_each(pair: &Pair, tags: std::ops::Range<u64>) -> Vec<Request<Vec<u8>>> {
    Vec::from_iter(tags.map(|tag| pair.ab.send_sync(tag, pattern(tag, 24)).start()))
}

fn receive(pair: &Pair, tag: u64) {
    let got = pair.finish(pair.b.recv(tag, vec![0; 24]).start());
    assert_same(got.unwrap().bytes(), &pattern(tag, 24));
}

/// With more of them than wait without a request, and new ones behind those that were passed over.
fn exactly_the_received_ones_end_in_any_order(route: Route) {
    let (pair, mut rng) = (Pair::new(route), fastrand::Rng::with_seed(5));
    pair.exchange(8);
    let (mut waiting, mut next) = (Vec::new(), 0);
    for count in [150, 3, 64, 65, 1, 20, 0] {
        waiting.extend((next..).zip(send_each(&pair, next..next + count)));
        next += count;
        let left = if count == 0 { 0 } else { rng.usize(..4) };
        while waiting.len() > left {
            let is_in_turn = rng.u8(..8) > 0;
            let (tag, send) = waiting.remove(if is_in_turn {
                0
            } else {
                rng.usize(..waiting.len())
            });
            receive(&pair, tag);
            pair.finish(send).unwrap();
            assert!(!waiting.iter().any(|(_, send)| send.is_done()));
        }
    }
}

fn one_may_end_early_among_others(route: Route) {
    let pair = Pair::new(route);
    pair.exchange(8);
    let mut sends = send_each(&pair, 0..3);
    pair.settle();
    let canceled = sends.remove(1);
    canceled.cancel();
    assert_eq!(status(pair.finish(canceled)), Err(Status::Canceled));
    sends.extend(send_each(&pair, 3..5));
    let late = pair
        .ab
        .send_sync(9, vec![9])
        .timeout(Duration::from_millis(20));
    assert_eq!(status(pair.finish(late.start())), Err(Status::TimedOut));
    sends.extend(send_each(&pair, 5..7));
    for (tag, send) in [0, 2, 3, 4, 5, 6].into_iter().zip(sends) {
        assert!(!send.is_done());
        receive(&pair, tag);
        pair.finish(send).unwrap();
    }
}

fn a_close_waits_for_them_and_a_flush_does_not(route: Route) {
    let pair = Pair::new(route);
    pair.exchange(8);
    let sends = send_each(&pair, 0..3);
    pair.finish(pair.ab.flush().start()).unwrap();
    let close = pair.ab.close().start();
    for (tag, send) in (0..).zip(sends) {
        pair.settle();
        assert!(!close.is_done() && !send.is_done());
        receive(&pair, tag);
        pair.finish(send).unwrap();
    }
    pair.finish(close).unwrap();
}

fn an_abort_ends_those_of_its_endpoint_alone(route: Route) {
    let pair = Pair::new(route);
    let other = pair.a.connect(&pair.b.address()).unwrap();
    let first = other.send_sync(7, pattern(7, 24)).start();
    receive(&pair, 7);
    pair.finish(first).unwrap();
    pair.exchange(8);
    let before = send_each(&pair, 0..2);
    let lost = other.send_sync(9, vec![9]).start();
    let after = send_each(&pair, 2..4);
    other.abort();
    assert_eq!(status(pair.finish(lost)), Err(Status::Canceled));
    for (tag, send) in (0..).zip(before.into_iter().chain(after)) {
        assert!(!send.is_done());
        receive(&pair, tag);
        pair.finish(send).unwrap();
    }
}
