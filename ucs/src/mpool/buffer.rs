//! Who owns which bytes: a chunk is cut into disjoint blocks, and a buffer is a block on loan.
// Turns addresses inside a chunk into slices.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::{fmt, slice};

use parking_lot::Mutex;

use super::region::{AllocMethod, Region};
use super::{LARGEST_CLASS, block_size};

/// The part of a pool that its buffers can reach from any thread.
#[derive(Default)]
pub(super) struct Ledger {
    /// Blocks of dropped buffers, which the pool collects before it grows.
    pub strays: Mutex<Vec<Block>>,
    /// The wrapping total of the block sizes of all dropped buffers.
    pub dropped_bytes: AtomicUsize,
    /// The size of all live chunks.
    pub reserved_bytes: AtomicUsize,
}

struct Chunk {
    region: Region,
    len: usize,
    block_size: usize,
    ledger: Weak<Ledger>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Some(ledger) = self.ledger.upgrade() {
            ledger.reserved_bytes.fetch_sub(self.len, Relaxed);
        }
    }
}

/// Yields each block of a new chunk once, without touching its memory.
pub(super) struct Carver {
    chunk: Arc<Chunk>,
    offset: usize,
}

impl Carver {
    pub fn new(
        block_size: usize,
        blocks: usize,
        methods: &[AllocMethod],
        ledger: &Arc<Ledger>,
    ) -> Option<Self> {
        let len = block_size.checked_mul(blocks)?;
        let region = Region::allocate(len, methods)?;
        ledger.reserved_bytes.fetch_add(len, Relaxed);
        let ledger = Arc::downgrade(ledger);
        let chunk = Arc::new(Chunk {
            region,
            len,
            block_size,
            ledger,
        });
        Some(Self { chunk, offset: 0 })
    }
}

impl Iterator for Carver {
    type Item = Block;

    fn next(&mut self) -> Option<Block> {
        if self.offset == self.chunk.len {
            return None;
        }
        // SAFETY: the offset is below the chunk's length, which the region covers.
        let start = unsafe { self.chunk.region.start().add(self.offset) };
        self.offset += self.chunk.block_size;
        let chunk = Arc::clone(&self.chunk);
        Some(Block { start, chunk })
    }
}

/// The sole owner of `chunk.block_size` initialized bytes.
///
/// Its reference to the chunk moves with it between the free list and the user,
/// so lending a block never changes a reference count.
pub(super) struct Block {
    start: NonNull<u8>,
    chunk: Arc<Chunk>,
}

// SAFETY: a block owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: the bytes can be changed only through an exclusive reference.
unsafe impl Sync for Block {}

impl Block {
    #[inline]
    pub fn size(&self) -> usize {
        self.chunk.block_size
    }

    #[inline]
    pub fn lend(self, len: usize) -> Buffer {
        assert!(len <= self.size());
        let block = ManuallyDrop::new(self);
        Buffer { block, len }
    }
}

/// Bytes from a [`BufferPool`](super::BufferPool), at a fixed address on a cache line.
///
/// They start as zeros, or as an earlier user of the same pool left them. Dropping a buffer
/// returns it to its pool too, but takes a lock that [`put`](super::BufferPool::put) avoids.
/// A buffer may outlive its pool.
pub struct Buffer {
    block: ManuallyDrop<Block>,
    len: usize,
}

impl Buffer {
    /// The address of the first byte. It stays valid while the buffer is moved about.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.block.start.as_ptr()
    }

    /// The block, if it belongs on a free list of `ledger`'s pool. Otherwise drops the buffer.
    #[inline]
    pub(super) fn reclaim(self, ledger: &Arc<Ledger>) -> Option<Block> {
        // A `Weak` keeps its address from being reused, so a later pool cannot be mistaken for it.
        let ours = self.block.chunk.ledger.as_ptr() == Arc::as_ptr(ledger);
        if !ours || self.len > LARGEST_CLASS {
            return None;
        }
        let mut buffer = ManuallyDrop::new(self);
        // SAFETY: the buffer is never used or dropped after this.
        Some(unsafe { ManuallyDrop::take(&mut buffer.block) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the field is never used after this.
        let block = unsafe { ManuallyDrop::take(&mut self.block) };
        if let Some(ledger) = block.chunk.ledger.upgrade() {
            ledger
                .dropped_bytes
                .fetch_add(block_size(self.len), Relaxed);
            if self.len <= LARGEST_CLASS {
                ledger.strays.lock().push(block);
            }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block owns at least `len` initialized bytes, as `lend` checked.
        unsafe { slice::from_raw_parts(self.block.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no other block overlaps this one.
        unsafe { slice::from_raw_parts_mut(self.block.start.as_ptr(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:p})", self.len, self.block.start)
    }
}
