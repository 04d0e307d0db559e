//! A sender that runs far ahead of its receiver.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::thread;

use crate::harness::*;
use crate::memory::resident;

on_every_route!(
    tagged_payloads_stay_under_the_cap_and_the_last_comes_first,
    active_payloads_stay_under_the_cap,
    stream_bytes_stay_under_the_cap,
);
on_routes!([cma = Cma] a_shared_copy_behind_a_full_link_ends_only_once_its_receiver_can);

const CAP: Settings = &[("MAX_UNEXPECTED", "1m")];
const LEN: usize = 4000;
/// The cap, what is on its way when the cap is reached, and both ends' records of each message.
const ALLOWANCE: usize = 32 << 20;

/// 80 MB in all.
fn count() -> u64 {
    scaled(20_000)
}

/// A few payloads to share, so that the sender's own memory does not count.
fn payloads() -> impl Fn(u64) -> Arc<[u8]> {
    let payloads: Vec<Arc<[u8]>> = (0..7).map(|seed| pattern(seed, LEN).into()).collect();
    move |number| payloads[number as usize % 7].clone()
}

#[track_caller]
fn assert_within_allowance(before: usize) {
    let growth = resident().saturating_sub(before);
    assert!(growth < ALLOWANCE, "memory grew by {growth} bytes");
}

fn tagged_payloads_stay_under_the_cap_and_the_last_comes_first(route: Route) {
    alone(|| {
        let (pair, payload, before) = (Pair::with(route, CAP), payloads(), resident());
        let sends: Vec<_> = (0..count())
            .map(|tag| pair.ab.send(tag, payload(tag)).start())
            .collect();
        pair.until(|| pair.b.probe(count() - 1).now().is_some());
        assert_within_allowance(before);
        assert!(
            !sends[count() as usize - 1].is_done(),
            "the sender was not held back"
        );

        for tag in [count() - 1].into_iter().chain(0..count() - 1) {
            let got = pair.finish(pair.b.recv(tag, vec![0; LEN]).start()).unwrap();
            assert_same(got.bytes(), &payload(tag));
        }
        sends
            .into_iter()
            .for_each(|send| drop(pair.finish(send).unwrap()));

        // With room again, a send needs no receive.
        pair.settle();
        pair.finish(pair.ab.send(0, payload(0)).start()).unwrap();
    });
}

fn active_payloads_stay_under_the_cap(route: Route) {
    alone(|| {
        let (pair, payload, before) = (Pair::with(route, CAP), payloads(), resident());
        let inbox = Rc::new(RefCell::new(Vec::new()));
        let kept = inbox.clone();
        pair.b
            .on_active(1, move |_, message| kept.borrow_mut().push(message));
        (0..count()).for_each(|number| {
            pair.ab
                .send_active(1, &[], payload(number))
                .start()
                .detach()
        });
        pair.until(|| inbox.borrow().len() == count() as usize);
        assert_within_allowance(before);
        for (number, message) in (0..).zip(inbox.take()) {
            let got = pair.finish(message.recv(vec![0; LEN]).start()).unwrap();
            assert_same(got.bytes(), &payload(number));
        }
    });
}

fn stream_bytes_stay_under_the_cap(route: Route) {
    alone(|| {
        let (pair, payload, before) = (Pair::with(route, CAP), payloads(), resident());
        (0..count()).for_each(|number| pair.ab.stream_send(payload(number)).start().detach());
        pair.settle();
        assert_within_allowance(before);
        for number in 0..count() {
            let got = pair
                .finish(pair.ba.stream_recv_exact(vec![0; LEN]).start())
                .unwrap();
            assert_same(got.bytes(), &payload(number));
        }
    });
}

#[test]
fn a_tcp_link_is_not_read_on_once_its_sender_is_to_be_throttled() {
    const LEN: usize = 128 << 10;
    let settings = [("MAX_UNEXPECTED", "512k"), ("RNDV_THRESH", "inf")];
    let pair = Pair::with(Route::Tcp4, &settings);
    // Grows the socket's buffers.
    pair.exchange(16 << 20);
    let sends = Vec::from_iter((0..16).map(|tag| pair.ab.send(tag, pattern(tag, LEN)).start()));
    pair.a.progress();
    let arrived = || (0..16).filter(|&tag| pair.b.probe(tag).now().is_some());
    let mut count = 0;
    until(|| {
        pair.b.progress();
        let before = std::mem::replace(&mut count, arrived().count());
        assert!(count <= before.max(3) + 2, "{before}, then {count}");
        count > 0 && count == before
    });
    for (tag, send) in (0..).zip(sends) {
        let got = pair.finish(pair.b.recv(tag, vec![0; LEN]).start()).unwrap();
        assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
    }
}

/// The sender writes last, and has no room to say so.
fn a_shared_copy_behind_a_full_link_ends_only_once_its_receiver_can(route: Route) {
    let sharing = &[("RNDV_THRESH", "64k"), ("RNDV_SCHEME", "put_zcopy")];
    let (len, pair) = (2 << 20, Pair::multi(route, sharing));
    let whole = pattern(1, len);
    for _ in 0..10 {
        pair.exchange(1);
        pair.settle();
        // Only the receiver's half has pages yet, so it ends first.
        let mut buffer = vec![0; 32 * len];
        buffer[..len / 2].fill(1);
        let receive = pair.b.recv(1, buffer).start();
        let send = pair.ab.send(1, whole.clone()).start();
        (0..20_000).for_each(|_| pair.ab.send(2, "filler").start().detach());
        let (both, has_read) = (Barrier::new(2), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                both.wait();
                until(|| pair.a.progress() == 0 && has_read.load(Relaxed));
            });
            both.wait();
            pair.b.progress();
            has_read.store(true, Relaxed);
        });
        if send.is_done() {
            until(|| pair.b.progress() == 0 && receive.is_done());
        }
        assert_same(pair.finish(receive).unwrap().bytes(), &whole);
        pair.finish(send).unwrap();
    }
}
