//! The queue layer of reliable connections: all that differs between plain verbs and a device's own queue format.
//!
//! Connection set-up, flow control and transfers are generic over these traits, and statically
//! dispatched. A queue layer owns one completion queue and the receive buffers.

// Declares the contracts of requests that name memory by address.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::{Counters, Result, Status};

use super::objects::Cq;
use super::path::{Path, PortAddress};
use super::port::Port;
use super::sys;

/// The sizes of an interface's queues. A layer lowers them to its device's limits.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The bytes of the longest message.
    pub message: usize,
    /// The most receives that are ever posted.
    pub receives: usize,
    /// How many used receives are posted again together.
    pub receive_batch: usize,
    /// The requests that one send queue holds.
    pub sends: usize,
    /// The unfinished requests of all send queues together.
    pub completions: usize,
    /// The bytes that a request should be able to carry in itself.
    pub inline: usize,
}

impl Shape {
    /// The same, within a device's limits, for one completion queue that serves both directions.
    pub fn within(self, limits: &sys::DeviceAttr) -> Self {
        let limit = |value: i32| value.max(0) as usize;
        let receives = (self.receives.min(limit(limits.max_srq_wr))).min(limit(limits.max_cqe) / 2);
        Self {
            receives,
            sends: self.sends.min(limit(limits.max_qp_wr)),
            completions: self.completions.min(limit(limits.max_cqe) - receives),
            ..self
        }
    }
}

/// Registered memory of this process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub address: usize,
    pub len: u32,
    pub lkey: u32,
}

/// Registered memory of the peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

/// A message that arrived. Its bytes last until the handler returns.
#[derive(Clone, Copy, Debug)]
pub struct Received<'a> {
    /// The sender's immediate value.
    pub immediate: u32,
    /// [`Queues::source`] of the pair that it arrived on.
    pub source: u32,
    pub bytes: &'a [u8],
}

/// Why a request failed. Its pair takes no further ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub status: Status,
    /// What the device said, for the log.
    pub cause: &'static str,
}

/// What a completion reports.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Received(Received<'a>),
    /// The oldest signalled request of the pair with this tag is over, and so is every earlier
    /// request.
    Sent {
        tag: u32,
    },
    /// A request of that pair failed. More of these may follow.
    Failed {
        tag: u32,
        fault: Fault,
    },
}

/// The other end of a reliable pair, and the terms that the two agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub path: Path,
    /// Its [`Maker::number`].
    pub number: u32,
    /// Its [`Maker::beacon`].
    pub beacon: Remote,
    /// The first packet sequence numbers of this end and of the peer.
    pub send_psn: u32,
    pub receive_psn: u32,
    /// The reads and atomics that either end may have under way.
    pub reads: u8,
    pub timers: Timers,
}

/// How a reliable pair retries, in the encodings of the InfiniBand specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timers {
    pub timeout: u8,
    pub retries: u8,
    pub rnr_timer: u8,
    pub rnr_retries: u8,
}

/// Makes and connects pairs, on the thread that answers handshakes.
pub trait Maker: Send + Sync + 'static {
    /// One end of a reliable, ordered connection.
    type Pair: Send + 'static;

    /// A pair whose completions carry `tag`.
    fn create(&self, tag: u32) -> Result<Self::Pair>;

    /// What the other end must know of it.
    fn number(pair: &Self::Pair) -> u32;

    /// Memory that the other end's [probes](Queues::probe) read, if they read any.
    fn beacon(_pair: &Self::Pair) -> Remote {
        Remote::default()
    }

    /// Makes it ready to send and receive.
    fn connect(&self, pair: &mut Self::Pair, peer: &Peer) -> Result<()>;
}

/// The first bytes of every message on a reliable pair.
pub type Head = [u8; 12];

/// A request on a reliable pair that does not carry its bytes.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// A message with an immediate value.
    Send(u32, Span),
    /// With no bytes, it checks only that the peer's pair answers, and neither key is looked at.
    Write(Span, Remote),
    Read(Span, Remote),
    /// Adds to a 64-bit word, and leaves the old value in the span, in the host's byte order.
    FetchAdd(Span, Remote, u64),
    /// The same, but stores `swap` if the word equals `compare`.
    CompareSwap {
        result: Span,
        word: Remote,
        compare: u64,
        swap: u64,
    },
}

