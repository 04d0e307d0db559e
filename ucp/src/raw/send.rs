//! How tagged and active messages start: straight from the call, eagerly, or as offers.

use std::hint::cold_path;

use ucs::slab::Key;
use uct::{Attr, MemoryType, Message, Scope, Sent};
use zerocopy::IntoBytes;

use super::cursor::Cursor;
use super::endpoint::{Endpoint, Route};
use super::engine::Engine;
use super::flush::Duty;
use super::outbound::{MESSAGE_WEIGHT, send_parts};
use super::request::{Op, Outbound, Request, Step};
use super::select::{LEAST_STREAMED, Protocol};
use super::wire::{self, id};
use super::{ActiveFlags, EndpointId, Outcome, Posted, RequestId};

impl Outbound {
    pub fn new(word: u64, active: Option<ActiveFlags>, sync: bool) -> Self {
        let forced_eager = active.is_some_and(|flags| flags.contains(ActiveFlags::EAGER));
        Self {
            word,
            active,
            sync,
            forced_eager,
            is_awaited: false,
            announced: false,
            claim: None,
            chunks: 0,
            pulled_by: 0,
            delivered: false,
            lent: false,
            ticket: 0,
        }
    }

    /// What the send waits for once a message with this id has gone.
    pub fn step_after(&mut self, id: u8) -> Step {
        self.announced = id::is_offer(id) || self.sync && id != id::DATA;
        if self.announced {
            Step::Awaiting
        } else {
            Step::Draining
        }
    }
}

/// How a message goes at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Way {
    /// By itself. After a few brief ones to one peer, the engine [has a row](Engine::has_row).
    Alone,
    /// In that row, which takes a third fewer instructions.
    InRow,
}

impl Way {
    /// The most bytes in a message that goes alone, in a brief one, which a row takes too, and in one
    /// that takes the fewest steps there.
    pub const LONGEST: usize = uct::Worker::LONGEST_AT_ONCE;
    pub const LONGEST_BRIEF: usize = uct::Worker::LONGEST_BRIEF;
    pub const LONGEST_IN_ROW: usize = uct::Worker::LONGEST_IN_ROW;
}

/// What the link that carries the endpoint's messages says of its speed at this moment.
fn speed_now(net: &mut uct::Worker, endpoint: &Endpoint) -> Option<f64> {
    (endpoint.route).and_then(|it| net[it.iface].speed_now(it.link))
}

impl Engine {
    /// Whether room was set aside for more brief messages to one peer. Other calls may have
    /// given it up since, so a message that [the row](Way::InRow) declines is followed by [`end_row`](Self::end_row).
    #[inline(always)]
    pub fn has_row(&self) -> bool {
        self.core.row_owner != 0
    }

    /// Gives that room up, so that those can go [alone](Way::Alone) again.
    #[inline(always)]
    pub fn end_row(&mut self) {
        self.core.row_owner = 0;
        self.net.end_row();
    }

    /// The link on which a message of this length may go straight from the call.
    #[inline(always)]
    pub(super) fn short_route(&self, to: Key, len: usize) -> Option<Route> {
        let endpoint = self.core.endpoints.get(to)?;
        if len >= endpoint.inline_below || self.core.budget <= 0 {
            cold_path();
            return None;
        }
        endpoint.route
    }

    /// [`send_short`](Self::send_short) if that takes no decision. It cannot panic.
    #[inline(always)]
    pub(super) fn send_at_once(&mut self, to: Key, message: Message<'_>, way: Way) -> bool {
        let is_sent = match way {
            Way::Alone => self.send_alone(to, message).is_some(),
            Way::InRow => self.core.row_owner == to.to_bits() && self.net.send_in_row(message),
        };
        if is_sent {
            // A row may overdraw it, by no more than its room.
            let len = Some(message.bytes.len()).filter(|&it| it > Way::LONGEST_IN_ROW);
            self.core.budget -= (MESSAGE_WEIGHT + len.unwrap_or(0)) as isize;
            self.core.counters.short_sends += 1;
        }
        is_sent
    }

