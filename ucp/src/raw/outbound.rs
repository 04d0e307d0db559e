//! Sending: an endpoint's queues, drained one message at a time.
//!
//! Every protocol's message is a header and a stretch of its request's cursor, so one loop sends
//! them all, from any datatype and memory type.

use ucs::{Status, slab::Key};
use uct::{Iface, Link, Scope, Sent, Worker};

use super::cursor::Cursor;
use super::endpoint::{Endpoint, Links, Phase, Route};
use super::engine::{Chore, Core, Engine};
use super::flush::Duty;
use super::request::{Op, Request, Step};
use super::stage::Stage;
use super::{Context, Posted, wire};

/// Runs shorter than this are gathered in a stage rather than sent one by one.
const MIN_RUN: usize = 4096;
/// What a message costs of the budget, besides its payload.
pub(super) const MESSAGE_WEIGHT: usize = 64;

/// Control messages that wait for room, packed back to back.
#[derive(Default)]
pub(super) struct Controls {
    bytes: Vec<u8>,
    next: usize,
}

impl Controls {
    const LEAD: usize = 1 + 8 + 2;

    pub fn push(&mut self, id: u8, word: u64, header: &[&[u8]]) {
        let len: usize = header.iter().map(|part| part.len()).sum();
        self.bytes.push(id);
        self.bytes.extend(word.to_le_bytes());
        self.bytes.extend((len as u16).to_le_bytes());
        header
            .iter()
            .for_each(|part| self.bytes.extend_from_slice(part));
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    fn front(&self) -> Option<(u8, u64, &[u8])> {
        let (&[id, word @ .., l0, l1], rest) =
            self.bytes[self.next..].split_first_chunk::<{ Self::LEAD }>()?;
        Some((
            id,
            u64::from_le_bytes(word),
            &rest[..usize::from(u16::from_le_bytes([l0, l1]))],
        ))
    }

    fn pop(&mut self, len: usize) {
        self.next += Self::LEAD + len;
        if self.next * 2 >= self.bytes.len() {
            self.bytes.drain(..std::mem::take(&mut self.next));
        }
    }
}

/// The message that an endpoint is sending. Its header is the endpoint's.
pub(super) struct Outgoing {
    pub request: Key,
    pub id: u8,
    word: u64,
    /// The payload that the transport has not taken.
    left: usize,
    /// Whether the transport has taken the header.
    pub started: bool,
    stage: Option<Stage>,
}

impl Outgoing {
    /// The next bytes to offer: those in the stage, or else those in place.
    fn bytes<'a>(&'a mut self, cursor: &'a mut Cursor) -> &'a [u8] {
        match self.stage.as_mut().filter(|stage| !stage.is_empty()) {
            Some(stage) => stage.bytes(),
            None => cursor.peek(self.left).unwrap_or_default(),
        }
    }

    fn consume(&mut self, cursor: &mut Cursor, count: usize) {
        self.left -= count;
        match self.stage.as_mut().filter(|stage| !stage.is_empty()) {
            Some(stage) => stage.consume(cursor, count),
            None => cursor.advance(count),
        }
    }

    /// Fills the stage, if the next bytes cannot be sent from where they are.
    fn prepare(
        &mut self,
        cursor: &mut Cursor,
        context: &Context,
        spare: &mut Vec<Stage>,
    ) -> Result<(), Status> {
        // A message that fits is promised to arrive whole, so it must be offered in one slice.
        let enough = if self.started { MIN_RUN } else { Stage::MIN }.min(self.left);
        if self.stage.as_ref().is_none_or(Stage::is_empty) && self.bytes(cursor).len() < enough {
            let take = || Stage::take(spare, context, cursor.memory());
            (self.stage.get_or_insert_with(take)).load(cursor, context, self.left)?;
        }
        if let Some(stage) = &mut self.stage {
            stage.load_ahead(cursor, context, self.left);
        }
        Ok(())
    }
}

impl Endpoint {
    /// Makes a request's next message the outgoing one.
    pub fn start(&mut self, request: Key, id: u8, word: u64, header: &[&[u8]], len: usize) {
        self.header.clear();
        header
            .iter()
            .for_each(|part| self.header.extend_from_slice(part));
        self.outgoing = Some(Outgoing {
            request,
            id,
            word,
            left: len,
            started: false,
            stage: None,
        });
    }

