//! Active messages.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use ucp::{ActiveMessage, Delivery, Status, Worker};

use crate::harness::*;

on_every_route!(
    headers_and_payloads_arrive_by_every_delivery,
    kept_payloads_outlast_later_traffic,
    a_handler_replies,
    a_rendezvous_waits_for_the_receivers_buffer,
    a_discarded_message_frees_its_sender,
    limits_are_errors,
    handlers_run_in_order_and_never_nest,
    a_handler_replaces_and_removes_itself,
);
between_workers!(a_peer_that_never_connected_back_can_reply);

type Inbox = Rc<RefCell<VecDeque<ActiveMessage>>>;

fn inbox(worker: &Worker, id: u16) -> Inbox {
    let inbox = Inbox::default();
    let kept = inbox.clone();
    worker.on_active(id, move |_, message| kept.borrow_mut().push_back(message));
    inbox
}

#[track_caller]
fn next(pair: &Pair, inbox: &Inbox) -> ActiveMessage {
    pair.until(|| !inbox.borrow().is_empty());
    inbox.borrow_mut().pop_front().unwrap()
}

fn headers_and_payloads_arrive_by_every_delivery(route: Route) {
    let pair = Pair::new(route);
    let inbox = inbox(&pair.b, u16::MAX);
    for delivery in [Delivery::Auto, Delivery::Eager, Delivery::Rendezvous] {
        for (len, header_len) in sizes().zip([0, 1, 8, 300, 8000].into_iter().cycle()) {
            let (header, payload) = (pattern(1, header_len), pattern(2, len));
            let send = pair
                .ab
                .send_active_as(u16::MAX, &header, payload.clone(), delivery)
                .start();
            let message = next(&pair, &inbox);
            assert_same(message.header(), &header);
            assert_eq!(message.payload_len(), len);
            match message.payload() {
                Some(_) if delivery == Delivery::Rendezvous && len > 0 => {
                    panic!("{len} came early")
                }
                Some(bytes) => assert_same(bytes, &payload),
                None => assert_ne!(delivery, Delivery::Eager),
            }
            let got = pair.finish(message.recv(vec![0; len + 1]).start()).unwrap();
            assert_same(got.bytes(), &payload);
            pair.finish(send).unwrap();
        }
    }
}

fn kept_payloads_outlast_later_traffic(route: Route) {
    let pair = Pair::new(route);
    let inbox = inbox(&pair.b, 1);
    let len = |seed| seed as usize * 37 % 20_000;
    for seed in 0..1000_u64 {
        let (header, payload) = (seed.to_le_bytes(), pattern(seed, len(seed)));
        pair.finish(
            pair.ab
                .send_active_as(1, &header, payload, Delivery::Eager)
                .start(),
        )
        .unwrap();
    }
    pair.until(|| inbox.borrow().len() == 1000);
    // They outlast the worker too.
    drop(pair);
    for (seed, message) in (0_u64..).zip(inbox.take()) {
        assert_eq!(message.header(), seed.to_le_bytes());
        assert_same(message.payload().unwrap(), &pattern(seed, len(seed)));
    }
}

fn echo(worker: &Worker) {
    worker.on_active(1, |_, message| {
        let payload = message.payload().unwrap().to_vec();
        message
            .sender()
            .send_active(2, message.header(), payload)
            .start()
            .detach();
    });
}

fn a_handler_replies(route: Route) {
    let pair = Pair::new(route);
    let replies = inbox(&pair.a, 2);
    echo(&pair.b);
    for seed in 0..500_u64 {
        pair.ab
            .send_active(1, &seed.to_le_bytes(), pattern(seed, 999))
            .start()
            .detach();
    }
    for seed in 0..500_u64 {
        let reply = next(&pair, &replies);
        assert_eq!(reply.header(), seed.to_le_bytes());
        assert_same(reply.payload().unwrap(), &pattern(seed, 999));
    }
}

