//! Many small copies as one kernel launch. Each costs the driver microseconds on its own.

// Calls the driver, and writes memory that kernels read.
#![allow(unsafe_code)]

use std::ptr;

use super::device::Device;
use super::driver::{Code, Handle};
use super::memory::Memory;
use super::region::Kind;
use crate::Allocation;

/// The kernel's loops are written for this many.
const THREADS: u32 = 256;
/// A long list takes several launches, so the GPU works on one while the next is written.
const TABLE_PIECES: usize = 4096;

/// One copy, laid out as the kernel reads it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Piece {
    pub target: usize,
    pub source: usize,
    pub len: usize,
}

impl Piece {
    /// The most that one block of the kernel's threads is given.
    const SHARE: usize = 32 << 10;

    pub fn shares(self) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(Self::SHARE).map(move |at| Self {
            len: Self::SHARE.min(self.len - at),
            ..self.skip(at)
        })
    }

    /// What follows its first `count` bytes.
    pub fn skip(self, count: usize) -> Self {
        Self {
            target: self.target + count,
            source: self.source + count,
            len: self.len - count,
        }
    }
}

/// The gather kernel, loaded on one device.
#[derive(Clone, Copy)]
pub struct Kernel(Handle);

impl Kernel {
    /// Has the driver compile it the first time, which may fail.
    pub fn of(device: &Device) -> Option<Self> {
        *device.kernel.get_or_init(|| {
            let warn = |&code: &Code| {
                let failure = device.driver().error("load the gather kernel", code);
                ucs::warn!("{failure}; small GPU transfers will be copied one by one");
            };
            Self::load(device).inspect_err(warn).ok()
        })
    }

    fn load(device: &Device) -> Result<Self, Code> {
        let (driver, _entered) = (device.driver(), device.enter()?);
        let (mut module, mut function) = (Handle::NULL, Handle::NULL);
        // SAFETY: both strings end with a zero, and the module is never unloaded.
        unsafe {
            (driver.module_load)(&mut module, device.gpu.vendor.gather.as_ptr()).check()?;
            (driver.module_function)(&mut function, module, c"gather".as_ptr()).check()?;
        }
        Ok(Self(function))
    }
}

/// Pieces in pinned memory, which the kernel reads in place.
pub struct Table {
    memory: Memory,
    kernel: Kernel,
    launched: usize,
    len: usize,
}

impl Table {
    pub fn new(device: &'static Device, kernel: Kernel) -> Result<Self, Code> {
        Ok(Self {
            memory: Memory::new(device, Kind::Pinned, TABLE_PIECES * size_of::<Piece>())?,
            kernel,
            launched: 0,
            len: 0,
        })
    }

    pub fn is_full(&self) -> bool {
        self.len == TABLE_PIECES
    }

    /// Starts over. Every launch must have ended.
    pub fn clear(&mut self) {
        (self.launched, self.len) = (0, 0);
    }

    #[inline]
    pub fn push(&mut self, piece: Piece) {
        assert!(!self.is_full());
        // SAFETY: the slot is inside the table, and no launch covers it yet.
        unsafe { self.slot(self.len).write(piece) };
        self.len += 1;
    }

    fn slot(&self, index: usize) -> *mut Piece {
        (self.memory.address() as *mut Piece).wrapping_add(index)
    }

    /// Starts the copies that were pushed since the last launch.
    ///
    /// # Safety
    /// `device` must be the table's and the stream's, and current. Its kernels must be able to
    /// use the pieces' memory until the stream has passed this point.
    pub unsafe fn launch(&mut self, device: &Device, stream: Handle) -> Result<(), Code> {
        let (first, blocks) = (self.slot(self.launched), (self.len - self.launched) as u32);
        if blocks == 0 {
            return Ok(());
        }
        self.launched = self.len;
        let (launch, kernel) = (device.driver().launch, self.kernel.0);
        let arguments = [ptr::from_ref(&first).cast()];
        let arguments = arguments.as_ptr();
        // SAFETY: the caller's promise. The kernel takes this one argument.
        unsafe { launch(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, 0) }.check()
    }
}
