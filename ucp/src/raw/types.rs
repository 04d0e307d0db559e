//! The values that cross the engine's edge.

// Declares which of the caller's pointers may move between threads.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use ucs::{Status, slab::Key};
use uct::MemoryType;

use super::ConnectionRequest;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub Key);
    )*};
}

handles! {
    /// An endpoint. One that no longer exists gives [`Status::Closed`].
    EndpointId,
    /// An operation under way. Using it after its completion has no effect.
    RequestId,
    /// A listener.
    ListenerId,
    /// A message, or stream data, that the engine holds for the caller.
    Held
}

/// One piece of a scatter-gather list, laid out like `struct iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Iov {
    /// Its first byte.
    pub address: usize,
    /// Its length.
    pub len: usize,
}

/// A datatype that converts itself to and from bytes. The engine calls it with rising offsets,
/// starting again at 0 if a sender cancels. It must not call the engine.
pub trait Packer {
    /// The length of the packed form.
    fn packed_len(&mut self) -> usize;
    /// Packs bytes from `offset` on, and returns how many: at least one, perhaps not all.
    fn pack(&mut self, offset: usize, into: &mut [u8]) -> usize;
    /// Unpacks the bytes at `offset`.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status>;
}

/// The caller's buffer. It, and a list or packer that describes it, must stay valid and be left
/// alone until the operation completes. A memory type of `None` is looked up.
#[derive(Clone, Copy, Debug)]
pub enum Data {
    /// One range.
    Contiguous(Iov, Option<MemoryType>),
    /// Ranges of one memory type.
    Scattered(NonNull<[Iov]>, Option<MemoryType>),
    /// Whatever a packer makes of it.
    Packed(NonNull<dyn Packer>),
}

// SAFETY: these are plain addresses. Whoever passes one to the engine vouches for its use on any
// thread that drives that engine.
unsafe impl Send for Data {}

impl Data {
    /// A range of host memory.
    #[inline]
    pub fn host(address: usize, len: usize) -> Self {
        Self::Contiguous(Iov { address, len }, Some(MemoryType::Host))
    }
}

/// What an operation did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// Whether it worked.
    pub result: Result<(), Status>,
    /// The bytes received. After [`Status::Truncated`], the length of the whole message.
    pub len: usize,
    /// The sender's tag, or the value that an atomic operation found.
    pub word: u64,
}

/// How an operation started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It is over, perhaps with an error. No event follows.
    Done(Outcome),
    /// Exactly one [`Event::Completed`] will carry its cookie.
    Pending(RequestId),
}

/// A tagged message that waits for a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probed {
    /// The sender's tag.
    pub tag: u64,
    /// Its length.
    pub len: usize,
    /// Whether all of it is here, so that a receive would complete at once.
    pub whole: bool,
    /// Its handle, valid for a matched receive if the probe removed it.
    pub message: Held,
}

/// An active message that arrived.
#[derive(Clone, Copy, Debug)]
pub struct ActiveMessage {
    /// The handler that the sender named.
    pub id: u16,
    /// The endpoint that leads back to the sender.
    pub from: EndpointId,
    /// The sender's [`ActiveFlags`].
    pub flags: ActiveFlags,
    /// The user header, in host memory.
    pub header: Iov,
    /// The payload, in host memory. For a rendezvous only its length is real, and the address
    /// serves [`Held::from_payload`].
    pub payload: Iov,
    /// Whether the payload is still with the sender, for `active_recv` to fetch.
    pub rendezvous: bool,
    /// If set, header and payload stay valid until this goes to `release` or `active_recv`, one of
    /// which must follow. If not, they are valid until the next `progress` or `arm`.
    pub held: Option<Held>,
}

bitflags::bitflags! {
    /// Options of an active message.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ActiveFlags: u8 {
        /// Only carried: the sender expects a reply.
        const REPLY = 1;
        /// Send the payload with the header, whatever its size.
        const EAGER = 1 << 1;
        /// Keep the payload until the receiver asks for it, whatever its size.
        const RENDEZVOUS = 1 << 2;
    }
}

bitflags::bitflags! {
    /// What peers may do to a region. Atomics need both.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 1 << 1;
    }
}

/// Hints about a tagged send. They change only how fast it is.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SendOptions {
    /// The caller does nothing else until it has completed.
    pub awaited: bool,
}

/// Options of a put.
#[derive(Clone, Copy, Debug, Default)]
pub struct PutOptions {
    /// Complete only once the bytes are in place, with the target's verdict. Otherwise a put
    /// completes when its buffer is free, and the next flush reports a refusal.
    pub confirm: bool,
    /// Once the bytes are in place, give the target an empty message with this tag.
    pub notify: Option<u64>,
}

/// What an atomic operation does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum AtomicKind {
    /// Wrapping addition.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Replacement.
    Swap,
    /// Replacement, if the word equals `compare`.
    CompareSwap,
}

/// An atomic operation on an aligned word of host memory.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    /// What it does.
    pub kind: AtomicKind,
    /// The word's size: 4 or 8.
    pub width: u8,
    /// The operand.
    pub value: u64,
    /// What [`AtomicKind::CompareSwap`] expects.
    pub compare: u64,
    /// Whether to wait for the old value. Otherwise the next flush reports a refusal.
    pub fetch: bool,
}

/// How to close an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Close {
    /// After every send has completed, and every put has landed.
    Graceful,
    /// After what was posted has left and every put has landed. Sends that still wait for a
    /// receive carry on, or fail, by themselves.
    Flush,
    /// At once. Requests end with [`Status::Canceled`], and the peer sees a reset.
    Force,
}

/// Something for the caller to act on.
#[derive(Debug)]
pub enum Event {
    /// The request with this cookie is over, and its buffer is the caller's again.
    Completed(u64, Outcome),
    /// An active message arrived.
    Active(ActiveMessage),
    /// An endpoint with a cookie failed, after its requests did. If it came from `connect`, `dial`
    /// or `accept` it must still be closed; one that only a peer opened is gone.
    Failed {
        /// The endpoint.
        endpoint: EndpointId,
        /// Its cookie.
        cookie: u64,
        /// Why.
        cause: Status,
    },
    /// A client reached the listener with this cookie.
    Connection(u64, Box<ConnectionRequest>),
}
