//! Peers in other processes, and their deaths.

use std::time::{Duration, Instant};

use fastrand::Rng;
use ucp::{Access, Atomic, Delivery, Endpoint, Match, Status, Worker};

use crate::harness::*;

between_workers!(
    processes_exchange_messages_and_memory,
    a_death_ends_every_kind_of_request,
    a_death_at_any_moment_delivers_no_half_message,
    a_completed_send_outlives_its_process,
    a_death_wakes_a_sleeper,
    a_dead_address_is_an_error,
);

const KEY: u64 = 1 << 40;
const LEN: usize = 1 << 20;

/// Gives the parent a key to a new region.
fn share(worker: &Worker, endpoint: &Endpoint, mapped: bool) -> Target {
    let target = Target::new(worker.context(), mapped, LEN, Access::ReadWrite);
    endpoint.send(KEY, target.region.key()).blocking().unwrap();
    target
}

fn receive_key(worker: &Worker, endpoint: &Endpoint) -> ucp::RemoteKey {
    let packed = worker.recv(KEY, vec![0; 4096]).start().wait().unwrap();
    endpoint.unpack_key(packed.bytes()).unwrap()
}

fn serve(worker: &Worker) -> ! {
    loop {
        worker.wait(None);
    }
}

fn processes_exchange_messages_and_memory(route: Route) {
    let worker = route.worker();
    if let Some(parent) = parent(&worker.address()) {
        let (endpoint, mut buffer) = (worker.connect(&parent).unwrap(), vec![0; 4 << 20]);
        for _ in sizes() {
            let len = worker.recv(1, &mut buffer).blocking().unwrap().len;
            endpoint.send(2, &buffer[..len]).blocking().unwrap();
        }
        for mapped in [false, true] {
            let target = share(&worker, &endpoint, mapped);
            worker.recv(3, ()).blocking().unwrap();
            assert_same(&contents(&target.region), &pattern(3, LEN));
            endpoint.send(4, ()).blocking().unwrap();
            worker.recv(5, ()).blocking().unwrap();
        }
        return;
    }
    let mut child = Child::spawn(&worker.address());
    let endpoint = worker.connect(&child.address).unwrap();
    for len in sizes() {
        let back = worker.recv(2, vec![0; len]).start();
        endpoint.send(1, pattern(1, len)).blocking().unwrap();
        assert_same(back.wait().unwrap().bytes(), &pattern(1, len));
    }
    for _ in 0..2 {
        let key = receive_key(&worker, &endpoint);
        endpoint
            .put_notify(pattern(3, LEN), &key, 0, 3)
            .blocking()
            .unwrap();
        worker.recv(4, ()).blocking().unwrap();
        let got = endpoint.get(vec![0; LEN], &key, 0).start().wait().unwrap();
        assert_same(&got.buffer, &pattern(3, LEN));
        endpoint.send(5, ()).blocking().unwrap();
    }
    until(|| (worker.progress(), child.passed().is_some()).1);
    assert_eq!(child.passed(), Some(true));
}

fn a_death_ends_every_kind_of_request(route: Route) {
    let worker = route.worker();
    if let Some(parent) = parent(&worker.address()) {
        let endpoint = worker.connect(&parent).unwrap();
        let _offer = endpoint.send(9, vec![1; 64 << 20]).start();
        let _target = share(&worker, &endpoint, true);
        loop {
            std::thread::park();
        }
    }
    let mut child = Child::spawn(&worker.address());
    let endpoint = worker.connect(&child.address).unwrap();
    let key = receive_key(&worker, &endpoint);
    let offered = worker.claim(9).blocking();
    let bystander = worker.recv(77, vec![0; 8]).start();
    let with_buffers = [
        endpoint.send(1, vec![1; 64 << 20]).start(),
        endpoint.send_sync(2, vec![2; 8]).start(),
        endpoint
            .send_active_as(1, b"h", vec![3; LEN], Delivery::Rendezvous)
            .start(),
        endpoint.stream_recv(vec![0; 8]).start(),
    ];
    let without = [
        endpoint.atomic_fetch(Atomic::Add(1_u64), &key, 0).start(),
        endpoint.flush().start(),
    ];
    worker.progress();
    child.kill();

    let reset = Err(route.death());
    assert_eq!(
        with_buffers.map(|request| status(request.wait())),
        [reset; 4]
    );
    assert_eq!(status(without.into_iter().next().unwrap().wait()), reset);
    assert_eq!(endpoint.ended().blocking(), route.death());
    assert_eq!(status(offered.recv(vec![0; 64 << 20]).blocking()), reset);
    assert_eq!(status(endpoint.send(1, "late").blocking()), reset);
    assert_eq!(status(endpoint.put("late", &key, 0).blocking()), reset);
    assert_eq!(status(endpoint.flush().blocking()), reset);
    assert!(!bystander.is_done());
    worker.flush().blocking().unwrap();
    endpoint.close().blocking().unwrap();
}

