//! RDMA fabrics: the choice among their transports, their listeners, and the work of a send.

use std::fs;
use std::net::SocketAddr;

use ucp::{Status, Worker};

use crate::harness::*;
use crate::listeners::{dial, next_client, use_every_protocol};
use crate::memory::allocations;

on_routes!([#[ignore = "needs the headers of libibverbs-dev"] stand_in = Rc(StandIn)]
    a_dialed_pair_stays_on_its_socket_if_the_fabric_does_not_join_it,
    a_short_send_is_one_inline_request,
);
on_routes!([#[ignore = "needs the RDMA guest"] guest = Rc(Guest)]
    a_client_tries_each_listening_transport,
    cm_alone_carries_everything,
);
on_routes!([#[ignore = "needs the RDMA guest to itself"] guest_alone = Rc(Guest)]
    a_short_send_is_one_packet_and_no_call_of_ours,
);

fn a_dialed_pair_stays_on_its_socket_if_the_fabric_does_not_join_it(route: Route) {
    alone(|| {
        mlx5_tests::lose(100);
        let settings = [("RC_CONNECT_TIMEOUT", "100ms"), ("TLS", "rc_verbs,tcp")];
        let [a, b] = [0; 2].map(|_| Worker::new(&route.context(&settings)).unwrap());
        let (pair, _listener) = dial(a, b, route.socket());
        use_every_protocol(&pair);
        assert_eq!([pair.ab.transports(), pair.ba.transports()], [["tcp"]; 2]);
    });
}

fn a_client_tries_each_listening_transport(route: Route) {
    let worker = |list| Worker::new(&route.context(&[("SOCKADDR_TLS_PRIORITY", list)])).unwrap();
    for (clients, servers, meet) in [
        ("tcp,rdmacm", "rdmacm", true),
        ("rdmacm,tcp", "tcp", true),
        ("rdmacm", "tcp,rdmacm", true),
        ("tcp", "rdmacm", false),
    ] {
        let (client, server) = (worker(clients), worker(servers));
        let listener = server.listen(SocketAddr::new(guest_address("rxe1"), 0));
        let listener = listener.unwrap();
        let endpoint = client.dial(listener.local_addr()).unwrap();
        let flush = endpoint.flush().start();
        let _accepted = meet.then(|| server.accept(next_client(&listener, [&client, &server])));
        until(|| (client.progress() + server.progress(), flush.is_done()).1);
        match meet {
            true => assert_eq!(
                (status(flush.wait()), endpoint.transports()[0]),
                (Ok(()), "rc_verbs")
            ),
            false => assert_eq!(status(flush.wait()), Err(Status::Unreachable)),
        }
    }
}

fn cm_alone_carries_everything(route: Route) {
    let pair = Pair::with(route, &[("TLS", "cm"), ("RNDV_THRESH", "1k")]);
    assert_eq!(pair.ab.transports(), ["cm"]);
    [8, 500, 5000]
        .into_iter()
        .for_each(|len| pair.exchange(len));
    let (target, key) = pair.target(true, 1000, ucp::Access::Write);
    pair.ab.put(pattern(1, 1000), &key, 0).start().detach();
    pair.finish(pair.ab.flush().start()).unwrap();
    assert_same(&contents(&target.region), &pattern(1, 1000));
}

/// Fewer than half of a link's window, which is what its sender is sure to have.
const BURST: u64 = 60;

/// A pair that has been in use, and is quiet now.
fn warm(route: Route) -> Pair {
    let pair = Pair::with(route, &[("RC_KEEPALIVE_INTERVAL", "inf")]);
    (0..200).for_each(|_| pair.exchange(8));
    pair.finish(pair.ab.flush().start()).unwrap();
    pair.settle();
    pair
}

/// Sends a burst of 8-byte messages without an allocation, and returns its system calls.
fn send_burst(pair: &Pair) -> Vec<i64> {
    let mut allocated = 0;
    let calls = system_calls(|| {
        let before = allocations();
        for tag in 0..BURST {
            pair.ab.send(tag, &tag.to_le_bytes()).blocking().unwrap();
        }
        allocated = allocations() - before;
    });
    assert_eq!(allocated, 0);
    calls
}

fn receive_burst(pair: &Pair) {
    for tag in 0..BURST {
        let got = pair.finish(pair.b.recv(tag, vec![0; 8]).start()).unwrap();
        assert_eq!(got.bytes(), tag.to_le_bytes());
    }
}

fn a_short_send_is_one_inline_request(route: Route) {
    alone(|| {
        let (pair, before) = (warm(route), mlx5_tests::counts());
        let calls = send_burst(&pair);
        let requests = || mlx5_tests::counts().requests - before.requests;
        until(|| requests() >= BURST);
        let inline = mlx5_tests::counts().inline_requests - before.inline_requests;
        assert_eq!((requests(), inline), (BURST, BURST));
        // The stand-in shares a lock with its own thread.
        assert!(calls.iter().all(|&it| it == libc::SYS_futex), "{calls:?}");
        receive_burst(&pair);
    });
}

fn counter(device: &str, name: &str) -> u64 {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{name}");
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

fn a_short_send_is_one_packet_and_no_call_of_ours(route: Route) {
    alone(|| {
        let pair = warm(route);
        let received = || counter("rxe1", "rdma_recvs");
        let before = received();
        // Soft-RoCE's own doorbell is a write.
        assert_eq!(send_burst(&pair), [libc::SYS_write; BURST as usize]);
        until(|| received() >= before + BURST);
        assert_eq!(received(), before + BURST);
        receive_burst(&pair);
    });
}
