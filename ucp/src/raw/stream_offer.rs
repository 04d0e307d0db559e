//! A long stream send as a [rendezvous](super::rendezvous), which copies it once and on both cores.
//!
//! A stream send never waits for a receive. So its offer is taken at once by the receive that waits,
//! or else refused, and then the bytes go as messages. Until the answer it stays at the front of the
//! stream's sends, and nothing passes it. Meanwhile both requests have the form of tagged ones.

use ucs::{Status, slab::Key};
use uct::MemoryType;

use super::engine::{Chore, Core, Engine};
use super::flush::Duty;
use super::held::Place;
use super::rails::LENT;
use super::request::{Op, Outbound, Receive, Step};

/// The long sends that go as messages after an offer that was not taken.
const PASSES: u8 = 8;

impl Engine {
    /// Offers the stream send that is next, if that pays. Returns whether it did.
    pub(super) fn offer_stream(&mut self, to: Key, key: Key) -> bool {
        let (endpoint, request) = (&self.core.endpoints[to], &self.core.requests[key]);
        let cursor = &request.cursor;
        let line = endpoint.plan.stream_offer(cursor.memory(), cursor.len());
        let is_new = matches!(request.op, Op::StreamSend { started: false });
        let may = is_new && cursor.address().is_some() && !endpoint.throttled;
        let Some(protocol) = line.filter(|_| may).map(|line| line.protocol) else {
            return false;
        };
        let len = cursor.len();
        let passes = &mut self.core.endpoints[to].stream.passes;
        if *passes > 0 {
            *passes -= 1;
            return false;
        }
        // Any stream send may need its sender's progress, so no absence counts.
        if self.is_outrun(to, len, 0.0) {
            return false;
        }
        let (stream, request) = (
            &mut self.core.endpoints[to].stream,
            &mut self.core.requests[key],
        );
        stream.passes = PASSES;
        stream.sends.push_front(key);
        request.op = Op::Send(Outbound::new(0, None, false));
        self.offer(to, key, protocol);
        true
    }
}

impl Core {
    /// The peer has answered the offer of a stream send.
    pub fn stream_answered(&mut self, to: Key, key: Key, result: Result<(), Status>) {
        if result.is_ok() {
            self.endpoints[to].stream.passes = 0;
            return self.finish(key, result);
        }
        self.withdraw(key);
        let request = &mut self.requests[key];
        (request.op, request.step) = (Op::StreamSend { started: false }, Step::Queued);
    }

    pub fn stream_offered(&mut self, from: Key, bytes: &[u8]) -> Result<(), Status> {
        let held = self.hold_offer(from, 0, Place::Claimed, bytes, false)?;
        let taker = self.stream_taker(from, held);
        let Some((_, offered)) = self.offered(held) else {
            return Ok(());
        };
        (offered.is_stream, offered.taker) = (true, taker.map(|(key, _)| key));
        let Some((key, _)) = taker else {
            self.refuse_stream(held);
            return Ok(());
        };
        let order = self.next_order();
        let (endpoint, request) = (&mut self.endpoints[from], &mut self.requests[key]);
        endpoint.stream.receives.pop_front();
        endpoint.stream.taker = taker;
        // A close ends a stream's receives, so it must wait for this one.
        endpoint.waits.charge(Duty::MESSAGE);
        (request.order, request.duties, request.step) = (order, Duty::MESSAGE, Step::Awaiting);
        request.op = Op::Receive(Receive {
            posted: None,
            ack: 0,
            offer: Some(held),
        });
        self.chores.push_back(Chore::Fetch(held));
        Ok(())
    }

    /// The oldest receive and its granule, if all of an offer fits it and completes it.
    fn stream_taker(&self, from: Key, held: Key) -> Option<(Key, usize)> {
        let (endpoint, (offer, _)) = (&self.endpoints[from], self.held[held].offer()?);
        let key = *endpoint.stream.receives.front()?;
        let (Op::StreamReceive { granule }, cursor) =
            (&self.requests[key].op, &self.requests[key].cursor)
        else {
            return None;
        };
        let (len, room) = (offer.len as usize, cursor.spot()?.len());
        let completes = len == room || (1..room).contains(&len) && len.is_multiple_of(*granule);
        let is_plain = offer.memory == MemoryType::Host as u8 && offer.transport != LENT;
        (completes && is_plain && cursor.offset() == 0 && endpoint.owned).then_some((key, *granule))
    }

    /// Has the sender of an offer send the bytes as messages. It must not be writing.
    pub fn refuse_stream(&mut self, held: Key) {
        let Some((from, offered)) = self.offered(held) else {
            return;
        };
        let (request, taker) = (offered.offer.request, offered.taker);
        self.answer(from, request, Err(Status::Rejected));
        self.discard(held);
        taker.into_iter().for_each(|key| self.unmatch(key));
    }

    /// Puts a receive back at the front of its stream, if it came from there and was not canceled.
    pub fn return_to_stream(&mut self, key: Key) -> Option<()> {
        let request = self.requests.get_mut(key)?;
        let from = request.endpoint?;
        let endpoint = self.endpoints.get_mut(from)?;
        let (_, granule) = endpoint.stream.release_taker(key)?;
        let duties = std::mem::replace(&mut request.duties, Duty::empty());
        (endpoint.waits).discharge(request.order, duties, &mut self.chores);
        (request.op, request.step) = (Op::StreamReceive { granule }, Step::Posted);
        endpoint.stream.receives.push_front(key);
        self.review_stream_receives(from);
        Some(())
    }
}
