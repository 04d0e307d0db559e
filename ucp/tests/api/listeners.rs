//! Connecting by socket address, and the ways in which a connection ends.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::{fs, thread};

use ucp::{Access, Incoming, Listener, Status, Worker};

use crate::harness::*;

with_fabrics!(
    [cma = Cma, shm = Shm, tcp4 = Tcp4, tcp6 = Tcp6,
        #[ignore = "needs the RDMA guest"] rdma_cm_guest = RdmaCm]
    a_dialed_pair_carries_everything,
    messages_sent_before_the_accept_arrive,
    another_thread_accepts_on_its_own_worker,
    a_client_learns_that_it_was_turned_away,
);
between_workers!(
    a_graceful_close_delivers_first,
    a_forced_close_cancels_and_resets,
    the_last_clone_closes_in_the_background,
    a_closed_pair_connects_again,
);
on_routes!([tcp4 = Tcp4, tcp6 = Tcp6] tcp_stays_on_the_one_connection, strangers_do_not_stop_a_listener);
once!(
    a_local_pair_moves_to_shared_memory,
    a_worker_dials_itself,
    bad_socket_addresses_are_explained
);

pub fn next_client(listener: &Listener, workers: [&Worker; 2]) -> Incoming {
    let mut client = None;
    until(|| {
        workers.iter().for_each(|worker| _ = worker.progress());
        client = listener.incoming().now();
        client.is_some()
    });
    client.unwrap().unwrap()
}

fn dialed(route: Route) -> (Pair, Listener) {
    dial(route.worker(), route.worker(), route.socket())
}

/// `a` is the client.
pub fn dial(a: Worker, b: Worker, socket: SocketAddr) -> (Pair, Listener) {
    let (a, b) = (Arc::<Worker>::from(a), Arc::<Worker>::from(b));
    let listener = b.listen(socket).unwrap();
    let ab = a.dial(listener.local_addr()).unwrap();
    let ba = b.accept(next_client(&listener, [&a, &b])).unwrap();
    let pair = Pair { ab, ba, b, a };
    pair.finish(pair.ab.flush().start()).unwrap();
    (pair, listener)
}

pub fn use_every_protocol(pair: &Pair) {
    sizes().step_by(5).for_each(|len| pair.exchange(len));
    pair.ba.stream_send(pattern(1, 1 << 20)).start().detach();
    let got = pair
        .finish(pair.ab.stream_recv_exact(vec![0; 1 << 20]).start())
        .unwrap();
    for mapped in [false, true] {
        let (target, key) = pair.target(mapped, 1 << 20, Access::ReadWrite);
        pair.finish(pair.ab.put(got.buffer.clone(), &key, 0).start())
            .unwrap();
        pair.finish(pair.ab.flush().start()).unwrap();
        assert_same(&contents(&target.region), &pattern(1, 1 << 20));
    }
}

fn a_dialed_pair_carries_everything(route: Route) {
    let (pair, listener) = dialed(route);
    assert_eq!(pair.ab.peer_addr(), Some(listener.local_addr()));
    // Over the guest's cable the client has an address of its own.
    let client = pair.ba.peer_addr().unwrap().ip();
    assert_eq!(client == listener.local_addr().ip(), route != Route::RdmaCm);
    drop(listener);
    use_every_protocol(&pair);
    assert_eq!(
        [pair.ab.transports()[0], pair.ba.transports()[0]],
        [route.lane(); 2]
    );
}

/// The local and remote ports of this process's established connections.
fn connections() -> Vec<(u16, u16)> {
    let links = fs::read_dir("/proc/self/fd").unwrap();
    let open: BTreeSet<_> = links
        .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok())
        .collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")));
    let port =
        |address: &str| u16::from_str_radix(address.rsplit(':').next().unwrap(), 16).unwrap();
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let ours = open.contains(std::path::Path::new(&format!("socket:[{}]", fields[9])));
        (ours && fields[3] == "01").then(|| (port(fields[1]), port(fields[2])))
    };
    let found: BTreeSet<_> = tables
        .iter()
        .flatten()
        .flat_map(|it| it.lines())
        .filter_map(parse)
        .collect();
    found.into_iter().collect()
}

fn tcp_stays_on_the_one_connection(route: Route) {
    alone(|| {
        let (pair, listener) = dialed(route);
        use_every_protocol(&pair);
        let (server, client) = (
            listener.local_addr().port(),
            pair.ba.peer_addr().unwrap().port(),
        );
        let mut expected = [(server, client), (client, server)];
        expected.sort_unstable();
        assert_eq!(connections(), expected);
    });
}

