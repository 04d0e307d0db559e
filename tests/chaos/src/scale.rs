//! Many ranks, many endpoints and many messages. The environment chooses the transports.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Barrier, OnceLock};
use std::time::{Duration, Instant};
use std::{hint, thread};

use ucp::{Address, Endpoint, Match, Worker};

use crate::noise;
use crate::process::{Order, Process, Report, enlist, report};
use crate::system::{self, PATIENCE, memory};

fn next_peer(worker: &Worker, orders: &Receiver<Order>) -> (u32, Endpoint) {
    let Ok(Order::Meet(id, address)) = orders.recv() else {
        panic!("no peer came");
    };
    let address = Address::from_bytes(&address).unwrap();
    (id, worker.connect(&address).unwrap())
}

pub fn ranks(count: u32) {
    let (sender, news) = mpsc::channel();
    let spawn = |id| Process::spawn(id, &[], &format!("rank {id} {count}"), sender.clone());
    let ranks: Vec<Process> = (0..count).map(spawn).collect();
    let round = || {
        let mut shared = 0.0;
        for _ in 0..count {
            match news.recv_timeout(5 * PATIENCE).expect("a rank hangs") {
                (id, Some(Report::Ready(address))) => {
                    (ranks.iter()).for_each(|rank| rank.order(Order::Meet(id, address.clone())))
                }
                (_, Some(Report::Done(memory))) => shared += memory,
                (id, _) => panic!("rank {id} has failed"),
            }
        }
        shared
    };
    // Their addresses, the end of the traffic, and their shares once nobody maps any more.
    let _ = (round(), round());
    ranks.iter().for_each(|rank| rank.order(Order::Audit));
    let shared = round();
    println!("{count} ranks all-to-all: {shared:.0} MiB of shared memory in all");
    assert!(shared < 1024.0);
}

/// Sends every rank more than its ring holds, in messages of 8 B to 256 KiB.
pub fn rank(id: u32, count: u32) {
    let worker = system::worker();
    let orders = enlist(&worker);
    let peers: Vec<_> = (0..count).map(|_| next_peer(&worker, &orders)).collect();
    for len in [8, 1000, 8000, 8000, 8000, 8000, 30_000, 256 << 10] {
        let tag = |sender| u64::from(sender) << 32 | len as u64;
        let payload = |tag, receiver| noise::at(tag + u64::from(receiver), len);
        let send = |(peer, to): &(u32, Endpoint)| to.send(tag(id), payload(tag(id), *peer)).start();
        let sends: Vec<_> = peers.iter().map(send).collect();
        let mut buffer = vec![0; len];
        for _ in 0..count {
            let any = Match::masked(tag(0), u32::MAX.into());
            let tag = worker.recv(any, &mut buffer).blocking().unwrap().tag;
            noise::check(&buffer, payload(tag, id), tag);
        }
        sends.into_iter().for_each(|send| _ = send.wait().unwrap());
    }
    report(Report::Done(0.0));
    orders.recv().unwrap();
    report(Report::Done(memory("Pss_Shmem")));
    orders.recv().unwrap();
}

pub fn endpoints(count: usize) {
    /// Clients at a time. The kernel ignores those that overflow its queue, and they time out.
    const DIALING: usize = 1000;
    let (server, client) = (system::worker(), system::worker());
    let (listener, start) = (server.listen("127.0.0.1:0").unwrap(), Instant::now());
    let (before, mut accepted) = (memory("Pss"), Vec::new());
    let dial = |index| {
        let endpoint = client.dial(listener.local_addr()).unwrap();
        let (payload, buffer) = (noise::at(index as u64, 100), vec![0; 100]);
        endpoint.stream_send(payload).start().detach();
        (endpoint.stream_recv_exact(buffer).start(), endpoint)
    };
    let (mut clients, mut served) = (Vec::new(), 0);
    while served < count {
        clients.extend((clients.len()..count.min(served + DIALING)).map(dial));
        served += (clients[served..].iter())
            .take_while(|(echo, _)| echo.is_done())
            .count();
        assert!(start.elapsed() < 5 * PATIENCE, "some endpoints hang");
        let _ = (server.progress(), client.progress());
        while let Some(incoming) = listener.incoming().now() {
            accepted.push(server.accept(incoming.unwrap()).unwrap());
        }
        while let Some(endpoint) = server.stream_ready().now() {
            let got = endpoint.stream_recv(vec![0; 100]).start().wait().unwrap();
            endpoint.stream_send(got.bytes().to_vec()).start().detach();
        }
    }
    let (time, each) = (
        start.elapsed(),
        (memory("Pss") - before) * 512.0 / count as f64,
    );
    let transport = accepted[0].transports()[0];
    assert!(accepted.len() == count && accepted.iter().all(|it| it.ended().now().is_none()));
    for (index, (echo, _)) in (0..).zip(clients) {
        noise::check(echo.wait().unwrap().bytes(), noise::at(index, 100), index);
    }
    println!(
        "{count} {transport} endpoints on one worker: {time:.2?} to connect and echo, {each:.1} KiB each"
    );
}

