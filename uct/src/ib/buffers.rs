//! Registered buffers of one size, obtained a chunk at a time.

// Maps memory that a device reads and writes.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use ucs::{Error, Result, Status};

use super::device::{Device, Region};
use super::queue::{Remote, Span};
use super::sys;
use crate::private::PrivateRange;

/// The most buffers that are registered at once.
const CHUNK: usize = 64;

/// The bytes of all buffers of the process.
static MAPPED: AtomicUsize = AtomicUsize::new(0);

/// A buffer's number, counted from 0 in the order of their making.
pub type Slot = u32;

struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// Gives a forked child zeros in its place, as that may still send on an inherited link.
    private: Option<PrivateRange>,
}

// SAFETY: it is plain memory that this value owns.
unsafe impl Send for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPED.fetch_sub(self.len, Relaxed);
        self.private = None;
        // SAFETY: it was mapped with this length, and no reference into it is left.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Its owner keeps track of which buffers the device is using.
pub struct Buffers {
    device: Arc<Device>,
    size: usize,
    access: u32,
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
            access: sys::ACCESS_LOCAL_WRITE,
            slots: Vec::new(),
            chunks: Vec::new(),
        }
    }

    /// Lets peers read all of them, with the key that [`remote`](Self::remote) gives.
    pub fn readable(mut self) -> Self {
        self.access |= sys::ACCESS_REMOTE_READ;
        self
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// The most memory that this process may lock, if there is a limit that it is held to.
    fn locked_limit() -> Option<usize> {
        let exempt =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        getrlimit(Resource::Memlock)
            .current
            .filter(|_| !exempt)
            .map(|limit| limit as usize)
    }

    /// Leaves a transport out, rather than fail every worker, where not even one could start with
    /// its first `bytes` of buffers.
    pub fn check_limit(what: &str, bytes: usize) -> Result<()> {
        // A card's own queues take about as much as the buffers.
        let needed = 2 * bytes;
        let Some(limit) = Self::locked_limit().filter(|&limit| limit < needed) else {
            return Ok(());
        };
        let message = format!(
            "{what} need {} KiB of locked memory for each worker, but the limit is {} KiB; \
             raise it with `ulimit -l unlimited` (Docker: --ulimit memlock=-1)",
            needed >> 10,
            limit >> 10
        );
        ucs::warn_once!("{message}");
        Err(Error::new(Status::NoMemory, message))
    }

    /// Adds buffers until there are `count`. After an error, those that were added stay.
    ///
    /// Once it has some, the buffers of the whole process keep to half of the limit on locked
    /// memory, which queue pairs and callers' memory need too.
    pub fn grow_to(&mut self, count: usize) -> Result<()> {
        let optional = (1..count).contains(&self.count());
        let limit = optional.then(Self::locked_limit).flatten();
        let stride = self.size.next_multiple_of(64);
        while self.count() < count {
            let more = CHUNK.min(count - self.count());
            let (len, rights) = (more * stride, ProtFlags::READ | ProtFlags::WRITE);
            if limit.is_some_and(|limit| MAPPED.load(Relaxed) + len > limit / 2) {
                let cause = std::io::Error::from_raw_os_error(libc::ENOMEM);
                return Err(self.device.error("add buffers", cause));
            }
            // SAFETY: a fresh mapping overlaps nothing.
            let raw =
                unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) }
                    .map_err(|cause| Error::os("map buffers", cause))?;
            MAPPED.fetch_add(len, Relaxed);
            let start = NonNull::new(raw.cast()).expect("mappings are never at address 0");
            let address = raw.expose_provenance();
            // SAFETY: the mapping ends it first, and a card may change these bytes anyway.
            let private = Some(unsafe { PrivateRange::new(address, len) });
            let mapping = Mapping {
                start,
                len,
                private,
            };
            // SAFETY: the mapping is ours, outlives the region, and no peer may write it. Keeping
            // it from children spares it the copy-on-write that old kernels would do after a fork.
            let region = unsafe {
                let _ = mm::madvise(raw, len, Advice::LinuxDontFork);
                self.device.register(address, len, self.access)?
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

    /// A buffer, as a peer names it.
    pub fn remote(&self, slot: Slot) -> Remote {
        let (address, lkey) = self.slots[slot as usize];
        let chunk = self.chunks.iter().rfind(|(region, _)| region.lkey == lkey);
        Remote {
            address: address as u64,
            rkey: chunk.expect("each buffer lies in a chunk").0.rkey,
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

/// Buffers to take and give back. More are made when they run out.
pub struct Pool {
    pub buffers: Buffers,
    free: Vec<Slot>,
    most: usize,
}

impl Pool {
    /// Starts with `least` buffers of `size` bytes.
    pub fn new(device: &Arc<Device>, size: usize, least: usize, most: usize) -> Result<Self> {
        let mut buffers = Buffers::new(device, size);
        buffers.grow_to(least)?;
        let mut free = Vec::with_capacity(most);
        free.extend(0..least as Slot);
        Ok(Self {
            buffers,
            free,
            most,
        })
    }

    /// Whether this many can be taken, which is at most as many as it started with.
    #[inline]
    pub fn has(&mut self, count: usize) -> bool {
        self.free.len() >= count || self.grow() >= count
    }

    #[cold]
    fn grow(&mut self) -> usize {
        let before = self.buffers.count();
        if let Err(why) = self.buffers.grow_to(self.most.min(before + CHUNK)) {
            ucs::warn_once!("sends may wait for buffers: {why}");
            self.most = before;
        }
        self.free
            .extend(before as Slot..self.buffers.count() as Slot);
        self.free.len()
    }

    /// A buffer that [`has`](Self::has) promised.
    #[inline]
    pub fn take(&mut self) -> Slot {
        self.free.pop().expect("a buffer is free")
    }

    #[inline]
    pub fn give(&mut self, slot: Slot) {
        self.free.push(slot);
    }
}