fn a_peer_that_never_connected_back_can_reply(route: Route) {
    let (client, server) = (route.worker(), route.worker());
    let replies = inbox(&client, 2);
    echo(&server);
    let endpoint = client.connect(&server.address()).unwrap();
    endpoint.send_active(1, b"who", "is there").start().detach();
    until(|| client.progress() + server.progress() > 0 && !replies.borrow().is_empty());
    let reply = replies.borrow_mut().pop_front().unwrap();
    assert_eq!(reply.payload(), Some(&b"is there"[..]));
    assert_eq!(reply.sender(), endpoint);
}

fn a_rendezvous_waits_for_the_receivers_buffer(route: Route) {
    let pair = Pair::new(route);
    let inbox = inbox(&pair.b, 1);
    let send = |seed| {
        pair.ab
            .send_active_as(1, &[], pattern(seed, 300_000), Delivery::Rendezvous)
    };
    let (first, second) = (send(1).start(), send(2).start());
    let messages = [next(&pair, &inbox), next(&pair, &inbox)];
    pair.settle();
    assert!(!first.is_done() && !second.is_done());
    for (message, send) in messages.into_iter().zip([first, second]).rev() {
        let got = pair.finish(message.recv(vec![0; 300_000]).start()).unwrap();
        assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
    }
}

fn a_discarded_message_frees_its_sender(route: Route) {
    let pair = Pair::with(route, &[("LOG_LEVEL", "error")]);
    pair.b.on_active(1, |_, message| drop(message));
    for id in [1, 2] {
        for delivery in [Delivery::Eager, Delivery::Rendezvous] {
            for len in [10, 100_000] {
                pair.finish(
                    pair.ab
                        .send_active_as(id, b"h", vec![1; len], delivery)
                        .start(),
                )
                .unwrap();
            }
        }
    }
    pair.exchange(10);
}

fn limits_are_errors(route: Route) {
    let pair = Pair::new(route);
    let inbox = inbox(&pair.b, 1);
    let refused = status(pair.ab.send_active(1, &[0; 10_000], ()).blocking());
    assert!(matches!(
        refused,
        Err(Status::InvalidParam | Status::ExceedsLimit)
    ));
    for delivery in [Delivery::Eager, Delivery::Rendezvous] {
        let send = pair
            .ab
            .send_active_as(1, &[], vec![1; 100], delivery)
            .start();
        let cut = pair
            .finish(next(&pair, &inbox).recv(vec![0; 99]).start())
            .unwrap_err();
        assert_eq!((cut.status, cut.len), (Status::Truncated, 100));
        pair.finish(send).unwrap();
    }
}

fn handlers_run_in_order_and_never_nest(route: Route) {
    let pair = Pair::new(route);
    let (count, inside) = (Rc::new(Cell::new(0_u32)), Rc::new(Cell::new(false)));
    for id in [0, 1] {
        let (count, inside) = (count.clone(), inside.clone());
        pair.b.on_active(id, move |worker, message| {
            assert!(!inside.replace(true));
            // Later messages arrive meanwhile, and must not disturb this one.
            (0..3).for_each(|_| _ = worker.progress());
            assert_eq!(message.header(), count.get().to_le_bytes());
            count.set(count.get() + 1);
            inside.set(false);
        });
    }
    let mut rng = fastrand::Rng::with_seed(1);
    for number in 0..1000_u32 {
        let payload = vec![0; random_size(&mut rng, 17)];
        pair.ab
            .send_active(rng.u16(..2), &number.to_le_bytes(), payload)
            .start()
            .detach();
    }
    pair.until(|| count.get() == 1000);
}

fn a_handler_replaces_and_removes_itself(route: Route) {
    let pair = Pair::with(route, &[("LOG_LEVEL", "error")]);
    let calls = Rc::new(RefCell::new(Vec::new()));
    let log = calls.clone();
    pair.b.on_active(1, move |worker, _| {
        let later = log.clone();
        worker.on_active(1, move |worker, _| {
            worker.remove_handler(1);
            later.borrow_mut().push("second");
        });
        log.borrow_mut().push("first");
    });
    (0..3).for_each(|_| pair.ab.send_active(1, &[], ()).start().detach());
    pair.exchange(1);
    assert_eq!(*calls.borrow(), ["first", "second"]);
    assert_eq!(Rc::strong_count(&calls), 1);
}
