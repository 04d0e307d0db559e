//! The end that offers a payload, and may be invited to write a share of it.

use ucs::{Status, slab::Key};
use uct::Sent;
use uct::hints::{LINE, prefetch};
use zerocopy::IntoBytes;

use super::claim::{Claim, MAX_CHUNKS, Reader, Taken, bytes_of};
use crate::raw::direct::Direction;
use crate::raw::engine::{Chore, Core, Engine};
use crate::raw::outbound::MESSAGE_WEIGHT;
use crate::raw::rails::LENT;
use crate::raw::request::{Op, Outbound, Request, Step};
use crate::raw::select::Protocol;
use crate::raw::wire::{self, id};

/// The most that one end copies before it looks at what the other has done.
const CHUNK: usize = 1 << 20;
/// What a sender can fetch into its cache while an invitation is on its way.
const FETCHED_AHEAD: usize = 8 << 10;

impl Engine {
    /// Starts the offer of the send at the head of the queue.
    pub(in crate::raw) fn offer(&mut self, to: Key, key: Key, protocol: Protocol) {
        let (endpoint, request) = (&mut self.core.endpoints[to], &self.core.requests[key]);
        let (len, memory, address) = (
            request.cursor.len(),
            request.cursor.memory(),
            request.cursor.address(),
        );
        let mut offer = wire::Offer {
            len: len as u64,
            request: key.to_bits(),
            memory: memory as u8,
            chunks: 1,
            ..Default::default()
        };
        if endpoint.claims.board.is_none() {
            endpoint.claims.board = endpoint
                .route
                .and_then(|route| self.net[route.iface].board(route.link));
        }
        if let Protocol::Shared(_) = protocol {
            offer.chunks = len.div_ceil(CHUNK).clamp(2, MAX_CHUNKS) as u32;
        }
        let claim = address
            .filter(|_| len > 0)
            .and_then(|_| endpoint.claims.open(offer.chunks));
        let mut exported = None;
        if let (Some((slot, serial)), Some(address)) = (claim, address) {
            (offer.slot, offer.serial, offer.address) = (slot, serial, address as u64);
            exported = protocol
                .lane()
                .and_then(|lane| self.core.export(to, lane, address, len));
        } else if protocol == Protocol::Lent
            && let Some(loan) = self.core.lend(to, key)
        {
            (offer.address, exported) = (address.unwrap_or(0) as u64, Some(loan));
        }
        let room = std::mem::take(&mut self.core.memory_key);
        let memory_key = exported.map_or(&[][..], |_| &room);
        (offer.transport, offer.key_len) = (exported.unwrap_or(0), memory_key.len() as u8);
        self.announce_offer(to, key, &offer, memory_key);
        self.core.memory_key = room;
    }

    /// Sends the offer at once, or else makes it the outgoing message.
    #[inline(always)]
    fn announce_offer(&mut self, to: Key, key: Key, offer: &wire::Offer, memory_key: &[u8]) {
        let claim = (offer.serial != 0).then_some((offer.slot, offer.serial));
        self.core.counters.offers += 1;
        let request = &mut self.core.requests[key];
        let Op::Send(send) = &mut request.op else {
            return;
        };
        (send.claim, send.chunks, send.lent) = (claim, offer.chunks, offer.transport == LENT);
        let id = if send.active.is_some() {
            id::ACTIVE_OFFER
        } else if self.core.endpoints[to].stream.is_offering(key) {
            id::STREAM_OFFER
        } else {
            id::TAG_OFFER
        };
        let word = send.word;
        if request.owned.is_none()
            && let Some(sent) = self.send_now(to, id, word, [offer.as_bytes(), memory_key])
        {
            self.core.budget -= MESSAGE_WEIGHT as isize;
            return self.core.message_sent(to, key, id, sent);
        }
        let own_header = self.core.requests[key].owned.as_deref().unwrap_or_default();
        let header = [offer.as_bytes(), memory_key, own_header];
        self.core.endpoints[to].start(key, id, word, &header, 0);
    }

    /// Writes what the receiver has not taken of a send's payload.
    pub(in crate::raw) fn help(&mut self, key: Key, help: wire::Help, remote_key: &[u8]) {
        let Some(Request {
            op: Op::Send(send),
            step: Step::Awaiting,
            endpoint: Some(to),
            cursor,
            ..
        }) = self.core.requests.get(key)
        else {
            return;
        };
        let (to, claim, chunks, len, alone) =
            (*to, send.claim, send.chunks, cursor.len(), help.alone != 0);
        let lane = self.core.lane_for(to, help.transport, cursor.memory());
        let mut result = (alone && lane.is_none()).then_some(Err(Status::Unsupported));
        let take = |core: &Core| -> Option<Taken> {
            core.endpoints[to]
                .claims
                .view(claim?)?
                .with(help.head_start != 0)
                .take_back(if alone || help.whole != 0 { chunks } else { 1 })
        };
        while let (Some(lane), None | Some(Ok(()))) = (lane, result)
            && let Some(taken) = take(&self.core)
        {
            match self.copy_range(
                to,
                lane,
                key,
                Direction::Put,
                help.address,
                bytes_of(len, chunks, taken.chunks),
                remote_key,
            ) {
                Ok(Sent::Queued) => {
                    self.core.requests[key].step = Step::Copying;
                    return;
                }
                sent => result = Some(sent.map(drop)),
            }
            if taken.is_last {
                break;
            }
        }
        if let Some(result) = result {
            self.report_writes(to, key, claim, result, alone);
        }
    }

