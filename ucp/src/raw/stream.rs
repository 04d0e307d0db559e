//! Streams: ordered bytes between two paired endpoints, with no message boundaries.

use std::collections::VecDeque;

use ucs::Status;
use ucs::slab::{Key, Slab};
use uct::{Burst, Flow};

use super::cursor::{Cursor, Spot};
use super::endpoint::{Endpoint, Route};
use super::engine::{Chore, Core, Engine};
use super::flush::Duty;
use super::held::{Envelope, Message, Place, Source};
use super::inbound::Target;
use super::request::{Op, Request, Step};
use super::wire::id;
use super::{EndpointId, Held, Iov, Outcome, Posted, RequestId};

/// Long sends go in pieces of this size, between which a throttle takes effect.
const PIECE: usize = 1 << 20;
/// Small pieces that no receive waits for are gathered in chunks of this size.
const CHUNK: usize = 1000;
/// Copying this much aside costs less than a request and a progress call for each piece.
const SMALL: usize = 256;

#[derive(Default)]
pub(super) struct Stream {
    /// Apart from the endpoint's queue, so that a throttled stream holds up nothing else.
    pub sends: VecDeque<Key>,
    pub receives: VecDeque<Key>,
    /// Bytes that no receive has taken. There are none while a receive waits.
    chunks: VecDeque<Key>,
    /// The receive that has bytes, and takes more until the poll ends.
    filling: Option<Key>,
    /// How much we may send although we are throttled.
    pub wanted: usize,
    /// Whether we have asked the throttled peer for more since bytes last came.
    asked: bool,
    reported: bool,
    /// Whether the caller takes chunks as they are, and so has nothing to gain from gathering.
    takes: bool,
    /// How many long sends go as messages before the next is [offered](super::stream_offer).
    pub passes: u8,
    /// The receive that last took an offer, and its granule.
    pub taker: Option<(Key, usize)>,
}

impl Stream {
    pub fn has_data(&self) -> bool {
        !self.chunks.is_empty()
    }

    /// Whether neither bytes nor receives wait.
    pub fn is_drained(&self) -> bool {
        self.chunks.is_empty() && self.receives.is_empty()
    }

    /// How many bytes wait, up to `limit`.
    #[inline]
    fn waiting(&self, held: &Slab<Message>, limit: usize) -> usize {
        let mut total = 0;
        for &chunk in &self.chunks {
            total += held[chunk].len;
            if total >= limit {
                return limit;
            }
        }
        total
    }

    pub fn next_send(&mut self, throttled: bool, requests: &Slab<Request>) -> Option<Key> {
        self.sends.pop_front_if(|front| match requests.get(*front) {
            Some(request) => request.step == Step::Queued && (!throttled || self.wanted > 0),
            None => true,
        })
    }

    /// Whether a send that has begun is this stream's offer.
    pub fn is_offering(&self, send: Key) -> bool {
        self.sends.front() == Some(&send)
    }