    fn has_output(&self) -> bool {
        self.outgoing.is_some()
            || !(self.controls.is_empty() && self.replies.is_empty() && self.queue.is_empty())
            || !self.stream.sends.is_empty()
            || self.phase == Phase::Joining
    }
}

/// Sends a message that is too short to be cut.
#[inline(always)]
pub(super) fn send_parts(
    iface: &mut dyn Iface,
    link: Link,
    id: u8,
    word: u64,
    parts: [&[u8]; 2],
) -> Result<Sent, Status> {
    match parts {
        [[], bytes] | [bytes, []] => iface.send_short(link, id, word, bytes),
        [header, payload] => Ok(iface.send(link, id, word, header, payload)?.0),
    }
}

/// Why sending stopped.
enum Stop {
    /// The transport, the budget, a fence or a throttle.
    Blocked,
    Broken(Status),
}

impl From<Status> for Stop {
    fn from(status: Status) -> Self {
        Self::Broken(status)
    }
}

impl Engine {
    /// Queues a send behind the endpoint's earlier requests, or begins it if there are none.
    #[inline(always)]
    pub(super) fn submit_send(&mut self, to: Key, key: Key) {
        if self.short_route(to, 0).is_none() {
            return self.core.enqueue(to, key);
        }
        self.core.requests[key].step = Step::Sending;
        self.begin_send(to, key);
        if self.core.endpoints[to].outgoing.is_some() {
            self.core.stir(to);
        }
    }

    /// Sends a message that is too short to be cut, if nothing is ahead of it and there is room.
    #[inline(always)]
    pub(super) fn send_now(
        &mut self,
        to: Key,
        id: u8,
        word: u64,
        parts: [&[u8]; 2],
    ) -> Option<Sent> {
        let endpoint = self.core.endpoints.get(to)?;
        let route = endpoint.route.filter(|_| endpoint.inline_below > 0)?;
        let sent = send_parts(&mut self.net[route.iface], route.link, id, word, parts);
        sent.ok().filter(|&sent| sent != Sent::Busy)
    }

    /// Sends a control message at once if it can, as the peer is waiting for it.
    #[inline(always)]
    pub(super) fn say(&mut self, to: Key, id: u8, word: u64, parts: [&[u8]; 2]) {
        match self.send_now(to, id, word, parts) {
            Some(sent) => self.core.unpushed |= sent == Sent::Queued,
            None => {
                self.core.tell(to, id, word, &parts);
                self.send_controls_now(to);
            }
        }
    }

    /// Starts a message of any length straight from the call, if nothing is ahead of it and there is
    /// room. Only a payload that does not all leave at once needs a request, of the kind that `op` makes.
    #[inline(always)]
    pub(super) fn send_long(
        &mut self,
        to: Key,
        (id, word, header): (u8, u64, &[u8]),
        cursor: &mut Cursor,
        cookie: u64,
        op: impl FnOnce() -> Op,
    ) -> Option<Posted> {
        let route = self.short_route(to, 0)?;
        let bytes = cursor.whole()?;
        let result = self.net[route.iface].send(route.link, id, word, header, bytes);
        let (sent, taken) = result.ok().filter(|&(sent, _)| sent != Sent::Busy)?;
        self.core.budget -= (taken + MESSAGE_WEIGHT) as isize;
        let left = bytes.len() - taken;
        if left == 0 {
            self.rouse();
            return Some(self.short_sent(to, sent, cookie));
        }
        cursor.advance(taken);
        let rest = std::mem::replace(cursor, Cursor::EMPTY);
        let request = Request::new(Some(cookie), op(), Step::Sending, rest);
        let key = self.core.enlist(to, request, Duty::MESSAGE);
        self.core.endpoints[to].outgoing = Some(Outgoing {
            request: key,
            id,
            word,
            left,
            started: true,
            stage: None,
        });
        self.core.stir(to);
        Some(self.launch(key, |_| {}))
    }

