//! Messages that the engine holds until somebody receives them, and the cap on their size.

use std::collections::hash_map::Entry;

use ucs::mpool::{Buffer, BufferPool};
use ucs::{Status, slab::Key};
use uct::Flow;

use super::engine::{Chore, Core, Engine};
use super::inbound::Target;
use super::rendezvous::Offered;
use super::request::{Op, Step};
use super::{Held, Iov, MAX_ACTIVE_HEADER, wire};

/// Room ahead of a payload for its handle, which keeps the payload aligned.
const PREFIX: usize = 16;

/// Who a message is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// A receive, in the matcher.
    Unexpected,
    /// The rest of its payload, before it is raised as an active message.
    Arriving,
    /// The caller, or a request, which has its handle.
    Claimed,
}

pub(super) enum Source {
    /// The payload comes unasked, and this much has.
    Eager(usize),
    Offered(Offered),
    /// It will never be whole.
    Lost(Status),
}

pub(super) struct Message {
    pub from: Key,
    /// The tag, or an active message's word.
    pub word: u64,
    pub len: usize,
    /// The sender's request, if that waits for an answer.
    pub ack: u64,
    pub place: Place,
    pub source: Source,
    /// The prefix, then the payload or an offer's key, then an active message's header.
    buffer: Option<Buffer>,
    /// Where in the buffer the payload or key lies. Reading a stream chunk moves its start.
    start: usize,
    end: usize,
}

impl Message {
    /// What has arrived of an eager payload, or an offer's key.
    pub fn bytes(&self) -> &[u8] {
        let end = if let Source::Eager(filled) = self.source {
            PREFIX + filled
        } else {
            self.end
        };
        self.buffer
            .as_ref()
            .map_or(&[], |buffer| &buffer[self.start..end])
    }

    /// An offer and its key.
    pub fn offer(&self) -> Option<(wire::Offer, &[u8])> {
        match &self.source {
            Source::Offered(offered) => Some((offered.offer, self.bytes())),
            _ => None,
        }
    }

    /// Where the rest of an eager payload goes.
    pub fn room(&mut self) -> &mut [u8] {
        match (&mut self.buffer, &self.source) {
            (Some(buffer), Source::Eager(filled)) => &mut buffer[PREFIX + filled..self.end],
            _ => &mut [],
        }
    }

    pub fn filled(&mut self, count: usize) {
        if let Source::Eager(filled) = &mut self.source {
            *filled += count;
        }
    }

    pub fn fill(&mut self, bytes: &[u8]) {
        self.room()[..bytes.len()].copy_from_slice(bytes);
        self.filled(bytes.len());
    }

    pub fn recycle(self, pool: &mut BufferPool) {
        self.buffer.into_iter().for_each(|buffer| pool.put(buffer));
    }

    pub fn skip(&mut self, count: usize) {
        self.start += count;
        self.len -= count;
    }

    /// Its payload and header for the caller, with its handle stored just ahead of the payload.
    pub fn expose(&mut self, key: Key) -> (Iov, Iov) {
        let buffer = self
            .buffer
            .as_mut()
            .expect("what is exposed was given a buffer");
        buffer[self.start - 8..self.start].copy_from_slice(&key.to_bits().to_ne_bytes());
        let base = buffer.as_mut_ptr() as usize;
        let header = Iov {
            address: base + self.end,
            len: buffer.len() - self.end,
        };
        (
            Iov {
                address: base + self.start,
                len: self.len,
            },
            header,
        )
    }
}

/// What every held message has.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub from: Key,
    pub word: u64,
    pub len: usize,
    pub ack: u64,
    pub place: Place,
}

