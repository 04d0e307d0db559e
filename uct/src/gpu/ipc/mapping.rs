//! A peer's memory, as one of our devices sees it.

// Calls the driver.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::key::Key;
use super::lender::{self, Loan};
use crate::gpu::device::Device;
use crate::gpu::driver::{Code, Grant, Handle, IpcHandle};
use crate::gpu::extent::{DESCRIPTOR, Part};

/// A peer's pool, which its allocations are mapped through.
pub struct Pool {
    device: &'static Device,
    handle: Handle,
}

impl Pool {
    pub fn import(device: &'static Device, file: &OwnedFd) -> Result<Self, Code> {
        let (driver, _entered, mut handle) = (device.driver(), device.enter()?, Handle::NULL);
        // SAFETY: the driver checks the descriptor, and writes only the result.
        unsafe { driver.pool_import(&mut handle, file.as_raw_fd() as usize, DESCRIPTOR, 0) }?;
        let pool = Self { device, handle };
        // SAFETY: the pool exists, and there is one grant.
        unsafe { driver.pool_grant(handle, &Grant::to(device.id), 1) }.map(|()| pool)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: each mapping from the pool holds it.
            let _ = unsafe { self.device.driver().pool_destroy(self.handle) };
        }
    }
}

enum Way {
    Plain,
    /// Each part is mapped into a range of this length that we reserved.
    Virtual(usize),
    Pool(#[expect(dead_code, reason = "kept for its drop")] Arc<Pool>),
}

pub struct Mapping {
    device: &'static Device,
    way: Way,
    /// Its address here.
    address: usize,
    /// Its place in the peer, as far as it is known to be mapped.
    pub whole: Part,
    pub parts: Vec<Part>,
}

impl Mapping {
    pub fn of_plain(device: &'static Device, key: &Key) -> Result<Self, Code> {
        let (_entered, mut address) = (device.enter()?, 0);
        let (handle, flags) = (IpcHandle(key.handle), device.gpu.constants.ipc_open_flags);
        // SAFETY: the driver checks the handle, and writes only the result.
        unsafe { device.driver().ipc_open(&mut address, handle, flags) }?;
        Self::measured(device, Way::Plain, address, key)
    }

    pub fn of_pool(pool: &Arc<Pool>, mut loan: Loan, key: &Key) -> Result<Self, Code> {
        let (device, mut address) = (pool.device, 0);
        let (driver, _entered) = (device.driver(), device.enter()?);
        // SAFETY: the driver checks the pointer's data, and writes only the result.
        unsafe { driver.pool_import_pointer(&mut address, pool.handle, &mut loan.pointer) }?;
        Self::measured(device, Way::Pool(Arc::clone(pool)), address, key)
    }

    /// The length in the key is only the peer's word. The device must be current.
    fn measured(
        device: &'static Device,
        way: Way,
        address: usize,
        key: &Key,
    ) -> Result<Self, Code> {
        let mut mapping = Self {
            device,
            way,
            address,
            whole: key.whole,
            parts: Vec::new(),
        };
        let (mut base, mut len) = (0, 0);
        // SAFETY: the call only writes its results.
        unsafe { device.driver().address_range(&mut base, &mut len, address) }?;
        mapping.whole.len = key.whole.len.min((base + len - address) as u64);
        mapping.parts.push(mapping.whole);
        Ok(mapping)
    }

    pub fn of_virtual(device: &'static Device, key: &Key) -> Result<Self> {
        let (driver, len, mut address) = (device.driver(), key.whole.len as usize, 0);
        let failed = |code| driver.error("map it", code);
        let (_entered, mut next) = (device.enter().map_err(failed)?, lender::borrow(key)?);
        // SAFETY: the call only writes its result.
        unsafe { driver.range_reserve(&mut address, len, 0, 0, 0) }.map_err(failed)?;
        let mut mapping = Self {
            device,
            way: Way::Virtual(len),
            address,
            whole: Part {
                len: 0,
                ..key.whole
            },
            parts: Vec::new(),
        };
        while let left @ 1.. = key.whole.len - mapping.whole.len {
            let (Loan { part, .. }, file) = next()?;
            if part.start.wrapping_sub(key.whole.start) != mapping.whole.len
                || !(1..=left).contains(&part.len)
            {
                return Err(Error::new(Status::Protocol, "its parts do not add up"));
            }
            mapping.append(part, &file).map_err(failed)?;
        }
        // SAFETY: the range is ours and all mapped, and there is one grant.
        unsafe { driver.range_grant(address, len, &Grant::to(device.id), 1) }.map_err(failed)?;
        Ok(mapping)
    }

    /// The device must be current, and the part must fit in the rest of the reserved range.
    fn append(&mut self, part: Part, file: &OwnedFd) -> Result<(), Code> {
        let (driver, mut chunk) = (self.device.driver(), Handle::NULL);
        let place = self.address + self.whole.len as usize;
        // SAFETY: the driver checks the descriptor and the length. The mapping keeps the chunk.
        unsafe {
            driver.chunk_import(&mut chunk, file.as_raw_fd() as usize, DESCRIPTOR)?;
            let mapped = driver.chunk_map(place, part.len as usize, 0, chunk, 0);
            let _ = driver.chunk_release(chunk);
            mapped?;
        }
        self.whole.len += part.len;
        self.parts.push(part);
        Ok(())
    }

    /// Whether it covers these addresses of the peer.
    #[inline]
    pub fn holds(&self, remote: u64, len: usize) -> bool {
        self.whole.holds(remote, len)
    }

    /// What turns the peer's addresses into ours, when added with wrapping.
    pub fn shift(&self) -> usize {
        self.address.wrapping_sub(self.whole.start as usize)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // These steps fail only if the context is lost, and the mapping with it.
        let (driver, Ok(_entered)) = (self.device.driver(), self.device.enter()) else {
            return;
        };
        // SAFETY: every batch that uses the mapping holds it until its copies have ended.
        let _ = unsafe {
            match self.way {
                Way::Plain => driver.ipc_close(self.address),
                Way::Pool(_) => driver.free(self.address),
                Way::Virtual(reserved) => {
                    for part in &self.parts {
                        let place = (part.start as usize).wrapping_add(self.shift());
                        let _ = driver.chunk_unmap(place, part.len as usize);
                    }
                    driver.range_free(self.address, reserved)
                }
            }
        };
    }
}