fn messages_sent_before_the_accept_arrive(route: Route) {
    let (client, server) = (route.worker(), route.worker());
    let listener = server.listen(route.socket()).unwrap();
    let endpoint = client.dial(listener.local_addr()).unwrap();
    let lens = [8, 1 << 20, 0, 20_000];
    let sends = lens.map(|len| endpoint.send(1, pattern(1, len)).start());
    let flush = endpoint.flush().start();
    let incoming = next_client(&listener, [&client, &server]);
    (0..1000).for_each(|_| _ = client.progress() + server.progress());
    assert!(!flush.is_done() && server.probe(1).now().is_none());

    let accepted = server.accept(incoming).unwrap();
    accepted.send(2, "welcome").start().detach();
    let welcome = client.recv(2, vec![0; 7]).start();
    let receives = lens.map(|len| server.recv(1, vec![0; len]).start());
    until(|| {
        let _ = client.progress() + server.progress();
        sends
            .iter()
            .chain(&receives)
            .chain([&welcome])
            .all(|request| request.is_done())
    });
    assert_eq!(welcome.wait().unwrap().bytes(), b"welcome");
    for (send, receive) in sends.into_iter().zip(receives) {
        assert_same(
            receive.wait().unwrap().bytes(),
            &send.wait().unwrap().buffer,
        );
    }
    flush.wait().unwrap();
}

fn another_thread_accepts_on_its_own_worker(route: Route) {
    let front = route.worker();
    let listener = front.listen(route.socket()).unwrap();
    let address = listener.local_addr();
    thread::scope(|scope| {
        for number in 0..4 {
            scope.spawn(move || {
                let worker = route.worker();
                let endpoint = worker.dial(address).unwrap();
                endpoint
                    .send(1, pattern(number, 200_000))
                    .blocking()
                    .unwrap();
                let back = worker.recv(2, vec![0; 200_000]).start().wait().unwrap();
                assert_same(back.bytes(), &pattern(number, 200_000));
                endpoint.close().blocking().unwrap();
            });
        }
        for _ in 0..4 {
            let (client, context) = (
                listener.incoming().blocking().unwrap(),
                front.context().clone(),
            );
            scope.spawn(move || {
                let worker = Worker::new(&context).unwrap();
                let endpoint = worker.accept(client).unwrap();
                let got = worker.recv(1, vec![0; 200_000]).start().wait().unwrap();
                endpoint.send(2, got.buffer).blocking().unwrap();
                assert_eq!(endpoint.ended().blocking(), Status::ConnectionReset);
            });
        }
    });
}

fn a_client_learns_that_it_was_turned_away(route: Route) {
    let (client, server) = (route.worker(), route.worker());
    let listener = server.listen(route.socket()).unwrap();
    let address = listener.local_addr();
    let attempt = |answer: &dyn Fn()| {
        let endpoint = client.dial(address).unwrap();
        let send = endpoint.send(1, "let me in").start();
        answer();
        until(|| (client.progress() + server.progress(), send.is_done()).1);
        let cause = send.wait().unwrap_err().status;
        assert_eq!(endpoint.ended().blocking(), cause);
        cause
    };
    let next = || next_client(&listener, [&client, &server]);
    assert_eq!(attempt(&|| listener.reject(next())), Status::Rejected);
    assert_eq!(attempt(&|| _ = next()), Status::ConnectionReset);
    assert_eq!(server.probe(1).now(), None);
    drop(listener);
    assert_eq!(attempt(&|| ()), Status::Unreachable);
}

fn both_kinds_of_pair(route: Route) -> [Pair; 2] {
    [Pair::new(route), dialed(route).0]
}

fn a_graceful_close_delivers_first(route: Route) {
    for pair in both_kinds_of_pair(route) {
        let (target, key) = pair.target(true, 1 << 20, Access::Write);
        pair.ab.put(pattern(9, 1 << 20), &key, 0).start().detach();
        let sends = [8, 4 << 20, 30_000].map(|len| pair.ab.send(1, pattern(1, len)).start());
        let close = pair.ab.close().start();
        assert_eq!(
            status(pair.ab.send(1, "late").blocking()),
            Err(Status::Closed)
        );
        pair.settle();
        for send in sends {
            let got = pair
                .finish(pair.b.recv(1, vec![0; 4 << 20]).start())
                .unwrap();
            assert_same(got.bytes(), &pair.finish(send).unwrap().buffer);
        }
        pair.finish(close).unwrap();
        assert_same(&contents(&target.region), &pattern(9, 1 << 20));
        assert_eq!(pair.ab.ended().now(), Some(Status::Closed));
    }
    let (pair, _listener) = dialed(route);
    let closes = [pair.ab.close().start(), pair.ba.close().start()];
    assert_eq!(closes.map(|close| status(pair.finish(close))), [Ok(()); 2]);
}

