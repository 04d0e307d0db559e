//! A position in a caller's buffer. Every access to callers' memory by the CPU goes through here.

// Follows the pointers that callers vouched for in `Cursor::new`.
#![allow(unsafe_code)]

use std::hint::cold_path;
use std::ptr::{self, NonNull};
use std::slice;

use ucs::Status;
use uct::{Block, MemoryType, Pace, RunningCopy};

use super::direct::Direction;
use super::{Context, Data, Iov, Packer};

#[derive(Clone, Copy, Debug)]
enum Shape {
    Contiguous(usize),
    Scattered(NonNull<[Iov]>),
    Blocks(NonNull<[Block]>),
    Packed(NonNull<dyn Packer>),
}

#[derive(Debug)]
pub(super) struct Cursor {
    shape: Shape,
    memory: MemoryType,
    len: usize,
    offset: usize,
    /// In a list: the piece that holds `offset`, and the offset at which that piece starts.
    piece: usize,
    piece_start: usize,
}

// SAFETY: as for `Data`, the caller vouched for use on whichever thread drives the engine.
unsafe impl Send for Cursor {}

/// An unused cursor over one range of host memory, in two words.
pub(super) struct Spot(Iov);

impl Spot {
    pub const NOWHERE: Self = Self(Iov { address: 1, len: 0 });
    pub const LONGEST_SHORT: usize = 16;

    /// # Safety
    /// As for [`Cursor::new`], and the range is in host memory.
    #[inline(always)]
    pub unsafe fn new(range: Iov) -> Self {
        Self(range)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether [`fill`](Self::fill) copies this many bytes without a call.
    #[inline(always)]
    pub fn is_short(len: usize) -> bool {
        (8..=Self::LONGEST_SHORT).contains(&len)
    }

    /// Leaves no room behind.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        let (address, len) = (self.0.address, std::mem::take(&mut self.0.len));
        Self(Iov { address, len })
    }

    /// Copies `bytes` to its start, if they fit.
    #[inline(always)]
    pub fn fill(&mut self, bytes: &[u8]) {
        self.fill_at(Pace::Run, bytes);
    }

    /// The same for a copy that may not be one of a run.
    #[inline(always)]
    pub fn fill_at(&mut self, pace: Pace, bytes: &[u8]) {
        if bytes.len() <= self.0.len {
            // SAFETY: the range is empty, or writable by the promise of `Cursor::new` or `Spot::new`.
            unsafe { copy(bytes.as_ptr(), self.0.address as *mut u8, bytes.len(), pace) };
        }
    }
}

impl From<Spot> for Cursor {
    #[inline(always)]
    fn from(Spot(range): Spot) -> Self {
        match range {
            Iov { len: 0, .. } => Self::EMPTY,
            Iov { address, len } => Self::with(Shape::Contiguous(address), MemoryType::Host, len),
        }
    }
}

impl Cursor {
    pub const EMPTY: Self = Self::with(Shape::Contiguous(1), MemoryType::Host, 0);

    #[inline]
    const fn with(shape: Shape, memory: MemoryType, len: usize) -> Self {
        Self {
            shape,
            memory,
            len,
            offset: 0,
            piece: 0,
            piece_start: 0,
        }
    }

    /// # Safety
    /// The memory, and any list or packer, must be valid and otherwise unused whenever the cursor
    /// is used. It must be writable unless the cursor is only read.
    #[inline(always)]
    pub unsafe fn new(context: &Context, data: Data) -> Self {
        match data {
            Data::Contiguous(Iov { len: 0, .. }, _) => Self::EMPTY,
            Data::Contiguous(range, memory) => {
                let memory = memory.unwrap_or_else(|| context.classify(range.address));
                Self::with(Shape::Contiguous(range.address), memory, range.len)
            }
            Data::Scattered(list, memory) => {
                let Self { memory, len, .. } =
                    Self::listed(context, Shape::Scattered(list), memory);
                Self::with(Shape::Scattered(list), memory, len)
            }
            Data::Packed(mut packer) => {
                // SAFETY: the caller's promise.
                let len = unsafe { packer.as_mut() }.packed_len();
                Self::with(Shape::Packed(packer), MemoryType::Host, len)
            }
        }
    }

