//! Cancels and deadlines. The buffer comes back, and no message arrives in part.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ucp::{Access, Delivery, Match, Status};

use crate::harness::*;

on_every_route!(
    an_unmatched_receive_cancels_and_times_out,
    a_send_that_waits_for_its_receive_cancels,
    canceled_sends_arrive_whole_or_not_at_all,
    a_canceled_receive_leaves_its_buffer_alone,
    deadlines_race_with_another_thread,
    canceled_puts_and_gets_let_go_of_their_buffers,
);
between_workers!(requests_time_out_while_the_peer_does_nothing);
on_routes!([shm = Shm, tcp4 = Tcp4] a_receive_that_loses_its_message_takes_the_next,
    a_receive_that_loses_its_message_keeps_its_turn);
on_routes!([cma = Cma] a_send_canceled_after_writing_its_share_is_not_half_received,
    an_offer_that_was_taken_back_unseen_is_never_read);

const BRIEF: Duration = Duration::from_millis(5);
const CANCELED: Result<(), Status> = Err(Status::Canceled);
const SCRIBBLE: u8 = 0xee;

const PROTOCOLS: [Settings; 5] = [
    &[],
    &[("RNDV_THRESH", "inf")],
    &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "am")],
    &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "get_zcopy")],
    &[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "put_zcopy")],
];

fn an_unmatched_receive_cancels_and_times_out(route: Route) {
    let pair = Pair::new(route);
    let receive = pair.b.recv(1, vec![7; 3]).start();
    receive.cancel();
    receive.cancel();
    let failed = receive.wait().unwrap_err();
    assert_eq!(
        (failed.status, failed.buffer),
        (Status::Canceled, vec![7; 3])
    );

    let deadline = Instant::now() + BRIEF;
    let late = pair.b.recv(1, &mut [0; 8]).deadline(deadline).blocking();
    assert_eq!(status(late), Err(Status::TimedOut));
    assert!(Instant::now() >= deadline);
    assert_eq!(
        status(pair.b.recv(1, ()).deadline(deadline).blocking()),
        Err(Status::TimedOut)
    );
    drop(pair.b.recv(1, vec![0; 8]).start());

    // None of those is left to take this message, and a met deadline has no effect.
    pair.ab
        .send(1, "kept")
        .timeout(Duration::MAX)
        .start()
        .detach();
    let got = pair.finish(pair.b.recv(1, vec![0; 8]).timeout(PATIENCE).start());
    assert_eq!(got.unwrap().bytes(), b"kept");
}

fn a_send_that_waits_for_its_receive_cancels(route: Route) {
    let pair = Pair::with(route, &[("RNDV_THRESH", "1k")]);
    for len in [2000, 1 << 20] {
        let send = pair.ab.send(1, pattern(1, len)).start();
        pair.until(|| pair.b.probe(1).now().is_some());
        send.cancel();
        let failed = send.wait().unwrap_err();
        assert_eq!(failed.status, Status::Canceled);
        assert_same(&failed.buffer, &pattern(1, len));
        pair.exchange(1);
        assert_eq!(pair.b.probe(1).now(), None);
    }

    // A message that the receiver already holds fails there.
    let send = pair.ab.send(1, pattern(1, 1 << 20)).start();
    pair.until(|| pair.b.probe(1).now().is_some());
    let claimed = pair.b.claim(1).now().unwrap();
    send.cancel();
    assert_eq!(status(send.wait()), Err(Status::Canceled));
    let got = pair.finish(claimed.recv(vec![0; 1 << 20]).start());
    assert_eq!(status(got), Err(Status::Canceled));
}

fn a_receive_that_loses_its_message_takes_the_next(route: Route) {
    let pair = Pair::with(route, &[("RNDV_THRESH", "1k"), ("RNDV_SCHEME", "am")]);
    // The next one waits in the inbox, or in the matcher.
    for len in [8, 500] {
        let receive = pair.b.recv(1, vec![0; 2000]).start();
        let withdrawn = pair.ab.send(1, pattern(1, 2000)).start();
        pair.ab.send(1, pattern(2, len)).start().detach();
        pair.ab.send(2, ()).blocking().unwrap();
        until(|| (pair.b.progress(), pair.b.probe(2).now().is_some()).1);
        withdrawn.cancel();
        assert_eq!(status(withdrawn.wait()), Err(Status::Canceled));
        assert_same(pair.finish(receive).unwrap().bytes(), &pattern(2, len));
        pair.finish(pair.b.recv(2, vec![0; 1]).start()).unwrap();
        assert_eq!(pair.b.probe(Match::masked(0, 0)).now(), None);
    }
}

