//! The process around a worker: forks, exits, stops, signals, and the system's limits.

// Calls `fork` and `_exit`.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::time::Duration;
use std::{iter, thread};

use rustix::process::{
    Pid, Resource, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};
use ucp::{Access, MemoryType, Status, Worker};

use crate::harness::*;

// The stand-in's cards do not survive a fork.
on_routes!(
    [cma = Cma, shm = Shm, tcp4 = Tcp4, tcp6 = Tcp6,
        #[ignore = "needs the RDMA guest"] guest_rc = Rc(Guest),
        #[ignore = "needs the RDMA guest"] guest_ud = Ud(Guest)]
    a_forked_child_does_not_hide_its_parents_death,
    a_forked_child_tidies_up_and_opens_its_own_context,
);
// A card reads on while its owner is stopped.
on_routes!(
    [cma = Cma, shm = Shm, tcp4 = Tcp4, tcp6 = Tcp6]
    a_worker_is_dropped_while_its_peer_is_stopped
);
between_workers!(
    an_exit_loses_no_completed_send_to_a_late_receiver,
    signals_are_left_alone,
    running_out_of_descriptors_is_an_error_and_no_more,
    running_out_of_memory_is_an_error_and_no_more,
    a_limit_on_the_pool_holds_senders_back,
);

/// Runs `part` in a forked copy of this process, which then exits with 0 unless it has panicked.
fn fork(part: impl FnOnce()) -> Pid {
    // SAFETY: the process's other threads are asleep, and hold no lock.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(part));
        // SAFETY: ends the copy at once.
        unsafe { libc::_exit(outcome.is_err().into()) }
    })
}

/// Lowers a limit while `part` runs.
fn under_limit(resource: Resource, value: u64, part: impl FnOnce()) {
    let mut limit = getrlimit(resource);
    let before = limit.current.replace(value);
    setrlimit(resource, limit).unwrap();
    part();
    limit.current = before;
    setrlimit(resource, limit).unwrap();
}

fn own_status(field: &str) -> String {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    value.unwrap().trim().into()
}

fn a_forked_child_does_not_hide_its_parents_death(route: Route) {
    let worker = route.worker();
    if let Some(parent) = parent(&worker.address()) {
        let endpoint = worker.connect(&parent).unwrap();
        worker.recv(1, ()).blocking().unwrap();
        let heir = fork(|| thread::sleep(2 * PATIENCE)).as_raw_pid();
        let heir = heir.to_ne_bytes().to_vec();
        endpoint.send(2, heir).blocking().unwrap();
        loop {
            worker.wait(None);
        }
    }
    let mut child = Child::spawn(&worker.address());
    let endpoint = worker.connect(&child.address).unwrap();
    endpoint.send(1, ()).blocking().unwrap();
    let heir = worker.recv(2, vec![0; 4]).start().wait().unwrap().buffer;
    let heir = Pid::from_raw(i32::from_ne_bytes(heir.try_into().unwrap())).unwrap();
    child.kill();

    let ended = endpoint.ended().blocking_for(PATIENCE / 2);
    let again = worker.connect(&child.address).map_err(|it| it.status());
    let again = again.and_then(|it| status(it.send_sync(1, ()).timeout(PATIENCE / 2).blocking()));
    kill_process(heir, Signal::KILL).expect("it has outlived its parent");
    assert_eq!(ended, Some(route.death()));
    assert_eq!(again, Err(Status::Unreachable));
}

fn a_forked_child_tidies_up_and_opens_its_own_context(route: Route) {
    alone(|| {
        let (pair, len) = (Pair::new(route), 1 << 20);
        let (region, key) = pair.region(len, Access::ReadWrite);
        let offer = pair.ab.send(1, pattern(1, len)).start();
        pair.until(|| pair.b.probe(1).now().is_some());

        let mut inherited = Some((offer, region, pair));
        let child = fork(|| {
            drop(inherited.take());
            Pair::new(route).exchange(len);
        });
        let (_, exit) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(exit.exit_status(), Some(0));

        let (offer, region, pair) = inherited.unwrap();
        let got = pair.finish(pair.b.recv(1, vec![0; len]).start()).unwrap();
        assert_same(got.bytes(), &pair.finish(offer).unwrap().buffer);
        pair.finish(pair.ab.put(pattern(2, len), &key, 0).start())
            .unwrap();
        pair.finish(pair.ab.flush().start()).unwrap();
        assert_same(&contents(&region), &pattern(2, len));
        // Neither end has heard that the other has closed.
        pair.finish(pair.ab.stream_send("on").start()).unwrap();
        pair.finish(pair.ba.stream_recv(vec![0; 2]).start())
            .unwrap();
    });
}

fn an_exit_loses_no_completed_send_to_a_late_receiver(route: Route) {
    // Most of what is sent has to wait in the sender's kernel.
    let buffers = [("TCP_SNDBUF", "1m"), ("TCP_RCVBUF", "16k")];
    let worker = Worker::new(&route.context(&buffers)).unwrap();
    if let Some(parent) = parent(&worker.address()) {
        let endpoint = worker.connect(&parent).unwrap();
        worker.recv(1, ()).blocking().unwrap();
        for tag in 0..100 {
            endpoint.send(tag, pattern(tag, 1000)).blocking().unwrap();
        }
        std::process::exit(0);
    }
    let child = Child::spawn(&worker.address());
    let endpoint = worker.connect(&child.address).unwrap();
    endpoint.send_sync(1, ()).blocking().unwrap();
    thread::sleep(Duration::from_millis(300));
    endpoint.send(2, "never read").start().detach();
    for tag in 0..100 {
        let got = worker.recv(tag, vec![0; 1000]).timeout(PATIENCE).start();
        assert_same(got.wait().unwrap().bytes(), &pattern(tag, 1000));
    }
}

