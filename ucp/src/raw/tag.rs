//! Tagged messages, and the choice between eager and rendezvous that active messages share.

use std::hint::cold_path;

use ucs::{Status, slab::Key};
use uct::{Burst, Flow, MemoryType, Scope, Sent};
use zerocopy::IntoBytes;

use super::cursor::Cursor;
use super::engine::{Core, Engine};
use super::flush::Duty;
use super::held::{Envelope, Place, Source};
use super::inbound::Target;
use super::inbox::Letter;
use super::matcher::Pattern;
use super::outbound::MESSAGE_WEIGHT;
use super::rendezvous::LONGEST_WHOLE;
use super::request::{Op, Outbound, Receive, Request, Step};
use super::select::Protocol;
use super::wire::{self, id};
use super::{ActiveFlags, EndpointId, Event, Held, Outcome, Posted, Probed, RequestId};

/// The requests in one `MATCHED`, which then fills one cache line.
const MATCHED_AT_ONCE: usize = 7;

impl Outbound {
    pub fn new(word: u64, active: Option<ActiveFlags>, sync: bool) -> Self {
        let forced_eager = active.is_some_and(|flags| flags.contains(ActiveFlags::EAGER));
        Self {
            word,
            active,
            sync,
            forced_eager,
            announced: false,
            claim: None,
            chunks: 0,
            pulled_by: 0,
            lent: false,
            ticket: 0,
        }
    }

    /// What the send waits for once a message with this id has gone.
    pub fn step_after(&mut self, id: u8) -> Step {
        self.announced =
            matches!(id, id::TAG_OFFER | id::ACTIVE_OFFER) || self.sync && id != id::DATA;
        if self.announced {
            Step::Awaiting
        } else {
            Step::Draining
        }
    }
}