/// Reliable pairs that share a receive queue.
///
/// The caller posts only while [`can_send`](Self::can_send), and keeps a pair's unfinished
/// requests within [`Shape::sends`] and those of all within [`Shape::completions`]. Every request
/// counts as unfinished until an [`Event::Sent`] covers it.
pub trait Queues: Send + Sized + 'static {
    type Pair: Send + 'static;
    type Maker: Maker<Pair = Self::Pair>;
    /// The layer's own settings.
    type Options: Clone + Send + Sync + 'static;

    /// Creates the queues, with no receive posted.
    fn open(port: &Arc<Port>, shape: Shape, options: &Self::Options) -> Result<Self>;

    /// Says why the layer cannot use a path that the port can.
    fn check_path(_port: &Port, _peer: &PortAddress, _path: &Path) -> Result<()> {
        Ok(())
    }

    /// The sizes that the device granted.
    fn shape(&self) -> Shape;

    /// Keeps `count` receives posted from now on, or as many as the shape allows. After an error,
    /// as for want of locked memory, those that there are stay in use.
    fn reserve(&mut self, count: usize) -> Result<()>;

    /// Handles a bounded number of completions, and returns it. Posts used receives again.
    fn poll(&mut self, handle: impl FnMut(Event<'_>)) -> usize;

    /// The completion queue, for its channel's descriptor and events.
    fn cq(&self) -> &Cq;

    /// Makes the next completion raise an event. Returns false if some are there to poll already.
    fn arm(&mut self) -> bool;

    fn counters(&self) -> Option<&dyn Counters> {
        None
    }

    fn maker(&self) -> Arc<Self::Maker>;

    /// The [`Received::source`] of messages that arrive on the pair.
    fn source(pair: &Self::Pair) -> u32;

    /// Whether the pair takes one more message or transfer, which is up to
    /// [`Transfer::MAX_BLOCKS`](crate::Transfer::MAX_BLOCKS) requests. If not, a later completion changes that.
    #[inline]
    fn can_send(&mut self, _pair: &mut Self::Pair) -> bool {
        true
    }

    /// Whether [`can_send`](Self::can_send) would agree again, as it has before, with nothing to
    /// do for that.
    #[inline]
    fn is_clear(&self, _pair: &Self::Pair) -> bool {
        true
    }

    /// Sends `head` and `payload`, together at most [`Shape::inline`] bytes, from the request.
    fn send_inline(
        &mut self,
        pair: &mut Self::Pair,
        immediate: u32,
        head: Head,
        payload: &[u8],
        signal: bool,
    ) -> Result<(), Status>;

    /// Writes `bytes`, no more than a message's inline payload, from the request.
    fn write_inline(
        &mut self,
        pair: &mut Self::Pair,
        bytes: &[u8],
        remote: Remote,
        signal: bool,
    ) -> Result<(), Status>;

    /// # Safety
    /// The span must stay registered, and fit for the request, until that is over or the pair is
    /// destroyed.
    unsafe fn post(
        &mut self,
        pair: &mut Self::Pair,
        work: Work,
        signal: bool,
    ) -> Result<(), Status>;

    /// Posts one signalled request that fails if the pair's other end is gone. The peer's card
    /// answers it, and its worker sees nothing.
    fn probe(&mut self, pair: &mut Self::Pair) -> Result<(), Status> {
        let nothing = Work::Write(Span::default(), Remote::default());
        // SAFETY: it names no memory.
        unsafe { self.post(pair, nothing, true) }
    }

    /// Stops the pair from sending and receiving. Its unfinished requests may yet be reported.
    fn halt(&mut self, pair: &mut Self::Pair);

    /// Ends a halted pair. Afterwards the device touches none of its requests' memory.
    fn destroy(&mut self, pair: Self::Pair) {
        drop(pair);
    }
}
