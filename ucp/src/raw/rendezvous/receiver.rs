//! The end that has matched an offer, and decides how its payload moves.

use std::ops::Range;

use ucs::{Status, slab::Key};
use uct::hints::prefetch_for_writing;
use uct::{Board, MemoryType, Sent};
use zerocopy::IntoBytes;

use super::claim::{Claim, Taken, bytes_of, has_kept_its_offers};
use super::page_starts;
use super::run::Manner;
use crate::raw::direct::Direction;
use crate::raw::engine::{Core, Engine};
use crate::raw::held::Source;
use crate::raw::rails::LENT;
use crate::raw::request::{Op, Request, Step};
use crate::raw::wire::{self, id};

/// An offer at its receiver.
pub(in crate::raw) struct Offered {
    pub offer: wire::Offer,
    /// The receive that matched it.
    pub taker: Option<Key>,
    /// Whether the sender was invited to write, and whether to write all of it.
    invited: bool,
    alone: bool,
    /// How our reads and the sender's writes ended.
    pub(super) read: Option<Result<(), Status>>,
    written: Option<Result<(), Status>>,
    pub retracted: bool,
    pub is_stream: bool,
    /// What its stripes must show, or 0, and how much they have brought.
    pub ticket: u64,
    pub landed: usize,
}

impl Offered {
    pub fn new(offer: wire::Offer) -> Self {
        Self {
            offer,
            taker: None,
            invited: false,
            alone: false,
            read: None,
            written: None,
            retracted: false,
            is_stream: false,
            ticket: 0,
            landed: 0,
        }
    }

    fn claim<'a>(&self, board: &'a Option<Board>) -> Option<Claim<'a>> {
        Claim::theirs(board.as_ref()?, self.offer.claim()?)
    }

    /// Lets the sender start no more writes, and says whether one may be under way.
    fn seal(&self, board: &Option<Board>) -> bool {
        // Once we have committed, the sender may end by itself, so its report must be taken.
        let is_writing = || self.read == Some(Ok(())) || self.claim(board).is_some_and(Claim::seal);
        self.invited && self.written.is_none() && is_writing()
    }
}

impl Engine {
    /// Settles how an offer moves. Returns how we read it, if that is over a one-sided lane.
    pub(super) fn arrange(&mut self, held: Key, wish: Manner) -> Option<Manner> {
        let (from, offer, key) = self.core.matched_offer(held)?;
        if offer.transport == LENT
            && self.core.endpoints.contains(from)
            && self.read_loan(from, held, key)
        {
            return None;
        }
        let peers = self.core.endpoints.len();
        let endpoint = self.core.endpoints.get_mut(from)?;
        if endpoint.their_board.is_none() {
            let route = endpoint.spare.or(endpoint.route);
            endpoint.their_board = route.and_then(|route| self.net[route.iface].board(route.link));
        }
        let (cursor, len) = (&self.core.requests[key].cursor, offer.len as usize);
        let usable = offer.serial != 0 && endpoint.their_board.is_some();
        let (Some(local), Some(theirs), true) = (
            cursor.address(),
            MemoryType::from_wire(offer.memory),
            usable,
        ) else {
            self.core.pull(held);
            return None;
        };
        let is_trusted = || has_kept_its_offers(&endpoint.their_board);
        let is_pending = |send| self.core.requests.contains(send);
        let exchange = &mut self.core.exchange;
        let is_exchange =
            offer.is_shared() && (exchange.balances(len, is_pending) || exchange.is_wide(peers));
        let manner = match wish {
            _ if is_exchange => Manner::Unaided,
            Manner::HeadStart if !offer.is_shared() || !is_trusted() => Manner::Chunks,
            granted => granted,
        };
        let ours = cursor.memory();
        let readable = self.core.lane_for(from, offer.transport, ours);
        // This also connects the lane, by which a sender that stops while it writes is shut out.
        let defers = readable.is_some_and(|lane| self.defers_to_peer(from, lane, held, local));
        // The sender can write device memory that we could fill only through the host.
        let writable = match readable {
            Some(lane) => (defers || offer.is_shared() && !is_exchange).then_some(lane),
            None if ours != MemoryType::Host => self.core.endpoints[from]
                .plan
                .accesses(theirs, ours)
                .at(len)
                .protocol
                .lane(),
            None => None,
        };
        if let Some(transport) = writable.and_then(|lane| self.core.export(from, lane, local, len))
        {
            let alone = defers || readable.is_none();
            let help = wire::Help {
                address: local as u64,
                transport,
                alone: alone.into(),
                head_start: (!alone && manner == Manner::HeadStart).into(),
                whole: (manner == Manner::Whole).into(),
            };
            let memory_key = std::mem::take(&mut self.core.memory_key);
            self.say(
                from,
                id::HELP,
                offer.request,
                [help.as_bytes(), &memory_key],
            );
            self.core.memory_key = memory_key;
            if let Some((_, offered)) = self.core.offered(held) {
                (offered.invited, offered.alone) = (true, alone);
            }
            return (!alone).then_some(manner);
        }
        if readable.is_none() {
            self.core.pull(held);
        } else if manner == Manner::Unaided {
            self.core.expect_commit(from, &offer);
        }
        readable.map(|_| manner)
    }

