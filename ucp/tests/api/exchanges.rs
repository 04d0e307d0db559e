//! What changes once long messages have crossed, as they do in a collective.

use std::time::Duration;

use ucp::{Status, Worker};

use crate::harness::*;

once!(
    a_waiting_offer_is_read_only_after_the_sends_that_follow_its_receive,
    a_blocking_send_needs_no_receive_until_the_exchange_is_forgotten,
    a_read_that_was_put_off_survives_its_senders_cancel,
    a_read_that_was_put_off_comes_before_its_deadline,
    an_all_to_all_delivers_whoever_is_late,
    so_does_one_among_many_peers,
);

/// Offered on any processor, with the costs below.
const LEN: usize = 24 << 10;
const XEON: Settings = &[
    ("RNDV_SCHEME", "auto"),
    ("SHM_BW", "5GBs"),
    ("SHM_LATENCY", "100ns"),
    ("CMA_BW", "5GBs"),
    ("CMA_OVERHEAD", "1us"),
];

fn cross(pair: &Pair) {
    let receives = [&pair.a, &pair.b].map(|it| it.recv(1, vec![0; LEN]).start());
    let sends = [&pair.ba, &pair.ab].map(|it| it.send(1, pattern(1, LEN)).start());
    for (receive, send) in receives.into_iter().zip(sends) {
        let got = pair.finish(receive).unwrap();
        assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
    }
}

fn a_waiting_offer_is_read_only_after_the_sends_that_follow_its_receive() {
    let pair = Pair::with(Route::Cma, XEON);
    for has_crossed in [false, true] {
        let send = pair.ab.send(2, pattern(2, LEN)).start();
        pair.until(|| pair.b.probe(2).now().is_some());
        let receive = pair.b.recv(2, vec![0; LEN]).start();
        let answer = pair.ba.send(3, pattern(3, LEN)).start();
        assert_eq!(receive.is_done(), !has_crossed);
        // It needs nothing more of its sender.
        assert_same(receive.wait().unwrap().bytes(), &pattern(2, LEN));
        let answered = pair.finish(pair.a.recv(3, vec![0; LEN]).start()).unwrap();
        assert_same(answered.bytes(), &pair.finish(answer).unwrap().buffer);
        pair.finish(send).unwrap();
        cross(&pair);
    }
}

fn a_blocking_send_needs_no_receive_until_the_exchange_is_forgotten() {
    let pair = Pair::with(Route::Cma, XEON);
    // The ring grows until it holds a whole message.
    for _ in 0..3 {
        let sends = [(); 16].map(|()| pair.ab.send(9, pattern(9, 8000)).start());
        for send in sends {
            pair.finish(pair.b.recv(9, vec![0; 8000]).start()).unwrap();
            pair.finish(send).unwrap();
        }
    }
    let message = pattern(2, LEN);
    let send_unreceived = || {
        pair.settle();
        let send = pair.ab.send(2, &message[..]);
        status(send.timeout(Duration::from_millis(20)).blocking())
    };
    cross(&pair);
    assert_eq!(send_unreceived(), Ok(()));
    let got = pair.finish(pair.b.recv(2, vec![0; LEN]).start()).unwrap();
    assert_same(got.bytes(), &message);

    (0..200).for_each(|_| pair.exchange(LEN));
    assert_eq!(send_unreceived(), Err(Status::TimedOut));
}

fn a_read_that_was_put_off_survives_its_senders_cancel() {
    let pair = Pair::with(Route::Cma, XEON);
    cross(&pair);
    let send = pair.ab.send(2, pattern(2, LEN)).start();
    pair.until(|| pair.b.probe(2).now().is_some());
    let receive = pair.b.recv(2, vec![0; LEN]).start();
    let answer = pair.ba.send(3, pattern(3, LEN)).start();
    send.cancel();
    assert_eq!(status(pair.finish(send)), Err(Status::Canceled));
    pair.settle();
    assert!(!receive.is_done());

    pair.finish(pair.ab.send(2, pattern(4, LEN)).start())
        .unwrap();
    assert_same(pair.finish(receive).unwrap().bytes(), &pattern(4, LEN));
    answer.cancel();
}

fn a_read_that_was_put_off_comes_before_its_deadline() {
    let pair = Pair::with(Route::Cma, XEON);
    cross(&pair);
    let send = pair.ab.send(2, pattern(2, LEN)).start();
    pair.until(|| pair.b.probe(2).now().is_some());
    let receive = pair.b.recv(2, vec![0; LEN]).timeout(Duration::ZERO).start();
    let got = receive.wait().unwrap();
    assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
}

fn an_all_to_all_delivers_whoever_is_late() {
    all_to_all::<5>(40);
}

fn so_does_one_among_many_peers() {
    all_to_all::<10>(8);
}

fn all_to_all<const RANKS: usize>(rounds: usize) {
    let workers = [(); RANKS].map(|()| Worker::new(&Route::Cma.context(XEON)).unwrap());
    let endpoints = (workers.each_ref())
        .map(|from| (workers.each_ref()).map(|to| from.connect(&to.address()).unwrap()));
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..rounds {
        let len = rng.usize(..) % [LEN, 400_000, 2_500_000][round % 3] + 1;
        let message = |from, to| pattern((round * 100 + from * 10 + to) as u64, len);
        let mut order: Vec<_> = (0..RANKS).collect();
        rng.shuffle(&mut order);
        let (mut sends, mut receives) = (vec![], vec![]);
        for rank in order {
            let peers = || (0..RANKS).filter(move |&peer| peer != rank);
            let receive = |peer| workers[rank].recv(peer as u64, vec![0; len]).start();
            receives.extend(peers().map(|peer| (receive(peer), peer, rank)));
            let send = |peer: usize| endpoints[rank][peer].send(rank as u64, message(rank, peer));
            sends.extend(peers().map(|peer| send(peer).start()));
            (0..rng.usize(..6)).for_each(|_| _ = workers[rng.usize(..RANKS)].progress());
        }
        until(|| {
            (0..RANKS).for_each(|_| _ = workers[rng.usize(..RANKS)].progress());
            sends.iter().all(|it| it.is_done()) && receives.iter().all(|it| it.0.is_done())
        });
        for (receive, from, to) in receives {
            assert_same(receive.wait().unwrap().bytes(), &message(from, to));
        }
        sends.into_iter().for_each(|it| _ = it.wait().unwrap());
    }
}
