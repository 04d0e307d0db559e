//! The part of a transport that belongs to one worker.

// Declares the contract of one-sided transfers.
#![allow(unsafe_code)]

use std::any::Any;
use std::net::SocketAddr;
use std::sync::{Arc, atomic::AtomicU64};
use std::time::{Duration, Instant};

use ucs::{Result, Status, slab::Key};

use crate::{Attr, Cost, MemoryType, Message, Readiness, RemoteAtomic, Sink};

/// One interface's connection to one peer. Using a link that has ended gives an error.
pub type Link = Key;

/// What became of an operation. Back-pressure is an ordinary outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It is out of this process's hands: exiting now would not lose it.
    Done,
    /// It was taken, and ends with [`Sink::drained`] for a message, whose bytes were copied, or
    /// with [`Sink::completed`] for a transfer.
    Queued,
    /// Nothing was taken. Try again after progress; an armed worker wakes when there is room.
    Busy,
}

/// What one [`Iface::progress`] call found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// How many events it handled.
    pub events: usize,
    /// Whether data or a handshake may show only on a watched descriptor, so that the worker
    /// should look at those often.
    pub watch: bool,
}

/// Whether the worker may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rest {
    /// No: progress has work to do.
    Busy,
    /// At most this long.
    For(Duration),
    /// Until a descriptor wakes it.
    Idle,
}

/// One contiguous piece of a one-sided transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Block {
    /// Its address in this process.
    pub local: usize,
    /// Its address in the peer.
    pub remote: u64,
    /// Its length.
    pub len: usize,
}

/// A one-sided read or write.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// The pieces, any number of them, of any length.
    pub blocks: &'a [Block],
    /// The type of the local memory.
    pub memory: MemoryType,
    /// What the peer's [`MemoryDomain::export`](crate::MemoryDomain::export) gave for a range
    /// that holds all the pieces.
    pub key: &'a [u8],
    /// Handed to [`Sink::completed`] if the transfer is queued.
    pub cookie: u64,
}

impl Transfer<'_> {
    /// A [`Caps::REGISTERED`](crate::Caps::REGISTERED) link may refuse more blocks than this.
    pub const MAX_BLOCKS: usize = 32;
    /// It may also refuse a block that is longer than this.
    pub const MAX_BLOCK_LEN: usize = 1 << 30;
}

/// Words that both ends of a link see, for decisions that a message would be too slow for. They
/// start as zero, and stay readable after the link has ended.
pub trait BoardWords: Send + Sync {
    /// The words that this end hands out.
    fn ours(&self) -> &[AtomicU64];
    /// The words that the other end calls its own.
    fn theirs(&self) -> &[AtomicU64];
}

/// A link's shared words.
pub type Board = Arc<dyn BoardWords>;

/// A transport inside one worker. [`Attr::caps`] says which groups of methods it implements.
///
/// No method blocks. A link that fails is always reported through [`Sink::closed`]; until then
/// its sends may return an error.
pub trait Iface: Any + Send {
    /// Its fixed properties.
    fn attr(&self) -> Attr;