    /// An unused cursor, rebuilt for a call that is not inlined. As the original then never needs an
    /// address, the inlined paths keep it in registers.
    #[inline(always)]
    pub fn moved(self) -> Self {
        Self::with(self.shape, self.memory, self.len)
    }

    /// A cursor over the local sides of blocks.
    ///
    /// # Safety
    /// As for [`Cursor::new`].
    pub unsafe fn over(
        context: &Context,
        list: NonNull<[Block]>,
        memory: Option<MemoryType>,
    ) -> Self {
        Self::listed(context, Shape::Blocks(list), memory)
    }

    fn listed(context: &Context, shape: Shape, memory: Option<MemoryType>) -> Self {
        let mut cursor = Self::with(shape, MemoryType::Host, 0);
        let pieces = || (0..).map_while(|index| cursor.piece_at(index));
        let len = pieces().fold(0usize, |sum, piece| sum.saturating_add(piece.len));
        if let Some(first) = pieces().find(|piece| piece.len > 0) {
            cursor.memory = memory.unwrap_or_else(|| context.classify(first.address));
        }
        cursor.len = len;
        cursor
    }

    fn piece_at(&self, index: usize) -> Option<Iov> {
        match self.shape {
            // SAFETY: the list is valid by the promise of `new`.
            Shape::Scattered(list) => unsafe { list.as_ref() }.get(index).copied(),
            _ => self.blocks()?.get(index).map(|block| Iov {
                address: block.local,
                len: block.len,
            }),
        }
    }

    pub fn blocks(&self) -> Option<&[Block]> {
        if let Shape::Blocks(list) = self.shape {
            // SAFETY: the list is valid by the promise of `over`.
            Some(unsafe { list.as_ref() })
        } else {
            None
        }
    }

    /// The first byte's address, if the buffer is one range.
    #[inline]
    pub fn address(&self) -> Option<usize> {
        if let Shape::Contiguous(address) = self.shape {
            Some(address)
        } else {
            None
        }
    }

    #[inline]
    pub fn memory(&self) -> MemoryType {
        self.memory
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    #[inline]
    pub fn left(&self) -> usize {
        self.len - self.offset
    }

    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.offset += count.min(self.left());
    }

    pub fn rewind(&mut self) {
        (self.offset, self.piece, self.piece_start) = (0, 0, 0);
    }

    /// The contiguous run at the cursor, up to `limit` bytes; none for a packer or at the end.
    #[inline]
    fn run(&mut self, limit: usize) -> Option<Iov> {
        if let Shape::Contiguous(address) = self.shape {
            let len = self.left().min(limit);
            return (len > 0).then_some(Iov {
                address: address + self.offset,
                len,
            });
        }
        loop {
            let piece = self.piece_at(self.piece)?;
            let skip = self.offset - self.piece_start;
            if skip < piece.len {
                let len = limit.min(piece.len - skip);
                return (len > 0).then_some(Iov {
                    address: piece.address + skip,
                    len,
                });
            }
            self.piece += 1;
            self.piece_start += piece.len;
        }
    }

    /// The next bytes in place, if the CPU can read them there. Does not advance.
    #[inline]
    pub fn peek(&mut self, limit: usize) -> Option<&[u8]> {
        let run = self
            .run(limit)
            .filter(|_| self.memory == MemoryType::Host)?;
        // SAFETY: the run lies in host memory that is readable by the promise of `new`.
        Some(unsafe { slice::from_raw_parts(run.address as *const u8, run.len) })
    }