    /// Forgets that this receive has taken an offer.
    pub fn release_taker(&mut self, receive: Key) -> Option<(Key, usize)> {
        self.taker.take_if(|(key, _)| *key == receive)
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn post_stream_send(&mut self, to: Key, mut cursor: Cursor, cookie: u64) -> Posted {
        if let Some(bytes) = cursor.whole()
            && let Some(sent) = self.stream_send_now(EndpointId(to), bytes)
        {
            return self.short_sent(to, sent, cookie);
        }
        self.queue_stream_send(to, cursor.moved(), cookie)
    }

    fn queue_stream_send(&mut self, to: Key, mut cursor: Cursor, cookie: u64) -> Posted {
        let len = cursor.len();
        let is_one_piece = match self.core.usable(to) {
            Ok(endpoint) if len > 0 => {
                len <= PIECE && (endpoint.plan.stream_offer(cursor.memory(), len)).is_none()
            }
            nothing => return nothing.map(drop).into(),
        };
        let (lead, op) = ((id::STREAM, len as u64, &[][..]), || Op::StreamSend {
            started: false,
        });
        if is_one_piece && let Some(posted) = self.send_long(to, lead, &mut cursor, cookie, op) {
            return posted;
        }
        let request = Request::new(Some(cookie), op(), Step::Queued, cursor);
        let key = self.core.enlist(to, request, Duty::MESSAGE);
        self.core.endpoints[to].stream.sends.push_back(key);
        self.core.stir(to);
        self.launch(key, |_| {})
    }

    #[inline(always)]
    pub(super) fn post_stream_receive(
        &mut self,
        from: Key,
        mut cursor: Cursor,
        granule: usize,
        cookie: u64,
    ) -> Posted {
        let Some(endpoint) = self.core.endpoints.get(from) else {
            return Err(Status::Closed).into();
        };
        let (room, granule) = (cursor.len(), granule.max(1));
        if endpoint.stream.is_drained()
            && let Some(spot) = cursor.spot()
            && let Some(len) = self.skim_stream(from, spot, granule)
        {
            return Posted::Done(Outcome { len, ..Outcome::OK });
        }
        let waiting = (self.core.endpoints[from].stream).waiting(&self.core.held, room);
        // Part of an element stays behind if there are whole ones to return.
        let whole = match waiting {
            _ if waiting == room || granule == 1 => waiting,
            _ => waiting - waiting % granule,
        };
        let wanted = if whole > 0 { whole } else { waiting };
        let result = self.core.read_chunks(from, &mut cursor, wanted);
        if whole > 0 || room == 0 || result.is_err() {
            if !self.core.throttling.is_empty() {
                self.core.relieve();
                self.settle();
            }
            return Posted::Done(Outcome {
                result,
                len: cursor.offset(),
                word: 0,
            });
        }
        let op = Op::StreamReceive { granule };
        let request = Request::new(Some(cookie), op, Step::Posted, cursor);
        let key = self.core.enlist(from, request, Duty::empty());
        self.core.requests[key].outcome.len = waiting;
        let endpoint = &mut self.core.endpoints[from];
        endpoint.stream.receives.push_back(key);
        if endpoint.status.is_ok() && !endpoint.peer_done && !endpoint.throttling {
            return Posted::Pending(RequestId(key));
        }
        self.launch(key, |engine| engine.core.review_stream_receives(from))
    }

    /// Fills a receive straight from the transport, if the next piece is there and completes it.
    /// That takes neither a request nor a progress call.
    #[inline(always)]
    fn skim_stream(&mut self, from: Key, mut spot: Spot, granule: usize) -> Option<usize> {
        let (endpoint, room, mut len) = (&self.core.endpoints[from], spot.len(), 0);
        if endpoint.inbound.left > 0 || endpoint.throttling {
            return None;
        }
        let mut take = |piece: uct::Message<'_>| {
            len = piece.bytes.len();
            let is_whole = piece.id == id::STREAM && piece.word == len as u64;
            let completes = len == room || (1..room).contains(&len) && granule == 1;
            (is_whole && completes)
                .then(|| spot.fill(piece.bytes))
                .is_some()
        };
        let mut skim = |route: Option<Route>| {
            route.is_some_and(|route| self.net[route.iface].skim(route.link, &mut take))
        };
        (skim(endpoint.route) || skim(endpoint.spare)).then_some(len)
    }

    /// The next chunk that arrived, which must go to `release`. Of equal sends, it holds at most
    /// one: `ucx_perftest` counts on that.
    pub fn stream_take(&mut self, from: EndpointId) -> Result<Option<(Held, Iov)>, Status> {
        let core = &mut self.core;
        let endpoint = core.endpoints.get_mut(from.0).ok_or(Status::Closed)?;
        endpoint.stream.takes = true;
        if let Some(&first) = endpoint.stream.chunks.front() {
            let key = core.split_chunk(from.0, first)?;
            return Ok(Some((Held(key), core.held[key].expose(key).0)));
        }
        if endpoint.throttling {
            core.ask_stream(from.0);
            self.settle();
        }
        self.core.stream_status(from.0).map(|()| None)
    }

    /// An endpoint that has got stream data since it was last returned.
    pub fn stream_poll(&mut self) -> Option<EndpointId> {
        while let Some(key) = self.core.readable.pop_front() {
            let Some(endpoint) = self.core.endpoints.get_mut(key) else {
                continue;
            };
            endpoint.stream.reported = false;
            if endpoint.stream.has_data() && endpoint.owned {
                return Some(EndpointId(key));
            }
        }
        None
    }
}

impl Core {
    pub fn begin_stream(&mut self, to: Key, key: Key) {
        let (endpoint, request) = (&mut self.endpoints[to], &self.requests[key]);
        // A packer may be unable to stop at a piece's end.
        let limit = if request.cursor.address().is_some() {
            PIECE
        } else {
            usize::MAX
        };
        let len = request.cursor.left().min(limit);
        endpoint.stream.wanted = endpoint.stream.wanted.saturating_sub(len);
        endpoint.start(key, id::STREAM, len as u64, &[], len);
    }

