//! Values that convert themselves to and from bytes, a piece at a time.

// Lends the engine a datatype that may borrow.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::{fmt, mem};

use ucs::Status;

use super::buffer::{Buffer, BufferMut, Describe};
use crate::raw::{Data, Iov, Packer};

/// The most that a datatype converts in one call.
const PIECE: usize = 8192;

/// A value that is sent or received without a copy of its whole packed form. Wrap it in
/// [`Packed`].
///
/// Pieces come in order, but may start and end anywhere, and the first may come again. They are
/// converted during progress, so these methods must not use the worker. If `pack` or `unpack`
/// panics, the operation fails with [`Status::InvalidParam`].
pub trait Datatype: Send {
    /// The length of the packed form: what a send sends, and the most that a receive takes.
    fn packed_len(&self) -> usize;

    /// Fills `into` with the packed form, from `offset` on.
    fn pack(&mut self, offset: usize, into: &mut [u8]);

    /// Takes in the piece of the packed form at `offset`. An error fails the receive.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status>;
}

/// A [`Datatype`] as a buffer. It dereferences to the value, and can be used many times.
pub struct Packed<T>(Box<Adapter<T>>);

struct Adapter<T> {
    value: T,
    len: usize,
    /// The engine's own slices may lie in memory that a peer can write, so safe code gets this.
    piece: Box<[u8]>,
}

impl<T: Datatype> Packed<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        let (len, piece) = (0, vec![0; PIECE].into());
        Self(Box::new(Adapter { value, len, piece }))
    }

    /// Takes the value back.
    pub fn into_inner(self) -> T {
        self.0.value
    }
}

/// Keeps a panic from unwinding through the engine. The panic hook has reported it.
fn contain<T>(convert: impl FnOnce() -> T) -> Option<T> {
    // Dropping the payload could panic again.
    catch_unwind(AssertUnwindSafe(convert))
        .map_err(std::mem::forget)
        .ok()
}

impl<T: Datatype> Packer for Adapter<T> {
    fn packed_len(&mut self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> usize {
        let len = into.len().min(self.len.saturating_sub(offset));
        let packed = contain(|| {
            for (into, offset) in into[..len].chunks_mut(PIECE).zip((offset..).step_by(PIECE)) {
                let piece = &mut self.piece[..into.len()];
                self.value.pack(offset, piece);
                into.copy_from_slice(piece);
            }
        });
        packed.map_or(0, |()| len)
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        let unpacked = contain(|| {
            for (bytes, offset) in bytes.chunks(PIECE).zip((offset..).step_by(PIECE)) {
                let piece = &mut self.piece[..bytes.len()];
                piece.copy_from_slice(bytes);
                self.value.unpack(offset, piece)?;
            }
            Ok(())
        });
        unpacked.unwrap_or(Err(Status::InvalidParam))
    }
}

impl<T: Datatype> Describe for Packed<T> {
    fn data(&mut self, _: &mut Vec<Iov>) -> Result<Data, Status> {
        self.0.len = self.0.value.packed_len();
        let packer: NonNull<dyn Packer + '_> = NonNull::from(&mut *self.0);
        // SAFETY: only the lifetime changes, and an operation ends before its buffer does.
        let packer =
            unsafe { mem::transmute::<NonNull<dyn Packer + '_>, NonNull<dyn Packer>>(packer) };
        Ok(Data::Packed(packer))
    }
}
impl<T: Datatype> Buffer for Packed<T> {}
impl<T: Datatype> BufferMut for Packed<T> {}

impl<T: Datatype> Describe for &mut Packed<T> {
    fn data(&mut self, pieces: &mut Vec<Iov>) -> Result<Data, Status> {
        Packed::data(self, pieces)
    }
}
impl<T: Datatype> Buffer for &mut Packed<T> {}
impl<T: Datatype> BufferMut for &mut Packed<T> {}

impl<T> Deref for Packed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> DerefMut for Packed<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.value
    }
}

impl<T: fmt::Debug> fmt::Debug for Packed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Packed").field(&self.0.value).finish()
    }
}
