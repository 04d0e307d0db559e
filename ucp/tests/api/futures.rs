//! Awaiting, on Tokio and on a plain executor.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use ucp::{Endpoint, Mode, Status, Worker};

use crate::harness::*;

on_every_route!(
    tokio_tasks_share_workers,
    a_driver_wakes_only_the_task_concerned,
    futures_carry_on_when_the_driver_goes,
    a_neglected_future_holds_up_no_other,
);
between_workers!(single_workers_await_on_a_plain_executor);
once!(a_deadline_wakes_a_task, a_worker_outlives_its_runtime);

fn runtime() -> Runtime {
    Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .unwrap()
}

async fn ping<M: Mode>(worker: &Worker<M>, endpoint: &Endpoint<M>, tag: u64, rounds: usize) {
    for (round, len) in sizes().step_by(7).cycle().take(rounds).enumerate() {
        if round % 8 == 0 {
            // Long enough for the other side to fall asleep.
            thread::sleep(Duration::from_micros(300));
        }
        let sent = endpoint.send(tag, pattern(tag, len)).await.unwrap();
        assert_same(
            worker.recv(!tag, vec![0; len]).await.unwrap().bytes(),
            &sent.buffer,
        );
    }
}

async fn pong<M: Mode>(worker: &Worker<M>, endpoint: &Endpoint<M>, tag: u64, rounds: usize) {
    for _ in 0..rounds {
        let claimed = worker.claim(tag).await;
        let buffer = vec![0; claimed.envelope().len];
        let got = claimed.recv(buffer).await.unwrap();
        endpoint.send(!tag, got.buffer).await.unwrap();
    }
}

fn single_workers_await_on_a_plain_executor(route: Route) {
    let worker = route.worker();
    let listener = worker.listen(route.socket()).unwrap();
    let address = listener.local_addr();
    let client = thread::spawn(move || {
        let worker = route.worker();
        let endpoint = worker.dial(address).unwrap();
        pollster::block_on(ping(&worker, &endpoint, 1, 300));
    });
    pollster::block_on(async {
        let endpoint = worker.accept(listener.incoming().await.unwrap()).unwrap();
        pong(&worker, &endpoint, 1, 300).await;
        assert_eq!(endpoint.ended().await, Status::ConnectionReset);
    });
    client.join().unwrap();
}

fn tokio_tasks_share_workers(route: Route) {
    for driven in [false, true] {
        let pair = Arc::new(Pair::multi(route, &[]));
        runtime().block_on(async {
            for worker in [&pair.a, &pair.b] {
                worker.use_tokio().unwrap();
                if driven {
                    tokio::spawn(worker.run());
                }
            }
            let mut tasks = tokio::task::JoinSet::new();
            for tag in 0..6 {
                let (left, right) = (pair.clone(), pair.clone());
                tasks.spawn(async move { ping(&left.a, &left.ab, tag, 24).await });
                tasks.spawn(async move { pong(&right.b, &right.ba, tag, 24).await });
            }
            tasks.join_all().await;
        });
    }
}

fn a_driver_wakes_only_the_task_concerned(route: Route) {
    let pair = Pair::multi(route, &[]);
    let polls = Arc::new(AtomicUsize::new(0));
    Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(async {
            pair.b.use_tokio().unwrap();
            let driver = tokio::spawn(pair.b.run());
            tokio::task::yield_now().await;
            let task = |tag| {
                let (mut receive, polls) = (pair.b.recv(tag, ()).start(), polls.clone());
                tokio::spawn(poll_fn(move |task| {
                    polls.fetch_add(1, SeqCst);
                    Pin::new(&mut receive).poll(task)
                }))
            };
            for (tag, task) in (0..).zip((0..200).map(task).collect::<Vec<_>>()) {
                pair.ab.send(tag, ()).await.unwrap();
                task.await.unwrap().unwrap();
            }
            drop(pair);
            driver.await.unwrap();
        });
    assert!(polls.load(SeqCst) <= 2 * 200);
}

fn futures_carry_on_when_the_driver_goes(route: Route) {
    let pair = Pair::multi(route, &[]);
    runtime().block_on(async {
        let driver = tokio::spawn(pair.b.run());
        tokio::time::sleep(Duration::from_millis(10)).await;
        let receive = tokio::spawn(pair.b.recv(1, vec![0; 4]).start());
        tokio::time::sleep(Duration::from_millis(10)).await;
        driver.abort();
        driver.await.unwrap_err();
        pair.ab.send(1, "late").await.unwrap();
        assert_eq!(receive.await.unwrap().unwrap().bytes(), b"late");
    });
}

fn a_neglected_future_holds_up_no_other(route: Route) {
    let pair = Pair::multi(route, &[]);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pollster::block_on(pair.b.recv(1, vec![0; 4])));
        thread::sleep(Duration::from_millis(10));
        // It is the last to arm the worker, and is never polled again.
        let mut neglected = pin!(pair.b.recv(2, ()).start());
        pair.b.progress();
        assert!(
            neglected
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        thread::sleep(Duration::from_millis(10));
        pair.ab.send(1, "seen").blocking().unwrap();
        assert_eq!(waiter.join().unwrap().unwrap().bytes(), b"seen");
    });
}

fn a_deadline_wakes_a_task() {
    let worker = Route::Shm.worker();
    for _ in 0..3 {
        let late = pollster::block_on(worker.recv(1, ()).timeout(Duration::from_millis(10)));
        assert_eq!(status(late), Err(Status::TimedOut));
    }
}

fn a_worker_outlives_its_runtime() {
    let worker = Route::Shm.worker();
    runtime().block_on(async { worker.use_tokio().unwrap() });
    let late = pollster::block_on(worker.recv(1, ()).timeout(Duration::from_millis(10)));
    assert_eq!(status(late), Err(Status::TimedOut));
}
