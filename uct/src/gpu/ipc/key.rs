//! What one process tells another about its allocations.

// Calls the driver.
#![allow(unsafe_code)]

use std::collections::HashMap;

use parking_lot::Mutex;
use ucs::Status;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::gpu::device::{Gpu, Uuid};
use crate::gpu::driver::IpcHandle;
use crate::gpu::region::Region;

/// Nothing tells of a freed allocation, so the cache starts over at this size.
const MAX_EXPORTS: usize = 4096;

/// Describes a whole allocation. It never leaves the host, so it has the host's byte order.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    pub process: u64,
    /// Tells the allocation from an earlier one at the same address.
    pub id: u64,
    pub start: u64,
    pub len: u64,
    pub gpu: Uuid,
    pub handle: [u8; 64],
}

/// The keys that this process has made, by the address of their allocations.
pub struct Exports {
    gpu: &'static Gpu,
    process: u64,
    keys: Mutex<HashMap<usize, Key>>,
}

impl Exports {
    pub fn new(gpu: &'static Gpu, process: u64) -> Self {
        let keys = Mutex::default();
        Self { gpu, process, keys }
    }

    pub fn key(&self, address: usize, len: usize) -> Result<Key, Status> {
        let region = Region::of(self.gpu, address);
        if !region.is_shareable() {
            return Err(Status::Unsupported);
        }
        if !region.holds(address, len) {
            return Err(Status::OutOfRange);
        }
        let mut keys = self.keys.lock();
        if let Some(key) = keys.get(&region.start).filter(|key| key.id == region.id) {
            return Ok(*key);
        }
        let key = self.make(&region)?;
        if keys.len() == MAX_EXPORTS {
            keys.clear();
        }
        keys.insert(region.start, key);
        Ok(key)
    }

    #[cold]
    fn make(&self, region: &Region) -> Result<Key, Status> {
        let (driver, mut handle) = (&self.gpu.driver, IpcHandle([0; 64]));
        // SAFETY: a context lives as long as its memory, and the call only writes its result.
        unsafe {
            let _entered = driver.enter(region.context)?;
            (driver.ipc_export)(&mut handle, region.start).check()?;
        }
        Ok(Key {
            process: self.process,
            id: region.id,
            start: region.start as u64,
            len: region.len as u64,
            gpu: self.gpu.device(region.ordinal)?.uuid,
            handle: handle.0,
        })
    }
}
