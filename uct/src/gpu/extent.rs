//! The whole allocations behind a range of device memory, and how they can be shared.

// Calls the driver.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use ucs::Status;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::device::Gpu;
use super::driver::Handle;
use super::region::{Kind, Region, attributes};

// Attributes that only CUDA is asked for.
const HANDLE_TYPES: u32 = 14;
const POOL: u32 = 17;
/// The handle type of a file descriptor.
pub const DESCRIPTOR: u32 = 1;

/// Where device memory came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The driver's plain allocator.
    Plain,
    /// Chunks that the program mapped side by side.
    Virtual,
    /// This stream-ordered pool.
    Pool(Handle),
}

/// One allocation, or one chunk of virtual memory.
#[derive(Clone, Copy, Debug, Default, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Part {
    /// Tells it from an earlier one at the same address.
    pub id: u64,
    pub start: u64,
    pub len: u64,
}

impl Part {
    pub fn addresses(&self) -> Range<usize> {
        self.start as usize..(self.start + self.len) as usize
    }

    #[inline]
    pub fn holds(&self, address: u64, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start);
        offset < self.len && len as u64 <= self.len - offset
    }

    /// Whether its owner must have freed it, to make `newer`.
    pub fn is_replaced_by(&self, newer: &Self) -> bool {
        self.id != newer.id && (self.holds(newer.start, 1) || newer.holds(self.start, 1))
    }
}

/// The parts that a range touches.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// What the driver says of the range's first byte.
    pub region: Region,
    pub source: Source,
    /// All parts as one. Its id changes when any of theirs does.
    pub whole: Part,
    /// Whether the driver may agree to name it to another process.
    pub shareable: bool,
}

impl Extent {
    pub fn of(gpu: &'static Gpu, address: usize, len: usize) -> Result<Self, Status> {
        let region = Region::of(gpu, address);
        if region.kind != Kind::Device {
            return Err(Status::Unsupported);
        }
        let mut extent = Self {
            region,
            source: Source::Plain,
            whole: Part {
                id: region.id,
                start: region.start as u64,
                len: region.len as u64,
            },
            shareable: true,
        };
        if region.context == Handle::NULL && gpu.driver.calls.chunk_retain.is_some() {
            let [types, pool] = attributes(gpu, [HANDLE_TYPES, POOL], address);
            extent.shareable = types as u32 & DESCRIPTOR != 0;
            extent.source = match pool {
                0 => Source::Virtual,
                pool => Source::Pool(Handle(pool as usize)),
            };
        }
        if extent.source == Source::Virtual {
            let (mut ids, mut bounds) = (DefaultHasher::new(), None);
            for_each_chunk(gpu, &region, address, len, |chunk, shareable| {
                chunk.hash(&mut ids);
                bounds.get_or_insert((chunk.start, 0)).1 += chunk.len;
                extent.shareable &= shareable;
                Ok(())
            })?;
            let ((start, len), id) = (bounds.unwrap_or_default(), ids.finish());
            extent.whole = Part { id, start, len };
        } else if !region.holds(address, len) {
            return Err(Status::OutOfRange);
        }
        Ok(extent)
    }
}

/// Visits the chunks of virtual memory that a range touches, with the device of `first` current.
/// The visitor is also told whether each can be shared.
pub fn for_each_chunk(
    gpu: &'static Gpu,
    first: &Region,
    address: usize,
    len: usize,
    mut visit: impl FnMut(Part, bool) -> Result<(), Status>,
) -> Result<(), Status> {
    let _entered = first.enter(gpu)?;
    let end = address.checked_add(len.max(1)).ok_or(Status::OutOfRange)?;
    let mut at = address;
    while at < end {
        let (mut start, mut len) = (0, 0);
        // SAFETY: the call only writes its results.
        let found = unsafe { gpu.driver.address_range(&mut start, &mut len, at) };
        if found.is_err() || at.wrapping_sub(start) >= len || start != at && at != address {
            return Err(Status::OutOfRange);
        }
        let [id, types] = attributes(gpu, [gpu.constants.pointer_buffer_id, HANDLE_TYPES], at);
        at = start + len;
        let (start, len) = (start as u64, len as u64);
        visit(Part { id, start, len }, types as u32 & DESCRIPTOR != 0)?;
    }
    Ok(())
}
