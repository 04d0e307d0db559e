//! Workers that threads share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use ucp::Status;

use crate::harness::*;

on_every_route!(
    many_threads_share_both_workers,
    a_handler_blocks_while_other_threads_work,
    threads_take_turns,
    another_thread_cancels_a_sleepers_request,
);
once!(
    a_turn_keeps_other_threads_out,
    dropping_the_worker_wakes_its_sleepers
);

fn many_threads_share_both_workers(route: Route) {
    let pair = &Pair::multi(route, &[]);
    thread::scope(|scope| {
        for lane in 0..4 {
            let len =
                move |round| random_size(&mut fastrand::Rng::with_seed(lane * 999 + round), 18);
            scope.spawn(move || {
                for round in 0..150 {
                    let back = pair.a.recv(100 + lane, vec![0; len(round)]).start();
                    pair.ab
                        .send(lane, pattern(round, len(round)))
                        .blocking()
                        .unwrap();
                    assert_same(back.wait().unwrap().bytes(), &pattern(round, len(round)));
                }
            });
            scope.spawn(move || {
                for round in 0..150 {
                    let got = pollster::block_on(pair.b.recv(lane, vec![0; len(round)])).unwrap();
                    pair.ba
                        .clone()
                        .send(100 + lane, got.buffer)
                        .blocking()
                        .unwrap();
                }
            });
        }
    });
}

fn a_handler_blocks_while_other_threads_work(route: Route) {
    let pair = Pair::multi(route, &[]);
    let handled = Arc::new(AtomicU64::new(0));
    let count = handled.clone();
    pair.b.on_active(1, move |_, message| {
        let (sender, mut payload) = (message.sender(), vec![0; message.payload_len()]);
        let tag = u64::from(message.header()[0]);
        message.recv(&mut payload).blocking().unwrap();
        sender.send(tag, &payload).blocking().unwrap();
        count.fetch_add(1, SeqCst);
    });
    thread::scope(|scope| {
        for lane in 0..3 {
            let pair = &pair;
            scope.spawn(move || {
                for len in sizes().filter(|&len| len < 300_000) {
                    let back = pair.a.recv(u64::from(lane), vec![0; len]).start();
                    pair.ab
                        .send_active(1, &[lane], pattern(1, len))
                        .blocking()
                        .unwrap();
                    assert_same(back.wait().unwrap().bytes(), &pattern(1, len));
                }
            });
        }
        let total = 3 * sizes().filter(|&len| len < 300_000).count() as u64;
        while handled.load(SeqCst) < total {
            assert!(pair.b.wait(Some(PATIENCE)));
        }
    });
}

fn threads_take_turns(route: Route) {
    let pair = Pair::multi(route, &[]);
    thread::scope(|scope| {
        for lane in 0..4 {
            let pair = &pair;
            scope.spawn(move || {
                for _ in 0..25 {
                    let _turn = pair.a.turn();
                    (0..10).for_each(|_| pair.ab.send(lane, ()).start().detach());
                }
            });
        }
    });
    for _ in 0..100 {
        let next = |_| {
            pair.finish(pair.b.recv(ucp::Match::ANY, ()).start())
                .unwrap()
                .tag
        };
        let tags = [0; 10].map(next);
        assert_eq!(tags, [tags[0]; 10], "two turns were mixed");
    }
}

fn a_turn_keeps_other_threads_out() {
    let (pair, entered) = (Pair::multi(Route::ToSelf, &[]), AtomicBool::new(false));
    thread::scope(|scope| {
        let turn = pair.a.turn();
        scope.spawn(|| (pair.a.progress(), entered.store(true, SeqCst)));
        pair.exchange(1 << 20);
        thread::sleep(Duration::from_millis(20));
        assert!(!entered.load(SeqCst));
        drop(turn);
    });
    assert!(entered.into_inner());
}

fn another_thread_cancels_a_sleepers_request(route: Route) {
    let pair = Pair::multi(route, &[]);
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| status(pair.ab.send_sync(1, "unread").blocking()));
        let watcher = scope.spawn(|| pollster::block_on(pair.ab.ended()));
        pair.b.probe(1).blocking();
        thread::sleep(Duration::from_millis(20));
        pair.ab.abort();
        assert_eq!(sleeper.join().unwrap(), Err(Status::Canceled));
        assert_eq!(watcher.join().unwrap(), Status::Closed);
    });
}

fn dropping_the_worker_wakes_its_sleepers() {
    let worker = ucp::Worker::multi(&Route::Shm.context(&[])).unwrap();
    let [blocked, awaited] = [0; 2].map(|_| worker.recv(1, vec![0; 8]).start());
    let sleepers = [
        thread::spawn(|| status(blocked.wait())),
        thread::spawn(|| status(pollster::block_on(awaited))),
    ];
    thread::sleep(Duration::from_millis(20));
    drop(worker);
    assert_eq!(
        sleepers.map(|sleeper| sleeper.join().unwrap()),
        [Err(Status::Canceled); 2]
    );
}
