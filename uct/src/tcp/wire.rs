//! What travels on a socket. Numbers are little-endian.
//!
//! Each end starts with a [`Greeting`]. Once the dialing end has seen the identity that it
//! expects, it sends the [`Secret`], and the other end answers [`WELCOME`] or [`DENIED`].
//! [`Frame`]s follow in both directions.
#![forbid(unsafe_code)]

use ucs::Status;

use crate::Attr;

/// Ends a line, so that a server of a text protocol answers, and is found out.
const MAGIC: [u8; 8] = *b"FERRUX\r\n";
const VERSION: u32 = 1;

pub type Secret = [u8; 16];
pub const WELCOME: u8 = 1;
pub const DENIED: u8 = 0;

/// The longest message frame.
pub const MAX_WHOLE: usize = 2 * Attr::MIN_WHOLE;
/// The longest body frame: what another message may have to wait for, and `settle` to copy.
pub const MAX_BODY: usize = 1 << 20;

/// The magic and the version, which every release keeps in place, then an identity.
pub struct Greeting;

impl Greeting {
    pub const LEN: usize = 20;

    pub fn encode(identity: u64) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..12].copy_from_slice(&VERSION.to_le_bytes());
        bytes[12..].copy_from_slice(&identity.to_le_bytes());
        bytes
    }

    /// What is wrong with a greeting that [`decode`](Self::decode) has refused.
    pub fn complaint(bytes: &[u8]) -> String {
        let version = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk);
        match version.copied().map(u32::from_le_bytes) {
            Some(theirs) => format!("it speaks wire version {theirs}, and we version {VERSION}"),
            None => "another program answers there".into(),
        }
    }

    /// The identity, once it has all arrived. Fails at the first wrong byte.
    pub fn decode(bytes: &[u8]) -> Result<Option<u64>, Status> {
        let fixed = bytes.len().min(12);
        if bytes[..fixed] != Self::encode(0)[..fixed] {
            return Err(Status::VersionMismatch);
        }
        Ok(bytes[fixed..]
            .first_chunk()
            .copied()
            .map(u64::from_le_bytes))
    }
}

/// The header in front of `len` bytes: length (4), kind (1), id (1), zero (2), word (8).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A message, or the start of a cut one. It is delivered in one piece.
    Message { len: usize, id: u8, word: u64 },
    /// More payload of the last cut message. It is delivered as it arrives.
    Body { len: usize },
}

impl Frame {
    pub const LEN: usize = 16;
    const MESSAGE: u8 = 1;
    const BODY: u8 = 2;

    #[inline]
    pub fn encode(self) -> [u8; Self::LEN] {
        let (len, kind, id, word) = match self {
            Self::Message { len, id, word } => (len, Self::MESSAGE, id, word),
            Self::Body { len } => (len, Self::BODY, 0, 0),
        };
        let low = len as u64 | u64::from(kind) << 32 | u64::from(id) << 40;
        (u128::from(low) | u128::from(word) << 64).to_le_bytes()
    }

    #[inline]
    pub fn decode(bytes: [u8; Self::LEN]) -> Result<Self, Status> {
        let bits = u128::from_le_bytes(bytes);
        let (len, word) = (bits as u32 as usize, (bits >> 64) as u64);
        match bytes[4..8] {
            [Self::MESSAGE, id, 0, 0] if len <= MAX_WHOLE => Ok(Self::Message { len, id, word }),
            [Self::BODY, 0, 0, 0] if (1..=MAX_BODY).contains(&len) => Ok(Self::Body { len }),
            _ => Err(Status::Protocol),
        }
    }
}
