//! A server and its client, and what each does when the other is absent, dead or something else.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};

use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Running, Tool, perf};

const SERVER: &str = "--bind 127.0.0.1 -p 0";

fn listening(server: Tool) -> (Running, SocketAddr) {
    let mut server = server.start();
    let address = server.line("Waiting for connection on ");
    (server, address.trim_end_matches('.').parse().unwrap())
}

fn client(server: SocketAddr, flags: &str) -> Tool {
    perf(&format!("{} -p {} {flags}", server.ip(), server.port()))
}

/// A server and a client in the middle of a test that has no end.
fn endless(test: &str, transport: &str, flags: &str) -> [Running; 2] {
    let server = perf(&format!("{SERVER} {flags}")).env("UCX_TLS", transport);
    let (server, address) = listening(server);
    let client = client(address, &format!("-t {test} -n 0 {flags}"));
    let mut client = client.env("UCX_TLS", transport).start();
    client.line("...");
    [server, client]
}

#[test]
fn a_server_runs_what_its_client_asks_for() {
    let (server, address) = listening(perf(&format!("{SERVER} -t ucp_get")));
    let report = client(address, "-t tag_bw -n 5 --sweep 8,64k").json();
    assert_eq!(report["results"][1]["size"], 65536);
    assert!(server.succeeds().contains("Running tag_bw with size 64K"));
}

#[test]
fn an_absent_server_is_an_error() {
    // Holding the port without listening keeps anything else from answering there.
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = rustix::net::getsockname(&socket)
        .unwrap()
        .try_into()
        .unwrap();
    client(address, "-t tag_lat").fails("there first, or use --local");
}

#[test]
fn a_port_in_use_is_an_error() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    perf(&format!("--bind 127.0.0.1 -p {port}")).fails("-p picks another");
}

#[test]
fn a_killed_peer_ends_the_test() {
    for (test, transport, victim) in [
        ("tag_lat", "shm", 0),
        ("tag_bw", "tcp", 1),
        ("ucp_put_bw", "shm", 0),
        ("ucp_get", "shm", 1),
    ] {
        let mut pair = Vec::from(endless(test, transport, ""));
        drop(pair.remove(victim));
        pair.remove(0).fails("peer");
    }
}

#[test]
fn a_stopped_peer_times_out() {
    let [server, client] = endless("ucp_put_bw", "shm", "--timeout 3");
    kill_process(Pid::from_child(&client.child), Signal::STOP).unwrap();
    server.fails("the peer was silent for 3s");
}

#[test]
fn the_servers_failure_reaches_the_client() {
    let (server, address) = listening(perf(SERVER));
    let client = client(address, "-t tag_lat -m cuda").with_gpu();
    client.fails("the peer failed: cuda memory is not available");
    server.fails("cuda memory is not available");
}

#[test]
fn another_program_is_turned_away() {
    let (server, address) = listening(perf(SERVER));
    let mut stranger = TcpStream::connect(address).unwrap();
    stranger.write_all(&[1, 0, 0, 0]).unwrap();
    server.fails("the peer is not ferrux-perf");

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    client(mute.local_addr().unwrap(), "-t tag_lat --timeout 1").fails("the peer was silent");
}