    /// Takes the first chunk off the stream, or a copy of the first piece that it has gathered.
    fn split_chunk(&mut self, from: Key, first: Key) -> Result<Key, Status> {
        let len = self.held[first].word as usize;
        if len >= self.held[first].len {
            self.endpoints[from].stream.chunks.pop_front();
            return Ok(first);
        }
        let mut piece = [0; CHUNK];
        piece[..len].copy_from_slice(&self.held[first].bytes()[..len]);
        let key = self.hold_chunk(from, &piece[..len], len)?;
        self.held[first].skip(len);
        Ok(key)
    }

    /// A chunk's word is the length of its first piece.
    fn hold_chunk(&mut self, from: Key, bytes: &[u8], room: usize) -> Result<Key, Status> {
        let envelope = Envelope {
            from,
            word: bytes.len() as u64,
            len: bytes.len(),
            ack: 0,
            place: Place::Claimed,
        };
        let chunk = self.hold(envelope, Source::Eager(0), room, None)?;
        self.held[chunk].fill(bytes);
        Ok(chunk)
    }

    /// Why no more bytes will come, if so.
    fn stream_status(&self, from: Key) -> Result<(), Status> {
        let endpoint = self.endpoints.get(from).ok_or(Status::Closed)?;
        endpoint.status.and(if endpoint.peer_done {
            Err(Status::ConnectionReset)
        } else {
            Ok(())
        })
    }

    /// Asks for the bytes that receives wait for, or ends them if none will come.
    pub fn review_stream_receives(&mut self, from: Key) {
        match self.stream_status(from) {
            Ok(()) => self.want_stream(from),
            Err(cause) => self.end_stream_receives(from, cause),
        }
    }

    /// Moves `len` of the waiting bytes into a receive's buffer.
    #[inline]
    fn read_chunks(
        &mut self,
        from: Key,
        cursor: &mut Cursor,
        mut len: usize,
    ) -> Result<(), Status> {
        let chunks = &mut self.endpoints[from].stream.chunks;
        while let Some(&chunk) = chunks.front().filter(|_| len > 0) {
            let message = &mut self.held[chunk];
            let count = message.len.min(len);
            let result = cursor.write(&self.context, &message.bytes()[..count]);
            message.skip(count);
            len -= count;
            if message.len == 0 {
                chunks.pop_front();
                if let Some(message) = self.held.remove(chunk) {
                    message.recycle(&mut self.pool);
                }
            }
            result?;
        }
        Ok(())
    }

    /// Completes a receive if it has enough.
    fn stream_progressed(&mut self, from: Key, key: Key) {
        let request = &mut self.requests[key];
        let Op::StreamReceive { granule } = request.op else {
            return;
        };
        let got = request.cursor.offset();
        request.outcome.len = got;
        let over = request.cursor.left() == 0 || request.outcome.result.is_err();
        let endpoint = &mut self.endpoints[from];
        if !over && granule == 1 && endpoint.inbound.left > 0 {
            // More is on its way, and what this poll brings of it needs no further receive.
            if endpoint.stream.filling.replace(key) != Some(key) {
                // Built in its place. A copy from the stack would wait for that of the bytes.
                (self.chores).extend(std::iter::once_with(|| Chore::Filled(from)));
            }
        } else if over || got > 0 && got.is_multiple_of(granule) {
            endpoint.stream.receives.pop_front();
            self.finish(key, Ok(()));
        }
    }

    /// Completes the receive that a poll has filled in part.
    pub fn stream_filled(&mut self, from: Key) {
        if let Some(Endpoint { stream, .. }) = self.endpoints.get_mut(from)
            && let Some(key) = stream.filling.take()
            && stream
                .receives
                .pop_front_if(|front| *front == key)
                .is_some()
        {
            self.finish(key, Ok(()));
        }
    }

    /// A piece of `len` bytes starts with `first`.
    #[inline]
    pub fn stream_arrived(&mut self, from: Key, len: u64, first: &[u8]) -> Result<Flow, Status> {
        if len != first.len() as u64 || self.endpoints[from].inbound.left > 0 {
            return self.receive(from, Target::Stream, len, first);
        }
        self.stream_bytes(from, first)?;
        let goes_on = first.len() <= SMALL || !self.endpoints[from].stream.receives.is_empty();
        Ok(if goes_on { Flow::Continue } else { Flow::Pause })
    }