    #[inline(always)]
    fn send_alone(&mut self, to: Key, message: Message<'_>) -> Option<()> {
        let core = &mut self.core;
        let (endpoint, len) = (core.endpoints.get(to)?, message.bytes.len());
        // An express link takes any brief message.
        let is_eager = len <= Way::LONGEST_BRIEF || len < endpoint.inline_below;
        (is_eager && core.budget > 0).then_some(())?;
        if self.net.send_at_once(endpoint.express, message)? {
            core.row_owner = to.to_bits();
        }
        Some(())
    }

    /// Sends a whole message straight from the call, if nothing is ahead of it and there is room.
    #[inline(always)]
    pub(super) fn send_short(
        &mut self,
        to: Key,
        id: u8,
        word: u64,
        parts: [&[u8]; 2],
    ) -> Option<Sent> {
        let [header, payload] = parts;
        let len = header.len() + payload.len();
        let route = self.short_route(to, len)?;
        // Even if it finds no room, which spares a register.
        self.core.budget -= (len + MESSAGE_WEIGHT) as isize;
        let sent = send_parts(&mut self.net[route.iface], route.link, id, word, parts);
        if sent == Ok(Sent::Done) && !self.core.armed {
            self.core.counters.short_sends += 1;
            return Some(Sent::Done);
        }
        cold_path();
        let sent = sent.ok().filter(|&sent| sent != Sent::Busy)?;
        // No descriptor announces a message to this very worker.
        if self.core.ifaces[route.iface.index()].attr.scope == Scope::Worker {
            self.rouse();
        }
        self.core.counters.short_sends += 1;
        Some(sent)
    }

    /// The result of a send that the transport has taken whole.
    #[inline(always)]
    pub(super) fn short_sent(&mut self, to: Key, sent: Sent, cookie: u64) -> Posted {
        match sent {
            Sent::Done => Posted::Done(Outcome::OK),
            _ => self.await_drain(EndpointId(to), cookie),
        }
    }

    /// The request of the send that has just answered [`Sent::Queued`].
    #[inline(never)]
    pub fn await_drain(&mut self, EndpointId(to): EndpointId, cookie: u64) -> Posted {
        let key = self.core.enlist_with(to, Duty::MESSAGE, || {
            let op = Op::StreamSend { started: true };
            Request::new(Some(cookie), op, Step::Draining, Cursor::EMPTY)
        });
        self.core.endpoints[to].draining.push(key);
        self.rouse();
        Posted::Pending(RequestId(key))
    }

    /// Starts a tagged or active message that has not left from where it lies.
    #[inline(never)]
    pub(super) fn post_send(
        &mut self,
        to: Key,
        send: Outbound,
        header: &[u8],
        mut cursor: Cursor,
        cookie: u64,
    ) -> Posted {
        let is_in_pieces = cursor.address().is_none() && cursor.memory() == MemoryType::Host;
        let len = header.len().saturating_add(cursor.len());
        let flags = send.active.unwrap_or_default();
        if is_in_pieces
            && !(send.sync || flags.contains(ActiveFlags::RENDEZVOUS))
            && (self.core.endpoints.get(to)).is_some_and(|it| len < it.inline_below)
        {
            let mut room = std::mem::take(&mut self.core.gathered);
            room.resize(room.len().max(len), 0);
            let posted = self.send_gathered(to, send, header, cursor, &mut room[..len], cookie);
            self.core.gathered = room;
            return posted;
        }
        let posted = (self.send_unqueued(to, &send, header, &mut cursor, cookie))
            .unwrap_or_else(|| self.queue_send(to, send, header, cursor, cookie));
        if len <= Attr::MIN_WHOLE {
            return posted;
        }
        if let Some(endpoint) = self.core.endpoints.get_mut(to) {
            endpoint.is_owed_reply = false;
        }
        self.core.exchange.age();
        // One that ends at once counts too, or the time of its copy would pass for an absence.
        if matches!(posted, Posted::Pending(_)) || self.core.absence.is_running() {
            self.core.absence.begin(len);
        }
        posted
    }

