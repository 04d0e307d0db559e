//! Operations that outlive the call that posted them.

use std::hint::cold_path;
use std::sync::Arc;

use ucs::mpool::Buffer;
use ucs::{Status, slab::Key};

use super::cursor::Cursor;
use super::engine::{Core, Engine};
use super::flush::{Duty, Wait};
use super::matcher::Pattern;
use super::rails::Flight;
use super::region::Mapping;
use super::{ActiveFlags, Atomic, Event, Outcome, Posted, PutOptions, RemoteKey, RequestId, wire};

/// Where a request stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// In one of its endpoint's queues.
    Queued,
    /// Its endpoint's outgoing message.
    Sending,
    /// Sent, but still in a transport's batch.
    Draining,
    /// Waiting for the peer, or for other requests.
    Awaiting,
    /// A receive that no message has matched.
    Posted,
    /// Its endpoint's incoming message.
    Landing,
    /// A device is copying for it, so it cannot end yet.
    Copying,
}

/// A tagged or active message on its way out.
pub(super) struct Outbound {
    /// The tag, or the handler and header length.
    pub word: u64,
    /// None for a tagged message.
    pub active: Option<ActiveFlags>,
    pub sync: bool,
    /// Whether it goes eagerly whatever its size, and in spite of a throttle.
    pub forced_eager: bool,
    /// Whether its caller does nothing else until it ends.
    pub is_awaited: bool,
    /// Whether the peer knows this request, and must be told of a cancel.
    pub announced: bool,
    /// The board slot and serial number of its offer's claim word.
    pub claim: Option<(u16, u32)>,
    pub chunks: u32,
    /// The receiver's request, once it has asked for the payload.
    pub pulled_by: u64,
    /// Whether the receiver has all of its payload, and only the report of that has yet to leave.
    pub delivered: bool,
    /// Whether cards may be reading its buffer.
    pub lent: bool,
    /// The receiver's ticket, while its payload travels in stripes.
    pub ticket: u64,
}

/// A receive of a tagged or active message.
pub(super) struct Receive {
    /// Its pattern and order, unless it was made for one particular message.
    pub posted: Option<(Pattern, u64)>,
    /// The sender's request, if that waits for an answer.
    pub ack: u64,
    /// The offer that it matched.
    pub offer: Option<Key>,
}

/// A put, get or atomic at its initiator.
pub(super) struct Access {
    pub key: RemoteKey,
    pub remote: u64,
    pub verb: Verb,
    /// The next block to ask the target for.
    pub next: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Put(PutOptions),
    Get,
    Atomic(Atomic),
}

pub(super) enum Op {
    Send(Outbound),
    Receive(Receive),
    StreamSend {
        started: bool,
    },
    StreamReceive {
        granule: usize,
    },
    Access(Access),
    /// The answer to a peer's get.
    Serve(Arc<Mapping>, u64),
    /// A peer's put that is arriving.
    Land(Result<Arc<Mapping>, Status>, wire::Rma),
    /// Ends when the queue ahead of it has left or, with `ping`, has been handled by the peer.
    Probe {
        ping: bool,
    },
    Wait(Wait),
}

pub(super) struct Request {
    /// None for the engine's own requests.
    pub cookie: Option<u64>,
    pub op: Op,
    pub step: Step,
    pub cursor: Cursor,
    pub endpoint: Option<Key>,
    /// Its place among the requests that flushes wait for, and which kinds of flush do.
    pub order: u64,
    pub duties: Duty,
    pub flight: Flight,
    /// The outcome so far. The first error stays.
    pub outcome: Outcome,
    /// A copy of something that the caller may already have reused.
    pub owned: Option<Buffer>,
}

impl Outcome {
    pub(super) const OK: Self = Self {
        result: Ok(()),
        len: 0,
        word: 0,
    };
}

impl From<Result<(), Status>> for Posted {
    #[inline]
    fn from(result: Result<(), Status>) -> Self {
        Self::Done(Outcome {
            result,
            ..Outcome::OK
        })
    }
}

impl Request {
    #[inline(always)]
    pub fn new(cookie: Option<u64>, op: Op, step: Step, cursor: Cursor) -> Self {
        let (endpoint, order, duties, owned) = (None, 0, Duty::empty(), None);
        Self {
            cookie,
            op,
            step,
            cursor,
            endpoint,
            order,
            duties,
            flight: Flight::default(),
            // A copy of `Outcome::OK` would go through the stack.
            outcome: Outcome {
                result: Ok(()),
                len: 0,
                word: 0,
            },
            owned,
        }
    }

    /// A receive that no message has matched.
    #[inline(always)]
    pub fn posted(pattern: Pattern, order: u64, cursor: Cursor, cookie: u64) -> Self {
        let op = Op::Receive(Receive {
            posted: Some((pattern, order)),
            ack: 0,
            offer: None,
        });
        Self::new(Some(cookie), op, Step::Posted, cursor)
    }

