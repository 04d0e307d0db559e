//! The messages that engines exchange. Each has an id, one word, a header and a payload.
//! Integers are little-endian, as on every supported machine.

use ucs::Status;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const _: () = assert!(cfg!(target_endian = "little") && usize::BITS == 64);

/// Message ids. The comments give the word, then what follows it.
pub(super) mod id {
    /// Tag; the whole payload.
    pub const TAG: u8 = 0;
    /// Tag; [`Long`](super::Long), payload.
    pub const TAG_LONG: u8 = 1;
    /// Tag; [`Offer`](super::Offer), key.
    pub const TAG_OFFER: u8 = 2;
    /// Handler, flags and header length; user header, the whole payload.
    pub const ACTIVE: u8 = 3;
    /// The same; [`Long`](super::Long), user header, payload.
    pub const ACTIVE_LONG: u8 = 4;
    /// The same; [`Offer`](super::Offer), key, user header.
    pub const ACTIVE_OFFER: u8 = 5;
    /// Length; payload.
    pub const STREAM: u8 = 6;
    /// Bytes that a throttled stream may send, because a receive waits.
    pub const STREAM_WANT: u8 = 7;
    /// The request to complete; [`Ack`](super::Ack).
    pub const ACK: u8 = 8;
    /// The offering request; [`Pull`](super::Pull). Asks for the payload as messages.
    pub const PULL: u8 = 9;
    /// The receiving request; length, payload.
    pub const DATA: u8 = 10;
    /// The offering request; [`Help`](super::Help), key. Invites the sender to write.
    pub const HELP: u8 = 11;
    /// The offering request; [`Ack`](super::Ack). The sender has stopped writing.
    pub const HELPED: u8 = 12;
    /// The offering request, which was canceled.
    pub const RETRACT: u8 = 13;
    /// Nothing: the payload under way will not be finished.
    pub const ABORT: u8 = 14;
    /// 1 to stop sending payloads unasked, 0 to resume.
    pub const THROTTLE: u8 = 15;
    /// Address; [`Rma`](super::Rma), payload.
    pub const PUT: u8 = 16;
    /// Address; [`Rma`](super::Rma).
    pub const GET: u8 = 17;
    /// Address; [`Rma`](super::Rma), whose `len` is the width, and the value to compare with.
    pub const ATOMIC: u8 = 18;
    /// A request, to acknowledge behind everything before it.
    pub const PING: u8 = 19;
    /// The status of an access that expected no answer.
    pub const REFUSED: u8 = 20;
    /// Nothing: the sender has closed its endpoint.
    pub const BYE: u8 = 21;
    /// How many endpoints the sender had made to this worker before; its address.
    pub const HELLO: u8 = 22;
    /// A ticket for `JOIN`; [`Dial`](super::Dial), the client's address.
    pub const DIAL: u8 = 23;
    /// The client's ticket; the server's address.
    pub const ACCEPT: u8 = 24;
    /// The status to fail with.
    pub const REJECT: u8 = 25;
    /// Nothing: the server will `JOIN` on a faster lane.
    pub const MOVED: u8 = 26;
    /// The client's ticket; the server's address.
    pub const JOIN: u8 = 27;
    /// A synchronous send, to drop and answer as canceled unless a receive has matched it.
    pub const RECALL: u8 = 28;
    /// As `HELLO`, but the sender waits for `WELCOME`, or for the receiver's own `HELLO`.
    pub const KNOCK: u8 = 29;
    /// Nothing: the pair will use the link that `KNOCK` came on.
    pub const WELCOME: u8 = 30;
    /// Nothing: the receiver may go on sending on the link that this came on.
    pub const INVITE: u8 = 31;
    /// A synchronous or offered send that has been received; more of them.
    pub const MATCHED: u8 = 32;
    /// Nothing; [`Offer`](super::Offer), key. An `ACK` with an error asks for `STREAM`s instead.
    pub const STREAM_OFFER: u8 = 33;
    /// The receiving request; [`Stripe`](super::Stripe), payload. It comes only on a rail.
    pub const STRIPE: u8 = 36;
    /// Nothing; a nonce. Starts the proof of a listener's key, and answers that start.
    pub const HAIL: u8 = 40;
    /// Nothing; the proof.
    pub const PROOF: u8 = 41;
    /// Nothing: the client was too slow, and should connect again.
    pub const AGAIN: u8 = 42;

