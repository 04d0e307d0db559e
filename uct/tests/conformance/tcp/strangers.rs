//! Sockets whose other end is not a well-behaved Ferrux.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use ucs::Status;

use super::{impatient, tcp};
use conformance::harness::{Net, Note, Subject, pattern};

/// The wire format, spelled out so that a change to it is noticed.
const GREETING: &[u8] = b"FERRUX\r\n\x01\0\0\0\0\0\0\0\0\0\0\0";

fn frame(len: u32, kind: u8) -> Vec<u8> {
    [
        &len.to_le_bytes()[..],
        &[kind, 9, 0, 0],
        &u64::from(len).to_le_bytes(),
    ]
    .concat()
}

/// Two workers, and the address at which the second listens.
fn listening(subject: &Subject) -> (Net, SocketAddr) {
    let mut net = Net::of(subject, 2);
    let any = "127.0.0.1:0".parse().unwrap();
    let (_, address) = net.nodes[1].iface().listen(any, 0).unwrap();
    (net, address)
}

fn stranger(address: SocketAddr, says: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.write_all(says).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn is_dropped(mut stream: &TcpStream) -> bool {
    match stream.read(&mut [0; 64]) {
        Ok(len) => len == 0,
        Err(error) => error.kind() != ErrorKind::WouldBlock,
    }
}

fn serves_a_real_client(net: &mut Net, address: SocketAddr) {
    let near = net.dial(0, address);
    let far = net.accept(1);
    net.exchange(near, far, &[Note::new(1, 8)]);
}

#[test]
fn stray_bytes_are_dropped() {
    let (mut net, address) = listening(&tcp());
    let other_version = [&GREETING[..8], &[2], &GREETING[9..], &[0; 16]].concat();
    for says in [
        b"GET / HTTP/1.1\r\n",
        &b"x"[..],
        &pattern(1, 9000),
        &other_version,
    ] {
        let stream = stranger(address, says);
        net.until(|_| is_dropped(&stream));
        assert!(net.nodes[1].recorder.accepted.is_empty());
    }
    serves_a_real_client(&mut net, address);
}

#[test]
fn silent_connections_make_room_and_time_out() {
    let (mut net, address) = listening(&impatient().with("TCP_MAX_PENDING", "8"));
    let silent: Vec<TcpStream> = (0..40)
        .map(|len| stranger(address, &GREETING[..len % 20]))
        .collect();
    serves_a_real_client(&mut net, address);
    for stream in &silent {
        net.until(|_| is_dropped(stream));
    }
    assert!(net.nodes[1].recorder.accepted.is_empty());
}

#[test]
fn a_bad_frame_ends_its_link_alone() {
    let (mut net, address) = listening(&tcp());
    let huge_body = [&u32::MAX.to_le_bytes()[..], &[2], &[0; 11]].concat();
    for bad in [
        frame(u32::MAX, 1),
        frame(1 << 20, 1),
        huge_body,
        frame(0, 0),
        frame(8, 200),
    ] {
        let stream = stranger(address, &[GREETING, &[0; 16], &frame(0, 1), &bad].concat());
        let end = net.accept(1);
        assert_eq!(net.closed(end), Status::Protocol);
        assert_eq!(net.log(end).notes.len(), 1);
        net.until(|_| is_dropped(&stream));
    }
    serves_a_real_client(&mut net, address);
}

#[test]
fn frames_may_arrive_a_byte_at_a_time() {
    let (mut net, address) = listening(&tcp());
    let mut stream = stranger(address, &[]);
    for byte in [GREETING, &[0; 16], &frame(3, 1), b"abc", &frame(0, 1)].concat() {
        stream.write_all(&[byte]).unwrap();
        (0..200).for_each(|_| net.progress());
    }
    let note = |bytes: &[u8]| Note {
        id: 9,
        word: bytes.len() as u64,
        bytes: bytes.into(),
    };
    let end = net.accept(1);
    net.expect(end, &[note(b"abc"), note(b"")]);
}

#[test]
fn dialing_another_program_or_release_is_a_version_mismatch() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut net = Net::of(&tcp(), 1);
    for answer in [
        &b"HTTP/1.1 400 Bad Request\r\n"[..],
        b"FERRUX\r\n\x02\0\0\0",
    ] {
        let end = net.dial(0, server.local_addr().unwrap());
        let (mut stream, _) = server.accept().unwrap();
        stream.write_all(answer).unwrap();
        drop(stream);
        assert_eq!(net.closed(end), Status::VersionMismatch);
    }
}
