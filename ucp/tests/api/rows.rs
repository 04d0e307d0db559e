//! Rows of brief messages, and everything that may come in the middle of one.

use std::time::Duration;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, poll};
use ucp::{Endpoint, Match, Status};

use crate::harness::*;

once!(
    rows_to_two_peers_keep_their_order_among_other_sends,
    a_peer_that_falls_asleep_in_a_row_is_woken,
    a_row_ends_with_its_endpoint,
    a_row_does_not_pass_a_send_that_waits_for_progress,
);

/// More than it takes to start a row.
const ROW: u64 = 20;

/// A pair whose receiver polls, as a row needs.
fn polling_pair() -> Pair {
    let pair = Pair::new(Route::Cma);
    pair.settle();
    // A quiet link has cooled by now.
    pair.exchange(8);
    pair
}

fn send_row(endpoint: &Endpoint) {
    for tag in 0..ROW {
        assert!(endpoint.send(tag, pattern(tag, 8)).start().is_done());
    }
}

fn receive_row(pair: &Pair) {
    for tag in 0..ROW {
        let got = pair.b.recv(Match::ANY, vec![0; 8]).start().wait().unwrap();
        assert_eq!((got.tag, got.bytes()), (tag, &pattern(tag, 8)[..]));
    }
}

fn rows_to_two_peers_keep_their_order_among_other_sends() {
    let (pair, other) = (polling_pair(), Route::Cma.worker());
    let peers = [&*pair.b, &other].map(|it| (it, pair.a.connect(&it.address()).unwrap()));
    let (mut rng, mut to) = (Rng::with_seed(1), 0);
    for round in 0..60 {
        let (mut lens, mut sends) = ([vec![], vec![]], vec![]);
        for _ in 0..rng.usize(..1500) {
            let mut len = rng.usize(1..=[16, 96][round % 2]);
            match rng.u8(..) {
                0..3 => to = 1 - to,
                3..6 => len = random_size(&mut rng, 17),
                6 => _ = pair.a.progress(),
                7 => _ = pair.a.arm(),
                8 => peers[to].1.flush().start().detach(),
                9..20 => _ = peers[to].0.progress(),
                20..24 => len = rng.usize(17..=100),
                _ => {}
            }
            let (tag, endpoint) = (lens[to].len() as u64, &peers[to].1);
            sends.push(match rng.u8(..) {
                0 => endpoint.send_sync(tag, pattern(tag, len)).start(),
                _ => endpoint.send(tag, pattern(tag, len)).start(),
            });
            lens[to].push(len);
        }
        for ((worker, _), lens) in peers.iter().zip(lens) {
            for (tag, len) in (0..).zip(lens) {
                let receive = worker.recv(Match::ANY, vec![0; len]).start();
                pair.until(|| (other.progress(), receive.is_done()).1);
                let got = receive.wait().unwrap();
                assert_eq!((got.tag, got.bytes()), (tag, &pattern(tag, len)[..]));
            }
        }
        for send in sends {
            pair.finish(send).unwrap();
        }
    }
}

fn a_peer_that_falls_asleep_in_a_row_is_woken() {
    let pair = polling_pair();
    let wakes_within = |time: Duration| {
        let mut fds = [PollFd::new(&*pair.b, PollFlags::IN)];
        poll(&mut fds, Some(&time.try_into().unwrap())) == Ok(1)
    };
    send_row(&pair.ab);
    receive_row(&pair);
    // It first wakes by itself, for a last look.
    until(|| pair.b.progress() == 0 && pair.b.arm() && !wakes_within(Duration::from_millis(20)));
    assert!(pair.ab.send(1, "wake").start().is_done());
    assert!(wakes_within(PATIENCE));
}

fn a_row_ends_with_its_endpoint() {
    for aborts in [false, true] {
        let pair = polling_pair();
        send_row(&pair.ab);
        receive_row(&pair);
        match aborts {
            true => pair.ab.abort(),
            false => pair.ab.close().start().detach(),
        }
        let late = status(pair.ab.send(1, "late").blocking());
        assert_eq!(late, Err(Status::Closed));
        pair.settle();
        assert!(pair.b.probe(Match::ANY).now().is_none());
    }
}

/// A worker sends only so much between two progress calls, and that may run out in a row.
fn a_row_does_not_pass_a_send_that_waits_for_progress() {
    let pair = polling_pair();
    for row in [30, 40, 50] {
        let (mut sends, mut has_run_out) = (vec![], false);
        while !has_run_out {
            for tag in 0..row + 2 {
                let send = match tag == row {
                    true => pair.ab.send_sync(tag, "sync").start(),
                    false => pair.ab.send(tag, "soon").start(),
                };
                has_run_out |= tag != row && !send.is_done();
                sends.push(send);
            }
            for tag in 0..row + 2 {
                let receive = pair.b.recv(Match::ANY, vec![0; 4]).start();
                pair.b.progress();
                has_run_out |= !receive.is_done();
                assert_eq!(pair.finish(receive).unwrap().tag, tag);
            }
        }
        for send in sends {
            pair.finish(send).unwrap();
        }
    }
}
