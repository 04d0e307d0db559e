//! Reliable, ordered links over datagrams that may be lost, reordered or repeated.
//!
//! A [`Station`](station::Station) holds one worker's links. It does no I/O: it is given packets
//! and the time, and writes to a [`Post`]. [`Reliable`] joins it to a [`Wire`], which makes an
//! interface.

mod arrival;
mod iface;
mod link;
mod packet;
mod patience;
mod receiver;
mod roster;
mod sender;
#[cfg(test)]
mod simulation;
mod spares;
mod station;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};

use ucs::{Result, Status, slab::Key};

pub use self::iface::Reliable;
pub use self::packet::{Lead, MIN_MTU, Place};
pub use self::patience::{Timing, finite};
pub use self::roster::Roster;
pub use self::station::Rules;
use super::brief::Brief;
use crate::{Cost, Rest};

/// Who receives a datagram at the end of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Desk {
    /// The station, whenever its worker makes progress.
    Worker,
    /// Whatever answers for the station's process, through its [`Roster`].
    Sentinel,
}

/// Sends datagrams.
pub trait Post {
    /// The way to one station. It stays valid for as long as the post does.
    type Route: Copy + PartialEq + Send + 'static;

    /// The way to a place, which a peer may have made up.
    fn route(&mut self, place: &Place) -> Result<Self::Route>;

    /// The place at which the station behind `route` reaches this one.
    fn return_place(&self, route: Self::Route) -> Place;

    /// The longest datagram on a route: at least [`MIN_MTU`], and below 64 KiB.
    fn mtu(&self, route: Self::Route) -> usize;

    /// Sends a copy of `parts` for the link with the handle `link`, or 0. Returns false if there
    /// is no room now. A datagram that cannot be sent for another reason is just lost.
    fn send(&mut self, route: Self::Route, desk: Desk, link: u64, parts: [&[u8]; 3]) -> bool;

    /// Sends a whole message to a worker. It may refuse more readily than [`send`](Self::send).
    #[inline(always)]
    fn send_brief(
        &mut self,
        route: Self::Route,
        link: u64,
        lead: Lead,
        payload: Brief<'_>,
    ) -> bool {
        self.send(route, Desk::Worker, link, [&lead, payload.bytes(), &[]])
    }

    /// A link to the station at the end of a route has been granted.
    fn met(&mut self, _route: Self::Route, _station: u64) {}

    /// Asks by any means beyond datagrams whether that station's process exists. The answer is an
    /// [`Arrival::Receipt`].
    fn inquire(&mut self, _route: Self::Route, _link: u64, _station: u64) {}

    /// The local and remote socket addresses of a route.
    fn sockets(&self, _route: Self::Route) -> Option<(SocketAddr, SocketAddr)> {
        None
    }
}

/// The listener that a datagram came through.
#[derive(Clone, Copy, Debug)]
pub struct Door {
    pub token: u64,
    pub local: SocketAddr,
    pub remote: IpAddr,
}

/// What a wire reports.
pub enum Arrival<'a, R> {
    /// A datagram.
    Packet(&'a [u8], Option<Door>),
    /// From a wire that learns the fate of a link's datagram: which station's process took it at
    /// the end of the route, or that the host has nobody there.
    Receipt {
        link: u64,
        route: R,
        station: Option<u64>,
    },
}

/// Sends and receives datagrams for one station.
pub trait Wire: Post + Send + 'static {
    /// Whether it has the methods for socket addresses.
    const SOCKETS: bool = false;

    /// The cost of a message to a typical peer.
    fn cost(&self) -> Cost;

    /// Its part of the interface's address: at most 230 bytes.
    fn address(&self) -> Vec<u8>;

    /// Where the wire with this address is, and the cost of a message to it.
    fn locate(&self, address: &[u8]) -> Result<(Place, Cost)>;

    /// Reports a bounded number of arrivals, and returns it. An error is final.
    fn receive(&mut self, report: impl FnMut(Arrival<'_, Self::Route>)) -> Result<usize, Status>;

    /// Its descriptor is ready.
    fn ready(&mut self);

    /// Arranges that the next arrival makes its descriptor ready.
    fn arm(&mut self) -> Rest;

    /// Whether every datagram has left, so that dropping the wire loses none.
    fn is_flushed(&mut self) -> bool;

    /// Receives datagrams at a socket address too. Returns the address that it got.
    fn listen(&mut self, _address: SocketAddr, _token: u64) -> Result<(Key, SocketAddr)> {
        Err(Status::Unsupported.into())
    }

    /// Stops that, and returns the listener's token.
    fn unlisten(&mut self, _listener: Key) -> Option<u64> {
        None
    }

    /// The way to a listener.
    fn dial(&mut self, _to: SocketAddr, _local: Option<SocketAddr>) -> Result<Self::Route> {
        Err(Status::Unsupported.into())
    }
}
