//! Reading and writing a peer's regions.

use std::{fmt, ptr};

use ucs::{Result, Status};

use super::handle::Mode;
use super::operation::{Call, Operation};
use super::{Buffer, BufferMut, Contiguous, Endpoint};
use crate::raw::{self, AtomicKind, Data, MemoryType, PutOptions};

/// The right to reach a peer's [`Region`](super::Region), through any endpoint to a worker of
/// the region's context. Clones are cheap.
#[derive(Clone)]
pub struct RemoteKey(pub(super) raw::RemoteKey);

impl RemoteKey {
    /// The region's length in bytes.
    pub fn size(&self) -> usize {
        self.0.range().1
    }

    /// Where the region lives.
    pub fn memory_type(&self) -> MemoryType {
        self.0.memory()
    }

    /// Where the region is mapped in this process, for as long as the key lives. Only host memory
    /// that a peer on this host [allocated](super::Context::allocate) is sure to be. Writing
    /// needs the region's permission.
    pub fn as_ptr(&self) -> Option<*mut u8> {
        let address = self.0.local_address(self.0.range().0).ok()?;
        Some(ptr::with_exposed_provenance_mut(address))
    }

    /// The engine checks the rest of the range.
    #[inline]
    pub(super) fn address(&self, offset: u64) -> Result<u64, Status> {
        (self.0.range().0.checked_add(offset)).ok_or(Status::OutOfRange)
    }

    /// Turns the blocks' offsets into addresses, and returns the buffer's memory type.
    pub(super) fn resolve(
        &self,
        blocks: &[Block],
        buffer: Data,
        resolved: &mut Vec<raw::Block>,
    ) -> Result<Option<MemoryType>, Status> {
        let Data::Contiguous(buffer, memory) = buffer else {
            return Err(Status::InvalidParam);
        };
        resolved.clear();
        resolved.reserve(blocks.len());
        for &Block { local, remote, len } in blocks {
            if local > buffer.len || len > buffer.len - local {
                return Err(Status::OutOfRange);
            }
            let (local, remote) = (buffer.address + local, self.address(remote)?);
            resolved.push(raw::Block { local, remote, len });
        }
        Ok(memory)
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "RemoteKey({} bytes of {} memory)",
            self.size(),
            self.memory_type()
        )
    }
}

/// One piece of a list transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its offset in the local buffer.
    pub local: usize,
    /// Its offset in the peer's region.
    pub remote: u64,
    /// Its length.
    pub len: usize,
}

pub trait Sealed: Copy + Into<u64> {}
impl Sealed for u32 {}
impl Sealed for u64 {}

/// What an [`Atomic`] operation works on: `u32` or `u64`.
pub trait Word: Sealed {}
impl Word for u32 {}
impl Word for u64 {}

/// A change to one word. The operand's type gives the word's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W: Word> {
    /// Wrapping addition.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Replacement.
    Swap(W),
    /// Replacement, if the word has not changed.
    CompareSwap {
        /// What the word must hold.
        current: W,
        /// What it then gets.
        new: W,
    },
}

impl<W: Word> Atomic<W> {
    #[inline]
    fn lower(self, fetch: bool) -> raw::Atomic {
        let (kind, value, compare) = match self {
            Self::Add(value) => (AtomicKind::Add, value, 0),
            Self::And(value) => (AtomicKind::And, value, 0),
            Self::Or(value) => (AtomicKind::Or, value, 0),
            Self::Xor(value) => (AtomicKind::Xor, value, 0),
            Self::Swap(value) => (AtomicKind::Swap, value, 0),
            Self::CompareSwap { current, new } => (AtomicKind::CompareSwap, new, current.into()),
        };
        raw::Atomic {
            kind,
            width: size_of::<W>() as u8,
            value: value.into(),
            compare,
            fetch,
        }
    }
}

