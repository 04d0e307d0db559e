//! The bytes on a TCP socket: greetings, frames, and what a listener and its clients say first.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Arbitrary;
use tempfile::NamedTempFile;
use ucp::{Endpoint, Listener, Match, Worker};

use crate::damage::Damage;
use crate::subject::{context, poll, until};

const GREETING: &[u8] = b"FERRUX\r\n\x01\0\0\0\0\0\0\0\0\0\0\0";
const DIAL: u8 = 23;
const ACCEPT: u8 = 24;
const HAIL: u8 = 40;

static KEY: LazyLock<NamedTempFile> = LazyLock::new(|| {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(&[b'k'; 32]).unwrap();
    file
});

#[derive(Arbitrary, Debug)]
enum Part {
    Bytes(Vec<u8>),
    Message {
        id: u8,
        word: u64,
        bytes: Vec<u8>,
    },
    /// A message that starts with a length, as those with a body do.
    Head {
        id: u8,
        word: u8,
        len: u16,
    },
    Body(u16),
    /// What a real peer would start with, with a damaged address.
    Introduction(Damage),
    Hail,
}

/// A stranger calls a worker's listener, or answers its client.
#[derive(Arbitrary, Debug)]
pub struct Case {
    calls: bool,
    /// Whether the worker wants a key, which the stranger lacks.
    keyed: bool,
    greets: bool,
    /// How many bytes arrive at a time.
    stride: u16,
    parts: Vec<Part>,
}

fn frame(kind: u8, id: u8, word: u64, bytes: &[u8]) -> Vec<u8> {
    let len = (bytes.len() as u32).to_le_bytes();
    [&len, &[kind, id, 0, 0], &word.to_le_bytes()[..], bytes].concat()
}

impl Case {
    fn bytes(&self, address: &[u8]) -> Vec<u8> {
        let encode = |part: &Part| match part {
            Part::Bytes(bytes) => bytes.clone(),
            Part::Message { id, word, bytes } => frame(1, id % 48, *word, bytes),
            Part::Head { id, word, len } => {
                frame(1, id % 16, (*word).into(), &u128::from(*len).to_le_bytes())
            }
            Part::Body(len) => frame(2, 0, 0, &vec![7; usize::from(*len)]),
            Part::Introduction(damage) => match (self.calls, damage.to_packed(address)) {
                (true, address) => frame(1, DIAL, 1, &[&[0; 16], &address[..]].concat()),
                (false, address) => frame(1, ACCEPT, 1, &address),
            },
            Part::Hail => frame(1, HAIL, 0, &[1; 32]),
        };
        let opening = match (self.greets, self.calls) {
            (false, _) => Vec::new(),
            (true, true) => [GREETING, &[0; 16]].concat(),
            (true, false) => [GREETING, &[1]].concat(),
        };
        let parts = self.parts.iter().take(32).flat_map(encode);
        opening.into_iter().chain(parts).collect()
    }

    /// Panics on any fault.
    pub fn run(self) {
        // With no transport but TCP, a worker never connects to the address in an introduction.
        let key = self.keyed.then(|| KEY.path().to_str().unwrap());
        let settings = format!("TLS=tcp LISTENER_KEY_FILE={}", key.unwrap_or_default());
        let worker = Worker::new(&context(&settings)).unwrap();
        let receives = [8, 70_000].map(|len| worker.recv(Match::ANY, vec![0; len]).start());
        let listener = worker.listen("127.0.0.1:0").unwrap();
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut endpoints = Vec::new();
        let mut socket = if self.calls {
            TcpStream::connect(listener.local_addr()).unwrap()
        } else {
            endpoints.push(worker.dial(server.local_addr().unwrap()).unwrap());
            server.accept().unwrap().0
        };
        socket.set_nodelay(true).unwrap();
        socket.set_nonblocking(true).unwrap();
        // Leaves no port waiting.
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();

        let bytes = self.bytes(worker.address().as_bytes());
        let stride = usize::from(self.stride).max(bytes.len() / 16 + 1);
        let mut rest = &bytes[..];
        until("reading", || {
            match socket.write(&rest[..stride.min(rest.len())]) {
                Ok(taken) => rest = &rest[taken..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => rest = &[],
            }
            serve(&worker, &listener, &mut endpoints);
            let _ = socket.read(&mut [0; 4096]);
            rest.is_empty()
        });
        assert!(!self.keyed || !self.calls || endpoints.is_empty());
        assert!(!self.keyed || receives.iter().all(|it| !it.is_done()));

        drop(socket);
        // A client that was told to call again, or to await the server elsewhere, may do so.
        endpoints.iter().for_each(Endpoint::abort);
        until("a receive", || {
            poll(&worker);
            receives.iter().all(|it| (it.cancel(), it.is_done()).1)
        });
    }
}

fn serve(worker: &Worker, listener: &Listener, endpoints: &mut Vec<Endpoint>) {
    while poll(worker) > 0 {
        if let Some(Ok(client)) = listener.incoming().now() {
            endpoints.extend(worker.accept(client));
        }
    }
}
