//! Two workers greet each other.
//!
//! Here they are threads. Processes work alike: carry `Address::as_bytes` across by any means.

use std::thread;

use ucp::{Address, Context, Worker};

const GREETING: u64 = 1;

fn greet(context: &Context, peer: &Address) -> ucp::Result<()> {
    let worker = Worker::new(context)?;
    let endpoint = worker.connect(peer)?;
    endpoint.send(GREETING, "hello, world").blocking()?;
    Ok(())
}

/// Receives the greeting.
pub fn main() -> ucp::Result<()> {
    let context = Context::new()?;
    let worker = Worker::new(&context)?;
    let address = worker.address();
    let greeter = thread::spawn(move || greet(&context, &address));

    let mut buffer = [0; 64];
    let len = worker.recv(GREETING, &mut buffer).blocking()?.len;
    assert_eq!(&buffer[..len], b"hello, world");
    println!("{}", String::from_utf8_lossy(&buffer[..len]));
    greeter.join().expect("the greeter panicked")
}
