//! How transports report what happened.

use ucs::Status;

use crate::{Burst, IfaceId, Link};

/// A message that arrived.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// What kind of message it is. Transports only carry it.
    pub id: u8,
    /// Eight bytes of header that travel outside `bytes`.
    pub word: u64,
    /// The sender's whole header, then its payload. If the two are longer than
    /// [`Attr::max_whole`](crate::Attr::max_whole), the payload may end anywhere; the rest comes
    /// through [`Sink::body`] and [`Sink::landed`]. The header must tell the receiver how much.
    pub bytes: &'a [u8],
}

/// A sink's answer to a message that it has consumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flow {
    /// Deliver the next one.
    Continue,
    /// Deliver the next one, but keep this one's bytes in place until the next `progress` or
    /// `arm` of the interface, even if the link is closed meanwhile. Needs
    /// [`Caps::LENDS`](crate::Caps::LENDS).
    Borrow,
    /// Leave the link's further messages for the next `progress`, if that is cheap: the
    /// application is likely to post buffers for them first.
    Pause,
    /// The same after a [burst](Sink::burst), whose sender writes more as soon as it has the answer. It
    /// is given a head start, as a reader on its heels would take each line while that is being written.
    Yield,
}

/// Receives events during progress. A `token` is the value that its owner gave a link.
pub trait Sink {
    /// A peer connected, to the interface's address or else to the `listener` with that token.
    /// Returns the new link's token.
    fn accepted(&mut self, iface: IfaceId, link: Link, listener: Option<u64>) -> u64;

    /// A message arrived.
    fn message(&mut self, token: u64, message: Message<'_>) -> Flow;

    /// Whether it may answer a message with this id by [`Flow::Borrow`]. If not, a transport may
    /// spare itself a copy.
    fn may_borrow(&self, _id: u8) -> bool {
        true
    }

    /// Messages of one id and length arrived. Returns how many of the first ones the sink has
    /// consumed, and its answer to those. The transport then delivers the others one by one.
    fn burst(&mut self, _token: u64, _burst: Burst<'_>) -> (usize, Flow) {
        (0, Flow::Continue)
    }

    /// The word of the next message, if just one is waited for. A transport may then look first
    /// where that word came from before.
    fn awaited(&self) -> Option<u64> {
        None
    }

    /// More payload of the link's last cut message arrived. Whole messages may come in between.
    fn body(&mut self, token: u64, bytes: &[u8]) -> Flow;

    /// Where the next bytes of that payload belong, for a transport that can receive in place.
    fn landing(&mut self, _token: u64) -> Option<&mut [u8]> {
        None
    }

    /// The first `len` bytes of the [`landing`](Self::landing) were filled.
    fn landed(&mut self, _token: u64, _len: usize) -> Flow {
        Flow::Continue
    }

    /// Everything that the link reported as [`Sent::Queued`](crate::Sent::Queued) has left the
    /// process.
    fn drained(&mut self, token: u64);

    /// A queued one-sided transfer ended. This comes exactly once, also after its link closed.
    fn completed(&mut self, cookie: u64, result: Result<(), Status>);

    /// Tells, for people, what was tried for a link that is about to be reported as closed.
    fn remark(&mut self, _token: u64, _text: &str) {}

    /// An atomic operation ended, having found this value. This too comes exactly once.
    fn fetched(&mut self, cookie: u64, result: Result<u64, Status>) {
        self.completed(cookie, result.map(drop));
    }

    /// The link broke, or the peer closed it. Everything that the peer sent has been delivered,
    /// and the link no longer exists.
    fn closed(&mut self, token: u64, cause: Status);
}