    /// Starts a long message straight from the call, if it is a plain one that is eager or shared.
    #[inline(always)]
    fn send_unqueued(
        &mut self,
        to: Key,
        send: &Outbound,
        header: &[u8],
        cursor: &mut Cursor,
        cookie: u64,
    ) -> Option<Posted> {
        let (plan, len) = (&self.core.endpoints.get(to)?.plan, cursor.spot()?.len());
        let flags = send.active.unwrap_or_default();
        if flags.contains(ActiveFlags::RENDEZVOUS) || len <= plan.max_whole {
            return None;
        }
        if send.active.is_some()
            && plan.message(MemoryType::Host, len, 0.0) == Protocol::Eager
            && self.send_uncut(to, send.word, [header, cursor.whole()?])
        {
            return Some(Posted::Done(Outcome::OK));
        }
        if !header.is_empty() {
            return None;
        }
        match self.plain_protocol(to, len, send.is_awaited) {
            Protocol::Eager if !send.sync => {}
            Protocol::Shared(lane) if send.active.is_none() && len < LEAST_STREAMED => {
                return self.offer_at_once(to, send, lane, cursor, cookie);
            }
            _ => return None,
        }
        let id = send.active.map_or(id::TAG_LONG, |_| id::ACTIVE_LONG);
        let lead = wire::Long {
            len: len as u64,
            ack: 0,
        };
        let op = || Op::Send(Outbound::new(send.word, send.active, false));
        let posted = self.send_long(to, (id, send.word, lead.as_bytes()), cursor, cookie, op)?;
        self.core.counters.eager_sends += 1;
        Some(posted)
    }

    /// Sends a long active message so that its handler can read it in the transport, if that is possible.
    fn send_uncut(&mut self, to: Key, word: u64, parts: [&[u8]; 2]) -> bool {
        let is_sent = (self.short_route(to, 0))
            .is_some_and(|it| self.net[it.iface].send_uncut(it.link, id::ACTIVE, word, parts));
        if is_sent {
            self.core.budget -= (parts[0].len() + parts[1].len() + MESSAGE_WEIGHT) as isize;
            self.core.counters.eager_sends += 1;
            self.rouse();
        }
        is_sent
    }

    /// Sends a short message that is in pieces straight from the call, by way of `whole`.
    #[inline(always)]
    fn send_gathered(
        &mut self,
        to: Key,
        mut send: Outbound,
        header: &[u8],
        mut cursor: Cursor,
        whole: &mut [u8],
        cookie: u64,
    ) -> Posted {
        let (front, payload) = whole.split_at_mut(header.len());
        front.copy_from_slice(header);
        if let Err(status) = cursor.read(&self.core.context, payload) {
            return Err(status).into();
        }
        let id = send.active.map_or(id::TAG, |_| id::ACTIVE);
        if let Some(sent) = self.send_short(to, id, send.word, [&[], whole]) {
            return self.short_sent(to, sent, cookie);
        }
        // A packer runs only once, so the bytes wait as a header. That is the same on the wire.
        send.forced_eager = true;
        self.queue_send(to, send, whole, Cursor::EMPTY, cookie)
    }

    #[inline(always)]
    fn queue_send(
        &mut self,
        to: Key,
        send: Outbound,
        header: &[u8],
        cursor: Cursor,
        cookie: u64,
    ) -> Posted {
        if let Err(status) = self.core.usable(to) {
            return Err(status).into();
        }
        let owned = match self.core.copy_of(header) {
            Ok(copy) => copy,
            Err(status) => return Err(status).into(),
        };
        let key = self.core.enlist_with(
            to,
            Duty::MESSAGE,
            #[inline(always)]
            || Request {
                owned,
                ..Request::new(Some(cookie), Op::Send(send), Step::Queued, cursor)
            },
        );
        self.launch(key, |engine| engine.submit_send(to, key))
    }

