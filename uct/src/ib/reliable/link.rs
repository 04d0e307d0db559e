//! One end of a link, and the packets that it owes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use zerocopy::IntoBytes;

use super::packet::{Call, Header, Kind, VERSION};
use super::patience::Patience;
use super::receiver::Receiver;
use super::sender::Sender;
use super::{Desk, Post};

/// Both directions count from here, so that every link soon crosses the wrap-around.
const FIRST_SEQ: u32 = u32::MAX - 100;

bitflags::bitflags! {
    /// The unnumbered packets that a link has to send.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Owed: u8 {
        const ACK = 1;
        const ANSWER = 1 << 1;
        /// A `Hello` until there is a `Welcome`, and then a `Probe`.
        const CALL = 1 << 2;
        const WELCOME = 1 << 3;
        /// A `Probe` to the peer's sentinel.
        const INQUIRY = 1 << 4;
    }
}

pub enum Phase {
    /// It has said `Hello`, with this secret.
    Calling([u8; 16]),
    /// It has said `Welcome`, for the listener with this token if any. It is reported only once
    /// the caller confirms, as the `Hello` may have been a duplicate.
    Greeted(Option<u64>),
    Open,
    /// Its owner has closed it, and the peer has not taken everything.
    Closing,
    /// It keeps the place of a link that was detached, which shares this [`Journey`].
    Away(Arc<AtomicU8>),
}

/// What became of a detached link.
pub struct Journey;

impl Journey {
    pub const UNDER_WAY: u8 = 0;
    pub const ATTACHED: u8 = 1;
    pub const DROPPED: u8 = 2;
}

/// The other end.
#[derive(Clone, Copy)]
pub struct Peer<R> {
    pub route: R,
    pub station: u64,
    /// Its handle for the link, or 0 until it has one.
    pub handle: u64,
    pub moves: u8,
}

pub struct Link<R> {
    pub phase: Phase,
    pub token: u64,
    pub peer: Peer<R>,
    pub session: u64,
    pub sender: Sender,
    pub receiver: Receiver,
    pub patience: Patience,
    /// The local and remote addresses of a link that was made through a listener.
    pub sockets: Option<Box<(SocketAddr, SocketAddr)>>,
    pub owed: Owed,
    /// The latest probe from the peer.
    pub probe: u32,
    pub moves: u8,
    /// Whether the peer has yet to show that it knows where this end has moved.
    pub unannounced: bool,
    /// Whether it is in its station's lists of those that have output, and that wait.
    pub is_ready: bool,
    pub is_watched: bool,
}

impl<R: Copy> Link<R> {
    pub fn new(phase: Phase, token: u64, peer: Peer<R>, session: u64) -> Self {
        Self {
            phase,
            token,
            peer,
            session,
            sender: Sender::new(FIRST_SEQ),
            receiver: Receiver::new(FIRST_SEQ),
            patience: Patience::default(),
            sockets: None,
            owed: Owed::empty(),
            probe: 0,
            moves: 0,
            unannounced: false,
            is_ready: false,
            is_watched: false,
        }
    }

    /// Whether its owner holds it, and so must hear of its end.
    pub fn is_owned(&self) -> bool {
        matches!(self.phase, Phase::Calling(_) | Phase::Open)
    }

    /// Whether it expects something of the peer.
    pub fn waits(&self) -> bool {
        !matches!(self.phase, Phase::Open)
            || self.sender.unacknowledged() > 0
            || self.patience.suspects
            || self.unannounced
    }

    /// Sends what it may. Returns false if the wire filled up first.
    #[inline]
    pub fn transmit(&mut self, post: &mut impl Post<Route = R>, station: u64, handle: u64) -> bool {
        let (peer, ack, mut carried) = (self.peer, self.receiver.ack(), false);
        let fitted = self.sender.transmit(|packet| {
            let header = Header::new(peer.handle, packet.kind, packet.id, packet.seq, ack);
            let parts = [header.as_bytes(), packet.bytes[0], packet.bytes[1]];
            let sent = post.send(peer.route, Desk::Worker, handle, parts);
            carried |= sent;
            sent
        });
        if carried && !self.receiver.has_gaps() {
            self.owed -= Owed::ACK;
        }
        fitted && (self.owed.is_empty() || self.pay(post, station, handle))
    }

    fn pay(&mut self, post: &mut impl Post<Route = R>, station: u64, handle: u64) -> bool {
        if self.owed.contains(Owed::ANSWER) {
            self.owed -= Owed::ACK;
        }
        let (peer, ack) = (self.peer, self.receiver.ack());
        for debt in self.owed {
            let send = |desk, kind, seq, body: &[u8], post: &mut _| {
                let header = Header::new(peer.handle, kind, 0, seq, ack);
                Post::send(
                    post,
                    peer.route,
                    desk,
                    handle,
                    [header.as_bytes(), body, &[]],
                )
            };
            let sent = if (Owed::ACK | Owed::ANSWER).contains(debt) {
                let kind = if debt == Owed::ACK {
                    Kind::Ack
                } else {
                    Kind::Answer
                };
                let held = self.receiver.held().to_le_bytes();
                let len = if self.receiver.has_gaps() {
                    held.len()
                } else {
                    0
                };
                send(Desk::Worker, kind, self.probe, &held[..len], post)
            } else {
                let (desk, kind, secret) = match (debt, &self.phase) {
                    (Owed::INQUIRY, _) => {
                        post.inquire(peer.route, handle, peer.station);
                        (Desk::Sentinel, Kind::Probe, [0; 16])
                    }
                    (Owed::WELCOME, _) => (Desk::Worker, Kind::Welcome, [0; 16]),
                    (_, &Phase::Calling(secret)) => (Desk::Worker, Kind::Hello, secret),
                    _ => (Desk::Worker, Kind::Probe, [0; 16]),
                };
                let call = Call {
                    station: peer.station.into(),
                    from: handle.into(),
                    place: post.return_place(peer.route),
                    version: VERSION,
                    moves: self.moves,
                    from_station: station.into(),
                    session: self.session.into(),
                    secret,
                };
                send(desk, kind, self.sender.next_probe(), call.as_bytes(), post)
            };
            if !sent {
                return false;
            }
            self.owed -= debt;
        }
        true
    }
}