    /// Whether it is a send that holds nothing, and waits only for an answer.
    #[inline(always)]
    pub fn is_bare_send(&self) -> bool {
        matches!(self.op, Op::Send(Outbound { chunks: 0, .. }))
            && self.step == Step::Awaiting
            && self.owned.is_none()
    }

    pub fn is_copying(&self) -> bool {
        self.step == Step::Copying
    }

    #[inline]
    pub fn note(&mut self, result: Result<(), Status>) {
        // A store here would hold up the wider load of the outcome until the payload's copy has drained.
        if result.is_err() {
            cold_path();
            self.outcome.result = self.outcome.result.and(result);
        }
    }
}

impl Core {
    /// Adds a request that fails with `endpoint`, and that these kinds of flush wait for.
    #[inline(always)]
    pub fn enlist(&mut self, endpoint: Key, request: Request, duties: Duty) -> Key {
        self.enlist_with(endpoint, duties, || request)
    }

    /// The same, for a request that is built in its place.
    #[inline(always)]
    pub fn enlist_with(
        &mut self,
        endpoint: Key,
        duties: Duty,
        request: impl FnOnce() -> Request,
    ) -> Key {
        let owner = &mut self.endpoints[endpoint];
        owner.requests += 1;
        owner.waits.charge(duties);
        let order = self.next_order();
        self.requests.insert_with(
            #[inline(always)]
            || Request {
                endpoint: Some(endpoint),
                order,
                duties,
                ..request()
            },
        )
    }

    /// Ties a receive to the endpoint that its message comes from.
    pub fn attach(&mut self, key: Key, endpoint: Key, step: Step) {
        let request = &mut self.requests[key];
        (request.endpoint, request.step) = (Some(endpoint), step);
        self.endpoints[endpoint].requests += 1;
    }

    /// Makes a request of an operation that has done without one so far.
    pub fn ensure_request(&mut self, key: Key) {
        match self.requests.contains(key) {
            true => {}
            false if self.unconfirmed.contains(key) => self.promote_syncs(),
            false => self.clear_shelf(),
        }
    }

    /// The request that a peer names, if it is one that the peer may know.
    pub fn named(&mut self, endpoint: Key, bits: u64) -> Option<(Key, &mut Request)> {
        let key = Key::from_bits(bits)?;
        let request = self.requests.get_mut(key)?;
        (request.endpoint == Some(endpoint)).then_some((key, request))
    }

    /// Ends a request. Queues and timers that still name it skip it later.
    pub fn finish(&mut self, key: Key, result: Result<(), Status>) {
        let Some(request) = self.requests.get_mut(key) else {
            return;
        };
        request.note(result);
        if let Op::Send(Outbound { lent: true, .. }) = request.op {
            self.loans.end(key);
        }
        if let Some(owner) = request.endpoint
            && let Some(endpoint) = self.endpoints.get_mut(owner)
        {
            endpoint.requests -= 1;
            if request.outcome.result.is_err()
                && matches!(request.op, Op::Send(Outbound { chunks: 2.., .. }))
            {
                endpoint.claims.note_failure();
            }
            if let Op::Send(Outbound {
                claim: Some(claim), ..
            }) = request.op
            {
                endpoint.claims.close(claim);
            }
            endpoint
                .waits
                .discharge(request.order, request.duties, &mut self.chores);
        }
        if let Some(buffer) = request.owned.take() {
            self.pool.put(buffer);
        }
        let parent = match request.op {
            Op::Wait(Wait::Flush { parent }) => parent,
            _ => None,
        };
        let (cookie, Outcome { result, len, word }) = (request.cookie, request.outcome);
        self.requests.discard(key);
        if let Some(parent) = parent {
            self.part_flushed(parent, result);
        }
        self.report(key, cookie, Outcome { result, len, word });
    }

    /// [`finish`](Self::finish) for a [bare send](Request::is_bare_send) that has been answered.
    #[inline(always)]
    pub fn finish_bare_send(&mut self, to: Key, key: Key) {
        let ended = self
            .requests
            .consume(key, |it| (it.cookie, it.order, it.duties));
        if let Some((cookie, order, duties)) = ended {
            let endpoint = &mut self.endpoints[to];
            endpoint.requests -= 1;
            endpoint.waits.discharge(order, duties, &mut self.chores);
            self.report(key, cookie, Outcome::OK);
        }
    }

    #[inline(always)]
    pub fn report(&mut self, key: Key, cookie: Option<u64>, outcome: Outcome) {
        match (&mut self.posting, cookie) {
            (Some((posting, early)), _) if *posting == key => *early = Some(outcome),
            (_, Some(cookie)) => self.events.push(Event::Completed(cookie, outcome)),
            (_, None) => {}
        }
    }
}

impl Engine {
    /// Runs a new request as far as it goes. If it ends here, it raises no event.
    pub(super) fn launch(&mut self, key: Key, start: impl FnOnce(&mut Self)) -> Posted {
        self.core.posting = Some((key, None));
        start(self);
        self.settle();
        match self.core.posting.take() {
            Some((_, Some(outcome))) => Posted::Done(outcome),
            _ => Posted::Pending(RequestId(key)),
        }
    }
}