fn a_receive_that_loses_its_message_keeps_its_turn(route: Route) {
    let mut rng = Rng::with_seed(route.seed());
    for _ in 0..30 {
        let pair = Pair::with(route, &[("RNDV_THRESH", "1k"), ("RNDV_SCHEME", "am")]);
        // A receive takes the tag 1 and one of its own. The first offer's tag suits only the loser.
        let post = |bit: u64| pair.b.recv(Match::masked(1, !bit), vec![0; 2000]).start();
        let mut receives: Vec<_> = (0..rng.usize(..20)).map(|_| post(2)).collect();
        receives.push(post(4));
        receives.extend((0..rng.usize(..20)).map(|_| post(2)));
        let withdrawn = pair.ab.send(1 | 4, pattern(1, 2000)).start();
        pair.ab.send(0, ()).blocking().unwrap();
        until(|| (pair.b.progress(), pair.b.probe(0).now().is_some()).1);
        receives.extend((0..rng.usize(..40)).map(|_| post(2)));
        withdrawn.cancel();
        assert_eq!(status(withdrawn.wait()), CANCELED);
        pair.settle();
        for (turn, receive) in (0..).zip(receives) {
            pair.ab.send(1, pattern(turn, 8)).start().detach();
            assert_same(pair.finish(receive).unwrap().bytes(), &pattern(turn, 8));
        }
    }
}

fn requests_time_out_while_the_peer_does_nothing(route: Route) {
    for settings in PROTOCOLS {
        let pair = Pair::with(route, settings);
        let (_target, key) = pair.target(true, 8, Access::ReadWrite);
        let huge = vec![1; 48 << 20];
        let late = [
            pair.ab.send(1, &huge).timeout(BRIEF).blocking(),
            pair.ab
                .send_sync(2, &huge[..2000])
                .timeout(BRIEF)
                .blocking(),
            pair.ab
                .send_active_as(1, &[], &huge, Delivery::Rendezvous)
                .timeout(BRIEF)
                .blocking(),
            pair.ab.stream_recv(&mut [0]).timeout(BRIEF).blocking(),
            pair.ab
                .atomic_fetch(ucp::Atomic::Add(1_u64), &key, 0)
                .timeout(BRIEF)
                .blocking(),
        ];
        assert_eq!(late.map(status), [Err(Status::TimedOut); 5]);
        drop(huge);
        pair.b.on_active(1, |_, _| ());
        pair.exchange(100_000);
        assert_eq!(pair.b.probe(1).now(), None);
    }
}

fn canceled_sends_arrive_whole_or_not_at_all(route: Route) {
    for (seed, settings) in (0..).zip(PROTOCOLS) {
        let (pair, mut rng) = (Pair::with(route, settings), Rng::with_seed(seed));
        for tag in 0..100 {
            let len = random_size(&mut rng, 22);
            let post = || pair.b.recv(tag, vec![0; len]).start();
            let early = rng.bool().then(post);
            let send = pair.ab.send(tag, pattern(tag, len)).start();
            for _ in 0..random_size(&mut rng, 5) {
                [&pair.a, &pair.b][rng.usize(..2)].progress();
            }
            let receive = early.unwrap_or_else(post);
            send.cancel();
            // The sender needs no help, and may then do as it likes with the buffer.
            let sent = match send.wait() {
                Ok(mut done) => (done.buffer.fill(SCRIBBLE), true).1,
                Err(mut failed) => {
                    assert_eq!(failed.status, Status::Canceled);
                    (failed.buffer.fill(SCRIBBLE), false).1
                }
            };
            pair.exchange(1);
            if !sent {
                receive.cancel();
            }
            match pair.finish(receive) {
                Ok(got) => assert_same(got.bytes(), &pattern(tag, len)),
                Err(failed) => assert_eq!((failed.status, sent), (Status::Canceled, false)),
            }
        }
    }
}

fn a_canceled_receive_leaves_its_buffer_alone(route: Route) {
    for (seed, settings) in (0..).zip(PROTOCOLS) {
        let (pair, mut rng) = (Pair::with(route, settings), Rng::with_seed(seed));
        for tag in 0..60 {
            let len = random_size(&mut rng, 22);
            let receive = pair.b.recv(tag, vec![0; len]).start();
            let send = pair.ab.send(tag, pattern(tag, len)).start();
            for _ in 0..random_size(&mut rng, 5) {
                [&pair.a, &pair.b][rng.usize(..2)].progress();
            }
            receive.cancel();
            match pair.finish(receive) {
                Ok(got) => assert_same(got.bytes(), &pattern(tag, len)),
                Err(mut failed) => {
                    assert_eq!(failed.status, Status::Canceled);
                    failed.buffer.fill(SCRIBBLE);
                    pair.exchange(1);
                    // If the receive had not matched, the message is still there.
                    if let Some(claimed) = pair.b.claim(tag).now() {
                        let got = pair.finish(claimed.recv(vec![0; len]).start()).unwrap();
                        assert_same(got.bytes(), &pattern(tag, len));
                    }
                    pair.until(|| send.is_done());
                    assert_same(&failed.buffer, &vec![SCRIBBLE; len]);
                }
            }
            assert!(matches!(
                status(pair.finish(send)),
                Ok(()) | Err(Status::Canceled)
            ));
        }
    }
}

