//! A Tokio server that shouts back what its clients say.
//!
//! ```sh
//! cargo run --example tokio_echo                          # both, in one process
//! cargo run --example tokio_echo server 127.0.0.1:13337
//! cargo run --example tokio_echo client 127.0.0.1:13337
//! ```

use std::net::ToSocketAddrs;
use std::time::Duration;

use ucp::{Context, Endpoint, Error, Listener, Multi, Result, Status, Worker};

fn start_worker() -> Result<Worker<Multi>> {
    let worker = Worker::multi(&Context::new()?)?;
    worker.use_tokio()?;
    tokio::spawn(worker.run());
    Ok(worker)
}

async fn serve(worker: Worker<Multi>, listener: Listener<Multi>) -> Result<()> {
    println!("listening at {}", listener.local_addr());
    loop {
        let client = listener.incoming().await?;
        // One client's failure is no reason to stop serving the others.
        match worker.accept(client) {
            Ok(endpoint) => drop(tokio::spawn(shout_back(endpoint))),
            Err(error) => eprintln!("lost a client: {error}"),
        }
    }
}

/// Ends, with an error, when the client closes or dies.
async fn shout_back(endpoint: Endpoint<Multi>) -> Result<()> {
    let mut buffer = vec![0; 4096];
    loop {
        buffer.resize(4096, 0);
        let heard = endpoint.stream_recv(buffer).await?;
        buffer = heard.buffer;
        buffer.truncate(heard.len);
        buffer.make_ascii_uppercase();
        buffer = endpoint.stream_send(buffer).await?.buffer;
    }
}

async fn ask(server: impl ToSocketAddrs) -> Result<()> {
    let worker = start_worker()?;
    let endpoint = worker.dial(server)?;
    for line in ["hello", "is anybody there?"] {
        endpoint.stream_send(line).await?;
        let answer = endpoint.stream_recv_exact(vec![0; line.len()]);
        let answer = answer.timeout(Duration::from_secs(30)).await?;
        assert_eq!(answer.bytes(), line.to_uppercase().as_bytes());
        println!("{line} -> {}", String::from_utf8_lossy(answer.bytes()));
    }
    endpoint.close().await?;
    Ok(())
}

/// Runs a server and two clients.
pub async fn both() -> Result<()> {
    let worker = start_worker()?;
    let listener = worker.listen("127.0.0.1:0")?;
    let address = listener.local_addr();
    tokio::spawn(serve(worker, listener));
    tokio::try_join!(ask(address), ask(address)).map(drop)
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [] => both().await,
        [role, address] if role == "client" => ask(address).await,
        [role, address] if role == "server" => {
            let worker = start_worker()?;
            let listener = worker.listen(address)?;
            serve(worker, listener).await
        }
        _ => {
            let usage = "usage: tokio_echo [server|client HOST:PORT]";
            Err(Error::new(Status::InvalidParam, usage))
        }
    }
}
