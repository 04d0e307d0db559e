//! Byte streams.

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