    /// Reads what the sender has not taken of an offer, or `only_half` of one that has two chunks.
    /// Returns whether our reads are over.
    pub(super) fn read_offer(&mut self, held: Key, manner: Manner, only_half: bool) -> bool {
        let Some((from, offer, key)) = self.core.matched_offer(held) else {
            return true;
        };
        let Some(memory) = (self.core.requests.get(key))
            .filter(|_| self.core.endpoints.contains(from))
            .map(|it| it.cursor.memory())
        else {
            return true;
        };
        // An earlier read may have cost us the lane.
        let lane = self
            .core
            .lane_for(from, offer.transport, memory)
            .ok_or(Status::Unreachable);
        let mut result = lane.map(drop);
        let mut remote_key = std::mem::take(&mut self.core.memory_key);
        self.core.held[held].bytes().clone_into(&mut remote_key);
        let (has_head_start, mut is_halfway) = (manner == Manner::HeadStart, false);
        let taken = |chunks, is_last| Some(Taken { chunks, is_last });
        let mut unasked = match manner {
            Manner::HeadStart => taken(0..1, false),
            Manner::Unaided if has_kept_its_offers(&self.core.endpoints[from].their_board) => {
                taken(0..offer.chunks, true)
            }
            _ => None,
        };
        let count = match manner {
            Manner::Whole | Manner::Unaided => offer.chunks,
            _ => 1,
        };
        let take = |core: &Core| {
            let claim = Claim::theirs(core.endpoints[from].their_board.as_ref()?, offer.claim()?)?;
            claim.with(has_head_start).take_front(count)
        };
        while let (Ok(lane), Ok(()), false) = (lane, result, is_halfway)
            && let Some(taken) = unasked.take().or_else(|| take(&self.core))
        {
            let range = bytes_of(offer.len as usize, offer.chunks, taken.chunks);
            self.core.expect_read(key, &range);
            let way = Direction::Get;
            match self.copy_range(from, lane, key, way, offer.address, range, &remote_key) {
                // Only a lane that copies at once can share, so this was all of it.
                Ok(Sent::Queued) => {
                    self.core.requests[key].step = Step::Copying;
                    break;
                }
                sent => result = sent.map(drop),
            }
            if taken.is_last {
                break;
            }
            is_halfway = only_half && offer.chunks == 2 && result.is_ok();
        }
        self.core.memory_key = remote_key;
        if !is_halfway && !(self.core.requests.get(key)).is_some_and(Request::is_copying) {
            (self.core).conclude(held, |offered| offered.read = Some(result));
            // Its sender hears at once, unless more work waits.
            if self.core.chores.is_empty() {
                self.send_confirmations();
            }
        }
        !is_halfway
    }
}

impl Core {
    pub fn offered(&mut self, held: Key) -> Option<(Key, &mut Offered)> {
        let message = self.held.get_mut(held)?;
        if let Source::Offered(offered) = &mut message.source {
            Some((message.from, offered))
        } else {
            None
        }
    }

    /// Touches the pages that a read is about to fill.
    fn expect_read(&self, key: Key, range: &Range<usize>) {
        let cursor = &self.requests[key].cursor;
        if let (Some(address), MemoryType::Host) = (cursor.address(), cursor.memory()) {
            page_starts(address, range.clone(), 2).for_each(prefetch_for_writing);
        }
    }