fn deadlines_race_with_another_thread(route: Route) {
    const END: u64 = u64::MAX;
    let len = |tag| random_size(&mut Rng::with_seed(tag), 21);
    for settings in PROTOCOLS {
        let pair = Pair::multi(route, settings);
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        let sender = || {
            let mut rng = Rng::with_seed(1);
            for tag in 0..200 {
                let mut bytes = pattern(tag, len(tag));
                let timeout = Duration::from_micros(random_size(&mut rng, 10) as u64);
                match status(pair.ab.send(tag, &bytes).timeout(timeout).blocking()) {
                    Ok(()) => sent.push(tag),
                    Err(cause) => assert_eq!(cause, Status::TimedOut),
                }
                bytes.fill(SCRIBBLE);
            }
            pair.ab.send(END, ()).blocking().unwrap();
        };
        pair.duet(sender, || {
            let mut buffer = vec![0; 1 << 21];
            loop {
                match pair.b.recv(Match::ANY, &mut buffer).blocking() {
                    Ok(done) if done.tag == END => break,
                    Ok(done) => {
                        assert_same(&buffer[..done.len], &pattern(done.tag, len(done.tag)));
                        received.push(done.tag);
                    }
                    Err(failed) => assert_eq!(failed.status, Status::Canceled),
                }
            }
        });
        assert!(received.is_sorted());
        assert!(sent.iter().all(|tag| received.contains(tag)));
    }
}

fn an_offer_that_was_taken_back_unseen_is_never_read(route: Route) {
    let (len, pair) = (64 << 10, Pair::with(route, PROTOCOLS[4]));
    pair.exchange(1);
    pair.settle();
    // The offer is matched by a poll that ends a wait, and so stops short of the retraction.
    let receive = pair.b.recv(1, vec![SCRIBBLE; len]).start();
    (0..3).for_each(|_| _ = pair.b.progress());
    let send = pair.ab.send(1, pattern(1, len)).start();
    send.cancel();
    assert_eq!(status(send.wait()), CANCELED);
    pair.settle();
    pair.ab.send(1, pattern(2, 8)).start().detach();
    let got = pair.finish(receive).unwrap();
    assert_same(got.bytes(), &pattern(2, 8));
    assert_same(&got.buffer[8..], &vec![SCRIBBLE; len - 8]);
}

/// The sender reports its write and then withdraws, both while the receiver is still reading.
fn a_send_canceled_after_writing_its_share_is_not_half_received(route: Route) {
    let (len, pair) = (scaled(2 << 20), Pair::multi(route, PROTOCOLS[4]));
    let whole = pattern(1, len);
    for _ in 0..40 {
        pair.exchange(1);
        pair.settle();
        // Only the sender's half has pages yet, so it ends first.
        let mut buffer = vec![0; 32 * len];
        buffer[len / 2..len].fill(1);
        let receive = pair.b.recv(1, buffer).start();
        let (send, sent) = (pair.ab.send(1, whole.clone()).start(), OnceLock::new());
        let sender = || {
            until(|| pair.a.progress() > 0 || send.is_done());
            send.cancel();
            sent.get_or_init(|| status(send.wait()));
        };
        pair.duet(sender, || {
            until(|| pair.b.progress() == 0 && sent.get().is_some())
        });
        pair.settle();
        receive.cancel();
        match (sent.get(), pair.finish(receive)) {
            (Some(Ok(())), Ok(got)) => assert_same(got.bytes(), &whole),
            (sent, got) => assert_eq!((sent, status(got)), (Some(&CANCELED), CANCELED)),
        }
    }
}

fn canceled_puts_and_gets_let_go_of_their_buffers(route: Route) {
    let len = scaled(4 << 20);
    let (pair, mut rng) = (Pair::new(route), Rng::with_seed(1));
    let (target, key) = pair.target(true, len, Access::ReadWrite);
    for round in 0..20 {
        let request = match round % 2 {
            0 => pair.ab.put(vec![1; len], &key, 0).start(),
            _ => pair.ab.get(vec![0; len], &key, 0).start(),
        };
        (0..random_size(&mut rng, 4)).for_each(|_| _ = pair.progress());
        request.cancel();
        let mut buffer = request
            .wait()
            .map_or_else(|failed| failed.buffer, |done| done.buffer);
        buffer.fill(SCRIBBLE);
        pair.finish(pair.ab.flush().start()).unwrap();
        pair.exchange(1);
        assert_same(&buffer, &vec![SCRIBBLE; len]);
        assert!(!contents(&target.region).contains(&SCRIBBLE));
    }
}