impl Core {
    /// Holds a message, with room for `body` bytes of payload or key, and a copy of its header.
    #[inline(always)]
    pub fn hold(
        &mut self,
        envelope: Envelope,
        source: Source,
        body: usize,
        header: Option<&[u8]>,
    ) -> Result<Key, Status> {
        let Envelope {
            from,
            word,
            len,
            ack,
            place,
        } = envelope;
        let end = body
            .checked_add(PREFIX)
            .filter(|&end| end <= isize::MAX as usize)
            .ok_or(Status::Protocol)?;
        let eager = matches!(source, Source::Eager(_));
        let mut buffer = None;
        if eager || body > 0 || header.is_some() {
            let header = header.unwrap_or_default();
            buffer.insert(self.pool.get(end + header.len())?)[end..].copy_from_slice(header);
        }
        if ack != 0 {
            let Entry::Vacant(entry) = self.endpoints[from].offers.entry(ack) else {
                return Err(Status::Protocol);
            };
            entry.insert(self.held.next_key());
        }
        // Throttling early leaves room for what is already on its way.
        if eager && self.pool.bytes_in_use() > self.context.config.max_unexpected.bytes() / 4 * 3 {
            self.throttle(from);
        }
        Ok(self.held.insert_with(
            #[inline(always)]
            || Message {
                from,
                word,
                len,
                ack,
                place,
                source,
                buffer,
                start: PREFIX,
                end,
            },
        ))
    }

    /// Holds an offer and its key.
    pub fn hold_offer(
        &mut self,
        from: Key,
        word: u64,
        place: Place,
        bytes: &[u8],
        has_header: bool,
    ) -> Result<Key, Status> {
        let (offer, rest) = wire::split::<wire::Offer>(bytes)?;
        let (key, header) = rest
            .split_at_checked(offer.key_len.into())
            .ok_or(Status::Protocol)?;
        if offer.request == 0 || header.len() > MAX_ACTIVE_HEADER {
            return Err(Status::Protocol);
        }
        let envelope = Envelope {
            from,
            word,
            len: offer.len as usize,
            ack: offer.request,
            place,
        };
        self.endpoints[from].is_owed_reply = true;
        let source = Source::Offered(Offered::new(offer));
        let held = self.hold(envelope, source, key.len(), has_header.then_some(header))?;
        if let Some(buffer) = &mut self.held[held].buffer {
            buffer[PREFIX..PREFIX + key.len()].copy_from_slice(key);
        }
        Ok(held)
    }

    /// Frees a message that is not in the matcher.
    pub fn discard(&mut self, key: Key) {
        let Some(message) = self.held.remove(key) else {
            return;
        };
        if message.ack != 0
            && let Some(endpoint) = self.endpoints.get_mut(message.from)
        {
            endpoint.offers.remove(&message.ack);
        }
        message.recycle(&mut self.pool);
    }

    /// All of a held message's payload has arrived.
    pub fn held_complete(&mut self, key: Key) -> Flow {
        let Some(&Message { from, place, .. }) = self.held.get(key) else {
            return Flow::Continue;
        };
        if place == Place::Arriving {
            self.raise_held(key);
            return Flow::Pause;
        }
        // A throttle leaves only after the poll, and until then its sender refills the link.
        match self.endpoints.get(from).is_some_and(|it| it.throttling) {
            true => Flow::Pause,
            false => Flow::Continue,
        }
    }

    /// Gives a message that is not in the matcher to a receive.
    pub fn take(&mut self, held: Key, key: Key) {
        let (message, request) = (&mut self.held[held], &mut self.requests[key]);
        let (from, ack) = (message.from, message.ack);
        (request.outcome.len, request.outcome.word) = (message.len, message.word);
        message.place = Place::Claimed;
        let fits = if message.len <= request.cursor.len() {
            Ok(())
        } else {
            Err(Status::Truncated)
        };
        let Op::Receive(receive) = &mut request.op else {
            return;
        };
        let result = match &mut message.source {
            Source::Lost(cause) => Err(*cause),
            Source::Offered(offered) if fits.is_ok() && message.len > 0 => {
                (offered.taker, receive.offer) = (Some(key), Some(held));
                self.attach(key, from, Step::Awaiting);
                return self.chores.push_back(Chore::Fetch(held));
            }
            Source::Offered(_) => fits,
            &mut Source::Eager(filled) => {
                let result =
                    fits.and_then(|()| request.cursor.write(&self.context, message.bytes()));
                if filled < message.len {
                    receive.ack = ack;
                    request.note(result);
                    self.endpoints[from].inbound.target = Target::Request(key);
                    self.attach(key, from, Step::Landing);
                    return self.discard(held);
                }
                result
            }
        };
        self.answer(from, ack, Ok(0));
        self.discard(held);
        self.finish(key, result);
    }