    /// Gathers the first pieces of a burst in the last chunk, and returns how many.
    #[inline(never)]
    pub fn streams_arrived(&mut self, from: Key, burst: Burst<'_>) -> usize {
        let endpoint = &mut self.endpoints[from];
        let Some(&last) = endpoint
            .stream
            .chunks
            .back()
            .filter(|_| endpoint.inbound.left == 0)
        else {
            return 0;
        };
        let chunk = &mut self.held[last];
        let (room, mut len, mut count) = (chunk.room(), 0, 0);
        for piece in burst.take_while(|it| it.word == it.bytes.len() as u64) {
            let Some(place) = room.get_mut(len..len + piece.bytes.len()) else {
                break;
            };
            place.copy_from_slice(piece.bytes);
            (len, count) = (len + piece.bytes.len(), count + 1);
        }
        chunk.filled(len);
        chunk.len += len;
        endpoint.stream.asked &= count == 0;
        self.report_readable(from);
        count
    }

    #[inline]
    pub fn stream_bytes(&mut self, from: Key, mut bytes: &[u8]) -> Result<(), Status> {
        self.endpoints[from].stream.asked = false;
        while !bytes.is_empty() {
            let Some(&key) = self.endpoints[from].stream.receives.front() else {
                return self.keep_stream_bytes(from, bytes);
            };
            let request = &mut self.requests[key];
            let (mine, rest) = bytes.split_at(bytes.len().min(request.cursor.left()));
            let result = request.cursor.write(&self.context, mine);
            request.note(result);
            self.stream_progressed(from, key);
            bytes = rest;
        }
        self.want_stream(from);
        Ok(())
    }

    /// Bytes were received in place, into the oldest receive.
    pub fn stream_landed(&mut self, from: Key, len: usize) {
        let stream = &mut self.endpoints[from].stream;
        stream.asked = false;
        if let Some(&key) = stream.receives.front() {
            self.requests[key].cursor.advance(len);
            self.stream_progressed(from, key);
        }
        self.want_stream(from);
    }

    fn keep_stream_bytes(&mut self, from: Key, bytes: &[u8]) -> Result<(), Status> {
        if self.endpoints[from].left {
            self.want_stream(from);
            return Ok(());
        }
        if let Some(&last) = self.endpoints[from].stream.chunks.back()
            && let last = &mut self.held[last]
            && last.room().len() >= bytes.len()
        {
            last.fill(bytes);
            last.len += bytes.len();
            self.report_readable(from);
            return Ok(());
        }
        let least = if self.endpoints[from].stream.takes {
            0
        } else {
            CHUNK
        };
        let chunk = self.hold_chunk(from, bytes, bytes.len().max(least))?;
        self.endpoints[from].stream.chunks.push_back(chunk);
        self.report_readable(from);
        Ok(())
    }

    pub fn report_readable(&mut self, from: Key) {
        let stream = &mut self.endpoints[from].stream;
        if stream.has_data() && !std::mem::replace(&mut stream.reported, true) {
            self.readable.push_back(from);
        }
    }

    /// Other messages may be what fills the pool, so a waiting receive overrides the throttle.
    pub fn want_stream(&mut self, from: Key) {
        let endpoint = &self.endpoints[from];
        if endpoint.throttling && (endpoint.left || !endpoint.stream.receives.is_empty()) {
            self.ask_stream(from);
        }
    }

    fn ask_stream(&mut self, from: Key) {
        if !std::mem::replace(&mut self.endpoints[from].stream.asked, true) {
            self.tell(from, id::STREAM_WANT, PIECE as u64, &[]);
        }
    }

    pub fn stream_wanted(&mut self, by: Key, len: u64) {
        self.endpoints[by].stream.wanted = len as usize;
        self.stir(by);
    }

    /// Forgets what was asked under an earlier throttle.
    pub fn restart_stream_asks(&mut self, from: Key) {
        self.endpoints[from].stream.asked = false;
        self.want_stream(from);
    }

    pub fn end_stream_receives(&mut self, from: Key, cause: Status) {
        self.stream_filled(from);
        while let Some(key) = self.endpoints[from].stream.receives.pop_front() {
            self.finish(key, Err(cause));
        }
    }

    /// The caller has closed the endpoint, so what has come and what may come is dropped.
    pub fn discard_stream(&mut self, from: Key) {
        self.endpoints[from].left = true;
        self.want_stream(from);
        self.end_stream_receives(from, Status::Canceled);
        while let Some(chunk) = self.endpoints[from].stream.chunks.pop_front() {
            self.discard(chunk);
        }
    }
}
