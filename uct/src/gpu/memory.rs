//! Allocation, pinning, and single copies.

// Calls the driver, and handles raw addresses.
#![allow(unsafe_code)]

use std::ptr;

use ucs::Status;

use super::device::{Device, Gpu};
use super::driver::{Code, Handle};
use super::region::{Kind, Region};
use crate::Allocation;

const MANAGED_ATTACH_GLOBAL: u32 = 1;

/// Memory from the driver.
pub struct Memory {
    device: &'static Device,
    kind: Kind,
    address: usize,
}

impl Memory {
    /// Host memory comes pinned and zeroed.
    pub fn new(device: &'static Device, kind: Kind, len: usize) -> Result<Self, Code> {
        // The driver refuses an empty allocation.
        let (driver, len, mut address) = (device.driver(), len.max(1), 0);
        let _entered = device.enter()?;
        // SAFETY: the calls only write their result, which then has room for `len` bytes.
        unsafe {
            match kind {
                Kind::Device => driver.alloc(&mut address, len)?,
                Kind::Managed => driver.alloc_managed(&mut address, len, MANAGED_ATTACH_GLOBAL)?,
                Kind::Pinned | Kind::Pageable => {
                    let flags = device.gpu.constants.pin_flags;
                    match driver.calls.alloc_host {
                        Some(_) => driver.alloc_host(&mut address, len)?,
                        None => driver.alloc_host_with_flags(&mut address, len, flags)?,
                    }
                    ptr::write_bytes(address as *mut u8, 0, len);
                }
            }
        }
        Ok(Self {
            device,
            kind,
            address,
        })
    }
}

impl Allocation for Memory {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let driver = self.device.driver();
        // Both steps fail only once the driver has shut down, which frees everything.
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: the memory is ours, and came from the matching call.
            let _ = unsafe {
                match self.kind.is_host() {
                    true => driver.free_host(self.address),
                    false => driver.free(self.address),
                }
            };
        }
    }
}

/// Keeps somebody else's host memory pinned.
pub struct Pin {
    device: &'static Device,
    address: usize,
}

impl Pin {
    /// # Safety
    /// The range must stay allocated until the result is dropped.
    pub unsafe fn new(device: &'static Device, address: usize, len: usize) -> Result<Self, Code> {
        let (_entered, flags) = (device.enter()?, device.gpu.constants.pin_flags);
        // SAFETY: the caller's promise.
        unsafe { device.driver().pin(address, len, flags) }?;
        Ok(Self { device, address })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: undoes what `new` did.
            let _ = unsafe { self.device.driver().unpin(self.address) };
        }
    }
}

/// A copy on a stream of its own. Dropping it waits for the end.
pub struct RunningCopy(Option<(&'static Device, Handle)>);

impl RunningCopy {
    /// Starts a copy between any two kinds of memory.
    ///
    /// # Safety
    /// `source` must be readable and `target` writable for `len` bytes, without overlap, until the
    /// result is dropped.
    pub(super) unsafe fn start(
        gpu: &'static Gpu,
        target: usize,
        source: usize,
        len: usize,
    ) -> Result<Self, Code> {
        if len == 0 {
            return Ok(Self(None));
        }
        let mut ends = [target, source].into_iter().map(|end| Region::of(gpu, end));
        let Some(region) = ends.find(|region| !region.kind.is_host()) else {
            // SAFETY: the caller's promise, and both ends are host memory.
            unsafe { ptr::copy_nonoverlapping(source as *const u8, target as *mut u8, len) };
            return Ok(Self(None));
        };
        let device = gpu.device(region.ordinal)?;
        let (_entered, stream) = (device.enter()?, device.stream()?);
        let running = Self(Some((device, stream)));
        // SAFETY: the caller's promise.
        unsafe { device.copy(target, source, len, stream) }.map(|()| running)
    }

    /// Waits for the end, and says how it went.
    pub fn wait(mut self) -> Result<(), Status> {
        self.finish()
    }

    fn finish(&mut self) -> Result<(), Status> {
        let Some((device, stream)) = self.0.take() else {
            return Ok(());
        };
        let result = device.wait(stream);
        device.spare_streams.lock().push(stream);
        result.map_err(|code| copy_failed(device.gpu, code))
    }
}

impl Drop for RunningCopy {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

#[cold]
pub fn copy_failed(gpu: &Gpu, code: Code) -> Status {
    ucs::warn!("{}", gpu.driver.error("copy GPU memory", code));
    code.into()
}
