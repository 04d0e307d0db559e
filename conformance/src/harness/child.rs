//! A second process that runs a part of the current test.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, io, thread};

use rustix::process::{Pid, Signal, kill_process};

use super::PATIENCE;

const ROLE: &str = "CONFORMANCE_CHILD";
/// Tells a child that ran its part from one that found no test to run.
const FINISHED: i32 = 42;

static REPEATS: AtomicBool = AtomicBool::new(false);

/// For a program other than a test binary, whose command line names the one check that it runs.
pub fn repeat_command_line() {
    REPEATS.store(true, Relaxed);
}

/// What makes this program run the current check again.
fn arguments() -> Vec<OsString> {
    if REPEATS.load(Relaxed) {
        return env::args_os().skip(1).collect();
    }
    let thread = thread::current();
    let test = thread.name().expect("a test's thread has its name");
    ["--exact", "--include-ignored", "--nocapture", test]
        .map(OsString::from)
        .into()
}

/// Carries byte strings between the two processes.
pub struct Channel(UnixStream);

impl Channel {
    fn new(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        Self(stream)
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(&bytes.len().to_ne_bytes()).unwrap();
        self.0.write_all(bytes).unwrap();
    }

    pub fn receive(&mut self) -> Vec<u8> {
        let mut len = [0; _];
        self.0
            .read_exact(&mut len)
            .expect("the other process spoke");
        let mut bytes = vec![0; usize::from_ne_bytes(len)];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }
}

/// Dropping it kills the process.
pub struct Child {
    process: process::Child,
    pub channel: Channel,
}

impl Child {
    /// Runs `part` in a new process. That starts the test over, so call this first.
    pub fn spawn(part: impl FnOnce(&mut Channel)) -> Self {
        Self::spawn_under(&[], part)
    }

    fn spawn_under(launcher: &[&str], part: impl FnOnce(&mut Channel)) -> Self {
        if env::var_os(ROLE).is_some() {
            let stream = io::stdin().as_fd().try_clone_to_owned().unwrap();
            part(&mut Channel::new(stream.into()));
            process::exit(FINISHED);
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        let process = Command::new("env")
            .args(launcher)
            .arg(env::current_exe().unwrap())
            .args(arguments())
            .env(ROLE, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let channel = Channel::new(ours);
        Self { process, channel }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Waits for the child's part to end well.
    pub fn join(mut self) {
        let status = self.process.wait().unwrap();
        assert_eq!(status.code(), Some(FINISHED), "the child: {status}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// Runs a test that changes its process, started through the `launcher` command if there is one.
pub fn in_own_process(launcher: &[&str], test: impl FnOnce()) {
    Child::spawn_under(launcher, |_| test()).join();
}