fn a_death_at_any_moment_delivers_no_half_message(route: Route) {
    let len = |tag| random_size(&mut Rng::with_seed(tag), 21);
    let worker = route.worker();
    if let Some(parent) = parent(&worker.address()) {
        let endpoint = worker.connect(&parent).unwrap();
        for tag in 0.. {
            let receive = worker.recv(Match::ANY, vec![0; 1 << 21]).start();
            endpoint
                .send(tag, pattern(tag, len(tag)))
                .blocking()
                .unwrap();
            receive.wait().unwrap();
        }
    }
    // One worker survives them all.
    let mut rng = Rng::with_seed(route.seed());
    // Without a card, it takes seconds to notice each.
    let is_soft = matches!(route, Route::Rc(Fabric::Guest));
    let deaths = if is_soft || (route.is_rdma() && !route.has_cards()) {
        3
    } else {
        12
    };
    for _ in 0..deaths {
        let mut child = Child::spawn(&worker.address());
        let endpoint = worker.connect(&child.address).unwrap();
        let moment = Instant::now() + Duration::from_micros(random_size(&mut rng, 16) as u64);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(moment.saturating_duration_since(Instant::now()));
                child.kill();
            });
            for tag in 0.. {
                let receive = worker.recv(tag, vec![0; len(tag)]).start();
                let sent = endpoint.send(tag, pattern(tag, len(tag))).blocking();
                until(|| {
                    worker.progress();
                    receive.is_done() || endpoint.ended().now().is_some()
                });
                receive.cancel();
                match receive.wait() {
                    Ok(got) => assert_same(got.bytes(), &pattern(tag, len(tag))),
                    Err(_) => break,
                }
                if sent.is_err() {
                    break;
                }
            }
        });
        let cause = endpoint.ended().blocking();
        assert!(
            [route.death(), Status::Unreachable].contains(&cause),
            "{cause}"
        );
        // What the child sent last is whole too.
        while worker.wait(Some(Duration::from_millis(2))) {}
        while let Some(claimed) = worker.claim(Match::ANY).now() {
            if let Ok(got) = claimed.recv(vec![0; 1 << 21]).start().wait() {
                assert_same(got.bytes(), &pattern(got.tag, len(got.tag)));
            }
        }
    }
}

fn a_completed_send_outlives_its_process(route: Route) {
    let worker = route.worker();
    if let Some(parent) = parent(&worker.address()) {
        let endpoint = worker.connect(&parent).unwrap();
        for tag in 0..300 {
            endpoint.send(tag, pattern(tag, 500)).blocking().unwrap();
        }
        std::process::exit(0);
    }
    let mut child = Child::spawn(&worker.address());
    until(|| (worker.progress(), child.passed().is_some()).1);
    for tag in 0..300 {
        let got = worker
            .recv(tag, vec![0; 500])
            .timeout(PATIENCE)
            .start()
            .wait();
        assert_same(got.unwrap().bytes(), &pattern(tag, 500));
    }
}

fn a_death_wakes_a_sleeper(route: Route) {
    let worker = route.worker();
    if parent(&worker.address()).is_some() {
        serve(&worker);
    }
    let mut child = Child::spawn(&worker.address());
    let endpoint = worker.connect(&child.address).unwrap();
    endpoint.send(1, "hello").start().detach();
    endpoint.flush().blocking().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(50));
            child.kill();
        });
        let send = endpoint.send_sync(1, "anyone?").blocking();
        assert_eq!(status(send), Err(route.death()));
    });
}

fn a_dead_address_is_an_error(route: Route) {
    let (worker, gone) = (route.worker(), route.worker().address());
    let outcome = worker.connect(&gone).map_err(|error| error.status());
    let outcome = outcome.and_then(|endpoint| status(endpoint.send_sync(1, "hello").blocking()));
    assert_eq!(outcome, Err(Status::Unreachable));
}
