//! Synchronous messages that travel whole, and the confirmations that end them.
//!
//! Such a send has nothing left to do once it has gone, and is usually confirmed in its turn. So it
//! waits in a ring, and ends there. Anything else that happens to one first *promotes* them all to requests.

use std::hint::cold_path;
use std::mem;

use ucs::slab::Key;
use uct::{Burst, Flow, Message, Sent};
use zerocopy::IntoBytes;

use super::cursor::Cursor;
use super::engine::{Core, Engine};
use super::flush::Duty;
use super::outbound::MESSAGE_WEIGHT;
use super::request::{Op, Outbound, Request, Step};
use super::wire::{self, id};
use super::{EndpointId, Posted, RequestId};

/// The sends that may wait in the ring, which is a usual window of them.
const PLACES: usize = 64;
/// The requests in one `MATCHED`, which then fills a cache line.
const MATCHED_AT_ONCE: usize = 7;

struct Place {
    /// The send's name: a slot that this place has reserved among the requests.
    key: Key,
    to: Key,
    cookie: u64,
    order: u64,
}

/// The ring. Its sends count among their endpoints' requests, but hold up no close until they are promoted.
#[derive(Default)]
pub(super) struct Unconfirmed {
    /// Missing until the first send.
    places: Option<Box<[Place; PLACES]>>,
    /// The counts of the oldest send and of the next to come.
    head: usize,
    tail: usize,
}

impl Unconfirmed {
    /// The place of the next send, if there is room.
    #[inline(always)]
    fn vacancy(&mut self) -> Option<&mut Place> {
        let has_room = self.tail - self.head < PLACES;
        Some(&mut self.places.as_mut().filter(|_| has_room)?[self.tail % PLACES])
    }

    /// Ends the oldest send if a peer has named that one, and returns its cookie.
    #[inline(always)]
    fn confirm(&mut self, from: Key, request: u64) -> Option<u64> {
        let place = &mut self.places.as_mut()?[self.head % PLACES];
        if self.head == self.tail || place.key.to_bits() != request || place.to != from {
            return None;
        }
        self.head += 1;
        place.key = place.key.successor();
        Some(place.cookie)
    }

    pub fn contains(&self, key: Key) -> bool {
        let is_at = |places: &[Place; PLACES], count: usize| places[count % PLACES].key == key;
        (self.places.as_ref()).is_some_and(|it| (self.head..self.tail).any(|at| is_at(it, at)))
    }
}

/// A `MATCHED` that has yet to leave.
#[derive(Clone, Copy)]
pub(super) struct Confirmation {
    to: Key,
    count: usize,
    requests: [u64; MATCHED_AT_ONCE],
}

/// The request of a synchronous message that a transport has taken whole.
fn awaiting_match(cookie: u64) -> Request {
    let send = Outbound {
        announced: true,
        ..Outbound::new(0, None, true)
    };
    Request::new(Some(cookie), Op::Send(send), Step::Awaiting, Cursor::EMPTY)
}

#[inline(always)]
fn lead(bytes: &[u8], request: Key) -> wire::Long {
    wire::Long {
        len: bytes.len() as u64,
        ack: request.to_bits(),
    }
}

/// The sender's request and the payload of a `TAG_LONG`, if that is whole.
#[inline(always)]
fn split_whole(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (wire::Long { len, ack }, payload) = wire::split(bytes).ok()?;
    (len == payload.len() as u64).then_some((ack, payload))
}

impl Engine {
    /// Sends a synchronous message straight from the call, if that takes no decision.
    #[inline(always)]
    pub fn tag_send_sync_at_once(
        &mut self,
        EndpointId(to): EndpointId,
        tag: u64,
        bytes: &[u8],
        cookie: u64,
    ) -> Option<RequestId> {
        let core = &mut self.core;
        let (endpoint, place) = (core.endpoints.get_mut(to)?, core.unconfirmed.vacancy()?);
        let len = size_of::<wire::Long>() + bytes.len();
        if len >= endpoint.inline_below || core.budget <= 0 || core.armed {
            cold_path();
            return None;
        }
        let (route, key) = (endpoint.route?, place.key);
        // Ahead of the send, whose stores may wait for the peer's cache. The place is still vacant.
        (place.to, place.cookie, place.order) = (to, cookie, core.order + 1);
        let (id, word, lead) = (id::TAG_LONG, tag, lead(bytes, key));
        let message = Message { id, word, bytes };
        (self.net)
            .send_quickly(route.iface, route.link, lead.as_bytes(), message)
            .then_some(())?;
        endpoint.requests += 1;
        core.unconfirmed.tail += 1;
        core.order += 1;
        core.budget -= (len + MESSAGE_WEIGHT) as isize;
        core.counters.short_sends += 1;
        Some(RequestId(key))
    }