    /// A message will never be whole, or was taken back.
    pub fn lose(&mut self, key: Key, cause: Status) {
        let Some(message) = self.held.get_mut(key) else {
            return;
        };
        match message.place {
            Place::Unexpected => self.unexpected.remove(message.word, key),
            Place::Arriving => {}
            Place::Claimed => {
                if let Some(endpoint) = self.endpoints.get_mut(message.from) {
                    endpoint.offers.remove(&message.ack);
                    if endpoint.inbound.target == Target::Held(key) {
                        endpoint.inbound.target = Target::Nowhere;
                    }
                }
                (message.source, message.ack) = (Source::Lost(cause), 0);
                return;
            }
        }
        self.discard(key);
    }

    /// An endpoint failed. Its whole messages stay; a receive that matches another gets the error.
    pub fn lose_messages(&mut self, from: Key, cause: Status) {
        if let Target::Held(key) = self.end_payload(from) {
            self.lose(key, cause);
        }
        for key in std::mem::take(&mut self.endpoints[from].offers).into_values() {
            let Some(message) = self.held.get_mut(key) else {
                continue;
            };
            match &message.source {
                Source::Offered(Offered {
                    taker: Some(taker), ..
                }) if !self.requests.contains(*taker) => self.discard(key),
                Source::Offered(_) => (message.source, message.ack) = (Source::Lost(cause), 0),
                _ => message.ack = 0,
            }
        }
    }

    fn throttle(&mut self, from: Key) {
        // A message from the inbox may have outlived its endpoint.
        if let Some(endpoint) = self.endpoints.get_mut(from)
            && !std::mem::replace(&mut endpoint.throttling, true)
        {
            self.counters.throttles += 1;
            self.throttling.push(from);
            self.tell(from, wire::id::THROTTLE, 1, &[]);
            self.restart_stream_asks(from);
        }
    }

    /// Lets senders resume once half of the cap is free.
    pub fn relieve(&mut self) {
        if self.pool.bytes_in_use() > self.context.config.max_unexpected.bytes() / 2 {
            return;
        }
        while let Some(key) = self.throttling.pop() {
            self.endpoints
                .get_mut(key)
                .into_iter()
                .for_each(|endpoint| endpoint.throttling = false);
            self.tell(key, wire::id::THROTTLE, 0, &[]);
        }
    }

    pub fn throttled(&mut self, by: Key, on: bool) {
        let endpoint = &mut self.endpoints[by];
        (endpoint.throttled, endpoint.stream.wanted) = (on, 0);
        self.stir(by);
    }
}

impl Engine {
    /// Frees a held message or stream chunk. A sender that still waits completes with `result`.
    pub fn release(&mut self, held: Held, result: Result<(), Status>) {
        let Some(message) = self.core.claimed(held) else {
            return;
        };
        let (from, ack) = (message.from, message.ack);
        self.core.discard(held.0);
        if ack != 0 || !self.core.throttling.is_empty() {
            self.core.answer(from, ack, result.map(|()| 0));
            self.core.relieve();
            self.settle();
        }
    }
}

impl Core {
    /// The message behind a handle that the caller may use.
    pub fn claimed(&self, held: Held) -> Option<&Message> {
        let taken =
            |it: &Message| matches!(it.source, Source::Offered(Offered { taker: Some(_), .. }));
        self.held
            .get(held.0)
            .filter(|message| message.place == Place::Claimed && !taken(message))
    }
}