fn a_worker_is_dropped_while_its_peer_is_stopped(route: Route) {
    const LEN: usize = 64 << 20;
    let worker = route.worker();
    if let Some(parent) = parent(&worker.address()) {
        let (endpoint, payload) = (worker.connect(&parent).unwrap(), vec![1; LEN]);
        while endpoint.send(1, &payload).blocking().is_ok() {}
        return;
    }
    let mut child = Child::spawn(&worker.address());
    let endpoint = worker.connect(&child.address).unwrap();
    // Until the sender is caught in mid-message. With `cma`, it then has a chunk in hand.
    let receive = loop {
        worker.probe(1).blocking();
        let receive = thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(3));
                child.signal(Signal::STOP);
            });
            worker.recv(1, vec![0; LEN]).start()
        });
        while worker.wait(Some(Duration::from_millis(20))) {}
        if !receive.is_done() {
            break receive;
        }
        child.signal(Signal::CONT);
    };
    assert_eq!(endpoint.ended().now(), None, "stopped is not dead");
    drop(worker);

    let mut failed = receive.wait().unwrap_err();
    assert_eq!(failed.status, Status::Canceled);
    failed.buffer.fill(2);
    child.signal(Signal::CONT);
    until(|| child.passed().is_some());
    assert_same(&failed.buffer, &vec![2; LEN]);
}

fn signals_are_left_alone(route: Route) {
    alone(|| {
        let signals = || ["SigBlk:", "SigIgn:", "SigCgt:"].map(own_status);
        let before = signals();
        let pair = Pair::new(route);
        pair.exchange(1 << 20);
        let _listener = pair.a.listen(route.socket()).unwrap();
        assert_eq!(signals(), before);
    });
}

fn running_out_of_descriptors_is_an_error_and_no_more(route: Route) {
    alone(|| {
        // Another thread opens the first witness, and if late would take descriptors that are counted.
        let pair = Pair::with(route, &[("UD_MAX_WITNESSES", "0")]);
        let (context, address) = (pair.a.context(), pair.b.address());
        under_limit(Resource::Nofile, 64, || {
            let mut hoard: Vec<File> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
            let errors = [
                Worker::new(context).err(),
                pair.a.listen(route.socket()).err(),
                context.allocate(8, MemoryType::Host, Access::Read).err(),
            ];
            // A queue pair takes no descriptor.
            let connection = (!route.is_rdma()).then(|| pair.a.connect(&address).err());
            for error in errors.into_iter().chain(connection).map(Option::unwrap) {
                assert!(error.to_string().contains("ulimit -n"), "{error}");
            }
            pair.exchange(1 << 20);

            // Wherever they run out, nothing is left open.
            let all = hoard.len();
            while Worker::new(context).is_err() {
                hoard.pop();
            }
            // The thread that connects queue pairs lets go of a worker a moment later.
            until(|| {
                hoard.extend(iter::from_fn(|| File::open("/dev/null").ok()));
                hoard.len() == all
            });
        });
        let endpoint = pair.a.connect(&address).unwrap();
        pair.finish(endpoint.send(1, "again").start()).unwrap();
        pair.finish(pair.b.recv(1, vec![0; 5]).start()).unwrap();
    });
}

fn running_out_of_memory_is_an_error_and_no_more(route: Route) {
    alone(|| {
        let pair = Pair::with(route, &[("RNDV_THRESH", "inf")]);
        let (huge, other) = (vec![0; 1 << 30], pair.a.connect(&pair.b.address()).unwrap());
        let used = own_status("VmSize:").replace(" kB", "").parse::<u64>();
        under_limit(Resource::As, (used.unwrap() << 10) + (256 << 20), || {
            let context = pair.b.context();
            let region = context.allocate(1 << 30, MemoryType::Host, Access::Read);
            assert_eq!(region.unwrap_err().status(), Status::NoMemory);
            // The receiver cannot hold it, and drops that connection alone.
            let send = pair.finish(other.send(1, huge).start());
            assert_eq!(status(send), Err(Status::ConnectionReset));
            pair.exchange(1 << 20);
        });
    });
}

fn a_limit_on_the_pool_holds_senders_back(route: Route) {
    let (pair, count) = (Pair::with(route, &[("MPOOL_LIMIT", "32m")]), scaled(12_000));
    let payload: std::sync::Arc<[u8]> = pattern(1, 4000).into();
    (0..count).for_each(|tag| pair.ab.send(tag, payload.clone()).start().detach());
    pair.until(|| pair.b.probe(count - 1).now().is_some());
    for tag in 0..count {
        let got = pair.finish(pair.b.recv(tag, vec![0; 4000]).start());
        assert_same(got.unwrap().bytes(), &payload);
    }
}