    /// Any short one goes straight from the call, if nothing is ahead of it and there is room.
    #[inline(never)]
    pub(super) fn post_sync_send(
        &mut self,
        to: Key,
        tag: u64,
        mut cursor: Cursor,
        cookie: u64,
    ) -> Posted {
        if let Some(bytes) = cursor.whole()
            && let Some(key) = self.send_sync_short(to, tag, bytes, cookie)
        {
            self.rouse();
            return Posted::Pending(RequestId(key));
        }
        let send = Outbound::new(tag, None, true);
        self.post_send(to, send, &[], cursor.moved(), cookie)
    }

    #[inline(always)]
    fn send_sync_short(&mut self, to: Key, tag: u64, bytes: &[u8], cookie: u64) -> Option<Key> {
        self.short_route(to, size_of::<wire::Long>() + bytes.len())?;
        let key = self.core.name_next_sync();
        let sent = self.send_short(to, id::TAG_LONG, tag, [lead(bytes, key).as_bytes(), bytes])?;
        let (order, core) = (self.core.next_order(), &mut self.core);
        let place = core.unconfirmed.vacancy().expect("room was made");
        (place.to, place.cookie, place.order) = (to, cookie, order);
        core.unconfirmed.tail += 1;
        core.endpoints[to].requests += 1;
        // A flush waits only for the message to leave.
        if sent == Sent::Queued {
            core.promote_syncs();
            core.requests[key].duties |= Duty::FLUSH;
            core.endpoints[to].waits.charge(Duty::FLUSH);
            core.endpoints[to].draining.push(key);
        }
        Some(key)
    }

    /// Tells peers of their sends that have been received.
    #[inline(always)]
    pub(super) fn send_confirmations(&mut self) {
        match self.core.confirmations[..] {
            [] => {}
            [
                Confirmation {
                    to,
                    count: 1,
                    requests: [request, ..],
                },
            ] => {
                self.core.confirmations.clear();
                self.confirm(to, request, &[]);
            }
            _ => self.confirm_several(),
        }
    }

    #[inline(never)]
    fn confirm_several(&mut self) {
        let mut all = mem::take(&mut self.core.confirmations);
        for Confirmation {
            to,
            count,
            requests,
        } in &all
        {
            self.confirm(*to, requests[0], requests[1..*count].as_bytes());
        }
        all.clear();
        self.core.confirmations = all;
    }

    #[inline(always)]
    fn confirm(&mut self, to: Key, word: u64, bytes: &[u8]) {
        let (id, net) = (id::MATCHED, &mut self.net);
        let endpoint = self.core.endpoints.get(to).filter(|it| it.inline_below > 0);
        let is_sent = (endpoint.and_then(|it| it.route)).is_some_and(|it| {
            net.send_quickly(it.iface, it.link, &[], Message { id, word, bytes })
        });
        if !is_sent {
            self.confirm_with_care(to, word, bytes);
        }
    }

    #[inline(never)]
    fn confirm_with_care(&mut self, to: Key, first: u64, others: &[u8]) {
        self.say(to, id::MATCHED, first, [&[], others]);
    }
}

impl Core {
    /// Makes room in the ring, and returns the name of the next send.
    fn name_next_sync(&mut self) -> Key {
        if self.unconfirmed.vacancy().is_none() {
            self.promote_syncs();
        }
        let place = |_| Place {
            key: self.requests.reserve(),
            to: Key::NONE,
            cookie: 0,
            order: 0,
        };
        let Unconfirmed { places, tail, .. } = &mut self.unconfirmed;
        places.get_or_insert_with(|| Box::new(std::array::from_fn(place)))[*tail % PLACES].key
    }