    /// The whole buffer, if it is one range of host memory.
    #[inline]
    pub fn whole(&mut self) -> Option<&[u8]> {
        let address = self.address().filter(|_| self.memory == MemoryType::Host)?;
        // SAFETY: the range is host memory that is readable by the promise of `new`.
        Some(unsafe { slice::from_raw_parts(address as *const u8, self.len) })
    }

    /// The whole buffer, if it is one range of host memory. The spot takes the cursor's place.
    #[inline(always)]
    pub fn spot(&self) -> Option<Spot> {
        let address = self.address().filter(|_| self.memory == MemoryType::Host)?;
        let len = self.len;
        Some(Spot(Iov { address, len }))
    }

    /// The next bytes in place, if the CPU can write them there. Does not advance.
    pub fn landing(&mut self, limit: usize) -> Option<&mut [u8]> {
        let run = self
            .run(limit)
            .filter(|_| self.memory == MemoryType::Host)?;
        // SAFETY: the run lies in host memory that is writable and ours by the promise of `new`.
        Some(unsafe { slice::from_raw_parts_mut(run.address as *mut u8, run.len) })
    }

    /// Any part of the buffer, if it is one range of host memory that may be written.
    pub fn window(&mut self, part: std::ops::Range<usize>) -> Option<&mut [u8]> {
        let Spot(Iov { address, len }) = self.spot()?;
        // SAFETY: the range is host memory that is writable and ours by the promise of `new`.
        unsafe { slice::from_raw_parts_mut(address as *mut u8, len) }.get_mut(part)
    }

    /// Copies `bytes` into the buffer and advances.
    #[inline(always)]
    pub fn write(&mut self, context: &Context, bytes: &[u8]) -> Result<(), Status> {
        if bytes.len() > self.left() {
            cold_path();
            return Err(Status::Truncated);
        }
        let (Shape::Contiguous(address), MemoryType::Host) = (&self.shape, self.memory) else {
            cold_path();
            return self.scatter(context, bytes);
        };
        // SAFETY: the target is within a buffer that is writable by the promise of `new`.
        unsafe {
            copy(
                bytes.as_ptr(),
                (address + self.offset) as *mut u8,
                bytes.len(),
                Pace::Run,
            )
        };
        self.offset += bytes.len();
        Ok(())
    }

    fn scatter(&mut self, context: &Context, mut bytes: &[u8]) -> Result<(), Status> {
        if let Shape::Packed(mut packer) = self.shape
            && !bytes.is_empty()
        {
            // SAFETY: the packer is valid and ours by the promise of `new`.
            unsafe { packer.as_mut() }.unpack(self.offset, bytes)?;
            self.offset += bytes.len();
        }
        while let Some(run) = self.run(bytes.len()) {
            // SAFETY: the run is writable by the promise of `new`, and no longer than `bytes`.
            unsafe { context.copy_as(self.memory, run.address, bytes.as_ptr() as usize, run.len)? };
            self.offset += run.len;
            bytes = &bytes[run.len..];
        }
        Ok(())
    }

    /// Copies from the buffer and advances. Only a packer may fill less than all of `into`, and
    /// then only before its last bytes.
    #[inline(always)]
    pub fn read(&mut self, context: &Context, into: &mut [u8]) -> Result<usize, Status> {
        let (Shape::Contiguous(address), MemoryType::Host) = (&self.shape, self.memory) else {
            return self.gather(context, into);
        };
        let count = into.len().min(self.left());
        // SAFETY: the source is within a buffer that is readable by the promise of `new`.
        unsafe {
            copy(
                (address + self.offset) as *const u8,
                into.as_mut_ptr(),
                count,
                Pace::Run,
            )
        };
        self.offset += count;
        Ok(count)
    }