impl Engine {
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
        let endpoint = self.core.endpoints.get(to)?;
        let len = header.len() + payload.len();
        if len >= endpoint.inline_below || self.core.budget <= 0 {
            cold_path();
            return None;
        }
        let route = endpoint.route?;
        let iface = &mut self.net[route.iface];
        let sent = match header.is_empty() {
            true => iface.send_short(route.link, id, word, payload),
            false => iface
                .send(route.link, id, word, header, payload)
                .map(|sent| sent.0),
        };
        let sent = sent.ok().filter(|&sent| sent != Sent::Busy)?;
        // No descriptor announces a message to this very worker.
        if self.core.armed {
            cold_path();
            if self.core.ifaces[route.iface.index()].attr.scope == Scope::Worker {
                self.rouse();
            }
        }
        self.core.budget -= (len + MESSAGE_WEIGHT) as isize;
        self.core.counters.short_sends += 1;
        Some(sent)
    }

    /// The result of a send that `send_short` took.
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

    /// A short synchronous message goes straight from the call too, and names its request.
    #[inline(always)]
    pub(super) fn post_sync_send(
        &mut self,
        to: Key,
        tag: u64,
        mut cursor: Cursor,
        cookie: u64,
    ) -> Posted {
        let send = || Outbound::new(tag, None, true);
        let lead = wire::Long {
            len: cursor.len() as u64,
            ack: self.core.requests.next_key().to_bits(),
        };
        if let Some(bytes) = cursor.whole()
            && let Some(sent) = self.send_short(to, id::TAG_LONG, tag, [lead.as_bytes(), bytes])
        {
            // A flush waits only for the message to leave.
            let duties = match sent {
                Sent::Done => Duty::MESSAGE - Duty::FLUSH,
                _ => Duty::MESSAGE,
            };
            let key = self.core.enlist_with(to, duties, || {
                let send = Outbound {
                    announced: true,
                    ..send()
                };
                let op = Op::Send(send);
                let mut request = Request::new(Some(cookie), op, Step::Awaiting, Cursor::EMPTY);
                // An outcome of zeros is copied through the stack, which waits for the ring's line.
                request.outcome.word = tag;
                request
            });
            if sent == Sent::Queued {
                self.core.endpoints[to].draining.push(key);
            }
            self.rouse();
            return Posted::Pending(RequestId(key));
        }
        self.post_send(to, send(), &[], cursor.moved(), cookie)
    }

    /// Queues a tagged or active message.
    #[inline(never)]
    pub(super) fn post_send(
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
        let mut request = Request::new(Some(cookie), Op::Send(send), Step::Queued, cursor);
        if !header.is_empty() {
            match self.core.pool.get(header.len()) {
                Ok(copy) => request.owned.insert(copy).copy_from_slice(header),
                Err(status) => return Err(status).into(),
            }
        }
        self.submit(to, request, Duty::MESSAGE)
    }

    /// Picks the protocol of the send at the head of the queue, and starts its message.
    pub(super) fn begin_send(&mut self, to: Key, key: Key) {
        let (endpoint, request) = (&mut self.core.endpoints[to], &self.core.requests[key]);
        let Op::Send(send) = &request.op else { return };
        let (len, memory) = (request.cursor.len(), request.cursor.memory());
        if send.pulled_by != 0 {
            return endpoint.start(key, id::DATA, send.pulled_by, &[&len.to_le_bytes()], len);
        }
        let flags = send.active.unwrap_or_default();
        let eager = matches!(
            endpoint.plan.messages(memory).at(len).protocol,
            Protocol::Short | Protocol::Eager
        );
        let eager = eager && !endpoint.throttled && !flags.contains(ActiveFlags::RENDEZVOUS);
        if !eager && !send.forced_eager {
            return self.offer(to, key);
        }
        self.core.counters.eager_sends += 1;
        let header = request.owned.as_deref().unwrap_or_default();
        let (whole, long) = if send.active.is_some() {
            (id::ACTIVE, id::ACTIVE_LONG)
        } else {
            (id::TAG, id::TAG_LONG)
        };
        if !send.sync && header.len() + len <= endpoint.plan.max_whole {
            endpoint.start(key, whole, send.word, &[header], len);
        } else {
            let lead = wire::Long {
                len: len as u64,
                ack: if send.sync { key.to_bits() } else { 0 },
            };
            endpoint.start(key, long, send.word, &[lead.as_bytes(), header], len);
        }
    }

    /// Shelves a receive, if it is a plain one and no message waits.
    #[inline(always)]
    pub(super) fn shelve(&mut self, pattern: Pattern, cursor: &Cursor, cookie: u64) -> Option<Key> {
        let core = &mut self.core;
        let spot = cursor
            .spot()
            .filter(|_| core.inbox.is_empty() && core.unexpected.is_empty())?;
        let order = core.next_order();
        core.shelf.post(pattern, spot, cookie, order)
    }

    #[inline(never)]
    pub(super) fn post_receive(
        &mut self,
        pattern: Pattern,
        mut cursor: Cursor,
        cookie: u64,
    ) -> Posted {
        let core = &mut self.core;
        if let Some(outcome) = core.receive_from_inbox(pattern, &mut cursor) {
            return Posted::Done(outcome);
        }
        let order = core.next_order();
        if !core.unexpected.is_empty()
            && let Some((held, _)) = core.unexpected.find(pattern, true)
        {
            return self.receive_held(held, Some((pattern, order)), cursor, cookie);
        }
        while let Some(spot) = cursor.spot() {
            match core.shelf.post(pattern, spot, cookie, order) {
                Some(key) => return Posted::Pending(RequestId(key)),
                None => core.widen_shelf(),
            }
        }
        core.clear_shelf();
        let key = (core.requests).insert_with(|| Request::posted(pattern, order, cursor, cookie));
        core.receives.post(pattern, key, order);
        Posted::Pending(RequestId(key))
    }

    /// Receives one particular message, which is not in the matcher.
    #[inline(never)]
    pub(super) fn receive_held(
        &mut self,
        held: Key,
        posted: Option<(Pattern, u64)>,
        mut cursor: Cursor,
        cookie: u64,
    ) -> Posted {
        let core = &mut self.core;
        let message = &core.held[held];
        if matches!(message.source, Source::Eager(filled) if filled == message.len)
            && message.ack == 0
        {
            let result = cursor.write(&core.context, message.bytes());
            let outcome = Outcome {
                result,
                len: message.len,
                word: message.word,
            };
            core.discard(held);
            if !core.throttling.is_empty() {
                core.relieve();
                self.settle();
            }
            return Posted::Done(outcome);
        }
        let chosen_offer = posted.is_none() && message.offer().is_some();
        let op = Op::Receive(Receive {
            posted,
            ack: 0,
            offer: None,
        });
        let key = core
            .requests
            .insert(Request::new(Some(cookie), op, Step::Awaiting, cursor));
        if chosen_offer {
            // It ends by an event even if the copy is done at once: UCXX loses an active message
            // whose rendezvous completes within the call.
            let joins_a_run = core.held[held].len as u64 <= LONGEST_WHOLE
                && core.requests[key].cursor.memory() == MemoryType::Host;
            core.take(held, key);
            // The next progress call fetches short ones together.
            match joins_a_run {
                true => self.rouse(),
                false => self.settle(),
            }
            return Posted::Pending(RequestId(key));
        }
        self.launch(key, |engine| engine.core.take(held, key))
    }

    /// The oldest waiting message whose tag equals `tag` in the bits of `mask`. If it is removed,
    /// it must go to `tag_recv_probed` or `release`.
    pub fn tag_probe(&mut self, tag: u64, mask: u64, remove: bool) -> Option<Probed> {
        let pattern = Pattern::new(tag, mask);
        let (key, tag) = match self.core.inbox.find(pattern) {
            Some((_, letter)) if !remove => {
                return Some(Probed {
                    tag: letter.tag,
                    len: letter.bytes().len(),
                    whole: true,
                    message: Held(Key::NONE),
                });
            }
            Some((place, &Letter { tag, .. })) => (self.core.claim_from_inbox(place)?, tag),
            None => self.core.unexpected.find(pattern, remove)?,
        };
        let message = &mut self.core.held[key];
        if remove {
            message.place = Place::Claimed;
        }
        Some(Probed {
            tag,
            whole: matches!(message.source, Source::Eager(filled) if filled == message.len),
            len: message.len,
            message: Held(key),
        })
    }
}