    /// Makes every send in the ring a request.
    #[inline(never)]
    pub fn promote_syncs(&mut self) {
        let Unconfirmed { places, head, tail } = &mut self.unconfirmed;
        let Some(places) = places else { return };
        for count in mem::replace(head, *tail)..*tail {
            let place = &mut places[count % PLACES];
            let key = mem::replace(&mut place.key, self.requests.reserve());
            self.endpoints[place.to].waits.charge(Duty::CLOSE);
            self.requests.fill(key, || Request {
                endpoint: Some(place.to),
                order: place.order,
                duties: Duty::CLOSE,
                ..awaiting_match(place.cookie)
            });
        }
    }

    /// A `MATCHED` arrived.
    #[inline(always)]
    pub fn matched(&mut self, from: Key, first: u64, others: &[u8]) {
        // A chain of the two would keep the loop's body out of line.
        let (mut next, mut others) = (Some(first), others.as_chunks().0.iter());
        while let Some(request) = next {
            match self.unconfirmed.confirm(from, request) {
                Some(cookie) => {
                    self.endpoints[from].requests -= 1;
                    self.events.succeeded(cookie, 0, 0);
                }
                None => self.request_matched(from, request),
            }
            next = others.next().map(|&it| u64::from_le_bytes(it));
        }
    }

    /// A burst of them arrived. Returns how many.
    #[inline(never)]
    pub fn matches_arrived(&mut self, from: Key, burst: Burst<'_>) -> usize {
        let mut count = 0;
        for message in burst {
            self.matched(from, message.word, message.bytes);
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn request_matched(&mut self, from: Key, request: u64) {
        match self.named(from, request) {
            Some((key, request)) if request.is_bare_send() => self.finish_bare_send(from, key),
            _ => self.acknowledged(from, request, wire::Ack::default()),
        }
    }

    /// Completes the oldest receive with a `TAG_LONG`, if that is whole and it is simple.
    #[inline(always)]
    pub fn deliver_sync(&mut self, from: Key, tag: u64, bytes: &[u8]) -> Option<Flow> {
        let (request, payload) = split_whole(bytes)?;
        (self.endpoints.get(from)?.inbound.left == 0).then_some(())?;
        self.deliver_to_oldest(tag, payload).then_some(())?;
        self.owe_confirmation(from, request);
        Some(self.after_match())
    }

    /// The same for the first of a burst, which get one answer between them. Returns how many.
    #[inline(never)]
    pub fn syncs_arrived(&mut self, from: Key, burst: Burst<'_>) -> (usize, Flow) {
        if !self.receives.is_empty() || self.endpoints[from].inbound.left > 0 {
            return (0, Flow::Continue);
        }
        let mut requests = [0; MATCHED_AT_ONCE];
        let messages = (burst.messages().zip(&mut requests)).map_while(|(message, request)| {
            let payload;
            (*request, payload) = split_whole(message.bytes)?;
            Some((message.word, payload))
        });
        let count = self.shelf.deliver_each(messages, &mut self.events);
        if count == 0 {
            return (0, Flow::Continue);
        }
        let to = from;
        (self.confirmations).push(Confirmation {
            to,
            count,
            requests,
        });
        // The answer leaves after the poll. If that took a whole window, the ends would work by turns.
        match (count, self.after_match()) {
            (2.., Flow::Continue) => (count, Flow::Yield),
            (_, flow) => (count, flow),
        }
    }

    /// Has a peer told that its synchronous or offered send has been received, if it named one.
    #[inline(always)]
    pub fn owe_confirmation(&mut self, to: Key, request: u64) {
        match self.confirmations.last_mut() {
            _ if request == 0 => {}
            Some(last) if last.to == to && last.count < MATCHED_AT_ONCE => {
                last.requests[last.count] = request;
                last.count += 1;
            }
            _ => self.confirmations.push(Confirmation {
                to,
                count: 1,
                requests: [request, 0, 0, 0, 0, 0, 0],
            }),
        }
    }
}
