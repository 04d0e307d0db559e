//! What travels: addresses, the datagrams of the handshake, and the head of each message.

use ucs::{Result, Status};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::ib::path::{Fixed, Gid, PortAddress};
use crate::ib::queue::Head;

pub const VERSION: u8 = 1;

pub type Secret = [u8; 16];

/// Where an interface takes new links.
pub struct Address {
    /// The datagram queue pair of its switchboard.
    pub switchboard: u32,
    pub secret: Secret,
    pub port: PortAddress,
}

impl Address {
    pub fn pack(&self) -> Vec<u8> {
        let mut bytes = [
            &[VERSION][..],
            &self.switchboard.to_le_bytes(),
            &self.secret,
        ]
        .concat();
        self.port.pack(&mut bytes);
        bytes
    }

    pub fn unpack(bytes: &[u8]) -> Result<Self> {
        let malformed = Status::InvalidAddress;
        let (&version, rest) = bytes.split_first().ok_or(malformed)?;
        if version != VERSION {
            return Err(Status::VersionMismatch.into());
        }
        let (&switchboard, rest) = rest.split_first_chunk().ok_or(malformed)?;
        let (&secret, rest) = rest.split_first_chunk().ok_or(malformed)?;
        let (port, []) = PortAddress::unpack(rest)? else {
            return Err(malformed.into());
        };
        Ok(Self {
            switchboard: u32::from_le_bytes(switchboard),
            secret,
            port,
        })
    }
}

/// The steps of a handshake. The first two are repeated until they are answered.
pub mod step {
    pub const REQUEST: u8 = 1;
    pub const REPLY: u8 = 2;
    /// The requester's pair is connected, so the other may send.
    pub const READY: u8 = 3;
    /// No interface has the secret.
    pub const UNKNOWN: u8 = 4;
    /// The interface could not make a pair.
    pub const REFUSED: u8 = 5;
}

/// One end of a link, as the other must know it.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct End {
    pub number: U32,
    /// Its first packet sequence number.
    pub psn: U32,
    /// The immediate value of messages to it.
    pub tag: U32,
    /// The address and the key of its beacon.
    pub beacon: U64,
    pub beacon_key: U32,
    /// The reads and atomics that its card takes at once.
    pub reads: u8,
}

/// A datagram of the handshake. It says how to answer it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Packet {
    pub version: u8,
    pub step: u8,
    /// The requester's random name for the handshake.
    pub nonce: U64,
    /// Only in a request.
    pub secret: Secret,
    pub end: End,
    pub switchboard: U32,
    pub port: Fixed,
    pub from: Gid,
    pub to: Gid,
}

/// What a message on a link is.
pub mod kind {
    pub const MESSAGE: u8 = 0;
    /// More payload of the last message that was cut.
    pub const BODY: u8 = 1;
    /// Nothing but its credits. It takes none itself.
    pub const CREDITS: u8 = 2;
    /// The last message. It takes no credit.
    pub const GOODBYE: u8 = 3;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    pub word: U64,
    /// How many more messages the receiver may send.
    pub credits: U16,
    pub id: u8,
    pub kind: u8,
}

impl Header {
    #[inline]
    pub fn new(kind: u8, id: u8, word: u64) -> Self {
        Self {
            word: word.into(),
            credits: 0.into(),
            id,
            kind,
        }
    }

    #[inline]
    pub fn with_credits(self, credits: u16) -> Head {
        let credits = credits.into();
        zerocopy::transmute!(Self { credits, ..self })
    }
}