impl Core {
    /// With no receive left, further messages would only be copied aside.
    #[inline]
    pub fn after_match(&self) -> Flow {
        if self.shelf.is_empty() && self.receives.is_empty() {
            Flow::Pause
        } else {
            Flow::Continue
        }
    }

    /// Completes the receive that a whole message matches, if that is on the shelf and takes it.
    #[inline(always)]
    pub fn deliver_to_shelf(&mut self, tag: u64, bytes: &[u8]) -> bool {
        self.receives.is_empty() && self.deliver_past_matcher(tag, bytes)
    }

    #[inline(always)]
    fn deliver_past_matcher(&mut self, word: u64, bytes: &[u8]) -> bool {
        let Some(cookie) = self.shelf.deliver(word, bytes) else {
            return false;
        };
        let (result, len) = (Ok(()), bytes.len());
        (self.events).push(Event::Completed(cookie, Outcome { result, len, word }));
        true
    }

    /// Completes the oldest receive that accepts a whole message, and returns whether there is one.
    #[inline(always)]
    fn deliver_whole(&mut self, tag: u64, bytes: &[u8]) -> bool {
        let key = match self.receives.take(tag) {
            None if self.deliver_past_matcher(tag, bytes) => return true,
            older => older.or_else(|| self.take_from_shelf(tag)),
        };
        key.map(|key| self.deliver(key, tag, bytes)).is_some()
    }

    /// A whole message arrived.
    #[inline(always)]
    pub fn tag_arrived(&mut self, from: Key, tag: u64, bytes: &[u8]) -> Result<Flow, Status> {
        if !self.deliver_whole(tag, bytes) {
            return self.unexpected_arrived(from, tag, bytes);
        }
        Ok(self.after_match())
    }

    /// Completes receives on the shelf with the first messages of a burst, and returns how many.
    #[inline(never)]
    pub fn tags_arrived(&mut self, burst: Burst<'_>) -> (usize, Flow) {
        if !self.receives.is_empty() {
            return (0, Flow::Continue);
        }
        let taken = burst.take_while(
            #[inline(always)]
            |it| it.id == id::TAG && self.deliver_past_matcher(it.word, it.bytes),
        );
        match taken.count() {
            0 => (0, Flow::Continue),
            count => (count, self.after_match()),
        }
    }

    /// The same for synchronous messages, which get one answer between them.
    #[inline(never)]
    pub fn syncs_arrived(&mut self, from: Key, burst: Burst<'_>) -> (usize, Flow) {
        if !self.receives.is_empty() || self.endpoints[from].inbound.left > 0 {
            return (0, Flow::Continue);
        }
        let (mut senders, mut count) = ([0; MATCHED_AT_ONCE], 0);
        for (sender, message) in senders.iter_mut().zip(burst) {
            match wire::split(message.bytes) {
                Ok((wire::Long { len, ack }, bytes))
                    if message.id == id::TAG_LONG
                        && len == bytes.len() as u64
                        && self.deliver_past_matcher(message.word, bytes) =>
                {
                    (*sender, count) = (ack, count + 1);
                }
                _ => break,
            }
        }
        let Some((&first, others)) = senders[..count].split_first() else {
            return (0, Flow::Continue);
        };
        self.tell(from, id::MATCHED, first, &[others.as_bytes()]);
        (count, self.after_match())
    }

