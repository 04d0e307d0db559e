//! Memory that peers can reach, or that lives on a device.

// Copies in and out of memory that is never shown as a slice.
#![allow(unsafe_code)]

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{fmt, ptr};

use ucs::{Result, Status};

use super::buffer::contiguous;
use super::{BufferMut, Context};
use crate::raw::{self, Data, Iov, MemoryType};

/// What the holders of a region's key may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Get.
    Read,
    /// Put.
    Write,
    /// Get, put and atomic operations.
    ReadWrite,
}

impl Access {
    fn bits(self) -> raw::Access {
        match self {
            Self::Read => raw::Access::READ,
            Self::Write => raw::Access::WRITE,
            Self::ReadWrite => raw::Access::all(),
        }
    }
}

/// Regions.
impl Context {
    /// Allocates a region. In host memory it starts as zeros, and peers on this host map it, so
    /// their puts, gets and atomic operations need no progress here.
    pub fn allocate(&self, len: usize, memory: MemoryType, access: Access) -> Result<Region> {
        Ok(self.region(self.0.allocate(len, memory, access.bits())?))
    }

    /// Makes a region of the `len` bytes at `start`, in memory of any type.
    ///
    /// # Safety
    /// The range must stay allocated, initialized and writable until the region and all its
    /// [slices](Region::slice) are dropped, which a request that holds one delays. Peers and
    /// operations may use it at any moment until then, so no reference to it may be live.
    /// An access that a peer on this host or another thread has begun by then may still finish,
    /// so agree with the peers before the memory is used for something else.
    pub unsafe fn map(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        let address = start.expose_provenance();
        // SAFETY: the caller keeps the range valid.
        Ok(self.region(unsafe { self.0.map(Iov { address, len }, None, access.bits()) }?))
    }

    fn region(&self, region: raw::Region) -> Region {
        let (range, memory) = (region.range(), region.memory());
        let context = self.clone();
        let mapping = Arc::new(Mapping { region, context });
        Region(Slice {
            mapping,
            range,
            memory,
        })
    }
}

struct Mapping {
    region: raw::Region,
    context: Context,
}

/// Host or device memory that peers reach with its [key](Self::key). It is also a
/// [buffer](super::Buffer).
///
/// Its bytes can change at any moment, so they are never a `[u8]`: copy them in and out. Bytes
/// that are read while they are written may be any mix of old and new.
///
/// When it and its slices are dropped, its keys go stale. Dropping a [mapped](Context::map) one in
/// the middle of a peer's get may reset that peer's connection.
#[derive(Debug)]
pub struct Region(Slice);

/// Part of a [`Region`], as a [buffer](super::Buffer). It keeps the region alive.
#[derive(Clone)]
pub struct Slice {
    mapping: Arc<Mapping>,
    range: Iov,
    memory: MemoryType,
}

contiguous! {
    [] Slice, |this| (this.range, this.memory);
    [] &Slice, |this| (this.range, this.memory);
    [] Region, |this| (this.0.range, this.0.memory);
    [] &Region, |this| (this.0.range, this.0.memory);
}

impl BufferMut for Slice {}
impl BufferMut for &Slice {}
impl BufferMut for Region {}
impl BufferMut for &Region {}

impl Region {
    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.0.range.len
    }

    /// Where it lives.
    pub fn memory_type(&self) -> MemoryType {
        self.0.memory
    }

    /// Its first byte, in the address space of its memory type.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0.range.address)
    }

    /// The bytes that a peer [unpacks](super::Endpoint::unpack_key) to reach the region, through
    /// any worker of this context.
    pub fn key(&self) -> Vec<u8> {
        self.0.mapping.region.pack_key()
    }

    fn address(&self, offset: usize, len: usize) -> Result<usize, Status> {
        match offset.checked_add(len) {
            Some(end) if end <= self.size() => Ok(self.0.range.address + offset),
            _ => Err(Status::OutOfRange),
        }
    }

    /// The part at `range`, which must lie within the region.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice, Status> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.size()),
        };
        let (start, end) = start.zip(end).ok_or(Status::OutOfRange)?;
        let len = end.checked_sub(start).ok_or(Status::OutOfRange)?;
        let address = self.address(start, len)?;
        let range = Iov { address, len };
        Ok(Slice {
            range,
            ..self.0.clone()
        })
    }

    /// Copies out the bytes at `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Status> {
        let source = self.address(offset, into.len())?;
        let target = into.as_mut_ptr().expose_provenance();
        // SAFETY: the source is within the region, and no slice overlaps a region.
        unsafe { self.0.mapping.context.0.copy(target, source, into.len()) }
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        let target = self.address(offset, bytes.len())?;
        let source = bytes.as_ptr().expose_provenance();
        // SAFETY: the target is within the region, and no slice overlaps a region.
        unsafe { self.0.mapping.context.0.copy(target, source, bytes.len()) }
    }

    /// The aligned word of host memory at `offset`. Operations on it are atomic with peers'.
    pub fn word(&self, offset: usize) -> Result<&AtomicU64, Status> {
        if self.0.memory != MemoryType::Host {
            return Err(Status::Unsupported);
        }
        let word = ptr::with_exposed_provenance_mut::<u64>(self.address(offset, 8)?);
        if !word.is_aligned() {
            return Err(Status::OutOfRange);
        }
        // SAFETY: it is aligned, writable and lives as long as the region.
        Ok(unsafe { AtomicU64::from_ptr(word) })
    }
}

impl fmt::Debug for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Iov { address, len } = self.range;
        write!(f, "{len} bytes of {} memory at {address:#x}", self.memory)
    }
}
