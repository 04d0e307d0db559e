//! Sleeping: no wake-up is lost, and an idle worker costs nothing.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{ClockId, clock_gettime};
use ucp::{Mode, Request, Status, Worker};

use crate::harness::*;

on_every_route!(
    sleepers_on_the_descriptor_miss_no_message,
    blocking_calls_wake_from_their_sleep,
    an_operation_started_after_arming_wakes_the_descriptor,
);
// The stand-in's card is a thread that polls, and the guest's time is emulated.
on_routes!(
    [to_self = ToSelf, cma = Cma, shm = Shm, tcp4 = Tcp4, tcp6 = Tcp6]
    idle_waiters_use_under_one_percent_of_a_core
);
once!(no_signal_is_lost, a_wait_times_out);

fn sleep_on<M: Mode>(worker: &Worker<M>) {
    let mut fds = [PollFd::new(worker, PollFlags::IN)];
    let ready = poll(&mut fds, Some(&PATIENCE.try_into().unwrap()));
    assert_ne!(ready, Ok(0), "a wake-up was lost");
}

/// Waits as an event loop does, with no spinning.
fn finish_asleep<B: Send, M: Mode>(worker: &Worker<M>, request: Request<B, M>) -> B {
    while !request.is_done() {
        if worker.progress() == 0 && worker.arm() && !request.is_done() {
            sleep_on(worker);
        }
    }
    request.wait().unwrap().buffer
}

fn pause(rng: &mut Rng, max_shift: u32) {
    let end = Instant::now() + Duration::from_micros(random_size(rng, max_shift) as u64);
    until(|| Instant::now() >= end);
}

fn sleepers_on_the_descriptor_miss_no_message(route: Route) {
    let pair = Pair::multi(route, &[]);
    let len = |round| random_size(&mut Rng::with_seed(round), 19);
    if route == Route::ToSelf {
        for round in 0..300 {
            let send = pair.ab.send(1, pattern(round, len(round))).start();
            let got = finish_asleep(&pair.a, pair.a.recv(1, vec![0; len(round)]).start());
            assert_same(&got, &finish_asleep(&pair.a, send));
        }
        return;
    }
    let ping = || {
        let mut rng = Rng::with_seed(1);
        for round in 0..600 {
            pause(&mut rng, 7);
            let sent = finish_asleep(&pair.a, pair.ab.send(1, pattern(round, len(round))).start());
            assert_same(
                &finish_asleep(&pair.a, pair.a.recv(2, vec![0; sent.len()]).start()),
                &sent,
            );
        }
    };
    pair.duet(ping, || {
        for round in 0..600 {
            let got = finish_asleep(&pair.b, pair.b.recv(1, vec![0; len(round)]).start());
            finish_asleep(&pair.b, pair.ba.send(2, got).start());
        }
    });
}

fn blocking_calls_wake_from_their_sleep(route: Route) {
    let pair = Pair::multi(route, &[]);
    let side = |worker: &Worker<_>, endpoint: &ucp::Endpoint<_>, own: u64| {
        let (mut rng, mut buffer) = (Rng::with_seed(own), vec![0; 1 << 18]);
        for turn in 0..300 {
            // Around the moment when the other side stops yielding and falls asleep.
            pause(&mut rng, 11);
            if turn % 2 == own {
                let len = random_size(&mut rng, 18);
                endpoint
                    .send_sync(turn, &buffer[..len])
                    .timeout(PATIENCE)
                    .blocking()
                    .unwrap();
            } else {
                worker
                    .recv(turn, &mut buffer)
                    .timeout(PATIENCE)
                    .blocking()
                    .unwrap();
            }
        }
    };
    pair.duet(|| side(&pair.a, &pair.ab, 0), || side(&pair.b, &pair.ba, 1));
}

fn an_operation_started_after_arming_wakes_the_descriptor(route: Route) {
    let pair = Pair::new(route);
    let arm = || until(|| pair.a.progress() == 0 && pair.a.arm());
    arm();
    let late = pair
        .a
        .recv(9, ())
        .timeout(Duration::from_millis(20))
        .start();
    sleep_on(&pair.a);
    assert_eq!(status(late.wait()), Err(Status::TimedOut));

    let receives = [0; 3].map(|_| pair.b.recv(1, vec![0; 8]).start());
    arm();
    let sends = [0; 3].map(|_| pair.ab.send(1, "a burst").start());
    if route == Route::ToSelf || sends.iter().any(|send| !send.is_done()) {
        sleep_on(&pair.a);
    }
    for receive in receives {
        assert_eq!(pair.finish(receive).unwrap().bytes(), b"a burst");
    }
}

fn idle_waiters_use_under_one_percent_of_a_core(route: Route) {
    const IDLE: Duration = Duration::from_millis(600);
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    alone(|| {
        let pair = Pair::multi(route, &[]);
        pair.exchange(1 << 20);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()
            .unwrap();
        let receive = |tag| pair.b.recv(tag, ());
        thread::scope(|scope| {
            // Every way of waiting, on one worker, so that none may keep waking another.
            scope.spawn(|| receive(0).blocking().unwrap());
            scope.spawn(|| pair.b.claim(1).blocking());
            scope.spawn(|| pollster::block_on(receive(2).start()).unwrap());
            scope.spawn(|| pollster::block_on(receive(3).start()).unwrap());
            scope.spawn(|| {
                runtime.block_on(async {
                    pair.a.use_tokio().unwrap();
                    pair.a.recv(4, ()).await.unwrap()
                })
            });
            let quiet = (0..3).any(|_| {
                thread::sleep(Duration::from_millis(50));
                let before = used();
                thread::sleep(IDLE);
                used() - before < IDLE / 100
            });
            (0..4).for_each(|tag| _ = pair.ab.send(tag, ()).blocking().unwrap());
            pair.ba.send(4, ()).blocking().unwrap();
            assert!(quiet);
        });
    });
}

fn no_signal_is_lost() {
    let worker = Route::Shm.worker();
    let (signal, sent, seen) = (worker.signal(), AtomicU64::new(0), AtomicU64::new(0));
    // One that is sent early waits, even while a blocking call sleeps.
    signal.send();
    let _ = worker
        .recv(1, ())
        .timeout(Duration::from_millis(5))
        .blocking();
    while worker.progress() > 0 {}
    assert!(!worker.arm());

    thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = Rng::with_seed(1);
            for round in 1..=1000 {
                pause(&mut rng, 10);
                sent.store(round, SeqCst);
                signal.send();
                until(|| seen.load(SeqCst) == round);
            }
        });
        for round in 1..=1000 {
            while sent.load(SeqCst) < round {
                if round % 2 == 0 {
                    assert!(worker.wait(Some(PATIENCE)));
                } else if worker.progress() == 0 && worker.arm() {
                    sleep_on(&worker);
                }
            }
            seen.store(round, SeqCst);
        }
    });
}

fn a_wait_times_out() {
    let worker = Route::Tcp4.worker();
    let (start, timeout) = (Instant::now(), Duration::from_millis(10));
    assert!(!worker.wait(Some(Duration::ZERO)));
    assert!(!worker.wait(Some(timeout)));
    assert!(start.elapsed() >= timeout);
    assert_eq!(worker.probe(1).blocking_for(timeout), None);
}