    /// Calls `visitor` with the name and value of each of its counters.
    fn count(&self, _visitor: &mut dyn FnMut(&'static str, u64)) {}

    /// What a peer's interface needs in order to connect: at most 255 bytes.
    fn address(&self) -> Vec<u8>;

    /// The cost of talking to the interface with this address, or why it cannot be reached.
    fn reach(&self, address: &[u8]) -> Result<Cost>;

    /// The ways to the interface with this address that add to each other's bandwidth: for each,
    /// an address for [`connect`](Self::connect), and its cost.
    fn ways(&self, address: &[u8]) -> Vec<(Vec<u8>, Cost)> {
        let only = self.reach(address).map(|cost| (address.to_vec(), cost));
        only.into_iter().collect()
    }

    /// Starts a link. With messages, the peer hears of it through [`Sink::accepted`]; sends may
    /// be busy until it has.
    fn connect(&mut self, address: &[u8], token: u64) -> Result<Link>;

    /// Ends a link. Nothing more is delivered from it, and its token is not used again. The peer
    /// receives what was sent so far, then [`Sink::closed`].
    fn close(&mut self, link: Link);

    /// Polls for a bounded amount of work. With none, it makes no system call unless a link is
    /// in active use.
    fn progress(&mut self, _sink: &mut dyn Sink) -> Activity {
        Activity::default()
    }

    /// Shows `take` a link's next message, if that is at hand without a poll, and consumes it if
    /// `take` returns true. Returns whether it did. This ends no loan.
    fn skim(&mut self, _link: Link, _take: &mut dyn FnMut(Message<'_>) -> bool) -> bool {
        false
    }

    /// The bytes a second that a long payload would now reach on a link, if the interface has found
    /// that to be above its [`Attr::cost`]. It is asked before such payloads, and may measure then.
    fn speed_now(&mut self, _link: Link) -> Option<f64> {
        None
    }

    /// Whether `progress` has nothing to do or to watch until another `&mut` method is called. The
    /// worker then leaves it out.
    fn is_dormant(&self) -> bool {
        self.is_passive()
    }

    /// Whether that is so after every call, as each finishes its own work.
    fn is_passive(&self) -> bool {
        false
    }

    /// The descriptor that was registered with `source` is ready. It may be stale.
    fn ready(&mut self, _source: u32, _readiness: Readiness, _sink: &mut dyn Sink) {}

    /// Time-outs and housekeeping: called at most every millisecond, and after every sleep.
    fn tick(&mut self, _now: Instant, _sink: &mut dyn Sink) {}

    /// Arranges that any new event makes a registered descriptor ready.
    fn arm(&mut self) -> Rest {
        Rest::Idle
    }

    /// Sends a message with no header and at most [`Attr::max_whole`] bytes: the fastest call.
    fn send_short(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        payload: &[u8],
    ) -> Result<Sent, Status> {
        Ok(self.send(link, id, word, &[], payload)?.0)
    }

    /// Sends a message whose header has at most [`Attr::max_whole`] bytes, and returns how much
    /// of the payload was taken. Up to that limit in total, this is all of it or `Busy`.
    ///
    /// The rest of a payload must be offered to [`send_body`](Self::send_body) or
    /// [`settle`](Self::settle). Other messages may be busy meanwhile.
    fn send(
        &mut self,
        _link: Link,
        _id: u8,
        _word: u64,
        _header: &[u8],
        _payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        Err(Status::Unsupported)
    }

    /// Sends a message of more than [`Attr::max_whole`] bytes that will still arrive whole, if the link
    /// can do that now. Returns whether it did, and then it is [done](Sent::Done).
    fn send_uncut(&mut self, _link: Link, _id: u8, _word: u64, _parts: [&[u8]; 2]) -> bool {
        false
    }

    /// Sends more payload of the last message, and returns how much was taken. What was not
    /// must be offered next.
    fn send_body(&mut self, _link: Link, _bytes: &[u8]) -> Result<(Sent, usize), Status> {
        Err(Status::Unsupported)
    }

    /// Gives up on sending `rest`, the bytes that were offered and not taken. A transport that has
    /// already promised some to the peer copies those, as if queued, and returns how many.
    fn settle(&mut self, _link: Link, _rest: &[u8]) -> usize {
        0
    }

    /// Sends queued messages now, as far as there is room. [`Sink::drained`] still waits for the
    /// next progress.
    fn push(&mut self) {}

    /// Has what arrives on `later`, which has brought nothing yet, wait until `earlier` has
    /// delivered all that was sent on it. Returns false if the interface cannot order links.
    fn follow(&mut self, _earlier: Link, _later: Link) -> bool {
        false
    }

    /// The link's shared words. An interface with [`Caps::SHARED_MEMORY`](crate::Caps) has them
    /// as soon as the link exists.
    fn board(&self, _link: Link) -> Option<Board> {
        None
    }

    /// The id of the process at the link's other end, if the system vouches for it. It is 0 for one
    /// in another pid namespace. An interface that copies with this process's rights must say.
    fn process(&self, _link: Link) -> Option<u32> {
        None
    }

    /// Reads the peer's memory. After an error the link stays usable, and the local memory may
    /// have changed.
    ///
    /// With [`Caps::REGISTERED`](crate::Caps::REGISTERED), for `put` and `atomic` too:
    ///
    /// - The transport registers the local blocks, or copies small ones. If it cannot, it starts
    ///   nothing and fails with [`Status::NoMemory`].
    /// - It starts all of a transfer or is [`Sent::Busy`], as while the link is connecting. What
    ///   has started ends by itself, whatever the peer's worker does.
    ///   A transfer of no bytes is [`Sent::Done`] once it has connected.
    /// - A get sees the bytes of every earlier put on its link.
    /// - A transfer that the peer's card refuses ends with [`Status::InvalidKey`], and so do those
    ///   behind it, none of which took effect. That may end the link.
    ///
    /// # Safety
    /// The local blocks must be writable, and left alone until the transfer ends. The peer, which
    /// may be this process, must have offered the remote blocks for reading.
    unsafe fn get(&mut self, _link: Link, _transfer: Transfer<'_>) -> Result<Sent, Status> {
        Err(Status::Unsupported)
    }

    /// Writes the peer's memory. When it ends, the bytes are in place.
    ///
    /// # Safety
    /// The local blocks must be readable until the transfer ends. The peer, which may be this
    /// process, must have offered the remote blocks for writing.
    unsafe fn put(&mut self, _link: Link, _transfer: Transfer<'_>) -> Result<Sent, Status> {
        Err(Status::Unsupported)
    }

    /// Keeps every peer from starting to write to this process through this interface, for good.
    /// Returns whether the link's peer is known to have no write under way either.
    fn shut_out(&mut self, _link: Link) -> bool {
        false
    }

    /// Starts an atomic operation. If that is [`Sent::Queued`], it ends with [`Sink::fetched`];
    /// it is never [`Sent::Done`].
    ///
    /// # Safety
    /// The peer, which may be this process, must have offered the word for writing.
    unsafe fn atomic(&mut self, _link: Link, _atomic: RemoteAtomic<'_>) -> Result<Sent, Status> {
        Err(Status::Unsupported)
    }

    /// Whether a transfer between the memory behind `key` and the address `local` is much
    /// cheaper if the peer issues it. The two ends never both say so.
    fn defers_to_peer(&self, _link: Link, _key: &[u8], _local: usize) -> bool {
        false
    }

    /// Accepts links at a socket address. Returns the listener and the address that it got.
    fn listen(&mut self, _address: SocketAddr, _token: u64) -> Result<(Key, SocketAddr)> {
        Err(Status::Unsupported.into())
    }

    /// Stops accepting. Links that were reported stay.
    fn unlisten(&mut self, _listener: Key) {}

    /// Starts a link to a listener, from the `local` address if one is given.
    fn dial(&mut self, _to: SocketAddr, _local: Option<SocketAddr>, _token: u64) -> Result<Link> {
        Err(Status::Unsupported.into())
    }

    /// Takes an established link out, to move it to another worker. The peer notices nothing,
    /// unless the result is dropped, which ends the link at once.
    fn detach(&mut self, _link: Link) -> Option<Box<dyn Any + Send>> {
        None
    }

    /// Adopts a link that an interface of the same transport has [detached](Self::detach).
    fn attach(&mut self, _detached: Box<dyn Any + Send>, _token: u64) -> Result<Link> {
        Err(Status::Unsupported.into())
    }

    /// The local and remote socket addresses of a link.
    fn socket_addresses(&self, _link: Link) -> Option<(SocketAddr, SocketAddr)> {
        None
    }
}