    /// Sends what an endpoint can. Returns whether it needs another look.
    pub(super) fn pump(&mut self, key: Key) -> bool {
        let Some(endpoint) = self.core.endpoints.get(key) else {
            return false;
        };
        if endpoint.forcing {
            let cause = endpoint
                .doom
                .filter(|_| endpoint.owned)
                .unwrap_or(Status::Canceled);
            let copying = self.core.is_copying(Some(key));
            if !copying {
                // A peer that has not heard of this endpoint could not tell that it has ended.
                if let (Phase::Silent, Some(route)) = (endpoint.phase, endpoint.route) {
                    let _ = self.say_hello(key, route);
                }
                self.core.end(key, cause);
            } else {
                self.send_controls_now(key);
            }
            return copying;
        }
        let Some(route) = endpoint.route else {
            return false;
        };
        let sent = self.send_all(key, route);
        self.core.finish_load(key);
        match sent {
            Err(Stop::Blocked) => return true,
            Err(Stop::Broken(cause)) => {
                // The peer's last messages may still be unread, so the link gets time to end.
                self.core.doom(key, cause);
                return false;
            }
            Ok(()) => {}
        }
        let Some(endpoint) = self.core.endpoints.get_mut(key) else {
            return false;
        };
        if endpoint.forcing {
            return true;
        } else if endpoint.retiring {
            let unfinished = endpoint.requests > 0 || !endpoint.offers.is_empty();
            if !unfinished {
                self.core.fail(key, Status::ConnectionReset);
            }
            return unfinished;
        }
        if endpoint.links == Links::Invited {
            self.move_over(key);
        }
        self.resume_inline(key);
        false
    }

    /// Lets sends go straight from the call, now that an endpoint has nothing ahead of them.
    fn resume_inline(&mut self, key: Key) {
        let endpoint = &mut self.core.endpoints[key];
        if endpoint.phase == Phase::Open && endpoint.status.is_ok() && !endpoint.throttled {
            endpoint.inline_below = endpoint.plan.short_below;
            let is_express = |route: &Route| {
                endpoint.inline_below > Worker::LONGEST_BRIEF && self.net.sends_at_once(route.iface)
            };
            endpoint.express = (endpoint.route.filter(is_express)).map_or(Link::NONE, |it| it.link);
        }
    }

    fn send_all(&mut self, key: Key, route: Route) -> Result<(), Stop> {
        while let Some(endpoint) = self.core.endpoints.get(key)
            && endpoint.status.is_ok()
            && !endpoint.forcing
            && endpoint.has_output()
        {
            let sending = endpoint
                .outgoing
                .as_ref()
                .is_some_and(|outgoing| outgoing.started);
            match endpoint.phase {
                Phase::Silent => self.say_hello(key, route)?,
                Phase::Joining => match self.say_join(key, route) {
                    true => continue,
                    false => return Err(Stop::Blocked),
                },
                _ => {}
            }
            if self.core.endpoints[key].phase == Phase::Knocking {
                return Err(Stop::Blocked);
            }
            // A payload under way may be what keeps the control messages waiting.
            match self.send_controls(key, route) {
                Err(Stop::Blocked) if sending => {}
                other => other?,
            }
            let endpoint = &self.core.endpoints[key];
            if !endpoint.has_output() {
                break;
            } else if self.core.budget <= 0 {
                return Err(Stop::Blocked);
            } else if endpoint.outgoing.is_some() {
                self.send_outgoing(key, route)?;
            } else if !self.begin_next(key) {
                return Err(Stop::Blocked);
            }
        }
        Ok(())
    }

    fn say_hello(&mut self, key: Key, route: Route) -> Result<(), Stop> {
        let address = self.address(false);
        let endpoint = &mut self.core.endpoints[key];
        let (peer, serial) = endpoint.pair.unwrap_or_default();
        // Two one-way network links would each carry their own acknowledgement packets.
        let yields = endpoint.plan.inputs.messages.scope == Scope::Network && self.net.id() > peer;
        let (id, phase) = match yields {
            true => (wire::id::KNOCK, Phase::Knocking),
            false => (wire::id::HELLO, Phase::Open),
        };
        match self.net[route.iface].send_short(route.link, id, serial, &address)? {
            Sent::Busy => return Err(Stop::Blocked),
            // The message that had us speak would otherwise wait in a batch behind this one.
            _ => (endpoint.phase, self.core.unpushed) = (phase, true),
        }
        Ok(())
    }