    /// Follows the last of a sender's writes, and ends the send if the receiver has the rest.
    fn report_writes(
        &mut self,
        to: Key,
        key: Key,
        claim: Option<(u16, u32)>,
        result: Result<(), Status>,
        alone: bool,
    ) {
        let Some(endpoint) = self.core.endpoints.get(to) else {
            return;
        };
        let report = wire::Ack::new(result);
        let say =
            |engine: &mut Self| engine.say(to, id::HELPED, key.to_bits(), [&[], report.as_bytes()]);
        // A lone send is waited for, so its report goes before the claim word has crossed.
        let is_urgent = alone || result.is_err() || endpoint.requests == 1;
        if is_urgent {
            say(self);
        }
        let claim = claim
            .filter(|_| result.is_ok())
            .and_then(|it| self.core.endpoints[to].claims.view(it));
        let reader = claim.map_or(Reader::Stopped, Claim::end_writes);
        if !is_urgent && reader != Reader::Busy {
            say(self);
        }
        if reader == Reader::Done || alone && result.is_ok() {
            self.core.end_delivered(to, key);
        }
    }
}

impl Core {
    /// Follows an offer. If the sender has no other work and will copy a share, it spends the wait
    /// for the invitation on fetching the start of that.
    pub fn expect_invitation(&self, to: Key, key: Key) {
        let Request { op, cursor, .. } = &self.requests[key];
        if let &Op::Send(Outbound {
            chunks: chunks @ 2..,
            ..
        }) = op
            && let Some(address) = cursor.address()
            && self.endpoints[to].requests == 1
        {
            let share = bytes_of(cursor.len(), chunks, chunks - 1..chunks);
            for line in 0..share.len().min(FETCHED_AHEAD) / LINE {
                prefetch((address + share.start + line * LINE) as *const u8);
            }
        }
    }

    /// A device has ended the write of all of a send's payload.
    pub(super) fn wrote(&mut self, key: Key, result: Result<(), Status>) {
        let Some(to) = self.requests[key].endpoint else {
            return;
        };
        let report = wire::Ack::new(result);
        self.tell(to, id::HELPED, key.to_bits(), &[report.as_bytes()]);
        if result.is_ok() {
            self.end_delivered(to, key);
        }
    }

    /// Ends a send whose receiver lacks only its `HELPED`, as soon as that has left. Any earlier, the
    /// program might make no more progress.
    pub fn end_delivered(&mut self, to: Key, key: Key) {
        let (Some(endpoint), request) = (self.endpoints.get_mut(to), &mut self.requests[key])
        else {
            return self.finish(key, Ok(()));
        };
        request.step = Step::Awaiting;
        if endpoint.controls.is_empty() {
            self.acknowledged(to, key.to_bits(), wire::Ack::default());
        } else if let Op::Send(send) = &mut request.op {
            send.delivered = true;
            endpoint.replies.push_back(key);
        }
    }

    /// Takes back a send's offer. Returns false if the receiver already has the payload.
    pub fn withdraw(&mut self, key: Key) -> bool {
        let Request {
            op:
                Op::Send(Outbound {
                    claim,
                    lent,
                    delivered,
                    ..
                }),
            endpoint: Some(to),
            ..
        } = &mut self.requests[key]
        else {
            return true;
        };
        if std::mem::take(lent) {
            self.loans.end(key);
        }
        let withdraw = |claim| self.endpoints[*to].claims.withdraw(claim);
        claim.take().is_none_or(withdraw) && !*delivered
    }

    pub fn pulled(&mut self, by: Key, request: u64, pull: wire::Pull) {
        if let Some((
            key,
            Request {
                op: Op::Send(send),
                step: Step::Awaiting,
                ..
            },
        )) = self.named(by, request)
            && pull.request != 0
            && send.ticket == 0
        {
            (send.pulled_by, send.ticket) = (pull.request, pull.ticket);
            self.withdraw(key);
            match pull.ticket != 0 && self.suits_stripes(by, key) {
                true => self.chores.push_back(Chore::Stripe(key)),
                false => self.send_as_data(by, key),
            }
        }
    }

    pub fn help_wanted(&mut self, by: Key, request: u64, bytes: &[u8]) -> Result<(), Status> {
        let (help, remote_key) = wire::split(bytes)?;
        if let Some((key, _)) = self.named(by, request) {
            let copy = self.copy_of(remote_key)?;
            self.chores.push_back(Chore::Help(key, help, copy));
        }
        Ok(())
    }
}
