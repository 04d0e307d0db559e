//! Runs a test's body in fresh processes, each with a driver of its own.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

const ROLE: &str = "FERRUX_TEST_ROLE";
const PATIENCE: Duration = Duration::from_secs(120);

/// Calls `done` until it says so.
pub fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "waited too long");
        thread::yield_now();
    }
}

/// A line to the other process.
pub struct Peer {
    /// Whether this is the first of the two.
    pub first: bool,
    socket: UnixStream,
}

impl Peer {
    pub fn send(&self, bytes: &[u8]) {
        let message = [&bytes.len().to_ne_bytes(), bytes].concat();
        (&self.socket).write_all(&message).unwrap();
    }

    pub fn receive(&self) -> Vec<u8> {
        self.receive_while(|| ())
    }

    /// Keeps calling `progress` until the message is there.
    pub fn receive_while(&self, mut progress: impl FnMut()) -> Vec<u8> {
        let (mut socket, mut len) = (&self.socket, [0; 8]);
        socket.set_nonblocking(true).unwrap();
        until(|| {
            progress();
            let read = socket.read_exact(&mut len[..1]).map_err(|e| e.kind());
            assert!(read != Err(io::ErrorKind::UnexpectedEof), "the peer left");
            read.is_ok()
        });
        socket.set_nonblocking(false).unwrap();
        socket.read_exact(&mut len[1..]).unwrap();
        let mut bytes = vec![0; usize::from_ne_bytes(len)];
        socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn exchange(&self, bytes: &[u8]) -> Vec<u8> {
        self.send(bytes);
        self.receive()
    }

    pub fn barrier(&self) {
        self.exchange(&[]);
    }
}

/// Runs `body` in one process with these variables. A test may call this or [`pair`], once.
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce()) {
    match env::var_os(ROLE) {
        Some(_) => body(),
        None => join([spawn("alone", variables, Stdio::null())]),
    }
}

/// Runs `body` in two processes.
pub fn pair(body: impl FnOnce(&Peer)) {
    pair_with(&[], body);
}

pub fn pair_with(variables: &[(&str, &str)], body: impl FnOnce(&Peer)) {
    if let Ok(role) = env::var(ROLE) {
        let socket = io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        let first = role == "first";
        return body(&Peer { first, socket });
    }
    let (one, other) = UnixStream::pair().unwrap();
    let ends = [("first", one), ("second", other)];
    join(ends.map(|(role, end)| spawn(role, variables, OwnedFd::from(end).into())));
}

fn spawn(role: &str, variables: &[(&str, &str)], input: Stdio) -> Child {
    // Compiled once, and not by each child.
    gpu_tests::library();
    Command::new(env::current_exe().unwrap())
        .args(["--exact", "--include-ignored", "--nocapture"])
        .arg(thread::current().name().unwrap())
        .env(ROLE, role)
        .envs(variables.iter().copied())
        .stdin(input)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

fn join<const N: usize>(children: [Child; N]) {
    for output in children.map(|child| child.wait_with_output().unwrap()) {
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains(" 1 passed;"), "{}{report}", output.status);
        assert!(output.status.success(), "{}", output.status);
    }
}