    /// Sends the control messages ahead of a long copy, which the peer would otherwise sit out.
    fn send_controls_now(&mut self, key: Key) {
        if let Some(route) = self
            .core
            .endpoints
            .get(key)
            .filter(|endpoint| endpoint.phase == Phase::Open)
            .and_then(|endpoint| endpoint.route)
        {
            // What does not go now goes with the next pump, which also sees any error.
            let _ = self.send_controls(key, route);
        }
    }

    #[inline(always)]
    fn send_controls(&mut self, key: Key, route: Route) -> Result<(), Stop> {
        let controls = &mut self.core.endpoints[key].controls;
        while let Some((id, word, header)) = controls.front() {
            match self.net[route.iface].send_short(route.link, id, word, header)? {
                Sent::Busy => return Err(Stop::Blocked),
                sent => self.core.unpushed |= sent == Sent::Queued,
            }
            controls.pop(header.len());
        }
        Ok(())
    }

    /// Takes one request from the queues. Returns false if none may go now.
    fn begin_next(&mut self, key: Key) -> bool {
        let endpoint = &mut self.core.endpoints[key];
        if endpoint.phase != Phase::Open {
            return false;
        }
        let fenced = |front: &mut Key| {
            matches!(
                self.core.requests.get(*front),
                Some(Request {
                    op: Op::Wait(_),
                    ..
                })
            )
        };
        let next = (endpoint.replies.pop_front())
            .or_else(|| (endpoint.stream).next_send(endpoint.throttled, &self.core.requests))
            .or_else(|| endpoint.queue.pop_front_if(|front| !fenced(front)));
        let Some(next) = next else { return false };
        let Some(request) = self.core.requests.get_mut(next) else {
            return true;
        };
        request.step = Step::Sending;
        match request.op {
            Op::Send(_) => self.begin_send(key, next),
            Op::StreamSend { .. } => {
                if !self.offer_stream(key, next) {
                    self.core.begin_stream(key, next);
                }
            }
            Op::Access(_) => self.begin_access(key, next),
            Op::Serve(_, asker) => {
                let len = request.cursor.len();
                endpoint.start(next, wire::id::DATA, asker, &[&len.to_le_bytes()], len);
            }
            Op::Probe { ping: true } => {
                endpoint.start(next, wire::id::PING, next.to_bits(), &[], 0)
            }
            _ => self.core.finish(next, Ok(())),
        }
        true
    }

    /// Offers the outgoing message to the transport once.
    fn send_outgoing(&mut self, key: Key, route: Route) -> Result<(), Stop> {
        let Core {
            endpoints,
            requests,
            context,
            stages,
            ..
        } = &mut self.core;
        let Endpoint {
            outgoing: Some(outgoing),
            header,
            ..
        } = &mut endpoints[key]
        else {
            return Ok(());
        };
        let (owner, id, word, started) = (
            outgoing.request,
            outgoing.id,
            outgoing.word,
            outgoing.started,
        );
        let Some(request) = requests.get_mut(owner) else {
            self.core.drop_outgoing(key);
            return Ok(());
        };
        let prepared = match &request.op {
            Op::Serve(mapping, _) if !mapping.is_valid() => Err(Status::InvalidKey),
            _ => outgoing.prepare(&mut request.cursor, context, stages),
        };
        if let Err(status) = prepared {
            return self.unreadable(key, owner, status, started);
        }
        let (iface, bytes) = (
            &mut self.net[route.iface],
            outgoing.bytes(&mut request.cursor),
        );
        let (sent, taken) = match started {
            true => iface.send_body(route.link, bytes)?,
            false => iface.send(route.link, id, word, header, bytes)?,
        };
        if sent == Sent::Busy {
            return Err(Stop::Blocked);
        }
        outgoing.started = true;
        outgoing.consume(&mut request.cursor, taken);
        let finished = outgoing.left == 0;
        self.core.budget -= (taken + MESSAGE_WEIGHT) as isize;
        if finished {
            self.core.drop_outgoing(key);
            self.core.message_sent(key, owner, id, sent);
        }
        Ok(())
    }

