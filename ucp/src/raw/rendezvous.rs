//! Rendezvous: the sender offers a payload, and the receiver decides how it moves.
//!
//! | The receiver | Then | The sender completes on |
//! |---|---|---|
//! | reads it over a one-sided lane | `MATCHED` | the `MATCHED` |
//! | sends `HELP` and reads from the front, while the sender writes from the back | `HELPED`, and `MATCHED` if the receiver ends last | its own write, or else the `MATCHED` |
//! | sends `HELP` and leaves it all to the sender | `HELPED` | its own write |
//! | reads it through network cards, as [`rails`](super::rails) describes | `MATCHED` | the `MATCHED` |
//! | sends `PULL` with a ticket | `STRIPE`s on the rails, `ACK` | the `ACK` |
//! | sends `PULL`, also if any of those fails | `DATA` | sending it |

use std::ops::Range;

use ucs::{Status, slab::Key};
use uct::hints::{LINE, prefetch, prefetch_for_writing};
use uct::{Board, MemoryType, Sent};
use zerocopy::IntoBytes;

use super::claim::{Claim, MAX_CHUNKS, Taken, bytes_of};
use super::direct::{Direction, LONGEST_KEY, PAGE};
use super::engine::{Chore, Core, Engine};
use super::held::Source;
use super::outbound::MESSAGE_WEIGHT;
use super::rails::LENT;
use super::request::{Op, Outbound, Receive, Request, Step};
use super::select::Protocol;
use super::wire::{self, id};

/// The most that one end copies before it looks at what the other has done.
const CHUNK: usize = 1 << 20;
/// Up to this length, the two ends share a run of offers by whole payloads, which halves their
/// system calls.
const LONGEST_WHOLE: u64 = 256 << 10;
/// What a sender can fetch into its cache while an invitation is on its way.
const FETCHED_AHEAD: usize = 8 << 10;
/// The most pages that a receiver touches ahead of a read.
const PAGES_AHEAD: usize = 16;

/// An offer at its receiver.
pub(super) struct Offered {
    pub offer: wire::Offer,
    /// The receive that matched it.
    pub taker: Option<Key>,
    /// Whether the sender was invited to write, and whether to write all of it.
    invited: bool,
    alone: bool,
    /// How our reads and the sender's writes ended.
    read: Option<Result<(), Status>>,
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
        let word = board.as_ref()?.theirs().get(usize::from(self.offer.slot))?;
        (self.offer.serial != 0).then_some(Claim {
            word,
            serial: self.offer.serial,
        })
    }

    /// Lets the sender start no more writes, and says whether one may be under way.
    fn seal(&self, board: &Option<Board>) -> bool {
        self.invited && self.written.is_none() && self.claim(board).is_some_and(Claim::seal)
    }
}

impl Engine {
    /// Starts the offer of the send at the head of the queue.
    pub(super) fn offer(&mut self, to: Key, key: Key, protocol: Protocol) {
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
        let mut memory_key = std::mem::take(&mut self.core.memory_key);
        memory_key.truncate(exported.map_or(0, |_| LONGEST_KEY));
        (offer.transport, offer.key_len) = (exported.unwrap_or(0), memory_key.len() as u8);
        self.announce_offer(to, key, &offer, &memory_key, claim);
        self.core.memory_key = memory_key;
    }

