//! Byte streams.

use std::time::Duration;

use fastrand::Rng;
use ucp::Status;

use crate::harness::*;

on_every_route!(
    bytes_arrive_in_order_however_they_are_cut,
    only_an_exact_receive_waits_for_all,
    a_canceled_receive_loses_no_bytes,
);
between_workers!(
    a_server_finds_the_streams_with_data,
    bytes_outlast_the_close
);
once!(
    a_long_send_is_copied_straight_into_a_receive_that_waits,
    a_long_send_needs_no_receive_that_fits_it,
    canceled_offers_leave_no_hole,
    the_rest_of_a_canceled_send_is_not_offered,
    a_close_ends_a_receive_that_is_offered_bytes,
);

/// Offers stream sends from 64 KiB.
const OFFERING: Settings = &[("RNDV_THRESH", "32k")];
const LONG: usize = 300_000;

fn bytes_arrive_in_order_however_they_are_cut(route: Route) {
    for settings in [&[][..], &[("MAX_UNEXPECTED", "64k")]] {
        let pair = Pair::multi(route, settings);
        let whole = pattern(1, 12 << 20);
        let write = || {
            let (mut rng, mut rest) = (Rng::with_seed(1), &whole[..]);
            while !rest.is_empty() {
                let piece = rest.split_off(..random_size(&mut rng, 19).min(rest.len()));
                pair.ab.stream_send(piece.unwrap()).blocking().unwrap();
            }
        };
        pair.duet(write, || {
            let (mut rng, mut got, mut at) = (Rng::with_seed(2), vec![0; whole.len()], 0);
            while at < got.len() {
                let end = (at + 1 + random_size(&mut rng, 19)).min(got.len());
                if rng.bool() {
                    let done = pair.ba.stream_recv_exact(&mut got[at..end]).blocking();
                    assert_eq!(done.unwrap().len, end - at);
                    at = end;
                } else {
                    at += pair
                        .ba
                        .stream_recv(&mut got[at..end])
                        .blocking()
                        .unwrap()
                        .len;
                }
            }
            assert_same(&got, &whole);
        });
    }
}

fn only_an_exact_receive_waits_for_all(route: Route) {
    let pair = Pair::new(route);
    let write = |text: &'static str| pair.finish(pair.ab.stream_send(text).start()).unwrap();
    let any = pair.ba.stream_recv(vec![0; 100]).start();
    write("");
    write("one");
    assert_eq!(pair.finish(any).unwrap().bytes(), b"one");

    let exact = pair.ba.stream_recv_exact(vec![0; 6]).start();
    let behind = pair.ba.stream_recv_exact(vec![0; 2]).start();
    write("two");
    pair.settle();
    assert!(!exact.is_done());
    write("three");
    assert_eq!(pair.finish(exact).unwrap().bytes(), b"twothr");
    assert_eq!(pair.finish(behind).unwrap().bytes(), b"ee");
    assert_eq!(pair.ba.stream_recv_exact(()).blocking().unwrap().len, 0);
}

fn a_canceled_receive_loses_no_bytes(route: Route) {
    let pair = Pair::new(route);
    let whole = pattern(1, 4 << 20);
    for piece in whole.chunks(300_000) {
        pair.ab.stream_send(piece.to_vec()).start().detach();
    }
    let (mut rng, mut got) = (Rng::with_seed(1), Vec::new());
    until(|| {
        let receive = pair
            .ba
            .stream_recv_exact(vec![0; 1 + random_size(&mut rng, 20)])
            .start();
        (0..rng.u8(..3)).for_each(|_| _ = pair.progress());
        receive.cancel();
        match pair.finish(receive) {
            Ok(done) => got.extend_from_slice(done.bytes()),
            Err(failed) => {
                assert_eq!(failed.status, Status::Canceled);
                got.extend_from_slice(&failed.buffer[..failed.len]);
            }
        }
        got.len() >= whole.len()
    });
    assert_same(&got, &whole);
}

fn a_server_finds_the_streams_with_data(route: Route) {
    let (server, clients) = (route.worker(), [0; 3].map(|_| route.worker()));
    let endpoints = clients
        .each_ref()
        .map(|client| client.connect(&server.address()).unwrap());
    let _back = clients
        .each_ref()
        .map(|client| server.connect(&client.address()).unwrap());
    let progress = || {
        clients
            .iter()
            .chain([&server])
            .for_each(|worker| _ = worker.progress())
    };
    for (number, endpoint) in (0_u8..).zip(&endpoints) {
        assert_eq!(server.stream_ready().now(), None);
        endpoint.stream_send(vec![number]).start().detach();
        let mut ready = None;
        until(|| {
            progress();
            ready = server.stream_ready().now();
            ready.is_some()
        });
        let (ready, mut byte) = (ready.unwrap(), [0xff]);
        ready.stream_recv(&mut byte).blocking().unwrap();
        ready.stream_send(vec![byte[0] + 10]).start().detach();
        let answer = endpoint.stream_recv(vec![0]).start();
        until(|| (progress(), answer.is_done()).1);
        assert_eq!(answer.wait().unwrap().bytes(), [number + 10]);
    }
}

fn bytes_outlast_the_close(route: Route) {
    let pair = Pair::new(route);
    pair.ab.stream_send(pattern(1, 100_000)).start().detach();
    pair.finish(pair.ab.close().start()).unwrap();
    pair.settle();
    let first = pair
        .finish(pair.ba.stream_recv_exact(vec![0; 60_000]).start())
        .unwrap();
    let rest = pair
        .finish(pair.ba.stream_recv_exact(vec![0; 60_000]).start())
        .unwrap_err();
    assert_eq!((rest.status, rest.len), (Status::ConnectionReset, 40_000));
    assert_same(
        &[first.bytes(), &rest.buffer[..rest.len]].concat(),
        &pattern(1, 100_000),
    );
}

