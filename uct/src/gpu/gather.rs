//! The kernel that copies: many small pieces in one launch, or one that reports its own end.
//! The driver spends microseconds on each copy, and more on the event that follows it.

// Calls the driver, and writes memory that kernels read.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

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
        let text = device.gpu.vendor.gather?;
        *device.kernel.get_or_init(|| {
            let warn = |&code: &Code| {
                let failure = device.driver().error("load the gather kernel", code);
                ucs::warn!("{failure}; small GPU transfers will be copied one by one");
            };
            Self::load(device, text).inspect_err(warn).ok()
        })
    }

    fn load(device: &Device, text: &CStr) -> Result<Self, Code> {
        let (driver, _entered) = (device.driver(), device.enter()?);
        let (mut module, mut function) = (Handle::NULL, Handle::NULL);
        // SAFETY: both strings end with a zero, and the module is never unloaded.
        unsafe {
            driver.module_load(&mut module, text.as_ptr())?;
            driver.module_function(&mut function, module, c"gather".as_ptr())?;
        }
        Ok(Self(function))
    }

    /// # Safety
    /// `device` must be the kernel's and the stream's, and current. Its kernels must be able to
    /// use what the arguments name until the stream has passed this point.
    unsafe fn launch(
        self,
        device: &Device,
        stream: Handle,
        blocks: usize,
        arguments: [usize; 6],
    ) -> Result<(), Code> {
        let places = arguments.each_ref().map(|word| ptr::from_ref(word).cast());
        let (driver, blocks, places) = (device.driver(), blocks as u32, places.as_ptr());
        // SAFETY: the caller's promise. The kernel takes these six words.
        unsafe { driver.launch(self.0, blocks, 1, 1, THREADS, 1, 1, 0, stream, places, 0) }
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
        let (first, blocks) = (self.slot(self.launched) as usize, self.len - self.launched);
        if blocks == 0 {
            return Ok(());
        }
        self.launched = self.len;
        // SAFETY: the caller's promise.
        unsafe { (self.kernel).launch(device, stream, blocks, [first, 0, 0, 0, 0, 0]) }
    }
}

/// Runs one copy at a time, whose thread blocks each report their end in pinned memory.
pub struct Beacon {
    flags: Memory,
    kernel: Kernel,
    serial: u32,
    /// How many blocks have yet to be seen to end.
    waiting: usize,
}

impl Beacon {
    /// The kernel's own number.
    const SHARE: usize = 16 << 10;
    const MAX_BLOCKS: usize = 256;
    /// Beyond this, the driver copies misaligned bytes faster than the kernel.
    const MAX_MISALIGNED: usize = 1024;

    pub fn new(device: &'static Device) -> Option<Self> {
        let len = Self::MAX_BLOCKS * size_of::<AtomicU32>();
        Some(Self {
            kernel: Kernel::of(device)?,
            flags: Memory::new(device, Kind::Pinned, len).ok()?,
            serial: 0,
            waiting: 0,
        })
    }

    pub fn suits(piece: Piece) -> bool {
        match (piece.target | piece.source) % 16 {
            0 => piece.len <= Self::MAX_BLOCKS * Self::SHARE,
            _ => piece.len <= Self::MAX_MISALIGNED,
        }
    }

    /// # Safety
    /// As for [`Table::launch`]. The piece must [suit](Self::suits), and the last one have ended.
    pub unsafe fn launch(
        &mut self,
        device: &Device,
        stream: Handle,
        piece: Piece,
    ) -> Result<(), Code> {
        self.serial = self.serial.checked_add(1).unwrap_or_else(|| {
            // A flag that has not been used for so long would pass for a fresh one.
            (self.flags().iter()).for_each(|flag| flag.store(0, Ordering::Relaxed));
            1
        });
        self.waiting = piece.len.div_ceil(Self::SHARE);
        let (flags, serial) = (self.flags.address(), self.serial as usize);
        let arguments = [0, piece.target, piece.source, piece.len, flags, serial];
        // SAFETY: the caller's promise. There is a flag for each block.
        unsafe { self.kernel.launch(device, stream, self.waiting, arguments) }
    }

    pub fn has_ended(&mut self) -> bool {
        // Pairs with the kernel's fence.
        while let Some(last) = self.waiting.checked_sub(1)
            && self.flags()[last].load(Ordering::Acquire) == self.serial
        {
            self.waiting = last;
        }
        self.waiting == 0
    }

    fn flags(&self) -> &[AtomicU32; Self::MAX_BLOCKS] {
        // SAFETY: the memory is ours, zeroed, aligned and this long.
        unsafe { &*(self.flags.address() as *const _) }
    }
}
