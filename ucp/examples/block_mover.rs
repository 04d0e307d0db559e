//! Pulls scattered blocks out of a peer's cache as one request, and verifies them.
//!
//! The caches live on the GPU if there is one.

use std::net::SocketAddr;
use std::thread;
use std::time::Instant;

use ucp::{Access, Block, Context, Listener, MemoryType, Region, Result, Worker};

const BLOCK_LEN: usize = 4096;
const CACHED_BLOCKS: usize = 8192;
const WANTED_BLOCKS: usize = 2000;
const KEY_TAG: u64 = 1;

fn contents(block: usize) -> Vec<u8> {
    block.to_le_bytes().repeat(BLOCK_LEN / size_of::<usize>())
}

fn cache(context: &Context, blocks: usize) -> Result<Region> {
    let on_gpu = context.supports(MemoryType::Cuda);
    let memory = if on_gpu {
        MemoryType::Cuda
    } else {
        MemoryType::Host
    };
    context.allocate(blocks * BLOCK_LEN, memory, Access::Read)
}

/// Gives one client the key to a full cache, and serves it until it leaves.
fn own(worker: &Worker, listener: &Listener) -> Result<()> {
    let cache = cache(worker.context(), CACHED_BLOCKS)?;
    for block in 0..CACHED_BLOCKS {
        cache.write(block * BLOCK_LEN, &contents(block))?;
    }
    let endpoint = worker.accept(listener.incoming().blocking()?)?;
    endpoint.send(KEY_TAG, cache.key()).blocking()?;
    endpoint.ended().blocking();
    Ok(())
}

fn pull(owner: SocketAddr) -> Result<()> {
    let worker = Worker::new(&Context::new()?)?;
    let endpoint = worker.dial(owner)?;
    let message = worker.claim(KEY_TAG).blocking();
    let mut packed = vec![0; message.envelope().len];
    message.recv(&mut packed).blocking()?;
    let key = endpoint.unpack_key(&packed)?;

    let wanted = |place| place * 7919 % CACHED_BLOCKS;
    let block = |place| Block {
        local: place * BLOCK_LEN,
        remote: (wanted(place) * BLOCK_LEN) as u64,
        len: BLOCK_LEN,
    };
    let blocks: Vec<Block> = (0..WANTED_BLOCKS).map(block).collect();
    let cache = cache(worker.context(), WANTED_BLOCKS)?;
    let start = Instant::now();
    endpoint.get_list(&cache, &key, &blocks).blocking()?;
    let elapsed = start.elapsed();

    let mut bytes = vec![0; BLOCK_LEN];
    for place in 0..WANTED_BLOCKS {
        cache.read(place * BLOCK_LEN, &mut bytes)?;
        assert!(bytes == contents(wanted(place)), "block {place} is wrong");
    }
    let (memory, transports) = (cache.memory_type(), endpoint.transports().join(", "));
    println!(
        "verified {WANTED_BLOCKS} blocks of {memory} memory, pulled in {elapsed:.1?} ({transports})"
    );
    endpoint.close().blocking()?;
    Ok(())
}

/// Runs the owner, with the puller on another thread.
pub fn main() -> Result<()> {
    let worker = Worker::new(&Context::new()?)?;
    let listener = worker.listen("127.0.0.1:0")?;
    let address = listener.local_addr();
    let puller = thread::spawn(move || pull(address));
    own(&worker, &listener)?;
    puller.join().expect("the puller panicked")
}