fn a_long_send_is_copied_straight_into_a_receive_that_waits() {
    let pair = Pair::with(Route::Cma, OFFERING);
    for seed in 0..3 {
        let receive = pair.ba.stream_recv(vec![0; 2 * LONG]).start();
        let behind = pair.ba.stream_recv(vec![0; 10]).start();
        let send = pair.ab.stream_send(pattern(seed, LONG)).start();
        pair.ab.stream_send("next").start().detach();
        // The ring holds far less, so only a direct copy can do without the sender.
        until(|| (pair.b.progress(), receive.is_done()).1);
        assert_same(receive.wait().unwrap().bytes(), &pattern(seed, LONG));
        assert_eq!(pair.finish(behind).unwrap().bytes(), b"next");
        pair.finish(send).unwrap();
    }
}

fn a_long_send_needs_no_receive_that_fits_it() {
    let whole = pattern(1, 2 * LONG);
    for first in [0, 1000, LONG + 1000] {
        let pair = Pair::with(Route::Cma, OFFERING);
        let front = pair.ba.stream_recv_exact(vec![0; first]).start();
        for half in whole.chunks(LONG) {
            pair.finish(pair.ab.stream_send(half.to_vec()).start())
                .unwrap();
        }
        let rest = pair.ba.stream_recv_exact(vec![0; 2 * LONG - first]).start();
        let [front, rest] = [front, rest].map(|it| pair.finish(it).unwrap().buffer);
        assert_same(&[front, rest].concat(), &whole);
    }
}

fn canceled_offers_leave_no_hole() {
    let pair = Pair::multi(Route::Cma, OFFERING);
    let (mut sent, mut got) = (Vec::new(), Vec::new());
    let write = || {
        let mut rng = Rng::with_seed(1);
        for seed in 0..scaled(300) as u64 {
            let bytes = pattern(seed, [5, LONG, LONG, 3 << 20][rng.usize(..4)]);
            let send = pair.ab.stream_send(bytes).start();
            if rng.u8(..4) == 0 {
                (0..random_size(&mut rng, 6)).for_each(|_| _ = pair.a.progress());
                send.cancel();
            }
            match send.wait() {
                Ok(done) => sent.extend(done.buffer),
                Err(failed) => assert_eq!(failed.status, Status::Canceled),
            }
        }
        pair.ab.close().blocking().unwrap();
    };
    pair.duet(write, || {
        let (mut rng, mut buffer) = (Rng::with_seed(2), vec![0; 4 << 20]);
        loop {
            let patience = Duration::from_micros(1 << rng.u8(..16));
            let receive = pair.ba.stream_recv(&mut buffer[..]).timeout(patience);
            let ended = receive.blocking().map(|done| done.len);
            let (len, status) = ended.map_or_else(|it| (it.len, Some(it.status)), |it| (it, None));
            got.extend_from_slice(&buffer[..len]);
            match status {
                None | Some(Status::TimedOut) => {}
                Some(end) => break assert_eq!(end, Status::ConnectionReset),
            }
        }
    });
    assert_same(&got, &sent);
}

fn the_rest_of_a_canceled_send_is_not_offered() {
    let pair = Pair::with(Route::Cma, &[OFFERING[0], ("MAX_UNEXPECTED", "64k")]);
    // These have the sender throttled, so that only one piece of the send leaves.
    for _ in 0..20 {
        pair.ab.send(1, vec![0; 8000]).start().detach();
    }
    pair.settle();
    let whole = pattern(1, 4 << 20);
    let send = pair.ab.stream_send(whole.clone()).start();
    let front = pair.ba.stream_recv_exact(vec![0; 1]).start();
    let front = pair.finish(front).unwrap().buffer;
    pair.settle();
    assert!(!send.is_done());
    send.cancel();
    pair.finish(send).unwrap();
    for _ in 0..20 {
        pair.finish(pair.b.recv(1, vec![0; 8000]).start()).unwrap();
    }
    let mut got = front;
    for len in [(1 << 20) - 1, 3 << 20] {
        let receive = pair.ba.stream_recv_exact(vec![0; len]).start();
        got.extend(pair.finish(receive).unwrap().buffer);
        pair.settle();
    }
    assert_same(&got, &whole);
}

fn a_close_ends_a_receive_that_is_offered_bytes() {
    let pair = Pair::with(Route::Cma, OFFERING);
    let receive = pair.ba.stream_recv(vec![0; LONG]).start();
    let send = pair.ab.stream_send(pattern(1, LONG)).start();
    pair.finish(pair.ba.close().start()).unwrap();
    assert_eq!(status(pair.finish(receive)), Err(Status::Canceled));
    pair.finish(send).unwrap();
}

/// Between cores that share a cache, they change their protocol on the way.
#[test]
fn long_sends_stay_whole_and_in_order_while_the_link_is_measured() {
    let pair = Pair::with(Route::Cma, &[("RNDV_SCHEME", "auto")]);
    const LEN: usize = 2 << 20;
    for round in 0..scaled(24) {
        pair.exchange(LEN + round as usize);
        let receive = pair.ba.stream_recv_exact(vec![0; LEN]).start();
        let send = pair.ab.stream_send(pattern(round, LEN)).start();
        let got = pair.finish(receive).unwrap();
        assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
    }
}