    pub fn is_offer(id: u8) -> bool {
        matches!(id, TAG_OFFER | ACTIVE_OFFER | STREAM_OFFER)
    }
}

/// A put's options: this block ends its request, and a notification follows it.
pub(super) const PUT_LAST: u32 = 1;
pub(super) const PUT_NOTIFY: u32 = 2;

macro_rules! headers {
    ($($(#[$doc:meta])* struct $name:ident $fields:tt)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $name $fields
    )*};
}

headers! {
    /// Leads an eager message that may be cut, or that wants an answer.
    struct Long {
        pub len: u64,
        /// The request to acknowledge once the message is received, or 0.
        pub ack: u64,
    }

    /// Announces a payload that stays with its sender for now.
    struct Offer {
        pub len: u64,
        pub request: u64,
        pub address: u64,
        /// The transport that the key is for, or 0.
        pub transport: u32,
        /// What the claim word holds while this offer stands, or 0 if there is no word.
        pub serial: u32,
        /// How many pieces the two ends may share out.
        pub chunks: u32,
        pub slot: u16,
        pub memory: u8,
        pub key_len: u8,
    }

    /// Asks for an offer's payload.
    struct Pull {
        /// The receiving request.
        pub request: u64,
        /// What its stripes must show, or 0 if it must come as `DATA`.
        pub ticket: u64,
    }

    /// Leads a part of such a payload.
    struct Stripe {
        pub ticket: u64,
        pub offset: u64,
        pub len: u64,
    }

    /// Where a sender may write.
    struct Help {
        pub address: u64,
        pub transport: u32,
        /// Whether the receiver leaves all of the copying to the sender.
        pub alone: u8,
        /// Whether the receiver reads the first chunk without taking it from the claim word.
        pub head_start: u8,
        /// Whether either end takes all that is left of it at once.
        pub whole: u16,
    }

    /// An answer.
    struct Ack {
        pub value: u64,
        pub status: u64,
    }

    /// Leads an access to a region.
    struct Rma {
        pub secret: u64,
        pub len: u64,
        /// The request to answer, or 0.
        pub request: u64,
        /// A put's notification tag, or an atomic's operand.
        pub value: u64,
        pub slot: u32,
        /// A put's options, or an atomic's kind.
        pub option: u32,
    }

    /// Leads a client's first message.
    struct Dial {
        pub client_id: u64,
        pub has_client_id: u64,
    }
}

/// Splits a header from the front of a peer's bytes, by copy, so that it cannot change later.
#[inline]
pub(super) fn split<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Status> {
    T::read_from_prefix(bytes).map_err(|_| Status::Protocol)
}

/// The statuses that cross the wire, numbered from 1. Any other becomes the first.
const STATUSES: [Status; 10] = [
    Status::Io,
    Status::InvalidKey,
    Status::OutOfRange,
    Status::AccessDenied,
    Status::Unsupported,
    Status::NoMemory,
    Status::Rejected,
    Status::Canceled,
    Status::VersionMismatch,
    Status::InvalidParam,
];

pub(super) fn encode(result: Result<(), Status>) -> u64 {
    let number = |status| {
        STATUSES
            .iter()
            .position(|&known| known == status)
            .unwrap_or(0)
    };
    result.err().map_or(0, |status| number(status) as u64 + 1)
}

impl Ack {
    pub fn new(result: Result<(), Status>) -> Self {
        let status = encode(result);
        Self { value: 0, status }
    }
}

pub(super) fn decode(number: u64) -> Result<(), Status> {
    match number.checked_sub(1) {
        None => Ok(()),
        Some(index) => Err(*STATUSES.get(index as usize).unwrap_or(&Status::Io)),
    }
}

/// A transport's name as a non-zero number (FNV-1a), for headers.
pub(super) fn transport_code(name: &str) -> u32 {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    name.bytes().fold(0x811c_9dc5, step) | 1
}

/// The same for one of a transport's devices, by its place among them.
pub(super) fn device_code(name: &str, device: usize) -> u32 {
    transport_code(name).wrapping_add(2 * device as u32)
}
