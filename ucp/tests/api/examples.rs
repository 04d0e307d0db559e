//! The examples, each in a process whose environment keeps it on this host.

use crate::harness::alone;

#[path = "../../examples/block_mover.rs"]
mod block_mover;
#[path = "../../examples/hello.rs"]
mod hello;
#[path = "../../examples/tokio_echo.rs"]
#[expect(dead_code, reason = "its `main` reads the command line")]
mod tokio_echo;

once!(
    hello_runs,
    the_block_mover_runs,
    the_tokio_client_and_server_run
);

fn hello_runs() {
    alone(|| hello::main().unwrap());
}

fn the_block_mover_runs() {
    alone(|| block_mover::main().unwrap());
}

fn the_tokio_client_and_server_run() {
    alone(|| {
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(tokio_echo::both())
            .unwrap()
    });
}
