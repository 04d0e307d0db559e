//! What an interface can do, and what that costs. This is all that `ucp` knows of a transport.

use ucs::config::{Auto, Bandwidth, Time};
use ucs::{Error, Result, Status};

use crate::MemoryTypes;

bitflags::bitflags! {
    /// The groups of [`Iface`](crate::Iface) methods that a transport implements.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Caps: u16 {
        /// Links carry messages, reliably and in order, in both directions.
        const MESSAGES = 1;
        /// Links read and write the peer's memory without its help.
        const ONE_SIDED = 1 << 1;
        /// The interface listens on, and connects to, socket addresses.
        const SOCKETS = 1 << 2;
        /// Links have a [`Board`](crate::Board), and their ends may try to map each other's memory.
        const SHARED_MEMORY = 1 << 3;
        /// A sink may answer [`Flow::Borrow`](crate::Flow::Borrow).
        const LENDS = 1 << 4;
        /// The issuing core copies the bytes of a one-sided transfer, so it ends before the call
        /// returns, and two peers that each move a half finish sooner.
        const CPU_COPIES = 1 << 5;
        /// A network card carries out one-sided transfers, on the peer's memory that was
        /// [exposed](crate::MemoryDomain::expose). [`Iface::get`](crate::Iface::get) has the rules.
        const REGISTERED = 1 << 6;
        /// Links carry out [`RemoteAtomic`](crate::RemoteAtomic)s.
        const ATOMICS = 1 << 7;
    }
}

/// How far a transport reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// The worker itself.
    Worker,
    /// Workers on this host.
    Host,
    /// Other hosts too.
    Network,
}

/// The time of one operation is `overhead + latency + size / bandwidth`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// Seconds that the issuing core spends on any operation.
    pub overhead: f64,
    /// Seconds from then until the first byte has arrived.
    pub latency: f64,
    /// Bytes a second.
    pub bandwidth: f64,
}

impl Cost {
    /// The seconds that the setting `key` gives.
    pub(crate) fn time_setting(key: &str, value: Auto<Time>, usual: f64) -> Result<f64> {
        let seconds = value.value().map_or(usual, Time::seconds);
        sensible(key, seconds, seconds <= 1.0, "at most 1s")
    }

    /// The bytes a second that the setting `key` gives.
    pub(crate) fn bandwidth_setting(key: &str, value: Auto<Bandwidth>, usual: f64) -> Result<f64> {
        let rate = value.value().map_or(usual, Bandwidth::bytes_per_second);
        sensible(key, rate, rate.is_normal(), "above 0 and finite")
    }
}

fn sensible(key: &str, number: f64, is_sensible: bool, rule: &str) -> Result<f64> {
    let refusal = || {
        Error::new(
            Status::InvalidParam,
            format!("{key} must be {rule}, or auto"),
        )
    };
    is_sensible.then_some(number).ok_or_else(refusal)
}

/// The fixed properties of an interface.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attr {
    /// The operations on offer.
    pub caps: Caps,
    /// How far it reaches.
    pub scope: Scope,
    /// The longest message, header and payload together, that is never cut. At least
    /// [`Attr::MIN_WHOLE`] where there are messages.
    pub max_whole: usize,
    /// The peer's memory types that one-sided transfers reach.
    pub remote_memory: MemoryTypes,
    /// The local memory types that one-sided transfers accept. Messages take host memory.
    pub local_memory: MemoryTypes,
    /// The cost of a message or, without messages, of a one-sided transfer.
    pub cost: Cost,
}

impl Attr {
    /// Room for 8 KiB of user data behind any protocol header.
    pub const MIN_WHOLE: usize = 8192 + 256;
}