/// The same pair is timed in turns without and with the idle endpoints.
pub fn idle(count: usize) {
    const ROUNDS: usize = 9;
    let (addresses, barrier) = ([(); 2].map(|()| OnceLock::new()), Barrier::new(2));
    let side = |side: usize| {
        let worker = system::worker();
        addresses[side].set(worker.address()).unwrap();
        let connect = |_| {
            let endpoint = worker.connect(addresses[1 - side].wait()).unwrap();
            endpoint.stream_send("x").blocking().unwrap();
            endpoint.stream_recv(&mut [0]).blocking().unwrap();
            endpoint
        };
        let active = connect(0);
        let round = |_| {
            let alone = latency(&worker, &active, side);
            let others: Vec<_> = (0..count).map(connect).collect();
            let crowded = latency(&worker, &active, side);
            barrier.wait();
            others.iter().for_each(Endpoint::abort);
            [alone, crowded, crowded / alone]
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        (active.transports()[0], rounds)
    };
    let (transport, rounds) = thread::scope(|scope| (scope.spawn(|| side(1)), side(0)).1);
    let [alone, crowded, ratio] = [0, 1, 2].map(|at| median(rounds.iter().map(|it| it[at])));
    println!(
        "{transport}, 8 B one way: {alone:.3} µs alone, {crowded:.3} µs beside {count} idle endpoints, ratio {ratio:.3}"
    );
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Half a round trip in microseconds: the median over 100 ms of batches. Tag 1 ends it.
fn latency(worker: &Worker, endpoint: &Endpoint, side: usize) -> f64 {
    const BATCH: u32 = 100;
    let mut buffer = vec![0; 8];
    let mut receive = || {
        let request = worker.recv(Match::ANY, std::mem::take(&mut buffer)).start();
        while !request.is_done() {
            worker.progress();
            hint::spin_loop();
        }
        let done = request.wait().unwrap();
        buffer = done.buffer;
        done.tag
    };
    let send = |tag| _ = endpoint.send(tag, &[0; 8]).blocking().unwrap();
    if side == 1 {
        while receive() == 0 {
            send(0);
        }
        return 0.0;
    }
    let (start, mut batches) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_millis(100) {
        let batch = Instant::now();
        (0..BATCH).for_each(|_| _ = (send(0), receive()));
        batches.push(batch.elapsed().as_secs_f64() * 1e6 / f64::from(2 * BATCH));
    }
    send(1);
    median(batches.into_iter())
}

/// 500,000 of these are 1.5 GiB.
const FLOOD_LEN: usize = 3222;

pub fn flood(count: u64) {
    let (worker, (sender, news)) = (system::worker(), mpsc::channel());
    let flooder = Process::spawn(0, &[], &format!("flooder {count}"), sender);
    let (before, address) = (memory("Pss"), worker.address().as_bytes().into());
    flooder.order(Order::Meet(0, address));
    let last = worker.probe(count - 1).blocking_for(5 * PATIENCE);
    assert!(last.is_some(), "the last message never came");
    let (held, mut buffer) = (memory("Pss") - before, [0; FLOOD_LEN]);
    let in_order = (0..count - 1).map(|tag| (tag, Match::ANY));
    for (tag, wanted) in [(count - 1, (count - 1).into())]
        .into_iter()
        .chain(in_order)
    {
        assert_eq!(
            worker.recv(wanted, &mut buffer).blocking().unwrap().tag,
            tag
        );
        noise::check(&buffer, noise::at(tag, FLOOD_LEN), tag);
    }
    while !matches!(news.try_recv(), Ok((_, Some(Report::Done(_))))) {
        worker.wait(Some(Duration::from_millis(1)));
    }
    let sent = (count as usize * FLOOD_LEN) >> 20;
    println!(
        "{count} unreceived messages of {sent} MiB in all: the receiver grew by {held:.0} MiB"
    );
}

pub fn flooder(count: u64) {
    let worker = system::worker();
    let (_, endpoint) = next_peer(&worker, &enlist(&worker));
    let send = |tag| endpoint.send(tag, noise::at(tag, FLOOD_LEN)).start();
    let sends: Vec<_> = (0..count).map(send).collect();
    sends.into_iter().for_each(|send| _ = send.wait().unwrap());
    report(Report::Done(0.0));
}
