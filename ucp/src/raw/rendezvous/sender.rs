//! The end that offers a payload, and may be invited to write a share of it.

use ucs::{Status, slab::Key};
use uct::hints::prefetch;
use uct::{MemoryType, Sent};
use zerocopy::IntoBytes;

use super::claim::{Claim, MAX_CHUNKS, Reader, Taken, bytes_of};
use super::page_starts;
use crate::raw::Posted;
use crate::raw::cursor::Cursor;
use crate::raw::direct::Direction;
use crate::raw::engine::{Chore, Core, Engine};
use crate::raw::flush::Duty;
use crate::raw::outbound::MESSAGE_WEIGHT;
use crate::raw::rails::LENT;
use crate::raw::request::{Op, Outbound, Request, Step};
use crate::raw::select::Protocol;
use crate::raw::wire::{self, id};

/// The most that one end copies before it looks at what the other has done.
const CHUNK: usize = 1 << 20;

/// What an offer tells of a send's buffer.
#[derive(Clone, Copy)]
struct Payload {
    address: Option<usize>,
    len: usize,
    memory: MemoryType,
}

impl Payload {
    #[inline(always)]
    fn of(cursor: &Cursor) -> Self {
        Self {
            address: cursor.address(),
            len: cursor.len(),
            memory: cursor.memory(),
        }
    }
}

impl Outbound {
    fn note_offer(&mut self, offer: &wire::Offer) {
        (self.claim, self.chunks, self.lent) =
            (offer.claim(), offer.chunks, offer.transport == LENT);
    }
}

impl Engine {
    /// The offer of the send that has this key or is about to get it. If that names a transport, its
    /// key is in `memory_key`.
    #[inline(always)]
    fn make_offer(
        &mut self,
        to: Key,
        key: Key,
        payload: Payload,
        protocol: Protocol,
    ) -> wire::Offer {
        let Payload {
            address,
            len,
            memory,
        } = payload;
        let endpoint = &mut self.core.endpoints[to];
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
        if let Some(transport) = exported {
            (offer.transport, offer.key_len) = (transport, self.core.memory_key.len() as u8);
        }
        offer
    }

    /// Starts the offer of the send at the head of the queue.
    pub(in crate::raw) fn offer(&mut self, to: Key, key: Key, protocol: Protocol) {
        let payload = Payload::of(&self.core.requests[key].cursor);
        let offer = self.make_offer(to, key, payload, protocol);
        let room = std::mem::take(&mut self.core.memory_key);
        self.announce_offer(to, key, &offer, &room[..offer.key_len.into()]);
        self.core.memory_key = room;
    }

    /// Offers a tagged message for a shared copy straight from the call, if nothing is ahead of it and
    /// there is room. Its request is made while the offer travels.
    #[inline(always)]
    pub(in crate::raw) fn offer_at_once(
        &mut self,
        to: Key,
        send: &Outbound,
        lane: usize,
        cursor: &mut Cursor,
        cookie: u64,
    ) -> Option<Posted> {
        self.short_route(to, 0)?;
        let key = self.core.requests.next_key();
        let offer = self.make_offer(to, key, Payload::of(cursor), Protocol::Shared(lane));
        let room = std::mem::take(&mut self.core.memory_key);
        let parts = [offer.as_bytes(), &room[..offer.key_len.into()]];
        let sent = self.send_now(to, id::TAG_OFFER, send.word, parts);
        self.core.memory_key = room;
        let Some(sent) = sent else {
            self.core.endpoints[to].claims.close(offer.claim()?);
            return None;
        };
        let mut send = Outbound::new(send.word, None, send.sync);
        send.note_offer(&offer);
        let cursor = std::mem::replace(cursor, Cursor::EMPTY);
        let request = Request::new(Some(cookie), Op::Send(send), Step::Sending, cursor);
        self.core.enlist(to, request, Duty::MESSAGE);
        self.core.counters.offers += 1;
        self.core.budget -= MESSAGE_WEIGHT as isize;
        Some(self.launch(key, |it| it.core.message_sent(to, key, id::TAG_OFFER, sent)))
    }

    /// Sends the offer at once, or else makes it the outgoing message.
    #[inline(always)]
    fn announce_offer(&mut self, to: Key, key: Key, offer: &wire::Offer, memory_key: &[u8]) {
        self.core.counters.offers += 1;
        let request = &mut self.core.requests[key];
        let Op::Send(send) = &mut request.op else {
            return;
        };
        send.note_offer(offer);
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
    /// Counts a shared copy's offer towards an exchange. A sender that has no other work spends the wait
    /// for the invitation on the pages of its share.
    pub fn offer_sent(&mut self, to: Key, key: Key) {
        let Request { op, cursor, .. } = &self.requests[key];
        let &Op::Send(Outbound {
            chunks: chunks @ 2..,
            ..
        }) = op
        else {
            return;
        };
        (self.exchange).offer(key, cursor.len(), |it| self.requests.contains(it));
        if let Some(address) = cursor.address()
            && self.endpoints[to].requests == 1
            && !self.exchange.is_usual()
        {
            let share = bytes_of(cursor.len(), chunks, chunks - 1..chunks);
            page_starts(address, share, 12).for_each(prefetch);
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