    /// Completes a posted receive with a whole message. It has no ties to undo, and owns nothing.
    #[inline(always)]
    fn deliver(&mut self, key: Key, word: u64, bytes: &[u8]) {
        let written = self.requests.consume(
            key,
            #[inline(always)]
            |request| (request.cookie, request.cursor.write(&self.context, bytes)),
        );
        if let Some((Some(cookie), result)) = written {
            let len = bytes.len();
            self.events
                .push(Event::Completed(cookie, Outcome { result, len, word }));
        }
    }

    #[inline(never)]
    fn unexpected_arrived(&mut self, from: Key, tag: u64, bytes: &[u8]) -> Result<Flow, Status> {
        if !self.keep_in_inbox(from, tag, bytes) {
            let held = self.hold_unexpected(from, tag, bytes.len(), 0)?;
            self.held[held].fill(bytes);
        }
        Ok(Flow::Continue)
    }

    fn hold_unexpected(
        &mut self,
        from: Key,
        tag: u64,
        len: usize,
        ack: u64,
    ) -> Result<Key, Status> {
        let envelope = Envelope {
            from,
            word: tag,
            len,
            ack,
            place: Place::Unexpected,
        };
        let held = self.hold(envelope, Source::Eager(0), len, None)?;
        self.counters.unexpected += 1;
        self.unexpected.push(tag, held);
        Ok(held)
    }

    pub fn long_tag_arrived(&mut self, from: Key, tag: u64, bytes: &[u8]) -> Result<Flow, Status> {
        let (wire::Long { len, ack }, first) = wire::split(bytes)?;
        if self.endpoints[from].inbound.left > 0 {
            return Err(Status::Protocol);
        }
        let whole = first.len() as u64 == len;
        if whole && self.deliver_whole(tag, first) {
            self.answer(from, ack, Ok(0));
            return Ok(self.after_match());
        }
        let Some(key) = (!whole).then(|| self.take_receive(tag)).flatten() else {
            let held = self.hold_unexpected(from, tag, len as usize, ack)?;
            return self.receive(from, Target::Held(held), len, first);
        };
        let request = &mut self.requests[key];
        (request.outcome.len, request.outcome.word) = (len as usize, tag);
        if len > request.cursor.len() as u64 {
            request.note(Err(Status::Truncated));
        }
        if let Op::Receive(receive) = &mut request.op {
            receive.ack = ack;
        }
        self.attach(key, from, Step::Landing);
        self.receive(from, Target::Request(key), len, first)
    }

    pub fn tag_offered(&mut self, from: Key, tag: u64, bytes: &[u8]) -> Result<Flow, Status> {
        let held = self.hold_offer(from, tag, Place::Unexpected, bytes, false)?;
        match self.take_receive(tag) {
            Some(key) => self.take(held, key),
            None => {
                self.counters.unexpected += 1;
                self.unexpected.push(tag, held);
            }
        }
        Ok(Flow::Continue)
    }

    /// The sender took back the message that a request had matched. A posted receive goes back to
    /// its place, as if the message had never been.
    pub fn unmatch(&mut self, key: Key) {
        let Some(request) = self.requests.get_mut(key) else {
            return;
        };
        let Op::Receive(Receive {
            posted: Some((pattern, order)),
            ..
        }) = request.op
        else {
            return self.finish(key, Err(Status::Canceled));
        };
        if let Some(endpoint) = request
            .endpoint
            .take()
            .and_then(|key| self.endpoints.get_mut(key))
        {
            endpoint.requests -= 1;
        }
        request.op = Op::Receive(Receive {
            posted: Some((pattern, order)),
            ack: 0,
            offer: None,
        });
        (request.step, request.outcome) = (Step::Posted, Outcome::OK);
        request.cursor.rewind();
        if let Some((place, letter)) = self.inbox.find(pattern) {
            let result = request.cursor.write(&self.context, letter.bytes());
            (request.outcome.len, request.outcome.word) = (letter.bytes().len(), letter.tag);
            self.inbox.remove(place);
            return self.finish(key, result);
        }
        match self.unexpected.find(pattern, true) {
            Some((held, _)) => self.take(held, key),
            None => {
                self.clear_shelf();
                self.receives.restore(pattern, key, order);
            }
        }
    }
}
