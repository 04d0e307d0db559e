//! Tagged receives, and the messages that they match.

use ucs::{Status, slab::Key};
use uct::{Burst, Flow, MemoryType};

use super::cursor::{Cursor, Spot};
use super::engine::{Chore, Core, Engine};
use super::held::{Envelope, Place, Source};
use super::inbound::Target;
use super::inbox::Letter;
use super::matcher::Pattern;
use super::request::{Op, Receive, Request, Step};
use super::wire;
use super::{Event, Held, Outcome, Posted, Probed, RequestId};

/// Longer messages arrive sooner one by one, as each is copied while the next is being written.
const LONGEST_MATCHED_TOGETHER: usize = 1100;

impl Engine {
    /// Shelves a receive, if no message waits.
    #[inline(always)]
    pub(super) fn shelve(&mut self, pattern: Pattern, spot: Spot, cookie: u64) -> Option<Key> {
        self.core.shelf.post(pattern, spot, cookie)
    }

    /// Whether the receive that was just posted is the only one.
    #[inline(always)]
    pub fn awaits_one(&self) -> bool {
        self.core.shelf.len() == 1
    }

    /// Whether a receive that is posted now will surely not be the only one.
    #[inline(always)]
    pub fn awaits_some(&self) -> bool {
        !self.core.shelf.is_empty()
    }

    /// Hints that the only receive, if there is just one, is about to be waited for. It cannot panic.
    #[inline(always)]
    pub fn expect(&mut self) {
        if let Some((pattern, len)) = self.core.shelf.only() {
            self.net.expect(pattern.bits, len);
        }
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
            core.reopen_shelf();
            return Posted::Done(outcome);
        }
        let order = core.shelf.next_order();
        if !core.unexpected.is_empty()
            && let Some((held, _)) = core.unexpected.find(pattern, true)
        {
            return self.receive_held(held, Some((pattern, order)), cursor, cookie);
        }
        while let Some(spot) = cursor.spot() {
            // This receive has searched the waiting messages.
            core.shelf.set_open(true);
            if let Some(key) = core.shelf.post(pattern, spot, cookie) {
                core.reopen_shelf();
                return Posted::Pending(RequestId(key));
            }
            core.widen_shelf();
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
            core.reopen_shelf();
            if !core.throttling.is_empty() {
                core.relieve();
                self.settle();
            }
            return Posted::Done(outcome);
        }
        // An offer that was chosen ends by an event even if the copy is done at once: UCXX loses an
        // active message whose rendezvous completes within the call. In an exchange, a read would
        // hold up the sends that are about to follow, and with them every peer.
        let is_put_off = (message.offer())
            .is_some_and(|(it, _)| posted.is_none() || it.is_shared() && core.exchange.is_usual());
        let op = Op::Receive(Receive {
            posted,
            ack: 0,
            offer: None,
        });
        let key = core
            .requests
            .insert(Request::new(Some(cookie), op, Step::Awaiting, cursor));
        if is_put_off {
            let joins_a_run = core.requests[key].cursor.memory() == MemoryType::Host;
            core.take(held, key);
            // The next progress call fetches those for host memory together.
            if joins_a_run && matches!(core.chores.back(), Some(&Chore::Fetch(it)) if it == held) {
                core.put_off += 1;
            }
            self.settle();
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
    #[inline(always)]
    fn reopen_shelf(&mut self) {
        (self.shelf).set_open(self.unexpected.is_empty() && self.inbox.is_empty());
    }

    /// Goes with every message that starts to wait for its receive.
    #[inline(always)]
    pub fn note_unexpected(&mut self) {
        self.counters.unexpected += 1;
        self.shelf.set_open(false);
    }

    /// With no receive left, further messages would only be copied aside.
    #[inline]
    pub fn after_match(&self) -> Flow {
        if self.shelf.is_empty() && self.receives.is_empty() {
            Flow::Pause
        } else {
            Flow::Continue
        }
    }

    /// Completes the oldest receive with a whole message, if that is on the shelf and takes it.
    #[inline(always)]
    pub fn deliver_to_oldest(&mut self, tag: u64, bytes: &[u8]) -> bool {
        self.receives.is_empty()
            && (self.shelf.deliver_to_head(tag, bytes))
                .map(|cookie| self.events.succeeded(cookie, tag, bytes.len()))
                .is_some()
    }

    #[inline(always)]
    fn deliver_past_matcher(&mut self, word: u64, bytes: &[u8]) -> bool {
        let Some(cookie) = self.shelf.deliver(word, bytes) else {
            return false;
        };
        self.events.succeeded(cookie, word, bytes.len());
        true
    }

    /// Completes the oldest receive that accepts a whole message, and returns whether there is one.
    #[inline(always)]
    fn deliver_whole(&mut self, tag: u64, bytes: &[u8]) -> bool {
        let key = match self.receives.take(tag) {
            None if self.shelf.refuses(tag) => return false,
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
    #[inline(always)]
    pub fn tags_arrived(&mut self, burst: Burst<'_>) -> (usize, Flow) {
        if !self.receives.is_empty() || burst.message_len() > LONGEST_MATCHED_TOGETHER {
            return (0, Flow::Continue);
        }
        match self.shelf.deliver_burst(burst, &mut self.events) {
            0 => (0, Flow::Continue),
            count => (count, self.after_match()),
        }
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
        self.note_unexpected();
        self.unexpected.push(tag, held);
        Ok(held)
    }

    #[inline(never)]
    pub fn long_tag_arrived(&mut self, from: Key, tag: u64, bytes: &[u8]) -> Result<Flow, Status> {
        let (wire::Long { len, ack }, first) = wire::split(bytes)?;
        if self.endpoints[from].inbound.left > 0 {
            return Err(Status::Protocol);
        }
        let whole = first.len() as u64 == len;
        if whole && self.deliver_whole(tag, first) {
            self.owe_confirmation(from, ack);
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
                self.note_unexpected();
                self.unexpected.push(tag, held);
            }
        }
        Ok(Flow::Continue)
    }

    /// The sender took back the message that a request had matched. A posted receive goes back to
    /// its place, as if the message had never been.
    pub fn unmatch(&mut self, key: Key) {
        if self.return_to_stream(key).is_some() {
            return;
        }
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