    fn gather(&mut self, context: &Context, into: &mut [u8]) -> Result<usize, Status> {
        let wanted = into.len().min(self.left());
        let mut filled = 0;
        while filled < wanted {
            let room = &mut into[filled..wanted];
            let count = if let Shape::Packed(mut packer) = self.shape {
                // SAFETY: the packer is valid and ours by the promise of `new`.
                unsafe { packer.as_mut() }
                    .pack(self.offset, room)
                    .min(room.len())
            } else {
                let run = self.run(room.len()).ok_or(Status::InvalidParam)?;
                let target = room.as_mut_ptr() as usize;
                // SAFETY: the run is readable by the promise of `new`, and no longer than `room`.
                unsafe { context.copy_as(self.memory, target, run.address, run.len)? };
                run.len
            };
            match count {
                0 if filled > 0 && room.len() < self.left() => break,
                0 => return Err(Status::InvalidParam),
                _ => (filled, self.offset) = (filled + count, self.offset + count),
            }
        }
        Ok(filled)
    }

    /// Starts a copy between `host` and the next `len` bytes, if those are one range on a device.
    /// Does not advance.
    ///
    /// # Safety
    /// `host` must have room for them. It and the buffer must be left alone until the copy ends.
    pub unsafe fn start_copy(
        &mut self,
        context: &Context,
        direction: Direction,
        host: usize,
        len: usize,
    ) -> Option<RunningCopy> {
        let device = context.device(self.memory).ok()?;
        let run = self.run(len).filter(|run| run.len == len)?;
        let (target, source) = match direction {
            Direction::Get => (host, run.address),
            Direction::Put => (run.address, host),
        };
        // SAFETY: the caller's promise, and that of `new`.
        unsafe { device.start_copy(target, source, len) }.ok()
    }
}

/// [`uct::copy`], without a call for the sizes whose rate matters most.
///
/// # Safety
/// As for that function.
#[inline(always)]
unsafe fn copy(source: *const u8, target: *mut u8, len: usize, pace: Pace) {
    // SAFETY: both words lie within `len` bytes, and are read before either is written.
    unsafe {
        if Spot::is_short(len) {
            let words = [0, len - 8].map(|at| (at, source.add(at).cast::<u64>().read_unaligned()));
            for (at, word) in words {
                target.add(at).cast::<u64>().write_unaligned(word);
            }
        } else {
            uct::copy(source, target, len, pace);
        }
    }
}

impl Context {
    /// Copies between any types of memory, and waits for the end.
    ///
    /// # Safety
    /// `source` must be readable and `target` writable for `len` bytes, without overlap.
    pub unsafe fn copy(&self, target: usize, source: usize, len: usize) -> Result<(), Status> {
        let memory = self.classify(target).max(self.classify(source));
        if memory == MemoryType::Host {
            // SAFETY: the caller's promise.
            unsafe { copy_unseen(target, source, len) };
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.copy_as(memory, target, source, len) }
    }

    /// [`Context::copy`], where each side is host memory or of type `memory`.
    unsafe fn copy_as(
        &self,
        memory: MemoryType,
        to: usize,
        from: usize,
        len: usize,
    ) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe {
            match memory {
                _ if len == 0 => {}
                MemoryType::Host => ptr::copy(from as *const u8, to as *mut u8, len),
                _ if let Some((shortcut, domain)) = self.shortcut(memory)
                    && len <= shortcut.longest
                    && domain.copy(to, from, len).is_ok() => {}
                _ => self.device(memory)?.copy(to, from, len)?,
            }
        }
        Ok(())
    }
}

/// Copies in foreign code that the compiler cannot look into. So other threads may write the bytes
/// meanwhile, as other processes and devices may, and only their values are in doubt.
///
/// # Safety
/// As for [`Context::copy`].
unsafe fn copy_unseen(target: usize, source: usize, len: usize) {
    use std::ffi::c_void;
    type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    unsafe extern "C" {
        fn memmove(target: *mut c_void, source: *const c_void, len: usize) -> *mut c_void;
    }
    static COPY: Copy = memmove;
    // SAFETY: the caller's promise.
    unsafe { ptr::read_volatile(&raw const COPY)(target as _, source as _, len) };
}