    /// The outgoing message's source can no longer be read.
    #[cold]
    fn unreadable(
        &mut self,
        key: Key,
        owner: Key,
        status: Status,
        started: bool,
    ) -> Result<(), Stop> {
        match self.core.requests[owner].op {
            // Neither a stream nor a promised frame can be left with a hole.
            Op::Serve(..) | Op::StreamSend { .. } if started => self.core.fail(key, status),
            Op::StreamSend { started: true } => self.core.fail(key, status),
            Op::Serve(_, asker) => {
                self.core.answer(key, asker, Err(status));
                self.core.finish(owner, Ok(()));
            }
            _ => {
                self.core.chores.push_back(Chore::Cancel(owner, status));
                return Err(Stop::Blocked);
            }
        }
        Ok(())
    }

    /// Stops the outgoing message. Returns false if the transport has taken all of it after all.
    pub(super) fn abort_outgoing(&mut self, key: Key) -> bool {
        let endpoint = &mut self.core.endpoints[key];
        if let Some(outgoing) = endpoint
            .outgoing
            .as_mut()
            .filter(|outgoing| outgoing.started)
            && let Some(route) = endpoint.route
        {
            let (owner, id) = (outgoing.request, outgoing.id);
            let bytes = outgoing.bytes(&mut self.core.requests[owner].cursor);
            if self.net[route.iface].settle(route.link, bytes) == outgoing.left {
                let cursor = &mut self.core.requests[owner].cursor;
                outgoing.consume(cursor, outgoing.left);
                self.core.drop_outgoing(key);
                self.core.message_sent(key, owner, id, Sent::Queued);
                return false;
            }
            self.core.tell(key, wire::id::ABORT, 0, &[]);
        }
        self.core.drop_outgoing(key);
        true
    }
}

impl Core {
    pub fn enqueue(&mut self, endpoint: Key, request: Key) {
        self.endpoints[endpoint].queue.push_back(request);
        self.stir(endpoint);
    }

    fn drop_outgoing(&mut self, key: Key) {
        if let Some(stage) = self.endpoints[key].outgoing.take().and_then(|it| it.stage) {
            self.stages.push(stage.idle());
        }
    }

    /// Waits for the device's copy into an endpoint's stage.
    #[inline]
    fn finish_load(&mut self, key: Key) {
        if let Some(outgoing) = (self.endpoints.get_mut(key)).and_then(|it| it.outgoing.as_mut())
            && let Some(stage) = &mut outgoing.stage
        {
            match self.requests.get_mut(outgoing.request) {
                Some(request) => stage.finish_load(&mut request.cursor),
                None => self.drop_outgoing(key),
            }
        }
    }

    /// The transport has taken all of one of a request's messages.
    pub fn message_sent(&mut self, endpoint: Key, key: Key, id: u8, sent: Sent) {
        if wire::id::is_offer(id) {
            self.offer_sent(endpoint, key);
        }
        // The peer waits for these, and the caller has no reason to progress again.
        self.unpushed |= sent == Sent::Queued && id == wire::id::DATA;
        let request = &mut self.requests[key];
        request.step = match &mut request.op {
            Op::Send(send) => send.step_after(id),
            Op::StreamSend { started } if request.cursor.left() > 0 => {
                *started = true;
                self.endpoints[endpoint].stream.sends.push_front(key);
                Step::Queued
            }
            Op::Access(access) => {
                let step = access.step_after(&request.cursor);
                if step == Step::Queued {
                    self.endpoints[endpoint].queue.push_front(key);
                }
                step
            }
            Op::Probe { .. } => Step::Awaiting,
            _ => Step::Draining,
        };
        match sent {
            _ if request.step == Step::Queued => {}
            Sent::Queued => self.endpoints[endpoint].draining.push(key),
            _ => self.left_process(endpoint, key),
        }
    }

    /// A request's latest message has left the process.
    pub fn left_process(&mut self, endpoint: Key, key: Key) {
        match self.requests.get_mut(key) {
            Some(Request {
                step: Step::Draining,
                ..
            }) => self.finish(key, Ok(())),
            // A flush does not wait for the peer to post a receive.
            Some(Request {
                op: Op::Send(_),
                duties,
                order,
                ..
            }) if !self.endpoints[endpoint].stream.is_offering(key) => {
                let done = *duties & Duty::FLUSH;
                *duties -= done;
                self.endpoints[endpoint]
                    .waits
                    .discharge(*order, done, &mut self.chores);
            }
            _ => {}
        }
    }
}
