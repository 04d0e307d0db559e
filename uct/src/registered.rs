//! Lanes on which a network card reaches memory that was registered with it:
//! [`Caps::REGISTERED`](crate::Caps::REGISTERED).

use std::ops::Range;

use crate::MemoryType;

/// Memory that peers' cards can reach for as long as this lives.
pub trait Registration: Send + Sync {
    /// What a peer passes as [`Transfer::key`](crate::Transfer::key): at most
    /// [`Exposure::MAX_KEY`] bytes.
    fn key(&self) -> &[u8];
}

impl<R: Registration> Registration for ucs::rcache::Entry<R> {
    fn key(&self) -> &[u8] {
        R::key(self)
    }
}

/// Why memory is exposed, which settles what peers may do to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// A message's payload, which peers only read. The registration comes from the cache, so it
    /// may cover more and last longer.
    Offer,
    /// A region. The registration is its own, has exactly these bounds and rights, and is revoked
    /// by the time that it has been dropped. Atomics need both rights.
    Region {
        /// Whether peers may get.
        read: bool,
        /// Whether peers may put.
        write: bool,
    },
    /// As a region with both rights, and never with relaxed ordering: the CPU and peers decide
    /// races through these words.
    Words,
}

/// A request to let peers reach local memory.
#[derive(Clone, Debug)]
pub struct Exposure {
    /// The addresses, at least one.
    pub range: Range<usize>,
    /// Their type of memory.
    pub memory: MemoryType,
    /// What they are for.
    pub purpose: Purpose,
}

impl Exposure {
    /// The longest [`Registration::key`].
    pub const MAX_KEY: usize = 32;
}

/// What peers' atomics on a card's registered memory are atomic against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Atomicity {
    /// The card has none.
    None,
    /// Other atomics through the same card.
    Device,
    /// Those of the CPU and of other cards too.
    Global,
}

/// The properties of a domain that registers memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Card {
    /// Equal for domains on one card, whose peers may use each other's keys.
    pub identity: usize,
    /// What it costs to have an arbitrary buffer registered: [`ucs::rcache::Cache::cost`].
    pub registration: ucs::rcache::Cost,
    /// Its atomics.
    pub atomicity: Atomicity,
}

/// An operation on an aligned 8-byte word of a peer, in the byte order of the hosts.
#[derive(Clone, Copy, Debug)]
pub struct RemoteAtomic<'a> {
    /// The word's address in the peer.
    pub remote: u64,
    /// The [`Registration::key`] of memory that holds it.
    pub key: &'a [u8],
    /// The value to add or, with `compare`, to store.
    pub value: u64,
    /// What the word must equal for a compare-and-swap. Without it, this is a fetch-and-add.
    pub compare: Option<u64>,
    /// Handed to [`Sink::fetched`](crate::Sink::fetched).
    pub cookie: u64,
}
