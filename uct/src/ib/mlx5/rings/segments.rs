//! The pieces of a work request. The card reads every number in big-endian order.

use crate::ib::mlx5::sys::{self, EXTENDED_UD_AV, INLINE_SEG, WQE_CTRL_CQ_UPDATE};
use crate::ib::queue::{Remote, Span};

/// A request's size counts these.
pub const UNIT: usize = size_of::<Segment>();

/// Sixteen bytes, as they lie in a ring.
pub type Segment = [u64; 2];

#[inline(always)]
fn segment(first: u64, second: u64) -> Segment {
    [first.to_be(), second.to_be()]
}

/// A queue pair's number, where a control segment has it.
#[derive(Clone, Copy, Debug)]
pub struct Sender(u64);

impl Sender {
    pub fn new(number: u32) -> Self {
        Self(u64::from(number) << 8)
    }

    #[inline]
    pub fn number(self) -> u32 {
        (self.0 >> 8) as u32
    }
}

/// What a request's first segment says beyond its place and size.
#[derive(Clone, Copy, Debug)]
pub struct Control {
    pub opcode: u8,
    pub immediate: u32,
    /// Whether success makes a completion. Failure always does.
    pub signal: bool,
}

impl Control {
    #[inline(always)]
    pub fn message(immediate: u32, signal: bool) -> Self {
        Self {
            immediate,
            ..Self::plain(sys::OPCODE_SEND_IMM, signal)
        }
    }

    #[inline]
    pub fn datagram(signal: bool) -> Self {
        Self::plain(sys::OPCODE_SEND, signal)
    }

    #[inline(always)]
    pub fn plain(opcode: u8, signal: bool) -> Self {
        Self {
            opcode,
            immediate: 0,
            signal,
        }
    }

    /// `index` counts the blocks that the queue pair has had before.
    #[inline(always)]
    pub fn segment(self, sender: Sender, index: u16, units: usize) -> Segment {
        let what = u64::from(index) << 8 | u64::from(self.opcode);
        let flags = u64::from(self.signal) * u64::from(WQE_CTRL_CQ_UPDATE);
        segment(
            what << 32 | sender.0 | units as u64,
            flags << 32 | u64::from(self.immediate),
        )
    }
}

/// Local memory. The span must not be empty: to the card, a length of zero means 2 GiB.
#[inline]
pub fn data(span: Span) -> Segment {
    let first = u64::from(span.len) << 32 | u64::from(span.lkey);
    segment(first, span.address as u64)
}

#[inline]
pub fn remote(remote: Remote) -> Segment {
    segment(remote.address, u64::from(remote.rkey) << 32)
}

#[inline]
pub fn atomic(swap_or_add: u64, compare: u64) -> Segment {
    segment(swap_or_add, compare)
}

/// Stands in front of bytes that the request carries itself.
#[inline(always)]
pub fn inline_prefix(len: usize) -> [u8; 4] {
    (len as u32 | INLINE_SEG).to_be_bytes()
}

/// Where a datagram or a dynamically connected request goes. Always the long form, which every
/// card takes on every link layer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Vector(pub [Segment; 3]);

impl Vector {
    /// The way to a port, as the provider wrote it for an address handle.
    pub fn new(bytes: [u8; 48]) -> Self {
        Self(zerocopy::transmute!(bytes))
    }

    /// The same way, to a DC target.
    #[inline]
    pub fn to_target(mut self, number: u32, key: u64) -> Self {
        let rest = u64::from_be(self.0[0][1]) & u64::from(u32::MAX);
        self.0[0] = segment(key, u64::from(number | EXTENDED_UD_AV) << 32 | rest);
        self
    }

    /// The same way, to a datagram queue pair.
    #[inline]
    pub fn to_datagrams(self, number: u32, qkey: u32) -> Self {
        self.to_target(number, u64::from(qkey) << 32)
    }
}