    #[inline(always)]
    fn announce_offer(
        &mut self,
        to: Key,
        key: Key,
        offer: &wire::Offer,
        memory_key: &[u8],
        claim: Option<(u16, u32)>,
    ) {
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
            self.core.expect_invitation(to, key);
            return self.core.message_sent(to, key, id, sent);
        }
        let own_header = self.core.requests[key].owned.as_deref().unwrap_or_default();
        let header = [offer.as_bytes(), memory_key, own_header];
        self.core.endpoints[to].start(key, id, word, &header, 0);
    }

    /// Moves an offer that a receive has matched, and those that wait right behind it. The sender
    /// is invited to all of them first, so that it writes some while we read others.
    pub(super) fn fetch(&mut self, first: Key) {
        let mut reads = std::mem::take(&mut self.core.reads);
        let mut next = Some(first);
        while let Some(held) = next {
            next = match self
                .core
                .chores
                .pop_front_if(|it| matches!(it, Chore::Fetch(_)))
            {
                Some(Chore::Fetch(next)) => Some(next),
                _ => None,
            };
            let whole = next.is_some_and(|next| self.core.goes_whole(held, next));
            if self.arrange(held, whole) {
                reads.push((held, whole));
            }
        }
        for (held, whole) in reads.drain(..) {
            self.read_offer(held, whole);
            self.confirm_next();
        }
        self.core.reads = reads;
    }

    /// Settles how an offer moves. Returns whether we read it over a one-sided lane.
    fn arrange(&mut self, held: Key, whole: bool) -> bool {
        let Some((from, offer, key)) = self.core.matched_offer(held) else {
            return false;
        };
        if offer.transport == LENT
            && self.core.endpoints.contains(from)
            && self.read_loan(from, held, key)
        {
            return false;
        }
        let Some(endpoint) = self.core.endpoints.get_mut(from) else {
            return false;
        };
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
            return false;
        };
        let ours = cursor.memory();
        let readable = self.core.lane_for(from, offer.transport, ours);
        let defers = readable.is_some_and(|lane| self.defers_to_peer(from, lane, held, local));
        // The sender can write device memory that we could fill only through the host.
        let writable = match readable {
            Some(lane) => (defers || offer.chunks > 1).then_some(lane),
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
                whole: whole.into(),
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
            return !alone;
        }
        if readable.is_none() {
            self.core.pull(held);
        }
        readable.is_some()
    }

    fn read_offer(&mut self, held: Key, whole: bool) {
        let Some((from, offer, key)) = self.core.matched_offer(held) else {
            return;
        };
        let Some(memory) = (self.core.requests.get(key))
            .filter(|_| self.core.endpoints.contains(from))
            .map(|it| it.cursor.memory())
        else {
            return;
        };
        // An earlier read may have cost us the lane.
        let lane = self
            .core
            .lane_for(from, offer.transport, memory)
            .ok_or(Status::Unreachable);
        let mut result = lane.map(drop);
        let mut remote_key = std::mem::take(&mut self.core.memory_key);
        self.core.held[held].bytes().clone_into(&mut remote_key);
        while let (Ok(lane), Ok(())) = (lane, result)
            && let Some(taken) = Offered::new(offer)
                .claim(&self.core.endpoints[from].their_board)
                .and_then(|claim| claim.take_front(if whole { offer.chunks } else { 1 }))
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
        }
        self.core.memory_key = remote_key;
        if !(self.core.requests.get(key)).is_some_and(Request::is_copying) {
            (self.core).conclude(held, |offered| offered.read = Some(result));
        }
    }

    /// Writes what the receiver has not taken of a send's payload.
    pub(super) fn help(&mut self, key: Key, help: wire::Help, remote_key: &[u8]) {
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
        let Some(result) = result else { return };
        // Ahead of the claim word, whose line would have to cross first.
        let report = wire::Ack::new(result);
        self.say(to, id::HELPED, key.to_bits(), [&[], report.as_bytes()]);
        let claim = || self.core.endpoints.get(to)?.claims.view(claim?);
        if result.is_ok() && (claim().is_some_and(Claim::end_writes) || alone) {
            self.core.acknowledged(to, key.to_bits(), report);
        }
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

    /// Follows an offer. If the sender has no other work and will copy a share, it spends the wait
    /// for the invitation on fetching the start of that.
    fn expect_invitation(&self, to: Key, key: Key) {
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

    /// Touches the start of each page that a read is about to fill. The processor then looks their
    /// addresses up together, and not one by one in the middle of the copy.
    fn expect_read(&self, key: Key, range: &Range<usize>) {
        if let Some(address) = self.requests[key].cursor.address() {
            for page in range.clone().step_by(PAGE).take(PAGES_AHEAD) {
                let start = address.wrapping_add(page) as *const u8;
                prefetch_for_writing(start);
                prefetch_for_writing(start.wrapping_add(LINE));
            }
        }
    }

    /// An offer's endpoint, its terms, and the receive that has matched it.
    fn matched_offer(&mut self, held: Key) -> Option<(Key, wire::Offer, Key)> {
        let (from, offered) = self.offered(held)?;
        Some((from, offered.offer, offered.taker?))
    }

    /// Whether one end should copy all of an offer, while the other takes the next. Two cores that
    /// fill one buffer are better off with a half each.
    fn goes_whole(&mut self, held: Key, next: Key) -> bool {
        let [Some((from, offer, key)), Some((next_from, _, next_key))] =
            [held, next].map(|it| self.matched_offer(it))
        else {
            return false;
        };
        let address = |key| self.requests.get(key).and_then(|it| it.cursor.address());
        offer.len <= LONGEST_WHOLE && from == next_from && address(key) != address(next_key)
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
    fn conclude(&mut self, held: Key, record: impl FnOnce(&mut Offered)) {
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
                    self.chores.push_back(Chore::Confirm(from, request));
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

    /// A device has ended the write of all of a send's payload.
    fn wrote(&mut self, key: Key, result: Result<(), Status>) {
        let Some(to) = self.requests[key].endpoint else {
            return;
        };
        let report = wire::Ack::new(result);
        self.tell(to, id::HELPED, key.to_bits(), &[report.as_bytes()]);
        if result.is_ok() {
            self.finish(key, Ok(()));
        }
    }

    /// A device has ended the copy that a request was waiting for.
    pub fn copied(&mut self, key: Key, result: Result<(), Status>) {
        let Some(request) = self.requests.get_mut(key) else {
            return;
        };
        if request.flight.is_under_way() {
            return self.stripe_ended(key, result);
        }
        request.step = Step::Awaiting;
        match (&request.op, request.outcome.result) {
            (
                &Op::Receive(Receive {
                    offer: Some(held), ..
                }),
                Ok(()),
            ) => self.conclude(held, |it| it.read = Some(result)),
            (
                &Op::Receive(Receive {
                    offer: Some(held), ..
                }),
                Err(_),
            ) => {
                self.discard(held);
                self.finish(key, result);
            }
            (Op::Send(_), Ok(())) => self.wrote(key, result),
            (Op::Access(_), Ok(())) => self.access_copied(key, result),
            _ => self.finish(key, result),
        }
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

    /// Takes back a send's offer. Returns false if the receiver already has the payload.
    pub fn withdraw(&mut self, key: Key) -> bool {
        let Request {
            op: Op::Send(Outbound { claim, lent, .. }),
            endpoint: Some(to),
            ..
        } = &mut self.requests[key]
        else {
            return true;
        };
        if std::mem::take(lent) {
            self.loans.end(key);
        }
        claim
            .take()
            .is_none_or(|claim| self.endpoints[*to].claims.withdraw(claim))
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
            let mut copy = None;
            if !remote_key.is_empty() {
                (copy.insert(self.pool.get(remote_key.len())?)).copy_from_slice(remote_key);
            }
            self.chores.push_back(Chore::Help(key, help, copy));
        }
        Ok(())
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
        match self
            .offered(held)
            .and_then(|(_, offered)| Some((offered.taker?, offered)))
        {
            Some((key, offered)) => {
                offered.retracted = true;
                if self.requests[key].step != Step::Copying {
                    self.conclude(held, |_| {});
                }
            }
            None => self.lose(held, Status::Canceled),
        }
    }
}
