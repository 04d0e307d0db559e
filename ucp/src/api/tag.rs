//! Tagged messages.

use std::fmt;

use super::handle::{Mode, Single};
use super::hold::Hold;
use super::operation::{Call, Operation};
use super::watch::{Topic, Watch};
use super::{Buffer, BufferMut, Endpoint, Worker};

/// Which tags a receive accepts. A plain `u64` converts into one that accepts only that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Match {
    tag: u64,
    mask: u64,
}

impl Match {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// The tags that equal `tag` in the bits that are set in `mask`.
    pub const fn masked(tag: u64, mask: u64) -> Self {
        let tag = tag & mask;
        Self { tag, mask }
    }
}

impl From<u64> for Match {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

/// Describes a tagged message that has arrived and waits for a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The sender's tag.
    pub tag: u64,
    /// The message's length in bytes.
    pub len: usize,
}

/// A tagged message that no other receive can match. Dropping it discards the message.
pub struct Claimed<M: Mode = Single> {
    hold: Hold<M>,
    envelope: Envelope,
}

impl<M: Mode> Claimed<M> {
    /// Its tag and length.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Receives it.
    #[inline]
    pub fn recv<B: BufferMut>(self, buffer: B) -> Operation<'static, B, M> {
        Operation::receiving(self.hold, Call::RecvClaimed, buffer)
    }
}

impl<M: Mode> fmt::Debug for Claimed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claimed").field(&self.envelope).finish()
    }
}

/// Tagged messages. Those from one endpoint are matched in the order that they were started.
impl<M: Mode> Endpoint<M> {
    /// Sends a message, and ends when the buffer is free. For a large one that takes a matching
    /// receive.
    #[inline(always)]
    pub fn send<B: Buffer>(&self, tag: u64, message: B) -> Operation<'_, B, M> {
        self.operation(Call::Send(self.id, tag), message)
    }

    /// Like [`send`](Self::send), but ends only after a receive has matched the message.
    #[inline(always)]
    pub fn send_sync<B: Buffer>(&self, tag: u64, message: B) -> Operation<'_, B, M> {
        self.operation(Call::SendSync(self.id, tag), message)
    }
}

/// Tagged messages.
impl<M: Mode> Worker<M> {
    /// Receives the oldest matching message from any peer. One that does not fit is consumed,
    /// and fails the receive with [`Status::Truncated`](crate::Status::Truncated).
    #[inline(always)]
    pub fn recv<B: BufferMut>(&self, tags: impl Into<Match>, buffer: B) -> Operation<'_, B, M> {
        let Match { tag, mask } = tags.into();
        Operation::new(&self.0, Call::Recv { tag, mask }, buffer)
    }

    /// Describes the message that [`recv`](Self::recv) would get, and leaves it there.
    #[inline]
    pub fn probe(&self, tags: impl Into<Match>) -> Watch<'_, Envelope, M> {
        let Match { tag, mask } = tags.into();
        Watch::new(
            &self.0,
            Topic::Data,
            [tag, mask],
            |_, state, [tag, mask]| {
                let probed = state.engine.as_mut()?.tag_probe(tag, mask, false)?;
                let (tag, len) = (probed.tag, probed.len);
                Some(Envelope { tag, len })
            },
        )
    }

    /// Takes the message that [`recv`](Self::recv) would get, so that a buffer can be chosen.
    #[inline]
    pub fn claim(&self, tags: impl Into<Match>) -> Watch<'_, Claimed<M>, M> {
        let Match { tag, mask } = tags.into();
        Watch::new(
            &self.0,
            Topic::Data,
            [tag, mask],
            |handle, state, [tag, mask]| {
                let probed = state.engine.as_mut()?.tag_probe(tag, mask, true)?;
                let (tag, len) = (probed.tag, probed.len);
                Some(Claimed {
                    hold: Hold::new(handle, probed.message),
                    envelope: Envelope { tag, len },
                })
            },
        )
    }
}
