//! What operations read from and write into.
//!
//! The engine keeps a buffer's address while the buffer moves into a request, so every type here
//! points at bytes that stay put. That is why the traits are sealed.

// Declares the contract of memory that Ferrux knows nothing about.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use ucs::Status;

use crate::raw::{Data, Iov, MemoryType};

pub trait Describe {
    /// `pieces` is room for a scatter-gather list.
    fn data(&mut self, pieces: &mut Vec<Iov>) -> Result<Data, Status>;
}

pub trait Locate {
    fn locate(&mut self) -> (Iov, MemoryType);
}

/// Bytes that an operation can read.
///
/// | Buffer | Writable |
/// |---|---|
/// | `&[u8]`, `&str`, any `&impl AsRef<[u8]>`; `String`, `Arc<[u8]>`; `()`, which is empty | only `()` |
/// | `&mut [u8]`, any `&mut impl AsMut<[u8]>`; `Vec<u8>`, `Box<[u8]>` | yes |
/// | [`Region`](super::Region), [`Slice`](super::Slice) and references to them, in host or device memory | yes |
/// | [`External`], for any other memory | yes |
/// | An array or `Vec` of any of those, in one memory type: a scatter-gather list | if they are |
/// | [`Packed`](super::Packed), or `&mut` of it | yes |
///
/// A `Vec<u8>` stands for its length, not its capacity, and no operation resizes it.
#[diagnostic::on_unimplemented(
    note = "pass a reference such as `&bytes[..]`, or an owner such as `Vec<u8>`"
)]
pub trait Buffer: Describe {}

/// A [`Buffer`] that an operation can also write.
#[diagnostic::on_unimplemented(note = "pass `&mut bytes`, or an owner such as `Vec<u8>`")]
pub trait BufferMut: Buffer {}

/// A [`Buffer`] that is one range of memory.
pub trait Contiguous: Buffer + Locate {}

/// Makes a type a [`Contiguous`] buffer, given where its bytes are.
macro_rules! contiguous {
    ($([$($generics:tt)*] $type:ty, |$this:ident| $place:expr;)*) => {$(
        impl<$($generics)*> $crate::api::buffer::Locate for $type {
            #[inline]
            fn locate(&mut self) -> (Iov, MemoryType) {
                let $this = self;
                $place
            }
        }

        impl<$($generics)*> $crate::api::buffer::Describe for $type {
            #[inline]
            fn data(&mut self, _: &mut Vec<Iov>) -> Result<Data, Status> {
                let (range, memory) = $crate::api::buffer::Locate::locate(self);
                Ok(Data::Contiguous(range, Some(memory)))
            }
        }

        impl<$($generics)*> $crate::Buffer for $type {}
        impl<$($generics)*> $crate::Contiguous for $type {}
    )*};
}
pub(super) use contiguous;

#[inline]
fn host(bytes: *const [u8]) -> (Iov, MemoryType) {
    let (address, len) = (bytes.expose_provenance(), bytes.len());
    (Iov { address, len }, MemoryType::Host)
}

contiguous! {
    [] (), |_this| host(&[]);
    [T: AsRef<[u8]> + ?Sized] &T, |this| host(T::as_ref(this));
    [T: AsMut<[u8]> + ?Sized] &mut T, |this| host(std::ptr::from_mut(T::as_mut(this)));
    [] Vec<u8>, |this| host(&raw mut this[..]);
    [] Box<[u8]>, |this| host(&raw mut this[..]);
    [] String, |this| host(this.as_bytes());
    [] Arc<[u8]>, |this| host(&this[..]);
    [T] External<T>, |this| (this.range, this.memory);
}

impl BufferMut for () {}
impl<T: AsMut<[u8]> + ?Sized> BufferMut for &mut T {}
impl BufferMut for Vec<u8> {}
impl BufferMut for Box<[u8]> {}
impl<T> BufferMut for External<T> {}

fn scattered(parts: &mut [impl Contiguous], pieces: &mut Vec<Iov>) -> Result<Data, Status> {
    pieces.clear();
    let mut common = None;
    for (range, memory) in parts.iter_mut().map(Locate::locate) {
        if range.len > 0 {
            if *common.get_or_insert(memory) != memory {
                return Err(Status::InvalidParam);
            }
            pieces.push(range);
        }
    }
    let memory = Some(common.unwrap_or_default());
    Ok(Data::Scattered(NonNull::from(&pieces[..]), memory))
}

impl<B: Contiguous> Describe for Vec<B> {
    fn data(&mut self, pieces: &mut Vec<Iov>) -> Result<Data, Status> {
        scattered(self, pieces)
    }
}
impl<B: Contiguous> Buffer for Vec<B> {}
impl<B: Contiguous + BufferMut> BufferMut for Vec<B> {}

impl<B: Contiguous, const N: usize> Describe for [B; N] {
    fn data(&mut self, pieces: &mut Vec<Iov>) -> Result<Data, Status> {
        scattered(self, pieces)
    }
}
impl<B: Contiguous, const N: usize> Buffer for [B; N] {}
impl<B: Contiguous + BufferMut, const N: usize> BufferMut for [B; N] {}

/// A buffer in memory that something else manages, such as a tensor or a `Vec<f32>`.
#[derive(Debug)]
pub struct External<T> {
    owner: T,
    range: Iov,
    memory: MemoryType,
}

impl<T> External<T> {
    /// The `len` bytes at `start`, which `owner` keeps alive.
    /// [`Context::memory_type`](super::Context::memory_type) can find `memory`.
    ///
    /// # Safety
    /// Until `owner` is dropped or taken back, and wherever it moves, the range must be
    /// initialized memory of that type. Nothing else may write it while an operation reads it.
    /// If an operation receives into it, it must be writable, hold any bytes validly, and be
    /// left alone meanwhile. An operation may outlive a request that was dropped.
    pub unsafe fn new(owner: T, start: *mut u8, len: usize, memory: MemoryType) -> Self {
        let address = start.expose_provenance();
        let range = Iov { address, len };
        Self {
            owner,
            range,
            memory,
        }
    }

    /// What keeps the memory alive.
    pub fn owner(&self) -> &T {
        &self.owner
    }

    /// Takes the owner back.
    pub fn into_owner(self) -> T {
        self.owner
    }
}
