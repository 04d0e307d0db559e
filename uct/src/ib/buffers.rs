//! Registered buffers of one size, obtained a chunk at a time.

// Maps memory that a device reads and writes.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use ucs::{Error, Result};

use super::device::{Device, Region};
use super::queue::Span;
use super::sys;

/// The most buffers that are registered at once.
const CHUNK: usize = 64;

/// A buffer's number, counted from 0 in the order of their making.
pub type Slot = u32;

struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it is plain memory that this value owns.
unsafe impl Send for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it was mapped with this length, and no reference into it is left.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Its owner keeps track of which buffers the device is using.
pub struct Buffers {
    device: Arc<Device>,
    size: usize,
    /// Each buffer's address and key.
    slots: Vec<(usize, u32)>,
    chunks: Vec<(Region, Mapping)>,
}

impl Buffers {
    /// No buffers yet. Each will have `size` bytes, and start on a cache line.
    pub fn new(device: &Arc<Device>, size: usize) -> Self {
        Self {
            device: Arc::clone(device),
            size,
            slots: Vec::new(),
            chunks: Vec::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// Adds buffers until there are `count`. After an error, those that were added stay.
    pub fn grow_to(&mut self, count: usize) -> Result<()> {
        let stride = self.size.next_multiple_of(64);
        while self.count() < count {
            let more = CHUNK.min(count - self.count());
            let (len, rights) = (more * stride, ProtFlags::READ | ProtFlags::WRITE);
            // SAFETY: a fresh mapping overlaps nothing.
            let raw =
                unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) }
                    .map_err(|cause| Error::os("map buffers", cause))?;
            let start = NonNull::new(raw.cast()).expect("mappings are never at address 0");
            let (mapping, address) = (Mapping { start, len }, raw.expose_provenance());
            // SAFETY: the mapping is ours, outlives the region, and has no remote access. Keeping
            // it from children spares it the copy-on-write that old kernels would do after a fork.
            let region = unsafe {
                let _ = mm::madvise(raw, len, Advice::LinuxDontFork);
                self.device
                    .register(address, len, sys::ACCESS_LOCAL_WRITE)?
            };
            self.slots
                .extend((0..more).map(|index| (address + index * stride, region.lkey)));
            self.chunks.push((region, mapping));
        }
        Ok(())
    }

    /// The first `len` bytes of a buffer.
    #[inline]
    pub fn span(&self, slot: Slot, len: usize) -> Span {
        assert!(len <= self.size);
        let (address, lkey) = self.slots[slot as usize];
        Span {
            address,
            len: len as u32,
            lkey,
        }
    }

    /// # Safety
    /// No unfinished request may name the buffer.
    #[inline]
    pub unsafe fn bytes(&mut self, slot: Slot) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.slots[slot as usize].0);
        // SAFETY: the buffer lies in a mapping that `self` owns, and the device leaves it alone.
        unsafe { std::slice::from_raw_parts_mut(start, self.size) }
    }
}