    /// For a message in one range of host memory.
    #[inline(always)]
    fn plain_protocol(&mut self, to: Key, len: usize, is_awaited: bool) -> Protocol {
        let (endpoint, absence) = (&self.core.endpoints[to], self.core.absence.seconds(len));
        let is_exchange = self.core.exchange.is_usual();
        let is_like_a_reply = match is_exchange {
            true if is_awaited => return endpoint.plan.awaited_exchange(len),
            // The rings of so many peers outgrow the cache.
            true => self.core.exchange.is_wide(self.core.endpoints.len()),
            false => endpoint.is_owed_reply,
        };
        match is_like_a_reply {
            true => (endpoint.plan).reply(len, absence, || speed_now(&mut self.net, endpoint)),
            false => endpoint.plan.message(MemoryType::Host, len, absence),
        }
    }

    /// Whether messages would now carry this much host memory sooner than the plan's one-sided lane.
    pub(super) fn is_outrun(&mut self, to: Key, len: usize, absence: f64) -> bool {
        let endpoint = &self.core.endpoints[to];
        (endpoint.plan).is_outrun(len, absence, || speed_now(&mut self.net, endpoint))
    }

    /// Picks the protocol of the send at the head of the queue, and starts its message.
    pub(super) fn begin_send(&mut self, to: Key, key: Key) {
        let Request { op, cursor, .. } = &self.core.requests[key];
        let Op::Send(send) = op else { return };
        let (len, memory) = (cursor.len(), cursor.memory());
        if send.delivered {
            return self.core.end_delivered(to, key);
        } else if send.pulled_by != 0 {
            let endpoint = &mut self.core.endpoints[to];
            return endpoint.start(key, id::DATA, send.pulled_by, &[&len.to_le_bytes()], len);
        }
        let (word, active, sync) = (send.word, send.active, send.sync);
        let (is_forced_eager, is_awaited) = (send.forced_eager, send.is_awaited);
        let protocol = match cursor.spot() {
            Some(_) => self.plain_protocol(to, len, is_awaited),
            None => self.core.endpoints[to].plan.message(memory, len, 0.0),
        };
        let (endpoint, request) = (&mut self.core.endpoints[to], &self.core.requests[key]);
        let flags = active.unwrap_or_default();
        let must_offer = endpoint.throttled || flags.contains(ActiveFlags::RENDEZVOUS);
        match protocol {
            _ if is_forced_eager => {}
            Protocol::Short | Protocol::Eager if !must_offer => {}
            Protocol::Short | Protocol::Eager => {
                let protocol = endpoint.plan.rendezvous(memory, len);
                return self.offer(to, key, protocol);
            }
            protocol => {
                let absence = self.core.absence.worst_seconds(len);
                let protocol = match memory == MemoryType::Host && self.is_outrun(to, len, absence)
                {
                    true => Protocol::Streamed,
                    false => protocol,
                };
                return self.offer(to, key, protocol);
            }
        }
        self.core.counters.eager_sends += 1;
        let header = request.owned.as_deref().unwrap_or_default();
        let (whole, long) = if active.is_some() {
            (id::ACTIVE, id::ACTIVE_LONG)
        } else {
            (id::TAG, id::TAG_LONG)
        };
        if !sync && header.len() + len <= endpoint.plan.max_whole {
            endpoint.start(key, whole, word, &[header], len);
        } else {
            let lead = wire::Long {
                len: len as u64,
                ack: if sync { key.to_bits() } else { 0 },
            };
            endpoint.start(key, long, word, &[lead.as_bytes(), header], len);
        }
    }
}