/// Remote memory access. Offsets count from the start of the key's region.
///
/// An access outside the region or its rights, or with a stale or wrong key, touches nothing. It
/// fails, or if it has already ended then the next [`flush`](Self::flush) does. Accesses take
/// effect in any order, unless a flush or a [fence](super::Worker::fence) lies between them.
impl<M: Mode> Endpoint<M> {
    /// Reads what [`Region::key`](super::Region::key) gave to this endpoint's peer.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        let key = self
            .handle
            .with(|state| state.engine()?.unpack_key(self.id, packed));
        key.map(RemoteKey)
    }

    /// Writes `bytes` at `offset`. Ends when the buffer is free, which may be before they land.
    #[inline(always)]
    pub fn put<'a, B: Buffer>(
        &'a self,
        bytes: B,
        key: &'a RemoteKey,
        offset: u64,
    ) -> Operation<'a, B, M> {
        self.operation(
            Call::Put(self.id, key, offset, PutOptions::default()),
            bytes,
        )
    }

    /// Like [`put`](Self::put). Once the bytes are in place, the peer gets an empty message
    /// with `tag`.
    #[inline(always)]
    pub fn put_notify<'a, B: Buffer>(
        &'a self,
        bytes: B,
        key: &'a RemoteKey,
        offset: u64,
        tag: u64,
    ) -> Operation<'a, B, M> {
        let (confirm, notify) = (false, Some(tag));
        let options = PutOptions { confirm, notify };
        self.operation(Call::Put(self.id, key, offset, options), bytes)
    }

    /// Fills `buffer` with the bytes at `offset`.
    #[inline(always)]
    pub fn get<'a, B: BufferMut>(
        &'a self,
        buffer: B,
        key: &'a RemoteKey,
        offset: u64,
    ) -> Operation<'a, B, M> {
        self.operation(Call::Get(self.id, key, offset), buffer)
    }

    /// Writes any number of blocks, and ends when all are in place. If one is out of range, none
    /// is written. The list is copied when the operation starts.
    pub fn put_list<'a, B: Contiguous>(
        &'a self,
        bytes: B,
        key: &'a RemoteKey,
        blocks: &'a [Block],
    ) -> Operation<'a, B, M> {
        let (confirm, notify) = (true, None);
        let options = PutOptions { confirm, notify };
        self.operation(Call::PutList(self.id, key, blocks, options), bytes)
    }

    /// Like [`put_list`](Self::put_list). Once all blocks are in place, the peer gets an empty
    /// message with `tag`.
    pub fn put_list_notify<'a, B: Contiguous>(
        &'a self,
        bytes: B,
        key: &'a RemoteKey,
        blocks: &'a [Block],
        tag: u64,
    ) -> Operation<'a, B, M> {
        let (confirm, notify) = (true, Some(tag));
        let options = PutOptions { confirm, notify };
        self.operation(Call::PutList(self.id, key, blocks, options), bytes)
    }

    /// Reads any number of blocks. If one is out of range, none is read. The list is copied when
    /// the operation starts.
    pub fn get_list<'a, B: Contiguous + BufferMut>(
        &'a self,
        buffer: B,
        key: &'a RemoteKey,
        blocks: &'a [Block],
    ) -> Operation<'a, B, M> {
        self.operation(Call::GetList(self.id, key, blocks), buffer)
    }

    /// Changes the aligned word of host memory at `offset`, and gives its old
    /// [`value`](super::Done::value). It is atomic whichever transports others reach it by.
    #[inline(always)]
    pub fn atomic_fetch<'a>(
        &'a self,
        change: Atomic<impl Word>,
        key: &'a RemoteKey,
        offset: u64,
    ) -> Operation<'a, (), M> {
        self.operation(Call::Atomic(self.id, key, offset, change.lower(true)), ())
    }

    /// Like [`atomic_fetch`](Self::atomic_fetch), but does not wait for the change or its result.
    #[inline(always)]
    pub fn atomic<'a>(
        &'a self,
        change: Atomic<impl Word>,
        key: &'a RemoteKey,
        offset: u64,
    ) -> Operation<'a, (), M> {
        self.operation(Call::Atomic(self.id, key, offset, change.lower(false)), ())
    }
}
