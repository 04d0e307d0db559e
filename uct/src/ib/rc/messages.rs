//! Posts messages: from the request itself if they are short, and else from a registered buffer.

// Fills registered buffers, and posts them.
#![allow(unsafe_code)]

use ucs::{Result, Status};

use super::iface::RcIface;
use super::link::Step;
use super::links::Ready;
use super::wire::{Header, kind};
use crate::ib::brief::Brief;
use crate::ib::queue::{Head, Queues, Work};
use crate::{Attr, Link, Sent};

/// The most bytes that are ever sent inline.
pub const MAX_INLINE: usize = 256;

impl<Q: Queues> RcIface<Q> {
    /// Sends an inline message that needs no accounting, if the link has set one aside.
    #[inline(always)]
    pub(super) fn send_quick(
        &mut self,
        link: Link,
        header: Header,
        payload: &[u8],
    ) -> Option<Result<Sent, Status>> {
        let connection = self.links.connection(link)?;
        let line = &mut connection.line;
        if !connection.flow.has_quick() || !self.queues.is_clear(&line.pair) {
            return None;
        }
        connection.flow.take_quick();
        let head = header.with_credits(connection.flow.repay());
        let result = (self.queues).send_inline(&mut line.pair, line.peer_tag, head, payload, false);
        Some(
            result
                .map(|()| Sent::Done)
                .map_err(|cause| self.links.doom(link, cause)),
        )
    }

    /// Sends both parts as one message.
    #[inline(never)]
    pub(super) fn send_whole(
        &mut self,
        link: Link,
        header: Header,
        parts: [&[u8]; 2],
    ) -> Result<Sent, Status> {
        let len = parts[0].len() + parts[1].len();
        if len > Attr::MIN_WHOLE {
            return Err(Status::ExceedsLimit);
        }
        let Some(mut ready) = self.links.ready(link, 1)? else {
            return Ok(Sent::Busy);
        };
        let inline = len <= self.inline;
        let connection = &mut *ready.connection;
        if !connection.flow.has_credit()
            || !(inline || ready.pool.has(1))
            || !self.queues.can_send(&mut connection.line.pair)
        {
            return Ok(Sent::Busy);
        }
        connection.flow.spend_credit();
        let result = if inline && parts[0].is_empty() {
            post_inline(&mut self.queues, &mut ready, header, parts[1], false)
        } else if inline {
            let mut joined = [0; MAX_INLINE];
            gather(&mut joined, &parts);
            post_inline(&mut self.queues, &mut ready, header, &joined[..len], false)
        } else {
            let (head, slot) = (
                header.with_credits(connection.flow.repay()),
                ready.pool.take(),
            );
            let work = Work::Send(
                connection.line.peer_tag,
                ready.pool.buffers.span(slot, size_of::<Head>() + len),
            );
            connection.steps.push_back(Step::Free(slot));
            // SAFETY: the buffer was free, and is so again only when the request is over.
            let result = unsafe {
                gather(ready.pool.buffers.bytes(slot), &[&head, parts[0], parts[1]]);
                self.queues.post(&mut connection.line.pair, work, true)
            };
            ready.enter(1, true);
            result
        };
        // So a link that has set messages aside takes any brief one inline.
        if self.inline >= Brief::MAX {
            ready.connection.flow.advance(ready.room);
        }
        result
            .map(|()| Sent::Done)
            .map_err(|cause| self.links.doom(link, cause))
    }

    /// Sends as many pieces of a payload as there is room for, and returns their bytes.
    pub(super) fn send_pieces(&mut self, link: Link, bytes: &[u8]) -> Result<usize, Status> {
        let mut taken = 0;
        for piece in bytes.chunks(Attr::MIN_WHOLE) {
            if self.send_whole(link, Header::new(kind::BODY, 0, 0), [&[], piece])? == Sent::Busy {
                break;
            }
            taken += piece.len();
        }
        Ok(taken)
    }
}

/// Posts a short message that fits, with the credits that the peer is owed.
pub(super) fn post_inline<Q: Queues>(
    queues: &mut Q,
    ready: &mut Ready<'_, Q::Pair>,
    header: Header,
    payload: &[u8],
    signal: bool,
) -> Result<(), Status> {
    let signal = signal || ready.connection.flow.must_signal(ready.room);
    ready.enter(1, signal);
    let head = header.with_credits(ready.connection.flow.repay());
    let line = &mut ready.connection.line;
    queues.send_inline(&mut line.pair, line.peer_tag, head, payload, signal)
}

#[inline]
fn gather(mut room: &mut [u8], parts: &[&[u8]]) {
    for part in parts {
        let target;
        (target, room) = room.split_at_mut(part.len());
        target.copy_from_slice(part);
    }
}
