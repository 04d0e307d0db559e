//! What travels in a datagram. Numbers are little-endian.

use ucs::Status;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::ib::brief::Brief;

/// Changes with any layout or meaning below, except those of `Gone` and of a call's first fields,
/// which is how two releases learn that they differ.
pub const VERSION: u8 = 1;

/// What a packet is. The first four kinds are numbered, and are resent until acknowledged.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(u8)]
pub enum Kind {
    /// A message, or its last part. The parts together are its word and then its bytes.
    Message,
    /// An earlier part of a message.
    Part,
    /// More payload of a cut message.
    Body,
    /// The sender has closed the link.
    Fin,
    /// Holds a bit for each packet from `ack` on that has arrived.
    Ack,
    /// The same, in reply to the probe whose `seq` it repeats.
    Answer,
    /// A [`Call`] that asks for a link.
    Hello,
    /// A [`Call`] that grants one.
    Welcome,
    /// A [`Call`] that asks what has arrived, or whether the link's other end exists.
    Probe,
    /// It exists, but cannot answer now. Holds the probe's `to`.
    Alive,
    /// It does not exist, for the [`Reason`] in `id`. Holds the `to` of what this answers.
    Gone,
}

impl Kind {
    #[inline]
    pub fn is_ack(self) -> bool {
        matches!(self, Self::Ack | Self::Answer)
    }

    /// Whether it is numbered or an acknowledgement.
    pub fn is_traffic(self) -> bool {
        self as u8 <= Self::Answer as u8
    }
}

/// The start of every packet.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// The receiver's handle for the link, or 0 while there is none.
    pub to: U64,
    pub seq: U32,
    /// The first packet that the sender lacks.
    pub ack: U32,
    pub kind: Kind,
    /// A message's id.
    pub id: u8,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    #[inline]
    pub fn new(to: u64, kind: Kind, id: u8, seq: u32, ack: u32) -> Self {
        let (to, seq, ack) = (to.into(), seq.into(), ack.into());
        Self {
            to,
            seq,
            ack,
            kind,
            id,
        }
    }

    #[inline(always)]
    pub fn lead(self, word: u64) -> Lead {
        let mut lead = [0; _];
        lead[..Self::LEN].copy_from_slice(self.as_bytes());
        lead[Self::LEN..].copy_from_slice(&word.to_le_bytes());
        lead
    }

    #[inline]
    pub fn split(packet: &[u8]) -> Option<(Self, &[u8])> {
        Self::try_read_from_prefix(packet).ok()
    }
}

/// A header, and the word of its message.
pub type Lead = [u8; Header::LEN + size_of::<u64>()];

const _: () = assert!(size_of::<Lead>() + Brief::MAX <= MIN_MTU);

/// Where a station receives, in its wire's own terms, padded with zeros.
pub type Place = [u8; 48];

/// Follows the header of a packet that can be answered by a station that has no link for it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Call {
    /// The station that it is meant for, or 0 for whichever owns the listener.
    pub station: U64,
    /// The sender's handle for the link.
    pub from: U64,
    pub place: Place,
    pub version: u8,
    /// How often the sender's end has changed stations. Only a later `place` is followed.
    pub moves: u8,
    pub from_station: U64,
    /// The accepting end's first handle. A repeated `Hello` is granted twice, and this tells the
    /// two links apart.
    pub session: U64,
    /// In a `Hello`, the secret from the receiver's address.
    pub secret: [u8; 16],
}

/// The least that a wire must carry in one datagram.
pub const MIN_MTU: usize = Header::LEN + size_of::<Call>();

/// Why a link's other end is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Reason {
    Ended,
    Secret,
    Version,
    Protocol,
}

impl Reason {
    pub fn status(id: u8, established: bool) -> Status {
        match Self::try_read_from_bytes(&[id]) {
            Ok(Self::Ended) if established => Status::ConnectionReset,
            Ok(Self::Ended) => Status::Unreachable,
            Ok(Self::Secret) => Status::Rejected,
            Ok(Self::Version) => Status::VersionMismatch,
            Ok(Self::Protocol) | Err(_) => Status::Protocol,
        }
    }
}

/// An `Alive` or `Gone` packet.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Notice {
    header: Header,
    about: U64,
}

impl Notice {
    /// Tells the link `to` that its other end, which it knows as `about`, exists.
    pub fn alive(to: u64, about: u64) -> Self {
        let (header, about) = (Header::new(to, Kind::Alive, 0, 0, 0), about.into());
        Self { header, about }
    }

    /// Tells it the opposite.
    pub fn gone(to: u64, about: u64, reason: Reason) -> Self {
        let header = Header::new(to, Kind::Gone, reason as u8, 0, 0);
        let about = about.into();
        Self { header, about }
    }
}

/// Whether `a` comes before `b`, among numbers that wrap around.
#[inline]
pub fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}
