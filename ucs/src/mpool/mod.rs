//! Byte buffers that one thread takes and returns without locks or allocation.

mod buffer;
mod region;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

pub use buffer::Buffer;
use buffer::{Block, Carver, Ledger};
pub use region::{AllocMethod, Pages};

use crate::Status;
use crate::config::Size;

const SMALLEST_CLASS: usize = 64;
const LARGEST_CLASS: usize = 1 << 20;
const CLASSES: usize = (LARGEST_CLASS / SMALLEST_CLASS).ilog2() as usize + 1;

crate::config_table! {
    /// Buffer pools
    pub struct PoolConfig {
        prefix: "MPOOL_",
        /// The ways to obtain memory, in the order to try them.
        /// For less than 2 MiB, huge and thp are tried last.
        ALLOC => alloc: Vec<AllocMethod> = "thp,mmap,heap",
        /// The first piece of memory obtained for each buffer size. Each further piece doubles the total.
        MIN_CHUNK_SIZE => min_chunk_size: Size = "64k",
        /// The largest piece of memory obtained at once, unless a single buffer needs more.
        MAX_CHUNK_SIZE => max_chunk_size: Size = "8m",
        /// The most memory that one pool may hold.
        LIMIT => limit: Size = "inf",
    }
}

/// The memory that a buffer of `len` bytes occupies.
#[inline]
fn block_size(len: usize) -> usize {
    if len > LARGEST_CLASS {
        len
    } else {
        SMALLEST_CLASS << class_index(len)
    }
}

/// At least `CLASSES` if `len` is above the largest class.
#[inline]
fn class_index(len: usize) -> usize {
    let highest_offset = len.saturating_sub(1) | (SMALLEST_CLASS - 1);
    (highest_offset.ilog2() + 1 - SMALLEST_CLASS.ilog2()) as usize
}

#[derive(Default)]
struct SizeClass {
    /// Has room for every carved block, so returning one never allocates.
    free: Vec<Block>,
    carved: usize,
    newest_chunk: Option<Carver>,
}

/// Lends [`Buffer`]s, from power-of-two size classes up to 1 MiB.
/// A larger buffer is allocated on its own, and freed when it comes back.
pub struct BufferPool {
    classes: [SizeClass; CLASSES],
    /// Wraps, and still counts dropped buffers: the ledger has their total.
    lent_bytes: usize,
    ledger: Arc<Ledger>,
    config: PoolConfig,
}

impl BufferPool {
    /// An empty pool. It obtains memory when it is first asked for some.
    pub fn new(config: &PoolConfig) -> Self {
        let mut config = config.clone();
        config
            .alloc
            .retain(|&method| method != AllocMethod::MemoryDomain);
        if config.alloc.is_empty() {
            config.alloc.push(AllocMethod::Heap);
        }
        Self {
            classes: Default::default(),
            lent_bytes: 0,
            ledger: Arc::default(),
            config,
        }
    }

    /// A buffer of exactly `len` bytes.
    ///
    /// # Errors
    /// [`Status::ExceedsLimit`] at the pool's limit, and [`Status::NoMemory`] at the system's.
    #[inline]
    pub fn get(&mut self, len: usize) -> Result<Buffer, Status> {
        let class = self.classes.get_mut(class_index(len));
        let block = match class.and_then(|class| class.free.pop()) {
            Some(block) => block,
            None => self.obtain(len)?,
        };
        self.lent_bytes = self.lent_bytes.wrapping_add(block.size());
        Ok(block.lend(len))
    }

    /// Takes a buffer back. One from another pool goes home to that pool.
    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        let index = class_index(buffer.len());
        if let Some(block) = buffer.reclaim(&self.ledger) {
            self.lent_bytes = self.lent_bytes.wrapping_sub(block.size());
            self.classes[index].free.push(block);
        }
    }

    /// The memory on loan, with each buffer rounded up to its size class.
    #[inline]
    pub fn bytes_in_use(&self) -> usize {
        self.lent_bytes
            .wrapping_sub(self.ledger.dropped_bytes.load(Relaxed))
    }

    /// The memory that the pool holds, on loan or not. The limit applies to this.
    pub fn bytes_reserved(&self) -> usize {
        self.ledger.reserved_bytes.load(Relaxed)
    }

    #[cold]
    fn obtain(&mut self, len: usize) -> Result<Block, Status> {
        for block in self.ledger.strays.lock().drain(..) {
            self.classes[class_index(block.size())].free.push(block);
        }
        if len > LARGEST_CLASS {
            return self.new_chunk(len, 1)?.next().ok_or(Status::NoMemory);
        }
        let (index, size) = (class_index(len), block_size(len));
        loop {
            let class = &mut self.classes[index];
            if let Some(block) = class.free.pop() {
                return Ok(block);
            }
            if let Some(block) = class.newest_chunk.as_mut().and_then(Carver::next) {
                class.carved += 1;
                class.free.reserve(class.carved);
                return Ok(block);
            }
            let bytes = (class.carved * size)
                .max(self.config.min_chunk_size.bytes())
                .min(self.config.max_chunk_size.bytes());
            self.classes[index].newest_chunk = Some(self.new_chunk(size, bytes / size)?);
        }
    }

    /// A chunk of at least one block, and as near to `wanted` blocks as the limit allows.
    fn new_chunk(&mut self, block_size: usize, wanted: usize) -> Result<Carver, Status> {
        if self.room() < block_size {
            self.release_idle_classes();
        }
        if self.room() < block_size {
            return Err(Status::ExceedsLimit);
        }
        // Half of the room is left for the other classes.
        let blocks = wanted.min(self.room() / 2 / block_size).max(1);
        Carver::new(block_size, blocks, &self.config.alloc, &self.ledger).ok_or(Status::NoMemory)
    }

    fn room(&self) -> usize {
        self.config.limit.bytes() - self.bytes_reserved()
    }

    /// Keeps a past burst of one size from starving the other sizes under a limit.
    fn release_idle_classes(&mut self) {
        for class in &mut self.classes {
            if class.free.len() == class.carved {
                mem::take(class);
            }
        }
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool")
            .field("bytes_in_use", &self.bytes_in_use())
            .field("bytes_reserved", &self.bytes_reserved())
            .finish()
    }
}