    /// Lets the claim word cross during a read that the sender takes no part in.
    fn expect_commit(&self, from: Key, offer: &wire::Offer) {
        let board = self.endpoints[from].their_board.as_ref();
        if let Some(word) = board.and_then(|it| it.theirs().get(usize::from(offer.slot))) {
            prefetch_for_writing(word.as_ptr().cast());
        }
    }

    /// An offer's endpoint, its terms, and the receive that has matched it.
    pub(super) fn matched_offer(&self, held: Key) -> Option<(Key, wire::Offer, Key)> {
        let message = self.held.get(held)?;
        let Source::Offered(offered) = &message.source else {
            return None;
        };
        Some((message.from, offered.offer, offered.taker?))
    }

    /// Asks for a matched offer's payload as messages.
    pub fn pull(&mut self, held: Key) {
        if self.offered(held).is_some_and(|(_, it)| it.is_stream) {
            return self.refuse_stream(held);
        }
        let Some((from, offer, key)) = self.matched_offer(held) else {
            return;
        };
        let pull = wire::Pull {
            request: key.to_bits(),
            ticket: self.issue_ticket(from, key, offer.len as usize),
        };
        if let Some((_, offered)) = self.offered(held) {
            (offered.invited, offered.ticket) = (false, pull.ticket);
        }
        self.counters.streamed_receives += 1;
        self.tell(from, id::PULL, offer.request, &[pull.as_bytes()]);
    }

    /// Records that one end has stopped copying, and ends the receive if both have.
    pub(super) fn conclude(&mut self, held: Key, record: impl FnOnce(&mut Offered)) {
        let Some(message) = self.held.get_mut(held) else {
            return;
        };
        let (from, Source::Offered(offered)) = (message.from, &mut message.source) else {
            return;
        };
        let (Some(key), Some(endpoint)) = (offered.taker, self.endpoints.get(from)) else {
            return;
        };
        record(offered);
        // Whatever the peer says, our own copy ends first. That comes here again.
        if (self.requests.get(key)).is_some_and(Request::is_copying) {
            return;
        }
        let board = &endpoint.their_board;
        if offered.retracted {
            self.discard(held);
            return self.unmatch(key);
        }
        let wire::Offer { request, len, .. } = offered.offer;
        let result = match (offered.read, offered.written) {
            (_, Some(written)) if offered.alone => written,
            (Some(read), Some(written)) => read.and(written),
            (Some(Ok(())), None) => match offered.claim(board).and_then(Claim::commit) {
                Some(true) => {
                    self.owe_confirmation(from, request);
                    Ok(())
                }
                Some(false) => return,
                // It was withdrawn, so our reads count for nothing, whatever comes before the `RETRACT`.
                None => {
                    offered.read = None;
                    return;
                }
            },
            (Some(Err(cause)), None) if !offered.seal(board) => Err(cause),
            _ => return,
        };
        if result.is_err() {
            return self.pull(held);
        }
        self.discard(held);
        if let Some(request) = self.requests.get_mut(key) {
            request.outcome.len = len as usize;
        }
        self.finish(key, Ok(()));
    }

    /// Whether the sender may be writing to this request's buffer. Keeps it from starting on more.
    pub fn is_exposed(&self, request: &Request) -> bool {
        let exposed = || {
            let Op::Receive(receive) = &request.op else {
                return None;
            };
            let Source::Offered(offered) = &self.held.get(receive.offer?)?.source else {
                return None;
            };
            Some(offered.seal(&self.endpoints.get(request.endpoint?)?.their_board))
        };
        exposed().unwrap_or(false)
    }

    pub fn helped(&mut self, from: Key, request: u64, ack: wire::Ack) {
        if let Some(&held) = self.endpoints[from].offers.get(&request)
            && self
                .offered(held)
                .is_some_and(|(_, offered)| offered.invited)
        {
            self.conclude(held, |offered| {
                offered.written = Some(wire::decode(ack.status))
            });
        }
    }

    pub fn retracted(&mut self, from: Key, request: u64) {
        let Some(&held) = self.endpoints[from].offers.get(&request) else {
            return;
        };
        match self.matched_offer(held) {
            Some(_) => self.conclude(held, |offered| offered.retracted = true),
            None => self.lose(held, Status::Canceled),
        }
    }
}