fn a_forced_close_cancels_and_resets(route: Route) {
    for pair in both_kinds_of_pair(route) {
        let ours = pair.ab.send_sync(1, vec![1; 1 << 20]).start();
        let theirs = pair.ba.send_sync(2, vec![2; 8]).start();
        pair.settle();
        pair.ab.abort();
        assert_eq!(status(ours.wait()), Err(Status::Canceled));
        assert_eq!(status(theirs.wait()), Err(Status::ConnectionReset));
        assert_eq!(pair.ba.ended().blocking(), Status::ConnectionReset);
        assert_eq!(status(pair.ab.send(1, ()).blocking()), Err(Status::Closed));
    }
}

fn the_last_clone_closes_in_the_background(route: Route) {
    let (Pair { ab, ba, b, a }, _listener) = dialed(route);
    let clone = ab.clone();
    drop(ab);
    let send = clone.send(1, pattern(1, 4 << 20)).start();
    drop(clone);
    (0..1000).for_each(|_| _ = a.progress() + b.progress());
    let receive = b.recv(1, vec![0; 4 << 20]).start();
    until(|| {
        (
            a.progress() + b.progress(),
            receive.is_done() && ba.ended().now().is_some(),
        )
            .1
    });
    assert_same(
        receive.wait().unwrap().bytes(),
        &send.wait().unwrap().buffer,
    );
}

fn a_closed_pair_connects_again(route: Route) {
    let mut pair = Pair::new(route);
    for round in 0..20 {
        match round % 2 {
            0 => drop(pair.finish(pair.ab.close().start()).unwrap()),
            _ => pair.ab.abort(),
        }
        pair.ab = pair.a.connect(&pair.b.address()).unwrap();
        pair.exchange(round * 5000);
    }
}

fn strangers_do_not_stop_a_listener(route: Route) {
    let (pair, listener) = dialed(route);
    let strangers = [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &pattern(1, 5000)].map(|bytes| {
        let mut stream = TcpStream::connect(listener.local_addr()).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    });
    pair.settle();
    assert!(listener.incoming().now().is_none());
    let _second = pair.a.dial(listener.local_addr()).unwrap();
    let client = next_client(&listener, [&pair.a, &pair.b]);
    assert!(
        strangers
            .iter()
            .all(|stream| stream.local_addr().unwrap() != client.peer_addr())
    );
    pair.exchange(100);
}

fn a_local_pair_moves_to_shared_memory() {
    alone(|| {
        let [a, b] = [0; 2].map(|_| Worker::new(&context(&[])).unwrap());
        let (pair, _listener) = dial(a, b, Route::Shm.socket());
        use_every_protocol(&pair);
        assert_eq!(
            [pair.ab.transports()[0], pair.ba.transports()[0]],
            ["shm"; 2]
        );
        pair.until(|| connections().is_empty());
    });
}

fn a_worker_dials_itself() {
    let worker = Worker::new(&context(&[])).unwrap();
    let listener = worker.listen("127.0.0.1:0").unwrap();
    let client = worker.dial(listener.local_addr()).unwrap();
    let server = worker
        .accept(listener.incoming().blocking().unwrap())
        .unwrap();
    client.stream_send("ping").blocking().unwrap();
    assert_eq!(
        server
            .stream_recv_exact(vec![0; 4])
            .start()
            .wait()
            .unwrap()
            .bytes(),
        b"ping"
    );
}

fn bad_socket_addresses_are_explained() {
    let worker = Route::Tcp4.worker();
    let error = worker.listen("127.0.0.1").unwrap_err();
    assert!(error.to_string().contains("host:port"), "{error}");
    assert_eq!(
        worker.dial(&[][..] as &[SocketAddr]).unwrap_err().status(),
        Status::InvalidAddress
    );

    let listener = worker.listen("127.0.0.1:0").unwrap();
    let taken = worker.listen(listener.local_addr()).unwrap_err();
    assert_eq!(taken.status(), Status::Busy);
    assert!(
        taken
            .to_string()
            .contains(&listener.local_addr().to_string()),
        "{taken}"
    );
    drop(worker);
    assert_eq!(listener.incoming().blocking().unwrap_err(), Status::Closed);
}
