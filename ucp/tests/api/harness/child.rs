//! A test that needs another process runs itself again there.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::process::{self, Command, Stdio};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use ucp::Address;

const PARENT: &str = "FERRUX_TEST_PARENT";
const ALONE: &str = "FERRUX_TEST_ALONE";

thread_local! {
    /// The running test's name.
    pub(super) static TEST: Cell<&'static str> = const { Cell::new("") };
}

/// Runs this test again, with no settings but those that keep it on this host.
fn again(launcher: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(launcher).arg(env::current_exe().unwrap());
    command.args([TEST.get(), "--exact", "--include-ignored", "--nocapture"]);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"UCX_"))
    {
        command.env_remove(name);
    }
    command.env("UCX_NET_DEVICES", "lo");
    command
}

/// Runs `test` in a process of its own.
pub fn alone(test: impl FnOnce()) {
    if env::var_os(ALONE).is_some() {
        return test();
    }
    let output = again(&[]).env(ALONE, "1").output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&text);
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{text}"
    );
    print!("{text}");
}

pub(super) fn is_child() -> bool {
    env::var_os(PARENT).is_some()
}

fn encode(address: &Address) -> String {
    address
        .as_bytes()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn decode(text: &str) -> Address {
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    Address::from_bytes(&(0..text.len()).step_by(2).map(byte).collect::<Vec<_>>()).unwrap()
}

/// In a [`Child`], tells the parent `own` and returns the parent's address. Otherwise `None`.
pub fn parent(own: &Address) -> Option<Address> {
    let address = decode(&env::var(PARENT).ok()?);
    println!("\n{PARENT} {}", encode(own));
    thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        // The parent is gone.
        process::exit(3);
    });
    Some(address)
}

/// This test, running in another process until it ends or is dropped.
pub struct Child {
    process: process::Child,
    /// Of the child's worker.
    pub address: Address,
}

impl Child {
    /// Waits until the child has called [`parent`].
    pub fn spawn(parent: &Address) -> Self {
        Self::spawn_under(&[], parent)
    }

    /// The same, through a command that runs its further arguments.
    pub fn spawn_under(launcher: &[&str], parent: &Address) -> Self {
        let mut command = again(launcher);
        command.env(PARENT, encode(parent));
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        let address = lines.find_map(|line| Some(decode(line.ok()?.strip_prefix(PARENT)?.trim())));
        let address = address.expect("the child ended early");
        Self { process, address }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn kill(&mut self) {
        // The only failure is that it has already been waited for.
        let _ = self.process.kill();
        self.process.wait().unwrap();
    }

    /// Whether its test passed, once it has ended.
    pub fn passed(&mut self) -> Option<bool> {
        self.process
            .try_wait()
            .unwrap()
            .map(|status| status.success())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
